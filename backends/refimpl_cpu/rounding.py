"""Rounding rows to int8, a row at a time while it is in the first cache."""

import math

import numba
import numpy as np

from refimpl.algorithms.rounding import GOLDEN, PHASES, WIDE_NORM, target_norm
from refimpl.dispatch import Array
from refimpl.mechanisms.exact_sum import BYTE
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.products import integer_product
from refimpl_cpu.vectors import (
    LANES,
    absolute,
    aligned,
    floats,
    lane_max,
    lane_sum,
    lanes,
    load,
    maximum,
    rint,
    row_major,
    store,
    to_floats,
    to_integers,
)

_TINY, _SHORTEST = np.float32(2.0**-126), np.float32(1e-15)
_WHITENED_ROWS = 512  # at a time, since each takes eight bytes an entry on its way


def round_rows(
    x: Array, centre: Array, feature: float, whitener: Array | None
) -> tuple[Array, Array]:
    rows, width = len(x), x.shape[1] + 1
    if x.dtype == np.float64:
        _narrow(x, x := np.empty(x.shape, np.float32))
    q, lengths = np.empty((rows, width), np.int8), np.empty(rows, np.float32)
    x, row = row_major(x), aligned(1, width + -width % LANES, np.float32)
    frame = row_major(centre[None]), feature, row
    if whitener is None:
        _round_bytes(x, *frame, target_norm(width), BYTE, q, lengths)
        return q, lengths
    matrix = np.asfortranarray(whitener, np.int16)
    for some in (slice(i, i + _WHITENED_ROWS) for i in range(0, rows, _WHITENED_ROWS)):
        wide = np.empty(q[some].shape, np.int16)
        _round_halves(x[some], *frame, WIDE_NORM, WIDE_NORM, wide, lengths[some])
        products = integer_product(wide, matrix)
        _round_products(products, row, target_norm(width), q[some], lengths[some])
    return q, lengths


def rescaled(q: Array, factors: Array, phases: Array) -> Array:
    g = np.empty(q.shape, np.int8)
    _rescale(row_major(q), factors, phases, g)
    return g


@numba.njit(inline="always")
def _measure(x: Array, i: int) -> tuple[float, float]:
    """A row's squared norm, and its largest magnitude."""
    squares, peaks = floats(0), floats(0)
    for j in range(0, x.shape[1], LANES):
        entries = load(x, i, j)
        squares += entries * entries
        peaks = maximum(peaks, absolute(entries))
    return lane_sum(squares), lane_max(peaks)


@numba.njit(inline="always")
def _write(row: Array, norm: float, largest: float, q: Array, i: int) -> Array:
    """Scale the row to `norm`, or less if an entry would pass `largest`. Returns its length."""
    squares, peak = _measure(row, 0)
    length = max(np.sqrt(squares), _SHORTEST)
    scale = min(norm / length, largest / max(peak, _SHORTEST))
    for j in range(0, q.shape[1], LANES):
        store(q, i, j, to_integers(rint(load(row, 0, j) * scale)))
    return length


def _round(
    x: Array,
    centre: Array,
    feature: float,
    row: Array,
    norm: float,
    largest: float,
    q: Array,
    lengths: Array,
) -> None:
    row[:] = 0
    for i in range(len(x)):
        squares, peak = _measure(x, i)
        coarse = np.float32(1)
        if not 1e-20 < squares < 1e20:  # they may have left the range of float32
            coarse = np.float32(1) / min(max(peak, _TINY), np.float32(1) / _TINY)
            for j in range(0, row.shape[1], LANES):
                store(row, 0, j, load(x, i, j) * coarse)
            squares = _measure(row, 0)[0]
        fine = np.float32(1) / max(np.sqrt(squares), _TINY)
        for j in range(0, row.shape[1], LANES):
            store(row, 0, j, load(x, i, j) * coarse * fine - load(centre, 0, j))
        row[0, x.shape[1]] = feature
        lengths[i] = _write(row, norm, largest, q, i)


_SEEN = reads("float32"), reads("float32"), "float32", writes("float32"), "float32", "float32"
_round_bytes = loop(*_SEEN, writes("int8"), writes("float32", 1))(_round)
_round_halves = loop(*_SEEN, writes("int16"), writes("float32", 1))(_round)


@loop(reads("int32"), writes("float32"), "float32", writes("int8"), writes("float32", 1))
def _round_products(products: Array, row: Array, norm: float, q: Array, lengths: Array) -> None:
    for i in range(len(q)):
        for j in range(0, row.shape[1], LANES):
            store(row, 0, j, to_floats(load(products, i, j)))
        lengths[i] *= _write(row, norm, np.float32(BYTE), q, i) / np.float32(WIDE_NORM)


@loop(reads("float64"), writes("float32"))
def _narrow(x: Array, narrow: Array) -> None:
    """Each row times a power of two that brings it into the range of float32."""
    for i in range(len(x)):
        peak = 0.0
        for j in range(x.shape[1]):
            peak = max(peak, abs(x[i, j]))
        factor = math.ldexp(1.0, min(-math.frexp(peak)[1], 1023))
        for j in range(x.shape[1]):
            narrow[i, j] = x[i, j] * factor


@loop(reads("int8"), reads("int32", 1), reads("int32", 1), writes("int8"))
def _rescale(q: Array, factors: Array, phases: Array, g: Array) -> None:
    for i in range(len(q)):
        factor, phase, spread = factors[i], phases[i], lanes() * GOLDEN
        for j in range(0, q.shape[1], LANES):
            offsets = (spread | 1) * phase & PHASES - 1  # the bits that overflow are not needed
            store(g, i, j, (load(q, i, j) * factor + offsets) >> 15)
            spread += LANES * GOLDEN
