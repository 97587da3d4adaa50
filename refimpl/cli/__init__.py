"""The `refimpl` command. Each subcommand parses its flags, calls the library, and prints.

This file imports nothing heavy, so that a Ctrl-C during the slow imports is handled too.
"""

import argparse
import errno
import functools
import importlib
import io
import itertools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

import refimpl
from refimpl.cli.output import note

_COMMANDS = {
    "train": {
        "train": "Train a private model on a file, a folder of images or a store, or with "
        "--removable a classifier that can forget.",
        "demo": "Train and test on scikit-learn's digits, offline, by default at epsilon 1.",
    },
    "predict": {
        "predict": "Print a model's answer for each row of a data file, or each image.",
    },
    "evaluate": {
        "evaluate": "Measure a model on a labelled file. Only with --epsilon are the figures "
        "private for it.",
    },
    "inspect": {
        "inspect": "Show a model's guarantee and the releases or the ledger behind it, or explain "
        "it in words.",
    },
    "verify": {
        "verify": "Check a store against its rows, or an export or a private model against signed "
        "certificates.",
    },
    "store": {
        "add": "Put new rows into a store and its model, and print the certificate.",
        "forget": "Take rows out of a store and its model, and print the certificate.",
    },
    "lookup": {
        "lookup": "Show what a store holds of one id, and what has been published about it.",
        "export": "Write a model to a file with no rows and no ids, for refimpl or for any ONNX "
        "runtime.",
    },
    "keygen": {
        "keygen": "Make a key that signs certificates, and the public key that checks them."
    },
    "check": {
        "check": "Test an implementation against a subject's properties.",
        "selftest": "Run refimpl's own property tests on a backend and a device of this machine.",
        "vectors": "Write test vectors for other languages, as JSON and safetensors.",
    },
    "budget": {
        "budget": "Create a privacy budget that processes share, or show what it has paid for.",
    },
    "encoder": {
        "encoder": "Protect a client's text: send it through a codebook, train an encoder, or "
        "audit the leak.",
    },
}
"""Each module's commands, so that the help imports none. A group's module has `COMMANDS`."""
_REFUSALS = (OSError, ValueError, TypeError, OverflowError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 1 on bad input or a failed check, 2 on bad usage, 3 on an inconclusive check."""
    # Python makes a closed stream None, and would then print errors among the results.
    with redirect_stdout(sys.stdout or _Closed()), redirect_stderr(sys.stderr or io.StringIO()):
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        except BrokenPipeError as error:  # a reader such as `head` has seen enough
            return _failed(141, error)
        except _Terminated as error:
            status = _failed(128 + error.args[0], error, "terminated")
            signal.raise_signal(error.args[0])  # so that the parent sees how it ended
            return status
        except KeyboardInterrupt as error:
            return _failed(130, error, "interrupted")
        except Exception as error:
            is_refusal = isinstance(error, _REFUSALS)  # first, since naming the others imports them
            if not is_refusal and not isinstance(
                error, refimpl.BudgetExceededError | refimpl.ConvergenceError
            ):
                raise
            if isinstance(error, OSError) and error.filename:
                return _failed(1, error, f"error: {error.filename}: {error.strerror}")
            return _failed(1, error, f"error: {str(error) or type(error).__name__}")


def _run(words: Sequence[str]) -> int:
    from refimpl import protected

    protected.refuse_key_text(*words)
    # Before argparse, which would repeat the rest of a key that the shell has split.
    for flag, value in itertools.pairwise(words):
        if flag == "--sign" and not os.path.exists(value):
            raise ValueError("--sign takes the name of a key's file, and there is no such file")
    args = _parser(next((word for word in words if word[:1] != "-"), "")).parse_args(words)

    from refimpl.accounting.charges import noting_charges

    try:
        with warnings.catch_warnings(), _unwinding_on_signals(), noting_charges():
            say_once = functools.cache(note)  # not once for each shard and each pass
            warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
            status: int = args.run(args) or 0
            sys.stdout.flush()
    except argparse.ArgumentError as error:
        args.usage_error(str(error))
    return status


def _parser(first_word: str) -> argparse.ArgumentParser:
    """It imports only the command that is asked for."""
    parser = argparse.ArgumentParser(
        prog="refimpl",
        description="Privacy on embeddings: train privately, forget rows, encode on the client.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for file, summaries in _COMMANDS.items():
        for name, about in summaries.items():
            own = _subparser(commands, name, about)
            if name != first_word:
                continue
            module = importlib.import_module(f"refimpl.cli.{file}")
            if not hasattr(module, "COMMANDS"):
                _attach(own, getattr(module, name))
                continue
            members = own.add_subparsers(dest="command", required=True)
            for member, command in module.COMMANDS.items():
                _attach(_subparser(members, member, command.run.__doc__), command)
    return parser


def _subparser(commands: Any, name: str, about: str) -> Any:
    # An abbreviation that works today would break when a later flag shares it.
    return commands.add_parser(name, help=about, description=about, allow_abbrev=False)


def _attach(parser: argparse.ArgumentParser, command: Any) -> None:
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.set_defaults(run=command.run, usage_error=parser.error)


class _Version(argparse.Action):
    """argparse's own would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"refimpl {refimpl.__version__}")
        parser.exit()


class _Closed(io.StringIO):
    def write(self, text: str) -> int:
        raise OSError(errno.EBADF, "standard output is closed")

    def writable(self) -> bool:
        return False


class _Terminated(KeyboardInterrupt):
    """Its argument is the signal's number."""


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default they end Python at once: no file is removed, and no charge is reported."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one need not wait
        raise _Terminated(number)

    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:  # and not, say, ignored by nohup
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _failed(status: int, error: BaseException, *lines: str) -> int:
    try:
        sys.stdout.flush()
    except OSError:  # Python would fail on the same buffer at exit, and replace the exit status
        with suppress(OSError), open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), sys.stdout.fileno())
    for line in (*lines, *(f"note: {text}" for text in getattr(error, "__notes__", ()))):
        note(line)
    return status
