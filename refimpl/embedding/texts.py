"""Checking texts, and reading a long one in windows."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refimpl.dispatch import Array
from refimpl.embedding.models import Model

LONGEST = 1_000_000
"""Characters in a text."""
_SPACE = re.compile(r"\s")


class Window(NamedTuple):
    text: str
    tokens: Sequence[int]

    @property
    def size(self) -> int:
        return len(self.tokens)


def checked_texts(texts: Iterable[str], name: str = "text", allow_empty: bool = False) -> list[str]:
    # A string would be read as its characters, and a data frame as its column names.
    if isinstance(texts, str) or not isinstance(texts, Iterable) or getattr(texts, "ndim", 1) != 1:
        raise TypeError(f"the {name}s must be a list of strings, not a {type(texts).__name__}")
    if not (texts := list(texts)) and not allow_empty:
        raise ValueError(f"there is no {name}: the list is empty")
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} {i} must be a string, not a {type(text).__name__}")
    return [text.encode(errors="replace").decode() for text in texts]  # no lone surrogate tokenises


def filled(items: list[Any], model: Model) -> list[str]:
    """A missing text is an empty one, as an empty cell of a file is."""
    texts = checked_texts(["" if _is_missing(item) else item for item in items], allow_empty=True)
    for i, text in enumerate(texts):
        if len(text) > LONGEST and model.window < math.inf:
            raise ValueError(
                f"text {i} has {len(text):,} characters, over the limit of {LONGEST:,}; shorten it"
            )
    return texts


def _is_missing(item: Any) -> bool:
    is_nan = isinstance(item, float) and item != item
    return item is None or is_nan or type(item).__name__ == "NAType"


def windows(texts: list[str], model: Model) -> list[list[Window]]:
    """Each text, halved again and again until the model can read every part."""
    found = []
    for text, tokens in zip(texts, model.tokens(texts), strict=True):
        if len(tokens) < model.window or len(text) < 2:
            found.append([Window(text, tokens)])
            continue
        middle = len(text) // 2
        space = _SPACE.search(text, middle, middle + middle // 2)
        cut = space.start() if space else middle
        found.append([*itertools.chain(*windows([text[:cut], text[cut:]], model))])
    return found


def joined(rows: Array, parts: list[list[Window]]) -> Array:
    """For each text, the mean of its windows' rows by their tokens, with their mean norm."""
    starts = np.cumsum([0, *map(len, parts)])[:-1]
    result = rows[starts]
    for i, own in enumerate(parts):
        if len(own) > 1:
            vectors, sizes = rows[starts[i] : starts[i] + len(own)], [part.size for part in own]
            mean = np.average(vectors, 0, sizes)
            norm = np.average(np.linalg.norm(vectors, axis=1), 0, sizes)
            result[i] = mean * (norm / (np.sqrt(np.sum(mean**2)) or 1))
    return result
