"""Randomised response over M codewords, in integers.

Each of an input's k nearest codewords has the weight `near`, and each other one the weight `far`.
The total is the same for every input, so no output is more than near/far ≤ e^ε times as likely
under one input as under another. That holds for any k distinct codewords, however they were
chosen: a rounding error or a dishonest codebook costs accuracy, and never privacy.

The draw is made without the input. It names either a codeword, or a rank among the nearest.
"""

import decimal
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from refimpl.dispatch import Array
from refimpl.mechanisms.keys import NoiseKey, next_generator

MOST_TICKETS = 2**63
_LARGEST_EPSILON = 64.0
"""Its exponential is past `MOST_TICKETS` already."""


class Odds(NamedTuple):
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


def draw(odds: Odds, shape: tuple[int, ...], key: NoiseKey) -> Array:
    """For each input, a codeword's number, or M + r for its nearest codeword but r.

    Every codeword holds `far` tickets, and every rank `near` − `far`. NumPy draws a ticket by
    rejection, so each is equally likely.
    """
    tickets = next_generator(key).integers(odds.total, size=shape, dtype=np.int64)
    last_shared = odds.size * odds.far - 1
    ranks = (tickets - last_shared - 1) // max(odds.near - odds.far, 1)
    return np.where(tickets <= last_shared, tickets // odds.far, odds.size + ranks)


def best_k(similarity_by_rank: Array, epsilon: float) -> tuple[int, float]:
    """The k below M with the highest expected similarity of output to input, and that value.

    `similarity_by_rank` holds a public row's mean similarity to its nearest codeword, its second
    nearest, and so on. Host and client must agree on k, so the sums are taken in a fixed order.
    """
    extra, size = float(exp_below(epsilon) - 1), len(similarity_by_rank)
    sums = np.cumsum(similarity_by_rank)
    expected = (extra * sums[:-1] + sums[-1]) / (extra * np.arange(1, size) + size)
    best = int(expected.argmax())
    return best + 1, float(expected[best])
