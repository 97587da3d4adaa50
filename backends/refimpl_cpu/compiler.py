"""How the loops are compiled and cached, and for which instruction set."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

# numba's own target, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose, and key the cache.
FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_NEEDS = {
    "AVX-512 VNNI": {"+avx512vnni", "+avx512bw", "+avx512vl"},
    "AVX-VNNI": {"+avxvnni", "+avx2"},
    "AVX2": {"+avx2"},
    "portable": set(),
}
INSTRUCTIONS = next(name for name, needs in _NEEDS.items() if needs <= FEATURES)

_compiling = threading.Lock()


def reads(dtype: str, ndim: int = 2) -> Any:
    """The type of an argument. One compilation serves any strides, and read-only arrays."""
    return numba.types.Array(getattr(numba.types, dtype), ndim, "A", readonly=True)


def writes(dtype: str, ndim: int = 2) -> Any:
    return numba.types.Array(getattr(numba.types, dtype), ndim, "A")


def loop(*arguments: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a function of these types on its first call, to run without the GIL.

    Floats keep IEEE arithmetic, in the order that is written: there is no `fastmath`. So a row's
    result is the same in any lane, in any block and on any instruction set. The function
    must be no closure, which numba would compile again in each process.
    """
    types = tuple(getattr(numba.types, a) if isinstance(a, str) else a for a in arguments)

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        compiled: list[Callable[..., None]] = []

        @wraps(function)
        def call(*args: Any) -> None:
            if not compiled:
                with _compiling:
                    compiled[:] = compiled or [_compile(function, types)]
            compiled[0](*args)

        return call

    return decorate


def _compile(function: Callable[..., None], types: tuple[Any, ...]) -> Any:
    # numba notices a change only in the function's own file, but the vectors are in another.
    function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    try:
        compiled.enable_caching()
        compiled.compile(types)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
        compiled.compile(types)
    compiled.disable_compile()
    return compiled


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
