"""`budget create` and `budget show`."""

import argparse
from dataclasses import asdict
from decimal import ROUND_FLOOR, Context

from refimpl import Budget
from refimpl.accounting.charges import UNITS
from refimpl.cli import output
from refimpl.cli.options import command, flag, path, repeated


@command(
    path("output", "PATH", "the file, which must not exist"),
    flag("--epsilon", None, "the guarantee of all the fits together", type=float, required=True),
    flag("--delta", None, "default: 1e-5", type=float, default=1e-5),
    flag("--unit", None, "what every fit must protect; default: as the first", choices=UNITS),
)
def create(args: argparse.Namespace) -> None:
    """Make a file that limits the total privacy cost of the commands that get it as --budget."""
    budget = Budget.create(args.output, args.epsilon, args.delta, unit=args.unit)
    output.show(args, {"budget": str(args.output), **_terms(budget)})


@command(
    path("budget", "PATH", "a file from `refimpl budget create`"),
    repeated("--fits", "N", "share the rest among N fits (default: 1, 2, 4, 12, 52)", type=int),
)
def show(args: argparse.Namespace) -> None:
    """Show what a budget has paid for, and the epsilon that each of N more fits could have."""
    budget = Budget.open(args.budget)
    history = budget.history  # first, so that the figures count every charge that is listed
    each = {fits: _rounded(budget.remaining_for(fits)) for fits in args.fits or (1, 2, 4, 12, 52)}
    facts = {"budget": str(args.budget), **_terms(budget)}
    facts |= {"spent": budget.spent, "remaining": _rounded(budget.remaining)}
    if args.json:
        more_fits = [{"fits": fits, "epsilon": epsilon} for fits, epsilon in each.items()]
        output.show(args, {**facts, "more_fits": more_fits, "history": [*map(asdict, history)]})
        return
    output.show(args, facts)
    flags = [f"--epsilon {e:g} --delta {budget.delta!r}" if e else "nothing" for e in each.values()]
    output.table(("more fits", "each can have"), zip(each, flags, strict=True))
    output.table(
        ("charge", "time", "kind", "epsilon", "seeded", "name"),
        (
            (number, c.time, c.kind, c.epsilon, "" if c.kind == "release" else c.seeded, c.name)
            for number, c in enumerate(history, start=1)
        ),
    )


def _terms(budget: Budget) -> dict[str, object]:
    return {"epsilon": budget.epsilon, "delta": budget.delta, "unit": budget.unit}


def _rounded(epsilon: float) -> float:
    """Down, so that the figure can be typed."""
    return float(Context(4, ROUND_FLOOR).create_decimal(repr(epsilon)))


COMMANDS = {"create": create, "show": show}
