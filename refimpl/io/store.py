"""A removable model on disk: a folder with one model file and its lock.

Weights, rows and ledger share the file, so one rename changes them all or none, and a reader
needs no lock. A file from `RemovableClassifier.save` serves as a store too.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from refimpl import container
from refimpl.protected import lock_file, require_replaceable, rows_metadata
from refimpl.removal import Certificate, RemovableClassifier
from refimpl.removal.estimator import load_checked
from refimpl.removal.ledger import signer
from refimpl.removal.overwriting import STORE_FILE


def model_file(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if not path.is_dir():
        return path
    if not (path / STORE_FILE).exists():
        raise ValueError(f"{path} is not a store, or is damaged: it has no {STORE_FILE}")
    return path / STORE_FILE


def is_store(path: Path) -> bool:
    """As opposed to data, which may be a folder or a safetensors file too."""
    file = path / STORE_FILE if path.is_dir() else path
    return rows_metadata(file) is not None


def check_vacant(folder: Path) -> None:
    """An existing store is never replaced: its ledger would go, and forgotten rows come back."""
    if not folder.exists():
        require_replaceable(folder)
    else:
        ours = {
            lock_file(folder / STORE_FILE).name,
            *(p.name for p in container.leftovers(folder / STORE_FILE)),
        }
        if not folder.is_dir() or any(entry.name not in ours for entry in folder.iterdir()):
            raise ValueError(
                f"cannot make a store at {folder}: it exists, and is not an empty folder"
            )
    parent = folder if folder.exists() else folder.resolve().parent
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"cannot make a store at {folder}: its folder is missing or read-only")


def create(folder: Path, model: RemovableClassifier) -> None:
    is_new = not folder.exists()
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        with FileLock(lock_file(folder / STORE_FILE)):
            check_vacant(folder)
            model.save(folder / STORE_FILE)
    except OSError:
        if is_new:
            with suppress(OSError):
                lock_file(folder / STORE_FILE).unlink(missing_ok=True)
                folder.rmdir()
        raise
    container.sync_folder(folder.resolve().parent)


def holds(path: Path, certificate: Certificate) -> bool:
    """Whether a request was saved. An error can come after the rename that commits it."""
    with suppress(OSError, ValueError, MemoryError):
        return certificate in RemovableClassifier.load(model_file(path)).ledger_
    return False


@contextmanager
def editing(
    path: Path, backend: str | None, on_wait: Callable[[], None], signing_key: Path | None = None
) -> Iterator[RemovableClassifier]:
    """The store's model, under its lock. It is saved if the block adds a certificate and ends."""
    file = model_file(path).resolve()
    with open(file, "rb"):  # so that a mistyped path leaves no lock file
        pass
    lock = FileLock(lock_file(file))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        held = lock.acquire()
    with held:
        # A new certificate over tampered rows would make them look sound.
        model = load_checked(file, backend)
        model.signing_key = signer(model.ledger_, signing_key)
        # A killed `add` may have left rows that the store lacks, and no request would reach.
        for leftover in container.leftovers(file):
            leftover.unlink(missing_ok=True)
        last = model.certificate_
        yield model
        if model.certificate_ != last:
            model.save(file)
