"""Where a library's arrays lie."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from array_api_compat import array_namespace, device, to_device

Array: TypeAlias = Any


class Placement:
    """For a library whose arrays lie on one device each. One with meshes overrides all of it."""

    def upload(self, values: Array, like: Array, dtype: Any) -> Array:
        """NumPy `values` on the devices of `like`: split as it is if they have its shape."""
        return array_namespace(like).asarray(values, dtype=dtype, device=device(like))

    def move(self, x: Array, like: Array) -> Array:
        """The whole of `x` on each device of `like`. Both are this library's arrays."""
        return x if device(x) == device(like) else to_device(x, device(like))

    def concat(self, parts: list[Array]) -> Array:
        """Along the first axis, and split as the parts are if they agree."""
        return array_namespace(*parts).concat(parts)

    def one_draw(self, noise: Array, like: Array) -> Array:
        """The same host `noise` in every process that holds some of `like`."""
        return noise

    def require_own_examples(self, name: str, examples: Array) -> None:
        """Refuse examples that may each be a sum of several devices' examples."""

    def keep_layout(self, function: Callable[[Array], Array], x: Array) -> Array:
        """`function(x)`, which may slice and reshape freely, in the shape and layout of `x`."""
        return function(x)

    def map_vectors(
        self, function: Callable[[Array], Array], x: Array, keep_layout: bool = False
    ) -> Array:
        """`function` of each device's part of `x`. It must treat each vector (last axis) alone.

        Vectors that were split over devices come back whole, unless `keep_layout` is set.
        """
        return function(x)

    def without_mesh(self) -> AbstractContextManager[Any]:
        """Inside, an array may lie on one device, whatever mesh the program has set."""
        return nullcontext()
