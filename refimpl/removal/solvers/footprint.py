"""The bytes that the solvers take, and what they can afford. The factors are measured, on NumPy."""

import math
from typing import Any, NamedTuple, Self

from array_api_compat import array_namespace

from refimpl import limits
from refimpl.removal.blocks import LOGIT_COST, moment_rows
from refimpl.removal.objective import Objective
from refimpl.removal.solvers.effort import ROUGH, class_sample, softmax_sizes, squared_basis
from refimpl.removal.solvers.preconditioner import GATHERED_ENTRIES


class Footprint(NamedTuple):
    loss: str
    rows: int
    width: int
    """With the bias."""
    classes: int
    block: int
    """Rows in a block."""
    stored: int
    """Bytes in an entry of the rows."""
    working: int = 8
    """The same, in the iterations."""

    @classmethod
    def of(cls, objective: Objective, classes: int, dtype: Any) -> Self:
        x = objective.batches[0].x
        stored, working = (array_namespace(x).finfo(each).bits // 8 for each in (x.dtype, dtype))
        block, width = x.shape
        rows = block * len(objective.batches)
        return cls(objective.loss, rows, width, classes, block, stored, working)

    def base(self) -> int:
        """The model's rows and the solver's, ids, digests, weights and the work on one block."""
        d, classes = self.width, self.classes
        held = self.rows * (2 * self.stored * d + 300)
        return held + 96 * d * classes + self.block * (16 * d + 40 * classes)

    def moments(self) -> int:
        d, size = self.width, moment_rows(self.rows, self.width)
        merging = d * (self.stored * self.rows + 8 * size) if size > self.block else 0
        return 32 * d**2 + 8 * math.ceil(self.rows / size) * d * (d + self.classes) + merging

    def dual(self) -> int:
        return self.rows * (48 * self.rows + 32 * self.classes)

    def iterating(self, effort: float = ROUGH) -> int:
        rows, d, classes, item = self.rows, self.width, self.classes, self.working
        total = (2 if item == self.stored else 2 + item) * rows * d  # one copy may be in 16 bits
        if self.loss == "squared":
            return total + _basis(d, squared_basis(rows, d, classes, effort))
        if LOGIT_COST * classes <= d:
            total += (16 + 8 * item) * rows * classes
        sizes = softmax_sizes(rows, d, classes, effort)
        total += _basis(d, sizes.basis) + (24 + 4 * item) * (classes * sizes.coupled) ** 2
        total += item * classes * sizes.rank * (2 * self.block + 8 * d)
        total += item * sizes.sample * (d + classes)
        if sizes.rank < d:
            gathered = max(GATHERED_ENTRIES, class_sample(sizes.rank) * d)
            total += item * (sizes.sample * (d + classes) + 2 * gathered) + 24 * GATHERED_ENTRIES
        return total

    def affords(self, size: int) -> bool:
        """For what only saves time. Half is left, since we are not alone in the memory."""
        return size <= (limits.memory() - self.base()) / 2

    def affordable(self, effort: float) -> float:
        """At most `effort`. A rough preconditioner is always allowed: the guard has counted it."""
        while effort > ROUGH and not self.affords(self.iterating(effort)):
            effort = max(effort / 2, ROUGH)
        return effort


def keeps_logits(rows: int, width: int, classes: int) -> bool:
    """Whether to hold every row's logits, which saves over half of an iteration's products.

    If they outweigh the rows, they may take an eighth of what three float64 copies of those leave.
    """
    spare = limits.memory() - 24 * rows * width
    return LOGIT_COST * classes <= width or 80 * rows * classes <= spare / 8


def _basis(width: int, size: int) -> int:
    return 40 * size * (width + size)
