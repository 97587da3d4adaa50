"""A codebook, its file, and how a host recognises its codewords.

All of a codebook is public, and none of it is trusted: it may come from the host.
"""

import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from refimpl import limits
from refimpl.algorithms import codebook as response
from refimpl.container import Contents, reading
from refimpl.dispatch import Array, constant, to_host

KIND = "CodebookNoise"
_AMBIGUOUS = -1


@dataclass(frozen=True, eq=False, repr=False)
class Codebook:
    codewords: Array
    directions: Array
    """A row's nearest codewords are those whose directions have the highest product with it."""
    similarity_by_rank: Array | None
    """It sets k at any ε. A codebook of classes has none, and its k is 1."""
    built_for: float
    """The ε that its size suits. No draw reads it."""
    classes: Array | None = None
    texts: tuple[str, ...] | None = None
    embedder: str | None = None
    in_windows: bool = False
    """Whether a long text is read whole. Before format version 3 it was cut."""
    _latest_odds: dict[float, response.Odds] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        size, width = self.codewords.shape
        limits.check_width("the codebook", width)
        ranks, texts = self.similarity_by_rank, self.texts
        is_sound = {
            "codewords": size > 1 and _is_array(self.codewords, (size, width), "f4", "f8"),
            "directions": _is_array(self.directions, (size, width), "f4"),
            "similarity_by_rank": ranks is None or _is_array(ranks, (size,), "f8", most=1),
            "built_for": isinstance(self.built_for, float) and 0 < self.built_for < math.inf,
            "classes": self.classes is None or self.classes.shape == (size,),
            "texts": texts is None or (len(texts) == size and all(map(_is_text, texts))),
            "embedder": self.embedder is None or _is_text(self.embedder),
            "in_windows": isinstance(self.in_windows, bool),
        }
        if malformed := [name for name in is_sound if not is_sound[name]]:
            raise ValueError(f"malformed parts of a codebook: {', '.join(malformed)}")
        self.codewords.flags.writeable = False  # devices keep copies

    def odds(self, epsilon: float) -> response.Odds:
        if (odds := self._latest_odds.get(epsilon)) is None:
            ranks = self.similarity_by_rank
            k = 1 if ranks is None else response.best_k(ranks, epsilon)[0]
            self._latest_odds.clear()
            odds = self._latest_odds[epsilon] = response.odds_at(epsilon, len(self.codewords), k)
        return odds

    @cached_property
    def scorer(self) -> Array:
        """The directions as columns, scaled so that no finite row's score can overflow."""
        directions = self.directions.astype(np.float64)
        _, exponent = np.frexp(np.abs(directions).sum(axis=1).max())
        return np.ascontiguousarray(np.ldexp(directions, -exponent - 1).T, np.float32)

    def contents(self) -> Contents:
        tensors = {"codewords": self.codewords, "directions": self.directions}
        if self.similarity_by_rank is not None:
            tensors["similarity_by_rank"] = self.similarity_by_rank
        if self.texts is not None:  # the metadata has a limit on its size
            tensors["texts"] = np.frombuffer(json.dumps(self.texts).encode(), np.uint8)
        classes = None if self.classes is None else self.classes.tolist()
        config = {"built_for": self.built_for, "classes": classes, "embedder": self.embedder}
        return Contents(KIND, tensors, {"config": {**config, "in_windows": self.in_windows}})

    @classmethod
    def of(cls, contents: Contents) -> "Codebook":
        with reading(contents, KIND):
            tensors, config = contents.tensors, contents.sections["config"]
            texts = _json_list(tensors["texts"].tobytes()) if "texts" in tensors else None
            return cls(
                tensors["codewords"],
                tensors["directions"],
                tensors.get("similarity_by_rank"),
                config["built_for"],
                None if config["classes"] is None else _classes(config["classes"]),
                None if texts is None else tuple(texts),
                config["embedder"],
                config.get("in_windows", False),
            )


def _is_array(values: Array, shape: tuple[int, ...], *dtypes: str, most: float = math.inf) -> bool:
    fits = values.shape == shape and values.size and values.dtype in dtypes
    return bool(fits and np.isfinite(values).all() and np.abs(values).max() <= most)


def _is_text(value: Any) -> bool:
    """A lone surrogate could not be written, and so would fail only when it is chosen."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _json_list(data: bytes) -> list[Any]:
    try:
        values = json.loads(data)
    except RecursionError:
        values = None
    if not isinstance(values, list):
        raise ValueError("the texts must be a list")
    return values


def _classes(values: Any) -> Array:
    if not isinstance(values, list) or not (
        all(map(_is_text, values)) or all(isinstance(value, int | float) for value in values)
    ):
        raise ValueError("the classes must be a list of numbers, or of texts")
    classes = np.array(values)
    return classes if classes.tolist() == values else np.array(values, dtype=object)


def codeword_numbers(received: Any, codebook: Codebook) -> Array:
    """The number of each codeword that a host received, as a number, a vector or a text."""
    if isinstance(received, str):
        raise TypeError("received must be a list of texts, not one text")
    if not is_array_api_obj(received):
        items = received if hasattr(received, "__array__") else list(received)
        is_text = isinstance(items, list) and items and isinstance(items[0], str)
        received = np.asarray(items, dtype=object if is_text else None)
    values = to_host(received)
    if values.size == 0:
        raise ValueError("nothing was received, so there are no shares to estimate")
    size, width = codebook.codewords.shape
    if values.dtype.kind in "OUT":
        if codebook.texts is None:
            raise ValueError("this codebook has no texts; pass the codewords' numbers or vectors")
        return look_up(values.ravel().tolist(), zip(codebook.texts, range(size), strict=True))
    if values.dtype.kind in "iu":
        if values.ndim > 1 and values.shape[-1] == width:
            raise ValueError("these integers could be vectors; pass floats, or flatten the numbers")
        if values.min() < 0 or values.max() >= size:
            raise ValueError(f"a codeword's number must be from 0 to {size - 1}")
        return values.ravel().astype(np.int64)
    if values.dtype.kind != "f" or values.shape[-1:] != (width,):
        raise ValueError(f"received must hold integers, texts, or vectors of width {width}")
    known = _keys(to_host(constant(codebook.codewords, like=received)))
    return look_up(_keys(values.reshape(-1, width)), zip(known, range(size), strict=True))


def look_up(items: Iterable[Hashable], spellings: Iterable[tuple[Hashable, int]]) -> Array:
    """A guess at the nearest codeword would bias the estimates, so only an exact match will do."""
    table: dict[Hashable, int] = {}
    for spelling, number in spellings:
        table[spelling] = number if table.get(spelling, number) == number else _AMBIGUOUS
    numbers = []
    for place, item in enumerate(items):
        if item not in table:
            shown = f", {item!r:.80}," if isinstance(item, str) else ""
            raise ValueError(
                f"received item {place}{shown} is not a codeword of this codebook; count what the "
                "clients sent with the same codebook, unrounded and before any post-processor"
            )
        if table[item] == _AMBIGUOUS:
            raise ValueError(f"received item {place} matches several codewords; send their numbers")
        numbers.append(table[item])
    return np.array(numbers, np.int64)


def _keys(rows: Array) -> Iterable[bytes]:
    """In float32, which a vector keeps when it is widened or printed."""
    return (row.tobytes() for row in rows.astype(np.float32) + 0.0)
