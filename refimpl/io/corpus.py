"""Reading texts: one a line, or a column of a CSV file."""

import re
from pathlib import Path

from refimpl.dispatch import Array
from refimpl.io.data import Request
from refimpl.io.delimited import read_text
from refimpl.io.table import read_table

DEFAULT_COLUMN = "text"


def read_corpus(
    path: Path, column: str | None, label: str | None = None
) -> tuple[list[str], Array | None]:
    """The texts that are not empty, and their labels if a column of them is named."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise ValueError(f"{path} is JSON, which is not read; give one text a line, or a CSV file")
    if column is None and label is None and path.suffix.lower() not in (".csv", ".tsv"):
        # Not `splitlines`, which also splits at characters that a text may hold.
        lines = [line.strip() for line in re.split(r"[\r\n]", read_text(path))]
        if not any(lines):
            raise ValueError(f"{path} holds no text")
        return [line for line in lines if line], None
    data = read_table(path, Request(label=label, text=column or DEFAULT_COLUMN))
    assert data.texts is not None
    kept = [row for row, text in enumerate(data.texts) if text]
    return [data.texts[row] for row in kept], None if data.labels is None else data.labels[kept]
