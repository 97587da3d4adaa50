"""The checks of unit and budget that a fit and a private evaluation share."""

from typing import Any

from refimpl.accounting import Budget
from refimpl.accounting.caveats import is_large, warn_of_large_delta

_ROUTING = (
    ". A search or cross-validation gives them only to its splitter, unless you call "
    "sklearn.set_config(enable_metadata_routing=True)"
)


def require_unit(asked: str | None, found: str, call: str) -> None:
    if (asked, found) == ("group", "row"):
        hint = _ROUTING if call == "fit" else ""
        raise ValueError(f"unit='group' needs groups, but {call} got none{hint}")
    if (asked, found) == ("row", "group"):
        raise ValueError(
            "unit='row' does not go with groups; pass unit='group' to protect each group's rows"
        )


def check_budget(budget: Any) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(
            f"budget must be a refimpl.Budget, not {budget!r}; Budget.open(path) opens a file's"
        )


def payer(budget: Budget | None, epsilon: float, delta: float) -> Budget:
    """The caller's budget, or else one that pays for just this call."""
    check_budget(budget)
    if budget is None:
        return Budget(epsilon, delta)  # which warns of a large δ itself
    if is_large(delta):
        warn_of_large_delta(delta, stacklevel=3)
    return budget
