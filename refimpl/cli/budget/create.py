"""Make a file that limits the total privacy cost of every command that is given it as --budget."""

import argparse
from pathlib import Path

from refimpl import Budget
from refimpl.accounting.charges import UNITS
from refimpl.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="PATH", help="the file, which must not exist")
    parser.add_argument(
        "--epsilon", type=float, required=True, help="the guarantee of all the fits together"
    )
    parser.add_argument("--delta", type=float, default=1e-5, help="default: %(default)s")
    parser.add_argument(
        "--unit",
        choices=UNITS,
        help="pay only for fits without, or only with, --group; default: as the first fit",
    )


def run(args: argparse.Namespace) -> None:
    budget = Budget.create(args.output, args.epsilon, args.delta, unit=args.unit)
    terms = {"epsilon": budget.epsilon, "delta": budget.delta, "unit": args.unit}
    output.show(args, {"budget": str(args.output), **terms})
