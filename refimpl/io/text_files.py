"""Files of texts: those that a user has, and those that a client sends through a codebook."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import checks, container
from refimpl.dispatch import Array, to_host
from refimpl.encoder import CodebookNoise
from refimpl.encoder.codebook_file import look_up
from refimpl.io import predictions
from refimpl.io.files import (
    ARRAY_FORMATS,
    SUFFIXES,
    format_of,
    opened,
    read_lines,
    read_text,
    shards,
    suffix,
)
from refimpl.io.selection import Dialect, Selection
from refimpl.io.shards import read_file, read_shards
from refimpl.io.text_codebook import TextCodebook

TEXT_COLUMN, NUMBER_COLUMN, _VECTOR_COLUMN = "text", "codeword", "vector"
_NO_FLAGS = Dialect()
_NOT_A_PLAIN_LINE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]|^[\s\ufeff]|\s$|^$")
_HIDES_TEXT = re.compile(r"[\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")


def files_read(path: Path) -> list[Path]:
    """Those that reading `path` involves, and that so no output may replace."""
    return [path, *shards(path, plain_text=True)]


def read_corpus(
    path: Path, column: str | None, label: str | None = None, dialect: Dialect = _NO_FLAGS
) -> tuple[list[str], Array | None]:
    """The texts that are not empty, and their labels if a column of them is named."""
    selection = Selection(label, texts=(column or TEXT_COLUMN,), dialect=dialect)
    rows = [row for row in _rows(path, selection, column is None and label is None) if row[0]]
    if not rows:
        raise ValueError(f"{path} holds no text")
    texts, labels = zip(*rows, strict=True)
    return list(texts), None if label is None else np.array(labels)


def read_texts(
    path: Path, column: str | None, dialect: Dialect, default: str = TEXT_COLUMN
) -> list[str]:
    """One a line or a row, the empty ones too: to skip one would show that it was empty."""
    selection = Selection(texts=(column or default,), every_row=True, dialect=dialect)
    return [text for text, _ in _rows(path, selection, column is None)]


def _rows(path: Path, selection: Selection, may_be_lines: bool) -> Iterator[tuple[str, Any]]:
    """Each text with its label, or with None."""
    for shard in shards(path, plain_text=True):
        with opened(shard) as file:
            kind = format_of(shard, file)
            # One private text's first characters must not decide how the others are read.
            if selection.every_row and kind in ("jsonl", "csv") and suffix(shard) not in SUFFIXES:
                kind = None
            if may_be_lines and kind is None:
                lines = read_lines(shard, file, selection.dialect.encoding)
                yield from ((line.strip(), None) for _, line in lines)
                continue
            for data in filter(None, read_file(shard, file, selection)):
                labels = [None] * len(data) if selection.label is None else data.labels.tolist()
                yield from zip(data.texts or [], labels, strict=True)


def write_sent(
    path: str | os.PathLike[str], codebook: TextCodebook, texts: list[str], *, vectors: bool = False
) -> None:
    """Replace each private text by a codeword, and write those to a file for the host.

    Each text costs the codebook's ε, as in `TextCodebook.send`. The file has one entry for each,
    in order. In a table, the column `codeword` also holds its number.

    Parameters
    ----------
    path
        Its name gives the format: .csv, .tsv, .json, .jsonl, .parquet, or .npy for vectors. Any
        other file gets one entry a line, as a JSON string if it holds a control character. In CSV,
        a text that a spreadsheet would run as a formula gets an apostrophe before it.
    codebook, texts
        A codebook with the client's own ε, and the private texts.
    vectors
        Write each public text's vector in its place.

    Examples
    --------
    >>> import refimpl
    >>> def embed(texts):
    ...     return [[text.count("card"), text.count("fee")] for text in texts]
    >>> codebook = refimpl.TextCodebook(30.0, embedder=embed).fit(["A new card", "Is there a fee?"])
    >>> refimpl.write_sent("sent.txt", codebook, ["I left my card at the clinic"])
    >>> open("sent.txt").read()
    'A new card\\n'
    """
    if not isinstance(codebook, TextCodebook):
        raise TypeError(f"texts need a TextCodebook, not a {type(codebook).__name__}")
    path = Path(path)
    kind = "npy" if vectors and path.suffix.lower() == ".npy" else predictions.format_named(path)
    container.require_writable(path)
    predictions.save(io.BytesIO(sent_bytes(kind or "lines", codebook, texts, vectors)), path)


def sent_bytes(kind: str, codebook: TextCodebook, texts: list[str], vectors: bool) -> bytes:
    """What `write_sent` writes in one format. This makes the draws."""
    numbers = to_host(codebook.choose(texts)).ravel()
    if not len(numbers):
        raise ValueError("there is no text to send")
    if kind == "npy":
        np.save(array := io.BytesIO(), codebook.codewords_[numbers])
        return array.getvalue()
    name = _VECTOR_COLUMN if vectors else TEXT_COLUMN
    sent = (
        codebook.codewords_[numbers].tolist() if vectors else [codebook.texts_[n] for n in numbers]
    )
    if kind == "lines":
        return "".join(f"{json.dumps(one) if vectors else as_line(one)}\n" for one in sent).encode()
    if kind == "json":
        content = {"epsilon": float(codebook.epsilon or 0), "codewords": numbers.tolist()}
        return f"{json.dumps(content | {f'{name}s': sent})}\n".encode()
    table = {NUMBER_COLUMN: numbers, name: sent}
    with predictions.written(predictions.Layout(kind), [table]) as file:
        return file.read()


def as_line(text: str) -> str:
    """The text, or its JSON string if it would break the line, hide words or steer a terminal."""
    return json.dumps(text) if _NOT_A_PLAIN_LINE.search(text) or _HIDES_TEXT.search(text) else text


def read_sent(
    path: str | os.PathLike[str],
    codebook: CodebookNoise,
    epsilon: float,
    *,
    numbers: bool = False,
    column: str | None = None,
    **dialect: Any,
) -> Array:
    """Read what clients wrote with `write_sent`, for the codebook's `estimate_shares`.

    It returns the codewords' numbers or, from .npy, their vectors. It refuses what would bias the
    estimates: a text that is no codeword, mixed formats, and a .json file that records another ε.

    Parameters
    ----------
    path
        A file, or a folder or a glob of files in one format.
    codebook, epsilon
        The codebook and the ε that the clients used.
    numbers
        Read the codewords' numbers, and not their texts. A table of vectors needs this.
    column
        The column of a table to read. By default it is `text`, or `codeword` for numbers.
    **dialect
        The command line's flags for a text file, such as `encoding="cp1252"` or `separator=";"`.

    Examples
    --------
    >>> import pathlib, refimpl
    >>> codebook = refimpl.CodebookNoise(2.0).fit([[1.0, 0.0], [0.0, 1.0]], ["no", "yes"])
    >>> _ = pathlib.Path("sent.txt").write_text("1\\n0\\n1\\n")
    >>> refimpl.read_sent("sent.txt", codebook, epsilon=2.0).tolist()
    [1, 0, 1]
    """
    if not isinstance(codebook, CodebookNoise):
        raise TypeError(f"a {type(codebook).__name__} is not a codebook")
    epsilon, flags = checks.positive("epsilon", epsilon), Dialect(**dialect)
    files = shards(path := Path(path), plain_text=True)
    _require_every_file(path, files)
    with opened(files[0]) as file:
        are_vectors = format_of(files[0], file) in ARRAY_FORMATS
    if are_vectors:
        selection = Selection(features=None if column is None else (column,), for_fit=False)
        return np.concatenate([data.x for data in read_shards(files, selection)] or [np.empty(0)])
    texts = codebook.texts_ if isinstance(codebook, TextCodebook) and not numbers else ()
    items = [item for file in files for item in _items(file, column, not texts, epsilon, flags)]
    names = enumerate(texts or map(str, range(len(codebook.codewords_))))
    return look_up(items, ((reading, n) for n, name in names for reading in _readings(name)))


def _require_every_file(folder: Path, files: list[Path]) -> None:
    """Of several formats in a folder, `shards` takes one. Here the others are clients too."""
    taken = set(files)
    for file in sorted(folder.rglob("*")) if folder.is_dir() else ():
        is_hidden = any(part[0] in "._" for part in file.relative_to(folder).parts)
        if file not in taken and not is_hidden and suffix(file) in (*SUFFIXES, ".txt"):
            raise ValueError(f"{folder} mixes formats, as in {files[0].name} and {file.name}")


def _items(
    path: Path, column: str | None, numbers: bool, epsilon: float, dialect: Dialect
) -> list[str]:
    if suffix(path) != ".json" or column is not None:
        texts = read_texts(path, column, dialect, NUMBER_COLUMN if numbers else TEXT_COLUMN)
        return list(filter(None, texts))
    name = "codewords" if numbers else "texts"
    try:
        content = json.loads(read_text(path))
        items = [str(item).strip() for item in content[name]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON with a list of {name} ({error!r})") from error
    if (theirs := content.get("epsilon", epsilon)) != epsilon:
        raise ValueError(f"{path} was sent at epsilon {theirs!r:.40}, not {epsilon:g}")
    return items


def _readings(text: str) -> set[str]:
    """How a text is read back from each kind of file. In CSV every line break becomes LF."""
    written = predictions.cell(text, strict=False)
    unquoted = written[1:-1].replace('""', '"') if written.startswith('"') else written
    return {text.strip(), as_line(text), re.sub("\r\n?", "\n", unquoted).strip()}
