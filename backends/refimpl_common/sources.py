"""Where a fit's rows come from, pass after pass: one `Source` for each of a worker's devices."""

import hashlib
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from array_api_compat import is_array_api_obj

from refimpl.dispatch import Array, ProcessGroup, backend_of, load_backend, sharding_of, to_host
from refimpl.inputs import ids
from refimpl.inputs.batches import Batch, CheckedBatches
from refimpl.inputs.labels import column, labels, targets
from refimpl.inputs.sparse import CompressedRows, is_sparse
from refimpl.inputs.tables import Table
from refimpl_common import chunks, memory

_SMALL_COPY = 2**22  # bytes, which are not worth a file
_CONVERTED_ROWS = 2**13
_ZEROS = 2**20  # bytes that are written at a time


class Source:
    """Checked batches that can be read again and again, and are the same each time.

    The first pass checks them. An array's one batch is then kept as it is, and a stream's are kept
    in `scratch`. Without that, each pass reads and checks the stream again, and hashes it.
    """

    def __init__(self, reader: CheckedBatches, scratch: "ScratchFile | None" = None) -> None:
        self.reader, self.in_memory = reader, reader.in_memory
        self._kept: Any = [] if self.in_memory else scratch
        self.is_kept = self._kept is not None
        """If so, nobody overwrites a batch once the first pass is over."""
        self._has_passed = False
        self._fingerprint: str | None = None
        self._convert: Callable[[Any], Array] | None = None
        self.may_be_held = self.in_memory
        """Whether there is room for all the batches at once."""

    def convert(self, rows_of: Callable[[Any], Array], size: float) -> None:
        """From now on a batch's x is `rows_of` it. All of them take `size` more bytes."""
        self._convert, self.may_be_held = rows_of, self.in_memory and size <= memory.spare()
        self._in_parts = size > 0 and not self.may_be_held

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """One pass. It raises at its end if the rows have changed."""
        for first_row, batch in self._as_read():
            if self._convert is None:
                yield first_row, batch
                continue
            count = batch.x.shape[0]
            for span in chunks.spans(count, _CONVERTED_ROWS if self._in_parts else count):
                part = batch.rows(span)
                yield first_row + span.start, part._replace(x=self._convert(part.x))

    def _as_read(self) -> Iterator[tuple[int, Batch]]:
        if self._has_passed and self.is_kept:
            yield from ((first_row, Batch(*parts)) for first_row, *parts in self._kept)
            return
        fingerprint = _Fingerprint()
        for first_row, batch in self.reader:
            if not self.in_memory:
                fingerprint.add(batch)
            if self.is_kept:
                self._kept.append([first_row, *batch])
            yield first_row, batch
        if self._fingerprint not in (None, str(fingerprint)):
            raise ValueError(
                "the source changed between two passes: each must give the same rows, labels and "
                "groups in the same order; turn off shuffling and augmentation, or pass scratch="
            )
        self._has_passed, self._fingerprint = True, None if self.in_memory else str(fingerprint)

    def fingerprint(self) -> str:
        """It comes from private rows, so it goes into no model and no report."""
        if self._fingerprint is None:  # an array is hashed only on request
            fingerprint = _Fingerprint()
            for _, batch in self._as_read():
                fingerprint.add(batch)
            self._fingerprint = str(fingerprint)
        return self._fingerprint


def workers_for(X: Any, engine: str | None) -> ProcessGroup:
    """The processes that `X` spans, or else those of the engine that the caller named."""
    if (sharded := sharding_of(X)) is not None and sharded.spans_processes:
        if engine not in (None, backend_of(X).name):
            raise ValueError(f"X spans JAX's processes, so not {engine!r}'s")
        return backend_of(X).process_group(X)
    return ProcessGroup() if engine is None else load_backend(engine).process_group(X)


def open_sources(
    given: Batch, workers: ProcessGroup, scratch: Callable[[], "ScratchFile | None"], **rules: Any
) -> list[Source]:
    """It reads no row yet. `rules` are for `CheckedBatches`."""
    X, y, groups = given
    shares = [(0, given)]
    if (sharded := sharding_of(X)) is not None:
        ids.require_aligned(y=y, groups=groups)
        # To gather sharded columns calls on all workers.
        y = (targets if rules.get("numeric") else labels)(y, X)
        groups = None if groups is None else column("groups", groups, X)
        shares = [
            (span.start or 0, Batch(x, y[span], None if groups is None else groups[span]))
            for span, x in sharded.shards()
        ]
    if not shares or (workers.size > 1 and is_array_api_obj(X) and X.shape[:1] == (0,)):
        shares = [(0, Batch(lambda: ()))]  # a worker with no rows still takes part
    sources = []
    with workers.together():
        for first_row, share in shares:
            reader = CheckedBatches(*share, first_row=first_row, **rules)
            copy = None if reader.in_memory or is_sparse(X) else scratch()
            if isinstance(X, Iterator) and copy is None:
                raise TypeError(
                    "X is an iterator, but a fit reads its rows many times; pass a function that "
                    "returns a new iterator, or a folder for a copy of the rows as scratch="
                )
            sources.append(Source(reader, copy))
    return sources


def digest(sources: list[Source], workers: ProcessGroup) -> str:
    """Of every worker's rows."""
    everyone = workers.gather([source.fingerprint() for source in sources])
    return hashlib.sha256(json.dumps(everyone).encode()).hexdigest()


class _Fingerprint:
    """A hash that does not depend on how the rows were batched. It detects accidents."""

    def __init__(self) -> None:
        self._hashes = [xxhash.xxh3_128() for _ in Batch._fields]
        self._rows = 0

    def add(self, batch: Batch) -> None:
        is_sparse = isinstance(batch.x, CompressedRows)
        size = chunks.block_rows(1024 if is_sparse else max(batch.x.shape[1], 1024))
        for span in chunks.spans(batch.x.shape[0], size):
            x, *columns = batch.rows(span)
            x = x.bits().view(np.float64) if isinstance(x, Table) else to_host(x)
            dtype = "<f8" if x.dtype == np.float64 else "<f4"
            if is_sparse:
                entries = x.matrix.tocoo()
                places = (self._rows + entries.row.astype(np.int64)) * x.shape[1] + entries.col
                x, dtype = np.column_stack([places, entries.data]), "<f8"
            self._hashes[0].update(np.ascontiguousarray(x, dtype).data)
            self._rows += span.stop - span.start
            for state, values in zip(self._hashes[1:], columns, strict=True):
                if values is not None:
                    spelled = json.dumps(values.tolist(), separators=(",", ":"))
                    state.update(spelled[1:-1].encode() + b",")

    def __str__(self) -> str:
        return "".join(state.hexdigest() for state in self._hashes)


class ScratchFile:
    """A list of arrays on disk, for rows that are costly to read or to compute again.

    The file has no name, so only this process writes what it unpickles, and none is left behind.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise ValueError(f"the scratch folder {folder} is missing or read-only")
        self._folder, self._held = os.fspath(folder), int(memory.spare(_SMALL_COPY))
        self._file = tempfile.SpooledTemporaryFile(self._held, dir=self._folder)  # noqa: SIM115
        self._count = 0

    def append(self, arrays: Sequence[Any]) -> None:
        plain = [
            np.require(a, requirements=["C", "W"]) if isinstance(a, np.ndarray) else a
            for a in arrays
        ]
        try:
            pickle.dump(plain, self._file, protocol=5)  # which writes and reads without a copy
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot keep a copy of the rows in {self._folder} ({error.strerror}); "
                "name another scratch folder, or do without one"
            ) from error
        self._count += 1

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._count = 0

    def __iter__(self) -> Iterator[list[Array | None]]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)

    def table(self, rows: int, record: Any) -> Array:
        """Zeros in another nameless file. Its room is taken at once: a full disk would kill the
        process at a later write.
        """
        with tempfile.TemporaryFile(dir=self._folder) as file:
            self.require_room(size := rows * record.itemsize)
            for start in range(0, size, _ZEROS):
                file.write(bytes(min(_ZEROS, size - start)))
            file.flush()
            return np.memmap(file, record, "r+", shape=rows)

    def require_room(self, size: int) -> None:
        if size > max(self._held, free := shutil.disk_usage(self._folder).free):
            raise OSError(
                f"a copy of the rows needs {size / 1e9:,.1f} GB more in {self._folder}, which has "
                f"{free / 1e9:,.1f} GB; name another scratch folder, or do without one"
            )

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would be tried again
            self._file.close()
