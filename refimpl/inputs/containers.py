"""From the containers that people keep rows in, to one checked matrix."""

import re
from collections.abc import Iterator, Sequence, ValuesView
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl import limits
from refimpl.dispatch import Array, to_host
from refimpl.dispatch.operations import detach
from refimpl.inputs import sparse
from refimpl.mechanisms.arguments import require_finite

_NARROW = (np.float16, np.float32)


def features(X: Any, first_row: int = 0, *, one_dtype: bool = False) -> Array:
    """A finite matrix of real numbers in the caller's array library, copied only if needed."""
    X = matrix(X, first_row, one_dtype)
    if array_namespace(X).isdtype(X.dtype, "real floating"):
        require_finite("X", X, first_row)
    return X


def matrix(X: Any, first_row: int = 0, one_dtype: bool = False) -> Array:
    """`features`, for a caller that looks for NaN itself."""
    X = as_matrix(X, first_row, one_dtype)
    if X.ndim != 2:
        raise ValueError(f"X must have shape (rows, width), not {tuple(X.shape)}")
    if X.shape[0] == 0:
        raise ValueError("X has no rows")
    if X.shape[1] == 0:
        raise ValueError("X has no columns")
    limits.check_width("X", X.shape[1])
    xp = array_namespace(X)
    X = detach(X)
    if "float8" in str(X.dtype):  # a type for storage, with next to no arithmetic
        X = xp.astype(X, xp.float32)
    if not xp.isdtype(X.dtype, ("real floating", "integral", "bool")):
        raise TypeError(f"X must hold real numbers, not {X.dtype}")
    return X


def layout(X: Any, checked: Array) -> dict[str, Any]:
    """scikit-learn's attributes for the width and the column names."""
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import validate_data

    stand_in = BaseEstimator()
    validate_data(stand_in, with_names(X, checked), skip_check_array=True)
    return dict(vars(stand_in))


def with_names(X: Any, checked: Array) -> Any:
    """`X` if it is a table with a column for each number, else the checked rows."""
    return X if hasattr(X, "columns") and tuple(X.shape) == checked.shape else checked


def is_foreign_array(x: Any) -> bool:
    return is_array_api_obj(x) and not isinstance(x, np.ndarray | np.generic)


def is_list(x: Any) -> bool:
    return isinstance(x, Sequence | ValuesView) and not isinstance(x, str | bytes | memoryview)


def as_matrix(X: Any, first_row: int, one_dtype: bool) -> Array:
    """Another library's array as it is, and anything else in NumPy.

    The dtype follows from the container, never from the values: Python's numbers and printed
    ones are float64. With `one_dtype`, rows that bring dtypes of their own must agree.
    """
    if sparse.is_sparse(X) and len(X.shape) == 2:
        X = sparse.dense(X)
    if is_foreign_array(X):
        return X
    if isinstance(X, str | bytes):
        raise raw_text("X")
    if np.ma.is_masked(X):
        row = first_row + int(np.argwhere(np.ma.getmaskarray(X))[0, 0])
        raise ValueError(f"row {row} of X has a masked value; drop or impute it first")
    if is_list(X):
        return _stacked(list(X), first_row, one_dtype)
    if hasattr(X, "iloc") and X.ndim == 2 and all(dtype.kind in "biuf" for dtype in X.dtypes):
        return _checked(X)  # NumPy would make an object of each cell if the columns' types differ
    values = np.asarray(X)
    if values.dtype.names and values.ndim == 1:
        return _stacked(values.tolist(), first_row, one_dtype)
    if values.dtype.kind in "OSUT" and values.size:
        is_column = values.shape[1:] == (1,) and not _is_number(values[0, 0])
        if values.ndim == 1 or is_column:
            return _stacked(values.ravel().tolist(), first_row, one_dtype)
        if values.ndim == 2:
            return _numbers(values, getattr(X, "column_names", getattr(X, "columns", None)))
    # scikit-learn knows what a frame's column types come to.
    return _checked(X if hasattr(X, "iloc") and values.ndim == 2 else values)


def raw_text(where: str) -> ValueError:
    """It does not quote the text, which is private and would end up in logs."""
    return ValueError(
        f"{where} holds text, not numbers. A model with embedder=refimpl.Embedder() takes one list "
        "or column of strings, or the columns of a table that text= names; or else embed it first "
        "with a public model, and pass the vectors"
    )


def _checked(X: Any) -> Array:
    if isinstance(X, np.ndarray) and X.dtype.type.__module__ == "ml_dtypes":  # such as bfloat16
        X = X.astype(np.float32)
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"):
        from sklearn.utils import check_array

        X = check_array(
            X, ensure_all_finite=False, ensure_min_samples=0, allow_nd=True, input_name="X"
        )
    if X.dtype.kind == "O" or X.dtype == np.longdouble:
        return X.astype(np.float64)
    return X if X.dtype.isnative else X.astype(X.dtype.newbyteorder("="))


def _stacked(items: list[Any], first_row: int, one_dtype: bool) -> Array:
    if not items:
        raise ValueError("X has no rows")
    items = [_as_text(item) if isinstance(item, str | bytes) else item for item in items]
    vectors = _parsed({at: s for at, s in enumerate(items, first_row) if isinstance(s, str)})
    rows = [
        next(vectors) if isinstance(item, str) else _row(item, f"row {at} of X")
        for at, item in enumerate(items, first_row)
    ]
    for at, row in enumerate(rows, first_row):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"row {at} of X has {row.size} numbers, but the first has {rows[0].size}"
            )
        if one_dtype and row.dtype != rows[0].dtype:
            raise ValueError(
                f"row {at} of X is {row.dtype}, but the first is {rows[0].dtype}, and no row may "
                "decide the weights' dtype; stack the rows and convert them to one"
            )
    return _checked(np.stack(rows))


def _as_text(item: str | bytes) -> str:
    raw = item if isinstance(item, bytes) else item.encode(errors="replace")
    return raw.decode(errors="replace")


def _parsed(texts: dict[int, str]) -> Iterator[Array]:
    """Printed vectors, by the numbers of their rows."""
    from refimpl.inputs import printed  # which loads Arrow

    for (at, text), numbers in zip(texts.items(), printed.vectors([*texts.values()]), strict=True):
        where = f"row {at} of X"
        if not len(numbers):
            raise ValueError(f"{where} is empty; drop or impute it first")
        if re.match(f"{printed.SPARK_SPARSE}|{printed.OTHER_SPARSE}", text):
            raise ValueError(
                f"{where} is a printed sparse vector; pass dense ones, or a SciPy matrix"
            )
        if not numbers.null_count:
            yield numbers.to_numpy()
        elif not printed.vector_length(text):
            raise raw_text(where)
        elif re.search(printed.SHORTENED, text):
            raise ValueError(f"{where} holds a vector that was shortened with '...' when printed")
        else:
            raise ValueError(
                f"{where} holds a vector with an entry that is not a number such as -0.25"
            )


def _row(item: Any, where: str) -> Array:
    if item is None or (isinstance(item, float) and item != item):
        raise ValueError(f"{where} is missing; drop or impute it first")
    row = to_host(item) if is_array_api_obj(item) else np.asarray(item)
    if row.dtype.kind in "OSUT":
        return _numbers(row.reshape(1, -1), None)[0]
    if row.ndim == 2 and len(row) == 1:  # as an embedder gives one text's
        row = row[0]
    if row.dtype.kind == "c":
        return row
    if row.dtype.kind not in "biu" and row.itemsize <= 4 and not is_list(item):
        return row if row.dtype in _NARROW else row.astype(np.float32)
    return row.astype(np.float64, copy=False)


def _numbers(cells: Array, names: Any) -> Array:
    """Cells of any type, such as decimals, or numbers as text."""
    cells = cells.astype(object)
    for j in range(cells.shape[1]):
        where = "X" if names is None else f"column {names[j]!r} of X"
        for i, cell in enumerate(cells[:, j]):
            if isinstance(cell, str | bytes) and not _is_number(cell):
                raise raw_text(where)
            if is_vector(cell):
                raise ValueError(f"{where} holds vectors among other cells; pass them alone")
            if type(cell).__name__ == "NAType":  # pandas's, which no float can be made of
                cells[i, j] = np.nan
            elif not (cell is None or isinstance(cell, float | int) or _is_number(cell)):
                raise TypeError(
                    f"{where} holds a {type(cell).__name__}, but the argument must be made of "
                    "strings that spell numbers, or of numbers; convert it, or leave it out"
                )
    return cells.astype(np.float64)


def is_vector(cell: Any) -> bool:
    return is_list(cell) or len(getattr(cell, "shape", ())) > 0


def _is_number(cell: Any) -> bool:
    if is_vector(cell):
        return False
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def column_names(x: Any) -> list[str] | None:
    columns = getattr(x, "column_names", getattr(x, "columns", ()))
    return [name for name in columns if isinstance(name, str)] or None
