"""Softmax loss on a linear head."""

from typing import Any

from refimpl.removal.objective import Point
from refimpl.removal.solvers import preconditioner
from refimpl.removal.solvers.conjugate import ConjugateSolver
from refimpl.removal.solvers.effort import ROUGH, THOROUGH, UTMOST
from refimpl.removal.solvers.footprint import keeps_logits

# Far from the optimum the curvature soon changes, so a rough preconditioner is all that pays.
_ROUGH_ROUNDS = 5
# Near it one round is usually enough, and a new one would forget what the iterations have learnt.
_WARM_ROUNDS, _WARM_ITERATIONS = 3, 30


class LogisticSolver(ConjugateSolver):
    @staticmethod
    def _keeps_logits(rows: int, classes: int, width: int) -> bool:
        return keeps_logits(rows, width, classes)

    @staticmethod
    def _schedule(number: int, is_warm: bool) -> tuple[float, int]:
        iterations = int(min(10 * 1.3**number, 500))
        is_rough = number < (_WARM_ROUNDS if is_warm else _ROUGH_ROUNDS)
        effort = ROUGH if is_rough else min(max(THOROUGH, 2 * iterations), UTMOST)
        return effort, max(iterations, _WARM_ITERATIONS) if is_warm else iterations

    def _build(self, point: Point, dtype: Any, effort: float) -> preconditioner.Preconditioner:
        return preconditioner.build(self.objective, point.logits, point.w.shape[0], dtype, effort)
