"""A batch of a table's cells, and reading its columns as labels, ids or texts."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs.spelling import meaning, of_bytes
from refimpl.io.selection import BATCH_ROWS, Origin

SPARK_VECTOR = {"type", "size", "indices", "values"}
"""The fields of Spark ML's vector. A dense one has no size and no indices."""
SEVERAL = "; for several labels a row, train with --multilabel"

_INDICATORS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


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


def first_match(texts: pa.Array, pattern: str) -> int:
    return first_true(pc.match_substring_regex(texts, pattern))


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
