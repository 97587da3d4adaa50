"""The pass between a step's two products, compiled from the reference's own function."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

unfused: set[torch.device] = set()
"""The devices on which compiling has failed. They round differently from those where it works."""


def on_cuda(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Other devices run it an operation at a time."""
    program = fused(function)
    return lambda *args: (program if args[0].device.type == "cuda" else function)(*args)


def fused(function: Callable[..., Tensor], backend: Any = "inductor") -> Callable[..., Tensor]:
    """One program for each form of the arguments. A fit's forms are public, and it meets the
    first of them before it reads a row, so no row decides which code another is rounded by.
    """
    programs: dict[Any, Callable[..., Tensor]] = {}

    def call(*args: Any) -> Tensor:
        leaves, structure = tree_flatten(args)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        form = tuple(
            (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        )
        if form not in programs:
            constants = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

            def of_tensors(*given: Tensor) -> Tensor:
                rest = iter(given)
                values = [next(rest) if leaf is Tensor else leaf for leaf in constants]
                return function(*tree_unflatten(values, structure))

            programs[form] = _compiled(of_tensors, tensors, backend)
        return programs[form](*tensors)

    return call


def _compiled(
    function: Callable[..., Tensor], tensors: list[Tensor], backend: Any
) -> Callable[..., Tensor]:
    from torch.fx.experimental.proxy_tensor import make_fx

    try:
        # torch's compiler cannot read the choice of an array namespace, so it gets the operations.
        graph = make_fx(function)(*tensors)
        program: Callable[..., Tensor] = torch.compile(
            graph, fullgraph=True, dynamic=False, backend=backend
        )
        program(*tensors)
    except RuntimeError as error:  # no Triton or C compiler, or too old a GPU
        unfused.add(tensors[0].device)
        warnings.warn(
            f"torch.compile does not work here ({str(error).splitlines()[0]}), so each step "
            "runs unfused, which is slower",
            RuntimeWarning,
            stacklevel=1,
        )
        return function
    return program
