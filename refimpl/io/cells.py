"""A batch of a table's cells, and reading its columns as labels, ids, texts, vectors or numbers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs import printed
from refimpl.inputs.spelling import meaning, of_bytes
from refimpl.io.selection import BATCH_ROWS, Origin, flag_with

SPARK_VECTOR = {"type", "size", "indices", "values"}
"""The fields of Spark ML's vector. A dense one has no size and no indices."""
SEVERAL = "; for several labels a row, train with --multilabel"

_ONE_NUMBER = "^" + printed.NUMBER.replace(r"\.", "[.,]") + "$"
_DECIMAL_COMMA = r"([-+−]?\d*),(\d+(?:[eE][-+]?\d+| ?[€%])?)"
_GROUPED = r"[-+−]?[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d+)?|(?:\.\d{3}){1,2}(?:,\d+)?)(?: ?[€%])?"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_LOCAL_DATE = (
    r"(?:\d\d?/\d\d?/\d\d(?:\d\d)?|\d\d?[-.]\d\d?[-.](?:19|20)\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(?:\d\d)?|{_MONTH} \d\d?, \d{{4}})(?: \d\d?:.*)?"
)
_LOCAL_NUMBER = (
    r"\(\d+[.,][\d.,]+\)|\d+[.,][\d.,]+-"  # as accountants write negative ones
    "|-?[1-9]\\d{0,2}(?:(?:[\xa0\u202f'’]\\d{3})+(?:[.,]\\d+)?|(?: \\d{3})+[.,]\\d+)"
)
_UNPAIRED = r"\[[^][()]*\)|\([^][()]*\]|\(\d+\)[- \d]+"
_MAYBE_VECTOR = r".*[\[({][^a-zA-Z]*\d.*|[-+−0-9.eE,;|\s]{15,}"
_DOUBTFUL = f"{_GROUPED}|{_LOCAL_DATE}|{_LOCAL_NUMBER}|{_MAYBE_VECTOR}"
_INDICATORS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
_Fault = Callable[[int, str], ValueError]


@dataclass(frozen=True)
class Cells:
    origin: Origin
    names: list[str]
    stored: Callable[[int], pa.Array]
    """Gives a column as the reader has it."""
    typed: bool
    """If not, the cells were text, and the spaces around them do not count."""
    index: Set[str] = frozenset()
    """Columns that the file itself marks as an index."""
    folders: int = 0
    """How many of the first columns are from folders such as `label=cat`."""
    layouts: Counter[tuple[str, ...]] | None = None
    """Where each row names its own columns, how many list them in each way."""
    first_row: Mapping[str, object] | None = None
    """There too, since a column for each of their names may be too many to build."""
    x: Array = None
    """The features as finite numbers, if the reader has parsed them already."""
    separator: str = ""
    """In CSV and TSV, whose numbers may be written as a country writes them."""

    def part(self, start: int) -> "Cells":
        """The batch that starts at this row."""
        span = slice(start, start + BATCH_ROWS)
        return replace(
            self,
            origin=replace(self.origin, numbers=self.origin.numbers[span]),
            stored=cache(lambda i: self.stored(i)[span]),
            x=None if self.x is None else self.x[span],
        )

    def after(self, folders: dict[str, str | None]) -> "Cells":
        """With these in front, each as a column of one value."""
        n, rows = len(folders), len(self.origin.numbers)
        front = [pa.repeat(pa.scalar(value, pa.string()), rows) for value in folders.values()]
        return replace(
            self,
            names=[*folders, *self.names],
            stored=lambda i: front[i] if i < n else self.stored(i - n),
            folders=n,
        )

    @property
    def has_header(self) -> bool:
        """Whether the names are from a line that only its place tells from a row."""
        return not self.typed and self.layouts is None

    def column(self, i: int) -> pa.Array:
        values = plain(self.stored(i))
        return pc.utf8_trim_whitespace(values) if is_text(values) and not self.typed else values

    def first(self, i: int) -> object:
        """The column's first cell, by which it is known for a number or a vector."""
        if self.first_row is not None and i >= self.folders:
            return self.first_row.get(self.names[i])
        values = self.stored(i)
        return None if pa.types.is_temporal(values.type) else values[0].as_py()

    def fault(self, row: int, i: int, what: str) -> ValueError:
        return ValueError(f"{self.origin[row]}: column {self.names[i]!r} {what}")

    def names_in(self, i: int, are_ids: bool = False) -> Array:
        """Labels or ids: text as typed, or the numbers that a typed file stores."""
        kind = (values := plain(self.stored(i))).type
        if pa.types.is_nested(kind):
            raise self.fault(
                0, i, "holds a list, but a row has one label or id" + SEVERAL * (not are_ids)
            )
        missing = np.isnan(values.to_numpy(False)) if pa.types.is_floating(kind) else None
        if (row := first_true(values.is_null() if missing is None else pa.array(missing))) >= 0:
            raise self.fault(row, i, "is empty")
        if pa.types.is_decimal(kind) and (are_ids or kind.scale <= 0):  # a database's integers
            return np.array([int(n) if n == int(n) else n for n in values.to_pylist()], object)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_():
            return values.to_numpy(zero_copy_only=False)
        coded = values.dictionary_encode()  # Labels repeat, so each is looked at once.
        names = replace(self, stored=lambda _: coded.dictionary).spelled(i)
        places = coded.indices.to_numpy()
        if are_ids and pa.types.is_timestamp(kind):  # as in a text file, whatever the unit
            names = [re.sub(r"\.0+$", "", name) for name in names]
        if "" in names:
            raise self.fault(int(np.argmax(places == names.index(""))), i, "is empty")
        if len(longest := max(names, key=len)) > limits.NAME:
            what = f"is over the limit of {limits.NAME:,} characters for a label or an id"
            raise self.fault(int(np.argmax(places == names.index(longest))), i, what)
        return np.array(names)[places]

    def verbatim(self, i: int) -> pa.Array:
        """Ids as one array of their own type. One may be empty, and none is respelled."""
        ids, kind = plain(self.stored(i)), self.stored(i).type
        if pa.types.is_nested(ids.type):
            raise self.fault(0, i, "holds lists, not ids")
        return kind.wrap_array(ids) if isinstance(kind, pa.BaseExtensionType) else ids  # a UUID's

    def spelled(self, i: int) -> list[str]:
        """Labels or ids of any type, as text."""
        values = self.column(i)
        if "binary" in str(values.type) and not pa.types.is_nested(values.type):
            return [of_bytes(value or b"") for value in values.to_pylist()]
        return self.texts(i)

    def texts(self, i: int) -> list[str]:
        values = self.column(i)
        if pa.types.is_timestamp(values.type):  # in UTC, if it has a zone
            values = values.cast(pa.timestamp(values.type.unit))
        try:
            return list(values.cast(pa.large_string()).fill_null("").to_pylist())
        except pa.ArrowException as error:
            raise self.fault(0, i, f"holds {values.type}, not UTF-8 text") from error


def first_true(mask: pa.Array) -> int:
    """Its position, or -1."""
    return int(pc.index(mask, True).as_py()) if mask.true_count else -1


def plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without its dictionary or its extension type."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    return values.cast(pa.string()) if pa.types.is_string_view(values.type) else values


def is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def scalars(cells: Cells, columns: list[int], parser: printed.NumberParser) -> Array:
    """Rows with one number from each of these columns."""
    rows = len(cells.origin.numbers)

    def fault(at: int, what: str) -> ValueError:
        advice = (
            "; a model of vectors, or --public, takes only numbers. Correct it, or use --ignore"
        )
        return _number_fault(cells, at % rows, columns[at // rows], what + advice)

    values = []
    for i in columns:
        values.append(cells.stored(i))
        if values[-1].null_count:  # It will be refused, so the others need not be built.
            break
    if len({column.type for column in values}) == 1:  # Then one call reads them all.
        values = [pa.concat_arrays(values)]
    parts = [_floats(plain(part), parser, fault, j * rows) for j, part in enumerate(values)]
    numbers = np.concatenate(parts) if parts[1:] else parts[0]
    return np.ascontiguousarray(numbers.reshape(len(columns), rows).T)


def all_numbers(cells: Cells, columns: list[int], parser: printed.NumberParser) -> Array | None:
    """A table's columns at one go, or None unless each cell is a plain, finite number."""
    values = [cells.stored(i) for i in columns]
    if len({column.type for column in values}) > 1 or parser.mark == ",":
        return None
    if not (is_text(values[0]) or pa.types.is_floating(values[0].type)):
        return None
    if not all(printed.is_number(cells.first(i)) for i in columns):  # a cast fails slowly
        return None
    with suppress(pa.ArrowInvalid):
        numbers = pa.concat_arrays(values).cast(pa.float64()).to_numpy(zero_copy_only=False)
        if np.isfinite(numbers).all():
            return numbers.reshape(len(columns), -1).T
    return None


def raw_cells(
    cells: Cells, columns: list[int], parser: printed.NumberParser, decimal_comma: bool
) -> list[pa.Array]:
    """For the model to read, with a point for each decimal comma.

    A cell's value follows from that cell, the flags and the header: 1,234 is in the thousands where
    commas part the cells, and else below 2. Other cells only decide whether it is refused.
    """
    raw = {i: plain(cells.stored(i)) for i in columns}
    if cells.separator and parser.mark is None:
        with_commas = (
            values for values in raw.values() if is_text(values) and b"," in _bytes(values)
        )
        found = (text for values in with_commas for text in _distinct(values, _DECIMAL_COMMA))
        parser.mark = None if all(re.fullmatch(_GROUPED, text) for text in found) else ","
    has_commas, in_thousands = parser.mark == ",", cells.separator == "," and not decimal_comma
    for i, values in raw.items():
        if not is_text(values) or _seem_plain(values, b"0123456789eE+-" + b"." * (not has_commas)):
            continue
        for text in _distinct(values, _DOUBTFUL):
            if what := _doubt(text, has_commas, in_thousands or not cells.separator):
                row = first_true(pc.equal(pc.utf8_trim_whitespace(values), text))
                raise cells.fault(row, i, f"holds {text[:40]!r}, {what}")
        if cells.separator and has_commas:
            raw[i] = pc.replace_substring_regex(values, rf"^\s*{_DECIMAL_COMMA}\s*$", r"\1.\2")
    return list(raw.values())


def _bytes(texts: pa.Array) -> bytes:
    """For a quick look. They may be more than the array's own."""
    return bytes(texts.buffers()[2] or b"")


def _seem_plain(texts: pa.Array, in_numbers: bytes) -> bool:
    """Whether they are numbers or empty, so that no cell needs a closer look."""
    first = texts[max(first_true(pc.not_equal(texts, "")), 0)].as_py()
    is_plain = printed.is_number(first) and not _bytes(texts).translate(None, in_numbers)
    return is_plain and not pc.ends_with(texts, "-").true_count


def _distinct(values: pa.Array, pattern: str) -> list[str]:
    texts = pc.utf8_trim_whitespace(values.unique())
    return list(texts.filter(pc.match_substring_regex(texts, f"^(?s:{pattern})$")).to_pylist())


def _doubt(text: str, has_commas: bool, in_thousands: bool) -> str | None:
    """Why the model would misread the cell, in a file that `has_commas` for its decimals or not."""
    if re.fullmatch(_LOCAL_DATE, text):
        return "a date in a form that is not read; write it as 2024-01-31"
    if re.fullmatch(_LOCAL_NUMBER, text):
        return "which is not read as a number; write it as -1234.5"
    if holds_vector(text):
        return "a vector, but the first row does not; give every row one, or use --ignore"
    if not re.fullmatch(_GROUPED, text):
        return None
    if (marks := re.findall("[,.]", text)) == [","]:
        cure = "take that out, or if its comma marks the decimals, pass --decimal-comma"
        return (
            f"which may have a thousands separator; {cure}" if has_commas == in_thousands else None
        )
    if has_commas or (marks[0] == "." and marks[1:]):
        return "which seems to have a thousands separator; take that out"
    return None


def holds_vector(cell: object) -> bool:
    """An interval such as (10, 20], or a phone's number, is a category."""
    is_category = isinstance(cell, str) and re.fullmatch(_UNPAIRED, cell.strip())
    return not is_category and bool(printed.vector_length(cell))


def targets(cells: Cells, i: int, parser: printed.NumberParser) -> Array:
    """In float64, since they may lie far from zero."""

    def fault(row: int, what: str) -> ValueError:
        return cells.fault(row, i, f"{what}; every row needs its target")

    return _floats(plain(cells.stored(i)), parser, fault, dtype=np.float64)


def indicators(cells: Cells, i: int) -> Array:
    """Whether each row has the label that the column is named after."""
    names, places = np.unique(cells.names_in(i), return_inverse=True)
    values = np.array([_INDICATORS.get(meaning(name).lower(), -1) for name in names], np.int8)
    for row in np.flatnonzero(values[places] < 0)[:1].tolist():
        what = f"holds {str(names[places[row]])[:40]!r}, but one of several --label holds 0 or 1"
        raise cells.fault(row, i, what)
    return values[places]


def label_lists(cells: Cells, i: int) -> Array:
    """Each row's labels as one text, which may be empty."""
    if not pa.types.is_nested((values := cells.column(i)).type):
        return np.array(cells.spelled(i), object)
    return np.array([json.dumps(names or [], default=str) for names in values.to_pylist()], object)


def vectors(cells: Cells, i: int, parser: printed.NumberParser, width: int | None) -> Array:
    """Rows from a column of vectors of one `width`. They are sparse if any could be."""
    lists, sizes, indices = _vector_parts(cells, i)
    lengths = _lengths(lists)
    if lengths.max() == lengths.min() == 1 and pa.types.is_nested(lists.type.value_type):
        lengths = _lengths(lists := plain(lists.flatten()))  # matrices of one row
    widths: Array = np.where(sizes > 0, sizes, lengths)
    if widths.min() == 0:
        raise cells.fault(int(widths.argmin()), i, "is empty")
    width = width or int(widths[0])
    limits.check_width(str(cells.origin.path), width)
    for row in np.flatnonzero(widths != width)[:1].tolist():
        what = f"holds {widths[row]} numbers, but the first row's holds {width}"
        raise _number_fault(cells, row, i, what)
    starts = np.concatenate([[0], np.cumsum(lengths)])

    def fault(at: int, what: str) -> ValueError:
        row = int(np.searchsorted(starts, at, side="right")) - 1
        return _number_fault(cells, row, i, f"{what}, at position {at - starts[row]}")

    numbers = _floats(plain(lists.flatten()), parser, fault)
    if indices is None:
        return numbers.reshape(-1, width)
    import scipy.sparse

    for row in np.flatnonzero(_lengths(indices) != np.where(sizes > 0, lengths, 0))[:1].tolist():
        raise cells.fault(row, i, "holds a sparse vector without one index for each value")
    places = np.arange(len(numbers)) - np.repeat(starts[:-1], lengths)
    places[np.repeat(sizes > 0, lengths)] = indices.flatten().fill_null(-1).to_numpy()
    for at in np.flatnonzero((places < 0) | (places >= width))[:1].tolist():
        raise fault(at, f"holds a sparse vector of size {width} with the index {places[at]}")
    return scipy.sparse.csr_array((numbers, places, starts), (len(lengths), width))


def require_brackets(cells: Cells, i: int, width: int) -> None:
    """A column that nobody named must be plainly one of vectors, whichever row comes first."""
    if width < printed.FEWEST_BARE and is_text(texts := cells.column(i)):
        bare = r"^[^\[{]*$" if width == 1 else r"^[^\[{(]*$"
        if (row := _first_match(texts, bare)) >= 0:
            what = "holds numbers with no brackets; if they are a vector, name it with --features"
            raise cells.fault(row, i, what)


def _vector_parts(cells: Cells, i: int) -> tuple[pa.Array, Array, pa.Array | None]:
    """Each cell's list of values, its size if it is sparse or else 0, and its list of indices."""
    values = plain(cells.stored(i))
    none = np.zeros(len(values), np.int64)
    if pa.types.is_struct(values.type):
        lists, sizes, indices = (pc.struct_field(values, n) for n in ("values", "size", "indices"))
    elif is_text(values):
        values = pc.utf8_trim_whitespace(values)
        for pattern, what in [
            (_ONE_NUMBER, "holds what may be one number; put brackets around every vector"),
            (printed.OTHER_SPARSE, "holds a sparse vector; save it as a dense list"),
        ]:
            if (row := _first_match(values, pattern)) >= 0:
                raise cells.fault(row, i, what)
        found = pc.extract_regex(values, printed.SPARK_SPARSE)
        if found.null_count == len(found):
            return printed.split(values), none, None
        sizes, indices, entries = found.flatten()
        lists = printed.split(pc.coalesce(entries, values))
        indices = printed.split(pc.replace_substring(indices, " ", ""))
    elif pa.types.is_nested(values.type) and not pa.types.is_map(values.type):
        return values, none, None
    else:
        raise cells.fault(0, i, f"holds {values.type}, not vectors")
    try:
        sizes, indices = sizes.cast(pa.int64()), indices.cast(pa.list_(pa.int64()))
    except pa.ArrowException as error:
        raise cells.fault(0, i, "holds sparse vectors with indices that are no integers") from error
    return lists, sizes.fill_null(0).to_numpy(), indices


def _lengths(lists: pa.Array) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _floats(
    cells: pa.Array,
    parser: printed.NumberParser,
    fault: _Fault,
    first: int = 0,
    dtype: type = np.float32,
) -> Array:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if is_text(cells):
        numbers = parser.parse(cells)
    elif any(test(cells.type) for test in tests):
        numbers = cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False)
    else:
        raise fault(first, f"holds {cells.type}, not a number")
    with np.errstate(over="ignore"):  # A null becomes NaN.
        values = numbers.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if (finite := np.isfinite(values)).all():
        return values
    at = int(finite.argmin())
    if (cell := cells[at].as_py()) is None:
        raise fault(first + at, "is empty")
    example = "-0,25" if parser.mark == "," else "-0.25"
    what = f"holds {str(cell).strip()[:40]!r}, not a finite number such as {example}"
    if parser.mark is None and printed.is_number(cell) and "," in str(cell):
        what += " (if its comma marks the decimals, pass --decimal-comma)"
    raise fault(first + at, what)


def _first_match(texts: pa.Array, pattern: str) -> int:
    return first_true(pc.match_substring_regex(texts, pattern))


def _number_fault(cells: Cells, row: int, i: int, what: str) -> ValueError:
    """Raw text gets advice, and stays out of the message."""
    if is_text(values := cells.column(i)):
        sample = values[:20].to_pylist()
        numeric = any(printed.is_number(cell) or printed.vector_length(cell) for cell in sample)
        if printed.is_prose(values[row].as_py(), numeric):
            what = (
                "holds text, not numbers; embed it first, with "
                f"{flag_with('--text', cells.names[i])}, or leave it out with --ignore"
            )
        elif (short := _first_match(values[: row + 1], printed.SHORTENED)) >= 0:
            row, what = short, "holds a vector that was shortened with '...'; save it as a list"
    return cells.fault(row, i, what)
