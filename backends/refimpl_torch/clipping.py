"""Clipping under autograd, `torch.func` and `torch.compile`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refimpl.dispatch import load_backend
from refimpl.mechanisms import scaling
from refimpl.mechanisms.scaling import Outer, Scaling, tree_sum
from refimpl_torch.traced_noise import has_derivative, tracing

_BLOCK = 2**18  # entries, which fit the cache in float64


def clip_examples(
    leaves: tuple[Any, ...], max_norm: float | Tensor, axes: int, add: bool
) -> tuple[Tensor, ...]:
    """A leaf is a tensor or, outside any transform and with no derivative, an `Outer`."""
    eager = not (torch.compiler.is_compiling() or tracing())
    if eager and isinstance(max_norm, float) and all(map(_is_plain, leaves)):
        on_host = load_backend("numpy").kernels["clip_examples"]
        results = on_host(tuple(map(_shared, leaves)), max_norm, axes, add)
        return tuple(torch.from_numpy(np.asarray(x)) for x in results)
    compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    bound = max_norm.to(leaves[0].device) if isinstance(max_norm, Tensor) else None
    constants = [x if isinstance(x, Outer) else x.detach() for x in leaves]
    limit = max_norm if bound is None else bound.detach().double()
    squares = square_sums if eager else _stored_square_sums if compiled else _traced_square_sums
    found = scaling.find_scaling(constants, limit, axes, add, eager, squares)
    ratio = None
    if any(has_derivative(x) for x in (*leaves, bound) if isinstance(x, Tensor)):
        ratio = scaling.derivative_ratio(leaves, bound, found, _as_one)
    if not add:
        return *(scaling.scaled(x, found, ratio) for x in leaves), found.finite
    wide = [
        _float64_sum(x, found) if eager else tree_sum(scaling.float64_terms(x, found))
        for x in constants
    ]
    sums = scaling.rounded_sums(wide, leaves, limit)
    if ratio is not None:
        terms = (scaling.product(x, found, ratio) for x in leaves)
        sums = [total + (x - x.detach()).sum(0) for total, x in zip(sums, terms, strict=True)]
    return *sums, found.finite


def clip_rows(x: Any, max_norm: float) -> Tensor | None:
    if torch.compiler.is_compiling() or tracing() or not _is_plain(x):
        return None
    clipped = load_backend("numpy").clip_rows(_shared(x), max_norm)
    return None if clipped is None else torch.from_numpy(clipped)


def _is_plain(x: Tensor | Outer) -> bool:
    """Whether the CPU's kernels can read it where it lies, and nothing is lost by that."""
    if isinstance(x, Outer):
        return all(map(_is_plain, x))
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and not has_derivative(x)


def _shared(x: Tensor | Outer) -> Any:
    return Outer(*map(_shared, x)) if isinstance(x, Outer) else x.numpy(force=True)


def square_sums(x: Tensor, axes: int) -> Tensor:
    """Block by block: torch would first convert all of `x`."""
    count, width, block = math.prod(x.shape[:axes]), math.prod(x.shape[axes:]), _block(x)
    if not x.numel():
        return _traced_square_sums(x, axes)
    rows = (_in_memory_order(x)[0] if axes == 1 else x).reshape(count, width)

    def squares(part: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(part.double().contiguous(), dim=1)
        return norms.square_()

    if x.numel() <= block:
        return squares(rows).view(x.shape[:axes])
    stripes, height = rows.split(block, dim=1), max(block // width, 1)
    sums = [torch.cat([squares(part) for part in stripe.split(height)]) for stripe in stripes]
    return sum(sums[1:], sums[0]).view(x.shape[:axes])


def _traced_square_sums(x: Tensor, axes: int) -> Tensor:
    return x.double().square().unsqueeze(-1).sum(tuple(range(axes, x.ndim + 1)))


@torch.library.custom_op("refimpl::square_sums", mutates_args=())
def _stored_square_sums(x: Tensor, axes: int) -> Tensor:
    """The compiler cannot see inside, so it must store `x`.

    Else it may compute `x` once for its norm and again to scale it, and round the two apart.
    """
    return square_sums(x, axes).contiguous()


@_stored_square_sums.register_fake
def _(x: Tensor, axes: int) -> Tensor:
    return x.new_empty(x.shape[:axes], dtype=torch.float64)


@_stored_square_sums.register_vmap
def _(info: object, dims: tuple[int, None], x: Tensor, axes: int) -> tuple[Tensor, int]:
    return _stored_square_sums(x.movedim(dims[0], 0), axes + 1), 0


def _float64_sum(x: Tensor | Outer, found: Scaling) -> Any:
    if isinstance(x, Outer):
        return scaling.outer_sum(x, found)
    x, restore = _in_memory_order(x)
    total = scaling.float64_sum(x, found, _block(x))
    return total.permute(restore).contiguous()


def _block(x: Tensor) -> int:
    return _BLOCK if x.device.type == "cpu" else 128 * _BLOCK


def _in_memory_order(x: Tensor) -> tuple[Tensor, list[int]]:
    """Each example's axes in an order that flattens with no copy, and the way back.

    `vmap` leaves the gradients of linear layers transposed.
    """
    order = sorted(range(x.ndim - 1), key=lambda axis: -x.stride(axis + 1))
    return x.permute(0, *(axis + 1 for axis in order)), [order.index(a) for a in range(len(order))]


def _as_one(v: Tensor) -> Tensor:
    """Not v / v, which a GPU's compiled division may round."""
    return 1 + (v - v.detach()) / v.detach()
