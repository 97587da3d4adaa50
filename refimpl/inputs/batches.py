"""A caller's rows as batches. An array in memory is a stream of one batch.

`raw_batches` takes any `X` apart, and `CheckedBatches` is the one place where the rows of a private
fit or evaluation are checked. Whatever comes after it trusts them.
"""

import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.dispatch import Array, result_dtype, sharding_of, to_host, unsplit
from refimpl.inputs import containers, ids, labels, sparse, tables
from refimpl.inputs.containers import column_names, is_list, raw_text
from refimpl.inputs.reading import TableReader, is_long_text
from refimpl.inputs.resampling import Copies, each_once
from refimpl.inputs.tables import Table
from refimpl_common import chunks

_ROUTING = (
    ". A search or cross-validation gives them only to its splitter, unless you call "
    "sklearn.set_config(enable_metadata_routing=True)"
)


class Batch(NamedTuple):
    x: Array
    y: Array = None
    groups: Array = None

    def rows(self, span: slice) -> "Batch":
        return Batch(*(None if part is None else part[span, ...] for part in self))


class CheckedBatches:
    """Each pass gives the number of every batch's first row, and the batch, checked.

    An array's rows stay where they are, and a stream's come to the host. Labels and groups are on
    the host. `unit` is the one that the caller asked for, if any. `numeric` reads `y` as targets.
    `prepare(x, first_row)` makes a batch's matrix. Else a `table_reader` may make a table.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        unit: str | None = None,
        call: str = "fit",
        keep_sparse: bool = False,
        first_row: int = 0,
        numeric: bool = False,
        prepare: Callable[[Any, int], Any] | None = None,
        table_reader: TableReader | None = None,
    ) -> None:
        self._prepare, self._table_reader = prepare, None if prepare else table_reader
        self._given = Batch(X, y, groups)
        self._keep_sparse, self._first_row, self._numeric = keep_sparse, first_row, numeric
        self._unit, self._call, self._is_first_pass = unit, call, True
        self.in_memory = not is_stream(X) or (keep_sparse and sparse.is_wide(X))
        # The first batch sets these.
        self.form: dict[str, Any] = {}
        """What all batches must share."""
        self.layout: dict[str, Any] = {}
        """scikit-learn's attributes for the width and the column names."""
        self.named: Any = None
        """Its rows, as a table if they have column names."""
        self.sample: Array = None
        """Its first row, in the caller's array type."""

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        is_first, self._is_first_pass = self._is_first_pass, False
        copies = Copies(is_whole=self.in_memory or hasattr(self._given.x, "shape"))
        for start, raw in raw_batches(*self._given, self._keep_sparse, once=is_first):
            batch = self._checked(raw, self._first_row + start)
            if not (self.in_memory or isinstance(batch.x, Table)):
                batch = batch._replace(x=to_host(batch.x))
            if is_first and batch.groups is None:
                copies.add(raw.x, batch.x)
            if is_first and self._table_reader is not None:
                self._table_reader.witness(batch, self._first_row + start)
            yield self._first_row + start, batch
        copies.refuse()
        if self._table_reader is not None:
            self._table_reader.confirm()

    def _checked(self, raw: Batch, first_row: int) -> Batch:
        is_fit = self._call == "fit"  # only there does the rows' dtype show in the result
        if (sharded := sharding_of(raw.x)) is not None and sharded.spans_processes:
            cure = 'give each process batches of its own rows, and pass distributed="jax"'
            raise ValueError(
                f"the batch at row {first_row} spans several processes; "
                + (cure if is_fit else "gather it, and evaluate in one")
            )
        if raw.y is None and not is_fit:
            raise ValueError(f"{self._call} needs labels: pass y, or batches (x, y)")
        reader = self._table_reader
        if not self.form and raw.groups is None and self._unit != "row":
            for x in (raw.x, reader and reader.names(raw.x)):
                ids.require_no_id_column(x, "groups", "pass unit='row'")
        batch = checked(raw, first_row, is_fit, self._numeric, self._prepare, reader)
        is_table = isinstance(batch.x, Table)
        named = batch.x if is_table else containers.with_names(raw.x, batch.x)
        form = _form(batch, named, raw.y if self._given.y is None else self._given.y, is_fit)
        form |= {"labels": "targets"} if self._numeric else {}
        form |= reader.form(batch.x) if reader else {}
        if not self.form:
            self._require_unit(grouped=batch.groups is not None)
            row = batch.x.numbers[:1] if is_table else sparse.expanded(unsplit(batch.x)[:1, ...])
            row = np.zeros((1, 1), form["dtype"]) if is_table else row
            # On a mesh, `unsplit` gives a layout that suits arrays of any shape.
            self.sample = unsplit(array_namespace(row).asarray(row, copy=True))
            self.form, self.named = form, named
            self.layout = batch.x.layout() if is_table else containers.layout(raw.x, batch.x)
        for name, first in self.form.items():
            if form[name] != first:
                raise ValueError(
                    f"the batch at row {first_row} differs from the first in its {name}: "
                    f"{form[name]!r:.80}, not {first!r:.80}; make all the batches alike"
                )
        return batch

    def _require_unit(self, grouped: bool) -> None:
        if self._unit == "group" and not grouped:
            hint = _ROUTING if self._call == "fit" else ""
            raise ValueError(f"unit='group' needs groups, but {self._call} got none{hint}")
        if self._unit == "row" and grouped:
            raise ValueError(
                "unit='row' does not go with groups; pass unit='group' to protect each group's rows"
            )


def checked(
    batch: Batch,
    first_row: int = 0,
    one_dtype: bool = True,
    numeric: bool = False,
    prepare: Callable[[Any, int], Any] | None = None,
    table_reader: TableReader | None = None,
) -> Batch:
    """From any containers, a finite matrix or what the reader gives, with labels and groups."""
    ids.require_aligned(X=batch.x, y=batch.y, groups=batch.groups)
    rows = batch.x if prepare is None else prepare(batch.x, first_row)
    if isinstance(rows, sparse.CompressedRows):
        pass
    elif table_reader is not None:
        rows = table_reader.read(rows, first_row)
    else:
        rows = containers.features(rows, first_row, one_dtype=one_dtype)
    x = rows.numbers if isinstance(rows, Table) else rows
    y = (labels.targets if numeric else labels.labels)(batch.y, x, first_row)
    groups = None if batch.groups is None else labels.column("groups", batch.groups, x, first_row)
    return Batch(rows, y, groups)


def _form(batch: Batch, named: Any, given_y: Any, with_dtype: bool) -> dict[str, Any]:
    """The group 7 and the group "7" would count as two people. And one batch of wider floats would
    decide the weights' dtype, and how every other row is rounded. So would one sparse batch.
    """

    def kind(values: Array | None) -> str:
        return "none" if values is None else "strings" if values.dtype.kind == "U" else "numbers"

    dtype = result_dtype(batch.x.numbers if isinstance(batch.x, Table) else batch.x)
    several = batch.y.ndim == 2
    label_columns = column_names(given_y) if several else None
    return {
        "width": batch.x.shape[1],
        "dtype": with_dtype and getattr(dtype, "__name__", str(dtype)).rpartition(".")[2],
        "storage": "sparse" if isinstance(batch.x, sparse.CompressedRows) else "dense",
        "labels": batch.y.shape[1] if several else kind(batch.y),
        "groups": kind(batch.groups),
        "columns": column_names(named),
        # One column of vectors names no label.
        "label columns": label_columns if len(label_columns or ()) > 1 else None,
    }


def joined(batches: list[Batch]) -> Batch:
    """A copy of batches on the host."""
    x, *columns = zip(*batches, strict=True)
    return Batch(np.concatenate(x), *(None if c[0] is None else labels.joined(c) for c in columns))


def is_stream(X: Any) -> bool:
    """Whether `X` is read a part at a time. A memory map and a sparse matrix are, too."""
    if sparse.is_sparse(X):
        return len(X.shape) == 2
    if is_list(X):
        return any(map(_is_batch, itertools.islice(X, 1)))
    if hasattr(X, "shape") or hasattr(X, "__array__"):
        return _mapping(X) is not None and X.ndim == 2
    return callable(X) or (isinstance(X, Iterable) and not isinstance(X, str | bytes | Mapping))


def is_empty_frame(X: Any) -> bool:
    return tables.is_frame(X) and not _length(X)


def raw_batches(
    X: Any, y: Any = None, groups: Any = None, keep_sparse: bool = False, once: bool = False
) -> Iterator[tuple[int, Batch]]:
    """One pass: the number of each batch's first row, and the batch, unchecked.

    Labels and groups come with each batch, or whole as `y` and `groups`. With `keep_sparse`,
    wide sparse rows come as `CompressedRows`. With `once`, a loader that resamples is refused.
    """
    if not is_stream(X):
        yield 0, Batch(X, y, groups)
        return
    if hasattr(X, "shape"):
        yield from _in_slices(Batch(X, y, groups), 0, keep_sparse)
        return
    ids.require_aligned(y=y, groups=groups)
    whole = {name: _sliceable(c) for name, c in {"y": y, "groups": groups}.items() if c is not None}
    batches: Iterator[Batch] = map(_as_batch, X() if callable(X) else X)
    first = 0
    for batch in each_once(batches, bool(whole), groups is not None) if once else batches:
        stop = first + _length(batch.x)
        for name, values in whole.items():
            if getattr(batch, name) is not None:
                raise ValueError(f"{name} was given twice: as an argument, and in the batches")
            if _length(values) < stop:
                raise labels.mismatch(f"at least {stop}", name, _length(values))
            batch = batch._replace(**{name: _read(values, slice(first, stop))})
        if sparse.is_sparse(batch.x):
            yield from _in_slices(batch, first, keep_sparse)
        elif stop > first:
            yield first, batch
        first = stop
    for name, values in whole.items():
        if _length(values) != first:
            raise labels.mismatch(first, name, _length(values))


def _is_batch(item: Any) -> bool:
    """As against one row, which may be a dict, or start with a category."""
    if isinstance(item, list) and item and isinstance(item[0], str | bytes):
        return all(map(is_long_text, item))
    return not isinstance(item, Mapping) and _holds_rows(_parts(item)[0])


def _as_batch(item: Any) -> Batch:
    x, *columns = _parts(item)
    if isinstance(x, str | bytes):
        raise raw_text("a batch")
    is_column = is_list(x) or (hasattr(x, "__array__") and not is_array_api_obj(x))
    if len(columns) > 2 or not (is_column or _holds_rows(x)):
        raise ValueError(
            "a batch must be x, (x, y) or (x, y, groups), where x holds rows, but one has "
            f"{1 + len(columns)} parts and x is {getattr(x, 'shape', type(x).__name__)}"
        )
    return Batch(x, *columns)


def _parts(item: Any) -> tuple[Any, ...]:
    """A list is (x, y), as a `DataLoader` gives it, if it starts with rows. Else it is x."""
    has_parts = isinstance(item, tuple) or (isinstance(item, list) and item and _is_part(item[0]))
    return tuple(item) if has_parts and item else (item,)


def _is_part(first: Any) -> bool:
    """A dict that starts a list is a row, unless it holds nothing but columns."""
    if isinstance(first, Mapping):
        return all(map(containers.is_vector, first.values()))
    return _holds_rows(first)


def _holds_rows(x: Any) -> bool:
    """Whether it is a matrix or a column of vectors, as against one row."""
    if tables.is_frame(x):
        return True
    dimensions = len(getattr(x, "shape", [0]))
    if dimensions != 1 or containers.is_foreign_array(x):
        return dimensions == 2 or (dimensions in (3, 4) and "uint8" in str(x.dtype))  # images
    if not (is_list(x) or hasattr(x, "__array__")):
        return False
    first = next(iter(x), ())
    first = first.as_py() if hasattr(first, "as_py") else first  # Arrow's scalars
    if not isinstance(first, str | bytes):
        is_image = isinstance(first, os.PathLike) or hasattr(first, "getpixel")
        return is_image or containers.is_vector(first) or isinstance(first, np.void)
    try:
        float(first)
    except ValueError:
        return True  # a printed vector
    return False


def _in_slices(batch: Batch, first_row: int, keep_sparse: bool) -> Iterator[tuple[int, Batch]]:
    """A memory map or a sparse matrix, in parts that are small when they are dense."""
    ids.require_aligned(X=batch.x, y=batch.y, groups=batch.groups)
    x, columns = batch.x, [_sliceable(values) for values in batch[1:]]
    count, width = x.shape
    for name, values in zip(("y", "groups"), columns, strict=True):
        if values is not None and _length(values) != count:
            raise labels.mismatch(count, name, _length(values))
    if keep_sparse and sparse.is_wide(x) and count:
        yield first_row, batch._replace(x=sparse.CompressedRows.of(x, first_row))
        return
    size = chunks.block_rows(width)
    spans = chunks.spans(count, size)
    if sparse.is_sparse(x):
        parts = sparse.dense_slices(x, size * max(width, 1))
    else:
        parts = (_read(x, span) for span in spans)
    for span, part in zip(spans, parts, strict=True):
        own = (None if values is None else _read(values, span) for values in columns)
        yield first_row + span.start, Batch(part, *own)


def _sliceable(values: Any) -> Any:
    if hasattr(values, "iloc"):  # whose index is held to that of a batch
        return values
    if sparse.is_sparse(values):
        return values.tocsr() if sparse.is_scipy(values) else sparse.dense(values)
    if hasattr(values, "__array__") and not is_array_api_obj(values):
        return np.asarray(values)
    return list(values) if is_list(values) and not isinstance(values, list) else unsplit(values)


def _length(values: Any) -> int:
    if isinstance(values, Mapping):
        values = next(iter(values.values()), ())
    return int(values.shape[0] if getattr(values, "shape", ()) else len(values))


def _read(values: Any, span: slice) -> Any:
    """Some rows. A memory map's pages are let go, or they would all count as this process's."""
    if (mapping := _mapping(values)) is None:
        return (
            values[span, ...] if is_array_api_obj(values) else getattr(values, "iloc", values)[span]
        )
    rows = np.array(values[span], order="C")
    # In mode "c" the pages hold changes that the file does not.
    if mapping.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.base.madvise(mmap.MADV_DONTNEED)
    return rows


def _mapping(x: Any) -> Any:
    """The `np.memmap` that `x` is a view of, if any."""
    while isinstance(x, np.ndarray):
        if isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap):
            return x
        x = x.base
    return None
