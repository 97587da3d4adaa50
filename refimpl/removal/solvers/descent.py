"""Preconditioned nonlinear conjugate gradients: two matrix products an iteration.

The gradient is carried forward by its changes, which keep their relative accuracy in float32
however small they get. No guarantee rests on this file: the result is measured afterwards.

An error in a step is in proportion to that step, so the last steps, which are the smallest, can
take shortcuts. They treat the softmax's curvature as constant, and take their products in 16 bits.
The very last takes no product, and repeats the length of the one before.
"""

import math
from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.removal.blocks import CoarseBlock
from refimpl.removal.objective import Objective, Point, dot, norm
from refimpl.removal.solvers.line_search import SoftmaxLine, advance_by_batch, advance_quadratic

_COARSE_FROM = 50  # times the tolerance: bfloat16 gets a step's change right to about 1 in 200
_FROZEN_FROM = 5  # the largest move of a logit overstates the relative change of the curvature
_STEADY_FALL, _BEST_FALL, _MARGIN = 0.45, 0.2, 1.4


def descend(
    objective: Objective,
    start: Point,
    precondition: Callable[[Array], Array],
    *,
    dtype: Any,
    tolerance: float,
    iterations: int,
    shortcuts: bool = False,
    coarse: Any = None,
) -> tuple[Array, Array]:
    """Iterate in `dtype` until the gradient's norm seems to be at most `tolerance`.

    Returns the weights and that gradient, which rounding makes drift from the true one. `coarse` is
    the 16-bit dtype for the `shortcuts`, if the batches are a linear head's and the device has one.
    """
    xp = array_namespace(start.w)
    batches = [batch.cast(dtype) for batch in objective.batches]
    gradient = xp.astype(start.gradient, dtype)
    count, is_softmax, line = objective.count, objective.loss == "logistic", None
    if is_softmax and objective.keeps_logits:
        line = SoftmaxLine([xp.astype(z, dtype) for z in start.logits], objective)
    # Without the line, the logits themselves would be computed in 16 bits.
    may_coarsen = shortcuts and coarse is not None and not (is_softmax and line is None)
    w, direction, last_gradient, last_size = start.w, xp.zeros_like(gradient), gradient, math.inf
    step, norms = 0.0, []

    for _ in range(iterations):
        norms.append(norm(gradient))
        if not norms[-1] > tolerance:
            break
        scaled = precondition(gradient)
        size = dot(scaled, gradient)
        momentum = max(0.0, (size - dot(scaled, last_gradient)) / last_size)  # Polak-Ribière
        direction = momentum * direction - scaled
        if may_coarsen and norms[-1] < _COARSE_FROM * tolerance:
            if not isinstance(batches[0], CoarseBlock):
                batches = [CoarseBlock(block.cast(coarse)) for block in batches]
            # The weights must move along the very direction that is multiplied.
            direction = xp.astype(xp.astype(direction, coarse), dtype)
        slope = dot(gradient, direction)
        if not slope < -0.1 * size:
            direction, slope = -scaled, -size
        if not -math.inf < slope < 0:  # rounding has won
            break
        if shortcuts and (fall := _expected_fall(norms)) * _MARGIN * norms[-1] < tolerance:
            w, gradient = w + step * xp.astype(direction, xp.float64), fall * gradient
            break

        ridge = objective.l2_reg * dot(direction, direction)
        if not is_softmax:
            step, pulled = advance_quadratic(objective, batches, None, direction, slope, ridge)
        elif line is None:
            here = xp.astype(w, dtype)
            step, pulled = advance_by_batch(objective, batches, here, direction, slope, ridge)
        elif shortcuts and line.last_move * norms[-1] < _FROZEN_FROM * tolerance:
            p = line.probabilities
            step, pulled = advance_quadratic(objective, batches, p, direction, slope, ridge)
        else:
            step, changes = line.advance([b.logits(direction) for b in batches], slope, ridge)
            pulled = sum(b.pull_back(change) for b, change in zip(batches, changes, strict=True))

        last_gradient, last_size = gradient, size
        gradient = gradient + pulled / count + (objective.l2_reg * step) * direction
        w = w + step * xp.astype(direction, xp.float64)
    return w, xp.astype(gradient, xp.float64)


def _expected_fall(norms: list[float]) -> float:
    """The factor by which the next step should shrink the gradient; 1 if the falls are uneven."""
    if len(norms) < 2:
        return 1.0
    mean: float = (norms[-1] / norms[0]) ** (1 / (len(norms) - 1))
    fall = max(norms[-1] / norms[-2], mean, _BEST_FALL)
    return fall if fall < _STEADY_FALL else 1.0
