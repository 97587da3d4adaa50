"""The rounded rows again, with each person's together, whatever order they came in.

A person's rows take a number of *seats*, which is their number rounded up by at most an eighth.
People with equally many seats lie side by side in a *run*, so that one product serves them all.
What a person adds is computed in exact integers, so it does not depend on their neighbours.

A person whose rows lie on several workers is gathered on one of them. Dividing the bound among
those workers would not do: how rows are dealt out can depend on who else is in the data.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from array_api_compat import array_namespace

from refimpl.dispatch import Array, ProcessGroup
from refimpl.inputs.sparse import CompressedRows
from refimpl.mechanisms.exact_sum import (
    FEW_ROWS,
    PERSON,
    Rounded,
    Sum,
    large_people_sum,
    multiple_step,
    pair_products,
    people_sum,
)
from refimpl_common import memory
from refimpl_common.blocks import LANES, MANY_ROWS, Blocks
from refimpl_common.survey import Survey

LEAST_COUNT = 5 / 6
"""Of a person in `People.count`, whose seats may not all be filled."""
_EXCHANGED_BYTES = 2**24


class Run(NamedTuple):
    """People with equally many seats, and then a gap, in the rows `span` of a block."""

    span: slice
    seats: int
    people: int
    pairs: Array | None = None


class Span(NamedTuple):
    """A block's seats. With no runs, they hold some of the rows of one person who has very many."""

    start: int
    stop: int
    runs: list[Run]
    ends: int = 0
    """If these are that person's last rows, how many they have in all."""


class People:
    """This worker's people. Every worker must call `gather` at the same time."""

    def __init__(self, devices: list[Blocks], survey: Survey, workers: ProcessGroup) -> None:
        self._devices, self._survey, self._workers = devices, survey, workers
        self._numbers = Counter(dict(zip(survey.group_sizes, itertools.count(1))))  # 0 is nobody
        sizes = np.fromiter(survey.group_sizes.values(), np.int64, len(self._numbers))
        for alias, first in survey.aliases.items():
            self._numbers[alias] = self._numbers[first]
        self._sizes = sizes * _is_hosted(survey, workers)
        self._first, self._spans = _seating(self._sizes, devices[0])
        labels = ("i1", len(survey.classes)) if survey.multilabel else ("i4",)
        labels = ("f4",) if survey.numeric else labels
        # One record a row, so that rows move as a whole. A sparse q is its number in `_sparse`.
        fields = [
            ("person", "i8"),
            ("lengths", "f4"),
            ("labels", *labels),
            ("q", "i8") if devices[0].sparse else ("q", "i1", survey.width + 1),
        ]
        self._record = np.dtype(fields, align=True)
        self._kept: list[tuple[int, Rounded, Span]] = []
        self._sparse: CompressedRows | None = None
        self._places: list[tuple[Array, Array]] = []
        """For each block of rows in memory, its people and their seats."""

    def count(self) -> int:
        """With `PERSON` for one. Each counts as much as they do in a mean."""
        sizes = self._sizes[self._sizes > 0]
        return int(np.where(sizes > MANY_ROWS, PERSON, sizes * (PERSON // _seats(sizes))).sum())

    def gather(self) -> None:
        """In the devices' present frame."""
        self._kept, self._filled = [], np.zeros_like(self._sizes)
        with self._workers.together():
            self._table = self._zeros(self._spans[-1].stop)
            leaving = self._read(self._zeros(sum(self._survey.counts) * (self._workers.size > 1)))
        self._exchange(leaving)
        with self._workers.together():
            if (self._filled != self._sizes).any():
                raise _changed()

    def blocks(self) -> Iterator[tuple[int, Rounded, Span]]:
        """Each block, after the number of its device."""
        if self._kept:
            yield from self._kept
            return
        rows = sum(self._devices[0].padded(span.stop - span.start) for span in self._spans)
        size = rows * (self._record.itemsize + 4 * FEW_ROWS)
        keep = self._sparse is not None or size <= sum(blocks.room for blocks in self._devices)
        made = []
        for block in self._devices[0].map(self._block, enumerate(self._spans)):
            made += [block] if keep else []
            yield block
        if keep:
            self._kept, self._table = made, self._zeros(0)

    def _zeros(self, rows: int) -> Array:
        scratch = self._devices[0].scratch
        return (np.zeros if scratch is None or not rows else scratch.table)(rows, self._record)

    def _read(self, leaving: Array) -> Array:
        """Seat the rows of this worker's people, and return the others."""
        count, known = 0, iter(list(self._places))
        parts, stored = [], 1
        for blocks in self._devices:
            for q, lengths, labels, names in blocks.on_host():
                if (found := next(known, None)) is None:
                    people = np.fromiter(map(self._numbers.__getitem__, names.tolist()), np.int64)
                    found = people, self._next_seats(people)
                    self._places += [found] if blocks.source.in_memory else []
                people, seats = found
                if blocks.sparse:
                    parts.append(q)
                    q = np.arange(stored, stored := stored + len(people))
                columns = {"person": people, "lengths": lengths, "labels": labels, "q": q}
                self._place(columns, seats)
                start, count = count, count + int((seats < 0).sum())
                if count > len(leaving):
                    raise _changed()
                for name, values in columns.items() if count > start else ():
                    leaving[name][start:count] = values[seats < 0]
        if self._devices[0].sparse:
            nobody = scipy.sparse.csr_array((1, self._survey.width + 1), dtype=np.int8)
            self._sparse = CompressedRows.joined([CompressedRows(nobody), *parts])
        return leaving[:count]

    def _next_seats(self, numbers: Array) -> Array:
        """For each row, its person's next free seat, or −1 if they are hosted elsewhere."""
        people = numbers - 1
        order, places = np.argsort(people, kind="stable"), self._filled[people]
        places[order] += np.arange(len(people)) - np.searchsorted(people[order], people[order])
        hosted = self._sizes[people] > 0
        if not numbers.all() or (places >= self._sizes[people])[hosted].any():
            raise _changed()
        return np.where(hosted, self._first[people] + places, -1)

    def _place(self, columns: Any, seats: Array) -> None:
        rows = slice(None) if (seats >= 0).all() else seats >= 0
        for name in self._table.dtype.names:
            self._table[name][seats[rows]] = columns[name][rows]
        np.add.at(self._filled, columns["person"][rows] - 1, 1)

    def _exchange(self, leaving: Array) -> None:
        """Each worker in turn shows the others its spare rows, which they trust it with anyway."""
        workers, step = self._workers, max(1, _EXCHANGED_BYTES // leaving.dtype.itemsize)
        for rank, count in enumerate(workers.gather(len(leaving))):
            for start in range(0, count, step):
                own = np.zeros(min(step, count - start), leaving.dtype)
                if rank == workers.rank:
                    own[:] = leaving[start : start + step]
                shown = np.array(workers.sum(own.view(np.uint8))).view(leaving.dtype)
                with workers.together():
                    self._place(shown, self._next_seats(shown["person"]))

    def _block(self, number: int, span: Span) -> tuple[int, Rounded, Span]:
        i, records = number % len(self._devices), self._table[span.start : span.stop]
        q = records["q"] if self._sparse is None else self._sparse[records["q"]]
        rows = self._devices[i].describe(
            q, records["lengths"], records["labels"], records["person"] > 0
        )
        runs = [
            run._replace(pairs=pair_products(rows.q[run.span, :], seats=run.seats))
            if run.seats <= FEW_ROWS and self._devices[i].frame.feature  # there are no steps before
            else run
            for run in span.runs
        ]
        return i, rows, span._replace(runs=runs)


def require_room_for_people(devices: list[Blocks]) -> None:
    """Each person's rows are gathered, at a byte an entry. Some seats stay empty."""
    size = sum(blocks.bytes_kept() for blocks in devices) * 9 // 8
    if (scratch := devices[0].scratch) is not None and not devices[0].sparse:
        scratch.require_room(2 * size)
    else:
        memory.require_room(size, None, "gathering each group's rows", "pass a folder as scratch=")


def block_sum(statistic: Sum, rows: Rounded, runs: list[Run], arguments: Any) -> Array:
    """What the people in these runs add, in int64."""
    xp = array_namespace(rows.q)

    def some(span: slice) -> Rounded:
        return Rounded(*(part[span, ...] for part in rows))

    if not statistic.clips_people:
        terms = (xp.astype(statistic.of(some(run.span), *arguments), xp.int64) for run in runs)
        return sum(PERSON // run.seats * term for run, term in zip(runs, terms, strict=True))
    r = statistic.propose(rows, *arguments)
    if runs[0].seats <= FEW_ROWS:
        return people_sum(r, rows, [(run.span, run.pairs) for run in runs])
    people = [
        slice(start, start + seats)
        for span, seats, count, _ in runs
        for start in range(span.start, span.start + count * seats, seats)
    ]
    return large_people_sum(statistic, r, rows, people)


def _seats(sizes: Array) -> Array:
    steps = 1 << np.maximum(np.frexp(sizes)[1].astype(np.int64) - 4, 0)
    return np.where(sizes > MANY_ROWS, sizes, sizes + -sizes % steps)


def _seating(sizes: Array, blocks: Blocks) -> tuple[Array, list[Span]]:
    """Each person's first seat, and the blocks. With nobody, there is an empty block."""
    first, seats_of, at = np.zeros_like(sizes), _seats(sizes), 0
    spans: list[Span] = []

    def kind(seats: int) -> tuple[bool, int]:
        return seats <= FEW_ROWS, multiple_step(seats)

    for seats in np.unique(seats_of[sizes > 0]).tolist():
        people, most = np.flatnonzero(seats_of == seats), max(1, blocks.size // seats)
        if seats > MANY_ROWS:
            for person in people:
                first[person], at = at, at + seats
                for start in range(first[person], at, blocks.size):
                    stop = min(start + blocks.size, at)
                    spans.append(Span(start, stop, [], seats * (stop == at)))
            continue
        for some in np.array_split(people, -(-len(people) // most)):
            first[some] = at + seats * np.arange(len(some))
            length, start, runs = blocks.padded(seats * len(some)), at, list[Run]()
            # Runs share a block only where a block may have any shape.
            may_join = spans and blocks.any_shape and kind(spans[-1].runs[0].seats) == kind(seats)
            if may_join and at + length - spans[-1].start <= blocks.size:
                start, _, runs, _ = spans.pop()
            run = Run(slice(at - start, at - start + length), seats, len(some))
            at += seats * len(some) + -(seats * len(some)) % LANES
            spans.append(Span(start, at, [*runs, run]))
    return first, spans or [Span(0, 1, [Run(slice(0, blocks.padded(1)), 1, 1)])]


def _is_hosted(survey: Survey, workers: ProcessGroup) -> Array:
    """For each person, whether this worker takes their rows. Their id picks one of the holders."""
    if workers.size == 1:
        return np.ones(len(survey.group_sizes), bool)
    holders = (
        (survey.holders[name], zlib.crc32(ascii(name).encode())) for name in survey.group_sizes
    )
    return np.array([ranks[pick % len(ranks)] == workers.rank for ranks, pick in holders])


def _changed() -> ValueError:
    return ValueError("the source changed between two passes: its groups have other sizes")
