"""Examples that need no privacy: the classes' names, and the rows of a file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from refimpl.dispatch import Array
from refimpl.io.data import DEFAULT_LABEL, Data, Request
from refimpl.io.files import shards
from refimpl.io.labels import labels_among
from refimpl.io.shards import read_shards
from refimpl.spelling import number

DESCRIPTION = "description"
Embed = Callable[[list[str]], Array]


def name_texts(classes: Array) -> dict[int, str]:
    """The text of each class's name, by its position. A number says nothing of its class."""
    texts = (" ".join(str(name).replace("_", " ").split()) for name in classes.tolist())
    return {
        at: text
        for at, text in enumerate(texts)
        if text and not text.isdigit() and number(text) is None
    }


def read_examples(
    path: Path, request: Request, like: Data | None, classes: Array | None, embed: Embed
) -> tuple[Array, Array]:
    """The rows and labels of a file with the columns that `request` found in the data, `like`.

    It needs no groups. Its text may be called "description", and a row with none is left out.
    """
    columns = (
        None if like is None else like.feature_names or (like.vector_name and (like.vector_name,))
    )
    request = replace(
        request,
        group=None,
        features=columns or request.features,
        remembered=True,
        usual_label=request.label or DEFAULT_LABEL,
        ignore=(),
        ignore_if_present=(*request.ignore, *filter(None, [request.group])),
        for_fit=False,
    )
    try:
        batches = list(read_shards(shards(path), request))
    except ValueError as error:
        if request.text is None or f"no column {request.text!r}" not in str(error):
            raise
        try:
            batches = list(read_shards(shards(path), replace(request, text=DESCRIPTION)))
        except ValueError as other:
            if f"no column {DESCRIPTION!r}" not in str(other):
                raise
            raise ValueError(
                f"{error}. Call its text {request.text!r} or {DESCRIPTION!r}"
            ) from None

    rows, labels = [], []
    for data in batches:
        y = data.labels if classes is None else labels_among(classes, data)
        if data.texts is None:
            rows.append(data.x)
            labels.append(y)
        elif kept := [row for row, text in enumerate(data.texts) if text.strip()]:
            rows.append(embed([data.texts[row] for row in kept]))
            labels.append(y[kept])
    if not rows:
        raise ValueError(f"{path} holds no examples")
    return np.concatenate(rows), np.concatenate(labels)
