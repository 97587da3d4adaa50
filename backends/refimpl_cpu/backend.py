"""The backend of every array in the CPU's memory, whether NumPy, torch or JAX holds it."""

import importlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import array_api_compat.numpy
import numpy as np

from refimpl.dispatch import KERNELS as REFERENCE
from refimpl.dispatch import Backend
from refimpl.inputs.sparse import CompressedRows

_HOMES = {
    "round_rows": "rounding",
    "rescaled": "rounding",
    "residuals": "rounding",
    "integer_product": "products",
    "pair_products": "products",
    "person_squares": "products",
    "encode_rows": "encoder",
}
"""The module that holds each compiled kernel, under its reference's name."""
_ALGEBRA = ("eigh", "minimise", "product", "solve_psd")


@cache
def _has_numba() -> bool:
    """Asked when a kernel first needs it, since numba takes a third of a second to load."""
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            raise ImportError("NUMBA_DISABLE_JIT is set")
    except (ImportError, OSError) as error:
        warnings.warn(
            f"numba cannot be used ({error}), so refimpl runs its reference code, which is "
            "several times slower. The kernels need a numba that supports this Python and NumPy",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _on_first_use(name: str) -> Callable[..., Any]:
    @cache
    def body() -> Any:
        if name in _ALGEBRA:
            return importlib.import_module("refimpl_cpu.algebra").KERNELS[name]
        if not _has_numba():
            return REFERENCE[name]
        return getattr(importlib.import_module(f"refimpl_cpu.{_HOMES[name]}"), name)

    return lambda *args, **kwargs: body()(*args, **kwargs)


_has_clipped = _has_predicted = False


@cache
def _clipping() -> Any:
    return importlib.import_module("refimpl_cpu.clipping") if _has_numba() else None


def _clip_examples(leaves: tuple[Any, ...], max_norm: Any, axes: int, add: bool) -> Any:
    """The first call is the reference's, so that a program that clips once never loads numba."""
    global _has_clipped
    fits = (
        _has_clipped and isinstance(max_norm, float) and all(x.dtype == np.float32 for x in leaves)
    )
    _has_clipped = True
    body = _clipping().clip_examples if fits and _clipping() else REFERENCE["clip_examples"]
    return body(leaves, max_norm, axes, add)


def _clip_rows(x: Any, max_norm: float) -> Any:
    fits = _has_clipped and type(x) is np.ndarray and x.dtype == np.float32
    return _clipping().clip_rows(x, max_norm) if fits and _clipping() else None


def _table_products(x: Any, features: Any, coef: Any) -> Any:
    """A program that only predicts once never loads numba."""
    global _has_predicted
    is_worth_it, _has_predicted = _has_predicted or "numba" in sys.modules, True
    if not (is_worth_it and _has_numba()):
        return None
    return importlib.import_module("refimpl_cpu.tables").table_products(x, features, coef)


def _describe(x: Any) -> str:
    if not _has_numba():
        return "reference (numpy)"
    return f"cpu ({importlib.import_module('refimpl_cpu.compiler').INSTRUCTIONS})"


BACKEND = Backend(
    name="numpy",
    xp=array_api_compat.numpy,
    kernels={name: _on_first_use(name) for name in (*_HOMES, *_ALGEBRA)}
    | {"clip_examples": _clip_examples},
    clip_rows=_clip_rows,
    table_products=_table_products,
    describe=_describe,
    has_cpu_kernels=_has_numba,
    to_numpy=lambda x: x if isinstance(x, CompressedRows) else np.asarray(x),
    row_major=np.ascontiguousarray,
)
