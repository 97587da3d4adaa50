"""The account of a budget that lives in one process."""

import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from refimpl.accounting.caveats import PrivacyLeakWarning
from refimpl.accounting.charges import (
    Balance,
    BudgetExceededError,
    Charge,
    Payment,
    Request,
    Statement,
    epsilon_of,
)


@dataclass(eq=False)
class Reservation:
    """An earlier release's pickle has only the first fields, so the rest need defaults."""

    mu_squared: Fraction
    stream: int | None
    """None for a caller's own release."""
    seed: int | None = field(default=None, repr=False)
    unit: str | None = None
    time: str | None = None
    kind: str = "fit"
    name: str = ""
    seeded: bool = False


class MemoryAccount:
    """A fit reserves its whole cost first, and gets it back only if it released nothing."""

    def __init__(
        self, balance: Balance, reservations: list[Reservation], owner: int | None
    ) -> None:
        """`owner` is the one process that may spend."""
        self.epsilon, self.delta = balance.epsilon, balance.delta
        self._balance, self._reservations, self._owner = balance, reservations, owner
        self._units = {held.unit for held in reservations} - {None}
        self._handed_on: dict[str, Reservation] = {}
        self._lock = threading.Lock()

    def balance(self) -> Balance:
        return self._balance

    def unit(self) -> str | None:
        return next(iter(self._units)) if len(self._units) == 1 else None

    def statement(self) -> Statement:
        return Statement(self._balance, self.unit(), tuple(map(self._charge, self._reservations)))

    def spend(self, request: Request, unit: str | None) -> None:
        self._require_owner()
        with self._lock:
            self._balance.require_room(request)
            reservation = self._append(request, None)
        try:
            if unit is not None:
                self.declare_unit(reservation, unit)
        except PrivacyLeakWarning:  # made an error, so the caller releases nothing
            self._refund(reservation)
            raise

    @contextmanager
    def paying(self, request: Request) -> Iterator[Payment]:
        """One later fit that goes on from where a checkpoint stopped takes its reservation over."""
        self._require_owner()
        inherited = None
        if start := request.positions():
            with self._lock:
                inherited = self._handed_on.pop(start[-1], None)
        reservation = inherited or self._reserve(request)
        try:
            yield _Reserved(self, reservation)
        finally:
            if inherited is None and not request.has_released():
                self._refund(reservation)
            elif end := request.positions():
                with self._lock:
                    self._handed_on[end[-1]] = reservation

    def declare_unit(self, reservation: Reservation, unit: str) -> None:
        with self._lock:
            reservation.unit = unit
            self._units = self._units | {unit}
            is_mixed = len(self._units) > 1
        if is_mixed:
            warnings.warn(
                "this Budget pays for fits with the unit 'row' and with the unit 'group', so its "
                "epsilon does not hold for a group's rows together; give every fit its groups",
                PrivacyLeakWarning,
                stacklevel=4,
            )

    def _require_owner(self) -> None:
        if self._owner != os.getpid():
            raise BudgetExceededError(
                "this Budget is a copy, unpickled or inherited by a fork, and spending from it "
                "would multiply the budget; fit in the process that made it (n_jobs=1, or "
                "threads), or keep the budget in a file with Budget.create"
            )

    def _reserve(self, request: Request) -> Reservation:
        with self._lock:
            self._balance.require_room(request)
            taken = {(r.seed, r.stream) for r in self._reservations if r.stream is not None}
            if request.stream is None:
                return self._append(request, max((stream + 1 for _, stream in taken), default=0))
            if request.seed is not None and (request.seed, request.stream) in taken:
                raise ValueError(
                    "the checkpoint's noise is that of a fit with the same seed which this budget "
                    "has paid for, and the two models together would cancel it; resume before "
                    "any other seeded fit, or delete the checkpoint and start again"
                )
            return self._append(request, request.stream)

    def _append(self, request: Request, stream: int | None) -> Reservation:
        seed = request.seed
        entry = request.time, request.kind, request.name, seed is not None
        self._balance = replace(self._balance, used=self._balance.used + request.cost)
        self._reservations.append(Reservation(request.cost, stream, seed, None, *entry))
        return self._reservations[-1]

    def _refund(self, reservation: Reservation) -> None:
        with self._lock:
            self._reservations = [r for r in self._reservations if r is not reservation]
            self._units = {held.unit for held in self._reservations} - {None}
            self._balance = replace(self._balance, used=self._balance.used - reservation.mu_squared)

    def _charge(self, held: Reservation) -> Charge:
        mu = math.isqrt(held.mu_squared.numerator) / math.isqrt(held.mu_squared.denominator)
        epsilon = epsilon_of(mu, self.delta)
        return Charge(held.time, held.kind, held.name, mu, epsilon, held.unit, held.seeded)

    def __reduce__(self) -> tuple[Any, ...]:
        unseeded = [replace(held, seed=None) for held in self._reservations]
        return MemoryAccount, (self._balance, unseeded, None)


class _Reserved(Payment):
    def __init__(self, account: MemoryAccount, reservation: Reservation) -> None:
        self._account, self._reservation = account, reservation
        self.stream = reservation.stream or 0

    def declare_unit(self, unit: str) -> None:
        self._account.declare_unit(self._reservation, unit)
