"""How a command declares its flags, and the flags that several share."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import refimpl
from refimpl.dispatch import BACKEND_NAMES

Flags = Callable[[Any], object]
"""Adds some flags to a parser, or to one of its groups."""
Run = Callable[[argparse.Namespace], int | None]


class Command(NamedTuple):
    """`run` may return an exit status. In a group, its docstring is the help."""

    add_arguments: Flags
    run: Run


def command(*flags: Flags) -> Callable[[Run], Command]:
    return lambda run: Command(lambda parser: _add(flags, parser), run)


def flag(names: str, metavar: str | None, about: str, **more: Any) -> Flags:
    return lambda parser: parser.add_argument(*names.split(), metavar=metavar, help=about, **more)


def path(names: str, metavar: str, about: str, **more: Any) -> Flags:
    return flag(names, metavar, about, type=Path, **more)


def repeated(name: str, metavar: str, about: str, **more: Any) -> Flags:
    return flag(name, metavar, f"{about}; repeat for more", action="append", default=[], **more)


def switch(name: str, about: str) -> Flags:
    return lambda parser: parser.add_argument(name, action="store_true", default=None, help=about)


def section(title: str, *flags: Flags) -> Flags:
    return lambda parser: _add(flags, parser.add_argument_group(title))


def one_of(*flags: Flags) -> Flags:
    return lambda parser: _add(flags, parser.add_mutually_exclusive_group())


def _add(flags: tuple[Flags, ...], parser: Any) -> None:
    for add in flags:
        add(parser)


def probability(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a probability from 0 to 1, such as 0.8")


BACKEND = flag("--backend", None, "default: numpy", choices=BACKEND_NAMES, default="numpy")
BUDGET = path("--budget", "PATH", "pay from this `refimpl budget create` file")
DEVICE = flag("--device", None, "such as cuda or cuda:1; default: the backend's own")
MODEL = path("model", "MODEL", "a model file or a store")
SEED = flag("--seed", None, "repeat a run; whoever knows the seed can subtract the noise", type=int)
SIGN = path("--sign", "KEY", "sign the certificate with this `keygen` file")


def budget(args: argparse.Namespace, paying_for: Path) -> "refimpl.Budget | None":
    return None if args.budget is None else refimpl.Budget.open(args.budget, name=str(paying_for))


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if vars(args).get(name) not in (None, [])}


def refuse(args: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    for name in given(args, names):
        raise argparse.ArgumentError(None, f"--{name.replace('_', '-')} {why}")
