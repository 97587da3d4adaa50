"""Columns that must hold finite numbers: vectors, targets, and a model of vectors' features.

A column is known for one of vectors by its type, or else by its first cell. That cell is private,
so a file in which another cell would have decided otherwise is refused.
"""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs import printed
from refimpl.io.cells import Cells, first_match, first_true, is_text, plain
from refimpl.io.selection import flag_with

_ONE_NUMBER = "^" + printed.NUMBER.replace(r"\.", "[.,]") + "$"
_UNPAIRED = r"\[[^][()]*\)|\([^][()]*\]|\([0-9]+\)[- 0-9]+"
"""An interval such as (10, 20], or a phone's number."""
_SHORT = rf"{printed.NUMBER}(?:[,;| \t\n]+{printed.NUMBER})+|\[.*\]|\{{.*|SparseVector.*"
"""What is taken for a vector too, in a column that is named as the only feature."""
_Fault = Callable[[int, str], ValueError]


def holds_vector(cell: object, is_named_alone: bool = False) -> bool:
    if not isinstance(cell, str):
        return bool(printed.vector_length(cell))
    if printed.is_number(cell) or re.fullmatch(_UNPAIRED, cell.strip()):
        return False
    return bool(
        printed.vector_length(cell) or (is_named_alone and re.fullmatch(_SHORT, cell.strip()))
    )


def starts_with_vector(cells: Cells, i: int, is_named_alone: bool = False) -> bool:
    if cells.typed and re.match(r"struct|\w*list<(?!.*(string|struct))", str(cells.stored(i).type)):
        return True  # the only struct that is a column is Spark's vector
    return holds_vector(cells.first(i), is_named_alone)


def require_only_vectors(cells: Cells, i: int, width: int, is_named_alone: bool) -> None:
    """Any cell of a column that `vectors` has read must be one that `holds_vector` takes."""
    if not is_text(texts := cells.column(i)):
        return
    texts = pc.utf8_trim_whitespace(texts)
    if (row := first_match(texts, f"^(?:{_UNPAIRED})$")) >= 0:
        what = "holds an interval, but the first row a vector; write them alike, or use --ignore"
        raise cells.fault(row, i, what)
    if width < printed.FEWEST_BARE:
        bare = pc.match_substring_regex(texts, r"^[^\[{]*$" if width == 1 else r"^[^\[{(]*$")
        if is_named_alone:
            bare = pc.and_not(bare, pc.match_substring_regex(texts, f"^(?:{_SHORT})$"))
        if (row := first_true(bare)) >= 0:
            what = "holds numbers with no brackets; if they are a vector, name it with --features"
            raise cells.fault(row, i, f"{what} alone")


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


def targets(cells: Cells, i: int, parser: printed.NumberParser) -> Array:
    """In float64, since they may lie far from zero."""

    def fault(row: int, what: str) -> ValueError:
        return cells.fault(row, i, f"{what}; every row needs its target")

    return _floats(plain(cells.stored(i)), parser, fault, dtype=np.float64)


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
            if (row := first_match(values, pattern)) >= 0:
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
        elif (short := first_match(values[: row + 1], printed.SHORTENED)) >= 0:
            row, what = short, "holds a vector that was shortened with '...'; save it as a list"
    return cells.fault(row, i, what)
