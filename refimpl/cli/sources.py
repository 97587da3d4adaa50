"""The flags that name a command's data, and opening that data and the model."""

import argparse
import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from refimpl.cli import output
from refimpl.cli.options import flag, path, repeated, switch
from refimpl.container import Contents
from refimpl.dispatch.devices import embedder_device
from refimpl.embedding import DEFAULT_EMBEDDER, Embedder
from refimpl.io import saved
from refimpl.io.selection import UNNAMED, Dialect, Selection
from refimpl.io.source import Source, request_for
from refimpl.linear.head import KINDS, Head

_DATA = (
    path(
        "data",
        "DATA",
        "CSV, TSV, Parquet, JSON Lines, .npy, .npz or safetensors, gzipped or not; "
        "or a folder or a quoted glob of shards",
    ),
    repeated("--features", "COL", "read only this column, or this matrix, beside any --text"),
    repeated("--text", "COL", "embed this column of text"),
    switch("--images", "DATA is a folder with a subfolder for each class, or lists images' paths"),
    flag("--embedder", "NAME", "the Hugging Face model or the folder for --text or --images"),
    repeated("--ignore", "COL", "a column that is not a feature"),
)


def add_data(parser: argparse.ArgumentParser) -> None:
    for add in (*_DATA, add_dialect):
        add(parser)


def add_label(parser: argparse.ArgumentParser) -> None:
    about = "the column of labels (y among arrays); or repeat it for columns of 0 and 1"
    flag("--label", "COL", about, action="append", default=[])(parser)
    about = "take the labels, groups and ids from this file, which is in the order of DATA"
    path("--labels", "FILE", about)(parser)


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


def request(args: argparse.Namespace, **more: Any) -> Selection:
    """A command that has no --label reads none."""
    if args.images and (args.text or args.features[1:]):
        raise argparse.ArgumentError(None, "--images takes no --text, and one --features at most")
    labels = tuple(dict.fromkeys(vars(args).get("label", [None])))
    return Selection(
        vars(args).get("target") or (*labels, UNNAMED)[0],
        tuple(dict.fromkeys(args.text)),
        features=tuple(args.features) or None,
        images=bool(args.images),
        label_columns=labels if labels[1:] else (),
        ignore=tuple(args.ignore),
        dialect=dialect(args),
        **more,
    )


def open_data(args: argparse.Namespace, request: Selection, **more: Any) -> Source:
    paths = [path for path in (args.data, getattr(args, "labels", None)) if path is not None]
    return Source(paths, request, **more)


def read_model(path: Path) -> Contents:
    if (contents := saved.read(path)).kind not in KINDS:
        raise ValueError(f"{path} holds a {contents.kind}, not a classifier or a regressor")
    return contents


def open_model(path: Path, backend: str | None = None) -> Any:
    return saved.from_contents(read_model(path), path, backend)


def saved_guarantee(contents: Contents, head: Head) -> dict[str, Any]:
    """As `output.guarantee`, with no estimator."""
    weights = contents.sections["config"].get("class_weight")
    return output.reported(saved.report_in(contents), weights, head.encoding)


def open_data_for(
    head: Head,
    args: argparse.Namespace,
    group: str | None = None,
    private: bool = False,
    verbatim_ids: bool = False,
    owner: str | None = None,
    **more: Any,
) -> Source:
    """`private` reads as strictly as a fit, so that no row decides how another is read."""
    # The reader matches the names itself.
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    wanted = request_for(head, request(args, group=group, owner=owner, verbatim_ids=verbatim_ids))
    more["names"] = head.encoding.schema.names if head.encoding else ()
    keep_sparse = more.get("for_store", False)
    return open_data(args, replace(wanted, for_fit=private, keep_sparse=keep_sparse), **more)


def embedder(args: argparse.Namespace, record: Any = None) -> Embedder:
    """As the flags ask for it, which with a model's `record` may name only a copy."""
    return Embedder(
        args.embedder,
        images=None if record else bool(args.images),
        record=record,
        device=embedder_device(args.backend, args.device),
        progress=output.wants_progress(),
    )


def embedder_for(head: Head, args: argparse.Namespace) -> Embedder | None:
    """Text for a model that was trained on vectors is embedded in floats, as they likely were."""
    if head.embedder:
        return embedder(args, head.embedder.record_)
    if args.images:
        return embedder(args)
    return embedder(args, args.embedder or DEFAULT_EMBEDDER) if args.text or args.embedder else None
