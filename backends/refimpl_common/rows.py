"""`Rows` in blocks, on all of this worker's devices and threads."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.algorithms.rounding import Frame
from refimpl.algorithms.rows import Total, totals
from refimpl.dispatch import Array, ProcessGroup, backend_of
from refimpl.mechanisms.exact_sum import BOUND, PERSON, ExactSum, Rounded, Sum, person_sum
from refimpl_common.blocks import Blocks
from refimpl_common.people import People, Span, block_sum


class BlockRows:
    """The sums are this worker's part. Every worker must ask for the same ones, in one order."""

    def __init__(self, devices: list[Blocks], workers: ProcessGroup) -> None:
        self._devices, self._stats, self.like = devices, devices[0].stats, devices[0].like
        self.classes, self.width = len(self._stats.classes), self._stats.width + 1
        self.grouped, self.multilabel = self._stats.grouped, self._stats.multilabel
        self.sparse = self._stats.sparse
        self._people = People(devices, self._stats, workers) if self.grouped else None
        self._frame: Frame | None = None

    def count(self) -> ExactSum:
        if self._people is None:
            own, bound = sum(self._stats.counts) * BOUND, BOUND
        else:
            own, bound = self._people.count(), PERSON

        def take() -> Array:
            for blocks in self._devices if sum(self._stats.counts) else ():
                blocks.read_again()
            return np.asarray(own, np.int64)

        return ExactSum(take, (), bound, np.zeros(0))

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


def _in_turn(devices: list[Blocks], again: bool) -> Iterator[tuple[int, Rounded]]:
    """The devices take turns, so that all of them have work queued."""
    for turn in itertools.zip_longest(*(blocks.rounded(again) for blocks in devices)):
        yield from ((i, rows) for i, rows in enumerate(turn) if rows is not None)


def _beside(value: Array, like: Array) -> Array:
    return backend_of(like).placement.move(value, like) if is_array_api_obj(value) else value
