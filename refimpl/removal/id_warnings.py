"""Warnings that a removal may not be the one that the caller means, or may be undone."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl.removal.certificate import Id
from refimpl.removal.ids import InvalidId, each_id
from refimpl.removal.ledger import Ledger, forgotten
from refimpl.removal.retained import Retained, spelling

_LOOK_ALIKE = (
    "look alike, but each is an id of its own, and forgetting one keeps the rest; if they are one "
    "person, normalise their letter case, Unicode form and spaces"
)


def check_index(X: Any, y: Any, ids: Any) -> bool:
    """Returns whether the ids are row numbers though `X` or `y` has another index."""
    for name, data in (("X", X), ("y", y)):
        if (index := _index(data)) is None:
            continue
        is_numbered = index.dtype.kind in "iuf" and np.array_equal(index, np.arange(len(index)))
        if ids is None and not is_numbered:
            try:
                each_id(index[:1])
                usable = f"{name}.index"
            except InvalidId:
                usable = f"{name}.index.map(str)"
            _warn(
                f"the index of {name} is not its row numbers, but without ids= the ids are the "
                f"row numbers, from 0; to forget by the index, pass ids={usable}"
            )
            return True
        own = _index(ids)
        if own is not None and not own.equals(index) and set(own) == set(index):
            _warn(
                f"ids has the index of {name} in another order, but they are matched by "
                f"position; to match by the index, pass ids=ids.loc[{name}.index]"
            )
            break
    return False


def warn_of_row_numbers() -> None:
    _warn(
        "this model's ids are the row numbers of the frame that it was fitted on, and not that "
        "frame's index, which differed; to forget by the index, fit with ids=X.index, or name "
        "its column with --id on the command line"
    )


def warn_of_look_alikes(rows: Retained) -> None:
    if rows.ambiguous:
        first = next(name for name in rows.live_ids() if spelling(name) in rows.ambiguous)
        _warn(f"the ids {listed(rows.spelled_like([first]))} {_LOOK_ALIKE}")


def warn_of_second_spelling(first: Id, second: Id) -> None:
    warnings.warn(f"the ids {listed([first, second])} {_LOOK_ALIKE}", stacklevel=4)


def warn_of_survivors(request: tuple[Id, ...], rows: Retained) -> None:
    """`rows` are those that the request leaves."""
    if survivors := rows.spelled_like(request):
        _warn(
            f"the rows of {listed(survivors)} are kept, though that looks like an id of this "
            "request but for letter case, Unicode form or spaces; if it is the same person, "
            "forget it too"
        )


def warn_of_returning_ids(new: Retained, old: Retained, ledger: Ledger, numbered: bool) -> None:
    """For a refit. `numbered` says that the new ids are row numbers."""
    if not (erased := set(map(spelling, forgotten(ledger)))):
        return
    # The retained rows may be numbered afresh, and then an old number is another row's.
    if numbered and _all_among(new.x, old.x[old.live]):
        return
    held = set(old.live_ids())
    if back := [name for name in new.live_ids() if name not in held and spelling(name) in erased]:
        _warn(
            f"this fit brings back ids that were forgotten: {listed(back)}; leave their rows "
            "out, or the certificates of their removal will not hold for the new model"
        )
    elif numbered:
        _warn(
            "this model has forgotten rows, and this fit has rows that it does not hold, so it "
            "may bring them back; pass ids= that stay with their rows, so that this can be checked"
        )


def listed(ids: Iterable[Id]) -> str:
    """Escaped, since two Unicode forms print alike."""
    names = list(dict.fromkeys(ids))
    return ", ".join(map(ascii, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")


def _all_among(x: Array, others: Array) -> bool:
    known = {hash(row.astype(np.float64).tobytes()) for row in others}
    return all(hash(row.astype(np.float64).tobytes()) in known for row in x)


def _index(data: Any) -> Any:
    return data.index if hasattr(data, "iloc") else None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
