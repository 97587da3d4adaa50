"""The kernels for `CompressedRows`, in time and memory that follow the non-zeros."""

import numpy as np
import scipy.sparse

from refimpl.algorithms.rounding import target_norm
from refimpl.dispatch import Array
from refimpl.inputs.sparse import CompressedRows
from refimpl.mechanisms.exact_sum import BYTE, FLOAT32_INTEGERS
from refimpl_cpu.compiler import loop, reads, writes
from refimpl_cpu.vectors import LANES, integers, load, row_major, store


def round_rows(
    x: CompressedRows, centre: Array, feature: float, radius: float
) -> tuple[CompressedRows, Array]:
    """A row gains the centre's non-zeros, of which an algorithm leaves sparse rows few."""
    units = scipy.sparse.csr_array(x.matrix, dtype=np.float64, copy=True)
    units.resize(len(x), x.shape[1] + 1)
    units.data /= _by_entry(units, np.maximum(_peaks(units), radius or np.finfo(np.float64).tiny))
    units.data /= _by_entry(units, np.maximum(_norms(units), 1 if radius else 1e-300))
    shift = scipy.sparse.csr_array(np.append(-centre, np.float32(feature))[None])
    seen = units + shift[np.zeros(len(x), np.intp)]
    lengths, peaks = np.maximum(_norms(seen), 1e-15), np.maximum(_peaks(seen), 1e-15)
    scales = np.minimum(target_norm(seen.shape[1]) / lengths, BYTE / peaks)
    seen.data = np.rint(seen.data * _by_entry(seen, scales)).astype(np.int8)
    seen.eliminate_zeros()
    return CompressedRows(seen), lengths.astype(np.float32)


def integer_product(a: Array, b: CompressedRows) -> Array:
    """Only the columns in which some row has an entry are touched."""
    columns, by_rows, by_columns = b.compact()
    if b.transposed:
        return _times(by_rows, a.take(columns, axis=1).T).T
    total = np.zeros((len(a), b.shape[1]), np.int32)
    total[:, columns] = _times(by_columns, a.T).T
    return total


def pair_products(v: CompressedRows, seats: int) -> Array:
    if seats == 1:
        squares = _reduced(np.add, v.matrix, v.matrix.data.astype(np.int64) ** 2)
        return np.minimum(squares, FLOAT32_INTEGERS).astype(np.int32).reshape(-1, 1, 1)
    people = len(v) // seats
    columns, rows, _ = v[: people * seats].compact()
    # With columns of their own, two people's rows have no product.
    owners = _by_entry(rows, np.arange(people * seats) // seats)
    own, places = np.unique(owners * len(columns) + rows.indices, return_inverse=True)
    apart = scipy.sparse.csr_array(
        (rows.data.astype(np.int32), places, rows.indptr), (people * seats, len(own))
    )
    found, pairs = (apart @ apart.T).tocoo(), np.zeros((people * seats, seats), np.int32)
    pairs[found.row, found.col % seats] = found.data
    return pairs.reshape(people, seats, seats)


def _reduced(operation: np.ufunc, matrix: Array, values: Array) -> Array:
    """Over each row's entries, and 0 for a row with none."""
    filled = np.flatnonzero(np.diff(matrix.indptr))
    results = np.zeros(matrix.shape[0], values.dtype)
    results[filled] = operation.reduceat(values, matrix.indptr[filled])
    return results


def _norms(matrix: Array) -> Array:
    return np.sqrt(_reduced(np.add, matrix, matrix.data**2))


def _peaks(matrix: Array) -> Array:
    return _reduced(np.maximum, matrix, np.abs(matrix.data))


def _by_entry(matrix: Array, values: Array) -> Array:
    return np.repeat(values, np.diff(matrix.indptr))


def _times(matrix: Array, dense: Array) -> Array:
    result = np.empty((matrix.shape[0], dense.shape[1]), np.int32)
    starts, places = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    _multiply(starts, places, matrix.data, row_major(dense), result)
    return result


@loop(reads("int64", 1), reads("int32", 1), reads("int8", 1), reads("int8"), writes("int32"))
def _multiply(starts: Array, places: Array, values: Array, dense: Array, result: Array) -> None:
    for i in range(len(result)):
        for j in range(0, dense.shape[1], LANES):
            total = integers(0)
            for entry in range(starts[i], starts[i + 1]):
                total += load(dense, places[entry], j) * values[entry]
            store(result, i, j, total)
