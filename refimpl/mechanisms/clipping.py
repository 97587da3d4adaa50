"""Norm bounds that still hold after rounding."""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from refimpl import checks
from refimpl.dispatch import Array, compiled, detach, to_host
from refimpl.dispatch.transforms import (
    clipped_directly,
    compiled_whole,
    is_readable,
    is_symbolic,
    may_need_gradient,
    on_chosen_backend,
    require_own_examples,
    specialised,
    vector_norms,
)
from refimpl.mechanisms.arguments import (
    Tree,
    flatten,
    floating,
    require_finite,
    require_same_library,
)
from refimpl.mechanisms.scaling import MOST_IN_FLOAT32, clip_examples, working_type


@compiled_whole
def clip(x: Tree, clip_norm: float | Array = 1.0) -> Tree:
    """Scale an array, or a tree of them, down so that its L2 norm is at most `clip_norm`.

    The norm is over all entries of all leaves, which are treated as one row of `clip_rows`.
    Adding or removing a clipped tree moves a sum of them by at most `clip_norm`.

    Parameters
    ----------
    x
        An array of any shape, or dicts, lists and tuples of arrays. The result has its structure,
        and each leaf's type, device and floating dtype. A sparse leaf comes back dense.
    clip_norm
        The bound, which must be public. It may be traced, as in `clip_rows`.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.clip({"w": [3.0], "b": [4.0]})["w"].round(3).tolist()
    [0.6]
    """
    leaves, rebuild = flatten("x", x)
    return rebuild(_clipped(leaves, _bound("clip_norm", clip_norm), axes=0))


@compiled_whole
def clip_rows(x: Array, max_norm: float | Array = 1.0) -> Array:
    """Scale each row (the last axis) down so that its L2 norm is at most `max_norm`.

    Adding or removing a row then moves the sum of the rows by at most `max_norm`, which must
    be public. The bound is exact in the dtype returned, which is the input's.

    | row                             | result                              | derivative        |
    |---------------------------------|-------------------------------------|-------------------|
    | shorter than the bound, or zero | unchanged                           | the identity      |
    | longer, or at it up to rounding | a rounding error short of the bound | of max_norm·x/‖x‖ |
    | with a NaN or an infinity       | `ValueError`; zeros under a tracer  | zero              |

    Parameters
    ----------
    x
        An array with at least one axis. The result has its shape, type and device.
    max_norm
        The bound on each row. It may be a traced scalar, and has a derivative. A tracer cannot
        raise, so a traced bound that is not positive and finite turns every row into zeros.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.clip_rows([[3.0, 4.0], [0.3, 0.4]], max_norm=1.0).round(3).tolist()
    [[0.6, 0.8], [0.3, 0.4]]
    """
    max_norm = _bound("max_norm", max_norm)
    x = floating("x", x)
    if x.ndim == 0:
        raise ValueError("x must have rows, but it is a scalar")
    if (clipped := clipped_directly(x, max_norm)) is not None:
        return clipped
    return _clipped({"x": x}, max_norm, axes=x.ndim - 1)[0]


@compiled_whole
def clipped_sum(examples: Tree, max_norm: float | Array) -> Tree:
    """Clip each example to an L2 norm of `max_norm`, over all its leaves, and sum them.

    Adding or removing an example moves the result by at most `max_norm`, rounding included, and
    replacing one by twice that. The bound, the structure and the shapes after the first axis
    must be public. The number of examples need not be.

    The sum is scaled down just enough to make room for its rounding. It falls short by about
    1.5e-7 of itself for each `max_norm` of its norm in float32, and 5e-12 an example in float64.

    | input                                 | result                                            |
    |---------------------------------------|---------------------------------------------------|
    | no examples                           | zeros                                             |
    | an example of zeros, such as padding  | it adds nothing                                   |
    | an example with a NaN or an infinity  | `ValueError`; under a tracer, it adds nothing     |
    | a sparse leaf                         | dense, as if the leaf had been made dense first   |
    | a leaf in float16 or bfloat16         | float32, since rounding would break the bound     |
    | a float32 sum past 2¹⁶·`max_norm`     | `ValueError`; under a tracer, past 2¹⁶ examples   |

    Parameters
    ----------
    examples
        An array, or dicts, lists and tuples of arrays, with the example as first axis. The result
        has the same structure, without that axis.
    max_norm
        The bound on each example. It may be traced, as in `clip_rows`.

    Examples
    --------
    >>> import refimpl
    >>> gradients = {"w": [[3.0, 0.0], [0.1, 0.2]], "b": [4.0, 0.0]}
    >>> refimpl.clipped_sum(gradients, max_norm=1.0)["w"].round(3).tolist()
    [0.7, 0.2]
    """
    max_norm = _bound("max_norm", max_norm)
    leaves, rebuild = flatten("examples", examples)
    first = next(iter(leaves), "")
    for path, x in leaves.items():
        require_own_examples(path, x)
        if x.ndim == 0:
            raise ValueError(f"{path} must have the examples as its first axis, but it is a scalar")
        if x.shape[0] != leaves[first].shape[0]:
            raise ValueError(
                f"{first} has {leaves[first].shape[0]} examples but {path} has {x.shape[0]}; "
                "the first axis of every leaf must be the examples"
            )
    sums = _clipped(leaves, max_norm, axes=1, add=True)
    if leaves:
        require_precision(sums, leaves[first].shape[0], max_norm)
    return rebuild(sums)


def require_precision(sums: list[Array], count: int, max_norm: float | Array) -> None:
    """Refuse sums of `count` clipped examples that float32 would shorten too much."""
    if count <= MOST_IN_FLOAT32:
        return
    xp = array_namespace(*sums)
    if all(total.dtype != xp.float32 for total in sums):
        return
    if is_readable(sums[0]):
        norm = math.hypot(*(np.linalg.norm(to_host(total).astype(float)) for total in sums))
        bound = max_norm if isinstance(max_norm, float) else float(to_host(max_norm))
        if norm <= MOST_IN_FLOAT32 * bound:
            return
    raise ValueError(
        f"a sum of more than {MOST_IN_FLOAT32:,} times max_norm is too coarse in float32 to keep "
        "its bound. Pass the examples in float64 (JAX needs jax_enable_x64 for that)"
    )


def shrink_rows(x: Array, max_norm: float) -> Array:
    """`clip_rows` with no checks: a row that is not finite becomes zero."""
    return clip_examples((x,), max_norm, x.ndim - 1, False)[0]


def _bound(name: str, value: Any) -> float | Array:
    """A checked number, or else a scalar array that is traced or may carry a derivative."""
    if type(value) is float and 0 < value < math.inf:
        return value
    if not is_array_api_obj(value):
        return checks.positive(name, specialised(value))
    xp = array_namespace(value)
    if value.shape != () or not xp.isdtype(value.dtype, ("real floating", "integral")):
        raise TypeError(f"{name} must be a number, not {value.dtype} of shape {tuple(value.shape)}")
    if is_symbolic(value):
        return floating(name, value)
    number = checks.positive(name, detach(value))
    return value if may_need_gradient(value) else number


def _clipped(
    leaves: dict[str, Array], max_norm: float | Array, axes: int, add: bool = False
) -> list[Array]:
    """The leaves, with each example clipped. The first `axes` axes count the examples."""
    if not leaves:
        return []
    require_same_library(**leaves)
    # Overflows and NaNs arise only in values that are tested for them.
    with np.errstate(all="ignore"):
        *results, finite = on_chosen_backend(
            lambda arrays, bound: clip_examples(arrays, bound, axes, add),
            tuple(leaves.values()),
            max_norm,
            working_type if add else lambda x: x.dtype,
        )
    if is_readable(finite) and not array_namespace(finite).all(finite):
        for path, x in leaves.items():
            require_finite(path, x)
    return results


@compiled
def unit_rows(x: Array) -> Array:
    """Scale each row to a norm just below 1, however large or small. Zero rows stay zero."""
    xp = array_namespace(x)
    tiny = float(xp.finfo(x.dtype).smallest_normal)
    # Dividing by the largest magnitude keeps the squares within range. XLA divides by taking the
    # reciprocal, and flushes a subnormal one to zero.
    peaks = xp.maximum(xp.max(x, axis=-1, keepdims=True), -xp.min(x, axis=-1, keepdims=True))
    scaled = x / xp.clip(peaks, min=tiny, max=1 / tiny)
    norms = vector_norms(scaled)
    scaled *= safely_below(1.0, x) / xp.where(norms > 0, norms, xp.ones_like(norms))
    return scaled


def safely_below(bound: float, x: Array) -> float:
    """`bound`, less the worst rounding error in taking the norm of a row of `x` and scaling it."""
    return bound / (1 + (int(x.shape[-1]) / 2 + 8) * float(array_namespace(x).finfo(x.dtype).eps))
