"""From a data file and flags to rows and labels."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.cli.output import wants_progress
from refimpl.dispatch import Array
from refimpl.io import load
from refimpl.io.data import Data, Request, listing
from refimpl.io.readers import is_npz, read_data
from refimpl.io.text import DEFAULT_EMBEDDER, embed
from refimpl.training.head import LinearClassifier


def load_classifier(args: argparse.Namespace) -> Any:
    model = load(args.model, backend=args.backend)
    if not isinstance(model, LinearClassifier):
        raise ValueError(f"{args.model} holds a {type(model).__name__}, not a classifier")
    return model


def rows_of(data: Data, embedder: str) -> Array:
    return data.x if data.texts is None else embed(data.texts, embedder, wants_progress())


def labels_among(classes: Array, data: Data, path: Path) -> Array:
    """The file's labels as members of `classes`. A CSV file's 3 is the class 3 or "3"."""
    assert data.labels is not None
    known = {str(name): name for name in classes.tolist()}
    if classes.dtype.kind == "f":
        known |= {str(int(name)): name for name in classes.tolist() if name.is_integer()}
    found = []
    for row, label in enumerate(data.labels.tolist()):
        spelling = str(label)
        if spelling not in known and isinstance(label, float) and label.is_integer():
            spelling = str(int(label))
        if spelling not in known:
            raise ValueError(
                f"{path}, {data.place(row)}: the label {label!r} is not in the classes "
                f"({listing([str(name) for name in classes.tolist()])})"
            )
        found.append(known[spelling])
    return np.array(found, dtype=classes.dtype)


def read_for_model(
    model: LinearClassifier, args: argparse.Namespace, label: str | None
) -> tuple[Array, Array | None]:
    """Read a file the way the model's training file was read, unless flags say otherwise."""
    columns = model._columns
    names = getattr(model, "feature_names_in_", None)
    request = Request(
        label=label,
        text=args.text or (None if is_npz(args.data) else columns.get("text")),
        features=None if names is None else tuple(names),
        ignore=tuple(args.ignore),
        ignore_if_present=tuple(
            columns[role] for role in ("label", "group", "id") if role in columns
        ),
    )
    data = read_data(args.data, request)
    labels = None if label is None else labels_among(model.classes_, data, args.data)
    x = rows_of(data, args.embedder or columns.get("embedder", DEFAULT_EMBEDDER))
    if x.shape[1] != model.n_features_in_:
        raise ValueError(
            f"{args.data} gives rows of width {x.shape[1]}, "
            f"but the model takes width {model.n_features_in_}"
        )
    # The reader has matched the names already.
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    return x, labels
