"""Which backend runs a call, and which body runs a kernel.

The backend is the argument, else that of `use_backend`, else that of the input's type. A kernel is
a pure function on arrays, with no randomness and no accounting, which a backend may replace.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from array_api_compat import array_namespace, is_jax_array, is_numpy_namespace, is_torch_array

from refimpl.dispatch.backend import Array, Backend

P = ParamSpec("P")
R = TypeVar("R")

_PACKAGES = {"numpy": "refimpl_cpu", "torch": "refimpl_torch", "jax": "refimpl_jax"}
BACKEND_NAMES = tuple(_PACKAGES)

KERNELS: dict[str, Callable[..., Any]] = {}
"""The reference body of each kernel that has been imported, by name."""

_override: ContextVar[str | None] = ContextVar("refimpl_backend", default=None)


@cache
def load_backend(name: str) -> Backend:
    if name not in _PACKAGES:
        raise ValueError(f"backend must be one of {', '.join(BACKEND_NAMES)}, not {name!r}")
    try:
        backend: Backend = importlib.import_module(f"{_PACKAGES[name]}.backend").BACKEND
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"the {name} backend cannot load ({error}); install refimpl with its [{name}] extra"
        ) from error
    return backend


def backend_of(x: Array) -> Backend:
    """The backend that owns `x`. Other libraries run the reference on their own arrays."""
    if isinstance(x, np.ndarray | np.generic):
        return load_backend("numpy")
    if is_torch_array(x):
        return load_backend("torch")
    if is_jax_array(x):
        return load_backend("jax")
    xp = array_namespace(x)
    return load_backend("numpy") if is_numpy_namespace(xp) else Backend(xp.__name__, xp)


def choose_backend(x: Array, name: str | None = None) -> Backend:
    name = _override.get() if name is None else name
    return backend_of(x) if name is None else load_backend(name)


def imported_backends() -> list[Backend]:
    """The optional backends whose library the program has imported already."""
    return [load_backend(name) for name in BACKEND_NAMES[1:] if sys.modules.get(name) is not None]


def tracing_backend() -> Backend | None:
    """The backend whose transform a random draw would be made under, if there is one."""
    tracing = []
    for backend in imported_backends():
        backend.refuse_second_draw()
        tracing += [backend] if backend.tracing() else []
    if len(tracing) > 1:
        raise RuntimeError("noise cannot be drawn under the transforms of two libraries at once")
    return tracing[0] if tracing else None


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compile` breaks its graph at this function, and so runs it each time."""

    disabled: list[Callable[P, R]] = []

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        body = function
        if "torch._dynamo" in sys.modules:  # else nothing is being compiled
            torch = sys.modules["torch"]
            if torch.compiler.is_dynamo_compiling():  # which would compile again for a new list
                return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-any-return]
            disabled[:] = disabled or [torch.compiler.disable(function)]
            body = disabled[0]
        return body(*args, **kwargs)

    return call


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Compute with one array library inside a `with` block, in this thread or task.

    Parameters
    ----------
    name
        "numpy", "torch" or "jax". Results still have the caller's array type, dtype and device.

    Examples
    --------
    >>> import refimpl
    >>> with refimpl.use_backend("numpy"):
    ...     refimpl.clip([3.0, 4.0]).round(3).tolist()
    [0.6, 0.8]
    """
    load_backend(name)
    token = _override.set(name)
    try:
        yield
    finally:
        _override.reset(token)


def kernel(reference: Callable[P, R]) -> Callable[P, R]:
    """List `reference`, and let the backend that owns its first array replace it."""
    name = reference.__name__
    KERNELS[name] = reference

    @wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        body: Callable[P, R] = _owner(args[0]).kernels.get(name, reference)
        return body(*args, **kwargs)

    return dispatch


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """A backend that has a compiler makes this pure function one step.

    Its keyword-only arguments are constants. It may use 64-bit types only if it is given one.
    """

    @wraps(function)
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
    package = importlib.import_module("refimpl")
    for name in package.__all__:  # between them, they import every kernel
        getattr(package, name)
    rows = [["kernel", *BACKEND_NAMES]]
    rows += [[name, *(_status(name, b) for b in BACKEND_NAMES)] for name in sorted(KERNELS)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")  # noqa: T201
