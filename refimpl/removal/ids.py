"""From the ids that people have to integers and strings, which a ledger can hold."""

import datetime
import math
import numbers
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.data.names import plain
from refimpl.dispatch import Array, to_host
from refimpl.spelling import as_text, is_rounded, meaning

Id = int | str
WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,3999})(?:\.0+)?")
"""An integer as a table spells it, even from a column of floats. 007 is not 7."""
_BYTES = bytes | bytearray | memoryview


class InvalidId(TypeError, ValueError):
    """An id is of the wrong type, or is missing, or may have been rounded."""


def row_ids(ids: Any, x: Array) -> list[Id]:
    """An id for each row of `x`: the caller's, or the row's number."""
    if ids is None:
        return list(range(x.shape[0]))
    names = each_id(ids)
    if len(names) != x.shape[0]:
        raise ValueError(f"mismatched shapes: X has {x.shape[0]} rows but ids has {len(names)}")
    for row, name in enumerate(names):
        if isinstance(name, str) != isinstance(names[0], str):
            raise ValueError(f"ids mixes strings and integers: row {row} is {name!r}")
    return names


def request_ids(ids: Any) -> tuple[Id, ...]:
    """One id or several, without repeats."""
    return tuple(dict.fromkeys(each_id(ids)))


def as_stored(names: list[str], known: Collection[Id]) -> list[Id]:
    """Typed ids as a model holds them: 7 finds 7.0 or +7, if no other id means the same.

    A name with a comma may be two ids, and a rounded one anybody's, so those must match exactly.
    """

    def key(name: str) -> str:
        if whole := WHOLE_NUMBER.fullmatch(name):
            return whole[1]
        return name if "," in name or is_rounded(name) else meaning(name)

    if isinstance(next(iter(known)), int):
        return [int(key(name)) if WHOLE_NUMBER.fullmatch(key(name)) else name for name in names]
    found: dict[str, list[Id]] = {key(name): [] for name in names if name not in known}
    for other in known if found else ():
        found.get(key(str(other)), []).append(other)
    only = {meant: others[0] for meant, others in found.items() if len(others) == 1}
    return [name if name in known else only.get(key(name), name) for name in names]


def each_id(ids: Any) -> list[Id]:
    """One id, or a column or another iterable of them."""
    if isinstance(ids, str | _BYTES) or hasattr(ids, "as_py"):
        return [_one_id(ids, 0, None)]
    if len(shape := getattr(ids, "shape", ())) > 1:  # iterating a frame gives its column names
        if tuple(shape[1:]) != (1,):
            raise InvalidId(f"ids must be one column, not of shape {tuple(shape)}")
        ids = _only_column(ids)
    values: list[Any]
    if is_array_api_obj(ids):
        flat: Array = np.ravel(ids if isinstance(ids, np.ndarray | np.generic) else to_host(ids))
        values = list(flat) if flat.dtype.kind == "M" else flat.tolist()  # it makes times integers
    elif hasattr(ids, "to_pylist"):
        values = ids.to_pylist()
    else:
        values = list(ids) if isinstance(ids, Iterable) else [ids]
    eps = _precision(ids) if any(type(value) is float for value in values) else None
    return [
        value if type(value) in (int, str) else _one_id(value, row, eps)
        for row, value in enumerate(values)
    ]


def _only_column(table: Any) -> Any:
    if hasattr(table, "iloc"):
        return table.iloc[:, 0]
    return table.column(0) if hasattr(table, "column") else table[:, 0]


def _precision(values: Any) -> float | None:
    """The eps of the floats that a container stores, which it hands out as wider ones."""
    if isinstance(values, list | tuple):
        return None
    if not is_array_api_obj(values):
        values = np.asarray(values)
    if isinstance(values, np.ndarray | np.generic):
        if values.dtype.name == "bfloat16":  # not NumPy's own, so `finfo` refuses it
            return 2.0**-7
        dtype: Any = values.dtype
        return float(np.finfo(dtype).eps) if dtype.kind == "f" else None
    return float(array_namespace(values).finfo(values.dtype).eps)


def _one_id(value: Any, row: int, eps: float | None) -> Id:
    if hasattr(value, "as_py"):
        bits = getattr(value.type, "bit_width", 64) if type(value.as_py()) is float else 64
        value, eps = value.as_py(), float(np.finfo(f"f{bits // 8}").eps)
    elif getattr(value, "shape", None) == () and not isinstance(value, np.datetime64):
        scalar, value = value, to_host(value).item()
        eps = _precision(scalar) if isinstance(value, float) else None
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, _BYTES):
        return as_text(bytes(value))
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, datetime.date | np.datetime64) and str(value) != "NaT":
        return str(plain("ids", np.array([value], dtype=object))[0])
    why = f"is {value!r}"
    if isinstance(value, bool):
        why += " (for a mask, pass the ids that it selects)"
    elif value is None or str(value) in ("nan", "NaN", "<NA>", "NaT"):
        why = "is missing"
    elif isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        # From 2/eps on, two integers round to one float.
        if isinstance(value, Decimal) or abs(value) < 2 / (eps or math.ulp(1.0)):
            return int(value)
        why += ", a float so large that it may have been rounded"
    raise InvalidId(f"row {row} of ids {why}; an id must be an integer or a string")
