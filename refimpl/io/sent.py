"""The files of texts that a client sends through a codebook, and that a host collects."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from refimpl.dispatch import Array
from refimpl.encoder.codebook.received import look_up
from refimpl.io import writers as writers
from refimpl.io.corpus import DEFAULT_COLUMN
from refimpl.io.data import Request
from refimpl.io.files import ARRAY_FORMATS, format_of, opened, shards, suffix
from refimpl.io.lines import read_lines, read_text
from refimpl.io.readers import read_file
from refimpl.io.shards import read_shards

NUMBER_COLUMN = "codeword"
_NOT_A_PLAIN_LINE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]|^[\s\ufeff]|\s$|^$")


def read_texts(path: Path, column: str | None, default: str = DEFAULT_COLUMN) -> list[str]:
    """One a line or a row, the empty ones too: to skip one would show that it was empty."""
    texts: list[str] = []
    for shard in shards(path, plain_text=True):
        with opened(shard) as file:
            if column is None and format_of(shard, file) is None:
                texts += [line.strip() for _, line in read_lines(shard, file)]
                continue
            for data in read_file(shard, file, Request(text=column or default)):
                texts += data.texts or []
    return texts


def as_line(text: str) -> str:
    """The text, or its JSON string if it would break the line or steer a terminal."""
    return json.dumps(text) if _NOT_A_PLAIN_LINE.search(text) else text


def format_named(path: Path, vectors: bool) -> str | None:
    """None if the name does not say."""
    if vectors and path.suffix.lower() == ".npy":
        return "npy"
    try:
        return writers.format_named(path)
    except ValueError:
        raise ValueError(
            f"cannot write {path}: name a .txt, .csv, .tsv, .json, .jsonl or .parquet file, "
            "or a .npy file for --vectors"
        ) from None


def encoded(kind: str, numbers: Array, sent: list[str] | Array, epsilon: float) -> bytes:
    """A file with one entry for each codeword that is sent, as its text or its vector."""
    file, are_texts = io.BytesIO(), isinstance(sent, list)
    if kind == "npy":
        np.save(file, sent)
        return file.getvalue()
    name = DEFAULT_COLUMN if are_texts else "vector"
    values = sent if isinstance(sent, list) else sent.tolist()
    if kind == "parquet":
        pq.write_table(pa.table({NUMBER_COLUMN: numbers, name: values}), file)
        return file.getvalue()
    rows = zip(numbers.tolist(), values, strict=True)
    if kind == "json":
        lines = [
            json.dumps({"epsilon": epsilon, "codewords": numbers.tolist(), f"{name}s": values})
        ]
    elif kind == "jsonl":
        lines = [json.dumps({NUMBER_COLUMN: number, name: value}) for number, value in rows]
    elif kind == "lines":
        lines = list(map(as_line if are_texts else json.dumps, values))
    else:
        separator = "," if kind == "csv" else "\t"
        cells = ((n, value if are_texts else json.dumps(value)) for n, value in rows)
        lines = [f"{NUMBER_COLUMN}{separator}{name}"]
        lines += [f"{n}{separator}{writers.cell(value, strict=False)}" for n, value in cells]
    return "".join(f"{line}\n" for line in lines).encode()


def read_received(path: Path, column: str | None, texts: tuple[str, ...] | None) -> Array:
    """Vectors from a file of arrays. Otherwise numbers: of these `texts`, or else as written."""
    files = shards(path, plain_text=True)
    with opened(files[0]) as file:
        are_vectors = format_of(files[0], file) in ARRAY_FORMATS
    if are_vectors:
        request = Request(features=None if column is None else (column,), for_fit=False)
        return np.concatenate([data.x for data in read_shards(files, request)] or [np.empty(0)])
    items = [item for shard in files for item in _items(shard, column, texts is None)]
    if texts is not None:
        spellings = ((spelled, n) for n, text in enumerate(texts) for spelled in _spellings(text))
        return look_up(items, spellings)
    if odd := [item for item in items if not re.fullmatch("[0-9]{1,18}", item)]:
        raise ValueError(f"{path} holds {odd[0]!r:.80}, which is not a codeword's number")
    return np.array(list(map(int, items)), np.int64)


def _items(path: Path, column: str | None, numbers: bool) -> list[str]:
    if suffix(path) == ".json" and column is None:
        name = "codewords" if numbers else "texts"
        try:
            return [str(item).strip() for item in json.loads(read_text(path))[name]]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON with a list of {name} ({error!r})") from error
    return list(
        filter(None, read_texts(path, column, NUMBER_COLUMN if numbers else DEFAULT_COLUMN))
    )


def _spellings(text: str) -> set[str]:
    """How a text is read back from each kind of file."""
    written = writers.cell(text, strict=False)
    unquoted = written[1:-1].replace('""', '"') if written.startswith('"') else written
    return {text.strip(), as_line(text), unquoted.strip()}
