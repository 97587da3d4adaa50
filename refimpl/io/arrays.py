"""Files of arrays: NumPy's .npy and .npz, SciPy's sparse .npz, and safetensors.

The libraries check each file, and nothing is unpickled. Where the rows lie one after another, a
batch is read from its place, since the pages of a mapped file would pile up in memory.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from safetensors import safe_open

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs.sparse import is_scipy, require_finite_entries
from refimpl.inputs.spelling import of_bytes
from refimpl.io.selection import DEFAULT_LABEL, Data, Names, Origin, Selection, batch_rows, listing
from refimpl.mechanisms.arguments import require_finite

_FEATURES = "X"
_NUMPY = "a NumPy array of numbers or strings; nothing is unpickled, so use labels.astype(str)"


class _Stored(NamedTuple):
    """An array in a file."""

    title: str
    shape: tuple[int, ...]
    rows: Callable[[slice], Array]


_Catalogue = dict[str, Callable[[], _Stored]]
"""A file's arrays by name. One that is not needed may be of any kind."""


def read(kind: str, path: Path, file: IO[bytes], selection: Selection) -> Iterator[Data]:
    if kind != "npy":
        catalogue = _npz(path, file) if kind == "npz" else _safetensors(path, file)
    elif selection.label is not None and selection.rows:
        raise ValueError(f"{path} holds one array; name a file of labels with --labels")
    else:
        catalogue = {selection.label or _FEATURES: partial(_npy, path, file)}
    chosen = _choose(path, catalogue, selection)
    main = list(chosen.values())[-1]
    rows = main.shape[0] if main.shape else 0
    readers = {
        "x": _features,
        "texts": _texts,
        "labels": _names,
        "groups": _names,
        "owners": _names,
    }
    if selection.answer == "classes":
        readers["labels"] = lambda array, values, first_row: values  # the fit checks the matrix
    for role, array in chosen.items():
        shape = (
            array.shape[:1] if (role, selection.answer) == ("labels", "classes") else array.shape
        )
        if role != "x" and shape not in ((rows,), (rows, 1)):
            raise ValueError(f"{array.title} has shape {array.shape}, but there are {rows} rows")
    if len(main.shape) == 2:
        limits.check_width(main.title, main.shape[1])
    elif "x" in chosen:
        _features(main, main.rows(slice(0, 1)) if rows else np.empty(0), 0)  # says what it holds
    firsts = [array.rows(slice(0, 1)) for array in chosen.values() if rows]
    size = batch_rows(sum(getattr(first, "nbytes", 0) for first in firsts) / 4)
    for start in range(0, rows, size):
        span = slice(start, min(start + size, rows))
        parts: dict[str, Any] = {
            role: readers[role](one, one.rows(span), start) for role, one in chosen.items()
        }
        yield from Data(Origin(path, range(rows)[span]), **parts).dense(selection.keep_sparse)


def _npy(path: Path, file: IO[bytes]) -> _Stored:
    def mapped() -> Array:
        with _as_damage(str(path), _NUMPY):
            return np.load(_location(file), mmap_mode="r")

    if (array := mapped()).flags.c_contiguous:
        return _Stored(str(path), array.shape, partial(_rows, file, array.offset, array))
    return _Stored(str(path), array.shape, lambda span: np.array(mapped()[span], order="C"))


def _npz(path: Path, file: IO[bytes]) -> _Catalogue:
    with _as_damage(str(path), "an .npz file"):
        archive: Any = np.lib.npyio.NpzFile(file)
    sizes = {i.filename[:-4]: i.file_size for i in archive.zip.infolist() if ".npy" in i.filename}
    if not sizes:
        raise ValueError(f"{path} is a zip file with no NumPy arrays; export a workbook as CSV")

    @cache
    def member(name: str) -> _Stored:
        title = f"{path}: {name!r}"
        limits.require_memory(sizes[name], title, "save it as .npy, or as several shards")
        with _as_damage(title, _NUMPY):
            array = archive[name]
            return _Stored(title, array.shape, lambda span: np.ascontiguousarray(array[span]))

    def sparse_matrix() -> _Stored:
        import scipy.sparse

        limits.require_memory(3 * sum(sizes.values()), str(path), "save it as several shards")
        with _as_damage(str(path), "a sparse matrix"):
            file.seek(0)
            matrix = scipy.sparse.load_npz(file)
            if hasattr(matrix, "check_format"):  # or a damaged index would be followed
                matrix.check_format(full_check=True)
            limits.require_memory(8 * matrix.shape[0], "its rows", "save it as several shards")
            return _Stored(str(path), matrix.shape, matrix.tocsr().__getitem__)

    catalogue: _Catalogue = {name: partial(member, name) for name in sizes}
    is_sparse = {"format", "shape", "data"} <= set(sizes)
    return {_FEATURES: sparse_matrix, **catalogue} if is_sparse else catalogue


def _safetensors(path: Path, file: IO[bytes]) -> _Catalogue:
    import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)

    with _as_damage(str(path), "a safetensors file"):
        tensors = safe_open(_location(file), "numpy")
        header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))

    @cache
    def first_row(name: str) -> Array:
        with _as_damage(f"{path}: {name!r}", "of a type that is read, such as float32"):
            return tensors.get_slice(name)[:1]

    def rows(name: str, span: slice) -> Array:
        return _rows(file, 8 + length + header[name]["data_offsets"][0], first_row(name), span)

    return {
        name: partial(_Stored, f"{path}: {name!r}", tuple(about["shape"]), partial(rows, name))
        for name, about in header.items()
        if name != "__metadata__"
    }


def _rows(file: IO[bytes], offset: int, like: Array, span: slice) -> Array:
    """Of an array whose rows are like these, and start at `offset`."""
    rows = np.empty((span.stop - span.start, *like.shape[1:]), like.dtype)
    file.seek(offset + span.start * math.prod(like.shape[1:]) * like.itemsize)
    if file.readinto(rows.view(np.uint8)) < rows.nbytes:  # type: ignore[attr-defined]
        raise EOFError("it ends before its last row")
    return rows


def _location(file: IO[bytes]) -> str:
    """The copy of a pipe or of a gzipped file has no name, so that a crash leaves nothing."""
    file.seek(0)
    return f"/dev/fd/{file.name}" if isinstance(file.name, int) else file.name


@contextmanager
def _as_damage(title: str, expected: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise a dozen kinds.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"{title} is damaged ({reason}), or is not {expected}") from error


def _choose(path: Path, catalogue: _Catalogue, selection: Selection) -> dict[str, _Stored]:
    names = Names(path, list(catalogue), "array")
    wanted = {"labels": selection.label, "groups": selection.group, "owners": selection.owner}
    if selection.label and selection.label == selection.usual_label:
        wanted["labels"] = selection.label if names.matches(selection.label) else DEFAULT_LABEL
    if selection.label_columns or selection.texts[1:]:
        raise ValueError(f"{path} holds arrays, so name one of labels, and at most one of text")
    if selection.rows and selection.texts and not selection.remembered:
        wanted["texts"] = selection.texts[0]
    elif selection.rows:
        wanted["x"] = _matrix_name(names, catalogue, selection)
    found = {role: names.names[names.find(n)] for role, n in wanted.items() if n is not None}
    if selection.by_row or selection.numbered:
        selection.require_roles(path, catalogue)
    return {role: catalogue[name]() for role, name in found.items()}


def _matrix_name(names: Names, catalogue: _Catalogue, selection: Selection) -> str:
    """The rows are the array that the selection names, or else `X`, or else the only matrix."""
    named = selection.features or ()
    if len(named) == 1 and (names.matches(named[0]) or not selection.remembered):
        return named[0]
    if named and not selection.remembered:
        raise ValueError(f"{names.path} holds arrays, so --features must name one matrix")
    if names.matches(_FEATURES):
        return _FEATURES
    matrices = []
    for name in selection.unclaimed(catalogue):
        with suppress(ValueError):  # an array of objects
            matrices += [name] * (len(catalogue[name]().shape) == 2)
    if len(matrices) != 1:
        raise ValueError(
            f"{names.path} has no array 'X', and {len(matrices)} matrices among "
            f"{listing(names.names)}; name the rows with --features, or embed text with --text"
        )
    return matrices[0]


def _features(array: _Stored, x: Array, first_row: int) -> Array:
    if x.dtype.kind in "SU":
        raise ValueError(f"{array.title} holds text, not numbers; embed it first, with --text")
    if x.ndim != 2 or not (x.dtype.kind in "biuf" or x.dtype.name == "bfloat16"):
        what = f"{x.dtype} of {array.shape}"
        raise ValueError(f"{array.title} must be a matrix of numbers, not {what}")
    is_double = x.dtype.kind == "f" and x.dtype.itemsize > 4
    x = x.astype(np.float64 if is_double else np.float32, copy=False)
    check = require_finite_entries if is_scipy(x) else require_finite
    check(array.title, x, first_row)
    return x


def _names(array: _Stored, values: Array, first_row: int) -> Array:
    """Labels or ids."""
    values = values.ravel().astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.name == "bfloat16" and (np.abs(values) < 2**8).all():  # so they are exact
        return values.astype(np.float32)
    if values.dtype.kind not in "biufSUM":
        raise ValueError(f"{array.title} holds {values.dtype}; save it as integers or strings")
    if values.dtype.kind in "fM" and not (present := np.isfinite(values)).all():
        row = first_row + present.argmin()
        raise ValueError(f"row {row} of {array.title} is missing: it is NaN, NaT or infinite")
    if values.dtype.kind == "S":
        return np.array(list(map(of_bytes, values.tolist())))
    return np.datetime_as_string(values, "auto") if values.dtype.kind == "M" else values


def _texts(array: _Stored, values: Array, first_row: int) -> list[str]:
    with _as_damage(array.title, "a vector of strings, or of their UTF-8"):
        return [t if isinstance(t, str) else bytes.decode(t) for t in values.ravel().tolist()]
