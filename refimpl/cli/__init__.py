"""The `refimpl` command: one file a subcommand, and no maths."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from refimpl import BudgetExceededError, ConvergenceError, __version__
from refimpl.cli import (
    add,
    budget,
    check,
    demo,
    encoder,
    evaluate,
    export,
    forget,
    inspect,
    keygen,
    lookup,
    predict,
    selftest,
    train,
    vectors,
    verify,
)

_COMMANDS = {
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "inspect": inspect,
    "add": add,
    "forget": forget,
    "lookup": lookup,
    "keygen": keygen,
    "verify": verify,
    "export": export,
    "budget": budget,
    "encoder": encoder,
    "check": check,
    "selftest": selftest,
    "vectors": vectors,
    "demo": demo,
}
_REFUSALS = (
    OSError,
    ValueError,
    TypeError,
    ImportError,
    MemoryError,
    ConvergenceError,
    BudgetExceededError,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 on bad input or a failed check, 2 on bad usage."""
    parser = argparse.ArgumentParser(
        prog="refimpl",
        description="Privacy on embeddings: train privately, forget rows, encode on the client.",
    )
    parser.add_argument("--version", action="version", version=f"refimpl {__version__}")
    _add_commands(parser, _COMMANDS)
    args = parser.parse_args(argv)

    try:
        with warnings.catch_warnings():
            say_once = functools.cache(_say)  # not once for each shard and each pass
            warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
            status: int = args.run(args) or 0
        sys.stdout.flush()
    except argparse.ArgumentError as error:
        args.usage_error(str(error))
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    except _REFUSALS as error:
        if isinstance(error, OSError) and error.filename:
            _say(f"error: {error.filename}: {error.strerror}")
        else:
            _say(f"error: {str(error) or type(error).__name__}")
        return 1
    return status


def _add_commands(parser: argparse.ArgumentParser, modules: dict[str, ModuleType]) -> None:
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in modules.items():
        # An abbreviation that works today would break when a later flag shares it.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        if hasattr(module, "COMMANDS"):
            _add_commands(command, module.COMMANDS)
            continue
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.set_defaults(run=module.run, usage_error=command.error)


def _say(message: str) -> None:
    print(f"refimpl: {message}", file=sys.stderr)
