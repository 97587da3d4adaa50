"""A removable model's rows on a device, in parts whose shapes stay when rows are forgotten.

On NumPy, threads share the parts.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import issparse

from refimpl.algorithms.descent_to_delete import LabelledRows, Objective
from refimpl.dispatch import Array, constant
from refimpl_common.chunks import block_rows, spans
from refimpl_common.removal.sparse import SparseRows, without_rows
from refimpl_common.threads import Threads, one_thread

LOGIT_COST = 4
"""A logit, with what is computed from it, takes the room of this many entries of a row."""

_LEAST_ROWS = 512
_TINY = 513  # up to this width the dual form is not worth choosing
_NARROW = 1537  # up to this width a factorisation takes a fraction of a second
_FEW_CLASSES = 24  # with fewer, a product waits for memory and is no quicker

_threads: ContextVar[Threads | None] = ContextVar("threads", default=None)


@contextmanager
def on_threads(objective: Objective) -> Iterator[None]:
    """Inside, `spread` gives NumPy's parts a thread each, if there are enough of them.

    BLAS's own threads would leave the softmax to one core, and spin on the others meanwhile.
    """
    parts = objective.parts
    with ExitStack() as stack:
        if objective.loss == "logistic" and parts[1:] and isinstance(parts[0].labels, np.ndarray):
            threads = stack.enter_context(closing(Threads()))
            if 1 < threads.count <= len(parts):
                stack.enter_context(one_thread())
                stack.callback(_threads.reset, _threads.set(threads))
        yield


def spread(function: Callable[..., Any], *columns: Iterable[Any]) -> Iterator[Any]:
    """`map`, for work that does not itself call this."""
    if (threads := _threads.get()) is None:
        return map(function, *columns)
    return threads.map(function, zip(*columns, strict=True))


def spread_product(a: Array, b: Array) -> Array:
    if (threads := _threads.get()) is None:
        return a @ b
    pieces = spans(len(a), math.ceil(len(a) / threads.count))
    return np.concatenate([*spread(lambda some: a[some] @ b, pieces)])


def iteration_cost(rows: int, width: int, classes: int) -> float:
    """Of conjugate gradients, in float32 operations."""
    return 4.0 * rows * width * max(classes, _FEW_CLASSES)


def prefers_dual(rows: int, width: int) -> bool:
    """Whether, under squared loss, to solve a rows × rows system and not a width × width one."""
    return width > max(rows, _TINY)


def keeps_sums(loss: str, rows: int, width: int, classes: int) -> bool:
    """Whether width × width sums are small and cheap. Fewer rows or classes never make them so."""
    is_small = width <= _NARROW or width**3 <= 4 * iteration_cost(rows, width, classes)
    return loss == "squared" and is_small and not prefers_dual(rows, width)


def part_rows(loss: str, rows: int, width: int, classes: int, like: Array = None) -> int:
    most: float = block_rows(max(width, LOGIT_COST * classes), like, least=_LEAST_ROWS)
    if keeps_sums(loss, rows, width, classes):
        # A removal sums one part's rows again, and then adds up every part's sums.
        most = max(2 * width, math.sqrt(100 * rows), _LEAST_ROWS)
    count = math.ceil(rows / most)
    if loss == "logistic" and count > 1:
        count += count % 2  # so that no thread of a pair is left idle
    return math.ceil(rows / count)


def objective_of(
    x: Array, labels: Array, like: Array, loss: str, l2_reg: float, classes: int, c: Array
) -> Objective:
    """F for a head with a bias, on host rows, beside `like`. The last part is padded with zeros."""
    xp, (rows, width), is_wide = array_namespace(like), x.shape, x.dtype == np.float64
    size, parts = part_rows(loss, rows, width + 1, classes, like), []
    for span in spans(rows, size):
        count = span.stop - span.start
        padded = np.zeros((size, width + 1), np.float64 if is_wide else np.float32)
        padded[:count, :width] = x[span].toarray() if issparse(x) else x[span]
        padded[:count, width] = 1
        own = constant(padded, like, xp.float64 if is_wide else xp.float32)
        own_labels = constant(np.pad(labels[span], (0, size - count)), like, xp.int32)
        parts.append(LabelledRows(own, own_labels))
    c = c if c is None else constant(c, like, xp.float64)
    return Objective(parts, rows, loss, l2_reg, c, map=spread)


def split(objective: Objective, positions: Array) -> tuple[Objective, Objective]:
    """F on the rows that remain, and on those at these host positions.

    The first has zeros where those were, and shares the untouched parts with `objective`.
    """
    parts, sums, gone = list(objective.parts), list(objective.sums or ()), list[LabelledRows]()
    size = parts[0].x.shape[0]
    indices, offsets = np.divmod(positions, size)
    for index in np.unique(indices).tolist():
        own, x, labels = offsets[indices == index], parts[index].x, parts[index].labels
        if issparse(x):
            gone.append(SparseRows(x[own], labels[own]))
            parts[index] = parts[index]._replace(x=without_rows(x, own), labels=labels.copy())
            parts[index].labels[own] = 0
            continue
        # They are padded to few shapes, since JAX compiles each.
        taken = np.pad(own, (0, -len(own) % (8 if len(own) <= 8 else 256)))
        xp, at = array_namespace(x), constant(taken, labels)
        is_real = np.arange(len(taken)) < len(own)
        gone.append(_masked(xp.take(x, at, axis=0), xp.take(labels, at), is_real))
        stays = np.ones(size, dtype=bool)
        stays[own] = False
        parts[index] = _masked(x, labels, stays)
        if sums:  # subtracting the rows would leave their rounding error in the measurement
            sums[index] = objective.sums_of(parts[index], sums[index].class_sums.shape[0])
    count = objective.count - len(positions)
    rest = replace(objective, parts=parts, count=count, sums=sums or None)
    return rest, replace(objective, parts=gone, count=len(positions), sums=None)


def _masked(x: Array, labels: Array, keep: Array) -> LabelledRows:
    """Multiplying by zero would leave the row's signs behind, as −0.0."""
    xp = array_namespace(x)
    mask = constant(keep, labels, xp.bool)
    return LabelledRows(xp.where(mask[:, None], x, 0), xp.where(mask, labels, 0))
