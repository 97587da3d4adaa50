"""Which backend runs a call: the argument, else `use_backend`, else the input's type."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import numpy as np
from array_api_compat import array_namespace, is_jax_array, is_numpy_namespace, is_torch_array

from refimpl.dispatch.backend import Array, Backend

P = ParamSpec("P")
R = TypeVar("R")

_PACKAGES = {"numpy": "refimpl_cpu", "torch": "refimpl_torch", "jax": "refimpl_jax"}
BACKEND_NAMES = tuple(_PACKAGES)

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

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        body = function
        if "torch._dynamo" in sys.modules:  # else nothing is being compiled
            body = sys.modules["torch"].compiler.disable(function)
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
