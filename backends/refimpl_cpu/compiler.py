"""How the loops are compiled and cached, and for which instruction set."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

import refimpl

# numba's own target, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose, and key the cache.
_TARGET = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(_TARGET[2].split(","))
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


def loop(*arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function of these types on its first call, to run without the GIL.

    Floats keep IEEE arithmetic, in the order that is written: there is no `fastmath`. So a row's
    result is the same in any lane, in any block and on any instruction set. The function
    must be no closure, which numba would compile again in each process.
    """
    types = tuple(getattr(numba.types, a) if isinstance(a, str) else a for a in arguments)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: list[Callable[..., Any]] = []

        @wraps(function)
        def call(*args: Any) -> Any:
            if not compiled:
                with _compiling:
                    compiled[:] = compiled or [_compile(function, types)]
            return compiled[0](*args)

        return call

    return decorate


def _compile(function: Callable[..., Any], types: tuple[Any, ...]) -> Any:
    # The name picks the cache's files. numba would share them among CPUs and signatures, with no
    # lock, and would not notice a change to the vectors, which are in another file.
    digest = hashlib.sha256(_sources() + repr((_TARGET, types)).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:12]}"
    jit = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        compiled = jit(function)
        compiled.enable_caching()
        try:
            compiled.compile(types)
        except Exception:  # a damaged file can raise anything when it is unpickled
            compiled.recompile()  # which empties the cache
            compiled.compile(types)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        compiled = jit(function)
        compiled.compile(types)
    compiled.disable_compile()
    return compiled


@cache
def _sources() -> bytes:
    """The kernels, and the reference's files whose constants they hold."""
    here, reference = Path(__file__).parent, Path(refimpl.__file__).parent
    paths = [
        *here.glob("*.py"),
        *reference.glob("algorithms/*.py"),
        reference / "mechanisms/exact_sum.py",
    ]
    return b"".join(path.read_bytes() for path in sorted(paths))
