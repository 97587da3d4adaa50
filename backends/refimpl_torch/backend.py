"""What the reference needs to know about torch."""

from typing import Any

import array_api_compat.torch
import torch
from torch._C import _functorch

from refimpl.dispatch import Backend, Placement
from refimpl_torch import algebra, clipping, kernels
from refimpl_torch.precision import full_precision
from refimpl_torch.process_group import process_group
from refimpl_torch.traced_noise import draw_traced, in_place_of, refuse_second_draw, tracing

_MOST_PINNED = 2**28  # torch never gives pinned memory back


def _to_numpy(x: torch.Tensor) -> Any:
    # Under `torch.func.grad`, a tensor from outside would be wrapped on its way.
    with torch._C._DisableFuncTorch():
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def _free_memory(x: torch.Tensor) -> float | None:
    if x.device.type not in ("cuda", "xpu"):
        return None
    module = torch.get_device_module(x.device)
    cached = module.memory_reserved(x.device) - module.memory_allocated(x.device)
    return float(module.mem_get_info(x.device)[0] + cached)


def _describe(x: torch.Tensor) -> str:
    kind = torch.cuda.get_device_name(x.device) if x.is_cuda else x.device.type
    return f"torch {torch.__version__} ({kind}{', unfused' * (x.device in kernels.unfused)})"


def usable_device(name: Any) -> torch.device:
    """Raises `ValueError` if this machine has no such device."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # it differs by device and build
        raise ValueError(f"the device {str(name)!r} is not available here") from error


class _Placement(Placement):
    def upload(self, values: Any, like: torch.Tensor, dtype: Any) -> torch.Tensor:
        """From ordinary memory, a copy to a GPU would wait for all the work that is queued."""
        if like.device.type == "cuda" and values.nbytes <= _MOST_PINNED and not tracing():
            staged = torch.asarray(values, dtype=dtype, device="cpu").pin_memory()
            return staged.to(like.device, non_blocking=True)
        return torch.asarray(values, dtype=dtype, device=like.device)


BACKEND = Backend(
    name="torch",
    xp=array_api_compat.torch,
    kernels={
        **algebra.KERNELS,
        "clip_examples": clipping.clip_examples,
        "encode_rows": kernels.encode_rows,
        "integer_product": kernels.integer_product,
        "pair_products": kernels.pair_products,
        "residuals": kernels.residuals,
    },
    clip_rows=clipping.clip_rows,
    full_precision=full_precision,
    to_numpy=_to_numpy,
    detach=torch.Tensor.detach,
    in_place_of=in_place_of,
    row_major=torch.Tensor.contiguous,
    tracing=tracing,
    is_traced=_functorch.is_functorch_wrapped_tensor,
    draw_traced=draw_traced,
    refuse_second_draw=refuse_second_draw,
    on_accelerator=lambda x: x.device.type != "cpu",
    free_memory=_free_memory,
    shares_cpu_kernels=lambda x: x.device.type == "cpu",
    describe=_describe,
    placement=_Placement(),
    find_device=usable_device,
    random_state=lambda: torch.get_rng_state().numpy().tobytes(),
    default_device=torch.device,
    process_group=process_group,
)
