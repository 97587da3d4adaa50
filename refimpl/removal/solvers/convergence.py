"""The loop behind every certificate: improve the weights, measure, and stop only within r."""

from collections.abc import Callable
from typing import Any, Self

from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.removal.objective import Objective, Point, norm
from refimpl.removal.solvers.descent import descend

_ROUNDS = 60
_STALLS = 3
_FLOAT32_REDUCTION = 1e-5

Plan = Callable[[Point, Any, int], tuple[Callable[[Array], Array], int]]
"""From a point, a dtype and a round's number: its preconditioner, and its iterations."""


class ConvergenceError(RuntimeError):
    """The radius was not reached, so nothing can be certified.

    Examples
    --------
    >>> from refimpl import RemovableClassifier
    >>> RemovableClassifier("squared", radius=1e-30).fit([[1, 0], [0, 1]], [0, 1])
    Traceback (most recent call last):
    refimpl.removal.solvers.convergence.ConvergenceError: the solver could not reach the radius ...
    """

    @classmethod
    def short_of(cls, radius: float, reached: float) -> Self:
        return cls(
            f"the solver could not reach the radius {radius:g}, only {reached:.3g}; nothing was "
            "changed. Scale the rows to about unit norm, or fit with a larger l2_reg or radius"
        )


def minimise(
    objective: Objective, start: Point, radius: float, plan: Plan, dtype: Any, coarse: Any = None
) -> Point:
    """A measured point within `radius` of the optimum. The gradient at `start` may be a guess.

    The iterations are in `dtype`. In float32 they take the shortcuts of `descend`, with products in
    the `coarse` dtype. If the measurement shows them misled, the shortcuts go, and then float32.
    """
    xp = array_namespace(start.w)
    point, stalls, shortcuts = start, 0, dtype != xp.float64
    for number in range(_ROUNDS):
        before = norm(point.gradient)
        tolerance = 0.98 * radius * objective.l2_reg
        if dtype != xp.float64:
            tolerance = max(tolerance, _FLOAT32_REDUCTION * before)
        precondition, iterations = plan(point, dtype, number)
        w, carried = descend(
            objective,
            point,
            precondition,
            dtype=dtype,
            tolerance=tolerance,
            iterations=iterations,
            shortcuts=shortcuts,
            coarse=coarse,
        )
        del precondition  # the next may be as large
        measured = objective.measure(w)
        if objective.distance_bound(measured) <= radius:
            return measured

        drift = norm(measured.gradient - carried)
        stalled = w is point.w or not drift < 0.3 * before
        if shortcuts and (stalled or norm(carried) <= radius * objective.l2_reg):  # they misled it
            shortcuts = False
        elif number and stalled:  # rounding is the limit
            stalls += dtype == xp.float64
            dtype = xp.float64
        if bool(xp.all(xp.isfinite(measured.gradient))):
            point = measured
        if stalls == _STALLS:
            break
    raise ConvergenceError.short_of(radius, objective.distance_bound(point))
