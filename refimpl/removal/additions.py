"""New rows: whether they are new, and how they join the retained ones."""

from typing import Any

import numpy as np

from refimpl.data.batches import Batch, checked
from refimpl.dispatch import Array, sharding_of
from refimpl.removal.certificate import Guarantee, Id
from refimpl.removal.retained import Retained
from refimpl.removal.settings import check_scale

_FOR_COMPANY = 128
_RUN = 3


def checked_rows(X: Any, y: Any) -> tuple[Array, Array]:
    if (sharded := sharding_of(X)) is not None and sharded.spans_processes:
        raise ValueError(
            "X spans several processes, but a removable model keeps its rows in one; "
            "gather them, and fit there"
        )
    x, labels, _ = checked(Batch(X, y))
    if labels.ndim != 1:
        raise ValueError(f"y should be a 1d array, with a value a row, not {labels.shape}")
    return x, labels


def grown(rows: Retained, x: Array, labels: Array, ids: list[Id], guarantee: Guarantee) -> Retained:
    """The new rows take the dtype of the old. A wider one would outlive the row that brought it."""
    with np.errstate(over="ignore"):
        x = np.asarray(x, rows.x.dtype)
    if len(overflowed := np.flatnonzero(~np.isfinite(x).all(axis=1))):
        raise ValueError(
            f"row {overflowed[0]} of X overflows {x.dtype}, in which this model keeps its rows; "
            "scale it as they are scaled"
        )
    # A day's few rows may well be alike, which is no fault beside the others.
    check_scale(guarantee, np.concatenate([x, rows.x[np.flatnonzero(rows.live)[:_FOR_COMPANY]]]))
    return rows.extended(x, labels, ids)


def copies(rows: Retained, x: Array, labels: Array = None, ids: list[Id] | None = None) -> int:
    """How many of these rows are retained, or 0 if chance could explain them.

    People do repeat themselves. But a file of which most rows are retained, or `_RUN` different
    ones in a row, was added before. Labels and ids are compared if they are given.
    """
    if (old := rows.compact()).x.shape[1] != x.shape[1]:
        return 0
    with np.errstate(over="ignore"):
        new = _keys(np.asarray(x, old.x.dtype), labels, ids)
    held = _keys(old.x, None if labels is None else old.labels, None if ids is None else old.ids)
    count = int(np.isin(new, held).sum())
    return count if 2 * count > len(new) or (count and _runs(new) & _runs(held)) else 0


def _keys(x: Array, *columns: Any) -> list[int]:
    given = [column for column in columns if column is not None]
    return [hash((row.tobytes(), *rest)) for row, *rest in zip(x, *given, strict=True)]


def _runs(keys: list[int]) -> set[tuple[int, ...]]:
    runs = zip(*(keys[start:] for start in range(_RUN)), strict=False)
    return {run for run in runs if len(set(run)) == _RUN}
