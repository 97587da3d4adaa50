"""Noise depends on no row, so large draws are made on other threads while the sums are taken."""

import math
from collections import deque
from collections.abc import Iterable
from functools import partial

from refimpl.dispatch import Array
from refimpl.mechanisms.keys import NoiseKey, draws_made, next_generator, skip_to
from refimpl.mechanisms.releases import Draw
from refimpl_common.threads import Task, Threads

_LARGE = 2**14
_MOST_ENTRIES_AHEAD = 2**25


class Draws:
    """Each draw has its own generator, taken from the key in turn, so threads change nothing."""

    def __init__(self, key: NoiseKey, threads: Threads) -> None:
        self._key, self._threads = key, threads
        self._planned: deque[Draw] = deque()
        self._begun: deque[tuple[Draw, Task]] = deque()

    @property
    def position(self) -> int:
        """How many draws have been used."""
        return draws_made(self._key) - len(self._begun)

    def plan(self, draws: Iterable[Draw]) -> None:
        """These are the next ones."""
        self._planned.extend(draws)

    def begin(self, draws: Iterable[Draw] = ()) -> None:
        """Start on the plan, which is `draws` if there is none."""
        if not (self._planned or self._begun):
            self.plan(draws)
        while self._planned and len(self._begun) < self._depth(self._planned[0]):
            draw = self._planned.popleft()
            make = partial(draw.make, next_generator(self._key))
            is_large = math.prod(draw.shape) >= _LARGE
            self._begun.append((draw, self._threads.start(make) if is_large else Task(make)))

    def take(self, draw: Draw) -> Array:
        """The next one that was begun, which must be `draw`."""
        planned, task = self._begun.popleft()
        if planned != draw:
            raise RuntimeError(f"the noise was drawn for {planned}, not for {draw}")
        self.begin()
        return task.result()

    def skip(self, position: int, count: int) -> None:
        """Pass over `count` sums that a checkpoint holds. They come before any that is drawn."""
        skip_to(self._key, position)
        for _ in range(min(count, len(self._planned))):
            self._planned.popleft()

    def _depth(self, draw: Draw) -> int:
        return max(1, min(self._threads.count, _MOST_ENTRIES_AHEAD // math.prod(draw.shape)))
