"""A table's columns of numbers and categories, for the model to read each cell alone.

Here a decimal comma becomes a point, and a cell that the model would misread is refused. A cell's
value follows from that cell, the flags and the header: 1,234 is in the thousands where commas part
the cells, and else below 2. Other cells only decide whether it is refused.
"""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl.dispatch import Array
from refimpl.inputs.cells import LIKE_A_DATE, doubtful_date
from refimpl.inputs.printed import NUMBER, NumberParser, is_number
from refimpl.io.cells import Cells, first_true, is_text, plain
from refimpl.io.numbers import holds_vector

_SIGN = "[-+−]?(?:€ ?)?"
_DECIMAL_COMMA = rf"({_SIGN}\d*),(\d+(?:[eE][-+]?\d+| ?[€%])?)"
_GROUPED = (
    rf"{_SIGN}[1-9]\d{{0,2}}(?:(?:,\d\d\d)+(?:\.\d+)?|(?:\.\d\d\d){{1,2}}(?:,\d+)?)(?: ?[€%])?"
)
_LOCAL_NUMBER = (
    r"\([$€£¥]?\d+[.,][\d.,]+\)|\d+[.,][\d.,]+-"  # as accountants write negative ones
    "|-?[1-9]\\d{0,2}(?:(?:[\xa0\u202f'’]\\d{3})+(?:[.,]\\d+)?|(?: \\d{3})+[.,]\\d+)(?:[ \xa0]?€)?"
)
_MAYBE_VECTOR = r""".*[\[({][^a-zA-Z]*\d.*|[-+−0-9.eE,;|'"\s\pZ]{15,}"""
_DOUBTFUL = f"{_GROUPED}|{LIKE_A_DATE}|{_LOCAL_NUMBER}|{_MAYBE_VECTOR}"


def all_numbers(cells: Cells, columns: list[int], parser: NumberParser) -> Array | None:
    """The columns as one matrix, or None unless each cell is a plain, finite number."""
    if parser.has_commas or not all(is_number(cells.first(i)) for i in columns):
        return None  # a cast fails slowly
    values = [cells.stored(i) for i in columns]
    if len({column.type for column in values}) > 1:
        return None
    if not (is_text(values[0]) or pa.types.is_floating(values[0].type)):
        return None
    with suppress(pa.ArrowInvalid):
        numbers = pa.concat_arrays(values).cast(pa.float64()).to_numpy(zero_copy_only=False)
        if np.isfinite(numbers).all():
            return numbers.reshape(len(columns), -1).T
    return None


def raw_cells(
    cells: Cells,
    columns: list[int],
    parser: NumberParser,
    decimal_comma: bool,
    is_named_alone: bool,
) -> dict[int, Array]:
    """Text comes as numbers or as a dictionary, so that each distinct cell is read once."""
    raw = {i: _coded(plain(cells.stored(i)), parser.has_commas) for i in columns}
    texts = {
        i: pc.utf8_trim_whitespace(values.dictionary)
        for i, values in raw.items()
        if isinstance(values, pa.DictionaryArray)
    }
    if cells.separator and not parser.has_commas:
        found = (text for own in texts.values() for text in _matches(own, _DECIMAL_COMMA, b","))
        if not all(re.fullmatch(_GROUPED, text) for text in found):
            parser.has_commas = True  # which casts doubt on the columns of plain numbers
            return raw_cells(cells, columns, parser, decimal_comma, is_named_alone)
    in_thousands = cells.separator in (",", "") and not (cells.separator and decimal_comma)
    for i, own in texts.items():
        for text in _matches(own, ".*" if is_named_alone else _DOUBTFUL, b"0123456789"):
            if what := _doubt(text, parser.has_commas, in_thousands, is_named_alone):
                row = first_true(pc.equal(own.take(raw[i].indices), text))
                raise cells.fault(row, i, f"holds {text[:40]!r}, {what}, or use --ignore")
        if cells.separator and parser.has_commas:
            with_points = pc.replace_substring_regex(own, f"^{_DECIMAL_COMMA}$", r"\1.\2")
            raw[i] = pa.DictionaryArray.from_arrays(raw[i].indices, with_points)
    return raw


def _coded(values: pa.Array, has_commas: bool) -> Array:
    if pa.types.is_nested(values.type):  # lists of words
        values = pa.array([None if v is None else str(v) for v in values.to_pylist()], pa.string())
    if not is_text(values):
        return values
    start = filter(None, values[:8].to_pylist())  # a cast fails slowly
    if not has_commas and all(re.fullmatch(NUMBER, text) for text in start):
        is_filled = pc.binary_length(values).cast(pa.bool_())
        filled = pc.if_else(is_filled, values, None) if is_filled.false_count else values
        with suppress(pa.ArrowInvalid):
            numbers = filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if np.isfinite(numbers).sum() == is_filled.true_count:
                return numbers
    return values.dictionary_encode()


def _matches(texts: pa.Array, pattern: str, marks: bytes) -> list[str]:
    """A match holds one of the `marks`. A look for those is quicker than compiling the pattern."""
    content = bytes(texts.buffers()[2] or b"")
    if not any(mark in content for mark in marks):
        return []
    return list(texts.filter(pc.match_substring_regex(texts, f"^(?s:{pattern})$")).to_pylist())


def _doubt(text: str, has_commas: bool, in_thousands: bool, is_named_alone: bool) -> str | None:
    """Why the model would misread the cell, in a file that `has_commas` for its decimals or not."""
    if doubt := doubtful_date(text):
        return doubt
    if re.fullmatch(_LOCAL_NUMBER, text):
        return "which is not read as a number; write it as -1234.5"
    if holds_vector(text, is_named_alone):
        return "a vector, but the first row does not; give every row one"
    if not re.fullmatch(_GROUPED, text):
        return None
    if (marks := re.findall("[,.]", text)) == [","]:
        cure = "pass --decimal-comma if it marks the decimals, take it out"
        return (
            f"whose comma may be a thousands separator; {cure}"
            if has_commas == in_thousands
            else None
        )
    if has_commas or (marks[0] == "." and marks[1:]):
        return "which seems to have a thousands separator; take that out"
    return None
