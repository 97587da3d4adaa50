"""What every budget shares, wherever it is kept: its charges, and their exact arithmetic."""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fractions import Fraction

from refimpl.accounting.gaussian import back_off, calibrate_mu, gaussian_epsilon

UNITS = ("row", "group")


class BudgetExceededError(RuntimeError):
    """The budget cannot pay. Nothing was released and nothing was spent."""


@dataclass(frozen=True)
class Charge:
    """One entry of a budget's history. Nothing in it is computed from the private rows.

    Attributes
    ----------
    time
        When the work began, in UTC and ISO 8601. None in a pickle from an earlier release.
    kind
        "fit", "evaluation", or "release" for a call of `Budget.spend`.
    name
        The name given to `spend`. For the other kinds, the one given to `Budget.open`, or "".
    mu, epsilon
        The cost, and the ε of this charge alone at the budget's δ.
    unit
        "row" or "group", or None if it was not stated.
    seeded
        Whether the noise came from a seed.

    Examples
    --------
    >>> import refimpl
    >>> budget = refimpl.Budget(epsilon=2.0, delta=1e-5)
    >>> budget.spend(0.25, "customers by region")
    >>> (charge,) = budget.history
    >>> charge.kind, charge.name, round(charge.epsilon, 2)
    ('release', 'customers by region', 0.93)
    """

    time: str | None
    kind: str
    name: str
    mu: float
    epsilon: float
    unit: str | None
    seeded: bool


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class Request:
    """What a fit, an evaluation or a caller asks a budget to pay for."""

    kind: str
    mu: float
    name: str = ""
    seed: int | None = field(default=None, repr=False)
    stream: int | None = None
    """The noise stream of a fit that has drawn from it already, and so cannot change it."""
    positions: Callable[[], Sequence[str]] = tuple
    """Names each state that the fit's checkpoint has passed through, up to the present one."""
    has_released: Callable[[], bool] = lambda: False
    time: str = field(default_factory=now)

    @property
    def cost(self) -> Fraction:
        return Fraction(self.mu) ** 2


class Payment:
    """One fit's or evaluation's hold on a budget. This one is a worker's whose leader pays."""

    stream = 0
    """Differs between the fits of one budget, so that fits with one seed share no noise."""

    def declare_unit(self, unit: str) -> None:
        """Called once the rows have shown which it is, and before `commit`."""

    def commit(self) -> None:
        """Called before each noisy value is made, and again once a checkpoint holds it.

        If this raises, the value must not be used.
        """


@dataclass(frozen=True)
class Balance:
    """A budget at one moment. Costs are μ², as fractions, so their sum is never rounded."""

    epsilon: float
    delta: float
    total: Fraction
    used: Fraction

    @property
    def spent(self) -> float:
        return min(self.epsilon, gaussian_epsilon(math.sqrt(self.used), self.delta))

    def remaining(self, fits: int = 1, digits: int | None = None) -> float:
        """The largest ε that each of so many more fits can ask for, in so many `digits`."""
        each = (self.total - self.used) / fits

        def is_affordable(epsilon: float) -> bool:
            return Fraction(calibrate_mu(epsilon, self.delta)) ** 2 <= each

        most = self.epsilon if each == self.total else gaussian_epsilon(math.sqrt(each), self.delta)
        most = back_off(most, is_affordable)
        if digits is None:
            return most
        context = decimal.Context(digits, decimal.ROUND_FLOOR)
        figure = context.create_decimal(repr(most))
        while figure and not is_affordable(float(figure)):  # rounding makes the curve uneven
            figure = context.next_minus(figure)
        return float(figure)

    def require_room(self, request: Request) -> None:
        if self.used + request.cost > self.total:
            raise BudgetExceededError(
                f"the {request.kind} needs epsilon={gaussian_epsilon(request.mu, self.delta):.6g} "
                f"at delta={self.delta:g}, but only epsilon={self.remaining(digits=6):g} of the "
                "budget remains; ask for at most that, at this delta"
            )


@dataclass(frozen=True)
class Statement:
    balance: Balance
    unit: str | None
    history: tuple[Charge, ...]


epsilon_of = functools.lru_cache(gaussian_epsilon)
"""For a history, which repeats a few costs many times."""
