"""The codebook: replace a vector by one of M public codewords, by randomised response.

Each of the input's k nearest codewords gets the weight e^ε, each other one the weight 1, and one
is drawn. With k = 1 this is the k-ary randomised response (k-RR) of Kairouz, Bonawitz and Ramage,
"Discrete Distribution Estimation under Local Privacy" (arXiv 1602.07387), on the nearest codeword.

The weights add up to k·e^ε + M − k for every input. So no output is more than e^ε times as likely
under one input as under any other, and there is no δ and no sensitivity to bound. That holds for
any k distinct codewords, however they were chosen: a rounding error or a dishonest codebook costs
accuracy, and never privacy. The codebook, ε and the number of rows are public. Each row is a
release of its own.

| symbol | in k-RR                  | here                         |
|--------|--------------------------|------------------------------|
| M      | k, the alphabet's size   | `Odds.size`                  |
| k      | always 1                 | `Odds.k`                     |
| e^ε    | e^ε                      | `Odds.near / Odds.far`       |
| λ      | (e^ε − 1)/(e^ε + k − 1)  | `Odds.signal`                |

A client calls `odds_at`, `draw` and `respond`, and sends the codeword of that number. Its scores
are its input's products with a public direction for each codeword. A host calls `estimate`.

Departures, each with its reason:

- k may be above 1. At a small ε the nearest codeword alone would seldom be sent, and its
  neighbours are better than a random one. `best_k` chooses k from public rows.
- The weights are integers whose ratio is e^ε rounded down, and a draw is one uniform integer. So
  the bound holds for the code that runs, which a draw in floats could not promise.
- The draw is made without the input. It names either a codeword, or a rank among the nearest, so
  the input meets no randomness and a backend may score it anywhere.
- The estimates are left unbiased, and not moved into the range from 0 to 1.
"""

import decimal
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, constant

MOST_TICKETS = 2**63
_LARGEST_EPSILON = 64.0  # its exponential is past `MOST_TICKETS` already


class Odds(NamedTuple):
    """Of `size` codewords, `k` have the weight `near`, and the others `far`."""

    size: int
    k: int
    near: int
    far: int

    @property
    def total(self) -> int:
        return self.k * self.near + (self.size - self.k) * self.far

    @property
    def signal(self) -> float:
        """The chance that a draw names a rank. Otherwise all codewords are equally likely."""
        return self.k * (self.near - self.far) / self.total


def odds_at(epsilon: float, size: int, k: int) -> Odds:
    """The finest weights that fit in an int64, with their ratio rounded down."""
    ratio = exp_below(epsilon)
    far = MOST_TICKETS // (k * ratio + size - k)
    if far == 0:  # above an ε of about 43, which is then what the mechanism gives
        return Odds(size, k, (MOST_TICKETS - size + k) // k, 1)
    return Odds(size, k, math.floor(far * ratio), far)


def exp_below(epsilon: float) -> Fraction:
    """At least 1 and at most e^ε, and the same on every machine."""
    context = decimal.Context(prec=40, traps=[])
    # `exp` is correctly rounded, so the number before it is below the true value.
    nearest = context.exp(decimal.Decimal.from_float(min(epsilon, _LARGEST_EPSILON)))
    return max(Fraction(1), Fraction(context.next_minus(nearest)))


def draw(odds: Odds, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    """For each input, a codeword's number, or M + r for its nearest codeword but r.

    Every codeword holds `far` tickets, and every rank `near` − `far`. NumPy draws a ticket by
    rejection, so each is equally likely. The host must not be able to predict the generator.
    """
    tickets = generator.integers(odds.total, size=shape, dtype=np.int64)
    last_shared = odds.size * odds.far - 1
    ranks = (tickets - last_shared - 1) // max(odds.near - odds.far, 1)
    return np.where(tickets <= last_shared, tickets // odds.far, odds.size + ranks)


def respond(scores: Array, draws: Array, odds: Odds) -> Array:
    """For each row, the number of the codeword that its draw names.

    `scores` has a row for each input and a column for each codeword. The highest is the nearest.
    """
    xp, names_codeword = array_namespace(scores), draws < odds.size
    if odds.k == 1:
        return xp.where(names_codeword, draws, xp.argmax(scores, axis=1))
    ranks = xp.where(names_codeword, 0, draws - odds.size)[:, None]
    near = xp.take_along_axis(top_columns(scores, odds.k), ranks, axis=1)
    return xp.where(names_codeword, draws, near[:, 0])


def top_columns(scores: Array, k: int) -> Array:
    """The columns of each row's k highest scores, the highest first.

    The guarantee needs them to be distinct, and they are whatever the scores hold: they come from
    a permutation. A full sort would take longer than the product that made the scores. So the
    columns are dealt into groups, and only the k groups with the highest maxima are sorted.
    """
    xp, (count, size) = array_namespace(scores), scores.shape
    if k == 1:
        return xp.argmax(scores, axis=1, keepdims=True)
    depth = math.isqrt(size // k)
    if depth == 1:
        return _sorted_columns(scores, k)
    groups = size // depth
    dealt = depth * groups
    maxima = xp.max(xp.reshape(scores[:, :dealt], (count, depth, groups)), axis=1)
    best = _sorted_columns(maxima, k)
    columns = constant(np.arange(size), like=best)
    members = xp.reshape(columns[:dealt:groups][:, None] + best[:, None, :], (count, depth * k))
    if dealt < size:
        left_over = xp.broadcast_to(columns[dealt:], (count, size - dealt))
        members = xp.concat([members, left_over], axis=1)
    order = _sorted_columns(xp.take_along_axis(scores, members, axis=1), k)
    return xp.take_along_axis(members, order, axis=1)


def _sorted_columns(scores: Array, k: int) -> Array:
    return array_namespace(scores).argsort(-scores, axis=1, stable=True)[:, :k]


def best_k(similarity_by_rank: Array, epsilon: float) -> tuple[int, float]:
    """The k below M with the highest expected similarity of output to input, and that value.

    `similarity_by_rank` holds a public row's mean similarity to its nearest codeword, its second
    nearest, and so on. If Sₖ sums the first k, the value is ((e^ε − 1)·Sₖ + S_M)/((e^ε − 1)·k + M).
    Host and client must agree on k, so the sums are taken in a fixed order.
    """
    extra, size = float(exp_below(epsilon) - 1), len(similarity_by_rank)
    sums = np.cumsum(similarity_by_rank)
    expected = (extra * sums[:-1] + sums[-1]) / (extra * np.arange(1, size) + size)
    best = int(expected.argmax())
    return best + 1, float(expected[best])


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
    """Undo the randomised response in the received codewords' numbers, a NumPy array.

    Codewords that have one name are one group. Let s be the share that a group of m would get if
    every input were replaced by one of its k nearest. An input is, with the probability λ, and
    otherwise all M are equally likely. So the group's expected frequency is b + λs, with
    b = (1 − λ)·m/M, and (frequency − b)/λ is unbiased. Below, b is `floor`.

    For clients drawn from a population the count is binomial, and Clopper and Pearson's interval
    is exact. For the given n inputs its variance is less by nλ² times that of their own shares.
    Those are multiples of 1/k, so the variance is at most n·(b(1 − b) + sλ(1 − 2b − λ/k)), and
    equal to that for one codeword or for k = 1. That interval is Wilson's on this variance,
    widened by half a count.
    """
    from scipy import special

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
