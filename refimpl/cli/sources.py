"""The flags that name a command's data, and opening that data and the model."""

import argparse
import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from refimpl.cli import output
from refimpl.dispatch.devices import embedder_device
from refimpl.io.embedder import DEFAULT_EMBEDDER, Embedder
from refimpl.io.saved import load
from refimpl.io.selection import Dialect, Selection
from refimpl.io.source import Source, request_for
from refimpl.linear.head import LinearClassifier, file_columns, is_multilabel


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="CSV, TSV, Parquet, JSON Lines, .npy, .npz or safetensors, gzipped or not; "
        "or a folder or a quoted glob of shards",
    )
    parser.add_argument(
        "--features",
        metavar="COL",
        action="append",
        default=[],
        help="the column of vectors, or the matrix; or repeat for columns of numbers",
    )
    parser.add_argument("--text", metavar="COL", help="embed this column of text")
    parser.add_argument(
        "--embedder", metavar="NAME", help="the sentence-transformers model or folder for --text"
    )
    parser.add_argument(
        "--ignore",
        metavar="COL",
        action="append",
        default=[],
        help="a column that is not a feature; repeat for more",
    )
    add_dialect(parser)


def add_label(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", metavar="COL", help="the column of labels (y among arrays)")
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="take the labels, groups and ids from this file, which is in the order of DATA",
    )


def add_dialect(parser: argparse.ArgumentParser) -> None:
    """The flags that a reader's errors name, for every command that reads a text file."""
    add = parser.add_argument_group("text files").add_argument
    add(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="of files with no byte-order mark, such as cp1252; default: UTF-8",
    )
    add(
        "--separator",
        type=_separator,
        metavar="CHAR",
        help="between a table's cells, or the word tab; default: the header's",
    )
    add(
        "--header-line",
        type=_line_number,
        metavar="N",
        help="the header's line, from 1; all above it is a title",
    )
    add("--decimal-comma", action="store_true", help="1,234 is a number between 1 and 2")
    add(
        "--backslash-quotes",
        action="store_true",
        help="a quote in a cell has a backslash before it, as Spark writes CSV",
    )


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding such as cp1252") from None
    return name


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character such as ';'")
    return text


def _line_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a line's number, from 1")
    return int(text)


def dialect(args: argparse.Namespace) -> Dialect:
    return Dialect(**{f.name: vars(args)[f.name] for f in fields(Dialect) if f.name in args})


def request(args: argparse.Namespace, label: str | None, **more: Any) -> Selection:
    features = tuple(args.features) or None
    ignore = tuple(args.ignore)
    return Selection(
        label, args.text, features=features, ignore=ignore, dialect=dialect(args), **more
    )


def open_data(args: argparse.Namespace, request: Selection, embedder: str, **more: Any) -> Source:
    def load_embedder() -> Embedder:
        device = embedder_device(args.backend, args.device)
        return Embedder(embedder, output.wants_progress(), device)

    paths = [path for path in (args.data, getattr(args, "labels", None)) if path is not None]
    return Source(paths, request, load_embedder, **more)


def open_classifier(path: Path, backend: str | None = None) -> Any:
    model = load(path, backend=backend)
    if not isinstance(model, LinearClassifier):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a classifier")
    return model


def open_model(args: argparse.Namespace) -> Any:
    model = open_classifier(args.model, args.backend)
    if is_multilabel(model):
        raise ValueError(
            f"{args.model} gives several labels a row, but the command line serves one; "
            "open it in Python with refimpl.load"
        )
    return model


def open_data_for(
    model: LinearClassifier,
    args: argparse.Namespace,
    label: str | None,
    group: str | None = None,
    private: bool = False,
    verbatim_ids: bool = False,
    **more: Any,
) -> Source:
    """`private` reads as strictly as a fit, so that no row decides how another is read."""
    # The reader matches the names itself.
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    wanted = request_for(model, request(args, label, group=group, verbatim_ids=verbatim_ids))
    return open_data(args, replace(wanted, for_fit=private), embedder_for(model, args), **more)


def embedder_for(model: LinearClassifier, args: argparse.Namespace) -> str:
    usual = file_columns(model).get("embedder")
    embedder: str = args.embedder or usual or DEFAULT_EMBEDDER
    if usual and Path(embedder).name.casefold() != Path(usual).name.casefold():
        raise ValueError(
            f"the model's rows were embedded by {usual}, and another embedder's vectors would mean "
            f"nothing to it; if {embedder} is a copy, name its folder, or a link to it, "
            f"{Path(usual).name}"
        )
    return embedder
