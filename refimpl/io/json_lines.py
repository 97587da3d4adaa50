"""JSON Lines: one object on each line, read as a table whose cells are text.

pyarrow's JSON reader infers a column's type from all its rows, so it would turn the label 1e3
into 1000.0 and "2024-01-01" into a time. The standard library can leave every number as typed.
"""

import itertools
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from refimpl.inputs.printed import is_number
from refimpl.io.cells import SEVERAL, SPARK_VECTOR, Cells
from refimpl.io.files import filled_lines
from refimpl.io.selection import Names, Origin, Selection

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_LONGEST_PREFIX = 256
"""Of a nested field's name. Each field repeats it, so a longer one would cost quadratic time."""
_CUT = secrets.token_hex()
"""Stands for a list that was cut out of a line. No cell can be mistaken for it."""


class _Vector(str):
    """A list, printed with semicolons so that no comma is taken for a decimal mark."""


def read(path: Path, file: IO[bytes], selection: Selection) -> Iterator[Cells]:
    wanted = dict.fromkeys([*selection.names, *selection.ignore])
    label = None if selection.answer == "classes" else selection.label
    singles = [name for name in (label, selection.group, selection.owner, *selection.texts) if name]

    @lru_cache
    def respelled(keys: tuple[str, ...]) -> tuple[str, ...]:
        """Each record is searched alone, or one "text" would hide every other record's "Text"."""
        own = Names(path, keys)
        found = {at[0]: name for name in wanted if len(at := own.matches(name)) == 1}
        return tuple(key if key in wanted else found.get(i, key) for i, key in enumerate(keys))

    first: dict[str, None] = {}
    for origin, texts in filled_lines(path, file, selection.dialect.encoding):
        records, layouts = [], Counter[tuple[str, ...]]()
        if (flat := _flat_records(texts)) is not None:
            layouts = Counter(map(tuple, flat))
            if all(respelled(keys) == keys for keys in layouts):
                records, texts = flat, []
            else:
                layouts.clear()
        for row, text in enumerate(texts):
            fields = _fields(origin, row, text)
            layouts[layout := respelled(keys := tuple(fields))] += 1
            record = fields if layout == keys else dict(zip(layout, fields.values(), strict=True))
            records.append(record)
            for name in singles:
                if isinstance(record.get(name), _Vector):
                    raise ValueError(
                        f"{origin[row]}: column {name!r} holds lists, not ids, labels or text"
                        + SEVERAL * (name == label)
                    )
        names = first | {name: None for layout, _ in layouts.most_common() for name in layout}
        first = first or names
        yield _cells(origin, list(names), records, layouts)


def _flat_records(texts: list[str]) -> list[dict[str, Any]] | None:
    """As `_fields` gives them, but at one go, or None if one may need it."""
    joined = "\n,".join(texts)  # No string may hold a line break, so none can run over two lines.
    # With no list, and braces at the ends of each line alone, no record nests.
    counts = {joined.count("{"), joined.count("}"), joined.count("}\n,{") + 1, len(texts)}
    if "[" in joined or len(counts) > 1 or joined[0] + joined[-1] != "{}":
        return None
    try:
        return list(_DECODER.decode(f"[{joined}]"))
    except ValueError:
        return None


def _cells(
    origin: Origin, names: list[str], records: list[dict[str, Any]], layouts: Counter[Any]
) -> Cells:
    """A column is built when it is asked for: there may be one for each record."""

    @cache
    def column(i: int) -> pa.Array:
        texts = list(map(dict.get, records, itertools.repeat(names[i])))
        try:
            return pa.array(texts, pa.string())
        except (TypeError, UnicodeError):  # a boolean, or half of a surrogate pair
            texts = [json.dumps(text) if isinstance(text, bool) else text for text in texts]
            return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())

    return Cells(origin, names, column, typed=False, layouts=layouts, first_row=records[0])


def _fields(origin: Origin, row: int, text: str) -> dict[str, Any]:
    """A record's fields as text or booleans. A nested one is named `outer.inner`."""
    # Python would make an object of each number in an embedding, so that list is cut out whole.
    start = text.find("[")
    end = text.find("]", start)
    before, numbers = text[:start], text[start + 1 : end]
    is_outside_strings = "\\" not in before and before.count('"') % 2 == 0
    if 0 < start < end and is_outside_strings and not any(mark in numbers for mark in '"[{'):
        text = before + json.dumps(_CUT) + text[end + 1 :]

    def printed(value: Any) -> Any:
        if value == _CUT:
            return _Vector(f"[{numbers.replace(',', ';')}]")
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, list):
            if value and isinstance(value[0], str) and not is_number(value[0]):  # such as labels
                return _Vector(json.dumps(value))
            return _Vector(json.dumps(value, separators=(";", ":")).replace('"', "")[:-1] + ";]")
        if not _is_spark_vector(value):
            return None
        size, indices, values = (printed(value.get(key)) for key in ("size", "indices", "values"))
        return values if size is None else _Vector(f"({size},{indices},{values})")

    try:
        if isinstance(record := _DECODER.decode(text), dict):
            return {name: printed(value) for name, value in _leaves(record)}
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{origin[row]}: not JSON ({error.msg}); JSON Lines has one whole object on each line"
        ) from error
    except RecursionError as error:
        raise ValueError(f"{origin[row]}: the JSON is nested too deeply") from error
    raise ValueError(
        f"{origin[row]}: not a JSON object; JSON Lines has one on each line, "
        'such as {"embedding": [0.1, 0.2], "label": "a"}'
    )


def _is_spark_vector(value: dict[str, Any]) -> bool:
    return {"type", "values"} <= value.keys() <= SPARK_VECTOR and value["type"] in ("0", "1")


def _leaves(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        name = prefix + key
        if isinstance(value, dict) and not _is_spark_vector(value) and len(name) < _LONGEST_PREFIX:
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value
