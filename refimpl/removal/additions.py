"""New rows: which may come in, and how they join the retained ones."""

from typing import Any

import numpy as np

from refimpl.data.batches import Batch
from refimpl.data.sources import checked
from refimpl.dispatch import Array, sharding_of
from refimpl.removal.certificate import Guarantee, Id
from refimpl.removal.id_warnings import listed
from refimpl.removal.ledger import Ledger, forgotten
from refimpl.removal.retained import Retained, spelling
from refimpl.removal.settings import check_scale

_FOR_COMPANY = 128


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


def returned(
    ids: list[Id], returning: tuple[Id, ...], rows: Retained, ledger: Ledger
) -> tuple[Id, ...]:
    """The forgotten ids among the new ones. They and their look-alikes must be `returning`."""
    held, erased = set(rows.live_ids()), forgotten(ledger)
    if isinstance(ids[0], str) != isinstance(example := next(iter(held)), str):
        kind = "strings" if isinstance(example, str) else "integers"
        raise ValueError(f"this model's ids are {kind}, so {ids[0]!r} cannot be one")
    spelled = {spelling(name): name for name in erased}
    back = [name for name in dict.fromkeys(ids) if name not in held and spelling(name) in spelled]
    allowed = set(returning)
    if refused := [name for name in back if name not in allowed]:
        first = refused[0]
        meant = first if first in erased else spelled[spelling(first)]
        which = "" if meant == first else f" looks like {meant!a}, which"
        others = f" (the same goes for {listed(refused[1:])})" if refused[1:] else ""
        raise ValueError(
            f"the id {first!a}{which} was forgotten, by certificate {erased[meant]}{others}; leave "
            "its rows out or, if that person has come back, name the id with --returning or "
            "returning=; nothing was changed"
        )
    if idle := allowed - set(back):
        raise ValueError(
            f"{listed(name for name in returning if name in idle)} cannot be returning: that takes "
            "an id that is forgotten, and has rows here; nothing was changed"
        )
    return tuple(name for name in back if name in erased)


def grown(rows: Retained, x: Array, labels: Array, ids: list[Id], guarantee: Guarantee) -> Retained:
    """The new rows take the dtype of the old. A wider one would outlive the row that brought it."""
    old = rows.compact()
    with np.errstate(over="ignore"):
        x = np.asarray(x, old.x.dtype)
    if len(overflowed := np.flatnonzero(~np.isfinite(x).all(axis=1))):
        raise ValueError(
            f"row {overflowed[0]} of X overflows {x.dtype}, in which this model keeps its rows; "
            "scale it as they are scaled"
        )
    # A day's few rows may well be alike, which is no fault beside the others.
    check_scale(guarantee, np.concatenate([x, old.x[:_FOR_COMPANY]]))
    x, labels = np.concatenate([old.x, x]), np.concatenate([old.labels, labels])
    return Retained.of(x, labels, old.live_ids() + ids)


def already_held(rows: Retained, x: Array, labels: Array, ids: list[Id] | None) -> bool:
    """Whether the model has these very rows, together and in this order."""
    if (old := rows.compact()).x.shape[1] != x.shape[1]:
        return False
    with np.errstate(over="ignore"):
        x = np.asarray(x, old.x.dtype)
    for start in np.flatnonzero((old.x == x[0]).all(axis=1)):
        run = slice(start, start + len(x))
        is_same = np.array_equal(old.labels[run], labels) and np.array_equal(old.x[run], x)
        if is_same and ids in (None, old.ids[run]):
            return True
    return False
