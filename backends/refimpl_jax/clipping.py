"""Clipping under any transform, with or without x64.

JAX cannot differentiate float64 code once x64 is off again. So all of it lies in one compiled
function that no tangent enters, and the derivative is given apart, in the leaves' own dtypes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from refimpl.dispatch import load_backend
from refimpl.mechanisms import scaling
from refimpl.mechanisms.scaling import FAN_IN, Outer, Scaling

Leaves = tuple[Any, ...]
"""Arrays. Those of a sum may be `Outer`s."""
Slicer = Callable[[Array], Array]

_SLICES = 8
_SLICE_FROM = 2**10  # entries of an example; fewer are not worth the longer compilation


def clip_examples(leaves: Leaves, max_norm: float | Array, axes: int, add: bool) -> Leaves:
    if isinstance(max_norm, float) and all(map(_is_plain, leaves)):
        on_host = load_backend("numpy").kernels["clip_examples"]
        *results, finite = on_host(tuple(map(np.asarray, leaves)), max_norm, axes, add)
        return *map(_beside, results, leaves), finite
    if add:
        leaves = tuple(map(_factored, leaves))
    # A Python float would be rounded to float32 on its way in, and perhaps up.
    bound = np.array([max_norm]).view(np.uint32) if isinstance(max_norm, float) else max_norm
    *results, finite = _on_any_mesh(leaves, bound, axes, add)
    if not add and not isinstance(finite, jax.core.Tracer):
        results = list(map(_sharded_like, results, leaves))
    return *results, finite


def clip_rows(x: Any, max_norm: float) -> Array | None:
    clipped = load_backend("numpy").clip_rows(np.asarray(x), max_norm) if _is_plain(x) else None
    return None if clipped is None else _beside(clipped, x)


_copied = jax.jit(lambda values: values)


def _beside(values: Any, x: Array) -> Any:
    if not x.committed and values.size < 2**17:  # a copy is then quicker than `device_put`'s checks
        return _copied(values)
    return jax.device_put(values, x.sharding if x.committed else None, may_alias=True)


def _is_plain(x: Any) -> bool:
    """Whether the CPU's kernels can read it where it lies."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, Array) or x.dtype != np.float32:
        return False
    device: Any = x.device
    return isinstance(x.sharding, SingleDeviceSharding) and device.platform == "cpu"


def _factored(x: Array) -> Array | Outer:
    """Under `jit`, a linear layer's gradients as their two factors: XLA then never builds them.

    A tracer's `parent` is private to JAX. Without it, or for any other product, `x` stays whole.
    """
    if x.ndim != 3 or not jax.typeof(x).sharding.mesh.empty:
        return x
    step, order = getattr(x, "parent", None), 1
    if step is not None and step.primitive is lax.transpose_p:
        if tuple(step.params["permutation"]) != (0, 2, 1):
            return x
        step, order = getattr(step.in_tracers[0], "parent", None), -1
    if step is None or step.primitive is not lax.dot_general_p:
        return x
    (_, batch), factors = step.params["dimension_numbers"], step.in_tracers[::order]
    # With an inner size above 1, as for a sequence, the norm would have terms that cancel.
    is_outer = [each.size for each in factors] == [len(x) * size for size in x.shape[1:]]
    if batch != ((0,), (0,)) or not is_outer or any(a.dtype != np.float32 for a in (x, *factors)):
        return x
    vectors = (each.reshape(len(x), size) for each, size in zip(factors, x.shape[1:], strict=True))
    # XLA may read a subnormal number as zero in one place only, and the other factor may be huge.
    return Outer(*(jnp.where(abs(v) < np.finfo(np.float32).smallest_normal, 0, v) for v in vectors))


@functools.partial(jax.jit, static_argnames="axes")
def square_sums(x: Array, axes: int) -> Array:
    """XLA's CPU reductions in float64 are slow, so an elementwise sum of slices goes first."""
    within = tuple(range(axes, x.ndim))
    axis = next((a for a in within if x.shape[a] >= _SLICES), None)
    if axis is None or math.prod(x.shape[axes:]) < _SLICE_FROM or jax.default_backend() != "cpu":
        return jnp.sum(jnp.square(x.astype(jnp.float64)), within)
    step = x.shape[axis] // _SLICES
    *slices, rest = jnp.split(x, [step * (i + 1) for i in range(_SLICES)], axis)
    total = sum(jnp.square(part.astype(jnp.float64)) for part in slices)
    # The selection keeps the loop apart from the reduction, which would copy every slice.
    total = jnp.where(total >= 0, total, jnp.inf)
    return jnp.sum(total, within) + jnp.sum(jnp.square(rest.astype(jnp.float64)), within)


def _sharded_like(result: Array, x: Array) -> Array:
    return jax.device_put(result, x.sharding) if isinstance(x.sharding, NamedSharding) else result


@functools.partial(jax.jit, static_argnames=("axes", "add"))
def _on_any_mesh(leaves: Leaves, bound: Array, axes: int, add: bool) -> Leaves:
    """Explicit axes refuse slices and products along them, so they are automatic meanwhile."""
    layouts = [jax.typeof(_dense(x)).sharding for x in leaves]
    mesh = next((each.mesh for each in layouts if each.mesh.explicit_axes), None)
    clip = functools.partial(_clip_stored, axes=axes, add=add)
    if mesh is None:
        return clip(leaves, bound)
    specs = [PartitionSpec(*each.spec[add:]) for each in layouts]
    out = *specs, PartitionSpec(*layouts[0].spec[:axes])
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(clip, axes=mesh.explicit_axes, out_sharding=out)
        results: Leaves = automatic(leaves, bound)
    return results


def _clip_stored(leaves: Leaves, bound: Array, axes: int, add: bool) -> Leaves:
    """`_clip` in a branch that is always taken, so that XLA must store the leaves first.

    Else it may compute a leaf once for its norm and again to scale it, and round the two apart.
    A barrier on the leaves will not do: on a CPU it is dropped before operations are fused.
    """
    clip = jax.jit(functools.partial(_clip, axes=axes, add=add))

    def zeros(leaves: Leaves, bound: Array) -> Leaves:
        return tuple(map(jnp.zeros_like, clip(leaves, bound)))

    results: Leaves = lax.cond(lax.optimization_barrier(True), clip, zeros, leaves, bound)
    return results


def _clip(leaves: Leaves, bound: Array, axes: int, add: bool) -> Leaves:
    constants = lax.stop_gradient((leaves, bound))
    with jax.enable_x64(True):
        found, sums = _in_float64(*constants, axes, add)
    return *_apply(leaves, None if bound.ndim else bound, found, sums), found.finite


@functools.partial(jax.jit, static_argnames=("axes", "add"))
def _in_float64(leaves: Leaves, bound: Array, axes: int, add: bool) -> tuple[Scaling, Leaves]:
    exact = lax.bitcast_convert_type(bound, jnp.float64) if bound.ndim else bound
    exact = exact.astype(jnp.float64)
    found = scaling.find_scaling(leaves, exact, axes, add, False, square_sums)
    sums = scaling.rounded_sums([_sum(x, found) for x in leaves], leaves, exact) if add else ()
    return found, tuple(sums)


@jax.custom_jvp
def _apply(leaves: Leaves, bound: Array | None, found: Scaling, sums: Leaves) -> Leaves:
    return sums or tuple(scaling.scaled(x, found) for x in leaves)


def _dense(x: Array | Outer) -> Any:
    return x.dense() if isinstance(x, Outer) else x


def _product(a: Array, b: Array) -> Array:
    """Over the first axes. `jnp`'s name their dtype, which `vmap` narrows once x64 is off again."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), "highest")


def _sum(x: Array | Outer, found: Scaling) -> Any:
    """A tree of elementwise sums, and then a product: `scaling` allows its depth.

    XLA would merge reductions, and on a CPU is slow to reduce or reshape a leaf as it scales it.
    """
    if isinstance(x, Outer):
        return scaling.outer_sum(x, found, _product)

    def total(pick: Callable[[Slicer], Array], count: int, is_small: bool) -> Array:
        if is_small:
            return _product(jnp.ones(count), pick(lambda a: a))
        whole = count // _SLICES * _SLICES
        # Neighbours are added, since they lie on one device if the examples are sharded.
        eighths = [
            functools.partial(lax.slice_in_dim, start_index=i, limit_index=whole, stride=_SLICES)
            for i in range(_SLICES)
        ]
        sums = functools.reduce(jnp.add, map(pick, eighths))
        rest = total(lambda _: pick(lambda a: a[whole:]), count - whole, True)
        return total(lambda cut: cut(sums), len(sums), len(sums) <= FAN_IN) + rest

    def clipped(cut: Slicer) -> Array:
        terms: Array = scaling.float64_terms(cut(x), jax.tree.map(cut, found))
        return terms

    is_small = len(x) < _SLICES or (x.size < _SLICE_FROM * _SLICES and len(x) <= FAN_IN)
    return total(clipped, len(x), is_small)


@_apply.defjvp
def _apply_jvp(
    primals: tuple[Leaves, Array | None, Scaling, Leaves], tangents: tuple[Leaves, ...]
) -> tuple[Leaves, Leaves]:
    _, _, found, sums = primals

    def differentiable(leaves: Leaves, bound: Array | None) -> Leaves:
        leaves = tuple(map(_dense, leaves))
        ratio = scaling.derivative_ratio(leaves, bound, found, lambda v: v / lax.stop_gradient(v))
        if sums:
            return tuple(scaling.product(x, found, ratio).sum(0) for x in leaves)
        return tuple(scaling.scaled(x, found, ratio) for x in leaves)

    return _apply(*primals), jax.jvp(differentiable, primals[:2], tangents[:2])[1]
