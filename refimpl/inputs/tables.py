"""From any container of rows or columns to a `Table`, whose cells `cells.py` has read."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array, to_host
from refimpl.inputs.cells import (
    first_doubtful_date,
    is_arrow_text,
    keys,
    objects,
    read_column,
    spelling,
)

Name: TypeAlias = str | int
"""Of a column. In a table without names it is the position."""
Embed: TypeAlias = Callable[[list[str]], Array]

_NO_VECTOR = np.zeros(0, np.float32)
_USUAL = 0.1  # of a column's cells: if more are vectors of one length, it holds vectors


class Schema(NamedTuple):
    """A table's shape, which is public as a matrix's width is."""

    names: tuple[Name, ...]
    widths: tuple[int, ...]
    """For each column, the length of its vectors, or 0."""
    texts: tuple[Name, ...] = ()
    """The columns to embed."""

    @property
    def is_named(self) -> bool:
        return isinstance(self.names[0], str)

    @property
    def plain(self) -> list[Name]:
        """The columns of numbers and categories."""
        pairs = zip(self.names, self.widths, strict=True)
        return [name for name, width in pairs if not width and name not in self.texts]


@dataclass(frozen=True)
class Table:
    schema: Schema
    numbers: Array
    """A column for each of `schema.plain`, with NaN where a cell is no number."""
    categories: dict[int, Array] = field(default_factory=dict)
    """By position in `numbers`, each cell's hash, or 0. A column may be left out if all are 0."""
    vectors: dict[Name, Array] = field(default_factory=dict)
    """A float32 matrix for each other column. An empty or odd cell has zeros."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.schema.names)

    @property
    def columns(self) -> tuple[Name, ...]:
        return self.schema.names

    def layout(self) -> dict[str, Any]:
        """scikit-learn's attributes for the width and the column names."""
        names = {"feature_names_in_": np.array(self.columns, object)}
        return {"n_features_in_": self.shape[1]} | (names if self.schema.is_named else {})

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> "Table":
        """Whole rows."""
        rows = key[0] if isinstance(key, tuple) else key
        categories = {j: hashes[rows] for j, hashes in self.categories.items()}
        vectors = {name: matrix[rows] for name, matrix in self.vectors.items()}
        return Table(self.schema, self.numbers[rows], categories, vectors)

    def column(self, j: int) -> tuple[Array, Array]:
        """The numbers in float64, and the hashes, of the plain column `j`."""
        hashes = self.categories[j] if j in self.categories else np.zeros(len(self), np.uint64)
        return np.ascontiguousarray(self.numbers[:, j], np.float64), hashes

    def bits(self) -> Array:
        """A row of integers for each row, by which equal rows are known."""
        bits = keys(self.numbers, 0)
        for j, hashes in self.categories.items():
            bits[:, j] ^= hashes
        return np.hstack([bits, *(matrix.view(np.uint32) for matrix in self.vectors.values())])


def as_table(x: Any) -> Table:
    """A `Table` as it is, or a matrix of any array library, with no copy on the host."""
    if isinstance(x, Table):
        return x
    x = to_host(x)
    schema = Schema(tuple(range(x.shape[1])), (0,) * x.shape[1])
    return Table(schema, x)


def is_frame(X: Any) -> bool:
    """Whether it has columns by name: a frame, records, a dict of columns or a list of dicts."""
    if isinstance(X, Mapping):
        return True
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], Mapping)
    is_records = isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.names is not None
    return is_records or (hasattr(X, "columns") and len(getattr(X, "shape", ())) == 2)


def schema_of(
    X: Any, text: Iterable[Name] = (), widths: Mapping[Name, int] | None = None
) -> Schema:
    """`widths` declares columns of vectors. Other columns hold vectors if many rows show it."""
    columns, text, widths = columns_of(X), tuple(text), widths or {}
    limits.check_width("X", len(columns))
    if not columns:
        raise ValueError("X has no columns")
    require_columns(text, columns, "text names")
    found = (
        0 if name in text else widths[name] if name in widths else usual_width(lengths(values))
        for name, values in columns.items()
    )
    return Schema(tuple(columns), tuple(found), tuple(name for name in columns if name in text))


def read(
    X: Any,
    schema: Schema | None = None,
    embed: Embed | None = None,
    numeric: Container[Name] = (),
    first_row: int = 0,
) -> Table:
    """Columns are found by name, or by position if `X` or the schema has no names.

    `embed` turns a list of texts into a matrix. No cell makes this fail, but for a date that cannot
    be read, in one of the columns that may be `numeric`.
    """
    if isinstance(X, Table):
        return X
    schema = schema or schema_of(X)
    columns = columns_of(X, schema.names)
    if any(isinstance(next(iter(names), 0), int) for names in (columns, schema.names)):
        if len(columns) != len(schema.names):
            raise ValueError(
                f"X has {len(columns)} features, but the model is expecting {len(schema.names)} "
                "features as input"
            )
        columns = dict(zip(schema.names, columns.values(), strict=True))
    require_columns(schema.names, columns, "the model needs")
    plain, count = schema.plain, len(next(iter(columns.values())))
    kinds = {
        str(c.dtype if hasattr(c, "dtype") else c.type) for c in map(columns.__getitem__, plain)
    }
    # It shows in the weights' dtype, so bool does not count: one person's gap would make it object.
    is_single = kinds <= {"float32", "float16", "float", "halffloat"}
    numbers = np.empty((count, len(plain)), np.float32 if is_single else np.float64, order="F")
    table = Table(schema, numbers)
    for j, name in enumerate(plain):
        numbers[:, j], hashes = read_column(columns[name])
        if hashes is not None:
            table.categories[j] = hashes
            if name in numeric and (found := first_doubtful_date(columns[name], hashes)):
                raise ValueError(
                    f"row {first_row + found[0]} of X: the column {name!r} holds {found[1]}, parse "
                    "the column first, or declare its categories in columns="
                )
    for name, width in zip(schema.names, schema.widths, strict=True):
        if name in schema.texts:
            table.vectors[name] = _embedded(objects(columns[name]), embed)
        elif width:
            table.vectors[name] = _vectors(columns[name], width)
    widths = (table.vectors[name].shape[1] if name in table.vectors else 0 for name in schema.names)
    return replace(table, schema=schema._replace(widths=tuple(widths)))


def require_columns(wanted: Iterable[Name], names: Iterable[Name], who: str) -> None:
    known = dict.fromkeys(names)
    if missing := [name for name in wanted if name not in known]:
        raise ValueError(f"{who} the column {missing[0]!r}, but X has only {list(known)!r:.200}")


def columns_of(X: Any, wanted: Sequence[Name] | None = None) -> dict[Name, Any]:
    """Each as a NumPy or Arrow array. `wanted` are the keys to take from a list of dicts."""
    if is_frame(X) and isinstance(X, list | tuple):
        rows = [row if isinstance(row, Mapping) else {} for row in X]
        wanted = _shared_keys(rows) if wanted is None else wanted
        return {key: np.fromiter((row.get(key) for row in rows), object) for key in wanted}
    if isinstance(X, Mapping):
        names, columns = list(X), list(map(_as_column, X.values()))
        if len(set(map(len, columns))) > 1:
            raise ValueError("the columns of X differ in length")
    elif hasattr(X, "iloc") and X.ndim == 2:
        names, columns = list(X.columns), [_as_column(series) for _, series in X.items()]
    elif is_frame(X) and isinstance(X, np.ndarray):
        names = list(X.dtype.names or ())
        columns = [X[name] for name in names]
    elif hasattr(X, "get_columns"):
        names, columns = X.columns, list(map(_as_column, X.get_columns()))
    elif is_frame(X):
        names, columns = X.column_names, list(map(_as_column, X.columns))
    else:
        return dict(enumerate(_matrix(X).T))
    if not any(isinstance(name, str) for name in names):
        return dict(enumerate(columns))
    if len(found := dict(zip(map(str, names), columns, strict=True))) < len(names):
        twice = Counter(map(str, names)).most_common(1)[0][0]
        raise ValueError(f"X has two columns named {twice!r}; rename one")
    return dict(found.items())


def _shared_keys(rows: list[Mapping[Any, Any]]) -> list[Name]:
    """The columns' names are public, so no row may have a say in them."""
    first = rows[0].keys()
    if others := next((row.keys() ^ first for row in rows if row.keys() != first), None):
        raise ValueError(
            f"only some rows of X have the key {min(others, key=str)!r:.80}, but columns' "
            "names are public; give each row every key, or pass pd.DataFrame(rows, columns=[...])"
        )
    return sorted(key for key in first if isinstance(key, str))


def _as_column(values: Any) -> Any:
    if hasattr(values, "iloc"):
        if isinstance(values.dtype, np.dtype):
            return values.to_numpy()
        import pyarrow as pa

        if values.dtype.kind in "biufM" or getattr(values.dtype, "storage", "") == "pyarrow":
            with suppress(TypeError):  # a sparse column has no Arrow form
                return _as_column(pa.array(values))
        return values.to_numpy(object)
    if hasattr(values, "to_arrow"):  # polars
        return objects(values) if values.dtype.is_object() else values.to_arrow()
    if hasattr(values, "to_pylist"):
        return values.combine_chunks() if hasattr(values, "chunks") else values
    if not _has_items(values) and not isinstance(values, range):
        raise ValueError("X is a dict, so each value must be a column; pass one row as [row]")
    return to_host(values) if hasattr(values, "shape") else objects(values)


def _matrix(X: Any) -> Array:
    if np.ma.isMaskedArray(X):
        X = np.where(np.ma.getmaskarray(X), np.array(None), X.data.astype(object))
    elif isinstance(X, Sequence) and not isinstance(X, str | bytes):
        rows = [objects(row) if _has_items(row) else () for row in X]
        if rows and len(widths := set(map(len, rows))) > 1:
            raise ValueError(f"the rows of X differ in length, from {min(widths)} to {max(widths)}")
        X = np.array(rows, object)
    matrix = np.asarray(X) if hasattr(X, "flags") or not hasattr(X, "device") else to_host(X)
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError(
            f"X must be a table of shape (rows, columns), not {matrix.dtype} of {matrix.shape}. "
            "Reshape your data, or pass a frame or a list of dicts"
        )
    return matrix


def _has_items(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or len(getattr(cell, "shape", ())) > 0


def _vector(cell: Any) -> Array:
    """A list, an array, or either as it is printed. Anything else has no entries."""
    if isinstance(cell, str) and cell.startswith("["):
        cell = cell.strip("[] \n").replace(",", " ").split()
    if _has_items(cell):
        with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
            return np.asarray(cell, np.float64).astype(np.float32).ravel()
    return _NO_VECTOR


def lengths(values: Any) -> Array:
    """Of each cell's vector, or 0."""
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return np.full(len(values), values.shape[1])
    found, places = np.zeros(len(values), np.int32), slice(None)
    if isinstance(values, np.ndarray):
        cells = values.tolist() if values.dtype.kind in "OUT" else []
    elif is_arrow_text(values):
        import pyarrow.compute as pc

        places = pc.indices_nonzero(pc.starts_with(texts := values.cast("large_string"), "["))
        cells, places = texts.take(places).to_pylist(), places.to_numpy()
    else:
        cells = _lists(values) if "list" in str(values.type) else []
    if len(cells):
        found[places] = [0 if type(c) is str and c[:1] != "[" else len(_vector(c)) for c in cells]
    return found


def usual_width(lengths: Array) -> int:
    """A guess at the length of a column's vectors, or 0. A private fit checks it on all rows."""
    widths, counts = np.unique(lengths[lengths > 0], return_counts=True)
    most = counts.max(initial=0)
    is_usual = most == len(lengths) > 0 or most > max(1, _USUAL * len(lengths))
    return int(widths[counts.argmax()]) if is_usual else 0


def _lists(values: Any) -> Any:
    return values if isinstance(values, np.ndarray) else values.to_numpy(zero_copy_only=False)


def _vectors(values: Any, width: int) -> Array:
    limits.check_width("a column of vectors", width)
    matrix = np.zeros((len(values), width), np.float32)
    for row, vector in zip(matrix, map(_vector, _lists(values)), strict=True):
        if len(vector) == width:
            row[:] = vector
    matrix[~np.isfinite(matrix).all(axis=1)] = 0
    return matrix


def _embedded(cells: Array, embed: Embed | None) -> Array:
    if embed is None:
        raise ValueError("a column of texts needs an embedder")
    texts = list(map(spelling, cells))
    distinct = {text: place for place, text in enumerate(dict.fromkeys(["", *texts]))}
    vectors = np.array(embed([text or "." for text in distinct]), np.float32)
    vectors[0] = 0
    return vectors[[distinct[text] for text in texts]]
