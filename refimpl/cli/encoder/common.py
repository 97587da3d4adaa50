"""What the encoder commands share."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from refimpl.cli.output import wants_progress
from refimpl.encoder.record import TASKS
from refimpl.io.corpus import DEFAULT_COLUMN
from refimpl.io.embedder import DEFAULT_EMBEDDER
from refimpl.io.files import shards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_column(parser)
    add(
        "--task",
        choices=TASKS,
        help="a sentence encoder or a causal language model; by default as its config says",
    )
    add("--device", default="cpu", help="a torch device; default: %(default)s")
    add("--seed", type=int, help="repeat a run")


def add_column(parser: argparse.ArgumentParser) -> None:
    column = f"the column of text in a table; default: {DEFAULT_COLUMN}"
    parser.add_argument("--column", metavar="COL", help=column)


def add_embedder(parser: argparse.ArgumentParser) -> None:
    model = f"a sentence-transformers model or folder; default: {DEFAULT_EMBEDDER}"
    parser.add_argument("--embedder", metavar="NAME", help=model)


def text_files(path: Path) -> list[Path]:
    """Those that no output may replace."""
    return [path, *shards(path, plain_text=True)]


def keywords(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The arguments that both functions take, and these others, from flags of the same names."""
    names += ("model", "task", "steps", "device", "seed")
    return {name: getattr(args, name) for name in names} | {"progress": wants_progress()}


def require(package: str, extra: str) -> None:
    """Name a missing package now, and not after minutes of work."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"this needs {package}; install refimpl with its [{extra}] extra")


def prepare_text_models() -> None:
    require("sentence_transformers", "text")
    from transformers.utils import logging

    logging.disable_progress_bar()
