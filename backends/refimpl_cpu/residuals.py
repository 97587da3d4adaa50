"""From integer logits to integer terms, in one pass. Each of a vector's lanes is a row."""

import math

import numba
import numpy as np

from refimpl.algorithms.private_descent import LOGIT_SPREADS
from refimpl.algorithms.rounding import GOLDEN, PHASES
from refimpl.dispatch import Array
from refimpl.mechanisms.exact_sum import BYTE, Rounded
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.vectors import (
    LANES,
    absolute,
    aligned,
    exp2,
    floats,
    floor,
    integers,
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
    if offsets is None:
        _of_softmax(*logits, _line(rows.labels), *known, spare, r)
    else:
        _of_sigmoids(*logits, offsets * _LOG2_E, rows.labels, *known, spare, r)
    return r


def overconfidence(products: Array, rows: Rounded, scale: Array) -> Array:
    gaps, sums = (
        _table(len(LOGIT_SPREADS), len(rows.q)),
        aligned(len(LOGIT_SPREADS), LANES, np.float32),
    )
    scales = (scale * _LOG2_E * rows.lengths / rows.norms)[None]
    _overconfidence(row_major(products), scales, _line(rows.labels), _line(rows.phases), sums, gaps)
    return gaps


def digits(r: Array, multiples: Array) -> Array:
    both = _table(2 * len(r), r.shape[1])
    _digits(row_major(r), _line(multiples), both)
    return both


def _line(values: Array) -> Array:
    return row_major(values[None])


def _table(lines: int, rows: int) -> Array:
    # With an odd number of cache lines in a line, a column spreads over all of a cache's sets.
    return aligned(lines, (-(-rows // 64) | 1) * 64, np.int8)[:, :rows]


@numba.njit(inline="always")
def _dithered(values: Array, k: int, phases: Array) -> Array:
    return floor(values + to_floats(phases + k * GOLDEN % PHASES & PHASES - 1) * (1 / PHASES))


@numba.njit(inline="always")
def _top(products: Array, i: int) -> Array:
    top = load(products, 0, i)
    for k in range(1, len(products)):
        top = maximum(top, load(products, k, i))
    return top


@loop(*_LOGITS, _ROW, _ROW, _ROW, "float32", *_RESULTS)
def _of_softmax(
    products: Array,
    scales: Array,
    labels: Array,
    limits: Array,
    phases: Array,
    max_norm: float,
    wrong: Array,
    r: Array,
) -> None:
    zero = floats(0)
    for i in range(0, products.shape[1], LANES):
        top, scale, label = _top(products, i), load(scales, 0, i), load(labels, 0, i)
        all_odds, own, squares = zero, zero, zero
        for k in range(len(products)):
            odds = exp2(to_floats(load(products, k, i) - top) * scale)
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


@loop(*_LOGITS, _ROW, _ROW, *_RESULTS)
def _overconfidence(
    products: Array, scales: Array, labels: Array, phases: Array, sums: Array, gaps: Array
) -> None:
    for i in range(0, products.shape[1], LANES):
        top, scale, best = _top(products, i), load(scales, 0, i), integers(0)
        sums[:] = 0
        for k in range(len(products) - 1, -1, -1):  # so that the first of equals is the best
            best = where(load(products, k, i) == top, integers(k), best)
            odds = exp2(to_floats(load(products, k, i) - top) * scale)
            for doubling in range(len(sums)):
                store(sums, doubling, 0, load(sums, doubling, 0) + odds)
                odds = maximum(odds, 2.0**-60)  # subnormal squares would be slow
                odds = odds * odds
        right = where(best == load(labels, 0, i), floats(1), floats(0))
        for doubling in range(len(sums)):
            gap = (1 / load(sums, doubling, 0) - right) * BYTE
            store(
                gaps,
                doubling,
                i,
                to_integers(minimum(_dithered(gap, doubling, load(phases, 0, i)), BYTE)),
            )


@loop(reads("int8"), _ROW, writes("int8"))
def _digits(r: Array, multiples: Array, both: Array) -> None:
    for k in range(len(r)):
        for i in range(0, r.shape[1], LANES):
            scaled = load(r, k, i) * load(multiples, 0, i)
            store(both, k, i, scaled >> 7)
            store(both, len(r) + k, i, scaled & 127)
