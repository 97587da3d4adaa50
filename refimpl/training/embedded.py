"""What an embedder adds to a private fit: early checks, one embedding, and the classes' names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.dispatch import Array, ProcessGroup
from refimpl.embedding import Embedder
from refimpl.inputs import containers, labels, raw, tables
from refimpl.inputs.batches import Batch, CheckedBatches, is_stream
from refimpl.inputs.spelling import number
from refimpl.linear.head import Head
from refimpl.training.checkpoint import Checkpoint
from refimpl.training.public import PublicExamples, WithNames


def check_first(
    given: Batch, embedder: Embedder, classes: Array | None, may_read_twice: bool, **rules: Any
) -> None:
    """Embedding takes minutes, so look for bad labels and groups first, where `X` allows it."""
    X = given.x
    is_read_again = containers.is_list(X) or (may_read_twice and not isinstance(X, Iterator))
    if not (is_read_again if is_stream(X) else raw.is_raw(X) or tables.is_frame(X)):
        return

    def stand_in(x: Any, first_row: int) -> Any:
        if not tables.is_frame(x):
            return raw.stand_in(x, embedder)
        return np.zeros((len(next(iter(x.values()), ()) if isinstance(x, Mapping) else x), 1))

    for first_row, batch in CheckedBatches(*given, prepare=stand_in, **rules):
        if batch.x.shape[1] > 1:  # they are vectors already
            return
        if classes is not None and batch.y.ndim == 1:
            known = labels.classes_for(classes, batch.y.dtype.kind == "U")
            labels.class_indices(batch.y, known, first_row)


def rows_to_score(head: Head, given: Batch, **rules: Any) -> CheckedBatches:
    """A private evaluation's one pass, with texts, images and tables as the head's rows."""
    if head.embedder is not None:
        given = given._replace(x=raw.unmistakable(given.x))
        classes = None if head.multilabel else head.classes
        check_first(given, head.embedder, classes, False, call="private_score", **rules)
    return CheckedBatches(*given, call="private_score", prepare=head.rows, **rules)


def once(embedder: Embedder, keeps: bool) -> Callable[[Any, int], Any]:
    """For `CheckedBatches`. If it `keeps` a batch's vectors, later passes get them again.

    A batch that has changed is embedded anew, so that the fit sees the change and refuses it.
    """
    kept: dict[int, tuple[Array, int]] = {}

    def prepare(x: Any, first_row: int) -> Any:
        if not (keeps and raw.is_raw(x)):
            return raw.embedded(x, embedder)
        if first_row not in kept or kept[first_row][1] != raw.fingerprint(x):
            kept[first_row] = raw.embedded(x, embedder), raw.fingerprint(x)
        return kept[first_row][0]

    return prepare


def columns_once(embedder: Embedder, keeps: bool) -> Callable[[list[str]], Array]:
    """As `once`, for a table's columns of texts."""
    kept: dict[tuple[str, ...], Array] = {}

    def embed(texts: list[str]) -> Array:
        if (vectors := kept.get(key := tuple(texts))) is None:
            vectors = raw.embedded(texts, embedder)
            kept.update({key: vectors} if keeps else {})
        return vectors

    return embed


def share(embedder: Embedder, width: int | None, workers: ProcessGroup) -> None:
    """After the first pass, every worker has one record. One that had no rows takes another's.

    `width` is that of the rows, unless they are a table's.
    """
    records = workers.gather(getattr(embedder, "record_", None))
    with workers.together():
        if any(records) and not hasattr(embedder, "record_"):
            embedder.set_params(record=next(filter(None, records)))
        if width is not None:
            raw.require_record(embedder, width)
    record = embedder.record_
    workers.agree(embedder=record if isinstance(record, str) else {**record, "name": None})


def examples(
    public: PublicExamples | None,
    classes: Array | None,
    embedder: Embedder,
    checkpoint: Checkpoint | None,
    workers: ProcessGroup,
) -> PublicExamples | None:
    """The embedded names of `classes`, and then the caller's examples, unless those have names."""
    texts = {} if classes is None or (public and public.names) else _name_texts(classes)
    is_for_texts = isinstance(record := embedder.record_, str) or record["input"] == "texts"
    # A checkpoint goes on as it began.
    began = checkpoint is not None and checkpoint.recorded("id") is not None
    had_none = began and checkpoint is not None and not checkpoint.recorded("public_examples")
    if classes is not None and texts and is_for_texts and not workers.gather(had_none)[0]:
        with workers.together():
            public = _with_names(public, embedder(list(texts.values())), classes[list(texts)])
    if public is None or workers.size == 1:
        return public
    x = public.x
    return replace(public, x=workers.from_leader(lambda: x))  # devices may differ in the last bit


def _with_names(public: PublicExamples | None, x: Array, y: Array) -> PublicExamples:
    names = PublicExamples.of(WithNames(x, y))
    if public is None:
        return names
    if (width := public.x.shape[1]) != x.shape[1]:
        raise ValueError(
            f"the public examples have width {width}, but the embedder gives {x.shape[1]}"
        )
    return replace(
        public, x=np.concatenate([names.x, public.x]), y=np.append(y, public.y), names=len(y)
    )


def _name_texts(classes: Array) -> dict[int, str]:
    """The text of each class's name, by its position. A number says nothing of its class."""
    texts = (" ".join(str(name).replace("_", " ").split()) for name in classes.tolist())
    return {
        at: text
        for at, text in enumerate(texts)
        if text and not text.isdigit() and number(text) is None
    }
