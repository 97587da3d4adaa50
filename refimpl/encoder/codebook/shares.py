"""Undoing the randomised response in a count of what many clients sent.

Let s be the share that a group of m codewords would get if every input were replaced by one of its
k nearest. An input is, with the probability λ, and otherwise all M are equally likely. So the
group's expected frequency is p = b + λs, with b = (1 − λ)·m/M, and (frequency − b)/λ is unbiased.

For clients drawn from a population the count is binomial, and Clopper and Pearson's interval is
exact. For the given n inputs its variance is less by nλ² times that of their own shares. Those are
multiples of 1/k, so the variance is at most n·(b(1 − b) + sλ(1 − 2b − λ/k)), and equal to that for
one codeword or for k = 1. That interval is Wilson's on this variance, widened by half a count.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from refimpl.dispatch import Array
from refimpl.encoder.codebook.response import Odds


@dataclass(frozen=True, eq=False)
class Shares:
    """What `CodebookNoise.estimate_shares` found: NumPy arrays with an entry for each name.

    Attributes
    ----------
    names
        The classes, or the codewords' numbers.
    value
        The unbiased estimates, which sum to 1. One may lie outside 0 to 1: clipping would bias it.
    standard_error
        Of `value` about the share among these inputs.
    low, high
        An interval for the share among these inputs. It allows for the noise, and rests on a normal
        approximation.
    population_low, population_high
        A wider, exact one for the share in the population that the inputs were drawn from.
    confidence
        The probability that any one interval holds its share.
    count
        The number of codewords that were received.

    Examples
    --------
    >>> import refimpl
    >>> noise = refimpl.CodebookNoise(2.0).fit([[1.0, 0.0], [0.0, 1.0]], ["no", "yes"])
    >>> shares = noise.estimate_shares([0] * 700 + [1] * 300, epsilon=2.0)
    >>> shares.names.tolist(), shares.value.round(2).tolist(), shares.high.round(2).tolist()
    (['no', 'yes'], [0.76, 0.24], [0.79, 0.26])
    """

    names: Array
    value: Array
    standard_error: Array
    low: Array
    high: Array
    population_low: Array
    population_high: Array
    confidence: float
    count: int


def estimate(received: Array, names: Array, odds: Odds, confidence: float) -> Shares:
    """From the received codewords' numbers. Codewords that have one name are one group."""
    if odds.near == odds.far:
        raise ValueError("at so small an epsilon, what was sent says nothing of the inputs")
    names, groups = np.unique(names, return_inverse=True)
    n, counts = len(received), np.bincount(groups[received], minlength=len(names))
    signal, floor = odds.signal, np.bincount(groups) * (odds.far / odds.total)
    value = (counts / n - floor) / signal

    tail = (1 - confidence) / 2
    least = special.betaincinv(np.maximum(counts, 1), n - counts + 1, tail) * (counts > 0)
    most = 1 - special.betaincinv(np.maximum(n - counts, 1), counts + 1, tail) * (counts < n)
    population = (least - floor) / signal, (most - floor) / signal

    base = floor * (1 - floor) / (n * signal**2)
    slope = (1 - 2 * floor - signal / odds.k) / (n * signal)

    def end(z: float) -> Array:
        """The s with (edge − s)² = z²·(base + slope·s), on the side of z."""
        edge = value + np.sign(z) / (2 * n * signal)
        spread = np.maximum(base + slope * edge + (z * slope / 2) ** 2, 0)
        return edge + z * z * slope / 2 + z * np.sqrt(spread)

    low = end(special.ndtri(tail)).clip(population[0], value)
    high = end(-special.ndtri(tail)).clip(value, population[1])
    chance = (floor + signal * value.clip(0, 1)).clip(0, 1)
    variance = np.minimum(base + slope * value.clip(0, 1), chance * (1 - chance) / (n * signal**2))
    return Shares(names, value, np.sqrt(variance.clip(0)), low, high, *population, confidence, n)
