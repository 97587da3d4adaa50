"""Noise under `torch.func`, and the transforms under which it is refused.

torch has no public way to ask which transforms are running, so this uses private ones.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.function import BackwardCFunction
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from refimpl.dispatch.backend import Run

_NO_SCALE_GRADIENT = "the noise has no derivative with respect to its scale; detach the scale"


def tracing() -> bool:
    return _functorch.peek_interpreter_stack() is not None or _recording()


def _recording() -> bool:
    """Whether tensor operations are being written down, to be run again without Python."""
    return (
        torch._C._get_tracing_state() is not None
        or torch.compiler.is_exporting()
        or is_fx_symbolic_tracing()
        or (
            not torch.compiler.is_dynamo_compiling()
            and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        )
    )


def refuse_second_draw() -> None:
    """Activation checkpointing runs the forward pass again, inside the backward one.

    A hook may draw there, since it is not a repeat. Other libraries' checkpoints are autograd
    functions that switch gradients back on.
    """
    if torch._C._current_graph_task_id() == -1:
        return
    node = torch._C._current_autograd_node()
    repeating = isinstance(node, BackwardCFunction) and torch.is_grad_enabled()
    frame = inspect.currentframe()
    # Above the innermost backward pass, a checkpoint has finished its repeat.
    while frame is not None and not repeating and frame.f_code.co_name != "_engine_run_backward":
        repeating = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        frame = frame.f_back
    if repeating:
        raise RuntimeError(
            "activation checkpointing is drawing the noise again, so the gradients would belong "
            "to other noise than the output; add the noise outside the checkpointed function"
        )


def draw_traced(run: Run, arrays: list[Tensor], scale: Tensor | None) -> list[Tensor]:
    if _recording():
        raise RuntimeError(
            "noise cannot be drawn under torch.jit.trace, torch.export or torch.fx: one draw would "
            "be frozen in and reused. Add it outside the traced code, or use torch.compile"
        )
    tensors = map(torch.as_tensor, arrays)
    return list(_Noise.apply(run, len(arrays), scale, *tensors, *_mapped_markers()))


def has_derivative(x: Tensor) -> bool:
    # A tensor that `vmap` has wrapped does not say whether the one inside needs a gradient.
    if _functorch.is_functorch_wrapped_tensor(x):
        return True
    return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None


def in_place_of(values: Tensor, x: Tensor) -> Tensor:
    return values + (x - x.detach()) if has_derivative(x) else values


def _mapped_markers() -> list[Tensor]:
    """A tensor that each `vmap` maps. Without one, it would skip a call on an unmapped input."""
    markers = []
    for transform in _functorch.get_interpreter_stack() or ():
        if transform.key() == _functorch.TransformType.Vmap:
            with torch._C._DisableFuncTorch():
                size = _functorch.CVmapInterpreterPtr(transform).batchSize()
                markers.append(_functorch._add_batch_dim(torch.empty(size), 0, transform.level()))
    return markers


class _Noise(torch.autograd.Function):
    """After the scale come `count` tensors to be noised, and then the markers."""

    @staticmethod
    def forward(run: Run, count: int, scale: Tensor | None, *rest: Tensor) -> tuple[Tensor, ...]:
        scales = None if scale is None else scale.cpu().double().numpy(force=True)
        noised = run(0, list(rest[:count]), scales, 0)
        return tuple(y.clone() if y is x else y for y, x in zip(noised, rest, strict=False))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[2]:
            raise RuntimeError(_NO_SCALE_GRADIENT)
        markers = len(ctx.needs_input_grad) - 3 - len(gradients)
        return None, None, None, *gradients, *[None] * markers

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if tangents[2] is not None:
            raise RuntimeError(_NO_SCALE_GRADIENT)
        pairs = zip(ctx.saved_tensors, tangents[3:], strict=False)
        return tuple(torch.zeros_like(y) if tangent is None else tangent for y, tangent in pairs)

    @staticmethod
    def vmap(info: Any, dims: Any, run: Run, count: int, scale: Any, *rest: Any) -> Any:
        if info.randomness == "same":
            raise RuntimeError("under vmap(randomness='same'), the elements would share noise")
        if None in dims[3 : 3 + count] and dims[2] is None and info.randomness != "different":
            # `jacfwd` maps like this, and its columns would belong to different noise.
            raise RuntimeError(
                "vmap does not map this input, so noising it would release one value many times. "
                "Add the noise outside, or pass randomness='different' to get a draw for each"
            )

        def in_front(values: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return values.expand(info.batch_size, *values.shape)
            return values.movedim(dim, 0)

        scale = None if scale is None else in_front(scale, dims[2])
        tensors = map(in_front, rest[:count], dims[3:])
        markers = [x for x, dim in zip(rest[count:], dims[3 + count :], strict=True) if dim is None]
        return _Noise.apply(run, count, scale, *tensors, *markers), (0,) * count
