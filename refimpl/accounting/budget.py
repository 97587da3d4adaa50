"""A privacy budget that several fits share and cannot overspend."""

import os
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from refimpl import checks, limits
from refimpl.accounting.caveats import is_large, warn_of_large_delta
from refimpl.accounting.charges import (
    UNITS,
    Balance,
    BudgetExceededError,
    Charge,
    Payment,
    Request,
)
from refimpl.accounting.gaussian import calibrate_mu
from refimpl.accounting.in_memory import MemoryAccount, Reservation
from refimpl.accounting.on_disk import DiskAccount

# Earlier releases' pickles look for `BudgetExceededError` and `Reservation` here.
__all__ = ["Budget", "BudgetExceededError", "Reservation", "check_unit", "file_id", "paying"]


class Budget:
    """One guarantee for several fits: all that it pays for are together (epsilon, delta)-private.

    That holds even if each fit is chosen after seeing the earlier ones (Smith and Thakurta,
    arXiv 2210.17520). Copies and clones draw on the same budget.

    `Budget(epsilon, delta)` lives in memory. Once unpickled, or inherited by a fork, it can be
    read but refuses to spend. `Budget.create` keeps one in a file, which any process can spend.

    Parameters
    ----------
    epsilon, delta
        The guarantee of all the fits together.

    Examples
    --------
    >>> import refimpl
    >>> budget = refimpl.Budget(epsilon=2.0, delta=1e-5)
    >>> model = refimpl.PrivateClassifier(1.0, 1e-5, classes=[0, 1], budget=budget)
    >>> _ = model.fit([[1.0, 0.0], [0.0, 1.0]], [0, 1])
    >>> round(budget.spent, 2), round(budget.remaining, 2)
    (1.0, 1.66)
    """

    _account: MemoryAccount | DiskAccount

    def __init__(self, epsilon: float, delta: float) -> None:
        epsilon, delta = checks.positive("epsilon", epsilon), checks.probability("delta", delta)
        total = Fraction(calibrate_mu(epsilon, delta)) ** 2
        self._account = MemoryAccount(Balance(epsilon, delta, total, Fraction(0)), [], os.getpid())
        if is_large(delta):
            warn_of_large_delta(delta, stacklevel=2)

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], epsilon: float, delta: float, *, unit: str | None = None
    ) -> Self:
        """Make a budget in a new SQLite file, which processes share and which outlives them.

        Parameters
        ----------
        path
            The file to make. If it exists, this raises `FileExistsError`.
        epsilon, delta
            The guarantee of everything that the budget will pay for, together.
        unit
            "row" or "group": what that guarantee protects. By default the first charge decides.
            Work with the other unit is refused.

        Examples
        --------
        >>> import refimpl
        >>> budget = refimpl.Budget.create("customers.budget", epsilon=2.0, delta=1e-5)
        >>> model = refimpl.PrivateClassifier(1.0, 1e-5, classes=[0, 1], budget=budget)
        >>> _ = model.fit([[1.0, 0.0], [0.0, 1.0]], [0, 1])
        >>> later = refimpl.Budget.open("customers.budget")
        >>> round(later.spent, 2), later.unit
        (1.0, 'row')
        """
        epsilon, delta = checks.positive("epsilon", epsilon), checks.probability("delta", delta)
        check_unit(unit)
        if is_large(delta):
            warn_of_large_delta(delta, stacklevel=2)
        return cls._of(DiskAccount.create(path, epsilon, delta, unit))

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """Open a budget that `create` made, and check its history. This never makes a file.

        Parameters
        ----------
        path
            The budget's file.
        name
            What the history calls the fits and evaluations that this object pays for.
        """
        account = DiskAccount(path, "" if name is None else _checked_name(name))
        if is_large(account.delta):
            warn_of_large_delta(account.delta, stacklevel=2)
        return cls._of(account)

    @property
    def epsilon(self) -> float:
        return self._account.epsilon

    @property
    def delta(self) -> float:
        return self._account.delta

    @property
    def path(self) -> Path | None:
        """The budget's file, or None if it lives in memory."""
        return self._account.path if isinstance(self._account, DiskAccount) else None

    @property
    def unit(self) -> str | None:
        """What it protects: "row" or "group". None until that is known, or if memory mixed them."""
        return self._account.unit()

    @property
    def spent(self) -> float:
        """The ε of all charges so far, at this budget's δ."""
        return self._account.balance().spent

    @property
    def remaining(self) -> float:
        """The largest ε that one more fit can ask for, at this budget's δ.

        Costs add in μ², not in ε, so this is usually more than `epsilon - spent`.
        """
        return self.remaining_for(1)

    @property
    def history(self) -> tuple[Charge, ...]:
        """Every charge, in the order in which they were made."""
        return self._account.statement().history

    def remaining_for(self, fits: int) -> float:
        """Return the largest ε that each of several more fits can ask for, at this budget's δ.

        Parameters
        ----------
        fits
            How many fits or evaluations are to share what remains.

        Examples
        --------
        >>> import refimpl
        >>> round(refimpl.Budget(epsilon=8.0, delta=1e-5).remaining_for(52), 2)
        0.85
        """
        return self._account.balance().remaining(checks.integer("fits", fits, minimum=1))

    def spend(self, mu: float, name: str, *, unit: str | None = None) -> None:
        """Pay for a Gaussian release of your own, or raise `BudgetExceededError`.

        Call it before you add the noise. The charge is never refunded.

        Parameters
        ----------
        mu
            The most that one person can move the value, in the L2 norm, divided by the standard
            deviation of the noise. The budget takes your word for it.
        name
            What the history calls the release. It must not depend on the private rows.
        unit
            "row" or "group": what `mu` was worked out for, to be checked as a fit's unit is.
            By default it is taken to be the budget's.

        Examples
        --------
        >>> import refimpl
        >>> budget = refimpl.Budget(epsilon=2.0, delta=1e-5)
        >>> budget.spend(1 / 10, "the number of customers")  # a count, with noise of scale 10
        >>> round(budget.spent, 2)
        0.34
        """
        check_unit(unit)
        request = Request("release", checks.positive("mu", mu), _checked_name(name))
        self._account.spend(request, unit)

    @classmethod
    def _of(cls, account: DiskAccount) -> Self:
        budget = cls.__new__(cls)
        budget._account = account
        return budget

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_account" not in state:  # an earlier release's
            held = state["_reservations"]
            used = sum((reservation.mu_squared for reservation in held), Fraction(0))
            balance = Balance(state["_epsilon"], state["_delta"], state["_total"], used)
            self._account = MemoryAccount(balance, held, None)

    def __repr__(self) -> str:
        if self.path is not None:
            return f"Budget.open({os.fspath(self.path)!r})"
        return f"Budget(epsilon={self.epsilon!r}, delta={self.delta!r})"


def paying(
    budget: Budget, request: Request, is_leader: bool = True
) -> AbstractContextManager[Payment]:
    """Raises at once if the budget cannot pay. Of several workers, only the leader pays a file."""
    if budget.path is not None and not is_leader:
        return nullcontext(Payment())
    return budget._account.paying(request)


def file_id(budget: Budget) -> str | None:
    """A random name that a budget's file was given when it was made."""
    return budget._account.id if isinstance(budget._account, DiskAccount) else None


def check_unit(unit: Any) -> None:
    if unit not in (None, *UNITS):
        raise ValueError(f"unit must be 'row', 'group' or None, not {unit!r}")


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r:.80}")
    if not 0 < len(name) <= limits.NAME:
        raise ValueError(f"name must have from 1 to {limits.NAME:,} characters, not {len(name):,}")
    return name.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode
