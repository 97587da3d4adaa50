"""Choosing the length of a step. Logits are linear in the step."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from array_api_compat import array_namespace

from refimpl.dispatch import Array, kernel
from refimpl.removal.objective import Batch, Objective, dot, total_dot

_TRIALS = 60
_SMALL_MOVE = 2.0
_TINY_MOVE = 5.0  # times the fourth root of the precision: 0.09 in float32

Result = TypeVar("Result")


class SoftmaxLine:
    """Each batch's logits and probabilities, kept current, so that a search needs no products."""

    def __init__(self, logits: list[Array], objective: Objective) -> None:
        self._logits, self._objective, self._count = logits, objective, objective.count
        self.probabilities = [softmax_probabilities(z) for z in logits]
        self.last_move = math.inf
        """The most that the last step moved a logit."""

    def advance(self, rates: list[Array], slope: float, ridge: float) -> tuple[float, list[Array]]:
        """Move to where F is nearly flat. Returns the step, and the weighted residuals' change.

        Along the direction, the logits move at `rates`, F starts at `slope`, and the penalty has
        the curvature `ridge`.
        """
        xp = array_namespace(rates[0])
        fastest = float(xp.max(xp.stack([xp.max(xp.abs(rate)) for rate in rates])))
        stretched = self._weighted(rates, power=0.5)
        curvature = float(sum(map(softmax_curvature, self.probabilities, stretched))) / self._count

        def trial(step: float) -> tuple[float, tuple[list[Array], list[Array]]]:
            p, changes = self._moved(rates, step, step * fastest)
            changes = list(self._weighted(changes))
            return total_dot(changes, rates) / self._count, (p, changes)

        step, (self.probabilities, changes) = _search(trial, slope, curvature, ridge)
        self.last_move = step * fastest
        self._logits = [z + step * rate for z, rate in zip(self._logits, rates, strict=True)]
        return step, changes

    def _weighted(self, parts: list[Array], power: float = 1) -> Iterator[Array]:
        for batch, columns in zip(self._objective.batches, parts, strict=True):
            yield self._objective.weighted(batch, columns, power)

    def _moved(
        self, rates: list[Array], step: float, move: float
    ) -> tuple[list[Array], list[Array]]:
        if move < _SMALL_MOVE:  # subtracting probabilities would lose the change in rounding
            eps = float(array_namespace(rates[0]).finfo(rates[0].dtype).eps)
            change = softmax_nudge if move < _TINY_MOVE * eps**0.25 else softmax_change
            changes = [change(p, r, step) for p, r in zip(self.probabilities, rates, strict=True)]
            return list(map(operator.add, self.probabilities, changes)), changes
        p = [softmax_probabilities(z + step * r) for z, r in zip(self._logits, rates, strict=True)]
        return p, list(map(operator.sub, p, self.probabilities))


def advance_by_batch(
    objective: Objective,
    batches: Sequence[Batch],
    w: Array,
    direction: Array,
    slope: float,
    ridge: float,
) -> tuple[float, Array]:
    """The same search from `w`, holding one batch's logits at a time and making them anew.

    Returns the step, and the change in the summed loss's gradient.
    """
    xp, count = array_namespace(w), objective.count

    def each_batch() -> Iterator[tuple[Batch, Array, Array, Array]]:
        for batch in batches:
            z = batch.logits(w)
            yield batch, z, softmax_probabilities(z), batch.logits(direction)

    shapes = [
        (softmax_curvature(p, objective.weighted(batch, r, power=0.5)), xp.max(xp.abs(r)))
        for batch, _, p, r in each_batch()
    ]
    curvature = float(sum(part for part, _ in shapes)) / count
    fastest = float(xp.max(xp.stack([rate for _, rate in shapes])))

    def trial(step: float) -> tuple[float, Array]:
        small = step * fastest < _SMALL_MOVE
        changes = (
            (b, softmax_change(p, r, step) if small else softmax_probabilities(z + step * r) - p)
            for b, z, p, r in each_batch()
        )
        pulled = sum(b.pull_back(objective.weighted(b, change)) for b, change in changes)
        return dot(pulled, direction) / count, pulled

    return _search(trial, slope, curvature, ridge)


def advance_quadratic(
    objective: Objective,
    batches: Sequence[Batch],
    probabilities: Sequence[Array] | None,
    direction: Array,
    slope: float,
    ridge: float,
) -> tuple[float, Array]:
    """The exact step if the Hessian is constant: that of squared loss, or of these probabilities.

    Returns the step, and the change in the summed loss's gradient.
    """
    xp = array_namespace(direction)
    curvature: Array = 0
    pulled = xp.zeros_like(direction)
    for number, batch in enumerate(batches):
        changes = rates = batch.logits(direction)
        if probabilities is not None:
            rates -= xp.sum(probabilities[number] * rates, axis=0)
            changes = probabilities[number] * rates
        changes = objective.weighted(batch, changes)
        curvature = curvature + xp.tensordot(changes, rates, axes=2)
        pulled = pulled + batch.pull_back(changes)
    step = -slope / (max(float(curvature), 0) / objective.count + ridge)
    return step, step * pulled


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


@kernel
def softmax_probabilities(logits: Array) -> Array:
    """Of each column, raised to about eps²: products with subnormal numbers are slow."""
    xp = array_namespace(logits)
    lowest = 2 * math.log(xp.finfo(logits.dtype).eps)
    unnormalised = xp.exp(xp.maximum(logits - xp.max(logits, axis=0), lowest))
    return unnormalised / xp.sum(unnormalised, axis=0)


@kernel
def softmax_curvature(p: Array, rates: Array) -> Array:
    """The summed loss's second derivative as the logits move at `rates`: their variance under p."""
    xp = array_namespace(p)
    return xp.sum(p * (rates - xp.sum(p * rates, axis=0)) ** 2)


@kernel
def softmax_change(p: Array, rates: Array, step: float) -> Array:
    """softmax(z + step·rates) − softmax(z) for a small move, from p = softmax(z)."""
    xp = array_namespace(p)
    growth = p * xp.expm1(step * (rates - xp.sum(p * rates, axis=0)))
    total = xp.sum(growth, axis=0)
    return (growth - p * total) / (1 + total)


@kernel
def softmax_nudge(p: Array, rates: Array, step: float) -> Array:
    """`softmax_change` for a tiny move, without `expm1`, which is slow on NumPy.

    u/(1 − u/2 + u²/12) is a Padé approximant of eᵘ − 1, with a relative error of about u⁴/720.
    """
    xp = array_namespace(p)
    u = rates - xp.sum(p * rates, axis=0)
    u *= step
    divisor = u / 12
    divisor -= 0.5
    divisor *= u
    divisor += 1
    u /= divisor
    u *= p
    total = xp.sum(u, axis=0)
    u -= p * total
    u /= 1 + total
    return u
