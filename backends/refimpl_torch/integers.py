"""Exact products of int8 matrices: by the device's integer instructions, or else in float32."""

from functools import cache

import torch
from torch import Tensor

from refimpl.dispatch import KERNELS as REFERENCE
from refimpl.mechanisms.exact_sum import BYTE

LANES = 32  # CUDA asks for multiples of 8 and more than 16 rows, and Turing GPUs for more


@cache
def has_int8_products(device: torch.device) -> bool:
    """Tried once. Without the instructions torch refuses, or runs a loop that saturates."""
    a = (BYTE - torch.arange(128 * 2048, device="cpu").view(128, -1) % 7 // 6).to(torch.int8)
    a[::2] *= -1
    expected = (a.double() @ a[:64].mT.double()).int()  # some are odd, and above 2²⁴
    a = a.to(device)
    try:
        return torch.equal(aligned_product(a, a[:64].mT).cpu(), expected)
    except RuntimeError:
        return False


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    if not has_int8_products(a.device):
        exact: Tensor = REFERENCE["integer_product"](a, b)
        return exact
    return aligned_product(a, b)


def aligned_product(a: Tensor, b: Tensor) -> Tensor:
    """As tensor cores want it: every size a multiple of `LANES`, and the inner axis contiguous."""
    return torch._int_mm(_padded(a), _padded(b.mT).mT)[: len(a), : b.shape[1]]


def _padded(m: Tensor) -> Tensor:
    rows, columns = (size + -size % LANES for size in m.shape)
    if m.shape == (rows, columns) and m.is_contiguous() and m.storage_offset() % LANES == 0:
        return m
    result = m.new_zeros(rows, columns)
    result[: m.shape[0], : m.shape[1]] = m
    return result
