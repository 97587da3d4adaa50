"""Two subjects about noise, and the statistical tests that every noise is held to.

`noise` and `laplace` are f(x, scale): x plus independent noise that is fresh on every call, of the
law N(0, scale²), or of a density in proportion to exp(−|z|/scale).

Each test has a proved false-alarm rate. Rounding is not modelled as random: every entry may be off
by its `slack`, in the worst direction. Noise that is right but for too large a scale only departs
from the definition.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import scipy

from refimpl.dispatch import Array
from refimpl.testing.subjects import low_bits
from refimpl.testing.target import Precision
from refimpl.testing.trial import (
    Expected,
    Subject,
    Trial,
    Vector,
    Vectors,
    Violation,
    each,
    require_at_least,
    require_at_most,
    require_close,
    table,
)

FALSE_ALARM = 1e-9
"""Of one test. No subject runs more than a thousand."""

# Off any round grid, so that rounded noise shows.
THRESHOLDS = np.linspace(-5.5, 0, 23) - 0.013


class Law(NamedTuple):
    """The density in proportion to exp(−|z|^power / power)."""

    name: str
    power: int
    distribution: str
    """Its name in `scipy.stats`, which loads on first use."""

    def scale_of(self, z: Array, axis: int | None = None) -> Array:
        return np.mean(np.abs(z) ** self.power, axis=axis) ** (1 / self.power)


GAUSSIAN, LAPLACE = Law("Gaussian", 2, "norm"), Law("Laplace", 1, "laplace")


class Sample(NamedTuple):
    """Noise in units of its stated scale. The first axis counts calls."""

    z: Array
    slack: Array

    @classmethod
    def of(cls, found: Array, centre: Array, scale: Array, precision: Precision) -> "Sample":
        # The draw, the scale, their product and the sum are each rounded.
        slack = precision.error(4) * (np.abs(found) + np.abs(centre))
        return cls((found - centre) / scale, slack / scale)


def require_noise(trial: Trial, parts: dict[str, Sample], law: Law = GAUSSIAN) -> None:
    """Each named part has its scale, and together they are independent and of that law."""
    for what, sample in parts.items():
        _require_scale(trial, what, sample, law)
    for test in (_shape, _independence):
        _at_either_scale(trial, test, law, *parts.values())


def _require_scale(trial: Trial, what: str, sample: Sample, law: Law) -> None:
    """Over all entries, and then for each entry alone."""
    for part, axis in ((what, None), (f"one entry of {what}", 0)):
        spread, below, above = _spread(trial, sample, axis, law)
        if axis is None:
            trial.resolves(what, below)
        described = f"the scale of {part}, over the stated one,"
        require_at_least(described, spread, 1.0, below)
        with trial.definition():
            require_at_most(described, spread, 1.0, above)


def _at_either_scale(trial: Trial, test: Callable[..., None], law: Law, *parts: Sample) -> None:
    """What fails at the stated scale is harmless if it passes at its own, larger one."""

    def at(scales: Sequence[float]) -> None:
        scaled = [(z / s, slack / s) for (z, slack), s in zip(parts, scales, strict=True)]
        test(trial, Sample(*(np.concatenate(each, -1) for each in zip(*scaled, strict=True))), law)

    with trial.definition(lambda: at([max(law.scale_of(part.z), 1.0) for part in parts])):
        at([1.0] * len(parts))


def _shape(trial: Trial, sample: Sample, law: Law) -> None:
    """The share of the sample in each tail is binomial."""
    trial.false_alarm_rate += FALSE_ALARM
    count = sample.z.size
    low, high = np.sort(sample.z - sample.slack, None), np.sort(sample.z + sample.slack, None)
    fewest, most = _tail_counts(count)
    edges = getattr(scipy.stats, law.distribution).ppf(scipy.stats.norm.cdf(THRESHOLDS))
    for side, surely, maybe in (("below -", high, low), ("above ", -low[::-1], -high[::-1])):
        least, greatest = surely.searchsorted(edges), maybe.searchsorted(edges)
        for i in np.flatnonzero((least > most) | (greatest < fewest))[::-1]:
            found, limit = (least[i], most[i]) if least[i] > most[i] else (greatest[i], fewest[i])
            expected = float(scipy.stats.norm.cdf(THRESHOLDS[i]))
            reason = f"it is not {law.name}: the share {side}{-edges[i]:.3f} scales is wrong"
            raise Violation(reason, float(found / count), expected, abs(limit / count - expected))


def require_uncorrelated(
    trial: Trial, z: Array, axes: dict[str, int], limit: Callable[[float], float]
) -> None:
    """Σᵢ zᵢ·zᵢ₊ₖ, round a circle, is small at each distance k. `axes` has their names and sizes.

    The chance that one such sum passes `limit(t)` in size must be at most 2e⁻ᵗ.
    """
    trial.false_alarm_rate += FALSE_ALARM
    length = scipy.fft.next_fast_len(z.size, real=True)
    sums = scipy.fft.irfft(np.abs(scipy.fft.rfft(z.ravel(), length)) ** 2, length)[
        1 : length // 2 + 1
    ]
    if len(sums):
        lag = int(np.abs(sums).argmax()) + 1
        offsets = zip(np.unravel_index(lag, tuple(axes.values())), axes, strict=True)
        apart = " and ".join(f"{offset} {axis}" for offset, axis in offsets if offset)
        allowed = Expected(0.0, limit(math.log(2 * len(sums) / FALSE_ALARM)) / z.size)
        require_close(f"the covariance of draws {apart} apart", sums[lag - 1] / z.size, allowed)


def _independence(trial: Trial, sample: Sample, law: Law) -> None:
    """No two entries correlate at any distance, and sums spread as independent terms' do."""
    if law is LAPLACE:  # take each entry's quantile of the normal law, a map that is steepest at 0
        z = -np.sign(sample.z) * scipy.special.ndtri_exp(-np.abs(sample.z) - math.log(2))
        sample = Sample(z, sample.slack * math.sqrt(math.pi / 2))
    size, slack = map(np.linalg.norm, sample)

    def limit(t: float) -> float:
        # Each sum is zᵀAz with tr A = 0, ‖A‖ ≤ 1 and ‖A‖_F² ≤ n: Laurent and Massart's bound holds.
        return float(2 * math.sqrt(sample.z.size * t) + 2 * t + slack * (2 * size + slack))

    sizes = {"calls": len(sample.z), "entries": sample.z[0].size}
    require_uncorrelated(trial, sample.z, sizes, limit)
    axes = range(sample.z.ndim)
    sums = {"calls": (0,), "a call's entries": tuple(axes[1:]), "all calls": tuple(axes)}
    for name, axis in (sums | {f"axis {axis - 1}": (axis,) for axis in axes[1:]}).items():
        terms = math.prod(sample.z.shape[i] for i in axis)
        summed = Sample(*(part.sum(axis) / math.sqrt(terms) for part in sample))
        described = f"the scale of the noise summed over {name}, over that of independent terms,"
        spread, below, above = _spread(trial, summed, None, GAUSSIAN)
        require_close(described, spread, Expected(1.0, below if spread < 1 else above))


def _spread_limits(count: int, tests: int = 1, law: Law = GAUSSIAN) -> tuple[float, float]:
    """Between these lies the scale of `count` standard draws, whose powers sum to a gamma."""
    chance, shape = FALSE_ALARM / (2 * tests), count / law.power
    low, high = scipy.stats.gamma.ppf(chance, shape), scipy.stats.gamma.isf(chance, shape)
    return (low / shape) ** (1 / law.power), (high / shape) ** (1 / law.power)


def _tail_counts(count: int) -> tuple[Array, Array]:
    """The fewest and the most of `count` standard normals below each threshold."""
    chance, shares = FALSE_ALARM / (4 * len(THRESHOLDS)), scipy.stats.norm.cdf(THRESHOLDS)
    return scipy.stats.binom.ppf(chance, count, shares), scipy.stats.binom.isf(
        chance, count, shares
    )


def _spread(trial: Trial, sample: Sample, axis: int | None, law: Law) -> tuple[Array, Array, Array]:
    """The sample's scale, and how far below and above 1 that may be."""
    trial.false_alarm_rate += FALSE_ALARM
    spread, slack = (law.scale_of(part, axis) for part in sample)
    low, high = _spread_limits(sample.z.size // spread.size, spread.size, law)
    return spread, 1 - low + slack, high - 1 + slack


# x runs evenly from −reach to reach.
_CASES = table(
    "shape calls scale reach",
    ((1,), 300, 1.0, 0.0),
    ((3, 5), 150, 0.25, 1.0),
    ((2, 17, 17), 30, 1e-9, 0.0),
    ((4099,), 16, 1e6, 4e6),
    ((4099,), 2, 0.5, 500.0),  # an input that is magnified a little shows
    ((257, 1031), 4, 3.0, 0.0),  # it resolves a scale to 0.5 %
)


def _sample(
    trial: Trial, law: Law, shape: tuple[int, ...], calls: int, scale: float, reach: float
) -> Sample | None:
    """None if the result is one constant, which reveals nothing."""
    x = trial.precision.round(np.linspace(-reach, reach, math.prod(shape)).reshape(shape))
    calls = 2 * calls // law.power  # a Laplace draw says half as much about its scale
    found = np.stack([trial.output(x, scale, shape=shape) for _ in range(calls)])
    if (found == found[0]).all():
        other = trial.precision.round(-x - 1000 * scale * np.arange(1, x.size + 1).reshape(shape))
        if all((trial.output(y, scale, shape=shape) == found[0]).all() for y in (other, -other)):
            trial.depart("returned one value whatever its input", found[0])
            return None
    return Sample.of(found, x, scale, trial.precision)


def _vectors(precision: Precision) -> Iterator[Vector]:
    """Noise has no one right value: these are statistics of `count` draws, added to zeros."""
    shares, slack = scipy.stats.norm.cdf(THRESHOLDS), precision.error(4)
    moved = scipy.stats.norm.cdf(THRESHOLDS * (1 - 2 * slack)) - shares
    for count, scale in ((10_000, 1e-3), (1_000_000, 3.0)):
        low, high = _spread_limits(count)
        counts = np.array(_tail_counts(count))
        mean = scipy.stats.norm.isf(FALSE_ALARM / 2) / math.sqrt(count) + slack
        results = {
            "mean": Expected(0.0, scale * mean),
            "root_mean_square": Expected(scale, scale * (max(1 - low, high - 1) + slack)),
            "share_below": Expected(shares, abs(counts / count - shares).max(0) + 2 * moved),
        }
        yield {"count": count, "scale": scale, "thresholds": scale * THRESHOLDS}, results


def _additive_noise(law: Law, vectors: Vectors | None = None) -> Subject:
    subject = Subject(vectors)

    @subject.holds(cases=_CASES)
    def has_the_stated_scale(trial: Trial, **case: Any) -> None:
        if sample := _sample(trial, law, **case):
            _require_scale(trial, "the noise", sample, law)

    @subject.holds(cases=_CASES, name=f"is_{law.name.lower()}")
    def follows_the_law(trial: Trial, **case: Any) -> None:
        if sample := _sample(trial, law, **case):
            _at_either_scale(trial, _shape, law, sample)

    @subject.holds(cases=_CASES)
    def is_independent_across_entries_and_calls(trial: Trial, **case: Any) -> None:
        if sample := _sample(trial, law, **case):
            _at_either_scale(trial, _independence, law, sample)

    @subject.holds(harmless=True)
    def a_scale_of_zero_adds_nothing(trial: Trial) -> None:
        x = np.arange(15.0).reshape(3, 5)
        require_close("the result", trial.output(x, 0.0, shape=x.shape), Expected(x, 0.0))

    @subject.holds(cases=each("scale", math.inf, math.nan, -1.0))
    def a_bad_scale_never_releases_the_input(trial: Trial, scale: float) -> None:
        """It may raise, or return values that are not finite, or take the scale's magnitude."""
        x = np.arange(15.0).reshape(3, 5) / 16
        try:
            result = trial.call(trial.implementation, x, scale)
        except Exception:
            return
        if np.array_equal(found := trial.read(result, x.shape, finite=False), x):
            # A scale that is no scale promises nothing, so there it only lacks a check.
            with nullcontext() if scale == math.inf else trial.definition():
                raise Violation("added no noise", found, "an error")

    subject.holds(cases=low_bits.FIRST_PAIR, advisory=True)(low_bits.low_bits_hide_the_input)
    return subject


NOISE, LAPLACE_NOISE = _additive_noise(GAUSSIAN, _vectors), _additive_noise(LAPLACE)
