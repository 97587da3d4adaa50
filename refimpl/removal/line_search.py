"""Choosing a step under softmax loss. Logits are linear in the step, so this needs no products."""

import math
import operator

from array_api_compat import array_namespace

from refimpl.dispatch import Array, kernel
from refimpl.removal.objective import total_dot

_TRIALS = 60
_SMALL_MOVE = 2.0


class SoftmaxLine:
    """Each batch's logits and probabilities, kept current as the weights move."""

    def __init__(self, logits: list[Array], count: int) -> None:
        self._logits, self._count = logits, count
        self._p = [softmax_probabilities(z) for z in logits]

    def advance(self, rates: list[Array], slope: float, ridge: float) -> tuple[float, list[Array]]:
        """Move to where F is nearly flat. Returns the step, and the change in the probabilities.

        Along the direction, the logits move at `rates`, F starts at `slope`, and the penalty has
        the curvature `ridge`.
        """
        xp = array_namespace(rates[0])
        fastest = float(xp.max(xp.stack([xp.max(xp.abs(rate)) for rate in rates])))
        curvature = float(sum(map(softmax_curvature, self._p, rates))) / self._count + ridge
        low, high, guess = 0.0, math.inf, -slope / curvature
        for _ in range(_TRIALS):
            step = guess
            p, changes = self._moved(rates, step, small=step * fastest < _SMALL_MOVE)
            slope_left = 1 + (total_dot(changes, rates) / self._count + step * ridge) / slope
            if -0.05 < slope_left < 0.2:
                break
            low, high = (step, high) if slope_left > 0 else (low, step)
            guess = step / max(1 - slope_left, 0.1)  # by the secant, unless it hugs an end
            if high < math.inf and not 0.05 < (guess - low) / max(high - low, 1e-300) < 0.95:
                guess = math.sqrt(low * high) if low else high / 10
        self._logits = [z + step * rate for z, rate in zip(self._logits, rates, strict=True)]
        self._p = p
        return step, changes

    def _moved(
        self, rates: list[Array], step: float, small: bool
    ) -> tuple[list[Array], list[Array]]:
        if small:  # subtracting probabilities would lose the change in rounding
            changes = [softmax_change(p, r, step) for p, r in zip(self._p, rates, strict=True)]
            return list(map(operator.add, self._p, changes)), changes
        p = [softmax_probabilities(z + step * r) for z, r in zip(self._logits, rates, strict=True)]
        return p, list(map(operator.sub, p, self._p))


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
