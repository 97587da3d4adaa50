"""Predicting a file's rows a batch at a time, with their ids, and abstaining where unsure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from refimpl.dispatch import Array, hand_over, load_backend
from refimpl.io.source import Source
from refimpl.linear.head import class_scores
from refimpl.removal import RemovableClassifier


@dataclass(frozen=True)
class Predicted:
    """A batch of rows. What was not asked for is None."""

    labels: list[Any]
    """None, which no class can be, where the model abstains."""
    probabilities: Array = None
    confidence: Array = None
    ids: pa.Array | None = None


def predicted(
    model: Any, source: Source, proba: bool, threshold: float | None, most_probabilities: int
) -> Iterator[Predicted]:
    """The model's weights move to its backend once, and not in the call for each batch."""
    backend = load_backend(model.backend)
    with backend.with_float64():
        model.coef_ = hand_over(model.coef_, backend)
        model.intercept_ = hand_over(model.intercept_, backend)
    size = max(1, most_probabilities // len(model.classes_))
    for batch in source.batches(model.classes_, model.n_features_in_):
        for start in range(0, len(batch.x), size):
            x = batch.x[start : start + size]
            labels, confidence = model.predict(x).tolist(), None
            probabilities = model.predict_proba(x) if proba else None
            if threshold is not None:
                confidence = _confidence(model, x, probabilities).astype(np.float64)
                sure = confidence >= threshold
                labels = [label if ok else None for label, ok in zip(labels, sure, strict=True)]
            ids = None if batch.groups is None else batch.groups[start : start + size]
            yield Predicted(labels, probabilities, confidence, ids)


def _confidence(model: Any, x: Array, probabilities: Array) -> Array:
    """The model's estimate of the probability that each row's likeliest class is right.

    Under squared loss the scores themselves estimate the probabilities. Their softmax is nearly
    flat: among 77 classes it gives 0.03 to a perfect prediction.
    """
    if isinstance(model, RemovableClassifier) and model.removal_report_.guarantee.loss == "squared":
        return np.clip(class_scores(model, x).max(axis=1), 0, 1)
    return (model.predict_proba(x) if probabilities is None else probabilities).max(axis=1)
