"""The account of a budget that processes share through a file.

Nothing is ever refunded, so a kill has nothing to undo. A fit is checked before it reads a row,
and charged just before its first noisy value, in one transaction that checks it again.

A fit with a checkpoint keeps that checkpoint's position beside its charge. Each new value goes to
the checkpoint, then moves the position, and only then is used. So one charge covers one line of
values: a checkpoint goes on for free only if it has passed through the position, and of two
copies that have, only one can move it.
"""

import hashlib
import json
import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

from refimpl.accounting import database
from refimpl.accounting.charges import (
    Balance,
    Charge,
    Payment,
    Request,
    Statement,
    epsilon_of,
    now,
)
from refimpl.accounting.gaussian import calibrate_mu

_TABLES = (
    """CREATE TABLE budget (
        id TEXT, created TEXT, epsilon REAL, delta REAL, mu REAL, unit TEXT, used TEXT,
        streams INTEGER, charges INTEGER, last_sha256 TEXT, sha256 TEXT)""",
    """CREATE TABLE charges (
        number INTEGER PRIMARY KEY, time TEXT, kind TEXT, name TEXT, mu REAL, unit TEXT,
        seeded INTEGER, stream INTEGER, sha256 TEXT)""",
    "CREATE TABLE checkpoints (charge INTEGER PRIMARY KEY, position TEXT)",
)
_SUCH_WORK = {"row": "without groups", "group": "with groups"}


class _Summary(NamedTuple):
    """The one row of the table `budget`. With it, a charge need not read the history."""

    id: str
    created: str
    epsilon: float
    delta: float
    mu: float
    unit: str | None
    used: str = "0"
    streams: int = 0
    charges: int = 0
    last_sha256: str = ""

    @property
    def balance(self) -> Balance:
        return Balance(self.epsilon, self.delta, Fraction(self.mu) ** 2, Fraction(self.used))


class _Paid(NamedTuple):
    """A charge, and how far its checkpoint has come."""

    number: int
    mu: float
    stream: int
    position: str | None


class DiskAccount:
    """It holds no connection, so it can be pickled, forked and shared by threads."""

    def __init__(self, path: str | os.PathLike[str], name: str = "") -> None:
        self.path, self.name = Path(os.path.realpath(path)), name
        with database.transaction(self.path) as tables:
            self._seen = _read_summary(tables, self.path)
            self._entries(tables, self._seen)
        self.id, self.epsilon, self.delta = self._seen.id, self._seen.epsilon, self._seen.delta

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], epsilon: float, delta: float, unit: str | None
    ) -> Self:
        mu = calibrate_mu(epsilon, delta)

        def fill(tables: sqlite3.Connection) -> None:
            for table in _TABLES:
                tables.execute(table)
            _write_summary(tables, _Summary(secrets.token_hex(16), now(), epsilon, delta, mu, unit))

        database.create(Path(path).absolute(), fill)
        return cls(path)

    def balance(self) -> Balance:
        with self._transaction() as (_, summary):
            return summary.balance

    def unit(self) -> str | None:
        with self._transaction() as (_, summary):
            return summary.unit

    def statement(self) -> Statement:
        with self._transaction() as (tables, summary):
            entries = self._entries(tables, summary)
        history = (
            Charge(time, kind, name, mu, epsilon_of(mu, self.delta), unit, bool(seeded))
            for _, time, kind, name, mu, unit, seeded, *_ in entries
        )
        return Statement(summary.balance, summary.unit, tuple(history))

    def spend(self, request: Request, unit: str | None) -> None:
        self.charge(request, unit, None, None)

    @contextmanager
    def paying(self, request: Request) -> Iterator[Payment]:
        """It writes at once, so that a file which cannot be written stops the work early."""
        positions = {position: i for i, position in enumerate(request.positions())}
        with self._transaction(write=True) as (tables, summary):
            rows = tables.execute(
                "SELECT number, mu, stream, position FROM checkpoints, charges "
                "WHERE number = charge"
            )
            own = [
                paid
                for paid in map(_Paid._make, rows)
                if paid.position in positions and request.stream in (None, paid.stream)
            ]
            if earlier := max(own, key=lambda paid: positions[str(paid.position)], default=None):
                stream = earlier.stream
            else:
                stream = summary.streams if request.stream is None else request.stream
                summary.balance.require_room(request)
                _require_own_noise(tables, request, stream)
            _write_summary(tables, summary._replace(streams=max(summary.streams, stream + 1)))
        yield _Deferred(self, request, stream, earlier)

    def charge(
        self, request: Request, unit: str | None, stream: int | None, position: str | None
    ) -> int:
        """Returns the charge's number, once it is on the disk."""
        with self._transaction(write=True) as (tables, summary):
            self.require_unit(request, unit, summary.unit)
            summary.balance.require_room(request)
            _require_own_noise(tables, request, stream)
            number, name = summary.charges + 1, request.name or self.name
            seeded = int(request.seed is not None)
            entry = number, request.time, request.kind, name, request.mu, unit, seeded, stream
            checksum = _sha256([summary.last_sha256, *entry])
            tables.execute("INSERT INTO charges VALUES (?,?,?,?,?,?,?,?,?)", (*entry, checksum))
            if position is not None:
                tables.execute("INSERT INTO checkpoints VALUES (?,?)", (number, position))
            summary = summary._replace(
                unit=summary.unit or unit,
                used=str(summary.balance.used + request.cost),
                charges=number,
                last_sha256=checksum,
            )
            _write_summary(tables, summary)
        self._seen = summary
        return number

    def advance(self, paid: _Paid, position: str | None) -> None:
        with self._transaction(write=True) as (tables, _):
            moved = tables.execute(
                "UPDATE checkpoints SET position = ?1 WHERE charge = ?2 AND position IN (?1, ?3)",
                (position, paid.number, paid.position),
            )
            if moved.rowcount != 1:
                raise ValueError(
                    f"another copy of this checkpoint has gone on with the charge on {self.path}, "
                    "which pays for only one. Use that copy's model, or resume this one again, "
                    "which is charged in full"
                )

    def require_unit(self, request: Request, unit: str | None, fixed: str | None) -> None:
        """Neither covers the other: one more row can move its group's part by twice the bound."""
        if unit is not None and fixed is not None and unit != fixed:
            raise ValueError(
                f"the budget {self.path} protects each {fixed}, but this {request.kind} protects "
                f"each {unit}, and the budget's epsilon would then hold for neither; run it "
                f"{_SUCH_WORK[fixed]}, or pay from another budget"
            )

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[tuple[sqlite3.Connection, _Summary]]:
        with database.transaction(self.path, write=write) as tables:
            summary, seen = _read_summary(tables, self.path), self._seen
            if summary.id != seen.id:
                raise ValueError(
                    f"{self.path} has been replaced by another budget since it was opened; put "
                    "the first one back, or open the new one if you mean to spend it"
                )
            last = tables.execute("SELECT sha256 FROM charges WHERE number = ?", (seen.charges,))
            if seen.charges and last.fetchall() != [(seen.last_sha256,)]:
                raise ValueError(
                    f"the budget {self.path} has lost charges since it was opened, as if an older "
                    "copy had replaced it; put the newest one back"
                )
            self._seen = summary
            yield tables, summary

    def _entries(self, tables: sqlite3.Connection, summary: _Summary) -> list[sqlite3.Row]:
        """The whole history, checked. SQLite has no checksums of its own."""
        entries, last = tables.execute("SELECT * FROM charges ORDER BY number").fetchall(), ""
        for number, (*entry, checksum) in enumerate(entries, start=1):
            if checksum != (last := _sha256([last, *entry])):
                raise database.damaged(self.path, f"charge {number} does not match its checksum")
        if last != summary.last_sha256:
            raise database.damaged(self.path, "its charges do not add up to its total")
        return entries


class _Deferred(Payment):
    def __init__(
        self, account: DiskAccount, request: Request, stream: int, earlier: _Paid | None
    ) -> None:
        self._account, self._request, self.stream = account, request, stream
        # A checkpoint refuses another ε by itself, with a better message.
        self._paid = earlier if earlier is not None and earlier.mu >= request.mu else None
        self._unit: str | None = None

    def declare_unit(self, unit: str) -> None:
        self._account.require_unit(self._request, unit, self._account.unit())
        self._unit = unit

    def commit(self) -> None:
        positions = self._request.positions()
        position = positions[-1] if positions else None
        if self._paid is None:
            number = self._account.charge(self._request, self._unit, self.stream, position)
            self._paid = _Paid(number, self._request.mu, self.stream, position)
        elif position != self._paid.position:
            self._account.advance(self._paid, position)
            self._paid = self._paid._replace(position=position)


def _require_own_noise(tables: sqlite3.Connection, request: Request, stream: int | None) -> None:
    """The file knows no seed, so any two may be equal."""
    query = "SELECT number FROM charges WHERE seeded AND stream = ?"
    if request.seed is not None and (others := tables.execute(query, (stream,)).fetchall()):
        raise ValueError(
            f"this {request.kind} is seeded and has the noise stream of the budget's charge "
            f"{others[0][0]}, as a copied checkpoint or one from elsewhere can. With the same seed "
            "the two would cancel their noise; start again, without that checkpoint"
        )


def _read_summary(tables: sqlite3.Connection, path: Path) -> _Summary:
    rows = tables.execute(f"SELECT {', '.join(_Summary._fields)}, sha256 FROM budget").fetchall()
    if len(rows) != 1 or rows[0][-1] != _sha256(rows[0][:-1]):
        raise database.damaged(path, "its total does not match its checksum")
    return _Summary(*rows[0][:-1])


def _write_summary(tables: sqlite3.Connection, summary: _Summary) -> None:
    tables.execute("DELETE FROM budget")
    tables.execute(
        "INSERT INTO budget VALUES (?,?,?,?,?,?,?,?,?,?,?)", (*summary, _sha256(summary))
    )


def _sha256(values: Iterable[object]) -> str:
    # Damage can turn a value into bytes, which JSON does not hold.
    return hashlib.sha256(json.dumps(list(values), default=repr).encode()).hexdigest()
