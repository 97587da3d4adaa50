"""The tuned body of the kernel `minimise`: what each attempt of a solve does.

Squared loss on a linear head is solved exactly, by one Newton step, if that is cheap. Any other
attempt is a run of conjugate gradients. The longer a solve takes, the more is spent on their
preconditioner, which is then kept for later removals.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import issparse, vstack

from refimpl.algorithms.descent_to_delete import LabelledRows, Objective, Point, Solution
from refimpl.dispatch import Array, constant
from refimpl.linear.algebra import gram, norm, one_hot, safe_ridge, solve_psd
from refimpl_common.chunks import spans
from refimpl_common.memory import room
from refimpl_common.removal.conjugate import Line, descend
from refimpl_common.removal.layout import iteration_cost, prefers_dual
from refimpl_common.removal.preconditioner import (
    CRUDE,
    ROUGH,
    THOROUGH,
    UTMOST,
    Inverse,
    gram_inverse,
    softmax_inverse,
)
from refimpl_common.removal.sparse import diagonal_inverse

_EXACT_ATTEMPTS = 8  # all but the first only repair rounding
_CHEAP = 300  # iterations: what a fit by conjugate gradients costs on well-scaled rows
_SPARSE_PATIENCE = 1e6  # operations for each logit and weight: some 2,000 iterations
_DUAL_COLUMNS = 2048
_FLOAT32_CONDITION = 1e7
_FLOAT32_FALL = 1e-5  # the most that one attempt in float32 can shrink the gradient
_STALLS = 3
_GOOD_FALL = 1e-4  # a preconditioner that shrank the gradient this much is used again
_NEAR_MISS = 4  # and so is one whose first attempt came within this many tolerances
_REUSED_ITERATIONS = 40
# A loaded model often serves one request. This many, at twice the iterations, cost as much as a
# thorough preconditioner does.
_ROUGH_REMOVALS = 8
_POWER_STEPS = 3
_SETTLED = 0.1  # of the weights' norm: so near the optimum, the curvature hardly changes


@dataclass(frozen=True)
class Hint:
    """What one attempt leaves for the next. It depends on forgotten rows, so never save it."""

    from_model: bool
    """Whether the solve began from a model's weights, and not from zero."""
    products: Array = None
    """For an exact solve, with Z the rows √c·x: ZᵀZ, or ZZᵀ if `is_dual`."""
    is_dual: bool = False
    dtype: Any = None
    """Of the iterations."""
    inverse: Inverse | None = None
    effort: float = 0
    """What was spent on the `inverse`. It never falls: the rows stay as hard."""
    removals: int = 0
    before: float = 0
    """The gradient's norm when the last attempt began."""
    expected: Array = None
    """The gradient with which the last iterations believed they had ended, if they moved."""
    stalls: int = 0


def minimise(
    point: Point, objective: Objective, tolerance: float, attempt: int, hint: Hint | None
) -> tuple[Array | None, Hint]:
    hint = hint or Hint(from_model=norm(point.w) > 0)
    if objective.sums is not None:
        step = _solved(objective.mean_sums.gram, point.gradient, objective.l2_reg)
        return point.w - step if attempt < _EXACT_ATTEMPTS else None, hint
    exact = _exact_attempts(objective, point.w, hint)
    if attempt in exact:
        return _solve_exactly(point, objective, hint, is_first=attempt == exact[0])
    if 0 in exact:  # rounding has kept it from the radius, so the iterations begin here
        attempt, hint = attempt - len(exact), replace(hint, products=None)
    return _iterate(point, objective, tolerance, attempt, hint)


def prepared(cache: Solution, objective: Objective) -> Solution:
    """With a thorough preconditioner at the optimum, ready for many removals."""
    hint = cache.hint
    if hint is None or hint.inverse is None or hint.effort >= THOROUGH:
        return cache
    inverse = _head_inverse(Line(objective, cache.point, hint.dtype), cache.w.shape[0], THOROUGH)
    return cache._replace(hint=replace(hint, inverse=inverse, effort=THOROUGH))


def before_removal(cache: Solution, rest: Objective, gone: Objective, positions: Array) -> Solution:
    """With a hint for `rest`, which lacks the rows of `gone` that were at these host positions."""
    hint = cache.hint
    if hint is None:
        return cache
    xp, products = array_namespace(cache.w), hint.products
    if products is not None and hint.is_dual:
        stays = constant(~np.isin(np.arange(products.shape[0]), positions), products, xp.bool)
        products = xp.where(stays[:, None] & stays, products, 0)
    elif products is not None:
        products = products - sum(map(_gram, _stretched(gone)))
    hint = replace(hint, from_model=True, products=products, removals=hint.removals + 1)
    cache = cache._replace(hint=hint)
    return prepared(cache, rest) if hint.removals > _ROUGH_REMOVALS else cache


def _exact_attempts(objective: Objective, w: Array, hint: Hint) -> range:
    """The first ones if an exact solve is cheap; else after iterations have cost about as much."""
    if objective.loss != "squared" or w.ndim == 1:
        return range(0)
    rows, (classes, width) = objective.count, w.shape
    small, large = sorted((rows, width))
    if issparse(objective.parts[0].x):
        spare, is_cheap = room(), False
        if small**3 > _SPARSE_PATIENCE * classes * (rows + width):
            return range(0)
    else:
        spare = room() - 16 * rows * width
        is_cheap = 2 * small**2 * (large + small) <= _CHEAP * iteration_cost(rows, width, classes)
    if 48 * small**2 > spare / 2:
        return range(0)
    first = 0 if is_cheap or (hint.products is not None and hint.removals) else 2
    return range(first, first + _EXACT_ATTEMPTS // 2)


def _solve_exactly(
    point: Point, objective: Objective, hint: Hint, is_first: bool
) -> tuple[Array, Hint]:
    """By a width × width system, or by a rows × rows one if that is the smaller."""
    w, gradient, parts = point.w, point.gradient, objective.parts
    xp, ridge = array_namespace(w), objective.count * objective.l2_reg
    rows = LabelledRows(None, xp.concat([part.labels for part in parts]))
    if hint.products is None:
        is_dual = prefers_dual(objective.count, w.shape[1])
        z = _transposed(objective, rows) if is_dual else _stretched(objective)
        hint = replace(hint, products=sum(map(_gram, z)), is_dual=is_dual, inverse=None)
    if not hint.is_dual:
        return w - _solved(hint.products, objective.count * gradient, ridge), hint

    def fitted(targets: Array) -> Array:
        """targets · (ZZᵀ + nλI)⁻¹Z."""
        shares = _solved(hint.products, targets, ridge)
        pairs = zip(_stretched(objective), np.cumsum([p.x.shape[0] for p in parts]), strict=True)
        return sum(shares[:, end - z.shape[0] : end] @ z for z, end in pairs)

    if is_first:  # the optimum itself, which loses less to rounding than a step does
        targets = one_hot(rows.labels, w.shape[0], like=w, axis=0)
        return fitted(objective.weighted(rows, targets, power=0.5)), hint
    along = xp.concat([gradient @ z.T for z in _stretched(objective)], axis=1)
    return w - (gradient - fitted(along)) / objective.l2_reg, hint  # Woodbury's identity


def _solved(matrix: Array, rows: Array, ridge: float) -> Array:
    return solve_psd(matrix, rows, safe_ridge(matrix, ridge))


def _stretched(objective: Objective) -> Iterator[Array]:
    xp = array_namespace(objective.parts[0].labels)
    for part in (narrow.cast(xp.float64) for narrow in objective.parts):
        if issparse(part.x):
            roots = objective.weighted(part, np.ones(len(part.labels)), power=0.5)
            yield part.x.multiply(roots[:, None]).tocsr()
        else:
            yield objective.stretched(part)


def _transposed(objective: Objective, rows: LabelledRows) -> Iterator[Array]:
    """Zᵀ, some columns at a time, so that no float64 copy of dense rows is held."""
    xp, parts = array_namespace(rows.labels), objective.parts
    if issparse(parts[0].x):
        yield vstack([*_stretched(objective)]).T
        return
    for span in spans(parts[0].x.shape[1], _DUAL_COLUMNS):
        some = rows._replace(x=xp.concat([part.x[:, span] for part in parts]))
        yield objective.stretched(some.cast(xp.float64)).mT


def _gram(z: Array) -> Array:
    return (z.T @ z).toarray() if issparse(z) else gram(z)


def _iterate(
    point: Point, objective: Objective, tolerance: float, attempt: int, hint: Hint
) -> tuple[Array | None, Hint]:
    """If the measurement belies the iterations, they go on in float64, and in the end give up."""
    xp, w, gradient, size = array_namespace(point.w), point.w, point.gradient, norm(point.gradient)
    dtype = _first_dtype(objective) if hint.dtype is None else hint.dtype
    stalls = hint.stalls if attempt else 0
    is_true = hint.expected is not None and norm(gradient - hint.expected) < 0.3 * hint.before
    if attempt > 1 and not is_true:
        stalls, dtype = stalls + (dtype == xp.float64), xp.float64
    if stalls == _STALLS:
        return None, hint

    line, inverse, effort = Line(objective, point, dtype), hint.inverse, hint.effort
    is_near = attempt == 1 and size < _NEAR_MISS * tolerance
    has_served = not attempt or is_near or size < _GOOD_FALL * hint.before
    if w.ndim == 1:
        # A new attempt forgets what the iterations have learnt; only softmax's curvature moves.
        inverse = _layers_inverse(line, xp.astype(gradient, dtype))
        iterations = min(15 * 2**attempt, 500) if objective.loss == "logistic" else 500
    else:
        wanted, iterations = _schedule(objective.loss, attempt, hint.from_model)
        if objective.lasts and objective.loss == "logistic" and max(wanted, effort) < THOROUGH:
            # Removals will need a thorough preconditioner, so it may as well finish this solve.
            if size < (settled := _SETTLED * objective.l2_reg * norm(w)):
                wanted, has_served = THOROUGH, False
            else:
                tolerance = max(tolerance, 0.9 * settled)
        if inverse is not None and has_served and dtype == hint.dtype:
            iterations = max(iterations, _REUSED_ITERATIONS)
        else:
            effort = max(effort, wanted)
            inverse = _head_inverse(line, w.shape[0], effort)

    is_narrow = dtype != xp.float64
    aim = max(0.98 * tolerance, _FLOAT32_FALL * size if is_narrow else 0)
    may_guess = is_narrow and not attempt
    moved, expected = descend(line, point, inverse, aim, iterations, may_guess)
    hint = replace(hint, dtype=dtype, inverse=inverse, effort=effort, before=size, stalls=stalls)
    return moved, replace(hint, expected=None if moved is w else expected)


def _first_dtype(objective: Objective) -> Any:
    xp = array_namespace(objective.parts[0].labels)
    squares = sum(float(xp.sum(objective.weighted(p, p.squares()))) for p in objective.parts)
    is_mild = squares / objective.count / objective.l2_reg < _FLOAT32_CONDITION
    return xp.float32 if is_mild else xp.float64


def _schedule(loss: str, attempt: int, from_model: bool) -> tuple[float, int]:
    """An attempt's effort on its preconditioner, and its most iterations."""
    if loss == "squared":  # the Hessian is constant, so a new attempt only spends more on it
        return min(4 * ROUGH * 3**attempt, UTMOST), min(60 * 2**attempt, 500)
    # Far from the optimum the curvature soon changes, so a rough preconditioner is all that pays.
    # Near it one attempt is usually enough, and a new one would forget what the last had learnt.
    iterations = int(min(10 * 1.3**attempt, 500))
    effort: float = min(max(THOROUGH, 2 * iterations), UTMOST)
    if from_model:
        return ROUGH if attempt < 3 else effort, max(iterations, _REUSED_ITERATIONS)
    return CRUDE if attempt < 2 else ROUGH if attempt < 5 else effort, iterations


def _head_inverse(line: Line, outputs: int, effort: float) -> Inverse:
    xp, objective = array_namespace(line.w), line.objective
    if issparse(objective.parts[0].x):
        return diagonal_inverse(objective, line.probabilities())
    if objective.loss == "logistic" and objective.outputs != 1:
        return softmax_inverse(objective, line.probabilities(), outputs, effort)

    def rows() -> Iterator[Array]:
        z = map(objective.stretched, objective.parts)
        if objective.loss == "squared":  # one logit stands for two classes, with half of it each
            return (x * 0.5**0.5 for x in z) if objective.outputs == 1 else z
        pairs = zip(z, line.probabilities(), strict=True)
        return (x * xp.sqrt(xp.prod(p, axis=0))[:, None] for x, p in pairs)

    return gram_inverse(rows, objective, outputs, effort)


def _layers_inverse(line: Line, gradient: Array) -> Inverse:
    """For a flat w. It inverts the head's curvature, the steepest, and scales the rest to match."""
    xp, objective, outputs = array_namespace(gradient), line.objective, line.objective.outputs or 1
    size = outputs * objective.parts[0].x.shape[1]
    effort = 4 * ROUGH if objective.loss == "logistic" else THOROUGH
    head_inverse = _head_inverse(line, outputs, effort)

    # The steepest curvature of the rest, roughly, by power iteration from the gradient.
    rest = gradient[size:]
    for _ in range(_POWER_STEPS if rest.shape[0] else 0):
        unit = xp.concat([xp.zeros_like(gradient[:size]), rest / max(norm(rest), 1e-12)])
        rest = line.curve(unit)[size:]
    scale = (objective.l2_reg + max(norm(rest), objective.l2_reg)) / 2

    def inverse(gradient: Array) -> Array:
        head = head_inverse(xp.reshape(gradient[:size], (outputs, -1)))
        return xp.concat([xp.reshape(head, (-1,)), gradient[size:] / scale])

    return inverse
