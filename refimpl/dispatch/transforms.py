"""A caller's own arrays, as a training loop hands them over: traced, compiled or nested.

The mechanisms call these, and so need not know which library or transform they run under.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from refimpl.dispatch.backend import Array, Run
from refimpl.dispatch.choice import backend_of, choose_backend, imported_backends, tracing_backend
from refimpl.dispatch.operations import constant, give_back, hand_over, to_host

P = ParamSpec("P")
R = TypeVar("R")

_LANES = 16


def compiled_whole(function: Callable[P, R]) -> Callable[P, R]:
    """Let `torch.compile` record a pure function's tensor operations, and not read its Python.

    It cannot follow the choice of a backend, and would break its graph there.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        if torch is None or not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        given = torch.utils._pytree.tree_leaves((args, kwargs))
        others = [x for x in given if not isinstance(x, torch.Tensor)]
        traceable = len(others) < len(given) and all(isinstance(x, (int, float)) for x in others)
        wrap = torch._dynamo.nonstrict_trace if traceable else torch.compiler.disable
        result: R = wrap(function)(*args, **kwargs)
        return result

    return call


def specialised(value: Any) -> Any:
    """`value`, but as a float if the compiler has made it a symbolic number."""
    torch = sys.modules.get("torch")
    symbolic = torch is not None and isinstance(value, torch.SymFloat | torch.SymInt)
    return float(value) if symbolic else value


def is_symbolic(x: Array) -> bool:
    """Whether a transform or torch's compiler stands in for this array's values."""
    if is_torch_array(x) and sys.modules["torch"].compiler.is_compiling():
        return True
    return backend_of(x).is_traced(x)


def is_readable(x: Array) -> bool:
    """Whether a result that is computed from `x` now can be looked at, and so be refused."""
    return not (backend_of(x).tracing() or is_symbolic(x))


def may_need_gradient(x: Array) -> bool:
    """Outside any transform, as a tensor of torch's autograd may."""
    return is_torch_array(x) and bool(x.is_floating_point())


def library_of(x: Array) -> str:
    return backend_of(x).name


def require_own_examples(name: str, examples: Array) -> None:
    """Refuse examples that may each be a sum of several devices' examples."""
    backend_of(examples).placement.require_own_examples(name, examples)


def registered_leaves(node: Any) -> tuple[list[Any], Callable[[Any], Any]] | None:
    """Of a container that a library knows, as JAX does Flax's: its leaves, and their way back."""
    return next(filter(None, (backend.flatten(node) for backend in imported_backends())), None)


def vector_norms(x: Array) -> Array:
    """Along the last axis, which is kept. No bit of a norm depends on its vector's place."""
    # CUDA adds the entries before a row's first aligned one apart, so every row must be aligned.
    if is_torch_array(x) and x.device.type != "cpu" and x.shape[-1] % _LANES:
        x = sys.modules["torch"].nn.functional.pad(x, (0, -x.shape[-1] % _LANES))
    return array_namespace(x).linalg.vector_norm(x, axis=-1, keepdims=True)


def clipped_directly(x: Array, max_norm: float | Array) -> Array | None:
    """The usual case of `clip_rows`, or None. On a small array, the general way is all calls."""
    return choose_backend(x).clip_rows(x, max_norm) if isinstance(max_norm, float) else None


def on_chosen_backend(
    function: Callable[[tuple[Array, ...], float | Array], Sequence[Array]],
    arrays: tuple[Array, ...],
    scalar: float | Array,
    dtype_of: Callable[[Array], Any],
) -> list[Array]:
    """`function(arrays, scalar)` where `use_backend` says, unless it is traced or differentiated.

    Its first results, one for each array, come back in that array's library.
    """
    if not isinstance(scalar, float) and library_of(scalar) != library_of(arrays[0]):
        if is_symbolic(scalar):  # so the arrays are constants of its trace
            arrays = tuple(hand_over(x, backend_of(scalar)) for x in arrays)
        else:
            scalar = float(backend_of(scalar).detach(scalar))
    backend = choose_backend(arrays[0])
    is_own = backend.name == library_of(arrays[0])
    if is_own or not isinstance(scalar, float) or not is_readable(arrays[0]):
        return list(function(arrays, scalar))
    with backend.with_float64():
        results = function(tuple(hand_over(x, backend) for x in arrays), scalar)
        return [*map(give_back, results, arrays, map(dtype_of, arrays)), *results[len(arrays) :]]


def in_place_of(values: Array, x: Array) -> Array:
    """Random host `values` with the library, dtype, devices and derivative of `x`."""
    if isinstance(x, np.ndarray | np.generic):  # as in every run of a compiled step
        return values
    backend = backend_of(x)
    with backend.with_float64():
        return backend.in_place_of(constant(backend.placement.one_draw(values, like=x), x), x)


def is_recording() -> bool:
    """Whether a random draw that is made now would be frozen into a traced program."""
    return tracing_backend() is not None


def call_in_each_run(run: Run, arrays: Sequence[Array], scale: Array | None) -> list[Array]:
    """Has the program that is being recorded call `run` on each array, whenever it runs."""
    backend = tracing_backend()
    assert backend is not None
    own = [x if backend_of(x) is backend else np.array(to_host(x)) for x in arrays]
    return backend.draw_traced(run, own, scale)
