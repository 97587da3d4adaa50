"""Softmax loss on a linear head: conjugate gradients, with curvature kept between removals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.removal import preconditioner
from refimpl.removal.blocks import Block, erase, select
from refimpl.removal.objective import Objective, Point
from refimpl.removal.preconditioner import Preconditioner
from refimpl.removal.solver import minimise

_FLOAT32_CONDITION = 1e7
# Far from the optimum the curvature soon changes, so a rough preconditioner is all that pays.
_ROUGH_ROUNDS = 4
_CACHED_ITERATIONS = 25


@dataclass(frozen=True)
class LogisticSolver:
    blocks: list[Block]
    count: int
    l2_reg: float
    radius: float
    dtype: Any
    """Of the iterations."""
    point: Point
    cached: Preconditioner | None = None

    @classmethod
    def solve(
        cls, blocks: list[Block], count: int, l2_reg: float, radius: float, start: Array
    ) -> "LogisticSolver":
        xp = array_namespace(start)
        squares = sum(float(xp.sum(block.cast(xp.float64).x ** 2)) for block in blocks)
        dtype = xp.float32 if squares / count / l2_reg < _FLOAT32_CONDITION else xp.float64
        point = Objective(blocks, count, "logistic", l2_reg).measure(start)
        return cls(blocks, count, l2_reg, radius, dtype, point)._minimised()

    @property
    def w(self) -> Array:
        return self.point.w

    def prepared(self) -> "LogisticSolver":
        """With the best preconditioner, at the optimum, ready for the next removal."""
        if self.cached is not None:
            return self
        return replace(self, cached=self._build(self.point, self.dtype, rough=False))

    def without(self, positions: Array) -> "LogisticSolver":
        gone = Objective(select(self.blocks, positions), len(positions), "logistic", self.l2_reg)
        count = self.count - gone.count
        # F is a mean over the rows, and so is its gradient.
        total = self.count * self.point.gradient - gone.count * gone.measure(self.w).gradient
        return replace(
            self.prepared(),
            blocks=erase(self.blocks, positions),
            count=count,
            point=self.point._replace(gradient=total / count),
        )._minimised()

    def _minimised(self) -> "LogisticSolver":
        cached = self.cached

        def plan(point: Point, dtype: Any, number: int) -> tuple[Callable[[Array], Array], int]:
            nonlocal cached
            if cached is not None and number < 2 and dtype == cached.basis.dtype:
                return cached, _CACHED_ITERATIONS
            rough = self.cached is None and number < _ROUGH_ROUNDS
            built = self._build(point, dtype, rough)
            cached = built if dtype == self.dtype and not rough else None
            return built, int(min(10 * 1.3**number, 500))

        objective = Objective(self.blocks, self.count, "logistic", self.l2_reg)
        point = minimise(objective, self.point, self.radius, plan, self.dtype)
        return replace(self, point=point, cached=cached)

    def _build(self, point: Point, dtype: Any, rough: bool) -> Preconditioner:
        rank = preconditioner.choose_rank(point.w.shape[0], point.w.shape[1], rough)
        blocks = [block.cast(dtype) for block in self.blocks]
        return preconditioner.build(blocks, point.logits, self.count, self.l2_reg, rank)
