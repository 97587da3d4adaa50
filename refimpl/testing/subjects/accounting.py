"""Three subjects about ε. Their verdicts come from mpmath and `lower_epsilon`, not our accountant.

The sampled runs are of sizes that any accountant can handle.
"""

import math
from functools import lru_cache, partial
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

from refimpl.accounting import gaussian_epsilon
from refimpl.dispatch import Array
from refimpl.testing.strategies import epsilon_problems, log_uniform
from refimpl.testing.target import Precision
from refimpl.testing.trial import (
    Expected,
    Inputs,
    Subject,
    Trial,
    Violation,
    generated,
    number,
    results,
    table,
)


def true_delta(mu: Any, epsilon: float) -> Any:
    """Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2), to 80 digits. It holds for a negative ε too."""
    with mpmath.workdps(80):
        mu, eps = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(-eps / mu + mu / 2) - mpmath.exp(eps) * mpmath.ncdf(-eps / mu - mu / 2)


def exact_epsilon(mu: float, delta: float, precision: Precision) -> Expected:
    """Rounding moves each term's logarithm, of size up to ε + tail², and so ε, in proportion.

    Python's floats are doubles, of whose digits a root finder is granted half.
    """
    epsilon = gaussian_epsilon(mu, delta)
    tail = epsilon / mu + mu / 2
    rounding = precision.working.error(8) * (1 + epsilon + tail**2)
    return Expected(epsilon, rounding + 2.0**-26 * (1 + epsilon))


_GAUSSIAN_CASES = table(
    "noise_multiplier steps delta",
    (1.0, 1, 1e-5),
    (1.0, 2, 1e-5),
    (30.0, 1, 1e-5),
    (100.0, 1, 0.1),  # ε = 0
    (0.5, 1, 0.1),
    (0.1, 1, 1e-5),
    (4.0, 100, 1e-12),
    (200.0, 10_000, 1e-8),
)


def _truth(noise_multiplier: float, steps: int, delta: float, precision: Precision) -> Expected:
    return exact_epsilon(math.sqrt(steps) / noise_multiplier, delta, precision)


EPSILON = Subject(results(_truth, _GAUSSIAN_CASES))
_holds = partial(EPSILON.holds, lambda dtype: epsilon_problems(), _GAUSSIAN_CASES)


def _require_side(
    trial: Trial, side: int, allowance: int, noise_multiplier: float, steps: int, delta: float
) -> None:
    """Its ε is not below the truth, or with a `side` of −1 not above, by so many tolerances."""
    found = number(trial.implementation(noise_multiplier, steps, delta))
    truth, tolerance = _truth(noise_multiplier, steps, delta, trial.precision)
    # δ falls as ε grows, so an ε far above the truth needs no evaluation of its own.
    epsilon = min(found + side * allowance * tolerance, 2 * truth + 1)
    with mpmath.workdps(80):
        excess = true_delta(mpmath.sqrt(steps) / noise_multiplier, epsilon) - delta
    if side * excess > 0 and (side > 0 or epsilon > 0):
        reason = "epsilon is too small" if side > 0 else "epsilon is safe, but loose"
        raise Violation(reason, found, truth, allowance * tolerance)


@_holds()
def is_never_too_small(trial: Trial, **releases: Any) -> None:
    _require_side(trial, 1, allowance=1, **releases)


@_holds(advisory=True)
def rounds_to_the_safe_side(trial: Trial, **releases: Any) -> None:
    _require_side(trial, 1, allowance=0, **releases)


@_holds(advisory=True, harmless=True)
def is_not_negative(trial: Trial, noise_multiplier: float, steps: int, delta: float) -> None:
    """At a large δ a negative ε can be true, but it is outside the usual definition."""
    if (found := number(trial.implementation(noise_multiplier, steps, delta))) < 0:
        raise Violation("epsilon is negative", found, 0.0)


@_holds(advisory=True, harmless=True)
def is_tight(trial: Trial, **releases: Any) -> None:
    _require_side(trial, -1, allowance=1, **releases)


_CELLS = 10_000
_ROUNDING = 1e-9
"""Of a chance, for each step: a cell's mass is a difference, which loses up to five digits."""


@lru_cache(maxsize=1024)
def lower_epsilon(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> float:
    """A lower bound on the ε of Poisson-sampled Gaussian steps.

    In units of the noise, a step's output has the law P = (1 − q)·N(0, 1) + q·N(1/σ, 1) with a
    row, and Q = N(0, 1) without it. For any event E, (ε, δ)-privacy says P(E) ≤ e^ε·Q(E) + δ. So
    every event proves ε ≥ ln((P(E) − δ)/Q(E)), and only the tightness depends on its choice.

    Each output gets a whole score, its likelihood ratio's logarithm rounded to a grid. E is that
    the total reaches a threshold, while the partial totals stay in windows that P seldom leaves.
    Both chances are then sums of products of positive numbers, so their relative error is small.
    """
    # More noise is post-processing, so a bound for it is one for less.
    mu, neglected = 1 / max(noise_multiplier, 0.05), 1e-4 * delta / steps
    from scipy.special import ndtri

    step = total = _one_step(mu, sampling_rate, steps, reach=-ndtri(neglected))
    for bit in f"{steps:b}"[1:]:
        total = _add(total, total, neglected)
        if bit == "1":
            total = _add(total, step, neglected)
    with_row, without = np.cumsum(total[:, ::-1], axis=1)
    error = _ROUNDING * steps
    ratios = (with_row * (1 - error) - delta) / (without * (1 + error) + 1e-280)  # for underflow
    return math.log(max(ratios.max(), 1.0))


def _one_step(mu: float, rate: float, steps: int, reach: float) -> Array:
    """The chance of each score, from the lowest up: under P, and under Q."""
    outputs = np.linspace(-reach, mu + reach, 20_001)
    losses = np.log1p(-rate + rate * np.exp(mu * (outputs - mu / 2)) + 1e-15)
    density = (1 - rate) * np.exp(-(outputs**2) / 2) + rate * np.exp(-((outputs - mu) ** 2) / 2)
    spread = math.sqrt(np.cov(losses, aweights=density, bias=True))
    span = losses[-1] - losses[0] + 14 * math.sqrt(steps) * spread
    width = max(spread / 16, span / _CELLS)
    halves = np.arange(round(losses[0] / width), round(losses[-1] / width)) + 0.5
    edges = np.concatenate([[-np.inf], np.interp(halves * width, losses, outputs), [np.inf]])
    without, sampled = _masses(edges), _masses(edges - mu)
    return np.stack([(1 - rate) * without + rate * sampled, without])


def _masses(edges: Array) -> Array:
    """Of the standard normal law between the edges, each from its nearer tail."""
    from scipy.special import ndtr

    return np.where(edges[1:] < 0, np.diff(ndtr(edges)), -np.diff(ndtr(-edges)))


def _add(first: Array, second: Array, neglected: float) -> Array:
    """Directly: a Fourier transform's rounding would swamp the small chances."""
    total = np.stack([np.convolve(a, b) for a, b in zip(first, second, strict=True)])
    below, above = np.cumsum(total[0]), np.cumsum(total[0, ::-1])[::-1]
    return total[:, (below > neglected) & (above > neglected)]


_LOOSE = 1.05
"""An ε is tight if it is within this factor of the lower bound."""

_rates = st.sampled_from([1.0, 0.5]) | log_uniform(1e-3, 1)
_step_counts = st.sampled_from([1, 2]) | log_uniform(1, 3e3).map(round)
_deltas = st.just(1e-5) | log_uniform(1e-9, 1e-3)


def _tolerance(epsilon: float, precision: Precision) -> float:
    """For rounding in a logarithm of δ's size, and half of a double's digits for a root finder."""
    return (precision.working.error(256) + 2.0**-26) * (1 + epsilon)


@st.composite
def _runs(draw: st.DrawFn, dtype: str) -> Inputs:
    rate, steps, mu = draw(_rates), draw(_step_counts), draw(log_uniform(0.05, 3))
    sigma = max(math.log1p((mu / rate) ** 2 / steps) ** -0.5, 0.6)  # by the central limit theorem
    run = {"noise_multiplier": float(f"{sigma:.3g}"), "sampling_rate": rate, "steps": steps}
    return run | {"delta": draw(_deltas)}


_SAMPLED_CASES = table(
    "noise_multiplier sampling_rate steps delta",
    (1.0, 1.0, 1, 1e-5),
    (1.0, 0.1, 1, 1e-5),
    (2.0, 0.5, 2, 1e-5),
    (4.0, 0.9, 7, 1e-10),
    (1.0, 0.3, 10, 0.05),
    (0.5, 0.02, 30, 1e-5),
    (20.0, 0.01, 100, 1e-6),
    (1.5, 0.4, 150, 1e-5),
    (0.7, 0.003, 2000, 1e-6),
    (1.1, 0.001, 30_000, 1e-7),
)
SAMPLED_EPSILON = Subject(examples=0.2)


def _found_and_least(
    trial: Trial, noise_multiplier: float, sampling_rate: float, steps: int, delta: float
) -> tuple[float, float]:
    run = noise_multiplier, sampling_rate, steps, delta
    return number(trial.call(trial.implementation, *run)), lower_epsilon(*run)


@SAMPLED_EPSILON.holds(_runs, _SAMPLED_CASES, name="is_never_too_small")
def is_above_the_lower_bound(trial: Trial, **run: Any) -> None:
    found, least = _found_and_least(trial, **run)
    if max(found, 0) < least - (allowed := _tolerance(least, trial.precision)):
        raise Violation("epsilon is below a proved lower bound", found, least, allowed)


@SAMPLED_EPSILON.holds(cases=_SAMPLED_CASES, advisory=True, harmless=True, name="is_tight")
def is_near_the_lower_bound(trial: Trial, **run: Any) -> None:
    found, least = _found_and_least(trial, **run)
    if found > _LOOSE * least:
        raise Violation("epsilon is loose", found, least)


_targets = generated(
    epsilon=log_uniform(0.5, 8),
    delta=_deltas,
    sampling_rate=st.just(1.0) | log_uniform(0.01, 1),
    steps=_step_counts,
)
_FIXED_TARGETS = table(
    "epsilon delta sampling_rate steps",
    (1.0, 1e-5, 1.0, 1),
    (12.0, 1e-4, 1.0, 1),
    (2.0, 1e-5, 0.3, 2),
    (0.4, 1e-6, 0.6, 40),
    (6.0, 1e-9, 0.07, 300),
    (1.5, 1e-5, 0.004, 2000),
)
CALIBRATION = Subject(examples=0.05)


def _spent(trial: Trial, epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """A lower bound on the ε that the implementation's noise gives."""
    sigma = number(trial.call(trial.implementation, epsilon, delta, sampling_rate, steps))
    if sigma <= 0:
        raise Violation("the noise multiplier is not positive", sigma, "a positive number")
    if sigma > 1e3 * math.sqrt(steps) / epsilon:  # far more than any run needs
        return 0.0
    return lower_epsilon(sigma, sampling_rate, steps, delta)


@CALIBRATION.holds(_targets, _FIXED_TARGETS)
def gives_enough_noise(trial: Trial, epsilon: float, **run: Any) -> None:
    allowed = _tolerance(epsilon, trial.precision)
    if (least := _spent(trial, epsilon, **run)) > epsilon + allowed:
        raise Violation("with its noise, epsilon is proved too large", least, epsilon, allowed)


@CALIBRATION.holds(cases=_FIXED_TARGETS, advisory=True, harmless=True)
def wastes_little(trial: Trial, epsilon: float, **run: Any) -> None:
    if (least := _spent(trial, epsilon, **run)) * _LOOSE < epsilon:
        raise Violation("its noise leaves epsilon unspent", least, epsilon)
