"""Tests that a sample is independent and standard normal, each with a proved false-alarm rate.

Rounding is not modelled as random: every entry may be off by its `slack`, in the worst direction.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, stats

from refimpl.dispatch import Array
from refimpl.testing.precision import Precision
from refimpl.testing.trial import Expected, Trial, Violation, require_close

FALSE_ALARM = 1e-9
"""Of one test. No subject runs more than a thousand."""

# Off any round grid, so that rounded noise shows.
THRESHOLDS = np.linspace(-5.5, 0, 23) - 0.013


class Sample(NamedTuple):
    """Noise in units of its stated scale. The first axis counts calls."""

    z: Array
    slack: Array

    @classmethod
    def of(cls, found: Array, centre: Array, scale: Array, precision: Precision) -> "Sample":
        # The draw, the scale, their product and the sum are each rounded.
        slack = precision.error(4) * (np.abs(found) + np.abs(centre))
        return cls((found - centre) / scale, slack / scale)


def require_scale(trial: Trial, what: str, sample: Sample) -> None:
    """Over all entries, and then for each entry alone."""
    _require_spread(trial, f"the scale of {what}, over the stated one,", sample, axis=None)
    _require_spread(trial, f"the scale of one entry of {what}, over the stated one,", sample, 0)


def require_shape(trial: Trial, what: str, sample: Sample) -> None:
    """The share of the sample in each tail is binomial."""
    trial.false_alarm_rate += FALSE_ALARM
    count = sample.z.size
    low, high = np.sort(sample.z - sample.slack, None), np.sort(sample.z + sample.slack, None)
    fewest, most = tail_counts(count)
    for side, surely, maybe in (("below -", high, low), ("above ", -low[::-1], -high[::-1])):
        least, greatest = surely.searchsorted(THRESHOLDS), maybe.searchsorted(THRESHOLDS)
        for i in np.flatnonzero((least > most) | (greatest < fewest))[::-1]:
            found, limit = (least[i], most[i]) if least[i] > most[i] else (greatest[i], fewest[i])
            expected = float(stats.norm.cdf(THRESHOLDS[i]))
            reason = f"{what} is not Gaussian: the share {side}{-THRESHOLDS[i]:.3f} scales is wrong"
            raise Violation(reason, float(found / count), expected, abs(limit / count - expected))


def require_independence(trial: Trial, what: str, sample: Sample) -> None:
    """No two entries correlate at any distance, and sums spread as independent terms' do."""
    trial.false_alarm_rate += FALSE_ALARM
    z, count = sample.z.ravel(), sample.z.size
    length = fft.next_fast_len(count, real=True)
    products = fft.irfft(np.abs(fft.rfft(z, length)) ** 2, length)[1 : length // 2 + 1]
    # Each is zᵀAz with tr A = 0, ‖A‖ ≤ 1 and ‖A‖_F² ≤ count: Laurent and Massart's bound holds.
    exponent = math.log(2 * len(products) / FALSE_ALARM)
    size, slack = np.linalg.norm(z), np.linalg.norm(sample.slack)
    limit = 2 * math.sqrt(count * exponent) + 2 * exponent + slack * (2 * size + slack)
    lag = int(np.abs(products).argmax()) + 1
    calls, entries = divmod(lag, sample.z[0].size)
    apart = f"{entries} entries" if not calls else f"{calls} calls and {entries} entries"
    require_close(
        f"the correlation of {what} with itself, {apart} apart,",
        products[lag - 1] / count,
        Expected(0.0, limit / count),
    )
    axes = range(sample.z.ndim)
    sums = {"calls": (0,), "a call's entries": tuple(axes[1:]), "all calls": tuple(axes)}
    for name, axis in (sums | {f"axis {axis - 1}": (axis,) for axis in axes[1:]}).items():
        terms = math.prod(sample.z.shape[i] for i in axis)
        summed = Sample(*(part.sum(axis) / math.sqrt(terms) for part in sample))
        described = f"the scale of {what} summed over {name}, over that of independent noise,"
        _require_spread(trial, described, summed, axis=None)


def spread_limits(count: int, tests: int = 1) -> tuple[float, float]:
    """Between these lies the root mean square of `count` standard normals."""
    chance = FALSE_ALARM / (2 * tests)
    low, high = stats.chi2.ppf(chance, count), stats.chi2.isf(chance, count)
    return math.sqrt(low / count), math.sqrt(high / count)


def tail_counts(count: int) -> tuple[Array, Array]:
    """The fewest and the most of `count` standard normals below each threshold."""
    chance, shares = FALSE_ALARM / (4 * len(THRESHOLDS)), stats.norm.cdf(THRESHOLDS)
    return stats.binom.ppf(chance, count, shares), stats.binom.isf(chance, count, shares)


def _require_spread(trial: Trial, what: str, sample: Sample, axis: int | None) -> None:
    trial.false_alarm_rate += FALSE_ALARM
    spread, slack = (np.sqrt(np.mean(np.square(part), axis=axis)) for part in sample)
    low, high = spread_limits(sample.z.size // spread.size, tests=spread.size)
    require_close(what, spread, Expected(1.0, np.where(spread < 1, 1 - low, high - 1) + slack))
