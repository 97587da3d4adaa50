"""The rows that a model keeps, with their ids, on the host."""

import hashlib
import hmac
import json
import numbers
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from array_api_compat import is_array_api_obj

from refimpl.dispatch import Array, to_host
from refimpl.removal.certificate import Id
from refimpl.removal.ledger import Ledger, forgotten


@dataclass(frozen=True)
class Retained:
    """A forgotten row keeps its position, so that a solver's positions hold, until `compact`."""

    x: Array
    labels: Array
    """Indices into the class list."""
    ids: list[Id | None]
    """None where a row was forgotten."""
    digests: Array
    """Each row's SHA-256, so that a removal need not hash every row again."""
    live: Array

    @classmethod
    def of(cls, x: Array, labels: Array, ids: list[Id]) -> Self:
        """Takes ownership of the arrays."""
        digests = bytearray()
        for row, label, name in zip(x, labels.tolist(), ids, strict=True):
            values = row.astype("<f8").tobytes()
            digests += hashlib.sha256(json.dumps([name, label]).encode() + values).digest()
        table = np.frombuffer(digests, np.uint8).reshape(len(x), 32)
        return cls(x, labels, list(ids), table, np.ones(len(x), dtype=bool))

    @property
    def count(self) -> int:
        return int(self.live.sum())

    def live_ids(self) -> list[Id]:
        return [name for name in self.ids if name is not None]

    def commitment(self, secret: bytes) -> str:
        return hmac.new(secret, self.digests[self.live].tobytes(), "sha256").hexdigest()

    def find(self, ids: tuple[Id, ...], ledger: Ledger) -> Array:
        """The positions of these ids' rows, if all of them may be forgotten."""
        wanted = set(ids)
        positions = [at for at, name in enumerate(self.ids) if name in wanted]
        found = {self.ids[at] for at in positions}
        if missing := [name for name in ids if name not in found]:
            others = f" (and {len(missing) - 1} more cannot be found)" if missing[1:] else ""
            raise ValueError(f"{self._why_not(missing[0], ledger)}{others}; nothing was changed")
        if len(positions) == self.count:
            raise ValueError(
                "cannot forget every row, since no model would be left; delete the model instead"
            )
        return np.array(positions)

    def without(self, positions: Array) -> Self:
        """Shares its arrays with this object, whose rows stay until `wipe`."""
        ids, live = self.ids.copy(), self.live.copy()
        for at in positions.tolist():
            ids[at] = None
        live[positions] = False
        return replace(self, ids=ids, live=live)

    def wipe(self, positions: Array) -> None:
        for array in (self.x, self.labels, self.digests):
            array[positions] = 0

    def compact(self) -> Self:
        """A copy that shows no trace of where rows were."""
        ids: list[Id | None] = [*self.live_ids()]
        kept = self.live
        return type(self)(self.x[kept], self.labels[kept], ids, self.digests[kept], kept[kept])

    def _why_not(self, name: Id, ledger: Ledger) -> str:
        if (number := forgotten(ledger).get(name)) is not None:
            return f"the id {name!r} was already forgotten, by certificate {number}"
        if has_text_ids(self) != isinstance(name, str):
            kind = "strings" if has_text_ids(self) else "integers"
            return f"the id {name!r} is unknown: this model's ids are {kind}"
        for other in self.live_ids() if isinstance(name, str) else ():
            if _loosely(other) == _loosely(name):
                return f"the id {name!a} is unknown, but one is spelled {other!a}"
        return f"the id {name!r} is unknown"


def _loosely(name: Id) -> str:
    return unicodedata.normalize("NFKC", str(name)).casefold().strip()


def has_text_ids(rows: Retained) -> bool:
    return isinstance(rows.ids[int(rows.live.argmax())], str)


def row_ids(ids: Any, x: Array) -> list[Id]:
    """An id for each row of `x`: the caller's, or the row's number."""
    if ids is None:
        return list(range(x.shape[0]))
    names = _each_id(ids)
    if len(names) != x.shape[0]:
        raise ValueError(f"mismatched shapes: X has {x.shape[0]} rows but ids has {len(names)}")
    for row, name in enumerate(names):
        if isinstance(name, str) != isinstance(names[0], str):
            raise ValueError(f"ids mixes strings and integers: row {row} is {name!r}")
    return names


def request_ids(ids: Any) -> tuple[Id, ...]:
    """One id or several, without repeats."""
    return tuple(dict.fromkeys(_each_id(ids)))


def _each_id(ids: Any) -> list[Id]:
    if is_array_api_obj(ids):
        ids = to_host(ids).tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    return [_one_id(name) for name in ids]


def _one_id(name: Any) -> Id:
    if getattr(name, "shape", None) == ():
        name = to_host(name).item()
    if isinstance(name, str):
        return str.__str__(name)
    if isinstance(name, numbers.Integral) and not isinstance(name, bool):
        return int(name)
    raise TypeError(f"an id must be an integer or a string, not {name!r}")
