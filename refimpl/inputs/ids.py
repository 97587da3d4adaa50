"""Who is one person: the one reading of groups and ids, for every fit, removal and file.

An id is an integer or a string, and is kept as it was given. `person` says which ids may be one
person's. A private fit protects those together, and a removal stops at them.
"""

import datetime
import enum
import math
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable, KeysView, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.dispatch import Array, to_host
from refimpl.inputs.containers import column_names
from refimpl.inputs.spelling import (
    as_text,
    is_missing,
    is_rounded,
    iso_time,
    lacks_digits,
    loosely,
    meaning,
)

Id = int | str

_BYTES = bytes | bytearray | memoryview
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")  # as grep leaves it
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_QUOTES = "\"'`=‘’“”"
_DATE = re.compile(r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}")
_NUMBER = re.compile(r"([-+]?[0-9]{1,400}(?:,[0-9]{3}){0,9})(?:[.,]([0-9]*))?(e[-+]?[0-9]{1,3})?")
_UUID = re.compile(r"(?:urn:uuid:|\{)?([-0-9a-f]{32,36})\}?|0x([0-9a-f]{24,32})")
_LEADING_ZEROS = re.compile(r"0(?<![0-9.]0)0*(?=[0-9])")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,3999}")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+")
# Not a hyphen, an @ or an inner dot, or the unknown c-99 would hold the id 99.
_BOUNDARY = re.compile(r"""\s+|[,;|:#=*•"'`<>()\[\]{}]|[.!?](?!\S)""")
_MOST_PIECES = 16
_PEOPLE = "user|customer|client|patient|person|account|member|employee|participant"
_ID_NAME = re.compile(
    r"(.+ )?(id|uid|uuid|guid)|id [a-z ]+|ids|groups|rowid|mrn|e ?mail( address)?"
    rf"|({_PEOPLE})( ?name)?"
    rf"|({_PEOPLE}|cust|acct|emp|subject) ?(id|key|hash|#|(no|nr|num)\.?|number)"
)
_KEYS = re.compile(r"key|no\.?|nr\.?")
_ROW_NUMBERS = re.compile(r"|#|unnamed: \d+|index level \d+|level 0|idx|index|row( ?(no|num\w*))?")


class InvalidId(TypeError, ValueError):
    """An id is of the wrong type, or is missing, or may have been rounded."""

    row = 0
    why = ""


def person(name: Id) -> Id:
    """A key that is equal for ids that may be one person's. It depends on this id alone.

    It ignores case, spaces, quotes, Unicode form, invisible marks, leading zeros, and how a
    number, a time, a UUID or bytes are written. An integer is its own key.
    """
    if not isinstance(name, str):
        return name
    if not (name.isascii() and name.isprintable()):
        name = _legible(name)
    text = name.lower().strip(_QUOTES + " ")
    if text[:1].isdigit() and _DATE.match(text):
        with suppress(ValueError, OverflowError):
            spelled = text.upper().replace("/", "-").removesuffix("UTC").strip()
            text = iso_time(datetime.datetime.fromisoformat(spelled)).lower()
    text = text.replace(" ", "")
    if len(text) >= 26 and (uuid := _UUID.fullmatch(text)):
        text = (uuid[1] or uuid[2]).replace("-", "").ljust(32, "0")  # bytes lose their last zeros
    text = text.removeprefix("0x")
    if text.isdecimal() and len(text) <= 400:
        return int(text)
    if number := _NUMBER.fullmatch(text):
        value = Decimal(f"{number[1].replace(',', '')}.{number[2] or 0}{number[3] or ''}")
        return int(value) if value == int(value) else repr(float(value))
    return _LEADING_ZEROS.sub("", text)


def _legible(name: str) -> str:
    raw = _COLOUR.sub("", name.rstrip("\0"))
    if 4 * len(name := _CONTROL.sub("", raw)) < 3 * len(raw):  # bytes that happen to be UTF-8
        return f"0x{raw.encode(errors='replace').hex()}"
    with suppress(UnicodeError):  # UTF-8 that was read as Windows-1252
        name = name.encode("cp1252").decode()
    return "".join(
        "-" if c == "−" or unicodedata.category(c) == "Pd" else str(unicodedata.decimal(c, c))
        for c in loosely(name)
    )


def aliases(names: Collection[Any], role: str = "groups") -> dict[Id, Id]:
    """For each id that looks like an earlier one, the first such. The ids are all of one kind.

    An id that is nobody's in particular is refused.
    """
    if not isinstance(next(iter(names), None), str):
        return {}
    first: dict[Id, Id] = {}
    found = {}
    for name in names:
        if why := fault(name):
            raise InvalidId(f"{role} holds {name!r}, which {why}")
        if (other := first.setdefault(person(name), name)) != name:
            found[name] = other
    return found


def fault(name: Id) -> str | None:
    """Why this id could be anyone's, and the cure."""
    if not isinstance(name, str):
        return None
    text = (name if name.isascii() else loosely(name)).strip(_QUOTES + " \t\r\n")
    if not text or is_missing(text):
        return (
            "marks a missing id; give each such row its own person's id, or leave it out (from a "
            "store, forget it). If it is a real id, spell it otherwise"
        )
    if is_rounded(text):
        return "is a float that may have lost its last digits; save the ids as integers or as text"
    return None


def as_stored(names: Iterable[Id], known: Collection[Id], exact: bool = False) -> list[Id]:
    """Ids as a model holds them: "7" finds 7, and unless `exact`, the only "7.0" or "+7".

    These are one value, which programs print in several ways. A name with a comma may be two ids,
    12.000 may be twelve thousand, and a rounded one anybody's, so those must match as they are.
    """

    def value(name: Id) -> str:
        text = str(name)
        if exact or (meant := meaning(text)) == text:
            return text
        is_unsure = "," in text or _THOUSANDS.fullmatch(text) or lacks_digits(text)
        return text if is_unsure or is_rounded(text) else meant

    if isinstance(next(iter(known)), int):
        return [
            int(text) if isinstance(name, str) and _INTEGER.fullmatch(text := value(name)) else name
            for name in names
        ]
    texts = list(map(str, names))
    found: dict[str, list[Id]] = {value(text): [] for text in texts if text not in known}
    for other in known if found else ():
        found.get(value(other), []).append(other)
    only = {meant: others[0] for meant, others in found.items() if len(others) == 1}
    return [text if text in known else only.get(value(text), text) for text in texts]


def parts(text: str) -> list[str]:
    """The ids that a text may hold, if it is really several, a line of a table, or a remark."""
    if _THOUSANDS.fullmatch(text):
        return [text.replace(".", "")]
    marks = list(_BOUNDARY.finditer(text))
    ends = [*(mark.start() for mark in marks), len(text)]
    found = dict.fromkeys(
        text[start:end]
        for first, start in enumerate((0, *(mark.end() for mark in marks)))
        for end in ends[first : first + _MOST_PIECES]
    )
    return [part for part in found if part.strip() and part != text]


def listed(names: Iterable[Id]) -> str:
    """Escaped, since two Unicode forms print alike."""
    shown = list(dict.fromkeys(names))
    return ", ".join(map(ascii, shown[:5])) + (f" and {len(shown) - 5} more" if shown[5:] else "")


def is_id_name(column: str) -> bool:
    """Whether a column with this name may say whose each row is."""
    return bool(_ID_NAME.fullmatch(_words(column)))


def is_key_name(column: str) -> bool:
    """Whether it may name each row, or its person."""
    return is_id_name(column) or bool(_KEYS.fullmatch(_words(column)))


def is_index_name(column: str) -> bool:
    """Whether someone could take its values for the ids of a store whose ids are row numbers."""
    return is_key_name(column) or bool(_ROW_NUMBERS.fullmatch(_words(column)))


@lru_cache(2**12)
def _words(column: str) -> str:
    return re.sub(r"(?<=[a-z])(?=I[dD]\b)|[-_\s]+|\.(?=.)", " ", column).casefold().strip()


def require_no_id_column(X: Any, role: str, otherwise: str) -> None:
    """For a call without `role`, which is "groups" or "ids": a table must not name its people."""
    where = [f"the column {name!r}" for name in column_names(X) or () if is_id_name(name)]
    if (index := _index(X)) is not None:
        where += [
            f"the index {name!r}"
            for name in index.names
            if isinstance(name, str) and is_id_name(name)
            if index.get_level_values(name).has_duplicates
        ]
    if where:
        raise ValueError(
            f"{where[0]} of X is named like an id, but there are no {role}; if it says whose each "
            f"row is, pass it as {role}= and not as a feature, and otherwise {otherwise}"
        )


def require_aligned(**columns: Any) -> None:
    """Rows are matched by position, so frames and series must have one index.

    To align them would be a guess: a series that was made from a list has an index too.
    """
    indexed = [(name, index) for name, c in columns.items() if (index := _index(c)) is not None]
    for name, index in indexed[1:]:
        first, wanted = indexed[0]
        if len(index) == len(wanted) and not index.equals(wanted):
            raise ValueError(
                f"the index of {name} is not that of {first}, so its values may be other rows'; "
                f"pass {name}.loc[{first}.index] to match by the index, or {name}.to_numpy() to "
                "match by position"
            )


def has_other_index(X: Any, y: Any, first: int = 0) -> bool:
    """Whether an index, or a column that is named like one, counts neither from 0 nor `first`."""
    columns = [np.asarray(X[name]) for name in column_names(X) or () if is_index_name(name)]
    return any(
        index.dtype.kind not in "iuf"
        or not any(np.array_equal(index, n + np.arange(len(index))) for n in {0, first})
        for index in (_index(X), _index(y), *columns)
        if index is not None
    )


def _index(data: Any) -> Any:
    return data.index if hasattr(data, "iloc") else None


def group_ids(groups: Any, first_row: int = 0) -> Array:
    """One column as a NumPy vector, in which each id keeps its exact value."""
    if hasattr(groups, "shape") or hasattr(groups, "__array__"):
        is_plain = is_array_api_obj(groups) and not np.ma.is_masked(groups)
        vector = to_host(groups) if is_plain else np.asanyarray(groups)
        if vector.ndim == 1 and not np.ma.is_masked(vector) and _is_exact(vector, groups):
            return vector
    elif isinstance(groups, str | _BYTES) or not isinstance(groups, Iterable):
        raise InvalidId(f"groups should be a 1d array, with an id a row, not {groups!r:.80}")
    names = of_one_kind(each_id(groups, "groups", first_row), "groups", first_row)
    vector = np.array(names)
    return np.array(names, dtype=object) if vector.dtype.kind == "f" else vector  # 2⁶³ and −1


def _is_exact(vector: Array, given: Any) -> bool:
    if vector.dtype.kind != "f":
        return vector.dtype.kind in "biuU"
    limit = 2 / (_precision(given) or math.ulp(1.0))
    return bool(np.all((np.abs(vector) < limit) & (vector == np.round(vector))))


def row_ids(ids: Any, x: Array) -> list[Id]:
    """An id for each row of `x`: the caller's, or the row's number."""
    if ids is None:
        return list(range(x.shape[0]))
    if len(names := each_id(ids)) != x.shape[0]:
        raise ValueError(f"mismatched shapes: X has {x.shape[0]} rows but ids has {len(names)}")
    return of_one_kind(names, "ids")


def request_ids(ids: Any, rows: float = math.inf) -> tuple[Id, ...]:
    """One id or several, in any order and without repeats. A mask of the `rows` is refused."""
    names = each_id(list(ids) if isinstance(ids, Set) else ids)
    if len(names) >= max(rows, 3) and set(names) <= {0, 1}:
        raise InvalidId("ids holds a 0 or a 1 for each row; for a mask, pass the ids it selects")
    return tuple(dict.fromkeys(names))


def of_one_kind(names: list[Id], role: str, first_row: int = 0) -> list[Id]:
    if len(set(map(type, names))) > 1:
        row = next(row for row, name in enumerate(names) if type(name) is not type(names[0]))
        raise InvalidId(
            f"{role} mixes strings and integers: row {first_row + row} is {names[row]!r:.80}"
        )
    return names


def each_id(ids: Any, role: str = "ids", first_row: int = 0) -> list[Id]:
    """One id, or a column or another iterable of them that has an order."""
    if isinstance(ids, Mapping | Set) and not isinstance(ids, KeysView):
        raise InvalidId(
            f"{role} is a {type(ids).__name__}, which does not list one id after another; pass a "
            "list or an array, in the order of the rows"
        )
    if len(shape := getattr(ids, "shape", ())) > 1:  # iterating a frame gives its column names
        if tuple(shape[1:]) != (1,):
            raise InvalidId(f"{role} must be one column, a 1d array, not of shape {tuple(shape)}")
        ids = ids.column(0) if hasattr(ids, "num_columns") else getattr(ids, "iloc", ids)[:, 0]
    values: list[Any]
    if isinstance(ids, str | _BYTES) or hasattr(ids, "as_py"):
        values = [ids]
    elif is_array_api_obj(ids):
        flat: Array = np.ravel(ids if isinstance(ids, np.ndarray | np.generic) else to_host(ids))
        values = list(flat) if flat.dtype.kind == "M" else flat.tolist()  # it makes times integers
    elif hasattr(ids, "to_pylist"):
        values = ids.to_pylist()
    elif hasattr(ids, "to_list"):
        values = ids.to_list()
    else:
        values = list(ids) if isinstance(ids, Iterable) else [ids]
    if (types := set(map(type, values))) <= {int, str}:
        return values
    eps = _precision(ids) if float in types else None
    return [_one_id(value, eps, role, row) for row, value in enumerate(values, first_row)]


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


def _one_id(value: Any, eps: float | None, role: str, row: int) -> Id:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool | np.timedelta64):
        return int(value)
    if hasattr(value, "as_py"):
        bits = getattr(value.type, "bit_width", 64) if type(value.as_py()) is float else 64
        return _one_id(value.as_py(), float(np.finfo(f"f{bits // 8}").eps), role, row)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, _BYTES):
        return as_text(bytes(value))
    if isinstance(value, datetime.date | np.datetime64):
        if str(value) != "NaT":
            return iso_time(value)
    elif getattr(value, "shape", None) == ():
        item = to_host(value).item()
        return _one_id(item, _precision(value) if isinstance(item, float) else None, role, row)
    why = f"is {value!r:.80}"
    if isinstance(value, bool):
        why += " (for a mask, pass the ids that it selects)"
    elif value is None or str(value) in ("nan", "NaN", "<NA>", "NaT"):
        why = "is missing"
    elif isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        # From 2/eps on, two integers round to one float.
        if isinstance(value, Decimal) or abs(value) < 2 / (eps or math.ulp(1.0)):
            return int(value)
        why += ", a float so large that it may have been rounded"
    why += "; an id must be an integer or a string"
    error = InvalidId(f"row {row} of {role} {why}")
    error.row, error.why = row, why
    raise error
