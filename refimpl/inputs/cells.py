"""A table's raw cells, each read alone: a number, a category, or nothing.

A library infers a column's dtype from all of its rows, so one person can change it. `read_cell`
says what a cell is whatever its dtype, and the other readers here are shortcuts to its answers.
"""

import datetime
import enum
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from refimpl.dispatch import Array

_CELL = np.dtype([("number", "f8"), ("category", "u8")])
_NOTHING = math.nan, 0
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_SPELLED = re.compile(rf"{_NUMBER}|[-+]?inf(?:inity)?", re.IGNORECASE | re.ASCII)
_AMOUNT = re.compile(
    r"(?:[$€£¥](?=[-−]))?([-+−]?)[$€£¥]? ?([0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(\.[0-9]+)? ?[$€£¥%]?"
)
_DATE = re.compile(r"[0-9]{4}([-/])[0-9]{2}\1[0-9]{2}")
_YEAR, _DAY = "(?P<year>(?:19|20)[0-9]{2})", "(?P<day>[0-9]{1,2})"
_MONTH, _NAMED = "(?P<month>0?[1-9]|1[0-2])", "(?P<month>[a-z]{3})[a-z]*"
_OTHER_DATES = [
    re.compile(rf"{form}(?:,? [0-9]{{1,2}}:.*)?")
    for form in (
        rf"{_YEAR}[-/]{_MONTH}(?:[-/]{_DAY})?",
        rf"{_DAY}\.{_MONTH}\.{_YEAR}",
        rf"{_DAY}[- ]{_NAMED}[- ]{_YEAR}",
        rf"{_NAMED} (?:{_DAY},? )?{_YEAR}",
    )
]
_HAS_YEAR = re.compile(rf"\b{_YEAR}\b")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?:,? \d\d?:.*)?"
_NAME = rf"(?i:{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_EITHER_ORDER = rf"(?:\d\d?/\d\d?/\d\d(?:\d\d)?|\d\d?-\d\d?-(?:19|20)\d\d){_TIME}"
LIKE_A_DATE = (
    rf"{_EITHER_ORDER}|(?:\d\d?\.\d\d?\.(?:19|20)\d\d|\d\d?[- ]{_NAME}[- ]\d\d(?:\d\d)?"
    rf"|{_NAME} \d\d?, \d{{4}}){_TIME}"
)
_LIKE_A_DATE = re.compile(LIKE_A_DATE)
_MARK = 2**64 - 2**48  # is set in the hash of a date that is not read, so that it is quickly found
_CLOCK = re.compile(r"[0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?")
# Readers of CSV turn these into missing values, or leave them.
_EMPTY = {"", "nan", "-nan", "nat", "na", "n/a", "#n/a", "<na>", "null", "none"}
_TRUTHS = {"false": 0.0, "true": 1.0}
_IN_NUMBERS = np.isin(np.arange(256), list(b"0123456789.eE+-"))
_REMEMBERED = {str, int, float, bool, type(None), datetime.date}
_EPOCH = datetime.datetime(1970, 1, 1)
_TICK = datetime.timedelta(microseconds=1)


def read_cell(cell: Any) -> tuple[float, int]:
    """Its number or NaN, and its category's hash or 0. Times are seconds, from 1970 in UTC."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return float(_seconds(np.array([cell]))[0]), 0
    if isinstance(cell, Real | Decimal | np.bool_):
        try:
            return float(cell), 0
        except (OverflowError, ValueError):  # a huge integer, or a signalling NaN
            return (-math.inf if cell < 0 else math.inf, 0) if isinstance(cell, Real) else _NOTHING
    if isinstance(cell, datetime.timedelta):
        return cell // _TICK / 1e6, 0
    text = _text(cell)
    if (lower := text.lower()) in _EMPTY:
        return _NOTHING
    if lower in _TRUTHS:
        return _TRUTHS[lower], 0
    if _SPELLED.fullmatch(text):
        return float(text), 0
    if amount := _AMOUNT.fullmatch(text):
        return float("".join(amount.groups("")).replace(",", "").replace("−", "-")), 0
    if (seconds := _time(text)) is not None:
        return seconds, 0
    category = xxhash.xxh3_64_intdigest(text.encode(errors="replace")) or 1
    return math.nan, (category | _MARK) if _LIKE_A_DATE.fullmatch(text) else category


def doubtful_date(text: str) -> str | None:
    """Why it is not read, and the cure. Nor is 13/04/2024, or a sample could pass by luck."""
    if not _LIKE_A_DATE.fullmatch(text) or _time(text) is not None:
        return None
    is_either = re.fullmatch(_EITHER_ORDER, text)
    cause = "whose day or month may come first" if is_either else "in a form that is not read"
    return f"a date {cause}; write it as 2024-01-31"


def first_doubtful_date(values: Any, hashes: Array) -> tuple[int, str] | None:
    """Its row, and the cell with its doubt. The `hashes` are those of `read_column`."""
    marked = np.flatnonzero(hashes >= np.uint64(_MARK))
    for row in np.sort(marked[np.unique(hashes[marked], return_index=True)[1]]).tolist():
        if doubt := doubtful_date(text := _text(objects(values[row : row + 1])[0])):
            return row, f"{text[:40]!r}, {doubt}"
    return None


def _time(text: str) -> float | None:
    """A date that is not in ISO's form counts from its midnight."""
    iso = f"1970-01-01 {text}" if _CLOCK.fullmatch(text) else text
    if _DATE.match(iso):
        with suppress(ValueError):
            iso = iso.upper().replace("/", "-").replace("UTC", "Z").replace(" Z", "Z")
            time = datetime.datetime.fromisoformat(iso)
            since = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or 0 * _TICK)
            return since // _TICK / 1e6
    for form in _OTHER_DATES if _HAS_YEAR.search(text) else ():
        if date := form.fullmatch(text.lower()):
            with suppress(ValueError):
                month = date["month"]
                number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
                time = datetime.datetime(int(date["year"]), number, int(date["day"] or 1))
                return (time - _EPOCH).total_seconds()
    return None


def spelling(cell: Any) -> str:
    """One text for all the cells that are read as this one is."""
    number, category = read_cell(cell)
    if category:
        return _text(cell).encode(errors="replace").decode()
    return "" if math.isnan(number) else repr(number + 0.0).removesuffix(".0")


def keys(numbers: Any, hashes: Any) -> Array:
    """An integer for each cell, which is the same for cells that are read alike."""
    numbers = np.asarray(numbers, np.float64)
    bits = np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.uint64)
    return bits ^ np.asarray(hashes, np.uint64)


def read_column(values: Any) -> tuple[Array, Array | None]:
    """`read_cell` of each value. The hashes are None if the dtype allows no category."""
    if not isinstance(values, np.ndarray):
        return _read_arrow(values)
    if values.dtype.kind in "biuf":
        return values, None
    if values.dtype.kind in "mM":
        return _seconds(values), None
    remembered = lru_cache(maxsize=2**16, typed=True)(read_cell)

    def quickly(cell: Any) -> tuple[float, int]:
        # Other cells may be equal and yet be read apart, as is the hour that a clock repeats.
        return remembered(cell) if type(cell) in _REMEMBERED else read_cell(cell)

    cells = np.fromiter(map(quickly, values.tolist()), _CELL, len(values))
    return cells["number"], cells["category"].copy()


def _read_arrow(values: Any) -> tuple[Array, Array | None]:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = values.type, pa.types
    if types.is_dictionary(kind):
        entries = pa.concat_arrays([values.dictionary, pa.nulls(1, kind.value_type)])
        is_few = len(entries) < 64 and is_arrow_text(entries)  # quicker than Arrow's many calls
        numbers, hashes = read_column(objects(entries) if is_few else entries)
        places = values.indices.cast(pa.int64())
        places = (places.fill_null(-1) if places.null_count else places).to_numpy()
        return numbers[places], None if hashes is None else hashes[places]
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), None
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return _seconds(values.to_numpy(zero_copy_only=False)), None
    if not is_arrow_text(values):
        return read_column(objects(values))
    texts = values.cast(pa.large_string())
    if _IN_NUMBERS[np.frombuffer(texts.buffers()[2] or b"", np.uint8)[:64]].all():
        with suppress(pa.ArrowInvalid):  # Arrow takes no number that `read_cell` reads otherwise
            numbers = pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64())
            if not pc.any(pc.is_nan(numbers)).as_py():
                return numbers.to_numpy(zero_copy_only=False), None
    coded = texts.fill_null("").dictionary_encode()
    distinct, places = coded.dictionary, coded.indices.to_numpy()
    is_number = pc.match_substring_regex(distinct, f"^{_NUMBER}$")
    cells, plain = np.zeros(len(distinct), _CELL), is_number.to_numpy(zero_copy_only=False)
    cells["number"][plain] = distinct.filter(is_number).cast(pa.float64()).to_numpy()
    others = distinct.filter(pc.invert(is_number)).cast(pa.large_binary()).to_pylist()
    cells[~plain] = np.fromiter(map(read_cell, others), _CELL, len(others))
    return cells["number"][places], cells["category"][places]


def is_arrow_text(values: Any) -> bool:
    return str(values.type) in ("string", "large_string", "string_view")


def _seconds(times: Array) -> Array:
    ticks = times.astype(f"{times.dtype.kind}8[us]")
    return np.where(np.isnat(ticks), np.nan, ticks.astype(np.int64) / 1e6)


def _text(cell: Any) -> str:
    if isinstance(cell, enum.Enum):
        cell = cell.value
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    text = "" if cell is None or cell is np.ma.masked else str(cell)
    return unicodedata.normalize("NFC", text.strip())


def objects(values: Any) -> Array:
    return np.fromiter(values.to_pylist() if hasattr(values, "to_pylist") else values, object)
