"""A network's last layers, made linear in their weights so that removal is a convex problem.

The idea is the mixed-linear model of Golatkar, Achille, Ravichandran, Polito and Soatto,
"Mixed-Privacy Forgetting in Deep Networks" (arXiv 2012.13431): expand the network to first order
around weights that never saw the rows, and train only the linear term. Here the logits are

    W φ + b + J u,    with the weights w = (W, b, u) as one flat vector.

| Golatkar et al.                      | here                                                  |
|--------------------------------------|-------------------------------------------------------|
| the core weights w_c                 | the layers' anchors θ₀, at which φ and J are computed |
| the user weights w_u                 | the head (W, b), and the offsets u = θ − θ₀           |
| the network's gradient ∇f at w_c     | the rows φ of a `Block`, and a `Jacobian` J           |

Departures:

- Only the last layers are trained, so the rest of the network runs once and not at each iteration.
- The head starts from zero and not from the core's output, and J goes through a fixed public head.
  A model's own head has usually seen the rows.
- The paper uses squared loss. Softmax loss is convex in w too, so we allow both.
- The paper takes an approximate Newton step, adds noise, and bounds the information that remains.
  We solve to a measured radius instead, which gives the (ε, δ) of `descent_to_delete`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.removal.blocks import Block
from refimpl.removal.objective import Batch, Objective, Point, norm
from refimpl.removal.solvers import preconditioner
from refimpl.removal.solvers.convergence import minimise
from refimpl.removal.solvers.effort import ROUGH, THOROUGH, UTMOST, squared_basis
from refimpl.removal.solvers.line_search import softmax_probabilities
from refimpl.removal.solvers.spectrum import GramInverse

_POWER_STEPS = 3


class Jacobian(NamedTuple):
    """J for one block of rows, as two products. Each computes in the dtype of its argument."""

    jvp: Callable[[Array], Array]
    """From flat offsets u to J u, of shape (outputs, rows)."""
    vjp: Callable[[Array], Array]
    """The transpose of `jvp`."""


@dataclass(frozen=True)
class LinearisedBatch:
    """The `Batch` with the logits W φ + b + J u."""

    block: Block
    jacobian: Jacobian
    outputs: int

    @property
    def labels(self) -> Array:
        return self.block.labels

    def cast(self, dtype: Any) -> "LinearisedBatch":
        return replace(self, block=self.block.cast(dtype))

    def logits(self, w: Array) -> Array:
        head, offsets = _split(w, (self.outputs, self.block.x.shape[1]))
        return self.block.logits(head) + self.jacobian.jvp(offsets)

    def pull_back(self, residuals: Array) -> Array:
        return _join(self.block.pull_back(residuals), self.jacobian.vjp(residuals))


@dataclass(frozen=True)
class OneLogit:
    """A `Batch` with one logit z, as two classes with the logits −z/2 and z/2.

    Their softmax loss is the logistic loss of z. Their squared loss is half that of z against ±1,
    plus a constant.
    """

    inner: Batch

    @property
    def labels(self) -> Array:
        return self.inner.labels

    def cast(self, dtype: Any) -> "OneLogit":
        return OneLogit(self.inner.cast(dtype))

    def logits(self, w: Array) -> Array:
        z = self.inner.logits(w)
        return array_namespace(z).concat([-z, z]) / 2

    def pull_back(self, residuals: Array) -> Array:
        return self.inner.pull_back((residuals[1:, :] - residuals[:1, :]) / 2)


@dataclass(frozen=True, kw_only=True)
class LinearisedObjective(Objective):
    blocks: Sequence[Block]
    """The head's input."""
    outputs: int


def objective_of(
    blocks: Sequence[Block],
    jacobians: Sequence[Jacobian],
    count: int,
    outputs: int,
    loss: str,
    l2_reg: float,
) -> Objective:
    """F for a head with `outputs` logits, and either a Jacobian for each block or none.

    With none, the weights are the head alone, as a matrix with the bias last.
    """
    if outputs > 1 and not jacobians:
        return Objective(blocks, count, loss, l2_reg)
    batches: Sequence[Batch] = blocks
    if jacobians:
        batches = [LinearisedBatch(*pair, outputs) for pair in zip(blocks, jacobians, strict=True)]
    if outputs == 1:
        batches = [OneLogit(batch) for batch in batches]
        l2_reg /= 2 if loss == "squared" else 1  # all of F is halved, so its optimum stays
    return LinearisedObjective(batches, count, loss, l2_reg, blocks=blocks, outputs=outputs)


def solve(objective: LinearisedObjective, radius: float, start: Array) -> Point:
    """A measured point within `radius` of the optimum."""
    xp = array_namespace(start)
    dtype = xp.float32 if start.ndim == 1 else xp.float64  # products with J are the costly ones
    plan = functools.partial(_plan, objective)
    return minimise(objective, objective.measure(start), radius, plan, dtype)


def _plan(
    objective: LinearisedObjective, point: Point, dtype: Any, number: int
) -> tuple[Callable[[Array], Array], int]:
    """Invert the head's own curvature, which is the steepest, and scale the offsets to match."""
    shape = (objective.outputs, objective.blocks[0].x.shape[1])
    if point.w.ndim == 2:  # the head alone, with one logit
        effort = min(2 * ROUGH * 2**number, UTMOST)
        return _head_inverse(objective, point, dtype, effort), min(5 * 2**number, 500)
    head_inverse = _head_inverse(objective, point, dtype, THOROUGH)
    scale = objective.l2_reg + _steepest_offset_curvature(objective, point, shape, dtype) / 2

    def precondition(gradient: Array) -> Array:
        head, offsets = _split(gradient, shape)
        return _join(head_inverse(head), offsets / scale)

    # A restart forgets what conjugate gradients have learnt; only softmax's curvature moves.
    return precondition, min(15 * 2**number, 500) if objective.loss == "logistic" else 500


def _head_inverse(
    objective: LinearisedObjective, point: Point, dtype: Any, effort: float
) -> Callable[[Array], Array]:
    xp, outputs = array_namespace(point.w), objective.outputs
    logistic = objective.loss == "logistic"
    if logistic and outputs > 1:
        head = replace(objective, batches=objective.blocks)
        return preconditioner.build(head, point.logits, outputs, dtype, effort / 10)

    def stretched() -> Iterator[Array]:
        for block, z in zip(objective.blocks, point.logits, strict=True):
            curvature = xp.prod(softmax_probabilities(z), axis=0)[:, None] if logistic else share
            yield block.cast(xp.float64).x * curvature**0.5

    share, width = min(outputs / 2, 1), objective.blocks[0].x.shape[1]
    size = squared_basis(objective.count, width, outputs, effort)
    inverse = GramInverse.of(stretched, objective.count, objective.l2_reg, size)
    return lambda gradient: xp.astype(inverse(xp.astype(gradient, xp.float64)), dtype)


def _steepest_offset_curvature(
    objective: Objective, point: Point, shape: tuple[int, int], dtype: Any
) -> float:
    """Roughly, by power iteration from the gradient."""
    xp = array_namespace(point.w)
    head, offsets = _split(xp.astype(point.gradient, dtype), shape)
    for _ in range(_POWER_STEPS):
        direction = _join(xp.zeros_like(head), offsets)
        direction = direction / xp.clip(xp.linalg.vector_norm(direction, keepdims=True), min=1e-12)
        image = xp.zeros_like(direction)
        for narrow, logits in zip(objective.batches, point.logits, strict=True):
            batch = narrow.cast(dtype)
            rates = batch.logits(direction)
            if objective.loss == "logistic":
                p = softmax_probabilities(xp.astype(logits, dtype, copy=False))
                rates = p * (rates - xp.sum(p * rates, axis=0))
            image += batch.pull_back(rates) / objective.count
        _, offsets = _split(image, shape)
    return norm(offsets)


def _split(w: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    size = shape[0] * shape[1]
    return array_namespace(w).reshape(w[:size], shape), w[size:]


def _join(head: Array, offsets: Array) -> Array:
    xp = array_namespace(head)
    return xp.concat([xp.reshape(head, (-1,)), offsets])
