"""Giving a table's columns their roles: label, group, text or feature, whatever its format."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs.cells import read_column
from refimpl.inputs.ids import is_id_name, is_index_name, is_key_name
from refimpl.inputs.printed import NumberParser, is_number, is_prose, vector_length
from refimpl.inputs.sparse import is_scipy
from refimpl.inputs.spelling import is_missing, label_key, meaning
from refimpl.io.cells import Cells, indicators, is_text, label_lists
from refimpl.io.files import partition
from refimpl.io.numbers import require_only_vectors, scalars, starts_with_vector, targets, vectors
from refimpl.io.raw_cells import all_numbers, raw_cells
from refimpl.io.selection import Data, Names, Selection, flag_with, fold, listing

_ABOUT_A_ROW = re.compile(
    r"((first|last|full|sur|nick|file|author|screen) ?)?name|author|(tele)?phone( number)?"
    r"|(ip )?address|url|link|(file ?)?path|file|split"
    r"|text|sentence|body|content|document|message|title|description|utterance|query|review"
)
"""Beside a text or a vector, such a column tells whose it is, or what it was made from."""
_FEWEST_COUNTED = 8
_SPELLING = re.compile(r" (text|name|id|code|str|index)$")


@dataclass
class _Roles:
    """Positions of columns. They follow from the header, and from which cells hold vectors."""

    label: int | None
    group: int | None
    owner: int | None
    keys: list[int]
    features: list[int] = field(default_factory=list)
    texts: list[int] = field(default_factory=list)
    """Among the features."""
    vectors: dict[int, int | None] = field(default_factory=dict)
    """Among them too, each with its width once that is known."""
    found: list[int] = field(default_factory=list)
    """The features that the selection does not name."""
    is_beside: bool = False
    """The other columns stand beside a text or a vector."""
    is_named_alone: bool = False
    """A table's only feature was named, so a few bare numbers in it are a vector."""

    @property
    def plain(self) -> list[int]:
        return [i for i in self.features if i not in self.texts and i not in self.vectors]


def read_table(
    batches: Iterator[Cells], selection: Selection, parser: NumberParser
) -> Iterator[Data]:
    """One file's rows. Its first batch gives each column its role."""
    roles, empty, seen, is_checked = None, None, 0, not selection.for_fit
    for cells in _with_partition(batches):
        if not cells.origin.numbers:
            yield Data((empty := cells).origin, feature_names=tuple(cells.names))
            continue
        if roles is None:
            roles, seen = _roles(cells, selection), len(cells.names)
            found, plain = {cells.names[i] for i in roles.found}, roles.plain
            if cells.layouts and selection.as_table:
                _require_most_keys(cells, len(found))
            ordered = {cells.names[i] for i in roles.features if found}
            is_plain = plain == roles.features and min(plain, default=-1) >= cells.folders
            if is_plain and cells.has_header and all(is_number(cells.first(i)) for i in plain):
                parser.columns = [i - cells.folders for i in plain]
            is_vouched_for = not cells.has_header or selection.dialect.header_line
            is_doubtful = not is_vouched_for and any(map(_is_value, found))
        elif new := cells.names[seen:]:  # in JSON Lines
            if selection.by_row or selection.numbered:
                selection.require_roles(cells.origin.path, new)
            takes_all = selection.rows and selection.as_table and selection.features is None
            for name in selection.unclaimed(new) if takes_all or (found and plain) else ():
                if not _is_left_out(name, selection, roles.is_beside):
                    what = "first appears here or soon after; use --ignore, or --features"
                    raise cells.fault(0, cells.names.index(name), what)
        data = _other_columns(cells, roles, selection, parser)
        if is_doubtful:  # Any batch may bring the label that the header holds.
            _check_header(cells, roles.found, roles.label, data.labels, selection)
        for layout, rows in cells.layouts.items() if cells.layouts and found else ():
            data.orders[tuple(name for name in layout if name in ordered)] += rows
        data = _with_features(data, cells, roles, selection, parser)
        if not is_checked:
            is_checked = True
            _check_for_counter(data, cells, roles)
            if data.columns:
                _check_for_prose(cells, roles, selection)
        # Only a column's type may keep rows sparse, since a fit rounds those in another way.
        is_typed = any(pa.types.is_struct(cells.stored(i).type) for i in roles.vectors)
        yield from data.dense(selection.keep_sparse and is_typed)
    if roles is None and empty and empty.has_header and not selection.dialect.header_line:
        # Its only line may be a row, as in Spark's shards, which have no header by default.
        header = Names(empty.origin.path, empty.names)
        for name in filter(None, (selection.label, selection.group)):
            header.find(name)
        if not any(map(header.matches, selection.names)):
            _check_header(empty, list(range(len(empty.names))), None, None, selection)


def _require_most_keys(cells: Cells, count: int) -> None:
    """A column for each record's own keys would take quadratic time."""
    filled = sum(len(layout) * rows for layout, rows in (cells.layouts or {}).items())
    if count * len(cells.origin.numbers) > 16 * filled:
        raise ValueError(
            f"{cells.origin.path}: most records lack most of the keys; name the features with "
            "--features"
        )


def _with_partition(batches: Iterator[Cells]) -> Iterator[Cells]:
    """With a column in front for each folder such as `label=cat`, unless the file has it."""
    folders = None
    for cells in batches:
        if folders is None:
            own = Names(cells.origin.path, cells.names)
            folders = {k: v for k, v in partition(cells.origin.path).items() if not own.matches(k)}
        yield cells.after(folders) if folders else cells


def _other_columns(cells: Cells, roles: _Roles, selection: Selection, parser: NumberParser) -> Data:
    """All but the features."""
    group, verbatim = roles.group, selection.verbatim_ids
    keys = {
        cells.names[i]: np.array([meaning(key.strip()) for key in cells.spelled(i)], dtype=object)
        for i in roles.keys
        if not pa.types.is_nested(cells.column(i).type)
    }
    return Data(
        cells.origin,
        labels=None if roles.label is None else _labels(cells, roles.label, selection, parser),
        groups=None if group is None or verbatim else cells.names_in(group, are_ids=True),
        owners=None if roles.owner is None else cells.names_in(roles.owner, are_ids=True),
        ids=cells.verbatim(group) if group is not None and verbatim else None,
        keys=keys,
    )


def _with_features(
    data: Data, cells: Cells, roles: _Roles, selection: Selection, parser: NumberParser
) -> Data:
    names, plain = tuple(cells.names[i] for i in roles.features), roles.plain
    x = cells.x
    if x is None and selection.as_table and plain and plain == roles.features:
        x = all_numbers(cells, plain, parser)
    if x is not None:
        return replace(data, x=x, feature_names=names)
    if plain and not selection.as_table:
        return replace(data, x=scalars(cells, plain, parser), feature_names=names)
    columns = {}
    for i, width in roles.vectors.items():
        columns[i] = x = vectors(cells, i, parser, width)
        roles.vectors[i] = x.shape[1]
        if i in roles.found or (selection.as_table and not selection.widths):
            require_only_vectors(cells, i, x.shape[1], roles.is_named_alone)
    if len(names) == 1 and not plain and not selection.widths:
        if roles.texts:
            return replace(data, texts=[text.strip() for text in cells.texts(*roles.texts)])
        return replace(data, x=x, vector_name=names[0])
    read = _undeclared(cells, roles, selection)
    columns = {i: x.toarray() if is_scipy(x) else x for i, x in columns.items()}
    columns |= raw_cells(cells, read, parser, selection.dialect.decimal_comma, roles.is_named_alone)
    ordered = (columns[i] if i in columns else cells.column(i) for i in roles.features)
    return replace(data, columns=tuple(ordered), feature_names=names or None)


def _undeclared(cells: Cells, roles: _Roles, selection: Selection) -> list[int]:
    categorical = {*map(fold, selection.categorical)}
    return [i for i in roles.plain if fold(cells.names[i]) not in categorical]


def _labels(cells: Cells, i: int, selection: Selection, parser: NumberParser) -> Array:
    if selection.label_columns:
        columns = map(Names(cells.origin.path, cells.names).find, selection.label_columns)
        return np.stack([indicators(cells, column) for column in columns], axis=1)
    if selection.answer == "classes":
        return label_lists(cells, i)
    return targets(cells, i, parser) if selection.answer == "number" else cells.names_in(i)


def _roles(cells: Cells, selection: Selection) -> _Roles:
    header = Names(cells.origin.path, cells.names)
    label, group, owner = (
        None if n is None else header.find(n)
        for n in (selection.label, selection.group, selection.owner)
    )
    keys = [
        i
        for i, name in enumerate(cells.names)
        if (selection.labels_apart and is_key_name(name))
        or (selection.numbered and (is_index_name(name) or name in cells.index))
        or (selection.by_row and is_id_name(name) and selection.unclaimed([name]))
    ]
    roles = _Roles(label, group, owner, keys)
    if not selection.rows:
        return roles
    named = (*(selection.features or ()), *selection.texts)
    if selection.as_table and selection.features is None:
        roles.texts = list(map(header.find, selection.texts))
        free = _free(cells, header, roles, selection)
        # A cell of a column that is left out is never checked, so it must decide nothing.
        listed = [i for i in free if starts_with_vector(cells, i)]
        sure = [i for i in listed if not _is_left_out(cells.names[i], selection, is_beside=True)]
        roles.is_beside = bool(roles.texts or sure)
        roles.found = _found(cells, header, free, roles, selection)
        roles.vectors = dict.fromkeys(sorted({*listed} & {*roles.found}))
    elif not named or (selection.remembered and not all(map(header.matches, named))):
        free = _free(cells, header, roles, selection)
        if (vector := _only_vector(cells, free)) is not None:
            roles.found, roles.vectors = [vector], {vector: None}
        elif not named:
            roles.found = _found(cells, header, free, roles, selection)
    roles.features = sorted({*roles.found, *roles.texts})
    if not roles.features:
        roles.features = list(dict.fromkeys(map(header.find, named)))
        roles.texts = list(map(header.find, selection.texts))
        roles.is_named_alone = len(roles.features) == 1 and not selection.widths
        roles.vectors = _named_vectors(cells, roles, selection)
    if label in roles.features:
        role = "the text" if label in roles.texts else "a feature"
        raise ValueError(f"column {selection.label!r} cannot be both the label and {role}")
    return roles


def _free(cells: Cells, header: Names, roles: _Roles, selection: Selection) -> list[int]:
    """The columns that have no role yet."""
    # An id to ignore may be in the file of labels alone.
    needed = (n for n in selection.ignore if not (selection.labels_apart and is_index_name(n)))
    taken = {roles.label, roles.group, roles.owner, *roles.texts, *map(header.find, needed)}
    others = *selection.label_columns, *selection.ignore, *selection.ignore_if_present
    taken.update(range(cells.folders), *map(header.matches, others))
    return [i for i, name in enumerate(cells.names) if not (i in taken or name in cells.index)]


def _named_vectors(cells: Cells, roles: _Roles, selection: Selection) -> dict[int, int | None]:
    others = [i for i in roles.features if i not in roles.texts]
    if selection.widths:
        widths = zip(roles.features, selection.widths, strict=True)
        return {i: width for i, width in widths if width and i not in roles.texts}
    if selection.as_table:
        return dict.fromkeys(
            i for i in others if starts_with_vector(cells, i, roles.is_named_alone)
        )
    return dict.fromkeys(
        i for i in others if roles.is_named_alone and not is_number(cells.first(i))
    )


def _only_vector(cells: Cells, free: list[int]) -> int | None:
    """For a model that takes no columns beside it."""
    path, firsts = cells.origin.path, {i: cells.first(i) for i in free}
    lengths = {i: length for i, first in firsts.items() if (length := vector_length(first))}
    if not lengths:
        return None
    vector, *others = lengths
    numeric = [cells.names[i] for i, first in firsts.items() if is_number(first)]
    numeric = [name for name in numeric if not is_index_name(name)]
    if others or len(numeric) >= lengths[vector]:
        rivals = [cells.names[i] for i in lengths] + ([] if others else numeric)
        raise ValueError(
            f"{path}: the features could be in more than one of the columns {listing(rivals)}; "
            "name the vector with --features, or leave columns out with --ignore"
        )
    if numeric:
        _warn(f"the features are {cells.names[vector]!r} alone, without {listing(numeric)}")
    return vector


def _found(
    cells: Cells, header: Names, free: list[int], roles: _Roles, selection: Selection
) -> list[int]:
    """The features among the `free` columns. The header alone decides: the values are private."""
    path, names = cells.origin.path, cells.names
    named = next((i for i in range(cells.folders, len(names)) if names[i]), len(names))
    if unnamed := [i for i in free if i > named and not names[i] and any(cells.spelled(i))]:
        raise ValueError(f"{path}: column number {unnamed[0] + 1} has values but no name")
    left_out = {i for i in free if _is_left_out(names[i], selection, roles.is_beside)}
    said = [names[i] for i in sorted(left_out) if names[i]]
    if said := [name for name in said if selection.for_fit or not is_key_name(name)]:
        _warn(f"left out of the features for their names: {listing(said)}; --features takes any")
    if (
        not (found := [header.find(names[i]) for i in free if i not in left_out])
        and not roles.texts
    ):
        raise ValueError(f"{path} has no feature columns")
    limits.check_width(str(path), len(found))
    return found


def _is_left_out(name: str, selection: Selection, is_beside: bool) -> bool:
    """`label_text` beside `label` is the answer in another spelling."""
    is_twin = selection.label and _stem(name) == _stem(selection.label)
    is_about_a_row = is_beside and _ABOUT_A_ROW.fullmatch(fold(name))
    return bool(is_index_name(name) or is_twin or is_about_a_row)


@lru_cache(2**12)
def _stem(name: str) -> str:
    return _SPELLING.sub("", fold(name))


def _is_value(name: str) -> bool:
    return is_number(name) or is_missing(name) or bool(vector_length(name))


def _check_header(
    cells: Cells, features: list[int], label: int | None, labels: Array, selection: Selection
) -> None:
    """Refuse a header that could be a row: the model would save that row as its names."""
    names = [cells.names[i] for i in features]
    numbers = [name for name in cells.names if is_number(name)]
    if numbers and any(numbers == [*map(str, range(n, n + len(numbers)))] for n in (0, 1)):
        return  # as pandas and spreadsheets number their columns
    are_values = all(map(_is_value, names))
    has_fraction = any(vector_length(n) or (is_number(n) and not n.isdigit()) for n in names)
    could_be_row = are_values or has_fraction
    if label is not None:
        classes = {
            label_key(fold(str(name))) for name in {*selection.classes, *labels.ravel().tolist()}
        }
        if label_key(fold(cells.names[label])) in classes:
            could_be_row |= any(map(is_number, names))
        elif not is_number(cells.names[label]):
            could_be_row = are_values and has_fraction
    if could_be_row:
        raise ValueError(
            f"{cells.origin.path} starts with numbers; add a header that names the columns in "
            "words, or if that line is the header, pass its number as --header-line, or name each "
            "feature with --features"
        )


def _check_for_counter(data: Data, cells: Cells, roles: _Roles) -> None:
    """One more row would change such a cell in all the rows after it."""
    if len(data) < _FEWEST_COUNTED or len(roles.features) < 2:
        return
    unnamed = {*roles.found} & {*roles.plain}
    for j, i in enumerate(roles.features):
        if i in unnamed:
            first = read_column(data.columns[j][:64])[0] if data.columns else data.x[:64, j]
            if np.all(first[1:] == first[:-1] + 1) and first[0] != first[1]:
                cure = f"leave it out with {flag_with('--ignore', cells.names[i])}"
                raise cells.fault(0, i, f"counts the rows, so it is no feature; {cure}")


def _check_for_prose(cells: Cells, roles: _Roles, selection: Selection) -> None:
    """As categories, sentences that never repeat teach a model nothing."""
    prose = []
    for i in (i for i in _undeclared(cells, roles, selection) if is_text(cells.stored(i))):
        texts = cells.stored(i)[:200].drop_null()
        long = (text for text in texts.unique().to_pylist() if text.count(" ") > 2)
        if 2 * sum(is_prose(text, False) for text in long) > len(texts):
            prose.append(i)
    for i in prose:
        what = f"holds text; embed it first, with {flag_with('--text', cells.names[i])}"
        if prose == roles.features:
            raise cells.fault(0, i, what)
        _warn(f"column {cells.names[i]!r} is read as categories, but {what}, or use --ignore")


def _warn(message: str) -> None:
    """Without the file's name, so that one warning serves for all the shards."""
    warnings.warn(message, stacklevel=1)
