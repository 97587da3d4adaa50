"""The format of every saved object: one safetensors file with JSON metadata."""

import errno
import functools
import hashlib
import json
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from refimpl import protected

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Contents:
    kind: str
    tensors: dict[str, Any]
    """NumPy arrays."""
    sections: dict[str, Any]
    """Values that JSON can hold; each is one entry of the file's metadata."""
    origin: str = ""
    """The file that was read, for messages."""
    version: int = FORMAT_VERSION
    """Of the file that was read. `write` always writes the newest."""


def write(path: str | os.PathLike[str], contents: Contents, *, private: bool = False) -> None:
    """Rows replace only rows, and a checkpoint's file only another; nothing else replaces them."""
    if Path(path).suffix.lower() == ".onnx":
        warnings.warn(
            f"{path} is written as safetensors, whatever its name; for ONNX, convert it with "
            "refimpl.export_onnx or `refimpl export --onnx`",
            stacklevel=3,
        )
    protected.require_replaceable(path, protected.role(contents.kind, contents.tensors))
    # The safetensors writer scrambles arrays that are not in C order.
    tensors = {name: np.asarray(array, order="C") for name, array in contents.tensors.items()}
    metadata = {name: json.dumps(part, allow_nan=False) for name, part in contents.sections.items()}
    metadata |= {"format_version": str(FORMAT_VERSION), "kind": contents.kind}
    metadata["sha256"] = _digest(tensors, metadata)
    with _replacing(path, private) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> Contents:
    with open(path, "rb"):  # for the operating system's own errors, which name the path
        pass
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = dict(file.metadata() or {})
            _check_version(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error})") from error
    if metadata.pop("sha256", None) != _digest(tensors, metadata):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    version, kind = int(metadata.pop("format_version")), metadata.pop("kind")
    sections = {name: json.loads(text) for name, text in metadata.items()}
    return Contents(kind, tensors, sections, origin=str(path), version=version)


@contextmanager
def reading(contents: Contents, kind: str) -> Iterator[None]:
    """Report a missing or malformed part as a fault of the file."""
    if contents.kind != kind:
        raise ValueError(f"{contents.origin} holds a {contents.kind!r}, not a {kind}")
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{contents.origin} is not a valid {kind} file ({error!r})") from error


def write_atomically(path: str | os.PathLike[str], data: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(data)


@contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[IO[bytes]]:
    """A temporary file that is synced and then renamed: `path` is old or new, never partial.

    A file that exists keeps its permissions. A new `private` one is for its owner alone.
    Any other is an output that a user has named, and never replaces a `protected` file.
    """
    with _replacing(path, private) as file:
        yield file
        if not private:
            protected.require_replaceable(path)


@contextmanager
def _replacing(path: str | os.PathLike[str], private: bool) -> Iterator[IO[bytes]]:
    target = Path(path).resolve()
    temporary = target.with_name(f"{_temporary_prefix(target)}{secrets.token_hex(8)}.tmp")
    opener = functools.partial(os.open, mode=0o600 if private else 0o666)
    try:
        with open(temporary, "xb", opener=opener) as file:
            if target.is_file():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if temporary.exists():
            temporary.unlink()
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """A rename or a new entry must itself reach the disk, where the file system can be asked."""
    if os.name != "posix":
        return
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        # Some mounts cannot sync a folder, and one that we may only write to cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def leftovers(path: str | os.PathLike[str]) -> list[Path]:
    """The temporary files of writes to `path` that were killed."""
    target = Path(path).resolve()
    return list(target.parent.glob(f"{_temporary_prefix(target)}*.tmp"))


def too_new(path: str | os.PathLike[str], version: int | str) -> ValueError:
    return ValueError(
        f"{path} has format version {version}, but this release reads up to version "
        f"{FORMAT_VERSION}; upgrade refimpl"
    )


def _temporary_prefix(target: Path) -> str:
    # A hash, since the name itself may already be as long as the file system allows.
    return f".refimpl-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"


def _check_version(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if "format_version" not in metadata or "kind" not in metadata:
        raise ValueError(f"{path} was not saved by refimpl: it has no format_version and kind")
    if metadata["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise too_new(path, metadata["format_version"])


def _digest(tensors: dict[str, Any], metadata: dict[str, str]) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(
            np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data
        )  # no copy
    return digest.hexdigest()
