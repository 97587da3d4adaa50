"""The host's threads, which share a fit's blocks and draw its noise. They change no bit of it."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from refimpl.dispatch import Array
from refimpl.mechanisms.keys import NoiseKey, draws_made, next_generator, skip_to
from refimpl.mechanisms.releases import Draw

_LARGE_DRAW = 2**14
_MOST_ENTRIES_AHEAD = 2**25
_MOST_THREADS = 16  # each holds a block's temporaries, and they share the interpreter


class Task:
    """Work that runs exactly once, on whichever thread comes to it first."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self.outcome = [work], Future[Any]()

    def run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)
            if not isinstance(error, Exception):
                raise

    def result(self) -> Any:
        self.run()
        return self.outcome.result()


class Threads:
    """As many as BLAS has, so that the usual limits hold. The calling thread is one of them."""

    def __init__(self, most: int = _MOST_THREADS) -> None:
        limits = (int(library["num_threads"]) for library in _blas().info())
        self.count = min(min(limits, default=os.cpu_count() or 1), most)
        self._pool = ThreadPoolExecutor(max(self.count - 1, 1), "refimpl")

    def start(self, work: Callable[[], Any]) -> Task:
        task = Task(work)
        if self.count > 1:
            with suppress(RuntimeError):  # the main thread has ended, or no thread can start
                self._pool.submit(task.run)
        return task

    def map(
        self, function: Callable[..., Any], items: Iterable[Any], spare: float = math.inf
    ) -> Iterator[Any]:
        """`itertools.starmap`. The items are drawn on the calling thread, at most `spare` ahead."""
        begun: deque[Task] = deque()

        def first() -> Any:
            for task in begun:
                if not begun[0].outcome.done():
                    task.run()
            return begun.popleft().result()

        for item in items:
            begun.append(self.start(partial(function, *item)))
            if len(begun) > min(2 * self.count - 2, spare):
                yield first()
        while begun:
            yield first()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Draws:
    """Noise depends on no row, so large draws are made on other threads while the sums are taken.

    Each draw has its own generator, taken from the key in turn, so threads change nothing.
    """

    def __init__(self, key: NoiseKey, threads: Threads | None = None) -> None:
        self._key, self._threads = key, threads or Threads(most=1)
        self._planned: deque[Draw] = deque()
        self._begun: deque[tuple[Draw, Task]] = deque()

    @property
    def position(self) -> int:
        """How many draws have been used."""
        return draws_made(self._key) - len(self._begun)

    def plan(self, draws: Iterable[Draw]) -> None:
        """These are the next ones, if an earlier plan has not named them."""
        if not (self._planned or self._begun):
            self._planned.extend(draws)

    def begin(self) -> None:
        while self._planned and len(self._begun) < self._depth(self._planned[0]):
            draw = self._planned.popleft()
            make = partial(draw.make, next_generator(self._key))
            is_large = math.prod(draw.shape) >= _LARGE_DRAW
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


# BLAS's limit is global, so the first to come sets it and the last to leave restores it.
_limit, _counting = ExitStack(), threading.Lock()
_holders: set[object] = set()


def _after_fork() -> None:
    """The child has none of the threads that would have left."""
    _counting.release()
    _holders.clear()
    _limit.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_counting.acquire, after_in_parent=_counting.release, after_in_child=_after_fork
    )


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (it has a BLAS of its own, which is found only once loaded)

    return ThreadpoolController().select(user_api="blas")


def host_libraries() -> str:
    """What decides the last bits of the host's floats."""
    parts = ("internal_api", "version", "architecture")
    blas = {
        " ".join(str(found[part]) for part in parts if part in found) for found in _blas().info()
    }
    return ", ".join([f"NumPy {np.__version__}", *sorted(blas)])


@contextmanager
def one_thread() -> Iterator[None]:
    """BLAS orders its additions by its threads, and `torchrun` changes their number."""
    with _counting:
        if not _holders:
            _limit.enter_context(_blas().limit(limits=1))
        _holders.add(own := object())
    try:
        yield
    finally:
        with _counting:
            _holders.discard(own)
            if not _holders:
                _limit.close()
