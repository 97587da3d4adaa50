"""Train a private classifier on a data file, or with --removable one that can forget."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import PrivateClassifier, RemovableClassifier
from refimpl.cli import options, output, sources
from refimpl.dispatch import Array
from refimpl.io import store
from refimpl.io.data import Request
from refimpl.io.delimited import read_text
from refimpl.io.npz import DEFAULT_LABEL
from refimpl.io.readers import is_npz, read_data
from refimpl.io.text import DEFAULT_EMBEDDER
from refimpl.removal.objective import LOSSES
from refimpl.training.inputs import class_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data(parser)
    options.add_label(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="MODEL",
        required=True,
        help="the file or store to write",
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        metavar="LIST",
        help="the public class list: a,b,c or a b c, or a file with one a line; "
        "without it the list is read from the private labels, which leaks",
    )
    parser.add_argument(
        "--group", metavar="COL", help="protect all the rows that share a value of this column"
    )
    options.add_training(parser, default_epsilon=None)
    removal = parser.add_argument_group("removal")
    removal.add_argument(
        "--removable",
        action="store_true",
        help="make a store that keeps the rows and can forget them; it is not private for the "
        "rows that it keeps, and --epsilon, 1 by default, is that of each removal",
    )
    removal.add_argument(
        "--id", metavar="COL", help="the column of ids; default: row numbers from 0"
    )
    removal.add_argument("--loss", choices=LOSSES, help="default: logistic")
    removal.add_argument("--l2-reg", type=float, metavar="L", help="default: 1e-5")
    removal.add_argument("--radius", type=float, metavar="R", help="the noise grows with it")


def run(args: argparse.Namespace) -> None:
    model = _removable(args) if args.removable else _private(args)
    model._check_settings()
    if args.removable:
        store.check_vacant(args.output)
    else:
        output.check_writable(args.output, args.data)
    if args.label is None and not is_npz(args.data):
        raise ValueError("name the column of labels with --label")
    if args.embedder and not args.text:
        raise ValueError("--embedder needs --text, the column to embed")
    label, embedder = args.label or DEFAULT_LABEL, args.embedder or DEFAULT_EMBEDDER

    person = args.id if args.removable else args.group
    data = read_data(args.data, Request(label, args.text, person, ignore=tuple(args.ignore)))
    labels = data.labels
    if args.classes is not None:
        model.classes = _classes(args.classes, labels)
        labels = sources.labels_among(model.classes, data, args.data)
    model.fit(sources.rows_of(data, embedder), labels, data.groups)

    if data.feature_names is not None:
        model.feature_names_in_ = np.array(data.feature_names, dtype=object)
    columns = {"label": label, "group": args.group, "id": args.id, "text": args.text}
    columns["embedder"] = embedder if args.text else None
    model._columns = {role: name for role, name in columns.items() if name}
    if isinstance(model, RemovableClassifier):
        store.create(args.output, model)
    else:
        model.save(args.output)
    output.show(
        args, {"model": str(args.output), **output.guarantee(model), "backend": args.backend}
    )


def _private(args: argparse.Namespace) -> PrivateClassifier:
    _refuse(args, ("id", "loss", "l2_reg", "radius"), "needs --removable")
    if args.epsilon is None:
        raise argparse.ArgumentError(None, "the following arguments are required: --epsilon")
    return PrivateClassifier(
        **_given(args, ("epsilon", "delta", "method", "backend")),
        random_state=args.seed,
        progress=output.wants_progress(),
    )


def _removable(args: argparse.Namespace) -> RemovableClassifier:
    _refuse(args, ("group", "method"), "does not go with --removable")
    return RemovableClassifier(
        **_given(args, ("loss", "l2_reg", "epsilon", "delta", "radius", "backend")),
        random_state=args.seed,
    )


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _refuse(args: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    for name in _given(args, names):
        raise argparse.ArgumentError(None, f"--{name.replace('_', '-')} {why}")


def _classes(given: list[str], labels: Array) -> Array:
    """The list, as numbers if the file stores its labels as numbers."""
    if len(given) == 1 and os.path.isfile(given[0]):
        given = read_text(Path(given[0])).splitlines()
    elif len(given) == 1:
        if "," not in given[0]:
            raise ValueError(f"--classes {given[0]} is neither a file nor a list such as a,b,c")
        given = given[0].split(",")
    names = [name.strip() for name in given if name.strip()]
    if labels.dtype.kind not in "iuf":
        return class_list(names)
    try:
        return class_list([(float if labels.dtype.kind == "f" else int)(name) for name in names])
    except ValueError as error:
        raise ValueError(f"--classes does not suit the file's numeric labels: {error}") from error
