"""NumPy's .npy and .npz, and the sparse matrices that SciPy saves as .npz.

NumPy parses each array's header, but we read the rows: `np.load` takes a whole array of an .npz
file into memory, and a memory map kills the process if its file is cut short meanwhile.
"""

import math
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.io.arrays import Catalogue, Stored, read_arrays
from refimpl.io.data import Data, Request


def read_npy(path: Path, file: IO[bytes], request: Request) -> Iterator[Data]:
    if request.label is not None and request.rows:
        raise ValueError(f"{path} holds one array; name a file of labels with --labels")
    array = partial(_stored, str(path), file, os.fstat(file.fileno()).st_size)
    return read_arrays(path, {request.label or "X": array}, request)


def read_npz(path: Path, file: IO[bytes], request: Request) -> Iterator[Data]:
    def member(info: zipfile.ZipInfo) -> Stored:
        return _stored(f"{path}: {info.filename[:-4]!r}", archive.open(info), info.file_size)

    try:
        with zipfile.ZipFile(file) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            if not members:
                raise ValueError(
                    f"{path} is a zip file with no NumPy arrays; export a workbook as CSV"
                )
            catalogue: Catalogue = {i.filename[:-4]: partial(member, i) for i in members}
            if {"format", "shape", "data"} <= set(catalogue):
                catalogue.setdefault("X", partial(_sparse, path, file, dict(catalogue)))
            yield from read_arrays(path, catalogue, request)
    except (zipfile.BadZipFile, RuntimeError, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged, or is not an .npz file ({error})") from error


def _stored(title: str, file: IO[bytes], size: int) -> Stored:
    try:
        file.seek(0)
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")
        shape, by_columns, dtype = read(file)
    except (ValueError, TokenError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"{title} is damaged, or is not a NumPy array ({reason})") from error
    return Stored(title, file, file.tell(), size - file.tell(), shape, dtype, by_columns)


@dataclass
class _Sparse(Stored):
    """A matrix from `scipy.sparse.save_npz`. It is held sparse, and made dense by the batch."""

    def check(self) -> None:
        """It was checked as it was loaded."""

    def rows(self, start: int, stop: int) -> Array:
        return self.matrix[start:stop].toarray()


def _sparse(path: Path, file: IO[bytes], members: Catalogue) -> Stored:
    import scipy.sparse

    parts = [member() for member in members.values()]
    for part in parts:
        part.check()
    remedy = "save it as several shards"
    limits.require_memory(3 * sum(part.size for part in parts), str(path), remedy)
    try:
        file.seek(0)
        matrix = scipy.sparse.load_npz(file)
        if hasattr(matrix, "check_format"):  # or a damaged index would be followed
            matrix.check_format(full_check=True)
        limits.require_memory(8 * matrix.shape[0], str(path), remedy)
        size = math.prod(matrix.shape) * matrix.dtype.itemsize
        return _Sparse(str(path), file, 0, size, matrix.shape, matrix.dtype, matrix=matrix.tocsr())
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not a sparse matrix ({error})") from error
