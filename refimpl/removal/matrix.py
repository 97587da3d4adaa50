"""The values of a model's rows: a NumPy matrix, or a CSR matrix if the fit's rows were sparse.

Like the dtype, the form is public and set by the fit, so it keeps no trace of a forgotten row.
A CSR matrix holds no zeros, and each row's columns rise, so equal rows have equal bytes.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from refimpl.dispatch import Array, to_host
from refimpl.inputs.sparse import CompressedRows, dense, is_scipy

_HASHED_ENTRIES = 2**15  # a float64 copy of this many stays in the cache


def copy_of(x: Array, sparse: bool, dtype: Array = None) -> Array:
    """Of checked rows. By default in float32, unless they need more."""
    x = x.matrix if isinstance(x, CompressedRows) else to_host(x)
    dtype = np.result_type(x.dtype, np.float32) if dtype is None else dtype
    with np.errstate(over="ignore"):
        if not sparse:
            return np.array(dense(x) if is_scipy(x) else x, dtype, order="C")
        from scipy.sparse import csr_array

        values = csr_array(x.astype(dtype))
    values.eliminate_zeros()
    return values


def tensors_of(x: Array) -> dict[str, Array]:
    if not is_scipy(x):
        return {"rows": x}
    columns, starts = x.indices.astype(np.int32), x.indptr.astype(np.int64)
    return {"rows": x.data, "row_columns": columns, "row_starts": starts}


def from_tensors(tensors: dict[str, Array]) -> Array:
    values = np.require(tensors["rows"], requirements="W")
    if "row_starts" not in tensors:
        return values
    from scipy.sparse import csr_array

    columns, starts = tensors["row_columns"], tensors["row_starts"]
    x = csr_array((values, columns, starts), (len(starts) - 1, tensors["coef"].shape[1]), copy=True)
    x.check_format()
    if not x.has_canonical_format:
        raise ValueError("a sparse row's columns do not rise")
    return x


def stacked(first: Array, second: Array) -> Array:
    if not is_scipy(first):
        return np.concatenate([first, second])
    from scipy.sparse import vstack

    return vstack([first, second], "csr")


def squared_lengths(x: Array) -> Array:
    """In float64. Not finite for a row that is not."""
    with np.errstate(over="ignore"):
        if is_scipy(x):
            return x.astype(np.float64).power(2).sum(axis=1)
        return np.einsum("ij,ij->i", x, x, dtype=np.float64)


def certified_bytes(x: Array) -> Iterator[Array]:
    """Of each row: its values in float64, which in a sparse one follow their columns in int64."""
    if is_scipy(x):
        columns, values = x.indices.astype("<i8"), x.data.astype("<f8")
        yield from (columns[a:b].tobytes() + values[a:b].tobytes() for a, b in pairwise(x.indptr))
        return
    step = max(1, _HASHED_ENTRIES // max(x.shape[1], 1))
    for start in range(0, len(x), step):
        yield from x[start : start + step].astype("<f8", order="C")


def loose_hashes(x: Array) -> list[int]:
    """By which a row is known again, dense or sparse.

    They are of float32, as the command line reads a file that pandas reads in float64.
    """

    def of(columns: Array, values: Array) -> int:
        filled = (values := values.astype(np.float32, copy=False)) != 0
        if np.count_nonzero(filled) == x.shape[1]:
            return hash(values.tobytes())
        return hash((columns[filled].tobytes(), values[filled].tobytes()))

    with np.errstate(over="ignore"):
        if is_scipy(x):
            columns = x.indices.astype(np.int32)
            return [of(columns[a:b], x.data[a:b]) for a, b in pairwise(x.indptr)]
        columns = np.arange(x.shape[1], dtype=np.int32)
        return [of(columns, row) for row in x]
