"""Parquet, read by pyarrow in batches that stay small whatever the size of a row group."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from refimpl import limits
from refimpl.io.cells import Cells
from refimpl.io.data import Data, Origin, Request, batch_rows, fold
from refimpl.io.table import Table
from refimpl_common.threads import Threads

_BUFFER = 2**16
_PANEL_COLUMNS = 64
_LARGE_GROUP = 2**27


def read(path: Path, file: IO[bytes], request: Request) -> Iterator[Data]:
    table = Table(request)
    try:
        # By default a whole row group is fetched, and that may be the whole file.
        parquet = pq.ParquetFile(
            file, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True
        )
        index, ranges = _pandas_index(parquet, request)
        partition = _partition(path, parquet.schema_arrow.names)
        aside, first, size = index | set(partition), 0, _batch_size(path, parquet)
        for group in range(parquet.num_row_groups):
            for batch in _batches(parquet, group, size, request.scratch):
                batch.validate(full=True)
                names, columns = _leaves(pa.Table.from_batches([batch]))
                start, first = first, first + len(batch)
                names += [*partition, *ranges]
                columns += [pa.repeat(value, len(batch)) for value in partition.values()]
                columns += [pa.array(values[start:first]) for values in ranges.values()]
                origin = Origin(path, range(start, first))
                yield table.read(Cells(origin, names, columns.__getitem__, True, aside, index))
        pa.default_memory_pool().release_unused()
        if not first:
            names, _ = _leaves(parquet.schema_arrow.empty_table())
            yield Data(Origin(path, []), feature_names=tuple(names))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):  # the system's, such as a full disk
            raise OSError(f"cannot read {path}, or copy it to scratch space: {error}") from error
        reason = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged, or is not a Parquet file ({reason})") from error


def _batches(
    parquet: pq.ParquetFile, group: int, size: int, scratch: Path | None
) -> Iterator[pa.RecordBatch]:
    """pyarrow holds 2 MB of pages for each column, so many go through disk, a few at a time."""
    schema = parquet.schema_arrow
    names = schema.names
    is_large = parquet.metadata.row_group(group).total_byte_size > _LARGE_GROUP
    if scratch is None or not (_is_wide(parquet) and is_large):
        yield from _one_ahead(parquet.iter_batches(size, [group], use_threads=False))
        return
    with ExitStack() as stack:
        panels = []
        for start in range(0, len(names), _PANEL_COLUMNS):
            copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            columns = names[start : start + _PANEL_COLUMNS]
            with pa.ipc.new_stream(copy, pa.schema(map(schema.field, columns))) as writer:
                for part in parquet.iter_batches(size, [group], columns, use_threads=False):
                    writer.write_batch(part)
            copy.seek(0)
            panels.append(pa.ipc.open_stream(copy))
        pa.default_memory_pool().release_unused()
        for parts in zip(*panels, strict=True):
            yield pa.record_batch([column for part in parts for column in part.columns], names)


def _one_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Decodes the next batch while the caller works on this one."""
    with closing(Threads(most=2)) as threads:
        decode = partial(next, batches, None)
        batch = decode()
        while batch is not None:
            following = threads.start(decode)
            yield batch
            batch = following.result()


def _is_wide(parquet: pq.ParquetFile) -> bool:
    names = parquet.schema_arrow.names
    return bool(len(names) == len(set(names)) == parquet.metadata.num_columns > _PANEL_COLUMNS)


def _batch_size(path: Path, parquet: pq.ParquetFile) -> int:
    """From the declared sizes, and then from one row, which its encoding may have shrunk.

    Not from `group.column(i)`: on a damaged footer that aborts the process.
    """
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    size = max((g.total_byte_size / g.num_rows for g in groups if g.num_rows > 0), default=0)
    if _is_wide(parquet):  # to read one row would open every column
        size = max(size, 4 * parquet.metadata.num_columns)
    elif size <= limits.LINE:
        for row in itertools.islice(parquet.iter_batches(1, use_threads=False), 1):
            size = max(size, row.nbytes)
    if size > limits.LINE:
        raise ValueError(
            f"{path} declares rows of {size:,.0f} bytes, over the limit of {limits.LINE:,}; "
            "write it again with only the columns that are needed"
        )
    return batch_rows(size / 4)


def _leaves(table: pa.Table) -> tuple[list[str], list[pa.Array]]:
    """A struct's fields are columns, named `struct.field`."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table.column_names, table.columns


def _pandas_index(parquet: pq.ParquetFile, request: Request) -> tuple[set[str], dict[str, range]]:
    """The index's names, and its values if it is a range that is asked for or is not 0, 1, …."""
    schema = parquet.schema_arrow
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        index = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        if not isinstance(first := index[0], dict):
            return {name for name in index if isinstance(name, str)}, {}
        name = str(first["name"] or "__index_level_0__")
        values = range(first["start"], first["stop"], first["step"])
        is_current = len(values) == parquet.metadata.num_rows and name not in schema.names
        is_asked = fold(name) in map(fold, (*request.names, *request.ignore))
        if is_current and (is_asked or values != range(len(values))):
            return {name}, {name: values}
    return set(), {}


def _partition(path: Path, names: list[str]) -> dict[str, str | None]:
    """A folder named `label=cat` stands for a column that its files leave out."""
    pairs = (map(unquote, part.split("=", 1)) for part in path.parent.parts if "=" in part)
    return {
        name: None if value == "__HIVE_DEFAULT_PARTITION__" else value
        for name, value in pairs
        if name not in names
    }
