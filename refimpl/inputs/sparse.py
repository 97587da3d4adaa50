"""Sparse matrices. A fit keeps wide ones sparse. Others are made dense, a few rows at a time."""

import sys
from collections.abc import Iterator
from typing import Any

import array_api_compat.numpy
import numpy as np
from array_api_compat import array_namespace

from refimpl import limits
from refimpl.dispatch import Array, to_host
from refimpl.dispatch.sparse_arrays import dense_rows, densified, is_sparse_array
from refimpl.mechanisms.arguments import require_finite

WIDE = 2048
"""Up to this width dense products are about as fast, and the rows can be whitened."""


class CompressedRows:
    """A CSR matrix in canonical form, with as much of a NumPy array's face as a fit uses."""

    ndim, device = 2, "cpu"

    def __init__(
        self, matrix: Any, transposed: bool = False, shared: list[Any] | None = None
    ) -> None:
        self.matrix, self.transposed, self.dtype = matrix, transposed, matrix.dtype
        self.shape = matrix.shape[::-1] if transposed else matrix.shape
        self._compact = [] if shared is None else shared

    @classmethod
    def of(cls, X: Any, first_row: int) -> "CompressedRows":
        """A checked copy of a SciPy matrix."""
        import scipy.sparse

        limits.check_width("X", X.shape[1])
        if X.dtype.kind not in "biuf":
            raise TypeError(f"X must hold real numbers, not {X.dtype}")
        matrix = scipy.sparse.csr_array(X, copy=True)
        matrix.check_format()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        matrix = matrix.astype(np.float64) if X.dtype == np.longdouble else matrix
        require_finite_entries("X", matrix, first_row)
        return cls(matrix)

    @classmethod
    def joined(cls, parts: list["CompressedRows"], rows: int = 0) -> "CompressedRows":
        """With rows of zeros at the end, if it would have fewer than `rows`."""
        import scipy.sparse

        matrix = scipy.sparse.vstack([part.matrix for part in parts], format="csr")
        matrix.resize(max(rows, matrix.shape[0]), matrix.shape[1])
        return cls(matrix)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return array_api_compat.numpy

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: Any) -> "CompressedRows":
        """Whole rows."""
        return CompressedRows(self.matrix[key[0] if isinstance(key, tuple) else key])

    @property
    def mT(self) -> "CompressedRows":
        return CompressedRows(self.matrix, not self.transposed, self._compact)

    def compact(self) -> list[Any]:
        """The columns that have an entry, the matrix of those alone, and its transpose."""
        if not self._compact:
            columns, places = np.unique(self.matrix.indices, return_inverse=True)
            parts = self.matrix.data, places.astype(np.int32), self.matrix.indptr
            narrow = type(self.matrix)(parts, (self.matrix.shape[0], len(columns)))
            self._compact[:] = columns, narrow, narrow.T.tocsr()
        return self._compact


def peaks(x: Array) -> Array:
    """Each row's largest magnitude, on the host."""
    if isinstance(x, CompressedRows):
        return abs(x.matrix.astype(np.float64)).max(axis=1).toarray().ravel()
    xp = array_namespace(x)
    return np.maximum(
        np.float64(to_host(xp.max(x, axis=1))), -np.float64(to_host(xp.min(x, axis=1)))
    )


def is_scipy(X: Any) -> bool:
    """Without importing SciPy, which is slow."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


def is_wide(X: Any) -> bool:
    """Whether a fit may keep it sparse."""
    return bool(is_scipy(X) and X.ndim == 2 and X.shape[1] > WIDE)


def require_finite_entries(name: str, matrix: Any, first_row: int) -> None:
    """`require_finite` for a CSR matrix."""
    for entry in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
        require_finite(name, matrix[row : row + 1].toarray(), first_row + row)


def expanded(x: Array) -> Array:
    return x.matrix.toarray() if isinstance(x, CompressedRows) else x


def is_sparse(X: Any) -> bool:
    """Of SciPy, pandas, torch, JAX or PyData's `sparse`."""
    return is_sparse_array(X) or _is_frame(X)


def dense_slices(X: Any, entries: int) -> Iterator[Array]:
    """The rows in order, about `entries` numbers at a time."""
    rows, width = X.shape
    limits.check_width("X", width)
    size = max(1, entries // max(1, width))
    spans = ((start, min(start + size, rows)) for start in range(0, rows, size))
    return _frame_slices(X, spans) if _is_frame(X) else dense_rows(X, spans)


def dense(X: Any) -> Array:
    """All the rows, for a model that keeps them."""
    if len(X.shape) != 2:
        return densified(X)
    rows, width = X.shape
    limits.require_memory(
        8 * rows * width,
        f"a dense copy of the {rows:,} × {width:,} sparse rows",
        "project them to fewer columns, or use PrivateClassifier, which needs no such copy",
    )
    if not rows:
        raise ValueError("X has no rows")
    return next(dense_slices(X, rows * max(1, width)))


def _is_frame(X: Any) -> bool:
    """A pandas frame of numbers, with at least one sparse column."""
    dtypes = set(X.dtypes) if hasattr(X, "iloc") and X.ndim == 2 else set()
    dense = {dtype for dtype in dtypes if not hasattr(dtype, "fill_value")}
    are_plain = all(isinstance(dtype, np.dtype) for dtype in dense)
    return dense != dtypes and are_plain and all(dtype.kind in "biuf" for dtype in dtypes)


def _frame_slices(X: Any, spans: Iterator[tuple[int, int]]) -> Iterator[Any]:
    """Dense frames, so that the columns keep their names. pandas slices sparse columns slowly."""
    import scipy.sparse

    dtype = np.result_type(*(getattr(each, "subtype", each) for each in set(X.dtypes)))
    fills = np.array([getattr(each, "fill_value", 1) for each in X.dtypes], np.float64)
    zeros = fills == 0
    if np.isnan(fills).any():  # so that a gap is refused as a NaN, even among integers
        dtype = np.result_type(dtype, np.float32)
    stored = scipy.sparse.csr_array(X.iloc[:, zeros].sparse.to_coo()) if zeros.any() else None
    others = X.iloc[:, ~zeros]
    for start, stop in spans:
        x = np.empty((stop - start, len(zeros)), dtype)
        x[:, ~zeros] = others.iloc[start:stop].to_numpy(dtype)
        if stored is not None:
            x[:, zeros] = stored[start:stop].todense()
        yield type(X)(x, columns=X.columns, copy=False)
