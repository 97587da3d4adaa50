"""The classes and their weights as flags give them, and a file's labels as those classes."""

import json
import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.inputs.labels import class_list
from refimpl.inputs.spelling import TRUTHS, is_missing, label_key, loosely, meaning, number
from refimpl.io.files import SUFFIXES, opened, read_lines, suffix
from refimpl.io.selection import Data, Dialect, Origin, Selection, fold, listing
from refimpl.io.shards import read_file

_HEADERS = {"label", "labels", "class", "classes", "class name", "category", "name"}
_NO_CLASS = re.compile(r'[",;\s]*|"?sep=.?"?|```\w*')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_FRACTION = re.compile(r"[-+]?[0-9]*(?:[.,][0-9]+|[0-9](?=[eE]-))(?:[eE][-+]?[0-9]{1,2})?")
_LISTED = re.compile(r"""("(?:[^"\\]|\\.)*")|'([^']*)'|([^\s,;|][^,;|]*)""")
_FLAG = "--class-weight"
_WEIGHT = r"=\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(?:,\s*|\Z)"


class UnknownLabel(ValueError):
    """A label is none of the classes, and looks like none."""


def class_names(
    given: list[str], label: str | None = None, encoding: str | None = None
) -> tuple[str, ...]:
    """The words of --classes, or the lines of the file that it names."""
    if len(given) == 1 and os.path.isfile(given[0]):
        return tuple(_listed_in(Path(given[0]), label, encoding))
    if len(given) == 1 and "," not in given[0]:
        raise ValueError(f"--classes {given[0]} is neither a file nor a list such as a,b,c")
    if all(word.endswith(",") for word in given[:-1]):  # a,b,c or a, b, c
        given = "".join(given).split(",")
    return tuple(name.strip() for name in given if name.strip())


def _listed_in(path: Path, label: str | None, encoding: str | None) -> list[str]:
    """One on each line, or a table's column that has the label column's name."""
    with opened(path) as file:
        is_table = SUFFIXES.get(suffix(path)) == "csv"
        lines = [text.strip() for _, text in read_lines(path, file, encoding)]
        if is_table:  # without what a spreadsheet or a pasted code fence adds
            lines = ["" if _NO_CLASS.fullmatch(text) else text.rstrip(",;\t") for text in lines]
        headers = {fold(label or "")} - {""} | (_HEADERS if is_table else set())
        # A header is the first line, or stands under a comment or a gap that ends a title.
        tops = (at for at in range(len(lines)) if not at or lines[at - 1][:1] in ("", "#"))
        for at in tops if is_table else [next((at for at, t in enumerate(lines) if t), 0)]:
            cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", "".join(lines[at : at + 1]))]
            found = [cell for cell in cells if fold(cell) in headers]
            if found and len(cells) > 1 and is_table:
                column = min(found, key=lambda cell: fold(cell) != fold(label or ""))
                table = Selection(column, rows=False, dialect=Dialect(encoding, None, at + 1))
                return [
                    n for data in read_file(path, file, table) if data for n in data.labels.tolist()
                ]
            if found and len(cells) == 1 and sum(map(bool, lines[at + 1 :])) > 1:
                warnings.warn(
                    f"{path}: {found[0]!r} is taken for a header; if it is a class, list it last",
                    stacklevel=1,
                )
                lines = lines[at + 1 :]
                break
    return [q[1].replace('""', '"') if (q := _QUOTED.fullmatch(t)) else t for t in lines if t]


def public_classes(names: tuple[str, ...], labels: Array) -> Array:
    """Numbers if the shards store numbers. The list alone says whether they are integers."""
    if labels.dtype.kind == "U" or {*map(meaning, names)} == {*TRUTHS}:
        return class_list(list(names))
    try:
        is_whole = all(name.lstrip("+-").isdigit() for name in names)
        return class_list([(int if is_whole else float)(name) for name in names])
    except ValueError as error:
        raise ValueError(f"--classes does not suit the file's numeric labels: {error}") from error


def new_classes(names: list[str], classes: Array) -> list[Any]:
    """Typed names, in the type of a model's classes."""
    try:
        return names if classes.dtype.kind == "U" else [int(meaning(name)) for name in names]
    except ValueError as error:
        raise ValueError(
            f"--new-class does not suit the store's numeric labels: {error}"
        ) from error


def labels_among(classes: Array, data: Data) -> Array:
    """The file's labels as members of `classes`: as typed if that is one, else by meaning."""
    by_value = classes.dtype.kind != "U" or data.labels.dtype.kind != "U"
    names = list(map(str, _items(classes)))
    typed = {name: at for at, name in enumerate(names)}
    spellings = _spellings(data.labels)
    if others := [label for label in dict.fromkeys(spellings) if label not in typed]:
        is_binary = {*map(meaning, names)} in ({*TRUTHS}, {*TRUTHS.values()})
        meant: dict[object, list[int]] = {}
        for at, name in enumerate(names):
            meant.setdefault(label_key(name, by_value, is_binary), []).append(at)
        for label in others:
            if len(found := meant.get(label_key(label, by_value, is_binary), [])) != 1:
                row = spellings.index(label)
                what = "could be more than one of" if found else "is not in"
                alike = [name for name in names if not found and loosely(name) == loosely(label)]
                why = f"; it is spelled {label!a}, and the class {alike[0]!a}" if alike else ""
                raise (ValueError if found or alike else UnknownLabel)(
                    f"{data.origin[row]}: the label {_items(data.labels)[row]!r} {what} the "
                    f"classes ({listing([names[at] for at in found] or names)}){why}"
                )
            typed[label] = found[0]
    return classes[np.fromiter(map(typed.__getitem__, spellings), np.intp, len(spellings))]


def label_matrix(classes: Array, data: Data) -> Array:
    """Zeros and ones, with a column for each class, from texts such as a;b or ["a", "b"]."""
    if data.labels.ndim == 2:
        return data.labels
    known = {*map(str, classes.tolist())}
    texts = [*map(str, data.labels.tolist())]
    lists = {text: _split_labels(text, known) for text in set(texts)}
    rows = [row for row, text in enumerate(texts) for _ in lists[text]]
    names = np.array([name for text in texts for name in lists[text]], str)
    origin = replace(data.origin, numbers=[data.origin.numbers[row] for row in rows])  # type: ignore[arg-type]
    order = np.argsort(classes)
    places = np.searchsorted(classes[order], labels_among(classes, Data(origin, labels=names)))
    matrix = np.zeros((len(texts), len(classes)), np.int8)
    matrix[rows, order[places]] = 1
    return matrix


def _split_labels(text: str, classes: set[str]) -> list[str]:
    if text in classes:
        return [text]
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        found = _LISTED.findall(text[1:-1])
        return [json.loads(a, strict=False) if a else b or c.strip() for a, b, c in found]
    # A class may hold a comma, if another mark parts the labels.
    names = re.split("[;|]" if re.search("[;|]", text) else ",", "" if is_missing(text) else text)
    return [name.strip() for name in names if name.strip()]


def joined_labels(names: list[Any]) -> str:
    """As `label_matrix` reads them."""
    is_plain = all(re.fullmatch(r"[^;|\[({\r\n][^;|\r\n]*", str(name)) for name in names)
    return ";".join(map(str, names)) if is_plain else json.dumps(names)


class OwnClasses:
    """The labels of one pass with no class list. They are saved, so each must have one spelling."""

    def __init__(self) -> None:
        self._seen: dict[str, str] = {}

    def __call__(self, data: Data) -> Array:
        labels = data.labels
        names = _spellings(labels)
        for name in dict.fromkeys(names):
            if _FRACTION.fullmatch(name) and float(name.replace(",", ".")) % 1:
                raise ValueError(
                    f"{data.origin[names.index(name)]}: the label is a fraction, so the column is "
                    "continuous, but a classifier needs classes; predict it with --target, or if "
                    "its values are names, list them with --classes"
                )
            if (other := self._seen.setdefault(meaning(name), name)) != name:
                raise ValueError(
                    f"{data.origin[names.index(name)]}: the label {name!r} is {other!r} in an "
                    "earlier row; spell it one way (list the classes with --classes)"
                )
        is_narrow = labels.dtype.kind in "iu" and labels.itemsize < 8
        return labels.astype(np.int64) if is_narrow else labels


def _spellings(labels: Array) -> list[str]:
    return list(labels.tolist() if labels.dtype.kind == "U" else map(str, _items(labels)))


def _items(values: Array) -> list[Any]:
    """A narrow float's fraction as it prints: float32's 0.1 is 0.1."""
    if values.dtype.kind == "f" and values.itemsize < 8:
        values = np.where(values == np.round(values), values, values.astype(str).astype(float))
    return list(values.tolist())


def weight_pairs(words: list[str], classes: tuple[str, ...]) -> list[tuple[str, float]]:
    """From a=2 b=3, or a=2,b=3. A label may hold commas and equals signs too."""
    pairs = []
    for word in words:
        is_one = word.rpartition("=")[0] in classes
        matches = list(re.finditer(("(.+)" if is_one else "(.+?)") + _WEIGHT, word, re.DOTALL))
        if not word or "".join(match[0] for match in matches) != word:
            raise ValueError(
                f"{_FLAG} takes balanced, or pairs such as fraud=30, but not {word!r}; a weight "
                "must be a number such as 2.5"
            )
        for label, weight in (match.groups() for match in matches):
            label = label if is_one else label.strip()
            what = f"{_FLAG}: the weight of {label!r}"
            pairs.append((label, checks.positive(what, float(weight))))
    return pairs


def weights_by_class(
    pairs: list[tuple[str, float]], classes: Array | None, labels: Array
) -> dict[Any, float]:
    """Each label as one of `classes`, or without those in the type of the file's `labels`."""
    keys: list[Any] = [name for name, _ in pairs]
    if classes is not None:
        given = Data(Origin(Path(_FLAG), range(1, len(keys) + 1), "pair"), labels=np.array(keys))
        keys = labels_among(classes, given).tolist()
    elif labels.dtype.kind != "U":
        keys = list(map(_numeric, keys))
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"{_FLAG} names the class {twice[0]!r} more than once")
    return {key: weight for key, (_, weight) in zip(keys, pairs, strict=True)}


def _numeric(name: str) -> object:
    if (value := number(name)) is None:
        return {"true": True, "false": False}.get(name.lower(), name)
    return int(value) if value == int(value) else float(value)
