"""A table's encoding as a few operations on a matrix of numbers, for graphs and traced programs.

`Encoding.rows` is the definition, and reads any cell. Here a row has one number for each plain
column, with NaN for an empty cell, and each vector's entries in its column's place. A column with
categories that are no numbers has the position of its category in the declared list.
"""

import math
import warnings
import weakref
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, constant
from refimpl.inputs.cells import read_cell
from refimpl.inputs.encoding import CONSTANT, Column, Encoding

_made: dict[int, "Features | None"] = {}


class Features(NamedTuple):
    """Once each of the `vectors` has unit norm, a feature of the entry x at `source` is

    `missing` if x is NaN, and else (clip(x, low, high) − low) · slope + base + [x = low] · mark.
    """

    source: Array
    low: Array
    high: Array
    slope: Array
    base: Array
    mark: Array
    missing: Array
    vectors: list[tuple[int, int]]
    """Where each starts and stops."""

    @classmethod
    def of(cls, encoding: Encoding) -> "Features":
        found: list[tuple[float, ...]] = []
        vectors, at = [], 0
        for column in encoding.columns:
            weight = column.weight
            if column.width:
                vectors.append((at, at + column.width))
                found += [(j, -1, 1, weight, -weight, 0, 0) for j in range(*vectors[-1])]
            for low, high in zip(column.knots, column.knots[1:], strict=False):
                height = weight / math.sqrt(column.ramps)
                found.append((at, low, high, 2 * height / (high - low), -height, 0, 0))
            found += [(at, 0, 0, 0, 0, 0, weight)] * column.empty
            for position, name in enumerate(column.categories):
                code = position if has_words(column) else read_cell(name)[0]
                is_empty = name == ""
                low, mark = (0, 0) if math.isnan(code) else (code, weight)
                found.append((at, low, low, 0, 0, mark, weight * is_empty))
            found += [(at, 0, 0, 0, 0, 0, 0)] * (len(column.hashes) + column.shared)
            at += column.width or 1
        found.append((0, 0, 0, 0, CONSTANT, 0, CONSTANT))
        source, *others = np.array(found, np.float64).T.copy()
        return cls(source.astype(np.int64), *others, vectors)  # type: ignore[call-arg]

    def rows(self, x: Array) -> Array:
        """For a table with no vectors, in the array type and dtype of `x`."""
        xp, parts = array_namespace(x), self[:7]
        if not isinstance(x, np.ndarray):
            source = constant(self.source, x, xp.int32)
            parts = source, *(constant(part, x) for part in self[1:7])
        source, low, high, slope, base, mark, missing = parts
        x = xp.take(x, source, axis=1)
        ramps = (xp.minimum(xp.maximum(x, low), high) - low) * slope + base
        return xp.where(xp.isnan(x), missing, xp.where(x == low, ramps + mark, ramps))


def has_words(column: Column) -> bool:
    """Whether a declared category is no number."""
    return any(read_cell(name)[1] for name in column.categories)


def numeric_features(encoding: Encoding) -> Features | None:
    """If they take each cell as it is. They are made once, and go when the encoding does."""
    if (key := id(encoding)) not in _made:
        is_numeric = not any(column.width or has_words(column) for column in encoding.columns)
        _made[key] = Features.of(encoding) if is_numeric else None
        weakref.finalize(encoding, _made.pop, key, None)
    return _made[key]


def require_declared(encoding: Encoding, what: str) -> None:
    """The model knows other categories by their hashes, which no graph can compute.

    A column with knots and no common category may have none at all, and is exact on numbers.
    """
    hashed = [c for c in encoding.columns if c.weight and (c.hashes or c.shared)]
    if names := [c.name for c in hashed if c.hashes or not c.knots]:
        raise ValueError(
            f"{what} needs the categories of {', '.join(map(repr, names))} declared, since the "
            f"model holds only their hashes; train it with columns={{{names[0]!r}: [...]}} or "
            "--columns"
        )
    if hashed:
        warnings.warn(
            f"{what} takes only numbers in {', '.join(repr(c.name) for c in hashed)}; if one has "
            "categories, train with them declared, by columns= or --columns",
            stacklevel=3,
        )
