"""The scores of a table of numbers, without making its rows. `Features.rows` is the definition."""

from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl_cpu.compiler import loop, reads, writes

_ROWS = 256  # at a time, which stay in the first cache


def table_products(x: Array, features: Any, coef: Array) -> Array:
    """For the rows r of `x`: a line of r·w for each w in `coef`, and then one of r·r."""
    out = np.empty((len(coef) + 1, len(x)), np.float32)
    parts = np.stack(features[1:7], axis=1)
    _products(np.asarray(x, np.float64), features.source, parts, coef, out)
    return out


@loop(reads("float64"), reads("int64", 1), reads("float64"), reads("float32"), writes("float32"))
def _products(x: Array, source: Array, parts: Array, coef: Array, out: Array) -> None:
    cells, entries = np.zeros(_ROWS), np.zeros(_ROWS, np.float32)
    sums, squares = np.zeros((len(coef), _ROWS), np.float32), np.zeros(_ROWS, np.float32)
    for start in range(0, len(x), _ROWS):
        count = min(_ROWS, len(x) - start)
        sums[:], squares[:] = 0, 0
        for f in range(len(source)):
            if f == 0 or source[f] != source[f - 1]:
                column = x[start : start + count, source[f]]
                for i in range(count):
                    cells[i] = column[i]
            low, high, slope, base, mark, missing = parts[f]
            for i in range(count):
                cell = cells[i]
                raised = cell if cell > low else low
                ramp = ((raised if raised < high else high) - low) * slope + base
                ramp += mark if cell == low else 0.0
                entries[i] = entry = np.float32(ramp if cell == cell else missing)
                squares[i] += entry * entry
            for k in range(len(coef)):
                own, weight = sums[k], coef[k, f]
                for i in range(count):
                    own[i] += weight * entries[i]
        for k in range(len(out)):
            line, found = out[k, start : start + count], sums[k] if k < len(coef) else squares
            for i in range(count):
                line[i] = found[i]
