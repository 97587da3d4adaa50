"""The kernels that round to int8, each in one pass over what lies in the first cache."""

import math

import numba
import numpy as np

from refimpl.algorithms.rounding import GOLDEN, PHASES, WIDE_NORM, target_norm
from refimpl.dispatch import Array
from refimpl.inputs.sparse import CompressedRows
from refimpl.mechanisms.exact_sum import BYTE, Rounded
from refimpl_cpu import sparse
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.products import integer_product
from refimpl_cpu.vectors import (
    LANES,
    absolute,
    aligned,
    exp2,
    floats,
    floor,
    lane_max,
    lane_sum,
    lanes,
    load,
    maximum,
    minimum,
    rint,
    row_major,
    sqrt,
    store,
    to_floats,
    to_integers,
    where,
)

_TINY, _SHORTEST = np.float32(2.0**-126), np.float32(1e-15)
_WHITENED_ROWS = 512  # at a time, since each takes eight bytes an entry on its way


# Rows, one at a time.


def round_rows(
    x: Array, centre: Array, feature: float, whitener: Array | None, radius: float | None = None
) -> tuple[Array, Array]:
    if isinstance(x, CompressedRows):  # which are never whitened
        return sparse.round_rows(x, centre, feature, radius or 0.0)
    rows, width = len(x), x.shape[1] + 1
    if x.dtype == np.float64:
        _narrow(x, radius or 0.0, x := np.empty(x.shape, np.float32))
        radius = radius and 0.5
    q, lengths = np.empty((rows, width), np.int8), np.empty(rows, np.float32)
    x, row = row_major(x), aligned(1, width + -width % LANES, np.float32)
    frame = row_major(centre[None]), feature, radius or 0.0, row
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
    radius: float,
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
        fine = np.float32(1) / max(np.sqrt(squares), radius * coarse, _TINY)
        for j in range(0, row.shape[1], LANES):
            store(row, 0, j, load(x, i, j) * coarse * fine - load(centre, 0, j))
        row[0, x.shape[1]] = feature
        lengths[i] = _write(row, norm, largest, q, i)


_FRAME = reads("float32"), "float32", "float32"
_SEEN = reads("float32"), *_FRAME, writes("float32"), "float32", "float32"
_round_bytes = loop(*_SEEN, writes("int8"), writes("float32", 1))(_round)
_round_halves = loop(*_SEEN, writes("int16"), writes("float32", 1))(_round)


@loop(reads("int32"), writes("float32"), "float32", writes("int8"), writes("float32", 1))
def _round_products(products: Array, row: Array, norm: float, q: Array, lengths: Array) -> None:
    for i in range(len(q)):
        for j in range(0, row.shape[1], LANES):
            store(row, 0, j, to_floats(load(products, i, j)))
        lengths[i] *= _write(row, norm, np.float32(BYTE), q, i) / np.float32(WIDE_NORM)


@loop(reads("float64"), "float64", writes("float32"))
def _narrow(x: Array, radius: float, narrow: Array) -> None:
    """Each row times a power of two that brings it into the range of float32. That takes a
    `radius` to 1/2, unless the row is longer than both.
    """
    for i in range(len(x)):
        peak = radius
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


# Residuals, from integer logits. Each of a vector's lanes is a row.

_LOG2_E = np.float32(1 / math.log(2))
_LOGITS = reads("int32"), reads("float32")
_ROW = reads("int32")
_RESULTS = writes("float32"), writes("int8")


def residuals(
    products: Array, rows: Rounded, scale: Array, max_norm: float, offsets: Array | None
) -> Array:
    r, spare = _table(*products.shape), aligned(len(products), LANES, np.float32)
    logits = row_major(products), (scale * _LOG2_E / rows.norms)[None]
    known = _line(rows.limits), _line(rows.phases), max_norm
    offsets = np.zeros(len(products), np.float32) if offsets is None else offsets * _LOG2_E
    if rows.labels.ndim == 1:
        _of_softmax(*logits, offsets - offsets.max(), _line(rows.labels), *known, spare, r)
    else:
        _of_sigmoids(*logits, offsets, rows.labels, *known, spare, r)
    return r


def _line(values: Array) -> Array:
    return row_major(values[None])


def _table(lines: int, rows: int) -> Array:
    # With an odd number of cache lines in a line, a column spreads over all of a cache's sets.
    return aligned(lines, (-(-rows // 64) | 1) * 64, np.int8)[:, :rows]


@numba.njit(inline="always")
def _dithered(values: Array, k: int, phases: Array) -> Array:
    return floor(values + to_floats(phases + k * GOLDEN % PHASES & PHASES - 1) * (1 / PHASES))


@loop(*_LOGITS, reads("float32", 1), _ROW, _ROW, _ROW, "float32", *_RESULTS)
def _of_softmax(
    products: Array,
    scales: Array,
    offsets: Array,
    labels: Array,
    limits: Array,
    phases: Array,
    max_norm: float,
    wrong: Array,
    r: Array,
) -> None:
    zero = floats(0)
    for i in range(0, products.shape[1], LANES):
        top, scale, label = load(products, 0, i), load(scales, 0, i), load(labels, 0, i)
        for k in range(1, len(products)):
            top = maximum(top, load(products, k, i))
        all_odds, own, squares = zero, zero, zero
        for k in range(len(products)):
            odds = exp2(to_floats(load(products, k, i) - top) * scale + offsets[k])
            all_odds += odds
            odds = where(label == k, zero, odds)
            own += odds
            squares += odds * odds
            store(wrong, k, 0, odds)
        left, phase = to_floats(load(limits, 0, i)), load(phases, 0, i)
        factor = sqrt(left) / maximum(sqrt(squares + own * own), all_odds * max_norm)
        for k in range(len(products)):
            entries = _dithered(load(wrong, k, 0) * factor, k, phase)
            left = left - entries * entries
            store(r, k, i, to_integers(minimum(entries, BYTE)))
        store(wrong, 0, 0, minimum(rint(own * factor), floor(sqrt(absolute(left) + 0.5))))
        for row in range(i, min(i + LANES, products.shape[1])):
            if 0 <= labels[0, row] < len(r):
                r[labels[0, row], row] = -np.int32(wrong[0, row - i])


@loop(*_LOGITS, reads("float32", 1), reads("int8"), _ROW, _ROW, "float32", *_RESULTS)
def _of_sigmoids(
    products: Array,
    scales: Array,
    offsets: Array,
    labels: Array,
    limits: Array,
    phases: Array,
    max_norm: float,
    errors: Array,
    r: Array,
) -> None:
    classes, rows = products.shape
    errors[:] = 0
    for i in range(0, rows, LANES):
        for row in range(i, min(i + LANES, rows)):
            for k in range(classes):
                errors[k, row - i] = labels[row, k]
        scale, squares = load(scales, 0, i), floats(0)
        for k in range(classes):
            against = exp2(0 - (to_floats(load(products, k, i)) * scale + offsets[k]))
            error = 1 / (1 + against) - load(errors, k, 0)
            squares += error * error
            store(errors, k, 0, error)
        limit, phase = to_floats(load(limits, 0, i)), load(phases, 0, i)
        aim = maximum(limit - classes / 6 - 2 * sqrt(limit), limit * 0.5)
        factor, squares = sqrt(aim) / maximum(sqrt(squares), max_norm), floats(0)
        for k in range(classes):
            entries = _dithered(load(errors, k, 0) * factor, k, phase)
            squares += entries * entries
        for k in range(classes):
            entries = load(errors, k, 0) * factor
            store(
                r, k, i, to_integers(where(squares <= limit, _dithered(entries, k, phase), entries))
            )
