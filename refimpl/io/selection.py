"""What a reader is asked for, and what it yields."""

import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from refimpl.dispatch import Array
from refimpl.inputs.ids import is_id_name
from refimpl.inputs.sparse import is_scipy

BATCH_ENTRIES = 2**20
"""About how many numbers a reader yields at a time."""
BATCH_ROWS = 8192
UNNAMED = ""
"""As `Selection.label`: each line of a plain list, else the usual label, else the array `y`."""
DEFAULT_LABEL = "y"


@dataclass(frozen=True)
class Dialect:
    """What the flags say of a text file. The rest follows from its byte-order mark and header."""

    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    backslash_quotes: bool = False
    decimal_comma: bool = False


@dataclass(frozen=True)
class Selection:
    """Which of a table's columns, or of a file's arrays, to read, and for what."""

    label: str | None = None
    texts: tuple[str, ...] = ()
    group: str | None = None
    """Says whose row it is: a private fit's groups, or a store's ids."""
    owner: str | None = None
    """A store's groups, if its ids name rows."""
    features: tuple[str, ...] | None = None
    """By default the one matrix, or every column with no other role."""
    as_table: bool = False
    """Columns go raw to the model. If not, a row is one text, one vector, or finite numbers."""
    widths: tuple[int, ...] = ()
    """For each of a model's `features`, the length of its vectors, or 0."""
    categorical: tuple[str, ...] = ()
    """Columns that are known to hold categories, however those are spelled."""
    images: bool = False
    """The rows are a folder's images, or the paths in a table's column."""
    answer: Literal["class", "classes", "number"] = "class"
    """What a row's label is: one class, any number of them, or a regressor's target."""
    label_columns: tuple[str, ...] = ()
    """With several labels a row, each class's column of 0 and 1. The first is `label`."""
    ignore: tuple[str, ...] = ()
    ignore_if_present: tuple[str, ...] = ()
    remembered: bool = False
    """The text or the features are a model's, so a file without them may hold a vector instead."""
    usual_label: str | None = None
    """A model's, for a file with names, if the label is `UNNAMED`."""
    rows: bool = True
    """If not, the file holds only labels and groups."""
    labels_apart: bool = False
    """The rows and the labels are in two files, whose columns of ids must agree."""
    numbered: bool = False
    """The ids are row numbers, so a column that looks like another index must agree with them."""
    by_row: bool = False
    """Each row is protected alone, so no column may say that two are one person's."""
    scratch: Path | None = None
    """A folder for nameless copies that save memory."""
    classes: tuple[str, ...] = ()
    """The public labels, by which a line is known for a row."""
    for_fit: bool = True
    """A model saves the features' names, order and float type, so no row may decide them."""
    is_first_fit: bool = True
    """No model has been made from such a file, so there are no ids that must stay usable."""
    every_row: bool = False
    """Even a row of empty cells counts, and in a file of one column, one that spells the header."""
    grouped_elsewhere: bool = False
    """Another file says whose rows these are."""
    keep_sparse: bool = False
    """A sparse matrix may be given as it is."""
    verbatim_ids: bool = False
    """The `group` column is only copied to an output, so a table gives it uninterpreted."""
    dialect: Dialect = Dialect()

    @property
    def names(self) -> list[str]:
        """The columns that every row needs."""
        roles = (
            self.label,
            self.group,
            self.owner,
            *self.texts,
            *(self.features or ()),
            *self.label_columns,
        )
        return [name for name in dict.fromkeys(roles) if name is not None]

    def unclaimed(self, columns: Iterable[str]) -> list[str]:
        """Those that have no role, and are not ignored."""
        claimed = set(map(fold, (*self.names, *self.ignore, *self.ignore_if_present)))
        return [name for name in columns if fold(name) not in claimed]

    def require_roles(self, path: Path, columns: Iterable[str]) -> None:
        """A column that is named like an id may say whose each row is."""
        for column in self.unclaimed(filter(is_id_name, columns)):
            flag = flag_with("--id" if self.numbered else "--group", column)
            cure = f"{flag} if it says whose each row is, or else "
            raise ValueError(
                f"{path}: {column!r} is named like an id, but has no role; pass "
                f"{'' if self.group or self.grouped_elsewhere else cure}"
                f"{flag_with('--ignore', column)}, or name it with --features if it is a feature"
            )


@dataclass(frozen=True)
class Origin:
    """Where a batch's rows are in their file."""

    path: Path
    numbers: Sequence[int] | Sequence[str]
    unit: str = "row"
    """A text file's lines count from 1, and another file's rows from 0. Images have names."""

    def __getitem__(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"


@dataclass(frozen=True)
class Data:
    """A batch of rows: `x`, `columns` or `texts`, and whichever other columns were asked for.

    A table with no rows gives one empty batch, with its whole header as `feature_names`.
    """

    origin: Origin
    x: Array = None
    columns: tuple[Array, ...] = ()
    """A table's raw cells, as Arrow arrays. A column of vectors is a matrix."""
    feature_names: tuple[str, ...] | None = None
    """One for each of `columns`, or each column of `x`, if the file has them."""
    vector_name: str | None = None
    texts: list[str] | None = None
    labels: Array = None
    groups: Array = None
    owners: Array = None
    keys: dict[str, Array] = field(default_factory=dict)
    """The columns that look like ids, with `labels_apart`, `numbered` or `by_row`."""
    orders: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """Where each row names its own features, how many list them in each order."""
    ids: Array = None
    """With `verbatim_ids`, a table's column as pyarrow holds it, in place of `groups`."""
    paths: Array = None
    """The ids of the images that `x` lists."""

    def __len__(self) -> int:
        return len(self.origin.numbers)

    def __getitem__(self, rows: slice) -> "Data":
        names = "x", "texts", "labels", "groups", "owners", "ids", "paths"
        columns = {name: getattr(self, name) for name in names}
        return replace(
            self,
            origin=replace(self.origin, numbers=self.origin.numbers[rows]),
            columns=tuple(values[rows] for values in self.columns),
            keys={name: values[rows] for name, values in self.keys.items()},
            **{name: values[rows] for name, values in columns.items() if values is not None},
        )

    def dense(self, keep: bool) -> Iterator["Data"]:
        """Sparse rows as dense ones, a few at a time, unless they may be kept."""
        if keep or not is_scipy(self.x):
            yield self
            return
        size = batch_rows(self.x.shape[1])
        for start in range(0, len(self), size):
            part = self[start : start + size]
            yield replace(part, x=part.x.toarray())


def batch_rows(entries_a_row: float) -> int:
    return int(min(max(BATCH_ENTRIES // max(entries_a_row, 1), 1), BATCH_ROWS))


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:8])
    return shown + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def flag_with(flag: str, value: str) -> str:
    """Advice that can be pasted into a POSIX shell. A value that starts with a dash needs `=`."""
    quoted = f"'{value}'" if shlex.quote(value) == value else shlex.quote(value)
    return f"{flag}{'=' if value.startswith('-') else ' '}{quoted}"


@lru_cache(2**12)
def fold(name: str) -> str:
    """A column's name without what people vary: its case, its spacing and its underscores."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


class MissingColumn(ValueError):
    """A file lacks the column or the array called `name`. It has those that are `present`."""

    name = ""
    present: Sequence[str] = ()


class Names:
    """Finds a file's column or array by name. An exact match comes before a folded one."""

    def __init__(self, path: Path, names: Sequence[str], noun: str = "column") -> None:
        self.path, self.names, self._noun = path, names, noun
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for i, name in enumerate(names):
            self._exact.setdefault(name, []).append(i)
            self._folded.setdefault(fold(name), []).append(i)

    def matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._folded.get(fold(name), [])

    def find(self, name: str) -> int:
        matches = self.matches(name)
        if not matches:
            from refimpl.inputs.printed import is_number  # with pyarrow

            is_unsplit = len(self.names) == 1 and fold(name) in fold(self.names[0])
            is_row = self._noun == "column" and any(map(is_number, self.names))
            error = MissingColumn(
                f"{self.path} has no {self._noun} {name!r}; it has {listing(self.names)}"
                + " (if that is several, pass --separator)" * is_unsplit
                + " (if that is a row, write the file with a header)" * is_row
            )
            error.name, error.present = name, self.names
            raise error
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} {self._noun}s called {name!r}")
        return matches[0]
