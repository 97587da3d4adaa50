"""The largest sizes that are accepted, and whether a computation fits in memory."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path

WIDTH = 2**18
CLASSES = 100_000
LINE = 2**25
"""Characters in a row of a text file, or bytes in a row of a binary one."""
NAME = 4096
"""Characters in a label or an id that is read from a file."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_width(name: str, width: int) -> None:
    if width > WIDTH:
        raise ValueError(
            f"{name} has rows of width {width:,}, over the limit of {WIDTH:,}; "
            "transpose it if its rows are columns, or pool or project them"
        )


def check_classes(count: int) -> None:
    if count > CLASSES:
        raise ValueError(
            f"there are {count:,} classes or more, over the limit of {CLASSES:,}; "
            "check that the labels are not ids, or merge rare classes"
        )


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse what could never fit. The system would kill the process, and say nothing."""
    if size > (most := memory()):
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, "
            f"but there are {most / 1e9:,.1f} GB; {remedy}"
        )


@functools.cache  # a small fit asks many times
def memory() -> float:
    """The bytes of this machine or its container; infinite where the system does not say."""
    sizes = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
