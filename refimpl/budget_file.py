"""How to tell a budget's SQLite file and its journal, without disturbing a transaction on it."""

import os
import threading
from pathlib import Path

APPLICATION_ID = int.from_bytes(b"rfmB")
JOURNALS = ("-journal", "-wal", "-shm")
"""SQLite names its own files by adding these to the database's name."""

# SQLite's locks are the process's: closing any descriptor of the file drops them, and a fork
# would inherit a record of locks that it does not hold. So one thread opens a budget at a time,
# and a fork waits for it.
in_use = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=in_use.acquire, after_in_parent=in_use.release, after_in_child=in_use.release
    )


def is_budget(path: Path) -> bool:
    """By its header alone, so a damaged budget is one too."""
    if not path.is_file():
        return False
    with in_use, open(path, "rb") as file:
        header = file.read(72)
    return header.startswith(b"SQLite format 3\0") and int.from_bytes(header[68:]) == APPLICATION_ID


def is_journal(path: Path) -> bool:
    """By its name alone: it exists only during a transaction, or after one was killed."""
    return path.name.endswith(JOURNALS) and is_budget(Path(str(path).rpartition("-")[0]))
