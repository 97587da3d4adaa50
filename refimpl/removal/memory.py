"""The memory that a removable fit, a removal or a verification takes."""

import math
from typing import Any

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.removal.blocks import block_rows, keeps_logits, keeps_moments
from refimpl.removal.certificate import Guarantee
from refimpl.removal.solvers.conjugate import float32_suffices
from refimpl.removal.solvers.effort import ROUGH, UTMOST, class_sample, softmax_sizes, squared_basis
from refimpl.removal.solvers.preconditioner import GATHERED_ENTRIES


def require_room(x: Array, classes: int, guarantee: Guarantee) -> None:
    """`x` is on the host."""
    rows, width = x.shape
    limits.require_memory(
        needed(x, classes, guarantee),
        f"a removable model of {rows:,} rows at width {width:,} with {classes:,} classes",
        "that grows with the rows, with the width and with the square of the classes, so use "
        "fewer or narrower rows, or fewer classes",
    )


def needed(x: Array, classes: int, guarantee: Guarantee) -> int:
    """Bytes at the peak, beyond what is held already. The factors are measured, on NumPy."""
    rows, d = x.shape[0], x.shape[1] + 1
    dtype: Any = np.result_type(x.dtype, np.float32)
    stored = dtype.itemsize
    size = block_rows(x.shape, guarantee.loss, accelerated=False, classes=classes)
    total = rows * (2 * stored * d + 300)  # the model's copy, the solver's, ids and digests
    total += 96 * d * classes + size * (16 * d + 40 * classes)
    if guarantee.mechanism == "guo":
        return int(total + 32 * d**2 + 8 * rows * d)
    if guarantee.loss == "squared" and keeps_moments(rows, d, classes):
        return int(total + 32 * d**2 + 8 * math.ceil(rows / size) * d * (d + classes))

    with np.errstate(over="ignore"):  # an infinite sum, like any large one, means float64
        squares = float(np.einsum("ij,ij->i", x, x, dtype=dtype, casting="unsafe").sum())
    working = 4 if float32_suffices(squares / rows + 1, guarantee.l2_reg) else 8
    total += (2 if working == stored else 2 + working) * rows * d  # one copy may be in 16 bits
    if guarantee.loss == "squared":
        return int(total + _basis(d, squared_basis(rows, d, classes, UTMOST)))
    if keeps_logits(rows, d, classes):
        total += (16 + 8 * working) * rows * classes
    shape = rows, d, classes
    return int(total + max(_preconditioner(*shape, e, size, working) for e in (ROUGH, UTMOST)))


def _basis(d: int, size: int) -> int:
    return 40 * size * (d + size)


def _preconditioner(rows: int, d: int, classes: int, effort: float, size: int, item: int) -> int:
    """With blocks of `size` rows, and numbers of `item` bytes."""
    sizes = softmax_sizes(rows, d, classes, effort)
    total = _basis(d, sizes.basis) + (24 + 4 * item) * (classes * sizes.coupled) ** 2
    total += item * classes * sizes.rank * (2 * size + 8 * d)
    total += item * sizes.sample * (d + classes)
    if sizes.rank < d:
        gathered = max(GATHERED_ENTRIES, class_sample(sizes.rank) * d)
        total += item * (sizes.sample * (d + classes) + 2 * gathered) + 24 * GATHERED_ENTRIES
    return total
