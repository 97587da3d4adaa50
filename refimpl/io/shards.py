"""Reading a file of any format, and several as one table that no one person's rows shape."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.io import arrays
from refimpl.io.files import ARRAY_FORMATS, filled_lines, format_of, opened
from refimpl.io.selection import DEFAULT_LABEL, UNNAMED, Data, Names, Selection, fold, listing


def read_file(path: Path, file: IO[bytes], selection: Selection) -> Iterator[Data]:
    """An open file's rows, a batch at a time."""
    kind = format_of(path, file)
    if selection.label == UNNAMED and selection.label_columns:  # a model's, unless it is a matrix
        columns = () if kind in ARRAY_FORMATS else selection.label_columns
        selection = replace(selection, label=(*columns, DEFAULT_LABEL)[0], label_columns=columns)
    elif selection.label == UNNAMED:
        is_list = kind is None and not selection.rows
        if is_list and selection.group is None:
            return _read_labels(path, file, selection)
        if is_list or (selection.usual_label is None and kind not in ARRAY_FORMATS):
            raise ValueError(f"name the column of labels in {path} with --label")
        selection = replace(selection, label=selection.usual_label or DEFAULT_LABEL)
    if kind in ARRAY_FORMATS:
        return arrays.read(kind, path, file, selection)
    return _read_table(kind, path, file, selection)


def _read_table(kind: str | None, path: Path, file: IO[bytes], wanted: Selection) -> Iterator[Data]:
    """pyarrow is slow to import, and arrays do without it."""
    from refimpl.inputs.printed import NumberParser
    from refimpl.io import delimited, json_lines
    from refimpl.io.table import read_table

    parser = NumberParser("," if wanted.dialect.decimal_comma else None)
    if kind == "parquet":
        from refimpl.io import parquet

        batches = parquet.read(path, file, wanted)
    elif kind == "jsonl":
        batches = json_lines.read(path, file, wanted)
    else:
        batches = delimited.read(path, file, wanted, parser)
    return read_table(batches, wanted, parser)


def _read_labels(path: Path, file: IO[bytes], selection: Selection) -> Iterator[Data]:
    """Plain text with one on each line."""
    for origin, labels in filled_lines(path, file, selection.dialect.encoding):
        if len(longest := max(labels, key=len)) > limits.NAME:
            place = origin[labels.index(longest)]
            raise ValueError(f"{place}: the label is over the limit of {limits.NAME:,} characters")
        yield Data(origin, labels=np.array(labels))


def read_shards(
    files: Iterable[Path], selection: Selection, like: Data | None = None
) -> Iterator[Data]:
    """Every batch has the columns of `like`, or else of the first shard, even one with no rows."""
    headers, orders = [], Counter[tuple[str, ...]]()
    for path in files:
        with opened(path) as file:
            for data in read_file(path, file, selection):
                if not data:
                    headers += [Names(path, data.feature_names or ())] if like is None else []
                    continue
                if like is None:
                    like = _pattern(data[:0], headers, selection)
                orders.update(data.orders)
                yield _conformed(data, like, selection)
    if like is not None and orders and selection.for_fit:
        _check_orders(orders, like, selection)


def paired(rows: Iterator[Data], labels: Iterator[Data], paths: list[Path]) -> Iterator[Data]:
    """Rows from one file with labels from another, matched by their order."""
    left, right = next(rows, None), next(labels, None)
    while left is not None and right is not None:
        count = min(len(left), len(right))
        own, named = left[:count], right[:count]
        _check_keys(own, named)
        keys = own.keys | named.keys
        yield replace(
            own,
            origin=named.origin,
            labels=named.labels,
            groups=named.groups,
            owners=named.owners,
            keys=keys,
        )
        left = left[count:] or next(rows, None)
        right = right[count:] or next(labels, None)
    if left is not None:
        raise ValueError(f"{left.origin[0]} has no label: {paths[1]} ends before it")
    if right is not None:
        raise ValueError(f"{right.origin[0]} has no row: {paths[0]} ends before it")


def _check_keys(rows: Data, labels: Data) -> None:
    """A column of ids that both have must agree: a sheet is easily sorted on its own."""
    theirs = {fold(name): values for name, values in labels.keys.items()}
    for name, own in rows.keys.items():
        if fold(name) in theirs and len(odd := np.flatnonzero(own != theirs[fold(name)])):
            at = odd[0]
            raise ValueError(
                f"{rows.origin[at]} has {own[at]!r} in column {name!r}, but {labels.origin[at]} "
                f"has {theirs[fold(name)][at]!r}; put the rows and the labels in the same order"
            )


def _pattern(first: Data, headers: list[Names], selection: Selection) -> Data:
    """The first batch's columns, as the first of the empty shards before it has them."""
    own = _columns(first)
    for header in headers if own else ():
        places = [header.matches(name) for name in own]
        if all(len(found) == 1 for found in places):
            ordered = places if selection.features else sorted(places)
            names = tuple(header.names[i] for (i,) in ordered)
            if first.feature_names is None:
                return replace(first, vector_name=names[0])
            return replace(first, feature_names=names)
    return first


def _conformed(data: Data, like: Data, selection: Selection) -> Data:
    """A shard's feature columns may come in another order."""
    here, there = data.origin.path, like.origin.path
    if bool(data.feature_names) != bool(like.feature_names):
        raise ValueError(f"{here} and {there} differ in their feature columns: one has a vector")
    if (data.feature_names or selection.for_fit) and _columns(data) != _columns(like):
        own = {fold(name): i for i, name in enumerate(_columns(data))}
        wanted = [fold(name) for name in _columns(like)]
        if sorted(own) != sorted(wanted):
            odd = listing(sorted({*own} ^ {*wanted}))
            raise ValueError(f"{here} and {there} differ in their feature columns: {odd}")
        if data.columns:
            data = replace(data, columns=tuple(data.columns[own[name]] for name in wanted))
        elif data.feature_names:
            data = replace(data, x=data.x[:, [own[name] for name in wanted]])
        data = replace(data, feature_names=like.feature_names, vector_name=like.vector_name)
    for name, own_width, width in zip(
        data.feature_names or (), _widths(data), _widths(like), strict=False
    ):
        if own_width != width:
            raise ValueError(f"{here} and {there} differ in the length of {name!r}'s vectors")
    for role in ("labels", "groups", "owners", *(() if data.feature_names else ("x",))):
        own_form, form = (_form(getattr(d, role), selection.for_fit) for d in (data, like))
        if own_form != form:
            what = "rows" if role == "x" else role
            raise ValueError(
                f"the {what} in {here} are {own_form}, but in {there} they are {form}; save every "
                "shard in one way"
            )
    return data


def _check_orders(orders: Counter[tuple[str, ...]], like: Data, selection: Selection) -> None:
    """JSON Lines has no header, so the first record's order needs more support than one person.

    A row cannot turn one majority into another, but a person with many rows can.
    """
    others = orders.total() - orders[_columns(like)]
    is_grouped = selection.group is not None or selection.grouped_elsewhere
    if others and (is_grouped or 2 * others >= orders.total()):
        odd = next(order for order in orders if order != _columns(like))
        raise ValueError(
            f"{like.origin.path} starts with the features {listing(_columns(like))}, but other "
            f"records have {listing(odd)}; write them in one order, with null for an empty "
            "cell, or name each with --features"
        )


def _columns(data: Data) -> tuple[str, ...]:
    return data.feature_names or (() if data.vector_name is None else (data.vector_name,))


def _widths(data: Data) -> Iterator[tuple[int, ...]]:
    return (getattr(values, "shape", ())[1:] for values in data.columns)


def _form(values: Array, for_fit: bool) -> str:
    """In a fit, one shard's float type must not decide the model's."""
    if values is None or isinstance(values, list):
        return "texts"
    if values.ndim == 2:
        return f"{values.dtype if for_fit else 'numbers'} of width {values.shape[1]}"
    return "strings" if values.dtype.kind == "U" else "numbers"
