"""What the array API lacks. The reference calls these, and so never asks which backend it is on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl.dispatch.backend import Array, Backend, Sharded
from refimpl.dispatch.choice import backend_of, choose_backend, load_backend

_PLAIN = np.dtype(np.float32), np.dtype(np.float64)


def known_backend(name: str | None) -> str | None:
    """A user's `backend=`, once it is known to load."""
    return None if name is None else load_backend(name).name


@contextmanager
def computing(like: Array, name: str | None = None) -> Iterator[Backend]:
    """Full precision on the backend of that name, or else that of `like`. For `hand_over`."""
    backend = choose_backend(like, name)
    with ExitStack() as stack:
        for each in (backend, backend_of(like)):
            stack.enter_context(each.full_precision())
        yield backend


def is_plain(x: Any, name: str | None = None) -> bool:
    """Whether `x` is a matrix that is computed on as it is, with no `computing` or `hand_over`."""
    is_matrix = type(x) is np.ndarray and x.ndim == 2 and x.size > 0
    return is_matrix and x.dtype in _PLAIN and choose_backend(x, name).name == "numpy"


def table_products(x: Array, features: Any, coef: Array, name: str | None) -> Array | None:
    """The chosen backend's short cut to a table's scores, if it has one."""
    return choose_backend(x, name).table_products(x, features, coef)


def with_float64(like: Array) -> AbstractContextManager[object]:
    return backend_of(like).with_float64()


def detach(x: Array) -> Array:
    return backend_of(x).detach(x)


def is_traced(value: object) -> bool:
    """Whether a transform has wrapped this array, so that it has no value to read."""
    return is_array_api_obj(value) and backend_of(value).is_traced(value)


def under_tracer(like: Array) -> bool:
    """Whether a value that the host makes for `like` would be frozen into a traced program."""
    return backend_of(like).tracing()


def concat(parts: list[Array]) -> Array:
    """Along the first axis, and split over devices as the parts are."""
    return backend_of(parts[0]).placement.concat(parts)


def keep_layout(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, which may slice and reshape freely, in the shape and layout of `x`."""
    return backend_of(x).placement.keep_layout(function, x)


def map_vectors(function: Callable[[Array], Array], x: Array, keep_layout: bool = False) -> Array:
    """`function` of each device's part of `x`. It must treat each vector (last axis) alone.

    Vectors that were split over devices come back whole, unless `keep_layout` is set.
    """
    return backend_of(x).placement.map_vectors(function, x, keep_layout=keep_layout)


def one_draw(noise: Array, like: Array) -> Array:
    """The same host `noise` in every process that holds some of `like`."""
    return backend_of(like).placement.one_draw(noise, like=like)


# Moving arrays between the caller, a backend and the host.


def to_host(x: Array) -> Array:
    return backend_of(x).to_numpy(x)


def working_dtype(x: Array) -> Any:
    """float64 for float64 input, else float32: no sum is taken in less."""
    xp = array_namespace(x)
    return xp.float64 if x.dtype == xp.float64 else xp.float32


def result_dtype(x: Array) -> Any:
    xp = array_namespace(x)
    return x.dtype if xp.isdtype(x.dtype, "real floating") else xp.float32


def sharding_of(x: Any) -> Sharded | None:
    return backend_of(x).sharded(x) if is_array_api_obj(x) else None


def constant(values: Any, like: Array, dtype: Any = None) -> Array:
    """Host `values` as an array beside `like`, in its dtype unless another is given.

    On a mesh they are split as `like` is if they have its shape, and else replicated.
    """
    dtype = like.dtype if dtype is None else dtype
    # torch shares memory with NumPy, and accepts neither read-only nor reversed arrays.
    values = np.require(values, requirements=["C", "W"])
    return backend_of(like).placement.upload(values, like, dtype)


def beside(x: Array, like: Array) -> Array:
    """`x` in the library, device and dtype of `like`. Within a library it avoids the host."""
    if type(x) is type(like) is np.ndarray:
        return x.astype(like.dtype, copy=False)
    backend = backend_of(like)
    if backend_of(x).name != backend.name:
        return constant(to_host(x), like)
    return backend.xp.astype(
        backend.placement.move(backend.detach(x), like), like.dtype, copy=False
    )


def unsplit(x: Any) -> Any:
    """`x` whole on each of its devices, so that it can be sliced anywhere. Or any other value."""
    return backend_of(x).placement.move(x, x) if is_array_api_obj(x) else x


def hand_over(x: Array, backend: Backend) -> Array:
    """`x` as an array of `backend`: itself if it is one, else on the default device."""
    if backend_of(x).name == backend.name:
        return x
    return backend.xp.asarray(np.require(to_host(x), requirements=["C", "W"]))


def runner_of(backend: Backend, like: Array) -> Backend:
    """NumPy, if `backend` would compute on its array `like` in the CPU's memory. Else itself."""
    return load_backend("numpy") if backend.shares_cpu_kernels(like) else backend


def give_back(result: Array, like: Array, dtype: Any = None) -> Array:
    """`result` in the array type and device of `like`, and its dtype unless another is given."""
    if backend_of(result).name != backend_of(like).name:
        return constant(to_host(result), like, dtype)
    dtype = like.dtype if dtype is None else dtype
    return array_namespace(like).astype(result, dtype, copy=False)
