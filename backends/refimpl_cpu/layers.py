"""A transformer's layers, on a matrix with a row for each token of a batch.

No token's result depends on its place or on another sequence. A linear layer is an exact integer
product, with a scale for each token and each output. Every float sum runs over one token or one
sequence, in the order that is written, and no loop has a scalar tail.
"""

import math

import numba
import numpy as np

from refimpl.dispatch import Array
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.tiles import OFFSET, PANEL, TILE_ROWS, wide_tile
from refimpl_cpu.vectors import (
    LANES,
    absolute,
    aligned,
    exp2,
    floats,
    lane_max,
    lane_sum,
    lanes,
    load,
    maximum,
    rint,
    store,
    to_floats,
    to_integers,
    where,
)

_INT16_NORM = 32_000
"""An int16 row has this Euclidean norm, so that no product of two overflows int32."""
_LOG2_E = math.log2(math.e)


class Linear:
    """x ↦ x Wᵀ + b. The weights are rounded, and packed into panels, once."""

    def __init__(self, weight: Array, bias: Array, precision: str) -> None:
        self._precision, self._offset = precision, OFFSET if precision == "int8" else 0
        self._width = weight.shape[1]
        rounded, scales = _rounded(weight, precision, PANEL, 0)
        self._factors = np.stack([scales, bias])
        words = rounded.view(np.int32)
        count, depth = len(words) // PANEL, words.shape[1]
        self._panels = aligned(count * (depth + 1), PANEL, np.int32).reshape(count, -1, PANEL)
        self._panels[:, :-1] = words.reshape(count, PANEL, depth).mT
        sums = rounded.sum(axis=1, dtype=np.int32) if self._offset else np.zeros(len(words))
        self._panels[:, -1] = -self._offset * sums.reshape(count, PANEL)

    def __call__(self, x: Array) -> Array:
        if x.shape[1] != self._width:  # the loops check no bounds, and the file may be anyone's
            raise ValueError("the embedding model's weights do not fit each other")
        left, scales = _rounded(x, self._precision, TILE_ROWS, self._offset)
        sums = np.empty((len(left), PANEL), np.int32)
        result = np.empty((len(x), self._factors.shape[1]), np.float32)
        multiply = _MULTIPLY[self._precision]
        multiply(left, left.view(np.int32), scales, self._panels, self._factors, sums, result)
        return result


def _rounded(x: Array, precision: str, multiple: int, offset: int) -> tuple[Array, Array]:
    """The rows, in whole words and filled up to a multiple, and each one's scale."""
    rows, width = x.shape
    rounded = np.empty((rows + -rows % multiple, width + -width % 4), precision)
    rounded[rows:] = 0
    _ROUND[precision](x, offset, rounded, scales := np.empty(rows, np.float32))
    return rounded, scales


def _round(x: Array, offset: int, rounded: Array, scales: Array) -> None:
    for i in range(len(x)):
        largest, squares = floats(1e-30), floats(1e-30)
        for j in range(0, x.shape[1], LANES):
            values = load(x, i, j)
            largest, squares = maximum(largest, absolute(values)), squares + values * values
        if rounded.itemsize == 1:
            scales[i] = lane_max(largest) / 127
        else:
            scales[i] = math.sqrt(lane_sum(squares)) / _INT16_NORM
        factor = 1 / scales[i]
        for j in range(0, x.shape[1], LANES):
            store(rounded, i, j, to_integers(rint(load(x, i, j) * factor)) + offset)


def _multiply(
    a: Array, left: Array, scales: Array, panels: Array, factors: Array, sums: Array, result: Array
) -> None:
    """`left` is `a` in words. `factors` holds each output's scale, and then its bias."""
    for p in range(len(panels)):
        panel, j = panels[p], p * PANEL
        for i in range(0, len(left), TILE_ROWS):
            wide_tile(left, panel, sums, i, 0, 0, 0, left.shape[1], a)
        for at in range(0, min(PANEL, result.shape[1] - j), LANES):
            scale, bias = load(factors, 0, j + at), load(factors, 1, j + at)
            for i in range(len(result)):
                store(result, i, j + at, to_floats(load(sums, i, at)) * scales[i] * scale + bias)


_ROUND, _MULTIPLY = {}, {}
for _kind in ("int8", "int16"):
    _ROUND[_kind] = loop(reads("float32"), "intp", writes(_kind), writes("float32", 1))(_round)
    _given = reads("int32"), reads("float32", 1), reads("int32", 3), reads("float32")
    _MULTIPLY[_kind] = loop(reads(_kind), *_given, writes("int32"), writes("float32"))(_multiply)


def layer_norm(x: Array, gain_and_bias: Array, epsilon: float, out: Array = None) -> Array:
    _layer_norm(x, gain_and_bias, epsilon, result := np.empty_like(x) if out is None else out)
    return result


@loop(reads("float32"), reads("float32"), "float64", writes("float32"))
def _layer_norm(x: Array, affine: Array, epsilon: float, result: Array) -> None:
    width = x.shape[1]
    for i in range(len(x)):
        total, squares = floats(0), floats(0)
        for j in range(0, width, LANES):
            total += load(x, i, j)
        mean = lane_sum(total) / width
        for j in range(0, width, LANES):
            centred = where(lanes() + j <= width - 1, load(x, i, j) - mean, floats(0))
            squares += centred * centred
        factor = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
        for j in range(0, width, LANES):
            standard = (load(x, i, j) - mean) * factor
            store(result, i, j, standard * load(affine, 0, j) + load(affine, 1, j))


@loop(writes("float32"))
def gelu(x: Array) -> None:
    """In place, with erfc from Abramowitz and Stegun's 7.1.26, whose error is below 2e-7."""
    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            values = load(x, i, j)
            size = absolute(values)
            t = 1 / (1 + size * (0.3275911 / math.sqrt(2)))
            series = 1.421413741 + t * (-1.453152027 + t * 1.061405429)
            series = t * (0.254829592 + t * (-0.284496736 + t * series))
            erfc = series * exp2(size * size * (-_LOG2_E / 2))
            store(x, i, j, maximum(values, 0) - size * erfc * 0.5)


def attention(qkv: Array, starts: Array, by_distance: Array) -> Array:
    """Each row of `qkv` is a token's queries, keys and values. `starts` bounds the sequences.

    `by_distance` has a row for each head, with what is added to the score of a key that lies that
    far from the middle column. If it has no columns, nothing is.
    """
    width, longest = qkv.shape[1] // 3, int(np.diff(starts).max())
    padded = longest + -longest % LANES
    keys = np.zeros((width // len(by_distance), padded), np.float32)
    scores = np.empty((longest, padded), np.float32)
    result = np.empty((len(qkv), width), np.float32)
    _attention(qkv, starts, by_distance, keys, scores, result)
    return result


@numba.njit(inline="always")
def _product(a: Array, b: Array, result: Array) -> None:
    """Four rows at a time. Past the last row, it is repeated."""
    last = len(a) - 1
    for j in range(0, b.shape[1], LANES):
        for i0 in range(0, len(a), 4):
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            s0 = s1 = s2 = s3 = floats(0)
            for k in range(len(b)):
                line = load(b, k, j)
                s0, s1 = s0 + line * a[i0, k], s1 + line * a[i1, k]
                s2, s3 = s2 + line * a[i2, k], s3 + line * a[i3, k]
            store(result, i0, j, s0)
            store(result, i1, j, s1)
            store(result, i2, j, s2)
            store(result, i3, j, s3)


@loop(reads("float32"), reads("int64", 1), reads("float32"), *[writes("float32")] * 3)
def _attention(
    qkv: Array, starts: Array, by_distance: Array, keys: Array, scores: Array, result: Array
) -> None:
    width, depth, middle = result.shape[1], len(keys), by_distance.shape[1] // 2
    scale = 1 / math.sqrt(depth)
    for s in range(len(starts) - 1):
        own, mixed = qkv[starts[s] : starts[s + 1]], result[starts[s] : starts[s + 1]]
        n = len(own)
        for head in range(len(by_distance)):
            at = head * depth
            for i in range(n):
                for k in range(depth):
                    keys[k, i] = own[i, width + at + k]
            _product(own[:, at : at + depth], keys[:, : n + -n % LANES], scores)
            for i in range(n):
                top, total = floats(-1e30), floats(0)
                for j in range(0, n, LANES):
                    score = load(scores, i, j) * scale
                    if middle:
                        score += load(by_distance, head, middle + j - i)
                    score = where(lanes() + j <= n - 1, score, floats(-1e30))
                    store(scores, i, j, score)
                    top = maximum(top, score)
                highest = lane_max(top)
                for j in range(0, n, LANES):
                    weight = exp2((load(scores, i, j) - highest) * _LOG2_E)
                    store(scores, i, j, weight)
                    total += weight
                factor = 1 / lane_sum(total)
                for j in range(0, n, LANES):
                    store(scores, i, j, load(scores, i, j) * factor)
            values = own[:, 2 * width + at : 2 * width + at + depth]
            _product(scores[:n], values, mixed[:, at : at + depth])
