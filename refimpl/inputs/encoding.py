"""How a table's cells become a row of numbers. An `Encoding` is public: declared, or released."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from refimpl.dispatch import Array
from refimpl.inputs import cells, tables
from refimpl.inputs.tables import Embed, Name, Schema

HASHES = 2**14
"""Undeclared categories are counted by their hash modulo this."""
CONSTANT = 0.5
"""A row's last entry. With it, a row that is scaled to unit norm still shows how large it was."""
LARGEST = 1e300
"""Of a knot, so that the gap between two is finite."""
_DECLARED_RAMPS = 4
_BLOCK = 2**12  # rows, whose features stay in the cache


@dataclass(frozen=True)
class Column:
    """A column's features are these, in order, each times `weight`:

    - for each of the k gaps between `knots`, a ramp from −1/√k to 1/√k, or 0 for no number;
    - if `empty`, a 1 for an empty cell;
    - a 1 for the cell's category among `categories`, or else `hashes`, or else `shared`;
    - its vector of `width` entries, scaled to unit norm.
    """

    name: Name
    weight: float = 1.0
    knots: tuple[float, ...] = ()
    empty: bool = False
    categories: tuple[str, ...] = ()
    """The declared ones, or else common codes. They are read as cells are, so "1" is also 1.0."""
    hashes: tuple[int, ...] = ()
    """Modulo `HASHES`: those that noisy counts showed to be common."""
    shared: int = 0
    """The number of features that all other categories are hashed to."""
    width: int = 0
    is_text: bool = False

    @property
    def ramps(self) -> int:
        return max(len(self.knots) - 1, 0)

    @property
    def indicators(self) -> int:
        return self.empty + len(self.categories) + len(self.hashes) + self.shared

    @property
    def size(self) -> int:
        return self.ramps + self.indicators + self.width

    def indicator(self, numbers: Array, hashes: Array) -> Array:
        """For each cell, which indicator is 1, or −1."""
        found, first = np.full(len(numbers), -1), self.empty + len(self.categories)
        if self.hashes or self.shared:
            own = np.full(HASHES, -1)
            own[list(self.hashes)] = first + np.arange(len(self.hashes))
            found = own[hashes % HASHES]
            if self.shared:
                shared = (hashes // HASHES % self.shared).astype(np.int64)
                found = np.where(found < 0, first + len(self.hashes) + shared, found)
            found[hashes == 0] = -1
        if self.empty:
            found[np.isnan(numbers) & (hashes == 0)] = 0
        if self.categories:
            values, names = np.array(list(map(cells.read_cell, self.categories)), object).T
            # A column of float32 cannot hold 0.1, so its nearest number counts too.
            rounded = [np.float32(value) if value % 1 > 0 else value for value in values]
            known = np.concatenate([cells.keys(values, names), cells.keys(rounded, names)])
            order, keys = np.argsort(known, kind="stable"), cells.keys(numbers, hashes)
            nearest = order[np.searchsorted(known[order], keys) % len(known)]
            found = np.where(known[nearest] == keys, self.empty + nearest % len(names), found)
        return found

    def over_bounds(self, ramps: int) -> Self:
        """With so many equal ramps between its first knot and its last."""
        knots = np.linspace(self.knots[0], self.knots[-1], ramps + 1) if self.knots else ()
        return replace(self, knots=tuple(np.unique(knots).tolist()))


@dataclass(frozen=True)
class Encoding:
    """A row is its columns' features, and then `CONSTANT`. It depends on its own cells alone."""

    columns: tuple[Column, ...]

    @classmethod
    def weighted(cls, columns: Iterable[Column], shares: Iterable[float]) -> Self:
        """The columns divide a row's squared norm in these proportions."""
        pairs = [(c, share * bool(c.size)) for c, share in zip(columns, shares, strict=True)]
        total = sum(share for _, share in pairs) or 1.0
        return cls(tuple(replace(c, weight=math.sqrt(share / total)) for c, share in pairs))

    @classmethod
    def declared(cls, schema: Schema, columns: Mapping[Name, Any] | None) -> Self:
        """From declarations alone, which must cover every column of numbers or categories."""
        known = declarations(columns, schema)
        if missing := [name for name in schema.names if name not in known]:
            raise ValueError(
                f"the column {missing[0]!r} is not declared; give its bounds or its categories"
            )
        found = [known[name].over_bounds(_DECLARED_RAMPS) for name in schema.names]
        return cls.weighted(found, even_shares(found))

    @classmethod
    def from_json(cls, record: list[dict[str, Any]]) -> Self:
        def column(fields: dict[str, Any]) -> Column:
            fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            found = Column(**fields)
            is_sound = np.isfinite([found.weight, *found.knots]).all() and found.shared >= 0
            if not (is_sound and np.all(np.diff(found.knots) > 0)):
                raise ValueError(f"the encoding of the column {found.name!r} is damaged")
            return found

        return cls(tuple(map(column, record)))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(column).items()}
            for column in self.columns
        ]

    @property
    def schema(self) -> Schema:
        names, widths = zip(*((c.name, c.width) for c in self.columns), strict=True)
        return Schema(names, widths, tuple(c.name for c in self.columns if c.is_text))

    @property
    def width(self) -> int:
        return sum(column.size for column in self.columns) + 1

    def read(self, X: Any, embed: Embed | None = None, first_row: int = 0) -> tables.Table:
        numeric = {column.name for column in self.columns if column.knots}
        return tables.read(X, self.schema, embed, numeric, first_row)

    def rows(self, X: Any, embed: Embed | None = None, first_row: int = 0) -> Array:
        """A float32 matrix, from a `Table` or from anything that `tables.read` takes."""
        table = self.read(X, embed, first_row)
        rows = np.zeros((len(table), self.width), np.float32)
        rows[:, -1], start, places = CONSTANT, 0, iter(range(len(self.columns)))
        for column in self.columns:
            own = rows[:, start : (start := start + column.size)]
            if column.width:
                _fill_directions(own, table.vectors[column.name], column.weight)
                continue
            numbers, hashes = table.column(next(places))
            if column.ramps:
                _fill_ramps(own[:, : column.ramps], numbers, np.array(column.knots), column.weight)
            if column.indicators:
                found = column.indicator(numbers, hashes)
                marked = np.flatnonzero(found >= 0)
                own[marked, column.ramps + found[marked]] = column.weight
        return rows


def _fill_ramps(out: Array, numbers: Array, knots: Array, weight: float) -> None:
    height = weight / math.sqrt(len(knots) - 1)
    for start in range(0, len(numbers), _BLOCK):
        ramps = np.clip(numbers[start : start + _BLOCK], knots[:-1, None], knots[1:, None])
        ramps -= knots[:-1, None]
        ramps /= np.diff(knots)[:, None]
        ramps *= 2 * height
        ramps -= height
        out[start : start + _BLOCK] = ramps.T
    out[np.isnan(numbers)] = 0


def _fill_directions(out: Array, vectors: Array, weight: float) -> None:
    for start in range(0, len(vectors), _BLOCK):
        some = np.ascontiguousarray(vectors[start : start + _BLOCK], np.float64)
        norms = np.sqrt(np.sum(some * some, axis=1, keepdims=True))
        out[start : start + _BLOCK] = some * (weight / np.where(norms > 0, norms, 1))


def even_shares(columns: list[Column]) -> list[float]:
    """With nothing to go by, a vector counts as much as all the other columns, or as four."""
    plain = sum(bool(column.size and not column.width) for column in columns)
    return [max(plain, 4) if column.width else 1 for column in columns]


def declarations(columns: Any, schema: Schema | None = None) -> dict[Name, Column]:
    """An estimator's `columns`, checked. With a schema, its columns of vectors are among them."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must be a dict such as {{'age': (18, 90)}}, not {columns!r:.80}")
    found = {name: _declared(name, value) for name, value in (columns or {}).items()}
    if schema is not None:
        tables.require_columns(found, schema.names, "columns declares")
        if both := [name for name in schema.texts if name in found]:
            raise ValueError(f"the column {both[0]!r} is in both text and columns; choose one")
        for name, width in zip(schema.names, schema.widths, strict=True):
            if width:
                found[name] = Column(name, width=width, is_text=name in schema.texts)
    return found


def _declared(name: Name, value: Any) -> Column:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
        return Column(name, width=int(value))
    if isinstance(value, tuple):
        bounds = [cells.read_cell(bound)[0] for bound in value]
        if len(bounds) == 2 and -LARGEST <= bounds[0] < bounds[1] <= LARGEST:
            return Column(name, knots=tuple(bounds), empty=True)
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        spelled = {cells.spelling(category): None for category in value}
        if spelled:
            categories = tuple(sorted(spelled) if isinstance(value, Set) else spelled)
            return Column(name, categories=categories)
    raise ValueError(
        f"columns gives {name!r} as {value!r:.80}; give a tuple (least, greatest) of numbers or "
        "dates, a list of categories, or the length of its vectors"
    )
