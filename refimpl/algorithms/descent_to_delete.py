"""Removal by the mechanism "measured": descend to near the optimum, then add Gaussian noise.

This is the perturbed gradient descent of Neel, Roth and Sharifi-Malvajerdi, "Descent-to-Delete:
Gradient-Based Methods for Machine Unlearning" (arXiv 2007.02923), in the form that keeps a secret
state. The authors' code (github.com/sethneel/ml_data_deletion) has it as Algorithm 1. The objective
on the retained rows is

    F(w) = mean c·loss + (λ/2)‖w‖².

The loss is the softmax's cross-entropy, or half the squared distance from the one-hot label. c > 0
is the weight of a row's class, by default 1. It is fixed before any row is seen, so F depends on
the retained rows alone. Both losses are convex in the logits, and those are linear in w. So F is
λ-strongly convex, and any w is within ‖∇F(w)‖/λ of the one optimum w*.

A solver proposes weights, and `Objective.measure` takes that bound in float64. The guarantee rests
on the measurement alone: a backend may replace `minimise`, and nothing else in this file. It takes
on trust `add_noise`, `calibrate_mu`, and plain arithmetic such as `softmax` and `gram` (xᵀx).

    fit       cold, from zero, to within r
    add       cold, from the last published w, to within r; so is a `forget` without ids
    forget    warm, from the last solve's cache, to within r/√m; but
              cold, to within r/√m, if the entry is the first of its period, if a class leaves,
                  or if the last entry left no cache
              cold, to within r, leaving no cache, if it is the first solve after a load
    publish   w + N(0, σ²I), with σ = 2r/μ

μ is the largest number with Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ) ≤ δ, the exact curve of μ-GDP.

Each request is a numbered entry of a ledger, and a period is m = 256 consecutive numbers. A request
runs `solve_warm` if `is_warm`, or else `solve_cold`, and then `publish`. The cache is all that a
solve leaves: its un-noised w, the solver's hint, and the layout of the rows. A cold solve reads
none of that, only its start, the retained rows in their order, and the settings. If those rows are
so long that r/√m is near float64's rounding error, it stops at r and leaves no cache.

Sensitivity. Two solves to within ρ of the same optimum are within 2ρ of each other (Frobenius).

Theorem. Take two runs with the same settings and the same sequence of requests and loads, whose
retained rows may differ before the erasure numbered s, and are the same from it on. (In one of
them, say, a person's rows were never there.) Suppose that no solve fails in either. Then the
sequences of all models published from s on are μ-GDP of each other, and so
(ε, δ)-indistinguishable. Later requests may depend on those models.

Proof. Fix the noise before s in both runs. Let e be the first entry after s that is solved cold.

1. Both runs agree on e, and on the kind and radius of every solve after s. For these follow from
   the ledger's numbers, the requests, the loads and the rows retained from s on, and never from how
   a solve went. The rule on long rows is tested only in cold solves, but it never asks more of
   fewer or shorter rows, so rows that passed it still do when some have gone.
2. At each t with s ≤ t < e, both runs are within ρₜ of the one optimum, and so within 2ρₜ of each
   other, whatever their caches hold. Either ρₛ = r and e is the next solve (a private model's
   entry takes a number, but solves nothing), or these are at most m erasures of one period, each
   with ρₜ = r/√m. In both cases Σρₜ² ≤ r². Gaussian releases compose adaptively by adding their
   μ², which gives Σ(2ρₜ/σ)² ≤ μ².
3. The solve at e starts from zero or from a model published at or after s. So from e on, every
   cache and model is the same function in both runs of those published models, the retained rows
   and fresh noise. That is post-processing. ∎

The model at s counts in the sum even if it is solved cold, because its start saw the rows. Nothing
above depends on who else is erased, so each erasure that shares a cache has the whole guarantee.
Each model alone is also within 2r of a new fit on the retained rows, before noise.

The settings, the width, the rows' dtype, the backend and the list of classes are public; a list
that was read from the labels must be that of the retained rows. A seed must stay secret, and each
entry has its own stream of it. A request that fails publishes nothing, but whether a warm solve
fails can depend on the cache, so that fact is not covered. Two copies of a model that each make the
same erasure publish two ledgers, whose μ² add.

| Neel et al.                   | here                                               |
|-------------------------------|----------------------------------------------------|
| the loss on the current data  | F, an `Objective`                                  |
| its strong convexity m        | λ, `l2_reg`; our m is `PERIOD`                     |
| the secret parameters θ       | `Solution.w`                                       |
| learning, and unlearning      | `solve_cold` and `solve_warm`                      |
| the publishing function       | `publish`                                          |
| the distance Δ that σ hides   | 2r, twice `radius`                                 |
| the steps an update, I        | none: `solve` runs until it has measured r         |

Departures:

- The paper fixes I, and derives Δ from the loss's Lipschitz and smoothness constants and the
  number of rows. We fix r and measure the distance. So the rows may have any norm, and one
  request may remove any number of them. If the radius is not reached, we raise.
- Since only the measurement counts, any solver will do. Ours use conjugate gradients or Newton
  steps, which need far fewer passes than gradient descent, and do not project onto a bounded set.
- The paper's σ is Δ/(√2·(√(ln(1/δ) + ε) − √ln(1/δ))), from a tail bound. Ours, Δ/μ, is smaller.
- The paper's guarantee is for one published model. The periods, and the theorem, are ours.
- With g = ∇F(w), strong convexity gives ⟨g, w − w*⟩ ≥ λ‖w − w*‖². So w* is in the ball of radius
  ‖g‖/2λ about w − g/2λ. To reach r/√m under logistic loss we take that centre, which halves the
  bound at no cost.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from refimpl.accounting import calibrate_mu
from refimpl.dispatch import Array, kernel
from refimpl.linear.algebra import dot, gram, norm, one_hot, softmax
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.noise import add_noise

LOSSES = ("logistic", "squared")
PERIOD = 256
"""A rebuild costs some 200 iterations, and each fourfold period half an iteration a removal."""

_ATTEMPTS = 60
# A gradient this small, on rows of unit norm, can still be measured.
_LEAST_GRADIENT = {"logistic": 1e-15, "squared": 3e-14}
# The rounding of `Sums` grows with the square of a row far longer than the others.
_LEAST_GRADIENT_OF_SUMS = 2e-15


class ConvergenceError(RuntimeError):
    """The radius was not reached, so nothing can be certified.

    Examples
    --------
    >>> from refimpl import RemovableClassifier
    >>> RemovableClassifier("squared", radius=1e-30).fit([[1, 0], [0, 1]], [0, 1])
    Traceback (most recent call last):
    refimpl.algorithms.descent_to_delete.ConvergenceError: the solver could not reach the radius ...
    """


class LabelledRows(NamedTuple):
    """A linear map from w to logits of shape (classes, rows). A bias is a column of ones."""

    x: Array
    labels: Array

    def cast(self, dtype: Any) -> "LabelledRows":
        return LabelledRows(array_namespace(self.x).astype(self.x, dtype, copy=False), self.labels)

    def logits(self, w: Array) -> Array:
        return array_namespace(w).tensordot(w, self.x, axes=((1,), (1,)))  # w xᵀ

    def pull_back(self, residuals: Array) -> Array:
        return residuals @ self.x

    def squares(self) -> Array:
        return array_namespace(self.x).vecdot(self.x, self.x)


class Sums(NamedTuple):
    """All that squared loss needs of a linear head's rows: their summed gradient is wG − B."""

    gram: Array
    """G = Σ c·x xᵀ, in float64."""
    class_sums: Array
    """B = Σ c·onehot(y) xᵀ."""


class Point(NamedTuple):
    w: Array
    gradient: Array
    distance: float = math.inf
    """At least ‖w − w*‖."""
    logits: Sequence[Array] = ()
    """Of each part, if they take less room than its rows. They only save the solver a pass."""


@dataclass(frozen=True)
class Objective:
    """F. Whole arrays are one part: `Objective([LabelledRows(x, y)], len(x), loss, l2_reg)`."""

    parts: Sequence[LabelledRows]
    count: int
    """Of rows. A part may also hold rows of zeros, which add nothing to a gradient."""
    loss: str
    l2_reg: float
    class_weights: Array = None
    """c for each class, in float64. None stands for ones."""
    outputs: int | None = None
    """For `minimise`, if the parts are other linear maps, of a flat w: the rows of its head."""
    sums: Sequence[Sums] | None = None
    """`sums_of` each part, if F is to be measured from those, which is quicker for narrow rows."""
    lasts: bool = False
    """For `minimise`: whether many erasures are likely to use its hint."""
    map: Callable[..., Iterable[Any]] = map
    """Over the parts. Another may run them on threads."""

    def measure(self, w: Array) -> Point:
        """∇F at float64 weights, and the bound on their distance from the optimum."""
        xp, logits = array_namespace(w), []

        def of(narrow: LabelledRows) -> tuple[Array, Array]:
            z = (part := narrow.cast(xp.float64)).logits(w)
            outputs = softmax(z, axis=0) if self.loss == "logistic" else z
            residuals = outputs - one_hot(part.labels, z.shape[0], like=w, axis=0)
            return part.pull_back(self.weighted(part, residuals)), z

        if self.sums is None:
            total = xp.zeros_like(w)
            for term, z in self.map(of, self.parts):
                total += term
                logits += [z] if 4 * z.shape[0] <= w.shape[-1] else []
            gradient, error = total / self.count + self.l2_reg * w, 0.0
        else:
            mean = self.mean_sums
            gradient = w @ mean.gram - mean.class_sums + self.l2_reg * w
            # wG and B cancel, so a gradient below their rounding error would prove nothing.
            # With weights, √c and its product round each factor of x xᵀ twice more.
            roundings = 4 if self.class_weights is None else 8
            error = roundings * math.ulp(1.0) * norm(xp.abs(w) @ xp.abs(mean.gram))
        return Point(w, gradient, (norm(gradient) + error) / self.l2_reg, logits)

    def weighted(self, part: LabelledRows, columns: Array, power: float = 1) -> Array:
        """The column of each row, times that row's c to the `power`."""
        if self.class_weights is None:
            return columns
        xp = array_namespace(columns)
        return columns * xp.take(xp.astype(self.class_weights**power, columns.dtype), part.labels)

    def stretched(self, part: LabelledRows) -> Array:
        """The rows √c·x."""
        return part.x if self.class_weights is None else self.weighted(part, part.x.mT, 0.5).mT

    def sums_of(self, part: LabelledRows, classes: int) -> Sums:
        part = part.cast(array_namespace(part.x).float64)
        targets = one_hot(part.labels, classes, like=part.x, axis=0)
        return Sums(gram(self.stretched(part)), self.weighted(part, targets) @ part.x)

    @functools.cached_property
    def mean_sums(self) -> Sums:
        assert self.sums is not None
        return Sums(*(sum(each[1:], each[0]) / self.count for each in zip(*self.sums, strict=True)))


class Solution(NamedTuple):
    """The cache. It holds no noise and depends on forgotten rows, so it must never be saved."""

    w: Array
    """Within the solve's radius of the optimum."""
    point: Point
    """The last measurement."""
    hint: Any
    """Whatever `minimise` keeps for its next call."""
    expires: int = 0
    """It serves the erasures whose numbers in the ledger are below this."""


@functools.lru_cache(maxsize=64)  # a request asks several times, and μ takes a search
def noise_scale(radius: float, epsilon: float, delta: float) -> float:
    """σ = 2r/μ, rounded up."""
    return math.nextafter(2 * radius / calibrate_mu(epsilon, delta), math.inf)


def publish(w: Array, sigma: float, key: NoiseKey) -> Array:
    return add_noise(w, sigma, key)


def solve(objective: Objective, start: Array, radius: float) -> Solution:
    """Cold, from the float64 weights `start`, to within `radius`. Its cache serves no erasure."""
    return _descend(objective, objective.measure(start), radius, hint=None)


def solve_cold(
    objective: Objective, start: Array, radius: float, number: int, erases: bool, loaded: bool
) -> Solution:
    """For the ledger's entry `number`. `start` is zero, or the last published weights."""
    if (erases and loaded) or not _can_share(objective, radius):
        return solve(objective, start, radius)
    expires = (number // PERIOD + 1) * PERIOD
    if not erases:
        return solve(objective, start, radius)._replace(expires=expires)
    return _descend_to_share(objective, objective.measure(start), radius, None, expires)


def is_warm(cache: Solution, number: int, erases: bool, classes: int) -> bool:
    """Whether the ledger's entry `number` is solved from the last entry's `cache`."""
    return erases and number < cache.expires and classes == cache.w.shape[0]


def solve_warm(objective: Objective, gone: Objective, cache: Solution, radius: float) -> Solution:
    """`objective` is F on the rows that remain, and `gone` on those that have just been erased."""
    # F is a mean over rows, and so is its gradient. This estimate saves a pass over them.
    w, before = cache.point.w, (objective.count + gone.count) * cache.point.gradient
    gradient = (before - gone.count * gone.measure(w).gradient) / objective.count
    start = Point(w, gradient, logits=cache.point.logits)
    return _descend_to_share(objective, start, radius, cache.hint, cache.expires)


def noise_in(objective: Objective, w: Array, radius: float, rounding: float) -> tuple[Array, float]:
    """For verifying the published `w`: an estimate of its noise, and a bound on that one's error.

    `rounding` bounds how far storing the weights has moved them.
    """
    solved = solve(objective, array_namespace(w).zeros_like(w), radius)
    return w - solved.w, radius + solved.point.distance + rounding


def _descend(objective: Objective, point: Point, radius: float, hint: Any) -> Solution:
    """The loop behind every certificate: it returns only weights that it has measured."""
    xp, tolerance = array_namespace(point.w), radius * objective.l2_reg
    for attempt in range(_ATTEMPTS):
        w, hint = minimise(point, objective, tolerance, attempt, hint)
        if w is None:
            break
        measured = objective.measure(xp.reshape(xp.astype(w, xp.float64), point.w.shape))
        if measured.distance <= radius:
            return Solution(measured.w, measured, hint)
        if math.isfinite(measured.distance):
            point = measured
    raise ConvergenceError(
        f"the solver could not reach the radius {radius:g}, only {point.distance:.3g}; nothing was "
        "changed. Scale the rows to about unit norm, or fit with a larger l2_reg or radius"
    )


def _descend_to_share(
    objective: Objective, start: Point, radius: float, hint: Any, expires: int
) -> Solution:
    """To within r/√m."""
    share, centres = radius / math.sqrt(PERIOD), objective.loss == "logistic"
    try:
        w, point, hint, _ = _descend(objective, start, 2 * share if centres else share, hint)
    except ConvergenceError as error:
        # Falling back here would let the erased rows choose the moment of a cold solve.
        remedy = f"save the model and load it before each erasure, which needs only {radius:g}"
        raise ConvergenceError(f"{error}. Or {remedy}") from None
    if centres:
        w = w - point.gradient / (2 * objective.l2_reg)
    return Solution(w, point, hint, expires)


def _can_share(objective: Objective, radius: float) -> bool:
    """The rule on long rows: whether r/√m is clear of the rounding error.

    Step 1 of the proof needs fewer rows never to be measured from `sums` if more were not.
    """
    xp = array_namespace(objective.parts[0].labels)
    squares = [(part, part.squares()) for part in objective.parts]

    def largest(power: int) -> float:
        return max(float(xp.max(objective.weighted(*each, power=power))) for each in squares)

    least = _LEAST_GRADIENT[objective.loss] * math.sqrt(largest(2))
    if objective.sums is not None:
        least = max(least, _LEAST_GRADIENT_OF_SUMS * largest(1))
    return objective.l2_reg * radius / math.sqrt(PERIOD) >= least


@kernel
def minimise(
    point: Point, objective: Objective, tolerance: float, attempt: int, hint: Any
) -> tuple[Array | None, Any]:
    """Propose weights at which ‖∇F‖ is smaller, and at best under `tolerance`; None to give up.

    `attempt` counts this solve's earlier calls. `hint` is what the last call returned beside its
    weights, or None in a cold solve's first. Nothing else may be kept.

    This body takes one Newton step by conjugate gradients, halved until the gradient shrinks.
    """
    xp, w, gradient, size = array_namespace(point.w), point.w, point.gradient, norm(point.gradient)
    probabilities = [softmax(part.cast(w.dtype).logits(w), axis=0) for part in objective.parts]
    step, residual, direction = xp.zeros_like(w), gradient, gradient
    for _ in range(10 * math.prod(w.shape)):
        if not (square := dot(residual, residual)) > max(1e-3 * size, tolerance / 10) ** 2:
            break
        image = hessian_times(objective, probabilities, direction)
        length = square / dot(direction, image)
        step, residual = step + length * direction, residual - length * image
        direction = residual + dot(residual, residual) / square * direction
    for halvings in range(40):
        if norm(objective.measure(proposal := w - step / 2**halvings).gradient) < size:
            return proposal, None
    return (None if attempt else w), None


def hessian_times(objective: Objective, probabilities: Iterable[Array], direction: Array) -> Array:
    """∇²F · direction, for solvers. Logistic loss needs each part's softmax `probabilities`."""
    xp = array_namespace(direction)
    each = probabilities if objective.loss == "logistic" else (None for _ in objective.parts)

    def of(narrow: LabelledRows, p: Array) -> Array:
        rates = (part := narrow.cast(direction.dtype)).logits(direction)
        if p is not None:
            rates = p * (rates - xp.sum(p * rates, axis=0))
        return part.pull_back(objective.weighted(part, rates))

    total = sum(objective.map(of, objective.parts, each))
    return total / objective.count + objective.l2_reg * direction
