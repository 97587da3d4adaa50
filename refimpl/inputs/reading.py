"""Which of a fit's rows are a table's, by their container and their shape, which are public.

| X                                                    | is                                     |
|------------------------------------------------------|----------------------------------------|
| anything, with `columns` or `text`                   | a table                                |
| a frame with vectors beside other columns            | a table                                |
| a frame of under 64 named columns                    | a table, unless it is one of vectors   |
| another frame; another matrix of under 128 columns   | either, as noisy votes will decide     |
| a wider matrix                                       | vectors, or refused if it has units    |

Where the cells show the length of a column's vectors, a fit goes on only if no one person could
have changed it. Such a column needs three people with that length, and at most one with another.
Any other column may have vectors of one person at most. Between the two, the fit is refused.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.inputs import containers, ids, tables
from refimpl.inputs.cells import objects
from refimpl.inputs.encoding import declarations
from refimpl.inputs.tables import Embed, Name, Schema, Table
from refimpl.mechanisms.arguments import require_finite

FEW_NAMES, NARROW = 64, 128
_WITNESSES = 3
_SAMPLE, _UNLIKE = (64, 512), 100  # rows and columns; the ratio of their sizes that shows units
_LONG = re.compile(r"[\[({]|[ ,;|].+[ ,;|]")


class TableReader:
    """For the batches of one fit. The first sets the schema."""

    def __init__(self, columns: Any = None, text: Any = None, embed: Embed | None = None) -> None:
        self._widths = {name: own.width for name, own in declarations(columns).items()}
        self._listed = {name for name, own in declarations(columns).items() if own.categories}
        self.text = [text] if isinstance(text, str | int) else list(() if text is None else text)
        self._columns, self._embed = columns, embed
        self._is_declared = columns is not None or bool(self.text)
        self._schema: Schema | None = None
        self._lengths: dict[Name, Array] = {}
        """Of the last batch's cells, in the columns that may hold undeclared vectors."""
        self._witnesses: dict[tuple[Name, bool], set[Any]] = defaultdict(set)
        """For a column, some people with vectors that fit the schema, and some whose do not."""
        self._is_confirmed = False

    def names(self, X: Any) -> Any:
        """Something with the `columns` of `X`, even if that is made of dicts."""
        is_dicts = tables.is_frame(X) and not hasattr(X, "columns")
        return SimpleNamespace(columns=list(tables.columns_of(X)) if is_dicts else [])

    def read(self, X: Any, first_row: int) -> Table | Array:
        """A `Table`, or a matrix. A narrow one may have entries that are not finite."""
        self._is_single = isinstance(X, Mapping | Table)  # as from a file
        if not self._is_declared and (matrix := self._as_matrix(X, first_row)) is not None:
            is_real = array_namespace(matrix).isdtype(matrix.dtype, "real floating")
            if is_real and matrix.shape[1] >= NARROW:
                require_finite("X", matrix, first_row)
            return matrix
        if not isinstance(X, Table):
            self._see(X := tables.columns_of(X), first_row)
        numeric = {*self._schema.names} - self._listed if self._schema else ()
        table = tables.read(X, self._schema, self._embed, numeric, first_row)
        declarations(self._columns, table.schema)
        if not len(table):
            raise ValueError("X has no rows")
        return table

    def witness(self, batch: Any, first_row: int) -> None:
        """Note who has vectors in the batch that was read last."""
        if not first_row and isinstance(batch.x, np.ndarray) and batch.x.shape[1] >= NARROW:
            _require_like_units(batch.x)
        widths = dict(zip(*self._schema[:2], strict=True)) if self._schema else {}
        for name, lengths in self._lengths.items():
            for row in np.flatnonzero(lengths).tolist():
                people = self._witnesses[name, bool(lengths[row] == widths[name])]
                if len(people) < _WITNESSES:
                    groups = batch.groups
                    people.add(first_row + row if groups is None else ids.person(groups.item(row)))
        self._lengths = {}

    def confirm(self) -> None:
        """After the first pass: refuse a schema that one person could have changed."""
        for (name, fits), people in self._witnesses.items():
            if len(people) < _WITNESSES if fits else len(people) > 1:
                raise ValueError(
                    f"the column {name!r} has too few vectors, or vectors of several lengths, so "
                    "one person could decide how it is read; declare their length, as in "
                    f"columns={{{name!r}: 384}}, or leave the column out"
                )
        self._is_confirmed = True

    def form(self, x: Table | Array) -> dict[str, Any]:
        """What every batch and worker must share."""
        if not isinstance(x, Table):
            return {"kind": "either" if x.shape[1] < NARROW else "vectors", "shape": None}
        is_few = x.schema.is_named and x.shape[1] < FEW_NAMES
        if not (self._is_declared or x.vectors or is_few):
            return {"kind": "either", "shape": None} | (
                {"dtype": "float32"} if self._is_single else {}
            )
        return {"kind": "table", "shape": [list(part) for part in x.schema], "dtype": "float32"}

    def _see(self, columns: dict[Name, Any], first_row: int) -> None:
        self._lengths = {
            name: tables.lengths(values)
            for name, values in columns.items()
            if not (self._is_confirmed or name in self._widths or name in self.text)
        }
        if self._schema is None:
            usual = {name: tables.usual_width(own) for name, own in self._lengths.items()}
            self._schema = tables.schema_of(columns, self.text, usual | self._widths)
        elif others := columns.keys() ^ {*self._schema.names}:
            raise ValueError(
                f"the batch at row {first_row} differs from the first in its columns: only one of "
                f"them has {min(others, key=str)!r:.80}; make all the batches alike"
            )
        self._lengths = {
            name: own for name, own in self._lengths.items() if not _states_width(columns[name])
        }

    def _as_matrix(self, X: Any, first_row: int) -> Array | None:
        """None if it must be read cell by cell."""
        if isinstance(X, Table):
            return None
        if isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple):
            if len(X[0]) < NARROW and not _is_numeric(X):
                return None
        elif tables.is_frame(X) or _holds_cells(X):
            first, *others = tables.columns_of(X).values() if len(X) else [None, None]
            if others or not _is_whole_rows(first):
                return None
            X = X if hasattr(X, "shape") else first
        return containers.matrix(X, first_row, one_dtype=True)


def schema_in(form: dict[str, Any]) -> Schema:
    """From what `TableReader.form` and a batch's other checks gave."""
    if form["shape"] is not None:
        return Schema(*map(tuple, form["shape"]))
    return Schema(tuple(form["columns"] or range(form["width"])), (0,) * form["width"])


def as_vectors(x: Table | Array, dtype: Any = None) -> Array:
    """For rows that turned out to be vectors. A cell that is no finite number counts as 0."""
    if isinstance(x, Table):
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x.numbers, dtype)
    xp = array_namespace(x)
    if not xp.isdtype(x.dtype, "real floating") or xp.all(is_finite := xp.isfinite(x)):
        return x
    return xp.where(is_finite, x, xp.zeros_like(x))


def is_long_text(cell: Any) -> bool:
    """Whether it is like a sentence or a printed vector, and not like a category."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
    return isinstance(text, str) and bool(_LONG.search(text))


def _states_width(column: Any) -> bool:
    return getattr(column, "ndim", 1) == 2 or hasattr(getattr(column, "type", None), "list_size")


def _require_like_units(x: Array) -> None:
    """A vector counts by its direction, in which the largest columns would drown the others."""
    sample = x[: _SAMPLE[0], :: 1 + x.shape[1] // _SAMPLE[1]]
    if len(sample) < _SAMPLE[0] or sample.itemsize == 1:  # as pixels are
        return
    medians = np.sort(np.abs(sample), axis=0)[len(sample) // 2]
    sizes = np.sort(medians[medians > 0])
    if (
        2 * len(sizes) > len(medians)
        and sizes[-len(sizes) // 20] / _UNLIKE > sizes[len(sizes) // 3]
    ):
        raise ValueError(
            f"the columns of X have very different units, but an array of {NARROW} columns or more "
            "is taken for vectors; pass columns={} to read it as a table"
        )


def _holds_cells(X: Any) -> bool:
    is_narrow = isinstance(X, np.ndarray) and X.ndim == 2 and 0 < X.shape[1] < NARROW
    return is_narrow and (X.dtype.kind in "OSUTmM" or np.ma.isMaskedArray(X))


def _is_numeric(rows: Any) -> bool:
    try:
        return np.asarray(rows).dtype.kind in "biufc"
    except ValueError:
        return False


def _is_whole_rows(column: Any) -> bool:
    """Whether a lone column holds vectors, or mostly texts that should have been embedded."""
    if getattr(column, "dtype", np.dtype(object)).kind in "biufmM" and column.ndim == 1:
        return False
    cells = objects(column)
    whole = sum(containers.is_vector(cell) or is_long_text(cell) for cell in cells)
    return 2 * whole > len(cells) or tables.usual_width(tables.lengths(column)) > 0
