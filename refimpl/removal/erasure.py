"""Which ids an erasure or a lookup means. Any doubt stops it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from refimpl import protected
from refimpl.inputs.ids import Id, InvalidId, as_stored, fault, listed, parts, person, request_ids
from refimpl.inputs.spelling import lacks_digits
from refimpl.removal.ledger import forgotten, private_models
from refimpl.removal.retained import RemovalState

PLURALS = {"row": "ids", "group": "groups"}
UNLESS_DIFFERENT = "if they are different people, pass --exact or exact=True; nothing was changed"


def asked_for(ids: Any, groups: Any, state: RemovalState) -> tuple[Any, str]:
    """The ids of a request, and the unit that they name."""
    if ids is not None and groups is not None:
        raise TypeError("name either ids or groups, and not both")
    if groups is not None and state.numbered:
        raise ValueError("this model has no groups: its ids are row numbers; nothing was changed")
    return (ids, "row") if groups is None else (groups, "group")


def erased_ids(
    ids: Any, unit: str, state: RemovalState, *, exact: bool, skip_unknown: bool, row_numbers: bool
) -> tuple[tuple[Id, ...], list[Id]]:
    """The ids to erase, and those to skip. Unless `exact`, no id that looks like one is left."""
    if not (names := request_ids(ids, state.rows.count)):
        return (), []
    require_row_numbers(state, row_numbers)
    held, unheld = dict.fromkeys(state.rows.live_ids(unit)), []
    if not all(name in held for name in names):
        erased = forgotten(state.ledger, unit)
        names = tuple(dict.fromkeys(as_stored(names, {**held, **erased}, exact)))
        unheld = [name for name in names if name not in held]
        protected.refuse_key_text(*unheld)
        if not exact:
            _require_right_unit([name for name in unheld if name not in erased], unit, state)
        if not exact and (short := [n for n in unheld if n not in erased and lacks_digits(str(n))]):
            raise InvalidId(
                f"the id {short[0]!r} may have lost its last digits; take it in full from where it "
                "came; nothing was changed"
            )
    if state.rows.groups and unit == "row" and not exact:
        _require_no_whole_person(names, state)
    for name in names:
        held.pop(name, None)
    if not exact and (unheld or not state.rows.shared.isdisjoint(map(person, names))):
        _require_no_survivor(names, unheld, held, forgotten(state.ledger, unit))
    if unheld and not skip_unknown:
        raise ValueError(f"{_why_unheld(unheld, unit, state)}; nothing was changed")
    for name in () if exact else unheld:
        if why := fault(name):
            raise InvalidId(f"the id {name!r} {why}; nothing was changed")
        if state.numbered and is_text(name):
            raise ValueError(f"{_why_unheld([name], unit, state)}; nothing was changed")
    if not held:
        raise ValueError("cannot forget every row; delete the model instead")
    skipped = set(unheld)
    return tuple(name for name in names if name not in skipped), unheld


def were_joined(names: Sequence[Id], unit: str, state: RemovalState) -> bool:
    """Whether a private model may have taken one of these held ids and another for one person."""
    if not private_models(state.ledger):
        return False
    is_shared = not state.rows.shared.isdisjoint(map(person, names))
    return is_shared or bool(alike(names, forgotten(state.ledger, unit)))


def _require_right_unit(unknown: list[Id], unit: str, state: RemovalState) -> None:
    """A person's id that is taken for a row's, and skipped, would leave all their rows."""
    other = "row" if unit == "group" else "group"
    for name in alike(unknown, set(state.rows.live_ids(other))) if state.rows.groups else ():
        cure = "with --group or groups=" if other == "group" else "as an id"
        raise ValueError(
            f"{name!a} is not among the {PLURALS[unit]}, but among the {PLURALS[other]}; name it "
            f"{cure}; nothing was changed"
        )


def _require_no_whole_person(names: Collection[Id], state: RemovalState) -> None:
    """In a store that took groups later, an older id is a person's. If it went as a row's, they
    would keep their newer rows, and could come back unnoticed.
    """
    if state.ledger[0].unit is not None:
        return
    pairs = {*zip(state.rows.ids, state.rows.names("group"), strict=True)}
    for name in (name for name in names if (name, name) in pairs):
        raise ValueError(
            f"the id {name!a} is also a group; to forget the person, name it with --group or "
            "groups=, and to forget only the rows of that id, pass --exact or exact=True; nothing "
            "was changed"
        )


def require_row_numbers(state: RemovalState, confirmed: bool) -> None:
    if state.index_ignored and not confirmed:
        raise ValueError(
            "this model's ids are row numbers, from 0, but its rows came with another index, so "
            "an id could mean the wrong row; to go by the index, fit with ids=X.index or --id, and "
            "to go by the row numbers, pass row_numbers=True or --row-numbers"
        )


def _require_no_survivor(
    names: Iterable[Id], unheld: list[Id], kept: Collection[Id], erased: dict[Id, int]
) -> None:
    wholes = {part: name for name in unheld if name not in erased for part in parts(str(name))}
    unknown = set(unheld)
    for name, others in alike([*names, *wholes], kept).items():
        if name in wholes:
            raise ValueError(
                f"the id {wholes[name]!a} is unknown, but {listed(others)} is held, and is part of "
                f"it; name each id alone, or {UNLESS_DIFFERENT}"
            )
        what = f"looks like {listed(others)}, which would be kept"
        if name in erased:
            what = f"was already forgotten, by certificate {erased[name]}, but {listed(others)}"
            what += " is kept"
        elif name in unknown:
            what = f"is unknown, but one is spelled {listed(others)}"
        raise ValueError(
            f"the id {name!a} {what}; if they are one person, name each spelling that is held, and "
            + UNLESS_DIFFERENT
        )


def _why_unheld(names: list[Id], unit: str, state: RemovalState) -> str:
    name, erased = names[0], forgotten(state.ledger, unit)
    why = "is unknown"
    if name in erased:
        why = f"was already forgotten, by certificate {erased[name]}"
    elif is_text(name) and not is_text(state.rows.live_ids(unit)[0]):
        why += f": this model's {PLURALS[unit]} are integers" + ", its row numbers" * state.numbered
    elif unit == "row" and state.rows.groups:
        why += ", or went with its group"
    return f"the id {name!r} {why}" + (
        f" (and {len(names) - 1} more not held)" if names[1:] else ""
    )


def alike(names: Sequence[Id], others: Iterable[Id]) -> dict[Id, list[Id]]:
    """For each name that has any, those of `others` that may be the same person."""
    keys = {name: person(name) for name in names}
    found: dict[Id, list[Id]] = {key: [] for key in keys.values()}
    for other in others if names else ():
        found.get(person(other), []).append(other)
    return {name: found[key] for name, key in keys.items() if found[key]}


def is_text(name: Id) -> bool:
    return isinstance(name, str)
