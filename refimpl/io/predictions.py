"""Predicting a file's rows in batches of columns, and writing those as a file's name says."""

import gzip
import itertools
import json
import re
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from refimpl.container import replacing
from refimpl.dispatch import Array
from refimpl.inputs.batches import Batch
from refimpl.inputs.spelling import of_bytes
from refimpl.io.class_lists import joined_labels
from refimpl.io.files import ARRAY_FORMATS, NOT_READ, SUFFIXES, suffix
from refimpl.linear.head import Head

Columns = dict[str, Any]
"""Lists or NumPy arrays of one length. The ids may be Arrow's, which only then is imported."""

_IDS, _LABELS, _PROBABILITIES = "ids", "prediction", "probabilities"
_PROBABILITIES_AT_A_TIME = 2**20
_HELD_IN_MEMORY = 2**24
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_OWN_FORMATS = {".tsv": "tsv", ".tab": "tsv", ".json": "json"}
_BINARY = {".xlsb", ".7z", ".br", ".db", ".sqlite", ".mat", ".rds", ".onnx"}


@dataclass(frozen=True)
class Layout:
    format: str
    """csv, tsv, json, jsonl, parquet, or lines for the labels alone."""
    classes: Array = field(default_factory=lambda: np.empty(0))
    """A regressor has none."""
    id_name: str | None = None
    spreadsheet: bool = False
    multilabel: bool = False


def predicted(
    head: Head, batches: Iterable[Batch], proba: bool, threshold: float | None
) -> Iterator[Columns]:
    """The columns that were asked for. An abstention is None."""
    size = max(1, _PROBABILITIES_AT_A_TIME // len(head.intercept))
    read, head = head.rows, head.on_rows
    for batch in batches:
        rows = read(batch.x)
        for start in range(0, len(rows), size):
            x = rows[start : start + size]
            columns = {} if batch.groups is None else {_IDS: batch.groups[start : start + size]}
            if head.multilabel:
                given = head.predict(x) if threshold is None else head.probabilities(x) >= threshold
                names = _plain_labels(head.classes)
                columns[_LABELS] = [[*itertools.compress(names, row)] for row in given.tolist()]
            else:
                columns[_LABELS] = labels = _plain_labels(head.predict(x))
                if threshold is not None:
                    confidence = head.confidence(x).astype(np.float64)
                    unsure = ~(confidence >= threshold)
                    columns[_LABELS] = [
                        None if no else y for no, y in zip(unsure, labels, strict=True)
                    ]
                    columns |= {"abstained": unsure, "confidence": confidence}
            yield columns | ({_PROBABILITIES: head.probabilities(x)} if proba else {})


def _plain_labels(labels: Array) -> list[Any]:
    """Integers that no one type holds become text."""
    return list((labels.astype(str) if labels.dtype.kind == "O" else labels).tolist())


def format_named(path: Path) -> str | None:
    """None if the name does not say."""
    kind = _OWN_FORMATS.get(suffix(path)) or SUFFIXES.get(suffix(path))
    if kind in ARRAY_FORMATS or suffix(path) in _BINARY.union(*NOT_READ):
        raise ValueError(
            f"cannot write {path}: name a .csv, .tsv, .json, .jsonl, .parquet or .txt file, with "
            ".gz after it for gzip"
        )
    return kind


@contextmanager
def written(layout: Layout, tables: Iterable[Columns]) -> Iterator[IO[bytes]]:
    """All the tables in a temporary file, so that a bad row leaves no half result."""
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as file:
        _WRITERS[layout.format](file, layout, tables)
        file.seek(0)
        yield file


def save(content: IO[bytes], path: Path) -> None:
    with replacing(path) as file:
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as zipped:
                shutil.copyfileobj(content, zipped)
        else:
            shutil.copyfileobj(content, file)


def _columns(table: Columns, layout: Layout) -> dict[str, list[Any]]:
    """As Python's values. The ids are text, so that no parser rounds them."""
    values = (
        _as_text(v) if name == _IDS else v if isinstance(v, list) else v.tolist()
        for name, v in table.items()
    )
    return dict(zip(_headings(table, layout), values, strict=True))


def _headings(table: Columns, layout: Layout) -> list[str]:
    names = list(table)
    if layout.id_name is None or layout.format == "json":
        return names
    if layout.id_name in (*names[1:], _PROBABILITIES):
        raise ValueError(
            f"the output has a column {layout.id_name!r} of its own; rename that of the ids"
        )
    return [layout.id_name, *names[1:]]


def _as_text(ids: Array) -> list[str | None]:
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iuU":
        return list(ids.astype(str).tolist())
    import pyarrow as pa

    from refimpl.io.cells import plain

    ids = pa.array(ids) if isinstance(ids, np.ndarray) else ids
    if "binary" in str((ids := plain(ids)).type):
        return [None if raw is None else of_bytes(raw) for raw in ids.to_pylist()]
    texts = list(ids.cast(pa.large_string()).to_pylist())
    if not pa.types.is_floating(ids.type):
        return texts
    # One missing id makes pandas store them all as floats, and Arrow prints long ones as 4e+10.
    values, exact_below = ids.to_pylist(), 2 / np.finfo(ids.type.to_pandas_dtype()).eps
    if any(value is not None and abs(value) >= exact_below for value in values):
        raise ValueError(
            "the ids are floats so large that they may have lost their last digits; save them as "
            "integers or as text"
        )
    pairs = zip(values, texts, strict=True)
    return [str(int(value)) if text and value.is_integer() else text for value, text in pairs]


def _write_lines(file: IO[bytes], layout: Layout, tables: Iterable[Columns]) -> None:
    """A label that is empty or has a line break is a JSON string, or it would shift later rows."""
    line = cache(lambda text: (text if text.splitlines() == [text] else json.dumps(text)) + "\n")
    for table in tables:
        if layout.multilabel:
            lines: Iterable[str] = (f"{joined_labels(names)}\n" for names in table[_LABELS])
        else:
            lines = map(line if layout.classes.size else "{}\n".format, map(str, table[_LABELS]))
        file.write("".join(lines).encode())


def _write_delimited(file: IO[bytes], layout: Layout, tables: Iterable[Columns]) -> None:
    """No CSV library can be told to quote `007` and `a;=1` but not `card`, so `cell` does it."""
    strict, separator = layout.spreadsheet, "," if layout.format == "csv" else "\t"
    if strict:
        file.write("\ufeff".encode())  # without it Excel does not take the file for UTF-8
    label_cell = cache(lambda label: "" if label is None else cell(label, strict))
    for i, table in enumerate(tables):
        header: list[Any] = []
        columns = []
        for name, values in _columns(table, layout).items():
            if name == _PROBABILITIES:
                header += _class_headings(layout.classes.tolist(), header)
                template = separator.join(["%.6g"] * len(layout.classes))
                columns.append([template % tuple(row) for row in values])
                continue
            header.append(name)
            if name == layout.id_name:
                columns.append([_id_cell(value, strict) for value in values])
            elif name == _LABELS:
                labels = map(joined_labels, values) if layout.multilabel else values
                columns.append(list(map(label_cell if layout.classes.size else str, labels)))
            else:  # In full: a rounded confidence could seem to be on the threshold's other side.
                columns.append([_other_cell(value, strict) for value in values])
        rows = list(map(separator.join, zip(*columns, strict=True)))
        if not i and len(header) > 1:
            rows.insert(0, separator.join(cell(name, strict) for name in header))
        file.write("".join(f"{row}\n" for row in rows).encode())


def _other_cell(value: object, strict: bool) -> str:
    if isinstance(value, str | list):
        return cell(value if isinstance(value, str) else json.dumps(value), strict)
    return json.dumps(value)


def _class_headings(classes: list[Any], before: list[str]) -> list[Any]:
    """A class called "abstained" must not hide that column from a reader who goes by name."""
    headings = classes
    while len(before) > 1 and not set(before).isdisjoint(map(str, headings)):
        headings = [f"p({name})" for name in headings]
    return headings


def _id_cell(name: str | None, strict: bool) -> str:
    if name and not strict and _is_formula(name):
        warnings.warn(
            "some ids get an apostrophe before them, since a spreadsheet would run them as "
            "formulas; a .jsonl, .json or .parquet file keeps them as they are",
            stacklevel=1,
        )
    return "" if name is None else cell(name, strict)


def _is_formula(text: str) -> bool:
    starts = text.lstrip()[:1] in set("=+-@＝＋－＠") or text[:1] in set("\t\r\n")
    return starts and not _PLAIN_NUMBER.fullmatch(text)


def cell(value: object, strict: bool) -> str:
    """A label or an id for CSV. An apostrophe goes before what a spreadsheet would run.

    With `strict`, also before text that might become a number, a date or a truth value. Otherwise
    that is only quoted, so that a program reads it as typed.
    """
    if not isinstance(value, str):
        return str(value)
    converts = bool(re.search(r"\d", value)) or value.upper() in ("TRUE", "FALSE")
    if _is_formula(value) or (strict and converts):
        value = f"'{value}"
    # A spreadsheet in another locale splits at semicolons, which could start a formula.
    if converts or re.search(r'[",;\t\r\n]|^\s|\s$|^$', value):
        return '"' + value.replace('"', '""') + '"'
    return value


def _write_json(file: IO[bytes], layout: Layout, tables: Iterable[Columns]) -> None:
    """One list for each column, so each is gathered in a file of its own."""
    with ExitStack() as stack:
        lists = defaultdict[str, IO[bytes]](
            lambda: stack.enter_context(tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY))
        )
        for i, table in enumerate(tables):
            for name, values in _columns(table, layout).items():
                if name == _PROBABILITIES and not i:
                    lists["classes"].write(json.dumps(layout.classes.tolist())[1:-1].encode())
                lists[name].write((", " * bool(i) + json.dumps(values)[1:-1]).encode())
        for i, (name, items) in enumerate(lists.items()):
            key = "predictions" if name == _LABELS else name
            file.write((b", " if i else b"{") + f'"{key}": ['.encode())
            items.seek(0)
            shutil.copyfileobj(items, file)
            file.write(b"]")
        file.write(b"}\n")


def _write_json_lines(file: IO[bytes], layout: Layout, tables: Iterable[Columns]) -> None:
    names = list(map(str, layout.classes.tolist()))
    for table in tables:
        columns = _columns(table, layout)
        if rows := columns.get(_PROBABILITIES):
            columns[_PROBABILITIES] = [dict(zip(names, row, strict=True)) for row in rows]
        for values in zip(*columns.values(), strict=True):
            file.write((json.dumps(dict(zip(columns, values, strict=True))) + "\n").encode())


def _write_parquet(file: IO[bytes], layout: Layout, tables: Iterable[Columns]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # A batch's own labels may all be missing, and so have no type.
    label = pa.array(
        classes.astype(str) if (classes := layout.classes).dtype == "O" else classes
    ).type
    with ExitStack() as stack:
        writer = None
        for table in tables:
            columns = []
            for name, values in table.items():
                if name == _PROBABILITIES:
                    values = pa.StructArray.from_arrays(
                        values.T, [*map(str, layout.classes.tolist())]
                    )
                elif name == _LABELS:
                    values = pa.array(values, pa.list_(label) if layout.multilabel else label)
                columns.append(values if isinstance(values, pa.Array) else pa.array(values))
            if writer and columns[0].type != writer.schema[0].type:
                columns[0] = _like_earlier(columns[0], writer.schema[0].type)
            arrow = pa.table(columns, names=_headings(table, layout))
            writer = writer or stack.enter_context(pq.ParquetWriter(file, arrow.schema))
            writer.write_table(arrow)


def _like_earlier(ids: Array, earlier: Any) -> Array:
    """Parquet has one type for a column, but shards may differ."""
    import pyarrow as pa

    from refimpl.io.cells import is_text

    with suppress(pa.ArrowException):
        if is_text(cast := ids.cast(earlier)) == is_text(ids) and cast.cast(ids.type).equals(ids):
            return cast
    raise ValueError(
        f"the ids are {earlier} in one shard and {ids.type} in another, but a Parquet column has "
        "one type; write a .jsonl or .csv file"
    )


_WRITERS = {
    "lines": _write_lines,
    "csv": _write_delimited,
    "tsv": _write_delimited,
    "json": _write_json,
    "jsonl": _write_json_lines,
    "parquet": _write_parquet,
}
