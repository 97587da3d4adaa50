"""Which ids new rows may have."""

import re

from refimpl.removal.id_warnings import listed, warn_of_second_spelling
from refimpl.removal.ids import Id
from refimpl.removal.ledger import Ledger, forgotten
from refimpl.removal.retained import Retained, spelling
from refimpl.spelling import meaning

_HEXADECIMAL = re.compile(r"0x[0-9a-f]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def next_numbers(count: int, rows: Retained, ledger: Ledger) -> list[Id]:
    """For a model whose ids are row numbers. None is used twice, even a forgotten one."""
    first = max(map(int, [*rows.live_ids(), *forgotten(ledger)])) + 1
    return list(range(first, first + count))


def check_kind(ids: list[Id], rows: Retained, numbered: bool) -> None:
    held = set(rows.live_ids())
    if numbered and (isinstance(ids[0], str) or len({*ids} - held) < len(ids)):
        raise ValueError(
            "this model's ids are row numbers, so each new row needs an integer that no other row "
            "has; give no ids, and the numbers go on"
        )
    if isinstance(ids[0], str) != isinstance(example := next(iter(held)), str):
        kind = "strings" if isinstance(example, str) else "integers"
        raise ValueError(f"this model's ids are {kind}, so {ids[0]!r} cannot be one")


def returned(
    ids: list[Id], returning: tuple[Id, ...], rows: Retained, ledger: Ledger
) -> tuple[Id, ...]:
    """The forgotten ids that these bring back, in any spelling. Each must be `returning`."""
    held, erased = set(rows.live_ids()), forgotten(ledger)
    new = [name for name in dict.fromkeys(ids) if name not in held]
    back = _alike(new, list(erased)) | {name: name for name in new if name in erased}
    allowed = set(returning)
    if refused := [name for name, meant in back.items() if allowed.isdisjoint((name, meant))]:
        first, meant = refused[0], back[refused[0]]
        which = "" if meant == first else f" looks like {meant!a}, which"
        others = f" (the same goes for {listed(refused[1:])})" if refused[1:] else ""
        raise ValueError(
            f"the id {first!a}{which} was forgotten, by certificate {erased[meant]}{others}; leave "
            "its rows out or, if that person has come back, name the id with --returning or "
            "returning=; nothing was changed"
        )
    if idle := allowed - {*back, *back.values()}:
        raise ValueError(
            f"{listed(name for name in returning if name in idle)} cannot be returning: that takes "
            "an id that is forgotten, and has rows here; nothing was changed"
        )
    twins = _alike(new, [*held, *new])
    if pair := next(((other, name) for name, other in twins.items() if other != name), None):
        warn_of_second_spelling(*pair)
    return tuple(dict.fromkeys(back.values()))


def _alike(names: list[Id], others: list[Id]) -> dict[Id, Id]:
    """For each name that has one, the first of `others` that a reader would take it for."""
    if not names or not isinstance(names[0], str):
        return {}
    first = {_likeness(str(other)): other for other in reversed(others)}
    return {name: first[key] for name in names if (key := _likeness(str(name))) in first}


def _likeness(name: str) -> str:
    """Times and bytes have one spelling in Python, and another when a file held them."""
    if name.isascii() and not name.isprintable() and name.strip() == name:
        name = f"0x{name.encode().hex()}"
    name = spelling(meaning(name.strip()))
    return re.sub("^0x|-|(00)+$", "", name) if _HEXADECIMAL.fullmatch(name) else name
