"""Exact products of dense integer matrices. The right one is packed into panels as it is used."""

from collections.abc import Callable

import numba
import numpy as np

from refimpl.dispatch import Array
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.tiles import OFFSET, PANEL, TILE_ROWS, start_sums, tiles, transpose_words
from refimpl_cpu.vectors import LANES, aligned, integers, lane_sum, load, row_major, store

_DEPTH = 2**13 // PANEL
"""The words of a panel, which stays in the first cache while the left matrix passes it."""


def product(a: Array, b: Array) -> Array:
    """a @ b in int32: both int8, or both int16. Its rows are contiguous."""
    (rows, inner), columns = a.shape, b.shape[1]
    words = -(-inner * a.itemsize // 4)
    left = np.empty((rows + -rows % TILE_ROWS, 4 * words // a.itemsize), a.dtype)
    left[:rows, inner:] = 0  # which meets zeros, and rows past the last are dropped
    offset = OFFSET if a.itemsize == 1 else 0
    np.bitwise_xor(a, a.dtype.type(-offset), out=left[:rows, :inner])
    by_rows = a.itemsize == 1 and b.strides[1] == 1
    right = b if by_rows else row_major(b.T).view(np.int8)
    result, panel = _buffers(len(left), columns)
    multiply = _multiply_bytes if a.itemsize == 1 else _multiply_halves
    multiply(left.view(np.int32), right, by_rows, offset, False, panel, result)
    return result[:rows, :columns]


def gram(g: Array) -> Array:
    """gᵀ @ g in int32, from the tiles of one triangle."""
    g, (rows, width) = row_major(g), g.shape
    if not rows:
        return np.zeros((width, width), np.int32)
    left = np.empty((-(-rows // 4), width + -width % TILE_ROWS), np.int32)
    _pack(g, 0x01010101 * OFFSET, left)
    result, panel = _buffers(left.shape[1], width)
    _multiply_bytes(left.T, g, True, OFFSET, True, panel, result)
    _mirror(result[:width, :width])
    return result[:width, :width]


def square_norms(v: Array) -> Array:
    """Of the rows of an int8 matrix in either order, as int64."""
    squares = np.zeros(len(v), np.int64)
    by_rows = v.strides[1] == 1
    _square_norms(v if by_rows else row_major(v.T), by_rows, np.empty((1, LANES), np.int32), squares)
    return squares


def _buffers(rows: int, columns: int) -> tuple[Array, Array]:
    # With an odd number of cache lines in a row, a column spreads over all of a cache's sets.
    lines = -(-columns // LANES) | 1
    return aligned(rows, lines * LANES, np.int32), aligned(_DEPTH + 1, PANEL, np.int32)


@numba.njit(inline="always")
def _words(b: Array, k: int, j: int) -> Array:
    """Word k of 16 columns. Past the last row come zeros."""
    words = integers(0)
    if 4 * k + 3 < len(b):
        words = (load(b, 4 * k, j) & 255) | (load(b, 4 * k + 1, j) & 255) << 8
        words = words | (load(b, 4 * k + 2, j) & 255) << 16 | load(b, 4 * k + 3, j) << 24
    else:
        for n in range(len(b) - 4 * k):
            words = words | (load(b, 4 * k + n, j) & 255) << 8 * n
    return words


def _multiplier(bits: int) -> Callable[..., None]:
    wide, narrow = tiles(bits)

    def multiply(
        left: Array, b: Array, by_rows: bool, offset: int, lower: bool, panel: Array, result: Array
    ) -> None:
        """`b` is the right matrix if `by_rows`, and else the bytes of its transpose."""
        rows, words = left.shape
        columns = b.shape[1] if by_rows else len(b)
        for k in range(0, words, _DEPTH):
            depth = min(_DEPTH, words - k)
            for j in range(0, columns, PANEL):
                span = min(PANEL, columns - j)
                if by_rows:
                    for line in range(depth):
                        for at in range(0, span, LANES):
                            store(panel, line, at, _words(b, k + line, j + at))
                else:
                    for at in range(0, span, LANES):
                        for line in range(0, depth, LANES):
                            transpose_words(b, j + at, k + line, panel, line, at)
                for at in range(0, span, LANES):
                    start_sums(panel, at, depth, offset)
                for i in range(j - j % TILE_ROWS if lower else 0, rows, TILE_ROWS):
                    if span > PANEL - LANES:
                        wide(left, panel, result, i, j, k, 0, depth)
                    else:
                        for at in range(0, span, LANES):
                            narrow(left, panel, result, i, j, k, at, depth)

    multiply.__name__ = f"multiply_int{bits}"
    flags = "boolean", "intp", "boolean"
    return loop(reads("int32"), reads("int8"), *flags, writes("int32"), writes("int32"))(multiply)


_multiply_bytes, _multiply_halves = _multiplier(8), _multiplier(16)


@loop(reads("int8"), "intp", writes("int32"))
def _pack(b: Array, flipped: int, words: Array) -> None:
    for k in range(len(words)):
        for j in range(0, b.shape[1], LANES):
            store(words, k, j, _words(b, k, j) ^ flipped)


@loop(writes("int32"))
def _mirror(square: Array) -> None:
    for start in range(0, len(square), LANES):
        for i in range(start, len(square)):
            for j in range(start, min(start + LANES, i)):
                square[j, i] = square[i, j]


@loop(reads("int8"), "boolean", writes("int32"), writes("int64", 1))
def _square_norms(v: Array, by_rows: bool, spare: Array, squares: Array) -> None:
    """No int32 lane takes more than 2¹⁶ squares."""
    rows, columns = v.shape
    if by_rows:
        for i in range(rows):
            for start in range(0, columns, 2**16):
                total = integers(0)
                for j in range(start, min(start + 2**16, columns), LANES):
                    entries = load(v, i, j)
                    total += entries * entries
                squares[i] += lane_sum(total)
        return
    for j in range(0, columns, LANES):
        for start in range(0, rows, 2**16):
            total = integers(0)
            for i in range(start, min(start + 2**16, rows)):
                entries = load(v, i, j)
                total += entries * entries
            store(spare, 0, 0, total)
            for lane in range(min(LANES, columns - j)):
                squares[j + lane] += spare[0, lane]
