"""The values of a model's rows: a NumPy matrix, or a CSR matrix if the fit's rows were sparse.

Like the dtype, the form is public and set by the fit, so it keeps no trace of a forgotten row.
A CSR matrix holds no zeros, and each row's columns rise, so equal rows have equal bytes.
A store of a table also keeps its raw cells, as one more matrix.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from refimpl.dispatch import Array, to_host
from refimpl.inputs.sparse import CompressedRows, dense, is_scipy
from refimpl.inputs.tables import Schema, Table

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


def cells_of(table: Table) -> Array:
    """A table as one float64 matrix: numbers, the hashes' high and low halves, and vectors."""
    hashes = np.zeros(table.numbers.shape, np.uint64)
    for j, own in table.categories.items():
        hashes[:, j] = own
    numbers = np.where(np.isnan(table.numbers), np.nan, table.numbers)  # one NaN, for the hash
    vectors = (table.vectors[name] for name in table.columns if name in table.vectors)
    parts = [numbers, *np.divmod(hashes, np.uint64(2**32)), *vectors]
    return np.ascontiguousarray(np.hstack(parts, dtype=np.float64))


def table_of(cells: Array, schema: Schema) -> Table:
    """The inverse of `cells_of`."""
    widths = {name: own for name, own in zip(schema.names, schema.widths, strict=True) if own}
    ends = np.cumsum([len(schema.plain)] * 3 + [*widths.values()])
    if cells.shape[1] != ends[-1]:
        raise ValueError("the rows and the encoding differ in size")
    numbers, high, low, *vectors = np.split(cells, ends[:-1], axis=1)
    hashes = np.asfortranarray(high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64))
    matrices = {n: own.astype(np.float32) for n, own in zip(widths, vectors, strict=True)}
    return Table(schema, np.asfortranarray(numbers), dict(enumerate(hashes.T)), matrices)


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
