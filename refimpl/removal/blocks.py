"""Rows on a backend, in blocks whose shapes do not change when rows are forgotten."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, is_jax_array

from refimpl.dispatch import Array, constant
from refimpl.removal.objective import weighted
from refimpl.removal.solvers.effort import iteration_cost

_ENTRIES_CPU = 2**20
_ENTRIES_ACCELERATOR = 2**26
_MIN_ROWS = 512
_TINY = 513  # up to here no other way is worth the choice
_NARROW = 1537  # up to here a factorisation takes a fraction of a second
_MOMENT_ITERATIONS = 4
LOGIT_COST = 4  # a logit, with what is computed from it, counts as this many entries of a row


class Block(NamedTuple):
    """The `Batch` of a linear head."""

    x: Array
    """Rows, with a last column of ones if there is a bias. Absent rows are all zeros."""
    labels: Array

    def cast(self, dtype: Any) -> "Block":
        return Block(array_namespace(self.x).astype(self.x, dtype, copy=False), self.labels)

    def logits(self, w: Array) -> Array:
        if is_jax_array(w):  # it would copy xᵀ
            return array_namespace(w).tensordot(w, self.x, axes=((1,), (1,)))
        return w @ self.x.mT

    def pull_back(self, residuals: Array) -> Array:
        return residuals @ self.x

    def stretched(self, class_weights: Array) -> "Block":
        """Each row times √c, so that a sum of x xᵀ is weighted by c."""
        if class_weights is None:
            return self
        return Block(weighted(self.x.mT, self.labels, class_weights, power=0.5).mT, self.labels)


class CoarseBlock(NamedTuple):
    """A `Block` whose products round their operands to the dtype of its rows. Never measure one."""

    block: Block

    @property
    def labels(self) -> Array:
        return self.block.labels

    def cast(self, dtype: Any) -> "CoarseBlock":
        return self

    def logits(self, w: Array) -> Array:
        xp = array_namespace(w)
        return xp.astype(self.block.logits(xp.astype(w, self.block.x.dtype)), w.dtype)

    def pull_back(self, residuals: Array) -> Array:
        xp = array_namespace(residuals)
        rounded = xp.astype(residuals, self.block.x.dtype)
        return xp.astype(self.block.pull_back(rounded), residuals.dtype)


def prefers_dual(rows: int, width: int) -> bool:
    """Whether, under squared loss, to solve a rows × rows system and not a width × width one."""
    return width > max(rows, _TINY)


def keeps_moments(rows: int, width: int, classes: int) -> bool:
    """Whether, under squared loss, width × width sums are small and cheap beyond doubt."""
    is_tall = width**3 <= iteration_cost(rows, width, classes) * _MOMENT_ITERATIONS
    return (width <= _NARROW or is_tall) and not prefers_dual(rows, width)


def moment_rows(rows: int, width: int) -> int:
    """In a block. A removal sums one block's rows again, and then every block's sums."""
    return _even_share(rows, max(2 * width, math.sqrt(100 * rows)))


def block_rows(shape: tuple[int, ...], loss: str, accelerated: bool, classes: int = 1) -> int:
    rows, width = shape
    if loss == "squared" and keeps_moments(rows, width + 1, classes):
        return moment_rows(rows, width + 1)
    # A block's float64 copy should stay in a CPU's cache.
    entries = _ENTRIES_ACCELERATOR if accelerated else _ENTRIES_CPU
    return _even_share(rows, entries / max(width, LOGIT_COST * classes))


def _even_share(rows: int, most: float) -> int:
    return math.ceil(rows / math.ceil(rows / max(most, _MIN_ROWS)))


def into_blocks(x: Array, labels: Array, size: int, like: Array, bias: bool = True) -> list[Block]:
    """Host rows as blocks of `size`, with the library and device of `like`."""
    xp = array_namespace(like)
    wide = x.dtype == np.float64
    blocks = []
    for start in range(0, len(x), size):
        count = min(size, len(x) - start)
        rows = np.zeros((size, x.shape[1] + bias), dtype=np.float64 if wide else np.float32)
        rows[:count, : x.shape[1]] = x[start : start + count]
        rows[:count, x.shape[1] :] = 1
        padded_labels = np.pad(labels[start : start + count], (0, size - count))
        blocks.append(
            Block(
                constant(rows, like, xp.float64 if wide else xp.float32),
                constant(padded_labels, like, xp.int32),
            )
        )
    return blocks


def merged(blocks: Sequence[Block], size: int) -> list[Block]:
    """Blocks of about `size` rows or more, with every row at the position that it had."""
    xp, (x, labels) = array_namespace(blocks[0].x), blocks[0]
    groups = math.ceil(len(blocks) / math.ceil(size / x.shape[0]))
    if (each := math.ceil(len(blocks) / groups)) == 1:
        return list(blocks)
    padded = [*blocks, *[Block(xp.zeros_like(x), xp.zeros_like(labels))] * (-len(blocks) % each)]
    return [
        Block(*(xp.concat(parts) for parts in zip(*padded[first : first + each], strict=True)))
        for first in range(0, len(padded), each)
    ]


def erase(blocks: Sequence[Block], positions: Array) -> list[Block]:
    """New blocks with zeros at these host positions. Untouched blocks are shared."""
    size = blocks[0].x.shape[0]
    erased = list(blocks)
    for index, offsets in _by_block(positions, size):
        keep = np.ones(size, dtype=bool)
        keep[offsets] = False
        x, labels = blocks[index]
        erased[index] = _masked(x, labels, keep)
    return erased


def select(blocks: Sequence[Block], positions: Array) -> list[Block]:
    """Only the rows at these host positions, padded to few shapes, since JAX compiles each."""
    size = blocks[0].x.shape[0]
    selected = []
    for index, offsets in _by_block(positions, size):
        x, labels = blocks[index]
        xp = array_namespace(x)
        padding = (0, -len(offsets) % (8 if len(offsets) <= 8 else 256))
        taken = constant(np.pad(offsets, padding), labels)
        real = np.pad(np.ones(len(offsets), dtype=bool), padding)
        selected.append(_masked(xp.take(x, taken, axis=0), xp.take(labels, taken), real))
    return selected


def _masked(x: Array, labels: Array, keep: Array) -> Block:
    """Multiplying by zero would leave the row's signs behind, as −0.0."""
    xp = array_namespace(x)
    mask = constant(keep, labels, xp.bool)
    return Block(xp.where(mask[:, None], x, 0), xp.where(mask, labels, 0))


def _by_block(positions: Array, size: int) -> Iterator[tuple[int, Array]]:
    indices, offsets = np.divmod(positions, size)
    for index in np.unique(indices).tolist():
        yield index, offsets[indices == index]
