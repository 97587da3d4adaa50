"""The sum of a model's clipped per-example gradients, without building those of linear layers.

`vmap` runs the model on each example alone, with weights of its own, so one backward pass gives
each example's gradient. Where a linear layer meets one vector, that gradient is the outer product
of the error at its output and its input. The layer then uses the shared weight, and keeps those.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from refimpl import checks
from refimpl.dispatch import uncompiled
from refimpl.mechanisms.clipping import require_precision
from refimpl.mechanisms.scaling import Outer, working_type
from refimpl_torch.clipping import clip_examples
from refimpl_torch.traced_noise import tracing


@uncompiled
def clipped_gradient_sum(
    model: nn.Module,
    loss: Callable[[Any, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    max_norm: float,
) -> dict[str, Tensor]:
    """`refimpl.clipped_sum` of each example's gradient, with the same bound.

    It is many times quicker than building the gradients if most weights lie in `nn.Linear` layers
    that meet one float32 vector an example. Other layers cost what they do under `torch.func`.

    Parameters
    ----------
    model
        Any module that `torch.func.vmap` can run. It gets each example as a batch of one.
    loss
        From the model's output and the target, for that batch of one, to one number.
    x, y
        The inputs and the targets, with the examples as first axis. There may be none.
    max_norm
        The bound on each example's gradient, which must be public.

    Returns
    -------
    dict
        A sum for each parameter that requires a gradient, by its name. No `.grad` is changed.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> model, x, y = torch.nn.Linear(3, 2), torch.ones(5, 3), torch.zeros(5, 2)
    >>> sums = refimpl_torch.clipped_gradient_sum(model, torch.nn.MSELoss(), x, y, 1.0)
    >>> {name: tuple(total.shape) for name, total in sums.items()}
    {'weight': (2, 3), 'bias': (2,)}
    """
    max_norm = checks.positive("max_norm", max_norm)
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    if not weights:
        raise ValueError("the model has no parameter that requires a gradient")
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} examples but y has {len(y)}")
    if tracing() or torch.is_inference_mode_enabled():
        raise RuntimeError(
            "this call runs a backward pass, which a transform or inference mode rules out; "
            "use refimpl.clipped_sum on gradients from torch.func"
        )
    found = _gradients(model, loss, weights, x, y) if len(x) else {}  # `vmap` may refuse none
    sums = (
        dict(zip(found, _clipped_sums(tuple(found.values()), max_norm), strict=True))
        if found
        else {}
    )
    return {
        name: sums[name] if name in sums else torch.zeros_like(w, dtype=working_type(w))
        for name, w in weights.items()
    }


def _clipped_sums(leaves: tuple[Tensor | Outer, ...], max_norm: float) -> list[Tensor]:
    with np.errstate(all="ignore"):
        *sums, finite = clip_examples(leaves, max_norm, 1, True)
    if not finite.all():
        raise ValueError(
            f"the gradient of example {int(finite.int().argmin())} has a NaN or an infinity; "
            "drop or impute the example first"
        )
    require_precision(sums, len(finite), max_norm)
    return sums


@torch.enable_grad()
def _gradients(
    model: nn.Module,
    loss: Callable[[Any, Tensor], Tensor],
    weights: Mapping[str, Tensor],
    x: Tensor,
    y: Tensor,
) -> dict[str, Tensor | Outer]:
    """Each example's, for the weights that the loss depends on."""
    copies = [w.expand(len(x), *w.shape).requires_grad_() for w in weights.values()]
    # A tap is a zero that is added to a layer's output, so its gradient is the error there.
    matrices = {name: w for name, w in weights.items() if w.ndim == 2 and w.dtype is torch.float32}
    taps = [w.new_zeros(()).expand(len(x), len(w)).requires_grad_() for w in matrices.values()]

    def of_example(x: Tensor, y: Tensor, *own: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        parameters = dict(zip(weights, own, strict=False))
        layers = zip(matrices.items(), own[len(weights) :], strict=True)
        with _Tapping({id(parameters[name]): (name, w, tap) for (name, w), tap in layers}) as mode:
            output = functional_call(model, parameters, (x,))
        if (value := loss(output, y)).numel() != 1:
            raise ValueError(f"the loss of an example must be one number, not {value.numel()}")
        return value, mode.inputs

    losses, inputs = vmap(of_example, randomness="different")(
        x[:, None], y[:, None], *copies, *taps
    )
    found = torch.autograd.grad(losses.sum(), [*copies, *taps], allow_unused=True)
    gradients: dict[str, Any] = {
        n: g for n, g in zip(weights, found, strict=False) if g is not None
    }
    for name, errors in zip(matrices, found[len(copies) :], strict=True):
        if errors is not None:
            outer = Outer(errors, inputs[name].reshape(len(x), -1))
            # The norm of a sum of products would have terms that cancel, so such a sum is built.
            gradients[name] = gradients[name] + outer.dense() if name in gradients else outer
    return gradients


class _Tapping(TorchFunctionMode):
    """Takes over the first use of each weight by a linear layer on one vector."""

    def __init__(self, layers: dict[int, tuple[str, Tensor, Tensor]]) -> None:
        super().__init__()
        self.layers = layers
        self.inputs: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is nn.functional.linear and len(args) > 1 and id(args[1]) in self.layers:
            vector, weight, *bias = *args, *kwargs.values()
            is_plain = vector.dtype is torch.float32 and not torch.is_autocast_enabled(
                vector.device.type
            )
            if is_plain and vector.numel() == weight.shape[1]:
                name, shared, tap = self.layers.pop(id(weight))
                self.inputs[name] = vector.detach().clone()  # the model may change it in place
                output = func(vector, shared) + tap
                return output if not bias or bias[0] is None else output + bias[0]
        return func(*args, **kwargs)
