"""Results go to standard output or a file; progress and warnings go to standard error."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import refimpl


def show(args: argparse.Namespace, facts: dict[str, Any], done: str = "") -> None:
    """Call this after the work, which is `done` or is the writing of the command's output."""
    try:
        if args.json:
            print(json.dumps(facts))
        else:
            _columns([(name.replace("_", " "), value) for name, value in facts.items()])
        sys.stdout.flush()  # to fail here, and not when the buffer is emptied
    except BaseException:
        if done or vars(args).get("output"):  # a second fit would spend ε again
            note(f"{done or f'{args.output} was written'}, but the summary could not be printed")
        raise


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """After a blank line, if there are any rows."""
    if rows := list(rows):
        say("")
        _columns([header, *rows])


def note(message: str) -> None:
    """On standard error, without hiding the failure that it explains."""
    with suppress(OSError, ValueError):
        print(f"refimpl: {message}", file=sys.stderr, flush=True)


def say(text: str) -> None:
    """The work is done by now, so a narrow terminal encoding must not make it look failed."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def guarantee(model: Any) -> dict[str, Any]:
    if hasattr(model, "removal_report_"):
        return reported(model.removal_report_)
    return reported(model.privacy_report_, getattr(model, "class_weight", None), model.encoding_)


def reported(report: Any, class_weight: Any = None, encoding: Any = None) -> dict[str, Any]:
    """A private model's report leaves out its class weights, and whether it takes a table."""
    if terms := getattr(report, "guarantee", None):
        # Its ε must not be taken for differential privacy of the retained rows.
        facts = {"guarantee": "removal only", **vars(terms), "scope": None}
        facts["class_weight"] = dict(report.class_weight) or None
        facts["covers_later_models"] = terms.covers_later_models
    else:
        epsilons = ["epsilon", "total_epsilon"] if report.start_sha256 else ["epsilon"]
        names = ["method", *epsilons, "delta", "unit", "seeded"]
        names += ["classes_public", "public_examples"] * (report.method != "regression")
        facts = {name: getattr(report, name) for name in (*names, "start_sha256", "backend")}
        facts["class_weight"] = (
            dict(class_weight) if isinstance(class_weight, list) else class_weight
        ) or None
        facts["encoding_share"] = encoding and report.encoding_share
    return {name: value for name, value in facts.items() if value is not None}


def exact(figures: dict[str, Any]) -> dict[str, Any]:
    """The ε that is printed beside them covers the model, and not these figures."""
    main = next(iter(figures))
    note = f"the {main} is exact, and not private for the evaluated rows"
    return {**figures, f"{main}_private": False, "note": note}


def local_guarantee(trained_for: Any, delta: float = 1e-5) -> dict[str, Any]:
    epsilon = refimpl.NoiseLayer(trained_for.sigma, trained_for.max_norm).epsilon(delta)
    return {**vars(trained_for), "token_epsilon": epsilon, "delta": delta}


def wants_progress() -> bool:
    return sys.stderr.isatty()


def _columns(rows: Sequence[Sequence[Any]]) -> None:
    cells = [[*map(_plain, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip())


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "none"
    if isinstance(value, dict):
        return ", ".join(f"{printable(key)}={_plain(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(printable, value))
    return f"{value:.6g}" if isinstance(value, float) else printable(value)


def printable(value: Any) -> str:
    """A name from someone else's file must not forge a line, or command the terminal."""
    return str(value) if str(value).isprintable() else repr(str(value))
