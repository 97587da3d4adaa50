"""Reading the arrays that a caller passes, alone or nested as a network's gradients are."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from numbers import Real
from operator import itemgetter
from typing import Any, TypeAlias, cast

import numpy as np
import optree
from array_api_compat import array_namespace, is_array_api_obj

from refimpl import limits
from refimpl.dispatch import Array, constant, detach, to_host, under_tracer
from refimpl.dispatch.sparse_arrays import densified, is_sparse_array
from refimpl.dispatch.transforms import library_of, registered_leaves

Tree: TypeAlias = Any
"""An array, or dicts, lists and tuples of trees. None is an empty tree."""
Rebuild: TypeAlias = Callable[[Sequence[Array]], Tree]
Convert: TypeAlias = Callable[[str, Any], Array]

_FLOATING: set[tuple[type, Any]] = set()
"""The types and dtypes that `floating` has passed. Asking again takes as long as a small clip."""


def floating(name: str, x: Any) -> Array:
    """`x` as a dense array of real floats. Lists become NumPy's, and integers the default float."""
    if _is_floating(x):
        return x
    kind, x = type(x).__name__, _dense(name, x)
    if not is_array_api_obj(x) or isinstance(x, np.generic | np.ma.MaskedArray):
        x = np.asarray(x)  # arithmetic would leave masked entries as they are
    xp = array_namespace(x)
    if xp.isdtype(x.dtype, "real floating"):
        _FLOATING.add((type(x), x.dtype))
        return x
    if xp.isdtype(x.dtype, ("integral", "bool")):
        return xp.astype(x, xp.asarray(0.0).dtype)
    raise TypeError(f"{name} must hold real numbers, not {x.dtype}; it is a {kind}")


def _is_floating(x: Any) -> bool:
    return (type(x), getattr(x, "dtype", None)) in _FLOATING and not is_sparse_array(x)


def unrounded(name: str, x: Any) -> Array:
    """`floating`, for a value that is yet to get its noise: rounding could move neighbours apart.

    A tracer cannot raise, so there an integer that is too large becomes NaN.
    """
    x = _dense(name, x)
    y = floating(name, x)
    if y is x or (isinstance(y, np.ndarray) and np.asarray(x).dtype.kind == "f"):
        return y
    xp = array_namespace(y)
    is_exact = xp.abs(y) < 2 / float(xp.finfo(y.dtype).eps)
    if under_tracer(y):
        return xp.where(is_exact, y, xp.nan)
    if not xp.all(is_exact):
        raise ValueError(
            f"{name} has integers too large for {y.dtype}, whose rounding could move them further "
            "than their sensitivity; pass float64, or subtract a public number first"
        )
    return y


def _dense(name: str, x: Any) -> Any:
    if not is_sparse_array(x):
        return x
    what = f"a dense copy of {name}, of shape {tuple(x.shape)},"
    limits.require_memory(math.prod(x.shape) * x.dtype.itemsize, what, "pass a smaller array")
    return densified(x)


def require_finite(name: str, x: Array, first_row: int = 0) -> None:
    """Refuse NaN and infinity, and say where. Traced arrays have no values to check."""
    xp = array_namespace(x)
    if under_tracer(x) or 0 in x.shape:
        return
    # A sum carries any NaN or infinity, with no copy. XLA's maximum can drop a NaN.
    with np.errstate(over="ignore", invalid="ignore"):
        if math.isfinite(xp.sum(detach(x))):
            return
    values = to_host(x)
    finite = np.isfinite(values)
    if finite.all():  # the sum overflowed
        return
    index = tuple(int(i) for i in np.unravel_index(finite.argmin(), finite.shape))
    what = "a NaN" if np.isnan(values[index]) else "an infinity"
    if len(index) == 2:
        where = f"row {first_row + index[0]} of {name} has {what} in column {index[1]}"
    else:
        where = f"{name} has {what} at index {index}"
    raise ValueError(f"{where}; drop or impute it first")


def require_same_library(**arrays: Array) -> None:
    libraries = {name: library_of(x) for name, x in arrays.items()}
    if len(set(libraries.values())) > 1:
        found = " but ".join(f"{name} is a {lib} array" for name, lib in libraries.items())
        raise TypeError(f"mismatched array types: {found}; convert one of them")


def flatten(name: str, tree: Tree, convert: Convert = floating) -> tuple[dict[str, Array], Rebuild]:
    """The floating leaves by their paths, and a function that puts others in their places.

    A list that holds only plain numbers is one leaf. The order depends on the structure alone.
    """
    if _is_array(tree) or tree is None or _is_plain_list(tree):
        return {name: convert(name, tree)}, itemgetter(0)
    if type(tree) is dict and all(type(k) is str and _is_floating(x) for k, x in tree.items()):
        keys = sorted(tree)  # a network's gradients, in the order that the general way gives
        named = {f"{name}[{key!r}]": tree[key] for key in keys}
        return named, lambda arrays: dict.fromkeys(tree) | dict(zip(keys, arrays, strict=True))
    found, structure = optree.tree_flatten(tree, _is_nested_plain_list)
    leaves: dict[str, Array] = {}
    parts: list[tuple[int, Any]] = []
    like = next(filter(_is_array, found), None)
    for accessor, leaf in zip(structure.accessors(), found, strict=True):
        if isinstance(leaf, Real) and like is not None:
            leaf = _number_beside(leaf, floating(name, like))
        # A container that its library knows, as JAX does Flax's, is opened by that library.
        node = None if _is_array(leaf) or type(leaf) in (list, tuple) else registered_leaves(leaf)
        own, rebuild_leaf = node or ([leaf], itemgetter(0))
        for i, x in enumerate(own):
            path = accessor.codify(name) + (f"'s leaf {i}" if node else "")
            # Two keys can print alike, and a leaf that was lost here would go unprotected.
            leaves[f"{path} (leaf {len(leaves)})" if path in leaves else path] = convert(path, x)
        parts.append((len(own), rebuild_leaf))

    def rebuild(arrays: Sequence[Array]) -> Tree:
        rest = iter(arrays)
        return structure.unflatten(make([next(rest) for _ in range(n)]) for n, make in parts)

    return leaves, rebuild


def _number_beside(number: Any, like: Array) -> Any:
    if isinstance(like, np.ndarray):
        return number
    dtype = array_namespace(like).asarray(number).dtype if isinstance(number, int) else like.dtype
    return constant(number, like, dtype)


def _is_array(x: Any) -> bool:
    """A sparse one too, which JAX would open as a container of its values and their indices."""
    return (is_array_api_obj(x) and not isinstance(x, np.generic)) or is_sparse_array(x)


def _is_plain_list(node: Any) -> bool:
    if not isinstance(node, list | tuple | deque):
        return False
    entries: list[Any] = optree.tree_leaves(cast(Any, node), lambda x: isinstance(x, dict))
    one_of_each = {type(x): x for x in entries}.values()
    return not any(_is_array(x) or isinstance(x, dict) or registered_leaves(x) for x in one_of_each)


def _is_nested_plain_list(node: Any) -> bool:
    """Inside a tree, an empty or a named tuple is structure."""
    return type(node) in (list, tuple) and _is_plain_list(node) and bool(optree.tree_leaves(node))
