"""Which ids, rows and classes a fit or an addition may take. Any doubt stops it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl.inputs.ids import (
    Id,
    aliases,
    as_stored,
    each_id,
    has_other_index,
    listed,
    of_one_kind,
    person,
    request_ids,
    require_aligned,
    require_no_id_column,
    row_ids,
)
from refimpl.inputs.labels import classes_in, on_host, plain, require_comparable
from refimpl.inputs.spelling import loosely
from refimpl.inputs.tables import Table
from refimpl.removal.certificate import Guarantee
from refimpl.removal.erasure import PLURALS, UNLESS_DIFFERENT, alike, is_text
from refimpl.removal.ledger import Ledger, forgotten, private_models
from refimpl.removal.matrix import loose_hashes
from refimpl.removal.retained import RemovalState, Retained
from refimpl.removal.settings import check_scale
from refimpl.removal.usefulness import check_addition

_RUN = 3
"""So many held rows in a row are no coincidence."""


def fit_ids(ids: Any, X: Any, y: Any, x: Array) -> tuple[list[Id], bool]:
    """An id for each row, and whether they are row numbers though `X` or `y` has another index.

    That stops an erasure and not the fit, since a search fits on slices and erases nothing.
    """
    X = None if isinstance(X, Table) else X  # from a file, whose reader has seen to this
    if ids is None:
        require_no_id_column(X, "ids", "pass ids=range(len(X))")
    require_aligned(X=X, y=y, ids=ids)
    aliases(dict.fromkeys(names := row_ids(ids, x)), "ids")
    return names, ids is None and has_other_index(X, y)


def row_groups(groups: Any, ids: Any, X: Any, y: Any, x: Array) -> list[Id] | None:
    """Whose each row is, if that is given."""
    if groups is None:
        return None
    if ids is None:
        raise ValueError(
            "groups need ids (--id), by which to forget single rows; to forget only whole people, "
            "give their ids as the ids"
        )
    require_aligned(X=X, y=y, groups=groups)
    if len(people := of_one_kind(each_id(groups, "groups"), "groups")) != x.shape[0]:
        raise ValueError(f"mismatched shapes: X has {x.shape[0]} rows but groups has {len(people)}")
    aliases(dict.fromkeys(people))
    return people


def require_one_owner(ids: Iterable[Id], groups: Iterable[Id]) -> None:
    """Or a request for one row would take another person's too."""
    owners: dict[Id, Id] = {}
    for name, group in zip(ids, groups, strict=True):
        if (first := owners.setdefault(name, group)) != group and person(first) != person(group):
            raise ValueError(
                f"the id {name!r} is in two groups, {first!r} and {group!r}; an id names rows of "
                "one person, and a group names the person; nothing was changed"
            )


def continued_ledger(
    old: RemovalState | None,
    ids: list[Id],
    groups: list[Id] | None,
    numbered: bool,
    overwrite: bool,
) -> tuple[Ledger, bool]:
    """The entries before the new fit's, and whether its `ids` are row numbers.

    A ledger that records nothing but a fit is not worth keeping, so a search may fit again.
    """
    if old is None or len(old.ledger) == 1:
        return (), numbered
    for unit, names in () if numbered else {"row": ids, "group": groups or ids}.items():
        held = set(old.rows.names(unit))
        if held.isdisjoint(names):  # the old groups may now be the ids, or the reverse
            names = [*ids, *(groups or ())]
        if back := alike([n for n in names if n not in held], forgotten(old.ledger, unit)):
            raise ValueError(
                f"this fit brings back ids that are, or look like, forgotten ones: {listed(back)}; "
                "leave their rows out. If they have come back, add them afterwards, with returning="
            )
    if old.rows.groups and not (groups or overwrite):
        raise ValueError(
            "this model has groups, which its ledger relies on; give each row the group that it "
            "has in groups_, or pass overwrite=True to discard the ledger"
        )
    erased, held = forgotten(old.ledger), set(old.rows.ids)
    if overwrite or not (erased or private_models(old.ledger)):
        return () if overwrite else old.ledger, numbered
    # An erasure names its row by number, and a private model of rows does not cover people.
    is_renamed = old.numbered and not numbered and len(held.intersection(ids)) < len(ids)
    if is_renamed or (erased and numbered):
        raise ValueError(
            "row numbers cannot show that this fit keeps what the ledger says of forgotten rows "
            "and private models; give each row the id that it has in ids_, take in new rows with "
            "add, or pass overwrite=True to discard the ledger"
        )
    return old.ledger, numbered or (old.numbered and not groups)


def require_same_people(old: Retained, new: Retained) -> None:
    """A private model hides one person at its ε, but not two together, nor a part of one.

    A row is followed from the old fit to the new by its values, if no other row shares them, and
    by its id if that names a row in both.
    """
    by_id = new.groups and (old.groups or not {*old.live_ids()} <= {*new.groups})

    def owners(rows: Retained) -> dict[Any, Id]:
        keys, people = loose_hashes(rows.given[rows.live]), rows.live_ids("group")
        counts = Counter(keys)
        found: dict[Any, Id] = {k: n for k, n in zip(keys, people, strict=True) if counts[k] == 1}
        return found | dict(zip(zip(rows.live_ids()), people, strict=True) if by_id else ())

    before, was, became = owners(old), dict[Id, Id](), dict[Id, Id]()
    for key, name in owners(new).items():
        if (earlier := before.get(key)) is None:
            continue
        if person(was.setdefault(name, earlier)) != person(earlier):
            raise ValueError(
                f"the id {name!r} has rows of both {was[name]!r} and {earlier!r}, whom "
                "earlier private models protect only apart; keep the ids that are in ids_, or "
                "pass overwrite=True to discard the ledger"
            )
        if person(became.setdefault(earlier, name)) != person(name):
            raise ValueError(
                f"the rows of {earlier!r} are now of both {became[earlier]!r} and {name!r}, whom "
                "earlier private models protect only together; give the people as groups=, or "
                "pass overwrite=True to discard the ledger"
            )


def added_ids(
    ids: Any,
    groups: list[Id] | None,
    X: Any,
    y: Any,
    x: Array,
    state: RemovalState,
    returning: Any,
    exact: bool,
) -> tuple[list[Id], list[Id] | None, tuple[Id, ...], bool]:
    """The new rows' ids and groups, the forgotten ids that come back, and `index_ignored`."""
    rows, index_ignored = state.rows, state.index_ignored
    if rows.groups and groups is None:
        raise ValueError("this model has groups, so add needs each row's id and its group")
    if ids is None:
        if not state.numbered:
            raise ValueError("add needs an id for each row, by which to forget it")
        first = state.next_number()
        names: list[Id] = list(range(first, first + x.shape[0]))
        index_ignored |= has_other_index(None if isinstance(X, Table) else X, y, first=first)
    else:
        require_aligned(X=X, y=y, ids=ids)
        names = row_ids(ids, x)
    if groups is None:
        names, back = _admitted(names, state, "row", returning, exact)
        return names, None, back, index_ignored
    known = () if rows.groups else {*rows.live_ids(), *forgotten(state.ledger)}
    if known and (state.numbered or known.isdisjoint(as_stored(groups, known))):
        raise ValueError(
            "this model has no groups yet, so each of its ids would become one, but no new row's "
            "group is among them. If its ids are people, add a row of one of them too; if they "
            "name rows, fit again with groups"
        )
    groups, back = _admitted(groups, state, "group", returning, exact)
    erased = forgotten(state.ledger)
    for name, others in alike(names, erased).items():
        if not exact or str(name) in map(str, others):
            raise ValueError(
                f"the id {name!a} is, or looks like, that of a row which was forgotten, by "
                f"certificate {erased[others[0]]}; leave it out, or give a new row a new id; "
                "nothing was changed"
            )
    names, _ = _admitted(names, state, "row", (), exact)
    require_one_owner(rows.live_ids() + names, rows.live_ids("group") + groups)
    return names, groups, back, index_ignored


def _admitted(
    names: list[Id], state: RemovalState, unit: str, returning: Any, exact: bool
) -> tuple[list[Id], tuple[Id, ...]]:
    """New rows' ids or groups as the model spells them, and those that come back."""
    held, what = dict.fromkeys(state.rows.live_ids(unit)), PLURALS[unit]
    known = {**held, **forgotten(state.ledger, unit)}
    if not is_text(names[0]) and all(is_text(person(name)) for name in known):
        raise ValueError(f"this model's {what} are strings, so {names[0]!r} cannot be one")
    names = as_stored(names, known, exact)
    aliases(dict.fromkeys(filter(is_text, names)), what)
    new = [name for name in dict.fromkeys(names) if name not in held]
    if state.numbered and (len(new) < len(names) or any(map(is_text, new))):
        raise ValueError(
            "this model's ids are row numbers, so each new row needs an integer that no other row "
            "has; give no ids, and the numbers go on"
        )
    if odd := [name for name in new if is_text(name) and not is_text(next(iter(held)))]:
        raise ValueError(f"this model's {what} are integers, so {odd[0]!r} cannot be one")
    returning = as_stored(request_ids(returning), known, exact)
    back = returned_ids(new, returning, state.ledger, exact, unit)
    for name, others in () if exact else alike(new, [*held, *new]).items():
        if others := [other for other in others if other != name]:
            raise ValueError(
                f"the new id {name!a} looks like {listed(others)}; if they are one person, spell "
                f"the id one way, and {UNLESS_DIFFERENT}"
            )
    return names, back


def returned_ids(
    new: Sequence[Id],
    returning: Sequence[Id],
    ledger: Ledger,
    exact: bool = False,
    unit: str = "row",
) -> tuple[Id, ...]:
    """The forgotten ids that these bring back. Each must be `returning`, in either spelling."""
    erased = forgotten(ledger, unit)
    back: dict[Id, Id] = {}
    refused: dict[Id, Id] = {}
    for name, others in alike(new, erased).items():
        meant = name if name in erased else next((n for n in others if n in returning), others[0])
        if name in returning or meant in returning:
            back[name] = meant
        elif name == meant or not exact:
            refused[name] = meant
    for name, meant in refused.items():
        which = "" if name == meant else f" looks like {meant!a}, which"
        raise ValueError(
            f"the id {name!a}{which} was forgotten, by certificate {erased[meant]}; leave out the "
            f"rows of {listed(refused)}, or name whoever has come back with --returning or "
            f"returning=; {UNLESS_DIFFERENT if which else 'nothing was changed'}"
        )
    if idle := [name for name in returning if name not in {*back, *back.values()}]:
        raise ValueError(f"{listed(idle)} cannot be returning: that takes a forgotten id's rows")
    return tuple(dict.fromkeys(back.values()))


def widened_classes(classes: Array, new: Any, labels: Array, is_public: bool) -> Array:
    """With the `new` classes that `add` was told of. Any other label could be a slip."""
    is_one = isinstance(new, str | bytes) or not isinstance(new, Iterable)
    if len(new := on_host([new] if is_one else list(new))):
        if is_public:
            raise ValueError("this model's classes were given, so it takes no others; fit again")
        require_comparable(new := plain("new_classes", new), classes)
        if len(new := np.setdiff1d(new, classes)):
            # A fit's checks. An earlier release may have left two spellings of one label.
            distinct = {loosely(name): name for name in classes.tolist()}
            classes_in(np.append(list(distinct.values()), new))
            is_whole = new.dtype.kind == "f" and classes.dtype.kind in "iu"
            classes = np.union1d(classes, new.astype(np.int64) if is_whole else new)
    require_comparable(labels, classes)
    if not is_public and (outside := set(labels.tolist()) - set(classes.tolist())):
        raise ValueError(
            f"y has the label {min(outside)!a}, which is not in classes; if it is no slip, name it "
            "with --new-class or new_classes=; nothing was changed"
        )
    return classes


def grown(rows: Retained, new: Retained, guarantee: Guarantee) -> Retained:
    """`new` is in the dtype of the old rows. A wider one would outlive the row that brought it."""
    if len(overflowed := (abs(x := new.x) == np.inf).nonzero()[0]):
        raise ValueError(f"row {overflowed[0]} of X overflows {x.dtype}, the type of the old rows")
    check_scale(guarantee, x)
    check_addition(guarantee, x, rows.x)
    return rows.extended(new)


def require_new(rows: Retained, added: Retained, by_id: bool) -> None:
    """Raise if more of these rows are retained than chance could explain.

    People do repeat themselves. But a batch of which most rows are retained, or `_RUN` different
    ones in a row, was added before.
    """
    new, held = _keys(added, by_id), list(compress(_keys(rows, by_id), rows.live))
    count = int(np.isin(new, held).sum())
    if 2 * count > len(new) or (count and _runs(new) & _runs(held)):
        raise ValueError(
            f"the model already holds {count} of the {len(new)} new rows, so nothing was changed; "
            "leave them out, with any that were erased, or if they really came twice, pass --again "
            "or again=True"
        )


def _keys(rows: Retained, by_id: bool) -> list[int]:
    names = rows.ids if by_id else [None] * len(rows.ids)
    return list(map(hash, zip(loose_hashes(rows.given), rows.labels.tolist(), names, strict=True)))


def _runs(keys: list[int]) -> set[tuple[int, ...]]:
    runs = zip(*(keys[start:] for start in range(_RUN)), strict=False)
    return {run for run in runs if len(set(run)) == _RUN}
