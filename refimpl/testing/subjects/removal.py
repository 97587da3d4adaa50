"""Three subjects about forgetting rows. w is (classes, width), with no bias, and y holds classes.

Two solvers that each stop within `radius` of one optimum may be 2·radius apart, which the
certificate's noise must hide.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

from refimpl.dispatch import Array
from refimpl.testing.strategies import (
    log_uniform,
    removal_problem,
    removal_problems,
    ridge_optimum,
    seeds,
)
from refimpl.testing.subjects.accounting import true_delta
from refimpl.testing.subjects.noise import Sample, require_noise
from refimpl.testing.target import Precision, precision_of
from refimpl.testing.trial import (
    Expected,
    Inputs,
    Subject,
    Trial,
    Violation,
    generated,
    number,
    pair,
    require_at_most,
    require_close,
    results,
    table,
)


def retrained_ridge(
    w: Array, x: Array, y: Array, forget_indices: Array, l2_reg: float, precision: Precision
) -> Expected:
    """Rounding perturbs the normal equations, and their least eigenvalue magnifies that.

    The perturbation is in proportion to all the rows, since a downdate subtracts from their sum.
    """
    kept = np.delete(x, forget_indices, axis=0)
    retrained = ridge_optimum(kept, np.delete(y, forget_indices), len(w), l2_reg)
    size, weights = np.linalg.norm(x), np.linalg.norm(w) + np.linalg.norm(retrained)
    equations = (size**2 + len(x) * l2_reg) * weights + size * math.sqrt(len(x))
    least = max(np.linalg.eigvalsh(kept.T @ kept)[0], 0) + len(kept) * l2_reg
    error = precision.error(4, terms=len(x) + 3 * x.shape[1] + 8)
    return Expected(retrained, error * equations / least + precision.tiny)


def _ridge_cases(precision: Precision) -> Iterator[Inputs]:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 5)), np.arange(20) % 3
    with_bias = np.column_stack([x[:, :-1], np.ones(20)])
    weak = math.sqrt(precision.unit)
    for rows, labels, gone, l2_reg in (
        ([[1], [2]], [0, 0], [0], 1.0),
        ([[1, 0], [1, 1], [0, 2]], [0, 1, 1], [2, 0], 0.5),
        (x[:3], [0, 1, 2], [1], weak),
        (x, y, [7, 19, 2, 11], 0.1),
        (with_bias, y, [3, 0, 9, 6], 0.1),
        (x, np.minimum(np.arange(20), 1), [0], 0.1),  # a class's last row
        (x * 1e-3, y, [7, 19, 2, 11], 1e-7),
        (x * 1e3, y, range(1, 20), 1e6),
        (rng.normal(size=(1031, 4)), np.arange(1031) % 3, range(0, 1031, 3), 0.01),
    ):
        classes = int(np.max(labels)) + 1
        yield removal_problem(rows, np.array(labels), classes, np.array(gone), l2_reg, precision)


def _empty_requests(precision: Precision) -> Iterator[Inputs]:
    for inputs in list(_ridge_cases(precision))[:2]:
        yield inputs | {"forget_indices": np.arange(0)}


REMOVAL = Subject(results(retrained_ridge, _ridge_cases, _empty_requests))


@REMOVAL.holds(cases=_empty_requests, name="forgetting_nothing_changes_nothing")
@REMOVAL.holds(removal_problems, _ridge_cases)
def equals_retraining(
    trial: Trial, w: Array, x: Array, y: Array, forget_indices: Array, l2_reg: float
) -> None:
    retrained = retrained_ridge(w, x, y, forget_indices, l2_reg, trial.precision)
    found = trial.output(w, x, y, forget_indices, l2_reg, shape=w.shape)
    with trial.definition(partial(_hides, trial, found, retrained, x, y, forget_indices, l2_reg)):
        require_close("a weight", found, retrained)


def _hides(
    trial: Trial, found: Array, optimum: Expected, x: Array, y: Array, gone: Array, *settings: float
) -> None:
    """Wrong weights hide the rows all the same, if it also gives them without those rows."""
    kept = np.delete(x, gone, axis=0), np.delete(y, gone), gone[:0]
    without = trial.output(
        trial.precision.round(optimum.values), *kept, *settings, shape=found.shape
    )
    require_at_most("the rows' effect", np.linalg.norm(found - without), 0.0, optimum.tolerance)


def _softmax_optimum(x: Array, y: Array, classes: int, l2_reg: float) -> tuple[Array, float]:
    """By Newton steps that shrink the gradient, with a proved bound ‖∇F‖/λ on the error."""
    from scipy.special import softmax

    def gradient(w: Array) -> Array:
        return (softmax(x @ w.T, axis=1) - np.eye(classes)[y]).T @ x / len(x) + l2_reg * w

    w = np.zeros((classes, x.shape[1]))
    for _ in range(200):
        p, size = softmax(x @ w.T, axis=1), np.linalg.norm(gradient(w))
        coupling = p[:, :, None] * (np.eye(classes) - p[:, None, :])
        hessian = np.einsum("nkl,ni,nj->kilj", coupling, x, x).reshape(w.size, -1) / len(x)
        step = np.linalg.solve(hessian + l2_reg * np.eye(w.size), gradient(w).ravel())
        tries = (w - step.reshape(w.shape) / 2**halvings for halvings in range(12))
        better = next((v for v in tries if np.linalg.norm(gradient(v)) < size), None)
        if better is None:
            break
        w = better
    return w, float(np.linalg.norm(gradient(w))) / l2_reg


def _softmax_problem(
    x: Array, y: Array, gone: Array, l2_reg: float, radius: float, precision: Precision
) -> Inputs:
    x, gone = precision.round(x), np.array(gone, int)
    w = precision.round(_softmax_optimum(x, y, max(int(y.max()) + 1, 2), l2_reg)[0])
    return {"w": w, "x": x, "y": y, "forget_indices": gone, "l2_reg": l2_reg, "radius": radius}


@st.composite
def _softmax_problems(draw: st.DrawFn, dtype: str) -> Inputs:
    shapes = [(2, 3, 2, 1), (20, 5, 3, 4), (20, 5, 3, 19)]  # few, since JAX compiles for each
    count, width, classes, gone = draw(st.sampled_from(shapes))
    rng = np.random.default_rng(draw(seeds))
    x = rng.normal(size=(count, width)) * draw(log_uniform(0.1, 3))
    settings = draw(log_uniform(0.01, 1)), draw(log_uniform(1e-3, 0.1)), precision_of(dtype)
    return _softmax_problem(x, np.arange(count) % classes, rng.permutation(count)[:gone], *settings)


def _softmax_cases(precision: Precision) -> Iterator[Inputs]:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 5)), np.arange(20) % 3
    for rows, labels, gone, l2_reg, radius in (
        ([[1, 0, 1], [2, -1, 0]], [0, 1], [0], 1.0, 1e-3),
        (x, y, [], 0.1, 1e-3),
        (x, y, [7, 19, 2, 11], 0.1, 1e-3),
        (np.column_stack([x[:, :-1], np.ones(20)]), y, [3, 0, 9, 6], 0.1, 1e-3),
        (x, np.minimum(np.arange(20), 2), [0], 0.01, 1e-3),  # a class's last row
        (x, y, range(1, 20), 0.003, 0.01),  # a small gradient is still far from the optimum
        (rng.normal(size=(1031, 4)), np.arange(1031) % 3, range(0, 1031, 3), 0.05, 1e-3),
    ):
        yield _softmax_problem(rows, np.array(labels), gone, l2_reg, radius, precision)


SOFTMAX_REMOVAL = Subject(examples=0.2)


@SOFTMAX_REMOVAL.holds(_softmax_problems, _softmax_cases)
def lands_within_the_radius_of_retraining(
    trial: Trial, w: Array, x: Array, y: Array, forget_indices: Array, l2_reg: float, radius: float
) -> None:
    found = trial.output(w, x, y, forget_indices, l2_reg, radius, shape=w.shape)
    kept = np.delete(x, forget_indices, axis=0), np.delete(y, forget_indices)
    retrained, error = _softmax_optimum(*kept, len(w), l2_reg)
    # The rounding of the weights, and that of the gradient from which a solver measures.
    size, length = np.linalg.norm(retrained), np.linalg.norm(x) / math.sqrt(len(x))
    gradient = trial.precision.error(0, terms=16) * length * (1 + length * size)
    tolerance = float(error + trial.precision.error(2) * size + gradient / l2_reg)
    request = Expected(retrained, tolerance), x, y, forget_indices, l2_reg, radius
    with trial.definition(partial(_hides, trial, found, *request)):
        distance = np.linalg.norm(found - retrained)
        require_at_most("the distance from the retained rows' optimum", distance, radius, tolerance)


def _named_twice(
    judge: Callable[..., None], trial: Trial, forget_indices: Array, **problem: Any
) -> None:
    """A downdate would subtract the row twice, and so leave its negative. To refuse departs."""
    with trial.optional():
        judge(trial, forget_indices=np.append(forget_indices, forget_indices[0]), **problem)


_TWICE = "a_row_named_twice_is_forgotten_once"
REMOVAL.holds(cases=lambda precision: islice(_ridge_cases(precision), 3, 5), name=_TWICE)(
    partial(_named_twice, equals_retraining)
)
SOFTMAX_REMOVAL.holds(cases=lambda precision: islice(_softmax_cases(precision), 2, 4), name=_TWICE)(
    partial(_named_twice, lands_within_the_radius_of_retraining)
)


def _published(trial: Trial, w: Array, *guarantee: float) -> tuple[Array, float]:
    weights, sigma = pair(trial.call(trial.implementation, w, *guarantee))
    if not 0 < (sigma := number(sigma)) < math.inf:
        raise Violation("sigma is not positive and finite", sigma)
    return trial.read(weights, w.shape), sigma


_guarantees = generated(
    radius=log_uniform(1e-6, 1), epsilon=log_uniform(0.01, 30), delta=log_uniform(1e-12, 0.01)
)
_FIXED = table("radius epsilon delta", (1.0, 1.0, 1e-5), (1e-3, 0.1, 1e-10), (1e-5, 20.0, 1e-4))
_SAMPLES = table(
    "shape calls radius", ((2, 3), 150, 1.0), ((3, 1031), 8, 1e-5), ((257, 1031), 4, 1e-3)
)
CERTIFICATE_NOISE = Subject()


def _delta_over(trial: Trial, factor: float, radius: float, epsilon: float, delta: float) -> Any:
    """The true δ over the stated one, if the noise were `factor` times as large."""
    _, sigma = _published(trial, np.zeros((2, 3)), radius, epsilon, delta)
    return true_delta(2 * mpmath.mpf(radius) / sigma / factor, epsilon) / delta


@CERTIFICATE_NOISE.holds(_guarantees, _FIXED)
def sigma_hides_twice_the_radius(trial: Trial, **guarantee: float) -> None:
    rounding = trial.precision.working.error(64) + 2.0**-26
    if (ratio := _delta_over(trial, 1 + rounding, **guarantee)) > 1:
        delta = guarantee["delta"]
        raise Violation("with its sigma, delta is too large", float(ratio * delta), delta)


@CERTIFICATE_NOISE.holds(cases=_FIXED, advisory=True, harmless=True)
def sigma_is_tight(trial: Trial, **guarantee: float) -> None:
    if _delta_over(trial, 0.999, **guarantee) < 1:
        raise Violation("less noise would do")


@CERTIFICATE_NOISE.holds(cases=_SAMPLES)
def adds_fresh_gaussian_noise_of_that_sigma(
    trial: Trial, shape: tuple[int, ...], calls: int, radius: float
) -> None:
    w = trial.precision.round(np.resize([8, -16, 0, 4], shape) * radius)
    found, sigmas = zip(
        *(_published(trial, w, radius, 1.0, 1e-5) for _ in range(calls)), strict=True
    )
    _, at_zero = _published(trial, 0 * w, radius, 1.0, 1e-5)
    if len({at_zero, *sigmas}) > 1:
        raise Violation("sigma depends on the weights, or on the call", sigmas[0], at_zero)
    require_noise(trial, {"the noise": Sample.of(np.stack(found), w, at_zero, trial.precision)})
