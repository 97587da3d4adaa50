"""A list of arrays on disk, for rows that are costly to read or to compute again."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from refimpl.dispatch import Array

_HELD_IN_MEMORY = 2**22
_ZEROS = 2**20


class ScratchFile:
    """The file has no name, so only this process writes what it unpickles, and none is left."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise ValueError(f"the scratch folder {folder} is missing or read-only")
        self._folder = os.fspath(folder)
        self._file = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        self._count = 0

    def append(self, arrays: Sequence[Array | None]) -> None:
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
        if size > max(_HELD_IN_MEMORY, free := shutil.disk_usage(self._folder).free):
            raise OSError(
                f"a copy of the rows needs {size / 1e9:,.1f} GB more in {self._folder}, which has "
                f"{free / 1e9:,.1f} GB; name another scratch folder, or do without one"
            )

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would be tried again
            self._file.close()
