"""The private rows of a fit, held in blocks so that no temporary is as large as the data."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from refimpl.dispatch import Array, Backend, backend_of, constant, hand_over, working_dtype
from refimpl.mechanisms.clipping import unit_rows

_MIN_BLOCKS = 4
_MIN_BLOCK_ENTRIES = 2**16
_MAX_BLOCK_ENTRIES_CPU = 2**21
_MAX_BLOCK_ENTRIES_ACCELERATOR = 2**27
_MAX_STACK_ENTRIES = 2**22


class Block(NamedTuple):
    x: Array
    """Rows of norm at most 1."""
    labels: Array
    """Indices into the class list."""
    weights: Array
    """Not negative, and at most 1 in total over one person's rows."""


class Rows:
    """Every statistic is a weighted sum over these rows.

    So if one row's term has norm at most Δ, one person moves the statistic by at most Δ.
    """

    def __init__(
        self, x: Array, labels: Array, weights: Array, num_classes: int, backend: Backend
    ) -> None:
        self.num_classes = num_classes
        self.xp = xp = backend.xp
        self._x, self._backend = x, backend
        accelerated = backend.on_accelerator(hand_over(x[:1, ...], backend))
        size = block_size(x.shape, num_classes, accelerated)
        self._spans: list[slice] = []
        self.blocks: list[Block] = []
        for first in range(0, x.shape[0], size):
            # Equal shapes compile once: the last block reaches back, at weight 0, to fill up.
            start = min(first, x.shape[0] - size)
            span = slice(start, start + size)
            counted = weights[span] * (np.arange(start, start + size) >= first)
            unit = self._read(span)
            self._spans.append(span)
            self.blocks.append(
                Block(unit, constant(labels[span], unit, xp.int32), constant(counted, unit))
            )

    @property
    def width(self) -> int:
        return int(self.blocks[0].x.shape[1])

    def constant(self, values: Array) -> Array:
        """Host values in the rows' dtype, on their device."""
        return constant(values, like=self.blocks[0].x)

    def total(self, statistic: Callable[..., Array], *args: object) -> Array:
        """Sum `statistic(x, labels, weights, *args)` over the blocks."""
        return functools.reduce(operator.add, (statistic(*block, *args) for block in self.blocks))

    def transform(self, row_map: Callable[..., Array], *args: object) -> None:
        """Replace each row by `row_map(row, *args)`, which must have norm at most 1."""
        for i, block in enumerate(self.blocks):
            self.blocks[i] = block._replace(x=row_map(block.x, *args))

    def restore(self) -> None:
        """Undo every `transform`."""
        for i, span in enumerate(self._spans):
            self.blocks[i] = self.blocks[i]._replace(x=self._read(span))

    def class_ranges(self) -> Iterator[tuple[int, int]]:
        """(first, count) of runs of classes whose width × width matrices are cheap to hold."""
        most = max(1, _MAX_STACK_ENTRIES // self.width**2)
        count = math.ceil(self.num_classes / math.ceil(self.num_classes / most))
        for first in range(0, self.num_classes, count):
            yield first, min(count, self.num_classes - first)

    def _read(self, span: slice) -> Array:
        return read_unit_rows(self._x[span, ...], self._backend)


def read_rows(x: Array, backend: Backend) -> Array:
    """A caller's rows on `backend`, in the working dtype."""
    return hand_over(backend_of(x).xp.astype(x, working_dtype(x), copy=False), backend)


def read_unit_rows(x: Array, backend: Backend) -> Array:
    return unit_rows(read_rows(x, backend))


def block_size(shape: tuple[int, int], num_classes: int, accelerated: bool) -> int:
    """Rows a block: as many as keep its temporaries to a fraction of the input, and in cache."""
    rows, width = shape
    most = _MAX_BLOCK_ENTRIES_ACCELERATOR if accelerated else _MAX_BLOCK_ENTRIES_CPU
    entries = min(max(rows * width / _MIN_BLOCKS, _MIN_BLOCK_ENTRIES), most)
    row_entries = max(width, 4 * num_classes)  # a softmax holds several arrays of logits
    blocks = math.ceil(rows / math.ceil(entries / row_entries))
    return math.ceil(rows / blocks)
