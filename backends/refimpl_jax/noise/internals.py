"""All that the noise needs of JAX's private parts, which set the `jax` extra's upper bound.

Each is imported by name, so a JAX that lacks one raises, and never shares a draw in silence.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jax._src.callback import _callback_op_sharding as callback_sharding
from jax._src.core import no_axis_name
from jax._src.effects import remat_allowed_effects
from jax._src.shard_map import ShardMapTrace
from jax.experimental.hijax import control_flow_allowed_effects
from jax.extend.core import Effect, Jaxpr, Primitive, jaxprs_in_params
from jax.extend.core.primitives import remat_p, while_p
from jax.interpreters import mlir
from jax.interpreters.partial_eval import custom_partial_eval_rules

__all__ = [
    "DRAWS",
    "callback_sharding",
    "folding_constants",
    "keep_in_loops",
    "no_axis_name",
    "whole_program",
]


class _Draws(Effect):
    """An effect is never merged with its like, and `jax.checkpoint` saves its result."""


DRAWS = _Draws()
for _allowed in (mlir.lowerable_effects, control_flow_allowed_effects, remat_allowed_effects):
    _allowed.add_type(_Draws)


def keep_in_loops(primitive: Primitive) -> None:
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
            draws = kept is primitive or any(DRAWS in j.effects for j in jaxprs_in_params(params))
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


def folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is on."""
    return bool(jax.config.values["eager_constant_folding"])


def whole_program() -> Jaxpr | None:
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
