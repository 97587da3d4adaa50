"""From the `X` of a fit or an addition to the values that a store keeps.

The rows are checked first, with stand-ins for their texts and images. Embedding is slow, so it
waits until the rest of the request has passed too.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from refimpl.dispatch import Array, sharding_of, to_host
from refimpl.embedding import Embedder
from refimpl.inputs import containers, raw, sparse, tables
from refimpl.inputs.batches import Batch, checked
from refimpl.inputs.encoding import Encoding
from refimpl.inputs.ids import Id, require_aligned
from refimpl.inputs.reading import NARROW, TableReader, as_vectors
from refimpl.inputs.tables import Schema, Table, as_table
from refimpl.linear.head import Head
from refimpl.removal import matrix, tabular
from refimpl.removal.certificate import Guarantee
from refimpl.removal.solving import require_room


class Kept(NamedTuple):
    """What a fit takes from its rows."""

    values: Array
    cells: Array
    like: Array
    """Of the array type that the weights will have."""
    layout: dict[str, Any]


@dataclass(frozen=True)
class Given:
    """One request's rows: `X` as it came, and `x` as it was checked."""

    X: Any
    x: Table | Array
    labels: Array
    embedder: Embedder | None
    is_table: bool | None
    """None until `settled`, if only the cells can tell."""
    layout: dict[str, Any] | None = None
    reader: TableReader | None = None
    """That made a fit's `x`."""

    def settled(self, owners: list[Id], by_units: bool) -> Self:
        """As a table or as vectors, unless one of the `owners` could decide how it is read."""
        if self.reader is not None and isinstance(self.x, Table):
            self.reader.witness(Batch(self.x, self.labels, np.array(owners, object)), 0)
            self.reader.confirm()
        if self.is_table is not None:
            return self
        if tabular.is_table(self.x, owners, by_units):
            return replace(self, is_table=True)
        is_named = isinstance(self.x, Table) and _is_plain_columns(self.X)
        layout = self.x.layout() if is_named else None
        return replace(self, x=_as_matrix(self.X, self.x), is_table=False, layout=layout)

    def embedded(self, encoding: Encoding | None = None) -> Self:
        """With vectors in place of the stand-ins. An addition gives its store's `encoding`."""
        if not self.is_table:
            if (vectors := raw.embedded(self.X, self.embedder)) is self.X:
                return self
            return replace(self, X=(x := containers.features(vectors)), x=x)
        if not (schema := (encoding or as_table(self.x)).schema).texts:
            return self
        embed = partial(raw.embedded, embedder=self.embedder)
        return replace(self, x=tables.read(self.X, schema, embed))

    def for_fit(self, encoding: Encoding | None, classes: int, guarantee: Guarantee) -> Kept:
        """Rows that leave no room for the solve are refused before they are copied."""
        if encoding is not None:
            table = as_table(self.x)
            shape = len(table), encoding.width
            require_room(np.broadcast_to(np.float32(0), shape), classes, guarantee)
            values = encoding.rows(table)
            like = values if isinstance(self.x, Table) else self.x
            return Kept(values, matrix.cells_of(table), like, table.layout())
        x: Array = self.x
        raw.require_record(self.embedder, x.shape[1])
        layout = self.layout or containers.layout(self.X, x)
        if not (is_sparse := sparse.is_sparse(self.X)):
            require_room(to_host(x), classes, guarantee)
        like = sparse.expanded(x[:1]) if isinstance(x, sparse.CompressedRows) else x
        return Kept(matrix.copy_of(x, is_sparse), None, like, layout)

    def for_addition(self, head: Head, old: Array) -> tuple[Array, Array]:
        """The values and the cells, in the form and the dtype of the `old` values."""
        if head.encoding is not None:
            return head.encoding.rows(self.x), matrix.cells_of(self.x)
        head.check_layout(self.X, self.x)
        return matrix.copy_of(self.x, sparse.is_sparse(old), old.dtype), None


def first_rows(X: Any, y: Any, embedder: Embedder | None, columns: Any, text: Any) -> Given:
    reader = TableReader(columns, text, _no_embedding)
    if columns is not None or reader.text:
        embedder = embedder or (Embedder(images=False) if reader.text else None)
        return Given(X, *_checked(X, y, reader), embedder, is_table=True, reader=reader)
    if embedder is None and not sparse.is_sparse(X):
        return Given(X, *_checked(_in_one_piece(X), y, reader), None, is_table=None, reader=reader)
    return _vectors(X, y, embedder)


def more_rows(X: Any, y: Any, head: Head) -> Given:
    if head.encoding is None:
        return _vectors(X, y, head.embedder)
    require_aligned(X=X, y=y)
    table = head.encoding.read(X, _no_embedding)
    return Given(X, *_checked(table, y, TableReader()), head.embedder, is_table=True)


def _vectors(X: Any, y: Any, embedder: Embedder | None) -> Given:
    X = X if embedder is None else raw.unmistakable(X)
    return Given(X, *_checked(raw.stand_in(X, embedder), y), embedder, is_table=False)


def _no_embedding(texts: list[str]) -> Array:
    return np.zeros((len(texts), 1), np.float32)


def _checked(X: Any, y: Any, reader: TableReader | None = None) -> tuple[Array, Array]:
    """With a `reader`, the rows may be a `Table`, or a narrow matrix with gaps."""
    if (sharded := sharding_of(X)) is not None and sharded.spans_processes:
        raise ValueError(
            "X spans several processes, but a removable model keeps its rows in one; "
            "gather them, and fit there"
        )
    if reader is None and sparse.is_scipy(X) and X.ndim == 2 and 0 not in X.shape:
        X = sparse.CompressedRows.of(X, 0)
    x, labels, _ = checked(Batch(X, y), table_reader=reader)
    if labels.ndim != 1:
        raise ValueError(f"y should be a 1d array, with a value a row, not {labels.shape}")
    return x, labels


def _in_one_piece(X: Any) -> Any:
    """A pandas frame of one float type as a `Table`. Column by column, a wide one takes long."""
    names = containers.column_names(X) or []
    if not (
        hasattr(X, "iloc") and len({*names}) == X.shape[-1] > 1 and len(kinds := {*X.dtypes}) == 1
    ):
        return X
    is_float = kinds.pop() in (np.float32, np.float64)
    return Table(Schema((*names,), (0,) * len(names)), X.to_numpy()) if is_float else X


def _is_plain_columns(X: Any) -> bool:
    """Whether only a table's reader takes it: a file's columns, a dict of them, or dicts."""
    return isinstance(X, Table) or (tables.is_frame(X) and not hasattr(X, "shape"))


def _as_matrix(X: Any, x: Table | Array) -> Array:
    """The vectors of an `X` that is no table, and that a `TableReader` has read as `x`."""
    try:
        if not isinstance(x, Table):
            return containers.features(x)
        if not _is_plain_columns(X):
            return containers.features(X, one_dtype=True)
        with np.errstate(over="ignore"):
            odd = np.argwhere(~np.isfinite(x.numbers.astype(np.float32)))
        for row, j in odd[:1].tolist():
            raise ValueError(f"row {row} of X has no finite number in the column {x.columns[j]!r}")
        return as_vectors(x, np.float32)
    except ValueError as error:
        if x.shape[1] < NARROW:
            error.add_note(f"too few rows are like that to make X a table; {tabular.AS_TABLE}")
        raise
