"""The `Rows` that an algorithm gets: each sum is added up over blocks, threads and devices."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from refimpl.algorithms.rounding import Frame
from refimpl.algorithms.rows import Cells, Total, totals
from refimpl.dispatch import Array, Backend, ProcessGroup, backend_of
from refimpl.inputs.batches import Batch
from refimpl.mechanisms.exact_sum import BOUND, PERSON, ExactSum, Rounded, Sum, person_sum
from refimpl_common.blocks import Blocks
from refimpl_common.people import People, Span, block_sum, require_room_for_people
from refimpl_common.sources import ScratchFile, Source
from refimpl_common.survey import Survey, histogram
from refimpl_common.threads import Threads, host_libraries


class BlockRows:
    """The sums are this worker's part. Every worker must ask for the same ones, in one order."""

    def __init__(self, devices: list[Blocks], workers: ProcessGroup) -> None:
        self._devices, self._survey, self.like = devices, devices[0].survey, devices[0].like
        self.runs_on = devices[0].backend.describe(self.like)
        self.share_a_device_type = _require_like_workers(devices[0], self.runs_on, workers)
        """Whether the workers can add their sums up where they lie."""
        self.classes, self.width = len(self._survey.classes), self._survey.width + 1
        self.grouped, self.multilabel = self._survey.grouped, self._survey.multilabel
        self.sparse, self.tabular = self._survey.sparse, self._survey.tabular
        self._people = People(devices, self._survey, workers) if self.grouped else None
        self._frame: Frame | None = None

    def emptied(self, any_classes: bool) -> tuple["BlockRows", tuple[Any, ...]]:
        """No rows, but the same kernels to compile; and a key that tells such cases apart.

        `any_classes` says that the algorithm compiles the same for any number of classes.
        """
        first = self._devices[0]
        survey = replace(self._survey, group_sizes=Counter(), counts=[0])
        if any_classes or not first.accelerated:
            survey.classes = np.arange(2)
        if not first.accelerated:  # whose kernels are the same for any shape
            survey.width = 1
        blocks = Blocks(first.source, 0, survey, first.backend, Threads(most=1))
        form = survey.width, len(survey.classes), survey.is_float64, self.grouped, self.multilabel
        key = type(self.like), device(self.like), self.sparse, *form
        return BlockRows([blocks], ProcessGroup()), key

    def count(self) -> ExactSum:
        if self._people is None:
            own, bound = sum(self._survey.counts) * BOUND, BOUND
        else:
            own, bound = self._people.count(), PERSON

        def take() -> Array:
            for blocks in self._devices if sum(self._survey.counts) else ():
                blocks.read_again()
            return np.asarray(own, np.int64)

        return ExactSum(take, (), bound, np.zeros(0))

    def histogram(self, cells: Cells, size: int, most: int = 1) -> ExactSum:
        def of(batch: Batch) -> Array:
            return cells(batch.x, self._devices[0].numbered(batch.y))

        sources = [blocks.source for blocks in self._devices if blocks.count]
        return histogram(sources, self._survey, of, (size,), most)

    def rounded(self, frame: Frame) -> Total:
        return partial(self._total, frame)

    def _total(self, frame: Frame, statistic: Sum, *arguments: Any) -> ExactSum:
        if frame is not self._frame:  # only one frame's rows are kept
            self._frame = frame
            for blocks, moved in zip(self._devices, self._on_each_device(frame), strict=True):
                blocks.see(Frame(*moved))
            if self._people is not None:
                self._people.gather()
        return totals(self, self._add)(statistic, *arguments)

    def _add(self, statistic: Sum, *arguments: Any) -> Array:
        moved, xp = self._on_each_device(arguments), array_namespace(self.like)

        def work(i: int, rows: Rounded, span: Span | None = None) -> tuple[Array, Span | None]:
            if span is not None and span.runs:
                return block_sum(statistic, rows, span.runs, moved[i]), None
            return statistic.of(rows, *moved[i]), span

        def plus(total: Array | None, term: Array) -> Array:
            term = _beside(term, self.like) if len(self._devices) > 1 else term
            if total is None:
                return xp.astype(term, xp.int64, copy=False)
            total += term
            return total

        # A vector is released once or twice in its frame, and a Gram matrix may lead to another.
        again = len(statistic.shape) == 2 and not statistic.symmetric
        blocks = _in_turn(self._devices, again) if self._people is None else self._people.blocks()
        total = person = None
        for term, span in self._devices[0].map(work, blocks, math.prod(statistic.shape)):
            if span is None:
                total = plus(total, term)
                continue
            person = plus(person, term)
            if span.ends:
                total, person = plus(total, person_sum(statistic, person, span.ends)), None
        return total

    def _on_each_device(self, arguments: Iterable[Any]) -> list[list[Any]]:
        if len(self._devices) == 1:
            return [list(arguments)]
        return [[_beside(value, blocks.like) for value in arguments] for blocks in self._devices]


def lay_out(
    sources: list[Source],
    survey: Survey,
    backend: Backend,
    threads: Threads,
    workers: ProcessGroup,
    reserved: float,
    scratch: Callable[[], ScratchFile | None],
) -> BlockRows:
    """Raises on every worker if one lacks the memory or the scratch space. It reads no row."""
    devices = []
    with workers.together():
        for source, count in zip(sources, survey.counts, strict=True):
            file = None if source.in_memory else scratch()
            blocks = Blocks(source, count, survey, backend, threads, reserved, file)
            devices.append(blocks)
            if file is not None and blocks.bytes_kept() > blocks.room:
                file.require_room(blocks.bytes_kept())
        if survey.grouped:
            require_room_for_people(devices)
    return BlockRows(devices, workers)


def _require_like_workers(blocks: Blocks, runs_on: str, workers: ProcessGroup) -> bool:
    """Which worker holds a row can depend on the other rows, so all must round it alike.

    One with no rows may differ. Returns whether none does in its library or its type of device.
    """
    if workers.size == 1:
        return True
    own = f"{runs_on} with {host_libraries()}" if sum(blocks.survey.counts) else None
    everyone = workers.gather([own, blocks.backend.name, blocks.accelerated])
    (first, kind), *others = ((rank, kind) for rank, (kind, *_) in enumerate(everyone) if kind)
    for rank, theirs in others:
        if theirs != kind:
            raise ValueError(
                f"worker {first} computes on {kind}, but worker {rank} on {theirs}. They would "
                "round differently, which voids the guarantee; use one kind of machine and install"
            )
    return all(theirs[1:] == everyone[0][1:] for theirs in everyone)


def _in_turn(devices: list[Blocks], again: bool) -> Iterator[tuple[int, Rounded]]:
    """The devices take turns, so that all of them have work queued."""
    for turn in itertools.zip_longest(*(blocks.rounded(again) for blocks in devices)):
        yield from ((i, rows) for i, rows in enumerate(turn) if rows is not None)


def _beside(value: Array, like: Array) -> Array:
    return backend_of(like).placement.move(value, like) if is_array_api_obj(value) else value
