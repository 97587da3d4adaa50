"""Squared loss on a linear head, where one Newton step is exact.

With G = Σ c·x xᵀ and B = Σ c·onehot(y) xᵀ over the n retained rows, where c is the weight of a
row's class, ∇F(w) = (wG − B)/n + λw, and the Hessian is G/n + λI. The sums are kept in float64
block by block, and a block that loses a row is summed again. Subtracting the row would be quicker,
but would leave its rounding error in the gradient that the certificate rests on.

Those sums cost the square of the width, and the step its cube. Where that is more than conjugate
gradients cost, `WideSquaredSolver` takes over, and measures the gradient from the rows themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from array_api_compat import array_namespace, device

from refimpl.dispatch import Array, kernel
from refimpl.removal.blocks import Block, erase, keeps_moments
from refimpl.removal.objective import Objective, Point, indicators, norm, weighted
from refimpl.removal.solvers.conjugate import ConjugateSolver
from refimpl.removal.solvers.convergence import ConvergenceError
from refimpl.removal.solvers.effort import ROUGH, UTMOST, squared_basis
from refimpl.removal.solvers.spectrum import GramInverse

_REFINEMENTS = 8


class Moments(NamedTuple):
    gram: Array
    class_sums: Array

    @classmethod
    def of(cls, block: Block, classes: int, class_weights: Array = None) -> "Moments":
        block = block.cast(array_namespace(block.x).float64)
        x, targets = (
            block.stretched(class_weights).x,
            indicators(block.labels, classes, block.x.dtype),
        )
        return cls(x.mT @ x, weighted(targets, block.labels, class_weights) @ block.x)

    @classmethod
    def mean(cls, parts: list["Moments"], count: int) -> "Moments":
        return cls(*(sum(terms[1:], terms[0]) / count for terms in zip(*parts, strict=True)))

    def gradient(self, w: Array, l2_reg: float) -> Array:
        return w @ self.gram - self.class_sums + l2_reg * w


@dataclass(frozen=True)
class SquaredSolver:
    objective: Objective
    radius: float
    moments: list[Moments]
    w: Array

    @classmethod
    def solve(
        cls, objective: Objective, radius: float, start: Array
    ) -> "SquaredSolver | WideSquaredSolver":
        (classes, width), c = start.shape, objective.class_weights
        if not keeps_moments(objective.count, width, classes):
            return WideSquaredSolver.solve(objective, radius, start)
        moments = [Moments.of(block, classes, c) for block in objective.batches]
        return cls(objective, radius, moments, start).minimised()

    def prepared(self) -> "SquaredSolver":
        return self

    def without(self, positions: Array) -> "SquaredSolver":
        blocks = erase(self.objective.batches, positions)
        moments = [
            kept if new is old else Moments.of(new, self.w.shape[0], self.objective.class_weights)
            for new, old, kept in zip(blocks, self.objective.batches, self.moments, strict=True)
        ]
        rest = replace(self.objective, batches=blocks, count=self.objective.count - len(positions))
        return replace(self, objective=rest, moments=moments).minimised()

    def minimised(self) -> "SquaredSolver":
        xp, w, l2_reg = array_namespace(self.w), self.w, self.objective.l2_reg
        mean = Moments.mean(self.moments, self.objective.count)
        # With weights, √c and its product round each factor of x xᵀ twice more.
        roundings = 4 if self.objective.class_weights is None else 8
        error = roundings * float(xp.finfo(xp.float64).eps)
        for _ in range(_REFINEMENTS):  # later steps only repair rounding
            w = w - newton_step(mean.gram, mean.gradient(w, l2_reg), l2_reg)
            # wG and B cancel, so a gradient below their rounding error would prove nothing.
            rounding = error * norm(xp.abs(w) @ xp.abs(mean.gram))
            bound = (norm(mean.gradient(w, l2_reg)) + rounding) / l2_reg
            if bound <= self.radius:
                return replace(self, w=w)
        raise ConvergenceError.short_of(self.radius, bound)


class WideSquaredSolver(ConjugateSolver):
    @staticmethod
    def _keeps_logits(rows: int, classes: int, width: int) -> bool:
        return False

    @staticmethod
    def _schedule(number: int, is_warm: bool) -> tuple[float, int]:
        """The Hessian is constant, so the only cause to start again is to spend more on it."""
        return min(4 * ROUGH * 3**number, UTMOST), min(60 * 2**number, 500)

    def _build(self, point: Point, dtype: Any, effort: float) -> GramInverse:
        objective, (classes, width) = self.objective, point.w.shape
        return GramInverse.of(
            lambda: (b.cast(dtype).stretched(objective.class_weights).x for b in objective.batches),
            objective.count,
            objective.l2_reg,
            squared_basis(objective.count, width, classes, effort),
        )


def solve_unregularised(blocks: Sequence[Block], count: int, start: Array) -> Array:
    """w − H⁺∇F(w) at λ = 0. In H's null space w stays as it was, so nothing can be certified."""
    xp, outputs = array_namespace(start), start.shape[0]
    mean = Moments.mean([Moments.of(block, max(outputs, 2)) for block in blocks], count)
    if outputs == 1:  # the targets are ±1
        mean = mean._replace(class_sums=mean.class_sums[1:, :] - mean.class_sums[:1, :])
    values, vectors = xp.linalg.eigh(mean.gram)
    nonzero = xp.abs(values) > xp.finfo(xp.float64).eps * values.shape[0] * xp.max(xp.abs(values))
    pseudo_inverse = (vectors * (1 / xp.where(nonzero, values, xp.inf))) @ vectors.mT
    return start - mean.gradient(start, 0.0) @ pseudo_inverse


@kernel
def newton_step(gram: Array, gradient: Array, l2_reg: float) -> Array:
    """gradient · (gram + λI)⁻¹, for a positive semidefinite `gram`. Backends use Cholesky."""
    return array_namespace(gram).linalg.solve(with_ridge(gram, l2_reg), gradient.mT).mT


def with_ridge(gram: Array, l2_reg: float) -> Array:
    xp = array_namespace(gram)
    identity = xp.eye(gram.shape[0], dtype=gram.dtype, device=device(gram))
    # The second term keeps the matrix invertible when λ is lost in its rounding.
    return (
        gram + (l2_reg + 4 * float(xp.finfo(gram.dtype).eps) * xp.linalg.diagonal(gram)) * identity
    )
