"""From a path to bytes and lines: finding the shards, opening them, and telling their format."""

import codecs
import glob
import gzip
import io
import itertools
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TypeAlias, cast
from urllib.parse import unquote

import numpy as np

from refimpl import limits
from refimpl.io.selection import BATCH_ROWS, Origin, listing

Line: TypeAlias = tuple[int, str]
"""Its number from 1, and its text with the line break, which is always LF."""
Passage: TypeAlias = tuple[range, bytes]
"""Some whole lines: their numbers, and their UTF-8."""
_Lines: TypeAlias = tuple[Origin, list[str]]

SUFFIXES = {
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
}
ARRAY_FORMATS = ("npy", "npz", "safetensors")
NOT_READ = {
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): (
        "a pickle, which can run code and is never opened; save it as safetensors or Parquet"
    ),
    (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"): "a workbook; export the sheet as CSV",
    (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".snappy", ".lz4", ".deflate"): (
        "an archive; unpack it, or use gzip"
    ),
    (".arrow",): (
        "an Arrow file, such as Hugging Face's save_to_disk writes; save the rows as Parquet, "
        "as with load_from_disk(folder).to_parquet('rows.parquet')"
    ),
    (".feather", ".h5", ".hdf5", ".orc", ".avro"): (
        "in a format that is not read; save it as Parquet"
    ),
}
_SIGNATURES = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy", b"PK\x03\x04": "npz"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "metadata/*.metadata.json": "an Iceberg table",
    "_spark_metadata": "a Spark stream's output",
}
_SPLIT = re.compile(r"(?:.*-)?([a-z]+)-[0-9]{5}-of-[0-9]{5}")
# PEM, or the start of an Ed25519 key's body in it.
_SECRET_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|MC4CAQAwBQYDK2Vw")
_LARGEST_KEY = 2**14
_FIRST_PASSAGE, _PASSAGE = 2**19, 2**21
"""In characters. The first holds the header, and is read more slowly than the others."""


def shards(path: Path, plain_text: bool = False) -> list[Path]:
    """A file, the data files under a folder, or the matches of a glob; part-2 before part-10."""
    if path.is_dir():
        found = _data_files(path, plain_text)
    elif path.exists() or not re.search(r"[*?[]", str(path)):
        _require_no_log([path] if suffix(path) == ".parquet" else [])
        return [path]
    else:
        found = [
            file
            for match in map(Path, glob.glob(str(path), recursive=True))
            # A wildcard stands for no name that starts with an underscore, such as `_temporary`.
            if not any(part[0] == "_" and part not in path.parts for part in match.parts)
            for file in (_data_files(match, plain_text) if match.is_dir() else [match])
        ]
    if not found:
        kinds = ", ".join(SUFFIXES)
        raise ValueError(f"{path} holds or matches no data file ({kinds}); images need --images")
    found = sorted(set(found), key=natural)
    _require_no_log(found)
    formats = {SUFFIXES.get(suffix(file)): file.name for file in reversed(found)}
    if len(formats) > 1:
        raise ValueError(
            f"{path} mixes formats, as in {listing(list(formats.values()))}; "
            "choose the shards with a glob, such as 'folder/*.parquet'"
        )
    splits = sorted({split[1] for file in found if (split := _SPLIT.match(file.name))})
    if path.is_dir() and "train" in splits and len(splits) > 1:
        raise ValueError(
            f"{path} holds the splits {listing(splits)} of a data set; choose one with a glob, "
            "such as 'folder/**/train-*'"
        )
    seen: dict[object, Path] = {}
    for file in found:
        # Rows that are read twice would have twice the influence that the guarantee allows.
        status, name = file.stat(), re.sub(r"(?i)\.gz$", "", str(file.resolve()))
        for key in (name, (status.st_dev, status.st_ino or name)):
            if (first := seen.setdefault(key, file)) != file:
                raise ValueError(f"{first} and {file} are the same shard; leave one out")
    return found


def _data_files(path: Path, plain_text: bool) -> list[Path]:
    """Not hidden files, nor Spark's `_SUCCESS` and `_temporary`, nor a data set's description."""
    found = []
    for parent, folders, names in os.walk(path, onerror=reraise, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in "._"]
        found += [Path(parent, name) for name in names if name[0] not in "._"]
    unread = {ending for endings in NOT_READ for ending in endings}  # so that opening says why
    text = {".txt"} if plain_text else set()
    # Spark's parts are all shards, even where some were written in another way.
    parts = [f for f in found if f.name.startswith("part-") and suffix(f) in {*unread, ".json"}]
    for wanted in (set(SUFFIXES) - {".json"}, text, {".arrow"}, {".json"}, unread):
        if files := [file for file in found if suffix(file) in wanted]:
            return files + parts
    return []


def _require_no_log(files: list[Path]) -> None:
    """Such a table keeps its old files, so deleted rows would return and others count twice."""
    for folder in {folder for file in files for folder in Path(os.path.realpath(file)).parents}:
        for log, what in _TABLE_LOGS.items():
            if glob.glob(log, root_dir=folder):
                raise ValueError(
                    f"{folder} is {what}: only its log, {log}, says which files and rows are "
                    "current. Export the current rows to a new folder, as with "
                    "spark.read.format(...).load(table).write.parquet(folder)"
                )


def partition(path: Path) -> dict[str, str | None]:
    """A folder named `label=cat` stands for a column that its files leave out."""
    pairs = (map(unquote, part.split("=", 1)) for part in path.parent.parts if "=" in part)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unzipped, in a stream that can be rewound."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(open(path, "rb"))
        before = _version(file) if file.seekable() else None
        source = file if file.seekable() else _copied(file, stack)
        zipped = source.read(2) == b"\x1f\x8b"
        source.seek(0)
        try:
            if zipped:
                source = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=source)))
                if format_of(path, source) not in ("csv", "jsonl", None):  # these seek a lot
                    source = _copied(source, stack)
            _require_no_key(path, source)
            yield source
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error})") from error
        if before is not None and before != _version(file):
            raise ValueError(f"{path} changed while it was being read")


def _require_no_key(path: Path, file: IO[bytes]) -> None:
    """Messages quote what they cannot read. A large file that mentions a key is data."""
    start = file.read(_LARGEST_KEY)
    file.seek(0)
    key = _SECRET_KEY.search(start.replace(b"\0", b""))  # in UTF-16 too
    if key and (len(start) < _LARGEST_KEY or not key.start()):
        raise ValueError(f"{path} holds a secret key, not data or a list; only --sign takes a key")


def format_of(path: Path, file: IO[bytes]) -> str | None:
    """By its first bytes, or else its name. None is text of no stated kind."""
    start = file.read(16)
    file.seek(0)
    is_portuguese = suffix(path) == ".pt" and not start.startswith((b"\x80", b"PK\x03\x04"))
    for suffixes, what in NOT_READ.items():
        if suffix(path) in suffixes and not is_portuguese:
            raise ValueError(f"{path} is {what}")
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    if suffix(path) in SUFFIXES:
        return SUFFIXES[suffix(path)]
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "jsonl" if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', start) else None


def read_passages(path: Path, file: IO[bytes], encoding: str | None = None) -> Iterator[Passage]:
    """From the encoding of the byte-order mark, or else the one that is named, or else UTF-8."""
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    # A byte that cannot be decoded is kept, so that the error can name its line.
    stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    cure = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16-le"
    lines = range(1, 1)

    def line_at(position: int) -> int:
        return lines.stop + text.count("\n", 0, position)

    try:
        while text := stream.read(min(_PASSAGE if lines else _FIRST_PASSAGE, limits.LINE)):
            last = text.rfind("\n") + 1
            text += stream.readline(limits.LINE)
            if len(text) - last > limits.LINE:
                raise ValueError(
                    f"{path}, line {line_at(last)} is over the limit of {limits.LINE:,} characters"
                )
            if "\ufeff" in text:  # files that were joined have several marks
                text = re.sub("(?m)^\ufeff+", "", text)
            if "\0" in text:
                where = f"{path}, line {line_at(text.index(chr(0)))}"
                raise ValueError(f"{where}: a NUL character is not text; {cure}")
            content = (text if text.endswith("\n") else f"{text}\n").encode()
            count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
            yield (lines := range(lines.stop, lines.stop + count)), content
    except UnicodeEncodeError as error:
        where = f"{path}, line {line_at(error.start)}"
        raise ValueError(f"{where} is not text in {encoding}; {cure}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in {encoding}, or is cut short; {cure}") from error
    finally:
        if not file.closed:
            stream.detach()


def lines_of(passage: Passage) -> Iterator[Line]:
    return zip(passage[0], map(bytes.decode, io.BytesIO(passage[1])), strict=True)


def read_lines(path: Path, file: IO[bytes], encoding: str | None = None) -> Iterator[Line]:
    return itertools.chain.from_iterable(map(lines_of, read_passages(path, file, encoding)))


def read_text(path: Path) -> str:
    with opened(path) as file:
        return "".join(line for _, line in read_lines(path, file))


def filled_lines(path: Path, file: IO[bytes], encoding: str | None) -> Iterator[_Lines]:
    """Those that are not empty, without the spaces around them, a batch at a time."""
    for lines, content in read_passages(path, file, encoding):
        texts = list(map(str.strip, content.decode().split("\n")))
        numbers, texts = list(itertools.compress(lines, texts)), list(filter(None, texts))
        for start in range(0, len(texts), BATCH_ROWS):
            batch = slice(start, start + BATCH_ROWS)
            yield Origin(path, numbers[batch], "line"), texts[batch]


def reraise(error: OSError) -> None:
    raise error


def natural(path: Path) -> tuple[list[str | int], Path]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _version(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _copied(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
