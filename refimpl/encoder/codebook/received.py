"""Recognising the codewords that a host received, as numbers, vectors or texts."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.dispatch import Array, constant, to_host
from refimpl.encoder.codebook.record import Codebook

_AMBIGUOUS = -1


def codeword_numbers(received: Any, codebook: Codebook) -> Array:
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
            raise ValueError(
                f"integers of shape {values.shape} could be vectors or codewords' numbers; pass "
                "vectors as floats, or numbers in a flat list"
            )
        if values.min() < 0 or values.max() >= size:
            raise ValueError(f"a codeword's number must be from 0 to {size - 1}")
        return values.ravel().astype(np.int64)
    if values.shape[-1:] != (width,) or not array_namespace(received).isdtype(
        received.dtype, "real floating"
    ):
        raise ValueError(
            f"received must hold integers, texts, or vectors of width {width}, "
            f"not {received.dtype} of shape {values.shape}"
        )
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
            raise ValueError(
                f"received item {place} matches several codewords; have the clients send numbers"
            )
        numbers.append(table[item])
    return np.array(numbers, np.int64)


def _keys(rows: Array) -> Iterable[bytes]:
    """In float32, which a vector keeps when it is widened or printed."""
    return (row.tobytes() for row in rows.astype(np.float32) + 0.0)
