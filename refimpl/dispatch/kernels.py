"""The table of kernels: pure functions on arrays, with no randomness and no accounting."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from refimpl.dispatch.backend import Backend
from refimpl.dispatch.choice import BACKEND_NAMES, backend_of, load_backend

P = ParamSpec("P")
R = TypeVar("R")

KERNELS: dict[str, Callable[..., Any]] = {}
"""Each kernel's reference body, by name."""


def kernel(reference: Callable[P, R]) -> Callable[P, R]:
    """List `reference`, and let the backend that owns its first array replace it."""
    name = reference.__name__
    KERNELS[name] = reference

    @functools.wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        body: Callable[P, R] = _owner(args[0]).kernels.get(name, reference)
        return body(*args, **kwargs)

    return dispatch


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """For a pure function that needs no tuning: a backend that has a compiler makes it one step."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        body: Callable[P, R] = _owner(args[0]).compile(function)
        return body(*args, **kwargs)

    return dispatch


def _owner(first: Any) -> Backend:
    return backend_of(first[0] if isinstance(first, tuple) else first)


def _status(kernel_name: str, backend_name: str) -> str:
    try:
        return "tuned" if kernel_name in load_backend(backend_name).kernels else "reference"
    except ModuleNotFoundError:
        return "not installed"


def show_backends() -> None:
    """Print a Markdown table of the operations that each backend has tuned.

    This imports torch and JAX, if they are installed.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.show_backends()
    | kernel | numpy | torch | jax |
    ...
    """
    rows = [["kernel", *BACKEND_NAMES]]
    rows += [[name, *(_status(name, b) for b in BACKEND_NAMES)] for name in sorted(KERNELS)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")  # noqa: T201
