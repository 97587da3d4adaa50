"""Figures from noisy counts, with their error bars. All of it is post-processing.

A share p = A/(A + B) is seen through a = A + noise and b = B + noise, with independent Gaussian
noise of known variances u and v. At the true p, (1 − p)·a − p·b is Gaussian with mean 0 and
variance (1 − p)²·u + p²·v. The interval holds every p at which that is within z standard deviations
of 0. This is Fieller's construction, and its coverage is exact at any count.

For the population, the variance also has the term (a + b)·p·(1 − p) of Wilson's interval. A person
who adds w ≤ 1 to A + B, with a share r of it in A, adds w²(r − p)² ≤ w·(r − p)² to the variance,
and those sum to at most that term. This interval rests on a normal approximation.
"""

import math
from dataclasses import dataclass

import numpy as np

from refimpl.dispatch import Array
from refimpl.training.report import Estimate

_UNKNOWN = Estimate(math.nan, 0.0, 1.0, 0.0, 1.0)
_AUC_STEPS = 4000


@dataclass(frozen=True)
class Count:
    """A noisy number of people."""

    value: float
    variance: float

    def __add__(self, other: "Count") -> "Count":
        """For counts of different cells."""
        return Count(self.value + other.value, self.variance + other.variance)


def pooled(counts: list[Count]) -> Count:
    """The most precise unbiased mix of independent estimates of one count."""
    variance = 1 / sum(1 / count.variance for count in counts)
    return Count(variance * sum(count.value / count.variance for count in counts), variance)


def share(part: Count, rest: Count, z: float) -> Estimate:
    """Of `part` in `part` + `rest`, with intervals of `z` standard deviations."""
    a, b = max(part.value, 0.0), max(rest.value, 0.0)
    if a + b == 0:
        return _UNKNOWN
    value = a / (a + b)
    noise, sample = ([value, *_ends(part, rest, z, people)] for people in (0.0, a + b))
    return Estimate(value, min(noise), max(noise), min(sample), max(sample))


def _ends(part: Count, rest: Count, z: float, people: float) -> list[float]:
    """The ends of the set of p in [0, 1] with f(p) = c₂p² + 2c₁p + c₀ ≤ 0."""
    a, u, b, v = part.value, part.variance, rest.value, rest.variance
    c0 = a * a - z * z * u
    c1 = z * z * (u - people / 2) - a * (a + b)
    c2 = (a + b) ** 2 - z * z * (u + v - people)
    ends = [p for p, f in ((0.0, c0), (1.0, b * b - z * z * v)) if f <= 0]
    # c₁² − c₂c₀, expanded so that the terms in a⁴ do not have to cancel.
    spread = u * b * b + v * a * a + people * a * b + z * z * (people**2 / 4 - u * v)
    if spread > 0:
        q = -c1 - math.copysign(z * math.sqrt(spread), c1)
        ends += [root for root in (c0 / q, q / c2 if c2 else math.inf) if 0 <= root <= 1]
    return ends


def area_under_curve(counts: Array, variance: float, z: float) -> Estimate:
    """The share of pairs in which the positive scores higher, from counts in rising spans.

    At the true share θ, Σ positivesᵢ negativesⱼ (winsᵢⱼ − θ) has mean 0, and the interval holds
    every θ at which it is within z standard deviations of 0, by a normal approximation. Nothing is
    known of a pair within one span. It is a loss for the low end, and a win for the high one.
    """
    negatives, positives = counts.T
    total, others = positives.sum(), negatives.sum()
    if min(total, others) <= 0:
        return _UNKNOWN
    theta = np.linspace(0, 1, _AUC_STEPS + 1)

    def scores(tie: float) -> tuple[Array, list[Array]]:
        """That sum at each θ, and its standard deviation on these people and on new ones."""
        beaten = np.cumsum(negatives) - (1 - tie) * negatives - theta[:, None] * others
        beating = total - np.cumsum(positives) + tie * positives - theta[:, None] * total
        noise = variance * np.sum(beaten**2 + beating**2, axis=1)
        sample = theta * (1 - theta) * total * others * (total + others)
        return beaten @ positives, [np.sqrt(noise), np.sqrt(noise + sample)]

    (losing, below), (winning, above) = scores(0), scores(1)
    value = float(np.clip((losing[0] + winning[0]) / (2 * total * others), 0, 1))
    ends = []
    for under, over in zip(below, above, strict=True):
        held = theta[(losing <= z * under) | (theta >= value)].min()
        ends.append(max(0.0, float(held) - 1 / _AUC_STEPS))
        held = theta[(winning >= -z * over) | (theta <= value)].max()
        ends.append(min(1.0, float(held) + 1 / _AUC_STEPS))
    return Estimate(value, *ends)
