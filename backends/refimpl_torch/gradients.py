"""The sum of a model's clipped per-example gradients, without building those of linear layers.

`vmap` runs the model on each example alone, with weights of its own, so one backward pass gives
each example's gradient. Where a linear layer meets one vector, that gradient is the outer product
of the error at its output and its input. The layer then uses the shared weight, and keeps those.

The backward pass runs outside `vmap`, which is quicker. That is sound for true derivatives. A hook,
or an embedding's padding row, is a departure from them that `vmap` would not apply to each example.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import current_level
from torch.func import vmap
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
        A module that `torch.func.vmap` can run, with real weights, no backward hook and no
        TorchScript. It gets each example as a batch of one.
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
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not weights or any(map(torch.is_complex, weights.values())):
        raise ValueError("the model must have parameters that require a gradient, all of them real")
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} examples but y has {len(y)}")
    if tracing() or torch.is_inference_mode_enabled():
        raise RuntimeError(
            "this call runs a backward pass, which a transform or inference mode rules out; "
            "use refimpl.clipped_sum on gradients from torch.func"
        )
    for name, module in model.named_modules():
        hooks = module._backward_hooks or module._backward_pre_hooks
        if hooks or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                f"{name or 'the model'} has a backward hook or is TorchScript, which cannot be "
                "applied to each example alone; remove the hook, or pass the original module"
            )
    found = _gradients(model, loss, weights, x, y) if len(x) else {}  # `vmap` may refuse none
    sums = _clipped_sums(found, max_norm) if found else {}
    return {
        name: sums[name] if name in sums else torch.zeros_like(w, dtype=working_type(w))
        for name, w in weights.items()
    }


def _clipped_sums(gradients: dict[str, Tensor | Outer], max_norm: float) -> dict[str, Tensor]:
    with np.errstate(all="ignore"):
        *sums, finite = clip_examples(tuple(gradients.values()), max_norm, 1, True)
    if not finite.all():
        raise ValueError(
            f"the gradient of example {int(finite.int().argmin())} has a NaN or an infinity; "
            "drop or impute the example first"
        )
    require_precision(sums, len(finite), max_norm)
    return dict(zip(gradients, sums, strict=True))


@torch.enable_grad()
def _gradients(
    model: nn.Module,
    loss: Callable[[Any, Tensor], Tensor],
    weights: Mapping[str, Tensor],
    x: Tensor,
    y: Tensor,
) -> dict[str, Tensor | Outer]:
    """Each example's, for the weights that the loss depends on."""
    count, shared = len(x), {name: w.detach().clone() for name, w in weights.items()}
    versions = {name: w._version for name, w in shared.items()}
    copies = [w.expand(count, *w.shape).requires_grad_() for w in shared.values()]
    # A tap is a zero that is added to a layer's output, so its gradient is the error there.
    matrices = {name: w for name, w in shared.items() if w.ndim == 2 and w.dtype is torch.float32}
    taps = [w.new_zeros(()).expand(count, w.shape[0]).requires_grad_() for w in matrices.values()]

    def of_example(x: Tensor, y: Tensor, *own: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        parameters = dict(zip(weights, own, strict=False))
        layers = zip(matrices.items(), own[len(weights) :], strict=True)
        with (
            _replaced(model, {id(weights[name]): copy for name, copy in parameters.items()}),
            _Tapping({id(parameters[name]): (name, w, tap) for (name, w), tap in layers}) as mode,
        ):
            value = loss(model(x), y)
        if value.numel() != 1:
            raise ValueError(f"the loss of an example must be one number, not {value.numel()}")
        return value, mode.inputs

    losses, inputs = vmap(of_example, randomness="different")(
        x[:, None], y[:, None], *copies, *taps
    )
    if changed := [name for name, w in shared.items() if w._version != versions[name]]:
        raise ValueError(
            f"the model changes {changed[0]} as it runs, as an embedding with max_norm does, so "
            "one example would reach the others; change it between steps instead"
        )
    sources = [*weights.values(), *copies, *taps]
    found = iter(torch.autograd.grad(losses.sum(), sources, allow_unused=True))
    if strays := _named(weights, found):
        raise ValueError(
            f"{min(strays)} is used through a reference that was kept elsewhere, so it has no "
            "gradient for each example; look it up in its module at each use"
        )
    gradients = _named(weights, found)
    for name, errors in _named(matrices, found).items():
        outer = Outer(errors, inputs[name].reshape(count, -1))
        # The norm of a sum of products would have terms that cancel, so such a sum is built.
        gradients[name] = gradients[name] + outer.dense() if name in gradients else outer
    return gradients


def _named(names: Mapping[str, Tensor], gradients: Iterator[Tensor | None]) -> dict[str, Any]:
    """Takes one for each name, and keeps those that exist."""
    return {name: g for name, g in zip(names, gradients, strict=False) if g is not None}


@contextmanager
def _replaced(model: nn.Module, by_id: dict[int, Tensor]) -> Iterator[None]:
    """Not `functional_call`, which fails to restore a module that the model holds twice."""
    tables: list[dict[str, Any]] = [module._parameters for module in model.modules()]
    places = [(own, key, p) for own in tables for key, p in own.items() if id(p) in by_id]
    try:
        for own, key, p in places:
            own[key] = by_id[id(p)]
        yield
    finally:
        for own, key, p in places:
            own[key] = p


class _Tapping(TorchFunctionMode):
    """Takes over the first use of each weight by a linear layer on one vector, and embeddings."""

    def __init__(self, layers: dict[int, tuple[str, Tensor, Tensor]]) -> None:
        super().__init__()
        self.layers, self.level = layers, current_level()
        self.inputs: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and len(args) > 1 and id(args[1]) in self.layers:
            vector, weight, bias = args[0], args[1], args[2] if args[2:] else kwargs.get("bias")
            if (
                vector.dtype is torch.float32
                and vector.numel() == weight.shape[1]
                and not torch.is_autocast_enabled(vector.device.type)
                and current_level() == self.level  # else the model runs a transform of its own
            ):
                name, shared, tap = self.layers.pop(id(weight))
                self.inputs[name] = vector.detach().clone()  # the model may change it in place
                output = func(vector, shared) + tap
                return output if bias is None else output + bias
        output = func(*args, **kwargs)
        if func is torch.embedding:
            return _held(output, *args, **kwargs)
        if func is nn.functional.embedding and (padding := kwargs["padding_idx"]) is not None:
            return _held(output, args[1], args[0], padding % len(args[1]))
        return output


def _held(
    rows: Tensor, weight: Tensor, indices: Tensor, padding_idx: int = -1, *_: Any, **__: Any
) -> Tensor:
    """Padding has no gradient. `vmap` sees to that for the first example only, and so an example's
    gradient would depend on whether another comes before it.
    """
    return torch.where((indices == padding_idx)[..., None], rows.detach(), rows)
