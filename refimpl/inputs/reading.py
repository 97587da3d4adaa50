"""Which of a fit's rows are a table's, by their container and their shape, which are public.

| X                                                    | is                                     |
|------------------------------------------------------|----------------------------------------|
| anything, with `columns` or `text`                   | a table                                |
| a frame with vectors beside other columns            | a table                                |
| a frame of under 64 named columns                    | a table, unless it is one of vectors   |
| another frame; another matrix of under 128 columns   | either, as noisy votes will decide     |
| a wider matrix                                       | vectors                                |
"""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array
from refimpl.inputs import containers, tables
from refimpl.inputs.encoding import declarations
from refimpl.inputs.tables import Embed, Schema, Table
from refimpl.mechanisms.arguments import require_finite

FEW_NAMES, NARROW = 64, 128
_LONG = re.compile(r"[\[({]|[ ,;|].+[ ,;|]")


class TableReader:
    """For the batches of one fit. The first sets the schema."""

    def __init__(self, columns: Any = None, text: Any = None, embed: Embed | None = None) -> None:
        self._widths = {name: own.width for name, own in declarations(columns).items()}
        self.text = [text] if isinstance(text, str | int) else list(() if text is None else text)
        self._columns, self._embed = columns, embed
        self._is_declared = columns is not None or bool(self.text)
        self._schema: Schema | None = None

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
        if self._schema is None and not isinstance(X, Table):
            self._schema = tables.schema_of(X, self.text, self._widths)
        table = tables.read(X, self._schema, self._embed)
        declarations(self._columns, table.schema)
        if not len(table):
            raise ValueError("X has no rows")
        return table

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


def _holds_cells(X: Any) -> bool:
    is_narrow = isinstance(X, np.ndarray) and X.ndim == 2 and 0 < X.shape[1] < NARROW
    return is_narrow and (X.dtype.kind in "OSUTmM" or np.ma.isMaskedArray(X))


def _is_numeric(rows: Any) -> bool:
    try:
        return np.asarray(rows).dtype.kind in "biufc"
    except ValueError:
        return False


def _is_whole_rows(column: Any) -> bool:
    """Whether most cells of a lone column are vectors, or texts that should have been embedded."""
    if getattr(column, "dtype", np.dtype(object)).kind in "biufmM" and column.ndim == 1:
        return False
    cells = tables.objects(column)
    return 2 * sum(containers.is_vector(c) or is_long_text(c) for c in cells) > len(cells)
