"""Preconditioned nonlinear conjugate gradients: two products with the rows an iteration.

The gradient is carried forward by its changes, which keep their relative accuracy in float32
however small they get.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from array_api_compat import array_namespace

from refimpl.algorithms.descent_to_delete import LabelledRows, Objective, Point, hessian_times
from refimpl.dispatch import Array, compiled
from refimpl.linear.algebra import dot, norm, softmax
from refimpl_common.memory import room
from refimpl_common.removal.layout import LOGIT_COST, spread
from refimpl_common.removal.preconditioner import Inverse

_TRIALS = 60
_SMALL_MOVE = 3.0  # of a logit
_OVERSTATED = 5  # by so much, a logit's largest move overstates the Hessian's relative change
_STEADY_FALL, _BEST_FALL, _MARGIN = 0.45, 0.2, 1.4

Result = TypeVar("Result")


class _Moving(NamedTuple):
    part: LabelledRows
    logits: Array
    probabilities: Array
    rates: Array
    """Of the logits along a direction, centred."""


class Line:
    """F at weights that move, in the dtype of the iterations."""

    def __init__(self, objective: Objective, point: Point, dtype: Any) -> None:
        w, logits = point.w, point.logits
        self.objective = replace(objective, parts=[part.cast(dtype) for part in objective.parts])
        self.w = array_namespace(w).astype(w, dtype)
        self._last_move = math.inf  # the most that the last step moved a logit
        self._held: list[tuple[Array, Array]] | None = None
        if objective.loss == "logistic" and _holds_logits(objective, w):
            known = [array_namespace(z).astype(z, dtype) for z in logits]
            self._held = [*spread(_with_probabilities, known)] or [*self._softmax()]

    def probabilities(self) -> Iterator[Array]:
        """Of each part, under logistic loss."""
        return (p for _, p in self._softmax())

    def curve(self, direction: Array) -> Array:
        """The Hessian here, times a direction."""
        return hessian_times(self.objective, self.probabilities(), direction)

    def advance(self, direction: Array, slope: float, leeway: float) -> tuple[float, Array]:
        """Move to where F, which starts at `slope`, is nearly flat.

        Returns the step's length, and the change in the gradient, whose relative error may be about
        `leeway`. The last steps of a solve are so small that the Hessian is as good as constant.
        """
        objective = self.objective
        ridge = objective.l2_reg * dot(direction, direction)
        if objective.loss == "squared" or self._last_move < _OVERSTATED * leeway:
            image = self.curve(direction)
            step = -slope / max(dot(image, direction), ridge)
            return step, step * image
        step, change = self._search_softmax(direction, slope, ridge)
        self.w = self.w + step * direction
        return step, change / objective.count + (objective.l2_reg * step) * direction

    def _softmax(self) -> Iterator[tuple[Array, Array]]:
        """Each part's logits and probabilities."""
        return iter(self._held) if self._held else map(self._of, self.objective.parts)

    def _of(self, part: LabelledRows) -> tuple[Array, Array]:
        return _with_probabilities(part.logits(self.w))

    def _search_softmax(self, direction: Array, slope: float, ridge: float) -> tuple[float, Array]:
        """The logits are linear in the step, so a trial needs no product if they are held."""
        xp, objective = array_namespace(direction), self.objective

        def rated(index: int) -> _Moving:
            part = objective.parts[index]
            z, p = self._held[index] if self._held else self._of(part)
            return _Moving(part, z, p, _centred(part.logits(direction), p))

        def shape(index: int) -> tuple[Array, Array, _Moving | None]:
            part, _, p, rates = rows = rated(index)
            return *_shape(rates, objective.weighted(part, p)), rows if self._held else None

        indices = range(len(objective.parts))
        curvatures, speeds, held = zip(*spread(shape, indices), strict=True)
        curvature = float(sum(curvatures)) / objective.count
        fastest = float(xp.max(xp.stack(speeds)))

        def moved(rows: _Moving, step: float) -> tuple[Array, Array]:
            """The probabilities after the step, and their weighted change."""
            part, z, p, rates = rows
            if step * fastest < _SMALL_MOVE:
                after, change = _small_move(p, rates, step)
            else:
                change = (after := _probabilities(z + step * rates)) - p
            return after, objective.weighted(part, change)

        def trial_by_products(step: float) -> tuple[float, Array]:
            def pulled(index: int) -> Array:
                return objective.parts[index].pull_back(moved(rated(index), step)[1])

            change = sum(spread(pulled, indices))
            return dot(change, direction) / objective.count, change

        def trial(step: float) -> tuple[float, list[tuple[Array, Array]]]:
            moves = [*spread(lambda rows: moved(rows, step), held)]
            pairs = zip(held, moves, strict=True)
            rise = sum(xp.tensordot(change, rows.rates, axes=2) for rows, (_, change) in pairs)
            return float(rise) / objective.count, moves

        def taken(rows: _Moving, move: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            return rows.part.pull_back(move[1]), (rows.logits + step * rows.rates, move[0])

        if self._held:
            step, moves = _search(trial, slope, curvature, ridge)
            change, self._held = xp.zeros_like(direction), []
            for term, outputs in spread(taken, held, moves):
                change += term
                self._held.append(outputs)
        else:
            step, change = _search(trial_by_products, slope, curvature, ridge)
        self._last_move = step * fastest
        return step, change


def descend(
    line: Line, point: Point, inverse: Inverse, tolerance: float, iterations: int, may_guess: bool
) -> tuple[Array, Array]:
    """Iterate from the float64 `point` until the gradient's norm seems to be at most `tolerance`.

    Returns the weights and that gradient, which rounding makes drift from the true one. If it
    `may_guess`, the last step takes no product, and repeats the length of the one before.
    """
    xp = array_namespace(point.w)
    w, gradient = point.w, xp.astype(point.gradient, line.w.dtype)
    direction, last_gradient, last_size = xp.zeros_like(gradient), gradient, math.inf
    step, norms = 0.0, []
    for _ in range(iterations):
        norms.append(norm(gradient))
        if not norms[-1] > tolerance:
            break
        scaled = inverse(gradient)
        size = dot(scaled, gradient)
        momentum = max(0.0, (size - dot(scaled, last_gradient)) / last_size)  # Polak-Ribière
        direction = momentum * direction - scaled
        slope = dot(gradient, direction)
        if not slope < -0.1 * size:
            direction, slope = -scaled, -size
        if not -math.inf < slope < 0:  # rounding has won
            break
        if may_guess and (fall := _expected_fall(norms)) * _MARGIN * norms[-1] < tolerance:
            w, gradient = w + step * xp.astype(direction, xp.float64), fall * gradient
            break
        step, change = line.advance(direction, slope, leeway=tolerance / norms[-1])
        last_gradient, last_size = gradient, size
        w, gradient = w + step * xp.astype(direction, xp.float64), gradient + change
    return w, xp.astype(gradient, xp.float64)


def _holds_logits(objective: Objective, w: Array) -> bool:
    """Holding every row's logits saves over half of an iteration's products.

    If they outweigh the rows, they may take an eighth of what three float64 copies of those leave.
    """
    rows, width = objective.count, objective.parts[0].x.shape[1]
    classes = objective.outputs or w.shape[0]
    spare = room() - 24 * rows * width
    return bool(LOGIT_COST * classes <= width or 80 * rows * classes <= spare / 8)


def _expected_fall(norms: list[float]) -> float:
    """The factor by which the next step should shrink the gradient; 1 if the falls are uneven."""
    if len(norms) < 2:
        return 1.0
    mean: float = (norms[-1] / norms[0]) ** (1 / (len(norms) - 1))
    fall = max(norms[-1] / norms[-2], mean, _BEST_FALL)
    return fall if fall < _STEADY_FALL else 1.0


def _search(
    trial: Callable[[float], tuple[float, Result]], slope: float, curvature: float, ridge: float
) -> tuple[float, Result]:
    """`trial(step)` gives the rise in the mean loss's slope, and a result to hand back."""
    low, high, guess = 0.0, math.inf, -slope / (curvature + ridge)
    for _ in range(_TRIALS):
        step = guess
        rise, result = trial(step)
        slope_left = 1 + (rise + step * ridge) / slope
        if -0.05 < slope_left < 0.2:
            break
        low, high = (step, high) if slope_left > 0 else (low, step)
        guess = step / max(1 - slope_left, 0.1)  # by the secant, unless it hugs an end
        if high < math.inf and not 0.05 < (guess - low) / max(high - low, 1e-300) < 0.95:
            guess = math.sqrt(low * high) if low else high / 10
    return step, result


def _with_probabilities(logits: Array) -> tuple[Array, Array]:
    return logits, _probabilities(logits)


@compiled
def _probabilities(logits: Array) -> Array:
    """Raised to about eps², since products with subnormal numbers are slow."""
    eps = array_namespace(logits).finfo(logits.dtype).eps
    return softmax(logits, axis=0, lowest=2 * math.log(eps))


@compiled
def _centred(rates: Array, p: Array) -> Array:
    """Logits' rates of change, less their mean under p, which moves no probability. In place."""
    rates -= array_namespace(p).sum(p * rates, axis=0)
    return rates


@compiled
def _shape(rates: Array, weighted_p: Array) -> tuple[Array, Array]:
    """The summed loss's second derivative as the logits move at centred `rates`; the fastest."""
    xp = array_namespace(rates)
    squares = rates * rates
    return xp.tensordot(weighted_p, squares, axes=2), xp.sqrt(xp.max(squares))


@compiled
def _small_move(p: Array, rates: Array, step: float) -> tuple[Array, Array]:
    """The probabilities after a step, and their change, which a subtraction would round away.

    With t = tanh(u/2), eᵘ − 1 is 2t/(1 − t). NumPy's `tanh` is several times as fast as `expm1`.
    """
    xp = array_namespace(p)
    change = xp.tanh(rates * (step / 2))
    change /= 1 - change
    change *= p
    total = xp.sum(change, axis=0)
    change -= p * total
    change /= total + 0.5
    return p + change, change
