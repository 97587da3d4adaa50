"""What a backend provides."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device, to_device

from refimpl.dispatch.process_group import ProcessGroup

Array: TypeAlias = Any
"""An array of any library that follows the array API standard."""


Run: TypeAlias = Callable[[int, list[Array], Any, int | None], list[Array]]
"""Noises some of the arrays, in one draw, when a traced program runs.

It takes the first one's number, their values with a leading axis for each `vmap`, a traced
scale's values with those axes alone, and the device's number. That is None for a copy that will
be given another device's result.
"""


def _no_traced_draws(run: Run, arrays: list[Array], scale: Array | None) -> list[Array]:
    raise RuntimeError("noise cannot be drawn under this library's tracer: it would be frozen in")


def _host_only(name: str) -> None:
    if name != "cpu":
        raise ValueError(f"the device {name!r} needs the torch or jax backend")


class Placement:
    """For a library whose arrays lie on one device each. One with meshes overrides all of it.

    Each method that has no docstring is described where the reference calls it, under its name.
    """

    def upload(self, values: Array, like: Array, dtype: Any) -> Array:
        """NumPy `values` on the devices of `like`: split as it is if they have its shape."""
        return array_namespace(like).asarray(values, dtype=dtype, device=device(like))

    def move(self, x: Array, like: Array) -> Array:
        """The whole of `x` on each device of `like`. Both are this library's arrays."""
        return x if device(x) == device(like) else to_device(x, device(like))

    def concat(self, parts: list[Array]) -> Array:
        return array_namespace(*parts).concat(parts)

    def one_draw(self, noise: Array, like: Array) -> Array:
        return noise

    def require_own_examples(self, name: str, examples: Array) -> None:
        """Refuse examples that may each be a sum of several devices' examples."""

    def keep_layout(self, function: Callable[[Array], Array], x: Array) -> Array:
        return function(x)

    def map_vectors(
        self, function: Callable[[Array], Array], x: Array, keep_layout: bool = False
    ) -> Array:
        return function(x)

    def without_mesh(self) -> AbstractContextManager[Any]:
        return nullcontext()


class Sharded(Protocol):
    """A matrix that lies on several devices."""

    spans_processes: bool

    def shards(self) -> list[tuple[slice, Array]]:
        """This process's rows, each part on one device. Over all processes, each row once."""

    def map_rows(self, function: Callable[[Array, int], Array]) -> Array:
        """`function(part, number of its first row)` on each device, sharded as the rows are."""

    def replicate(self, values: Array) -> Array:
        """`values` on each of the devices."""


@dataclass(frozen=True)
class Backend:
    """An array library and its tuned kernels. The defaults suit any eager library."""

    name: str
    xp: ModuleType
    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Replacements for reference bodies, by kernel name."""
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    """A pure function of arrays as one program. Its keyword-only arguments are constants."""
    describe: Callable[[Array], str] = lambda x: f"reference ({type(x).__module__.split('.')[0]})"
    """What a fit on this array runs on, for its report."""
    shares_cpu_kernels: Callable[[Array], bool] = lambda x: False
    """Whether a fit reads this array where it lies, through NumPy, with the CPU's kernels."""
    has_cpu_kernels: Callable[[], bool] = lambda: False
    """Whether its kernels are the compiled ones, which take sparse rows and let threads run."""
    clip_rows: Callable[[Array, float], Array | None] = lambda x, max_norm: None
    """A short cut to the kernel, for finite float32 rows in the CPU's memory. None for others."""
    table_products: Callable[[Array, Any, Array], Array | None] = lambda x, features, coef: None
    """A short cut to a table's scores, for a matrix in the CPU's memory. None if there is none."""
    full_precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside, products are not rounded early and float64 exists. Settings are restored."""
    to_numpy: Callable[[Array], Array] = np.from_dlpack
    """The values on the host, in float32 if NumPy lacks their dtype."""
    detach: Callable[[Array], Array] = lambda x: x
    """The same values, cut off from automatic differentiation."""
    in_place_of: Callable[[Array, Array], Array] = lambda values, x: values
    """`values`, with the derivative that `x` has outside any transform."""
    row_major: Callable[[Array], Array] = lambda x: x
    """The same values, row after row in memory. Other strides add a row up in another order."""
    tracing: Callable[[], bool] = lambda: False
    """Whether the caller is being traced or vectorised, so that host values would be frozen."""
    is_traced: Callable[[Array], bool] = lambda x: False
    draw_traced: Callable[[Run, list[Array], Array | None], list[Array]] = _no_traced_draws
    """Has the traced program call `run` on each array, its own or NumPy's. The scale is traced."""
    refuse_second_draw: Callable[[], None] = lambda: None
    """Raises if the library is running the caller's code again, to recompute what it dropped."""
    flatten: Callable[[Any], tuple[list[Any], Callable[[Any], Any]] | None] = lambda node: None
    """Of a container that was registered with the library: its leaves, and how to rebuild it."""
    on_accelerator: Callable[[Array], bool] = lambda x: False
    free_memory: Callable[[Array], float | None] = lambda x: None
    """The bytes that are left on the accelerator of an array, if the library says."""
    find_device: Callable[[str], Any] = _host_only
    """The device of a name such as "cpu" or "cuda:1". Raises `ValueError` if there is none."""
    with_float64: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside, float64 exists, and nothing else has changed."""
    random_state: Callable[[], bytes] = bytes
    """The state of the library's global generator, if it has one."""
    default_device: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    """Inside, host rows go to this device from `find_device`."""
    placement: Placement = field(default_factory=Placement)
    sharded: Callable[[Array], Sharded | None] = lambda x: None
    process_group: Callable[[Any], ProcessGroup] = lambda rows: ProcessGroup()
    """The workers of the library's own engine, once the program has started it.

    The rows, if they are an array, show which device is this worker's.
    """
