"""A JAX operation that sends arrays to the host, and gets them back with noise.

The noise is added there, so the device needs no float64. `io_callback` would not do: it has no
derivative, and under `vmap` it calls back once for all if its input is not mapped.

It needs private parts of JAX, which set the `jax` extra's upper bound. Each is imported by name, so
a JAX that lacks one raises, and never shares a draw in silence.
"""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.callback import _callback_op_sharding as callback_sharding
from jax._src.core import no_axis_name
from jax._src.effects import remat_allowed_effects
from jax._src.shard_map import ShardMapTrace
from jax.experimental.hijax import control_flow_allowed_effects
from jax.extend.core import Effect, Jaxpr, Primitive, jaxprs_in_params
from jax.extend.core.primitives import remat_p, while_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import custom_partial_eval_rules

from refimpl.accounting import BudgetExceededError
from refimpl.dispatch import constant, one_draw, to_host
from refimpl.dispatch.backend import Run
from refimpl_jax import replicas
from refimpl_jax.placement import types_record_copies

# The arguments are `leaves` arrays, and then the scale if it is traced.
noise_p = Primitive("refimpl_noise")
_callback_p = Primitive("refimpl_noise_callback")
noise_p.multiple_results = _callback_p.multiple_results = True


def draw_traced(run: Run, arrays: list[Array], scale: Array | None) -> list[Array]:
    if _folding_constants():
        raise RuntimeError("under ensure_compile_time_eval, one draw of noise would be frozen in")
    if jax.sharding.get_abstract_mesh().manual_axes:
        for x in arrays:
            if not isinstance(x, jax.core.Tracer):
                replicas.refuse_constant(frozenset())
    arguments = [jnp.asarray(x) for x in arrays] + ([] if scale is None else [scale])
    return list(noise_p.bind(*arguments, run=run, leaves=len(arrays)))


def _types(*avals: Any, run: Run, leaves: int) -> Any:
    return list(avals[:leaves]), {_DRAWS}


def _at_once(*arguments: Array, run: Run, leaves: int) -> list[Array]:
    """Under `vmap` or `grad` alone there is nothing to compile."""
    arrays = [jnp.asarray(x) for x in arguments]
    scale = to_host(arrays[leaves]) if len(arrays) > leaves else None
    noised = run(0, [to_host(x).astype(x.dtype) for x in arrays[:leaves]], scale, 0)
    return [constant(one_draw(y, like=x), like=x) for y, x in zip(noised, arrays, strict=False)]


def _derivative(primals: Any, tangents: Any, *, run: Run, leaves: int) -> Any:
    if any(not isinstance(tangent, ad.Zero) for tangent in tangents[leaves:]):
        raise RuntimeError(
            "the noise has no derivative with respect to its scale; use stop_gradient on the scale"
        )
    return noise_p.bind(*primals, run=run, leaves=leaves), list(tangents[:leaves])


def _mapped(axis: Any, arguments: Any, dims: Any, *, run: Run, leaves: int) -> Any:
    """An input that is not mapped gets a draw for each element too, as it would in a loop."""
    if axis.name is not no_axis_name and None in dims[:leaves]:
        raise RuntimeError(
            f"the array to be noised is the same all along vmap's axis {axis.name!r}. It may be "
            "one value, which needs one draw, or one for each element; add the noise outside"
        )
    in_front = [
        batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim in zip(arguments, dims, strict=True)
    ]
    return noise_p.bind(*in_front, run=run, leaves=leaves), [0] * leaves


def _lower(ctx: Any, *arguments: Any, run: Run, leaves: int) -> Any:
    groups = defaultdict(list)
    for leaf, copies in enumerate(_axes_of_copies(ctx.avals_in[:leaves], run)):
        groups[copies].append(leaf)

    def noised(*arrays: Array) -> list[Array]:
        results: dict[int, Array] = {}
        for copies, group in groups.items():
            chosen = [arrays[leaf] for leaf in group]
            outputs = _on_host(run, group, chosen, arrays[leaves:], copies)
            results.update(zip(group, outputs, strict=True))
        return [results[leaf] for leaf in range(leaves)]

    return mlir.lower_fun(noised)(ctx, *arguments)


def _axes_of_copies(avals: Any, run: Run) -> list[tuple[Any, ...]]:
    """For each array, the axes of `pmap` or `shard_map` along which it is replicated."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:  # the compiler calls back once for a whole array, however it is sharded
        return [()] * len(avals)
    program = _whole_program()
    uses = [] if program is None else replicas.origins_of_inputs(program, run)
    typed = types_record_copies()
    if program is None and not typed:
        raise RuntimeError("to add noise under shard_map(check_vma=False) or pmap, compile it")

    def is_replicated(leaf: int, axis: Any) -> bool:
        varying = axis in avals[leaf].manual_axis_type.varying if typed else None
        return replicas.is_replicated([use[leaf] for use in uses], axis, varying)

    return [tuple(a for a in axes if is_replicated(leaf, a)) for leaf in range(len(avals))]


def _on_host(
    run: Run, leaves: list[int], arrays: list[Array], scale: Any, copies: tuple[Any, ...]
) -> list[Array]:
    """Of the devices that hold copies, the first draws, and the others add zeros to its result."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    device = lax.axis_index(axes) if axes else jnp.int32(0)
    kinds = {(x.dtype, jax.typeof(x).sharding.mesh.empty) for x in arrays}
    if len(arrays) > 1 and not (axes or scale) and kinds == {(np.dtype("float32"), True)}:
        # End to end, as the host would lay them: each argument of a callback costs much time.
        (joined,) = _on_host(run, leaves[:1], [jnp.concat([x.ravel() for x in arrays])], (), ())
        parts = lax.split(joined, [x.size for x in arrays])
        return [part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]
    if copies:
        device = jnp.where(lax.axis_index(copies) == 0, device, -1)
        scale = [lax.pmax(s, copies) for s in scale]

    def callback(device: Any, *values: Any) -> tuple[Any, ...]:
        scales = values[-1] if scale else None
        number = None if device < 0 else int(device)
        own = [np.asarray(x) for x in values[: len(leaves)]]
        try:
            noised = run(leaves[0], own, scales, number)
        except BudgetExceededError:
            if not copies:
                raise
            # Only this device has the error, and the others would wait for it for ever.
            logging.getLogger("refimpl").exception("the noisy value is replaced by NaN")
            noised = [np.full_like(x, np.nan) for x in own]
        return tuple(np.asarray(y, x.dtype) for y, x in zip(noised, own, strict=True))

    results = _callback_p.bind(device, *arrays, *scale, callback=callback, leaves=len(leaves))
    if copies:
        return list(lax.psum(list(results), copies))
    # Returned directly from a sharded program, a result would be zeros on all devices but one.
    results = lax.optimization_barrier(results)
    layouts = [jax.typeof(x).sharding for x in arrays]
    return [
        jax.sharding.reshard(y, layout) if any(layout.spec) else y
        for y, layout in zip(results, layouts, strict=True)
    ]


def _callback_types(device: Any, *avals: Any, callback: Any, leaves: int) -> Any:
    """The results are whole, and vary wherever the device's number does."""
    whole = partial(jax.sharding.NamedSharding, spec=jax.P())
    return [
        aval.update(sharding=whole(aval.sharding.mesh), manual_axis_type=device.manual_axis_type)
        for aval in avals[:leaves]
    ], {_DRAWS}


def _lower_callback(ctx: Any, *arguments: Any, callback: Any, leaves: int) -> Any:
    sharding = callback_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    results, _, _ = mlir.emit_python_callback(
        ctx,
        callback,
        None,
        list(arguments),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=sharding,
    )
    return results


class _Draws(Effect):
    """An effect is never merged with its like, and `jax.checkpoint` saves its result."""


_DRAWS = _Draws()
for _allowed in (mlir.lowerable_effects, control_flow_allowed_effects, remat_allowed_effects):
    _allowed.add_type(_Draws)


def _keep_in_loops(primitive: Primitive) -> None:
    """To differentiate `scan`, JAX moves out what has the same inputs each time, effects too.

    It moves a `while_loop` or a checkpoint whole, without a look inside, so their rules are
    wrapped as well. For a program that draws no noise, they do what they did.
    """
    if jax.__version_info__ >= (0, 12, 2):  # from here on, it moves nothing out
        return
    from jax._src.lax.control_flow.loops import _scan_known_hoisting, _scan_partial_eval_custom

    def keep(kept: Primitive) -> None:
        rule = custom_partial_eval_rules.get(kept)

        def partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
            draws = kept is primitive or any(_DRAWS in j.effects for j in jaxprs_in_params(params))
            if draws and _caller(_scan_known_hoisting, _scan_partial_eval_custom) is not None:
                if not tracers:  # it would count as known
                    raise RuntimeError("a differentiated scan would reuse noise on a constant")
                tracers = tuple(map(trace.instantiate_const, tracers))
            elif rule is not None:
                return rule(trace, *tracers, **params)
            return trace.default_process_primitive(kept, tracers, params)

        custom_partial_eval_rules[kept] = partial_eval

    for kept in (primitive, while_p, remat_p):
        keep(kept)


def _folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is on."""
    return bool(jax.config.values["eager_constant_folding"])


def _whole_program() -> Jaxpr | None:
    """The program being lowered, unless it is one operation of a `shard_map` that runs eagerly."""
    frame = _caller(mlir.lower_jaxpr_to_module)
    if frame is None or _caller(ShardMapTrace.process_primitive) is not None:
        return None
    program: Jaxpr = frame.f_locals["jaxpr"].jaxpr
    return program


def _caller(*functions: Callable[..., Any]) -> FrameType | None:
    codes = [inspect.unwrap(function).__code__ for function in functions]
    frame = inspect.currentframe()
    while frame is not None and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return frame


noise_p.def_impl(_at_once)
noise_p.def_effectful_abstract_eval(_types)
_callback_p.def_effectful_abstract_eval(_callback_types)
ad.primitive_jvps[noise_p] = _derivative
batching.fancy_primitive_batchers[noise_p] = _mapped
_keep_in_loops(noise_p)
mlir.register_lowering(noise_p, _lower, cacheable=False)
mlir.register_lowering(_callback_p, _lower_callback, cacheable=False)
