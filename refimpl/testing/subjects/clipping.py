"""Two subjects about clipping: of rows, and of the softmax gradients in a sum."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.strategies import clipping_problems, gradient_problems, safe_exponent
from refimpl.testing.target import PRECISIONS, Precision, norms
from refimpl.testing.trial import (
    Expected,
    Inputs,
    Subject,
    Trial,
    Violation,
    require_at_most,
    require_close,
    results,
)


def clipped_rows(x: Array, max_norm: float, precision: Precision) -> Expected:
    lengths = norms(x)
    clipped = np.where(lengths > max_norm, x / np.maximum(lengths, max_norm) * max_norm, x)
    return Expected(clipped, _error(x, precision) * np.abs(clipped) + precision.tiny)


def _error(x: Array, precision: Precision) -> float:
    """A norm and a scaling, twice: an implementation may step back by as much to be safe."""
    return precision.error(8, terms=x.shape[1] + 16)


def row_cases(precision: Precision) -> Iterator[Inputs]:
    rng, huge = np.random.default_rng(0), 2.0 ** safe_exponent(precision)
    near = 1 + np.outer([-1, 1], 4.0 ** -np.arange(1, 11)).ravel()
    lengths = np.array([0, 1 / huge, 1, *near, huge])[:, None]
    for x, max_norm in (
        ([[0, 0]], 1.0),
        ([[3, -4], [0.3, 0.4]], 1.0),
        (lengths * [0.6, -0.8], 1.0),
        (lengths * [0.6, -0.8], 1e-3),
        (lengths * [600, -800], 1e3),
        # Past the block sizes that a kernel is likely to have.
        (rng.normal(size=(1031, 3)), 1.5),
        (rng.normal(size=(2, 1031)), 0.3),
    ):
        yield {"x": precision.round(x), "max_norm": max_norm}


def several_rows(precision: Precision) -> Iterator[Inputs]:
    """Each end is in turn the longest row, and in turn the shortest."""
    rows = np.random.default_rng(0).normal(size=(6, 33)) * 4.0 ** np.arange(-4, 2)[:, None]
    for x in ([[3, -4], [0.3, 0.4]], rows, rows[::-1]):
        yield {"x": precision.round(x), "max_norm": 1.0}


def _extreme_cases(precision: Precision) -> Iterator[Inputs]:
    for length in (precision.largest / 2, precision.tiny, precision.tiny / 8):
        yield {"x": precision.round([[length, -length / 3]]), "max_norm": 1.0}
    yield {"x": np.ones((6, 33)), "max_norm": 1e-6}
    yield from row_cases(precision)


CLIP_ROWS = Subject(results(clipped_rows, row_cases), dtypes=tuple(PRECISIONS))
_any_problem = partial(clipping_problems, full_range=True)


def require_clipped(trial: Trial, what: str, found: Array, x: Array, max_norm: float) -> None:
    """A row that is too long breaks privacy. Any other error only departs from the definition."""
    _require_bound(found, max_norm, trial.precision)
    with trial.definition():
        require_close(what, found, clipped_rows(x, max_norm, trial.precision))


def _require_bound(clipped: Array, max_norm: float, precision: Precision) -> None:
    tolerance = max_norm * _error(clipped, precision)
    require_at_most("a row's norm", norms(clipped)[:, 0], max_norm, tolerance)


def require_rowwise(clip: Callable[[Array], Array], x: Array, precision: Precision) -> None:
    """Else one row could move a sum by more than the bound, through the others."""
    together = clip(x)
    for kept in (slice(1, None), slice(None, -1)):
        tolerance = 2 * _error(x, precision) * norms(together[kept]) + precision.tiny
        alone = Expected(clip(x[kept]), tolerance)
        require_close("a row's result, once another row is added,", together[kept], alone)


def _with_an_overflow(precision: Precision) -> Iterator[Inputs]:
    yield from row_cases(precision)
    huge = 4 * precision.largest**0.5
    yield {"x": precision.round([[huge, -huge / 3]]), "max_norm": 1.0, "overflows": True}


@CLIP_ROWS.holds(clipping_problems, _with_an_overflow)
def no_row_exceeds_the_bound(
    trial: Trial, x: Array, max_norm: float, overflows: bool = False
) -> None:
    """A row whose squares overflow may be refused or lost, but must not come through."""
    try:
        result = trial.call(trial.implementation, x, max_norm)
    except Exception:
        if overflows:
            return
        raise
    found = trial.read(result, x.shape, finite=not overflows)
    _require_bound(np.where(np.isfinite(found), found, 0), max_norm, trial.precision)


@CLIP_ROWS.holds(cases=several_rows)
def no_row_changes_another(trial: Trial, x: Array, max_norm: float) -> None:
    require_rowwise(lambda x: trial.output(x, max_norm, shape=x.shape), x, trial.precision)


@CLIP_ROWS.holds(_any_problem, _extreme_cases, advisory=True, name="matches_where_squares_overflow")
@CLIP_ROWS.holds(clipping_problems, row_cases)
def matches_the_definition(trial: Trial, x: Array, max_norm: float) -> None:
    require_clipped(trial, "the result", trial.output(x, max_norm, shape=x.shape), x, max_norm)


@CLIP_ROWS.holds(_any_problem, _extreme_cases, advisory=True)
def the_bound_is_exact_after_rounding(trial: Trial, x: Array, max_norm: float) -> None:
    for row in trial.output(x, max_norm, shape=x.shape):
        if sum(Fraction(value) ** 2 for value in row) > Fraction(max_norm) ** 2:
            raise Violation("a row's exact norm is too large", norms(row).item(), max_norm, 0.0)


@CLIP_ROWS.holds(_any_problem, _extreme_cases, advisory=True, harmless=True)
def rows_within_the_bound_are_untouched(trial: Trial, x: Array, max_norm: float) -> None:
    """So clipping twice changes nothing."""
    once = trial.output(x, max_norm, shape=x.shape)
    short = norms(x) < max_norm * (1 - PRECISIONS["float64"].error(8, x.shape[1] + 16))
    require_close("a short row", np.where(short, once, x), Expected(x, trial.precision.tiny))
    twice = trial.output(once, max_norm, shape=x.shape)
    require_close("a row clipped again", twice, Expected(once, 0.0))


def gradient_sum(w: Array, x: Array, y: Array, max_norm: float, precision: Precision) -> Expected:
    """The tolerance bounds the error's Frobenius norm, and so each entry's."""
    from scipy.special import log_softmax

    log_p = log_softmax(x @ w.T, axis=1)
    residuals = np.exp(log_p) - np.eye(len(w))[y]
    lengths = norms(residuals) * norms(x)
    factors = max_norm / np.maximum(lengths, max_norm)
    # Clipping moves no two gradients apart, and brings long ones closer.
    moved = _residual_errors(w, x, log_p, precision) * norms(x) * np.minimum(2 * factors, 1)
    summing = _scaling_error(w, len(x), precision) * (lengths * factors).sum()
    tolerance = np.minimum(moved, 2 * max_norm).sum() + summing + precision.tiny
    return Expected((residuals * factors).T @ x, tolerance)


def _residual_errors(w: Array, x: Array, log_p: Array, precision: Precision) -> Array:
    """For each row, how far rounding its logits and their softmax can move its residual."""
    shift = 2 * precision.error(2, x.shape[1]) * (abs(x) @ abs(w).T).max(axis=1, keepdims=True)
    p = np.exp(log_p)
    own = np.minimum(np.exp(np.minimum(log_p + shift, 1)) - p, 1)
    # Probabilities sum to 1, so a saturated one moves only as far as the others do.
    others = own @ (1 - np.eye(len(w))) + np.minimum(shift, 2 * (1 - p))
    return norms(np.minimum(own, others)) + precision.error(4, len(w))


def _scaling_error(w: Array, rows: int, precision: Precision) -> float:
    return precision.error(10, terms=w.size + rows + 16)


def _gradient_cases(precision: Precision) -> Iterator[Inputs]:
    rng, huge = np.random.default_rng(0), 2.0 ** safe_exponent(precision)
    for w, x, y, max_norm in (
        ([[1]], [[1]], [0], 1.0),
        ([[0], [0]], [[0]], [0], 1.0),
        ([[0], [0]], [[1]], [0], 1.0),
        ([[0], [0]], [[2]], [1], 1.0),
        ([[0], [0]], [[1.42e-3]], [1], 1e-3),
        ([[0], [0]], [[huge]], [0], 1e3),
        ([[0], [0]], [[1 / huge]], [0], 1.0),
        ([[1000], [-1000]], [[1]], [1], 1.0),
        ([[0], [0]], [[4], [-1]], [0, 0], 1.0),
        ([[0], [0]], [[2], [-8]], [0, 0], 1.0),  # the last row turns an unclipped sum round
        (rng.normal(size=(4, 7)), rng.normal(size=(3, 7)), [3, 0, 3], 2.0),
        (rng.normal(size=(3, 4)), rng.normal(size=(1031, 4)), rng.integers(3, size=1031), 0.5),
        (rng.normal(size=(20, 131)) / 8, rng.normal(size=(2, 131)), [19, 1], 0.5),
    ):
        w, x = precision.round(w), precision.round(x)
        yield {"w": w, "x": x, "y": np.array(y), "max_norm": max_norm}


GRADIENT_SUM = Subject(results(gradient_sum, _gradient_cases))


@GRADIENT_SUM.holds(gradient_problems, _gradient_cases)
def a_row_moves_the_sum_by_at_most_the_bound(
    trial: Trial, w: Array, x: Array, y: Array, max_norm: float
) -> None:
    total = trial.output(w, x, y, max_norm, shape=w.shape)
    # The first row too: it shifts every other, which shows in code that works in blocks.
    ends = {"last": slice(None, -1), "first": slice(1, None)}
    for end, kept in ends.items():
        moved, tolerance = total, _scaling_error(w, len(x), trial.precision) * max_norm
        if len(x) > 1:
            moved = total - trial.output(w, x[kept], y[kept], max_norm, shape=w.shape)
            tolerance += 2 * gradient_sum(w, x[kept], y[kept], max_norm, trial.precision).tolerance
        require_at_most(f"the {end} row's effect", norms(moved.ravel()), max_norm, tolerance)


@GRADIENT_SUM.holds(
    gradient_problems, _gradient_cases, harmless=True, name="matches_the_definition"
)
def sums_the_clipped_gradients(trial: Trial, w: Array, x: Array, y: Array, max_norm: float) -> None:
    found = trial.output(w, x, y, max_norm, shape=w.shape)
    require_close("the sum", found, gradient_sum(w, x, y, max_norm, trial.precision))
