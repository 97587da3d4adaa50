"""The ε of sampled Gaussian steps, from the distribution of their total privacy loss.

If L is the loss, δ(ε) is the mean of max(0, 1 − e^(ε − L)), and the losses of steps add up.
Raising a loss can only raise δ, so each approximation does that, or is paid for out of δ:

| approximation | why ε is not too small |
|---|---|
| a step's loss lies on a grid | its δ, as a function of e^ε, is joined by chords, which lie above |
| a step's grid ends | lower losses are raised to its start, and higher ones count as infinite |
| a step's δ is rounded | the chance of passing each loss is raised by an allowance |
| the total wraps round a window | low totals wrap upwards, and the chance of a high one is paid |
| the Fourier transform rounds | `ROUNDING` is paid |

The grid is chosen for the problem, since a fixed one is loose for a tiny ε and takes all memory
for a huge one.
"""

import bisect
import math
import sys
from typing import NamedTuple

import numpy as np

from refimpl.dispatch import Array

ROUNDING = 32 * sys.float_info.epsilon
"""Taken off δ for each step: raising a transform to a power multiplies its rounding error."""

_TAIL = 8.5
"""Noise past this many standard deviations, a chance of 1e-17, counts as giving the row away."""
_OUTSIDE = 1e-17
"""The most chance that the total has on each side of its window."""
_STEP_POINTS, _TOTAL_POINTS = 2**16, 2**20


class Losses(NamedTuple):
    """The loss is `(first + i) * interval` with chance `masses[i]`, or else it is infinite."""

    interval: float
    first: int
    masses: Array
    infinite: float


def tighten(bound: float, sigma: float, rate: float, steps: int, delta: float) -> float:
    """An upper bound on ε that is at most `bound`, which is one already."""
    delta -= ROUNDING * (steps + 16)
    if delta <= 0 or _interval(1 / sigma, rate, steps) > 2:  # a coarser grid gains little
        return bound
    totals = (compose(one_step(1 / sigma, rate, steps, way), steps) for way in (True, False))
    return min(bound, max(0.0, *(_epsilon(total, delta) for total in totals)))


def one_step(mu: float, rate: float, steps: int, removing: bool) -> Losses:
    """The distribution of a step's loss, when a row is removed or when one is added."""
    lowest, highest = _loss(-_TAIL - mu / 2, mu, rate), _loss(_TAIL + mu / 2, mu, rate)
    if not removing:
        lowest, highest = -highest, -lowest
    interval = _interval(mu, rate, steps)
    first, last = math.floor(lowest / interval), math.ceil(highest / interval)
    deltas, errors = _curve(np.arange(first, last + 1) * interval, mu, rate, removing)
    # The chance of a loss above each point is where the chord from that point meets e^ε = 0.
    above = deltas + errors
    above[:-1] += (above[:-1] - (deltas - errors)[1:]) / math.expm1(interval)
    above = np.maximum.accumulate(above.clip(0, 1)[::-1])[::-1]
    return Losses(interval, first, -np.diff(above, prepend=1), float(above[-1]))


def compose(step: Losses, steps: int) -> Losses:
    """The distribution of the sum of `steps` independent losses."""
    from scipy import fft

    points = step.first + np.arange(len(step.masses))
    first, last = -_reach(-points, step.masses, steps), _reach(points, step.masses, steps)
    size = fft.next_fast_len(max(last - first + 1, len(points)), real=True)
    spectrum = fft.rfft(np.bincount(points % size, step.masses, size))
    kept = abs(spectrum) > math.exp(-100 / steps)  # the rest end far below the rounding
    power = np.zeros_like(spectrum)
    power[kept] = spectrum[kept] ** steps
    masses = np.roll(fft.irfft(power, size), -first % size)
    return Losses(step.interval, first, masses, steps * step.infinite + _OUTSIDE)


def _reach(points: Array, masses: Array, steps: int) -> int:
    """A total that is passed with a chance of at most `_OUTSIDE`, by Chernoff's bound."""
    from scipy.optimize import minimize_scalar

    points, log_masses = points[masses > 0], np.log(masses[masses > 0])

    def bound(log_order: float) -> float:
        order = math.exp(log_order)
        terms = log_masses + order * points
        log_moment = terms.max() + math.log(np.exp(terms - terms.max()).sum())
        return float(steps * log_moment - math.log(_OUTSIDE)) / order

    # Every order gives a true bound, so the search may be rough.
    best = minimize_scalar(bound, bounds=(-20, 4), options={"xatol": 0.1})
    return min(math.ceil(best.fun), steps * int(points.max()))


def _epsilon(total: Losses, delta: float) -> float:
    """Where the curve falls to `delta`. Between two points of the grid it is linear in e^ε."""
    size, interval = len(total.masses), total.interval
    weights = -np.expm1(-interval * np.arange(size))

    def excess(point: int) -> float:
        finite = float(total.masses[point:] @ weights[: size - point])
        return finite * (1 + size * sys.float_info.epsilon) + total.infinite - delta

    safe = bisect.bisect_left(range(size), True, key=lambda point: excess(point) <= 0)
    if safe in (0, size):
        return math.inf if safe else total.first * interval
    share = excess(safe - 1) / (excess(safe - 1) - excess(safe))
    beyond = math.log1p(share * math.expm1(interval)) + interval * 1e-12  # for rounding
    return math.nextafter((total.first + safe - 1) * interval + beyond, math.inf)


def _interval(mu: float, rate: float, steps: int) -> float:
    """Grids on powers of two nest, and each term grows with the loss, so ε stays monotone."""
    spread = _spread(mu, rate)
    accurate = max(min(spread / 32, 2**-9), 2**-36)
    step, total = _loss(_TAIL + mu / 2, mu, rate), 20 * math.sqrt(steps) * spread
    return float(2 ** np.ceil(np.log2(max(accurate, step / _STEP_POINTS, total / _TOTAL_POINTS))))


def _spread(mu: float, rate: float) -> float:
    """Roughly the standard deviation of a step's loss: for much noise, or else for little."""
    return min(rate * math.sqrt(math.expm1(min(mu * mu, 700))), math.sqrt(rate) * mu * (1 + mu))


def _loss(z: float, mu: float, rate: float) -> float:
    """At an output `z` standard deviations past the middle of the two means."""
    return float(np.logaddexp(math.log1p(-rate), math.log(rate) + mu * z))


def _curve(epsilons: Array, mu: float, rate: float, removing: bool) -> tuple[Array, Array]:
    """One step's δ, and an allowance for its rounding.

    It is a multiple of the Gaussian curve, at the ε that sampling turns into this one.
    """
    from scipy.special import log_ndtr, ndtr

    losses = epsilons if removing else -epsilons
    with np.errstate(all="ignore"):
        # 1 − (1 − q)·e^(−loss), which is positive for each loss that can occur.
        share = -np.expm1(math.log1p(-rate) - losses)
        unsampled = losses + np.log(share) - math.log(rate)
        inner = unsampled if removing else -unsampled
        z, multiple = mu / 2 - inner / mu, rate if removing else share
        gaussian = ndtr(z) - np.exp(inner + log_ndtr(z - mu))
        deltas = np.where(share > 0, multiple * gaussian, -np.expm1(epsilons)).clip(0, 1)
        # The two terms may cancel, and an exponent's rounding grows with its size.
        exponents = 4 - math.log(rate) + abs(inner) + np.minimum(z, 0) ** 2
        sizes = np.where(share > 0, np.maximum(multiple, rate) * ndtr(z) * exponents, deltas)
    return deltas, 4 * sys.float_info.epsilon * sizes + sys.float_info.min
