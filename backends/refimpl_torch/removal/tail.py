"""The layers that are solved for, as one flat vector, and the function that they compute.

With φ the head's input and θ the blocks' weights, the logits are

    W φ(θ₀) + b + W₀ · ∂φ/∂θ(θ₀) · (θ − θ₀),

the first-order expansion at (θ₀, W₀). That is linear in w = (W, b, θ − θ₀), so F stays convex.
θ₀ are the blocks' weights when they were first solved for. W₀ is a fixed public matrix and not
the model's own head, which has usually seen the rows.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from refimpl_torch.removal.tape import Recorder, Tape

_ANCHOR = "_anchor"
# A pass swaps the blocks' weights, and torch's forward derivatives are global to the process.
_one_pass = threading.RLock()


class Tail:
    def __init__(self, model: nn.Module, head: str, blocks: Sequence[str]) -> None:
        self.model, self.head_name, self.blocks = model, head, list(blocks)
        self.head = cast(nn.Linear, model.get_submodule(head))
        members = {id(p) for name in blocks for p in model.get_submodule(name).parameters()}
        self.moved = {name: p for name, p in model.named_parameters() if id(p) in members}
        self.is_linearised = isinstance(vars(model).get("forward"), LinearisedForward)
        prefix = f"{head}." if head else ""
        self.parameters = {
            prefix + name: p for name, p in self.head.named_parameters()
        } | self.moved

        self.anchors = [p.detach() for p in self.moved.values()]
        if self.is_linearised:
            if vars(model)["forward"].layers != (head, self.blocks):
                raise ValueError(
                    f"the model was solved for {vars(model)['forward'].layers}, so those layers "
                    "have seen the rows; use the same head and k, or start from the original model"
                )
            self.anchors = [model.get_buffer(name + _ANCHOR) for name in self.moved]
            self.head_anchor = self.head.get_buffer("weight" + _ANCHOR)
        elif blocks:
            self._check_linearisable()
            self.head_anchor = _public_head(self.head.weight)

    def weights(self) -> Tensor:
        """w, in float64: the head as a matrix with the bias last, or flat before the offsets."""
        head = self.head.weight.detach().double()
        if self.head.bias is not None:
            head = torch.column_stack([head, self.head.bias.detach().double()])
        pairs = zip(self.moved.values(), self.anchors, strict=True)
        offsets = [p.detach().double() - anchor.double() for p, anchor in pairs]
        return flatten(head, offsets) if self.blocks else head

    def split(self, w: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        sizes = [anchor.numel() for anchor in self.anchors]
        head, *offsets = w.reshape(-1).split([w.numel() - sum(sizes), *sizes])
        shaped = (part.view(a.shape) for part, a in zip(offsets, self.anchors, strict=True))
        return head.view(self.head.out_features, -1), tuple(shaped)

    def assign(self, w: Tensor) -> None:
        self.linearise()
        head, offsets = self.split(w)
        self.head.weight.copy_(head[:, : self.head.in_features])
        if self.head.bias is not None:
            self.head.bias.copy_(head[:, -1])
        for p, anchor, offset in zip(self.moved.values(), self.anchors, offsets, strict=True):
            p.copy_(anchor + offset)

    def linearise(self) -> None:
        """Keep the anchors in the model, as buffers, and give it the linearised forward pass."""
        if self.is_linearised or not self.blocks:
            return
        self.anchors = [anchor.clone() for anchor in self.anchors]
        for name, anchor in zip(self.moved, self.anchors, strict=True):
            owner, _, leaf = name.rpartition(".")
            self.model.get_submodule(owner).register_buffer(leaf + _ANCHOR, anchor)
        self.head.register_buffer("weight" + _ANCHOR, self.head_anchor)
        self.model.forward = LinearisedForward(self.model, self.head_name, self.blocks)
        self.is_linearised = True

    def run(
        self, args: Any, kwargs: Any, at_head: Callable[[Tensor, Tape | None], Tensor | None]
    ) -> Any:
        """A pass at θ₀. What `at_head(features, tape)` returns is added to the head's output."""
        recorder, calls = Recorder(self.anchors), 0

        def hook(head: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            tape = recorder.tape_of(inputs[0])
            if self.blocks and tape is None:
                raise ValueError(
                    f"{self.blocks} do not feed the head; name the layers with blocks="
                )
            with recorder.paused():
                extra = at_head(inputs[0], tape)
            return output if extra is None else output + extra

        with _one_pass, self.head.register_forward_hook(hook):
            if self.blocks:
                at_anchor = {f"model.{n}": a for n, a in zip(self.moved, self.anchors, strict=True)}
                plain = _Recorded(self.model, recorder)
                result = torch.func.functional_call(plain, at_anchor, tuple(args), dict(kwargs))
            else:
                result = self.model(*args, **kwargs)
        if calls != 1:
            raise ValueError(
                f"a forward pass called {self.head_name!r} {calls} times, not once; "
                "name the final nn.Linear with head="
            )
        return result

    def _check_linearisable(self) -> None:
        if "forward" in vars(self.model):
            raise ValueError("k > 1 cannot linearise a model whose forward method was replaced")
        if {p.dtype for p in self.parameters.values()} not in ({torch.float32}, {torch.float64}):
            raise ValueError("k > 1 needs float32 or float64 layers: less would round θ − θ₀ away")


class LinearisedForward:
    """Stands in for one model's `forward`. It survives `deepcopy`, pickling and `to`."""

    def __init__(self, model: nn.Module, head: str, blocks: list[str]) -> None:
        self.model, self.layers = model, (head, blocks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inference mode would drop the forward derivatives without a word.
        with_grad = torch.is_grad_enabled()
        with _one_pass, torch.inference_mode(False), torch.set_grad_enabled(with_grad):
            tail = Tail(self.model, *self.layers)
            offsets = tuple(p - a for p, a in zip(tail.moved.values(), tail.anchors, strict=True))

            def correction(features: Tensor, tape: Any) -> Tensor:
                tangent: Tensor = torch.func.jvp(tape, tuple(tail.anchors), offsets)[1]
                return tangent @ tail.head_anchor.mT

            return tail.run(args, kwargs, correction)


class _Recorded(nn.Module):
    """The forward pass of the model's class, with a recorder on."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self.model, self.recorder = model, recorder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.recorder:
            return type(self.model).forward(self.model, *args, **kwargs)


def flatten(head: Tensor, offsets: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in (head, *offsets)])


def _public_head(like: Tensor) -> Tensor:
    """Drawn as `nn.Linear` draws its weights, from a generator whose stream never changes."""
    bound = like.shape[1] ** -0.5
    return like.new_tensor(np.random.RandomState(0).uniform(-bound, bound, tuple(like.shape)))
