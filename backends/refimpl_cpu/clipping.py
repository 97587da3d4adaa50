"""Clipping of float32 examples where they lie. `refimpl.mechanisms.scaling` proves the bound.

A float64 holds the factor of any float32 example, so no example needs a slower way than the rest.
"""

import math
from contextlib import closing
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numba
import numpy as np

from refimpl.dispatch import Array
from refimpl.mechanisms.scaling import (
    Outer,
    in_halves,
    margin_and_target,
    rounded_sums,
    rounding_of,
)
from refimpl_common.chunks import spans
from refimpl_common.threads import Threads
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.vectors import (
    LANES,
    aligned,
    doubles,
    lane_sum,
    load,
    row_major,
    store,
    to_doubles,
)

_ROUNDING, _TINY = rounding_of(np.empty(0, np.float32), False), 2.0**-126
_COLUMNS, _EXAMPLES = 2**11, 2**7  # at a time, so that what is read again lies in the first cache
_LIMITS = ("float64",) * 3
_SMALL, _LARGE = 2**14, 2**23  # entries: fewer are not worth aligning, and more are worth threads


def clip_rows(x: Array, max_norm: float) -> Array | None:
    """None if a row is not finite."""
    if not x.size:
        return None
    rows, limits = row_major(x.reshape(-1, x.shape[-1])), _limits(x.shape[-1:], max_norm)
    clipped = _empty_like(rows)
    if x.size < _LARGE:
        finite = _clip(rows, *limits, clipped)
    else:
        with closing(Threads()) as threads:
            parts = spans(len(rows), max(1, _LARGE // 16 // x.shape[-1]))
            finite = all([*threads.map(_clip, ((rows[i], *limits, clipped[i]) for i in parts))])
    return clipped.reshape(x.shape) if finite else None


def clip_examples(
    leaves: tuple[Any, ...], max_norm: float, axes: int, add: bool
) -> tuple[Array, ...]:
    examples = leaves[0].shape[:axes]
    count, widths = math.prod(examples), tuple(math.prod(x.shape[axes:]) for x in leaves)
    limits = _limits(widths, max_norm)
    # `vmap` leaves the gradients of linear layers transposed.
    flips = [add and isinstance(x, np.ndarray) and _is_transposed(x) for x in leaves]
    rows = [
        Outer(*map(row_major, x))
        if isinstance(x, Outer)
        else row_major((x.mT if flip else x).reshape(count, width))
        for x, flip, width in zip(leaves, flips, widths, strict=True)
    ]
    squares = sum(map(_square_sums, rows), np.zeros(count))
    _weigh(squares, *limits, weights := np.empty(count))
    if add:
        results = _sums(rows, widths, weights, max_norm)
        results = [
            total.reshape(x.mT.shape[1:]).mT.copy() if flip else total.reshape(x.shape[1:])
            for total, x, flip in zip(results, leaves, flips, strict=True)
        ]
    else:
        results = []
        for x, own in zip(leaves, rows, strict=True):
            _scale(own, weights, clipped := _empty_like(own))
            results.append(clipped.reshape(x.shape))
    return *results, np.isfinite(squares).reshape(examples)


def _empty_like(x: Array) -> Array:
    return np.empty(x.shape, x.dtype) if x.size < _SMALL else aligned(len(x), x.shape[1], x.dtype)


@lru_cache
def _limits(widths: tuple[int, ...], max_norm: float) -> tuple[float, float, float]:
    """The margin, the bound, and the norm to aim at."""
    margin, target = margin_and_target(widths, [_ROUNDING] * len(widths), max_norm)
    return margin, max_norm, max(target, 0.0) * (1 - _ROUNDING.relative)


def _is_transposed(x: Array) -> bool:
    return bool(x.ndim > 2 and x.strides[-2] < x.strides[-1])


def _square_sums(x: Array | Outer) -> Array:
    if isinstance(x, Outer):
        return _square_sums(x.left) * _square_sums(x.right)
    _measure(x, squares := np.empty(len(x)))
    return squares


def _sums(rows: list[Any], widths: tuple[int, ...], weights: Array, max_norm: float) -> list[Array]:
    """Each leaf's, flat. They are rounded as one array, which saves a small step a tenth."""
    parts = [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]

    def total(some: slice) -> Array:
        sums = np.zeros((1, sum(widths)))
        for x, part in zip(rows, parts, strict=True):
            if isinstance(x, Outer):
                own, spare = sums[:, part].reshape(x.shape[1:]), np.empty((_EXAMPLES, LANES))
                _add_outer(
                    x.left[some] * weights[some, None], x.right[some], weights[some], spare, own
                )
            else:
                _add(x[some], weights[some], sums[:, part])
        return sums[0]

    (sums,) = rounded_sums([in_halves(total, 0, len(weights))], rows[:1], max_norm)
    return [sums[part] for part in parts]


@numba.njit(inline="always")
def _square_sum(x: Array, i: int) -> Any:
    squares = doubles(0)
    for j in range(0, x.shape[1], LANES):
        entries = to_doubles(load(x, i, j))
        squares += entries * entries
    return lane_sum(squares)


@numba.njit(inline="always")
def _factor(squares: float, margin: float, bound: float, aim: float) -> float:
    """0 for an example that is not finite. It is rounded as the reference's, if it can be."""
    norm = math.sqrt(squares)
    if not norm < math.inf:
        return 0.0
    if norm * margin <= bound:
        return 1.0
    return aim / norm if aim / norm < _TINY else np.float64(np.float32(aim / norm))


@numba.njit(inline="always")
def _scale_row(x: Array, i: int, factor: float, out: Array) -> None:
    if factor >= _TINY:
        for j in range(0, x.shape[1], LANES):
            store(out, i, j, load(x, i, j) * factor)
    else:
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * factor if factor else 0.0


@loop(reads("float32"), writes("float64", 1))
def _measure(x: Array, squares: Array) -> None:
    for i in range(len(x)):
        squares[i] = _square_sum(x, i)


@loop(reads("float32"), *_LIMITS, writes("float32"))
def _clip(x: Array, margin: float, bound: float, aim: float, out: Array) -> bool:
    """Each row is scaled while the next is measured. Says whether all were finite."""
    total, squares = 0.0, _square_sum(x, 0)
    for i in range(len(x)):
        factor, following = _factor(squares, margin, bound, aim), min(i + 1, len(x) - 1)
        total += squares
        sums = doubles(0)
        for j in range(0, x.shape[1], LANES):  # memory is quickest when it reads and writes at once
            entries = to_doubles(load(x, following, j))
            sums += entries * entries
            store(out, i, j, load(x, i, j) * factor)
        squares = lane_sum(sums)
        if factor < _TINY:
            _scale_row(x, i, factor, out)
    return total < math.inf


@loop(reads("float32"), reads("float64", 1), writes("float32"))
def _scale(x: Array, weights: Array, out: Array) -> None:
    for i in range(len(x)):
        _scale_row(x, i, weights[i], out)


@loop(reads("float64", 1), *_LIMITS, writes("float64", 1))
def _weigh(squares: Array, margin: float, bound: float, aim: float, weights: Array) -> None:
    for i in range(len(squares)):
        weights[i] = _factor(squares[i], margin, bound, aim)


@loop(reads("float32"), reads("float64", 1), writes("float64"))
def _add(x: Array, weights: Array, sums: Array) -> None:
    for start in range(0, x.shape[1], _COLUMNS):
        for i in range(len(x)):
            weight = weights[i]
            if weight:
                for j in range(start, min(start + _COLUMNS, x.shape[1]), LANES):
                    store(sums, 0, j, load(sums, 0, j) + to_doubles(load(x, i, j)) * weight)


@loop(reads("float64"), reads("float32"), reads("float64", 1), writes("float64"), writes("float64"))
def _add_outer(left: Array, right: Array, weights: Array, spare: Array, sums: Array) -> None:
    """sums += leftᵀ·right, two rows at a time. `left` has been weighted."""
    for start in range(0, len(left), _EXAMPLES):
        count = min(_EXAMPLES, len(left) - start)
        for j in range(0, right.shape[1], LANES):
            for i in range(count):
                store(spare, i, 0, to_doubles(load(right, start + i, j)))
            for row in range(0, len(sums), 2):
                other = min(row + 1, len(sums) - 1)
                first, second = load(sums, row, j), load(sums, other, j)
                for i in range(count):
                    if weights[start + i]:
                        entries = load(spare, i, 0)
                        first += entries * left[start + i, row]
                        second += entries * left[start + i, other]
                store(sums, row, j, first)
                store(sums, other, j, second)
