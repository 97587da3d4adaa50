"""One device's rows, cut into blocks and rounded: once for each frame, if they can be kept.

What a row adds must not depend on its place or on the number of rows. A compiler may round a
ragged edge differently, so outside NumPy every block has one public shape, and is filled up.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import array_namespace, device

from refimpl.algorithms.private_descent import SPARSE_CENTRE
from refimpl.algorithms.rounding import Frame, described
from refimpl.dispatch import Array, Backend, backend_of, constant, hand_over, to_host
from refimpl.inputs.batches import Batch
from refimpl.inputs.labels import class_indices, joined
from refimpl.inputs.sparse import CompressedRows, expanded
from refimpl.mechanisms.clipping import unit_rows
from refimpl.mechanisms.exact_sum import FEW_ROWS, Rounded
from refimpl_common import chunks, memory
from refimpl_common.sources import ScratchFile, Source
from refimpl_common.survey import Survey, training_order
from refimpl_common.threads import Threads

LANES = 16
"""On a CPU, a block is filled up to a whole number of vectors."""
MANY_ROWS = 1024
"""A block can hold a person with this many."""
_MAX_ROWS = 2**15
_AMPLE_ROWS = 2**13  # such a block outweighs the sum that it is added to
_THREAD_PRODUCTS = 2**26  # with fewer in a step, a thread mostly waits for the interpreter
_SMALL_STREAM = 2**27  # bytes; a stream that is no larger is not read again for each step
# Rough bytes: for a block's entry or logit while it is worked on, and for a kept row's other parts.
_WORK_BYTES, _ROW_BYTES = 24, 48


class Blocks:
    """Rounded blocks are kept on the device if they fit in `room`. Else they go to the host's
    memory if the source is in memory, or to `scratch` if there is one. Else each pass makes them
    again. `reserved` is the bytes that the fit needs on the device for other things.
    """

    def __init__(
        self,
        source: Source,
        count: int,
        survey: Survey,
        backend: Backend,
        threads: Threads,
        reserved: float = 0,
        scratch: ScratchFile | None = None,
    ) -> None:
        self.source, self.count, self.survey, self.scratch = source, count, survey, scratch
        self.like = _working_array(source.reader.sample, backend)
        """A float32 array on the blocks' device."""
        self.backend = backend_of(self.like)
        self.accelerated = self.backend.on_accelerator(self.like)
        self.any_shape = self.backend.name == "numpy"
        # Workers exchange a person's rows as dense records.
        self.sparse = survey.sparse and self.backend.has_cpu_kernels() and not survey.holders
        self.size = self._block_size()
        if source.in_memory and count and self.backend.has_cpu_kernels():
            self.size = self._shared_out(threads.count)
        self.room = self._room_for_rows(reserved)
        self._threads = threads if self.backend.has_cpu_kernels() else None
        self._sums_room = memory.spare()
        self._order = training_order(survey.classes).astype(np.int32)
        self._held: list[Batch] = []
        self._raw: list[Batch] = []
        self._kept: Callable[[], Iterator[Rounded]] | None = None

    def see(self, frame: Frame) -> None:
        """Round in this frame from now on. Its arrays are on this device."""
        self.frame, self._kept = frame, None
        if self.scratch is not None:
            self.scratch.clear()

    def rounded(self, again: bool) -> Iterator[Rounded]:
        """`again` says that more passes are likely, for which a copy off the device would pay."""
        if self._kept is not None:
            return self._kept()

        def work(x: Array, labels: Array, groups: Array) -> Rounded:
            present = np.ones(len(labels), bool)
            return self.describe(*self.frame.round(x), self.frame.labels(labels), present)

        return self._keeping(self.map(work, self._blocks()), again)

    def on_host(self) -> Iterator[tuple[Array, Array, Array, Array]]:
        """The q, lengths, labels and groups of each block, unfilled."""

        def work(x: Array, labels: Array, groups: Array) -> tuple[Array, Array, Array, Array]:
            q, lengths = (to_host(part)[: len(labels)] for part in self.frame.round(x))
            return q, lengths, self.frame.labels(labels), groups

        return self.map(work, self._blocks() if self.count else ())

    def read_again(self) -> None:
        """A source that changes from pass to pass then raises before anything is released."""
        if not self.source.is_kept:
            deque(self._blocks() if self.accelerated else self.source.batches(), maxlen=0)

    def map(
        self, work: Callable[..., Any], items: Iterable[Any], entries: int = 0
    ) -> Iterator[Any]:
        """`itertools.starmap`, on threads where they help. Each result is a sum of `entries`."""
        if self._threads is None:
            return itertools.starmap(work, items)
        return self._threads.map(work, items, self._sums_room / (_WORK_BYTES * entries or 1))

    def describe(self, q: Array, lengths: Array, labels: Array, present: Array) -> Rounded:
        """A block from arrays that are on the device or on the host, and may be short."""
        size = self.padded(len(present))
        return described(*(self._upload(_filled(a, size)) for a in (q, lengths, labels, present)))

    def numbered(self, y: Array) -> Array:
        """Each label's row in the weights."""
        if self.survey.multilabel or self.survey.numeric:
            return y
        return self._order[class_indices(y, self.survey.classes)]

    def padded(self, count: int) -> int:
        """The rows of the blocks that hold `count`."""
        return max(count, 1) + -max(count, 1) % (LANES if self.any_shape else self.size)

    def bytes_kept(self, entry_bytes: int = 1) -> int:
        survey = self.survey
        beside = len(survey.classes) * survey.multilabel + _ROW_BYTES
        if self.sparse:  # three times a byte and its place, since products keep two more copies
            return 15 * (survey.nonzeros + (SPARSE_CENTRE + 1) * self.count) + beside * self.count
        return self.padded(self.count) * (entry_bytes * (survey.width + 1) + beside)

    def _block_size(self) -> int:
        """A power of two, from public facts alone."""
        width, classes = 1 if self.sparse else self.survey.width, len(self.survey.classes)
        in_cache = chunks.block_rows(max(width, 4 * classes), least=_AMPLE_ROWS)
        most = min(chunks.block_rows(max(width, classes), self.like, scale=8), _MAX_ROWS)
        rows = most if self.accelerated else min(most, in_cache)
        size = max(1 << (rows.bit_length() - 1), LANES)
        if self.survey.grouped:  # people of each size fill a block up
            return max(min(size, _AMPLE_ROWS), 0 if self.any_shape else MANY_ROWS)
        if self.source.in_memory or self.accelerated or self.sparse:
            return size
        return max(size // 2, LANES)  # each is a copy, and several are on their way

    def _shared_out(self, threads: int) -> int:
        """Equal shares, for as many threads as there is work for.

        This follows the number of rows, so it is only for the CPU's compiled kernels, which give a
        row the same bits in a block of any shape.
        """
        products = self.count * self.survey.width * max(len(self.survey.classes), 32)
        threads = min(threads, 1 + products // _THREAD_PRODUCTS)
        share = math.ceil(self.count / (threads * math.ceil(self.count / (self.size * threads))))
        # With groups, there is room for empty seats, and for a person at the end.
        return self.padded(share * 9 // 8 + FEW_ROWS if self.survey.grouped else share)

    def _room_for_rows(self, reserved: float) -> float:
        if not self.accelerated:  # a stream takes no memory that grows with it
            return math.inf if self.source.in_memory else memory.spare(_SMALL_STREAM)
        width, classes = self.survey.width, len(self.survey.classes)
        reserved += _WORK_BYTES * self.size * (width + 2 * classes)
        what = f"a fit of {classes:,} classes at width {width:,}"
        memory.require_room(reserved, self.like, what, "fewer classes or narrower rows take less")
        return memory.room(self.like) - reserved

    def _keeping(self, made: Iterable[Rounded], again: bool) -> Iterator[Rounded]:
        on_device = self.bytes_kept() <= self.room
        shelf: Any = [] if on_device or self.source.in_memory else self.scratch
        if shelf is None or not (on_device or again):
            yield from made
            return
        for rows in made:
            shelf.append(rows if on_device else [*map(to_host, rows)])
            yield rows

        def uploaded() -> Iterator[Rounded]:
            return (Rounded(*map(self._upload, parts)) for parts in shelf)

        self._kept = shelf.__iter__ if on_device else uploaded

    def _blocks(self) -> Iterable[Batch]:
        """`x` is ready to be rounded, and the labels are on the host, in the order of training."""
        if self._raw:
            return self._raw
        # A worker with no rows still takes part in each sum.
        cut = self._cut() if self.count else [self._empty()]
        made = (Batch(self._working(x), y, groups) for x, y, groups in cut)
        sample = self.source.reader.sample
        in_place = self.source.in_memory and backend_of(sample).name == self.backend.name
        has_room = self.bytes_kept(4) + self.bytes_kept() <= self.room
        if self.accelerated and has_room and not in_place:  # so that rows are uploaded once
            self._raw = list(made)
        return self._raw or made

    def _cut(self) -> Iterator[Batch]:
        """Views of a batch that will do as it lies. Others are copied together into whole blocks,
        since they are too small, or the source may write its next batch over them.
        """
        parts: list[Batch] = []
        x: Array = None
        used = 0

        def block() -> Batch:
            rows, y, groups = zip(*parts, strict=True)
            return Batch(
                CompressedRows.joined([*rows]) if x is None else x[:used],
                np.concatenate(y),
                None if groups[0] is None else joined(groups),
            )

        batches = self._held or (self._numbered(batch) for _, batch in self.source.batches())
        if self.source.may_be_held:
            batches = self._held = list(batches)
        for batch in batches:
            count = batch.x.shape[0]
            is_ample = self.any_shape and not self.survey.sparse and 2 * count >= self.size
            if self.source.in_memory or (self.source.is_kept and is_ample and not used):
                yield from map(batch.rows, chunks.spans(count, self.size))
                continue
            start = 0
            while start < count:
                rows, *columns = batch.rows(slice(start, start := start + self.size - used))
                if not self.sparse:
                    x = x if used else np.empty((self.size, rows.shape[1]), self._host_dtype())
                    x[used : used + len(rows)] = expanded(rows)
                copies = (None if c is None else c.copy() for c in columns)
                parts.append(Batch(rows if self.sparse else None, *copies))
                if (used := used + len(rows)) == self.size:
                    yield block()
                    parts, used = [], 0
        if used:
            yield block()

    def _numbered(self, batch: Batch) -> Batch:
        """With its labels numbered. NumPy reads floats where they lie, if it can."""
        x, y, groups = batch
        xp = array_namespace(x)
        if self.any_shape and x.dtype in (xp.float32, xp.float64):
            x = to_host(x)
        return Batch(x, self.numbered(y), groups)

    def _empty(self) -> Batch:
        x: Array = np.zeros((0, self.survey.width), self._host_dtype())
        x = CompressedRows(scipy.sparse.csr_array(x)) if self.sparse else x
        if self.survey.numeric:
            return Batch(x, np.zeros(0))
        labels = np.zeros((0, len(self.survey.classes)), np.int8)
        return Batch(x, labels if self.survey.multilabel else self._order[:0])

    def _host_dtype(self) -> Any:
        return np.float64 if self.survey.is_float64 else np.float32

    def _working(self, x: Array) -> Array:
        if self.sparse:
            return x
        x = expanded(x)
        if self.any_shape:
            return np.ascontiguousarray(to_host(x), self._host_dtype())
        x = backend_of(x).row_major(_filled(x, self.size))
        xp = array_namespace(x)
        if x.dtype == xp.float64:  # the device may lack it, and the rows be outside float32's range
            x = xp.clip(x, min=-1e38, max=1e38) if self.survey.numeric else unit_rows(x)
        if backend_of(x).name != self.backend.name:
            return constant(to_host(x), self.like)
        return xp.astype(x, xp.float32, copy=False)

    def _upload(self, values: Array) -> Array:
        if not isinstance(values, np.ndarray):
            return values
        if self.any_shape and values.strides[-1] == values.itemsize:  # rows may lie apart
            return values
        return constant(values, self.like, getattr(self.backend.xp, values.dtype.name))


def _working_array(sample: Array | None, backend: Backend) -> Array:
    """Where rows like `sample` are worked on. Arrays in the CPU's memory all share one backend."""
    sample = np.zeros((1, 1)) if sample is None else sample
    library = array_namespace(sample)
    like = hand_over(library.zeros_like(sample, dtype=library.float32), backend)
    return np.zeros(1, np.float32) if backend.shares_cpu_kernels(like) else like


def _filled(values: Array, size: int) -> Array:
    if values.shape[0] == size:
        return values
    if isinstance(values, CompressedRows):
        return CompressedRows.joined([values], size)
    xp, shape = array_namespace(values), (size - values.shape[0], *values.shape[1:])
    return xp.concat([values, xp.zeros(shape, dtype=values.dtype, device=device(values))])
