"""Texts and images in place of rows, and the embedder that a model keeps for them."""

import copy
import os
from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl.embedding import Embedder, name_of
from refimpl.inputs.containers import is_foreign_array, is_list


def own_embedder(given: Any, progress: bool = False) -> Embedder | None:
    """From an estimator's `embedder`, a copy that a fit may change. It loads nothing."""
    if isinstance(given, str | os.PathLike):
        return Embedder(given, progress=progress)
    if not isinstance(given, Embedder | None):
        raise TypeError(
            f"embedder must be a refimpl.Embedder or a model's name, not a {type(given).__name__}"
        )
    return copy.copy(given)


def in_place_of(recorded: Embedder | None, given: Any) -> Embedder | None:
    """`given`, held to the record of a model's own embedder: other weights are refused."""
    if (other := own_embedder(given)) is None:
        return copy.copy(recorded)
    if recorded is None:
        raise ValueError("this model was trained on vectors, and records no embedder to replace")
    return other.set_params(record=recorded.record_, name=other.name or recorded.name)


def is_raw(x: Any) -> bool:
    """Whether `x` holds texts or images. Its first item tells, since a mix is refused anyway."""
    shape = getattr(x, "shape", None)
    if shape is not None and len(shape) > 2:
        return "uint8" in str(x.dtype)
    if is_foreign_array(x) or not (is_list(x) or hasattr(x, "__array__")):
        return False
    if shape is not None and len(shape) != 1:
        return shape[1:] == (1,) and is_raw(np.asarray(x)[:, 0])
    first = next(iter(x), ())
    first = first.as_py() if hasattr(first, "as_py") else first  # Arrow's scalars
    if isinstance(first, np.ndarray):
        return first.ndim > 1 and first.dtype == np.uint8
    is_missing = first is None or type(first).__name__ == "NAType"
    is_nan = isinstance(first, float) and first != first
    return is_missing or is_nan or isinstance(first, str | os.PathLike) or _is_picture(first)


def unmistakable(X: Any) -> Any:
    """For a model with an embedder. A list of images looks like a list of batches, and a list of
    batches whose first text is "42" like a list of rows.
    """
    if isinstance(X, str | os.PathLike) or _is_picture(X):
        raise TypeError("X must be a list or a column of texts or images; pass one as [X]")
    if not (isinstance(X, list | tuple) and X):
        return X
    if is_raw(X):
        return np.fromiter(X, object, len(X))
    has_batches = isinstance(X[0], tuple) and X[0] and is_raw(X[0][0])
    return (lambda: X) if has_batches else X


def stand_in(x: Any, embedder: Embedder | None) -> Any:
    """Rows of zeros for texts or images, so that all else is checked before they are embedded."""
    return np.zeros((len(x), 1), np.float32) if embedder is not None and is_raw(x) else x


def embedded(x: Any, embedder: Embedder | None) -> Any:
    """The vectors of texts or images, and any other rows as they are."""
    if embedder is None or not is_raw(x):
        return x
    vectors: Array = (embedder if hasattr(embedder, "record_") else embedder.fit(x))(x)
    return vectors


def fingerprint(x: Any) -> int:
    """Of a batch of texts or images, within this process."""
    items = x if is_list(x) or len(np.shape(x)) > 2 else np.asarray(x).ravel()
    return hash(tuple(map(_content, items)))


def require_record(embedder: Embedder | None, width: int) -> None:
    """A fit on ready vectors records its embedder too, which must give their width."""
    if embedder is None or embedder.record is not None:  # a model's own, which need not be at hand
        return
    if not hasattr(embedder, "record_"):
        embedder.fit()
    if (own := len(embedder.get_feature_names_out())) != width:
        raise ValueError(
            f"X has width {width}, but the embedder {name_of(embedder.record_)} gives {own}"
        )


def _content(item: Any) -> bytes | str:
    is_image = _is_picture(item) or len(getattr(item, "shape", ())) > 1
    return np.asarray(item).tobytes() if is_image else str(item)


def _is_picture(item: Any) -> bool:
    return hasattr(item, "getpixel")  # PIL's, without importing it
