"""Reading what the code under test returns, of any kind, as a form and a vector of numbers."""

import dataclasses
import functools
import numbers
import zlib
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj, is_jax_array

from refimpl.dispatch import Array, detach, to_host
from refimpl.dispatch.sparse_arrays import densified
from refimpl.dispatch.transforms import registered_leaves
from refimpl.testing.target import PRECISIONS

_SCALARS = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_LARGEST = 1e100
"""Values are cut off here, so that their squares add up."""
_TRAITS = 32


class Broke(Exception):
    """The code under test raised, or returned what cannot be read."""


class Output(NamedTuple):
    form: Hashable
    """All but the numbers: the tree's keys, its arrays' shapes, and any text or `None`."""
    data: bytes
    """The numbers, in float64."""

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data)


def read_output(tree: Any, units: set[float]) -> Output:
    """`units` gains the relative error of one rounding in each half-precision dtype it meets."""
    leaves: list[Any] = []
    return Output(_read(tree, leaves, units), b"".join(leaves))


def _read(tree: Any, leaves: list[Any], units: set[float]) -> Hashable:
    if type(tree) in _SCALARS:
        leaves.append(array("d", (tree,)))
        return ()
    if isinstance(tree, (tuple, list)):
        if _SCALARS.issuperset(map(type, tree)):
            leaves.append(array("d", tree))
            return ("list",) + ((),) * len(tree)
        return "list", *[_read(part, leaves, units) for part in tree]
    if is_jax_array(tree):  # the general way below takes as long as a small step does
        tree = np.asarray(tree)
    if isinstance(tree, (np.ndarray, np.generic)):
        if (kind := tree.dtype.kind) in "OUS":
            return _read(tree.tolist(), leaves, units)
        if tree.itemsize == 2 and kind in "fV":
            units.add(PRECISIONS[tree.dtype.name].unit)
        parts = np.stack([tree.real, tree.imag], axis=-1) if kind == "c" else tree
        leaves.append(np.asarray(parts, np.float64).tobytes())
        return tree.shape
    if tree is None or isinstance(tree, str | bytes):
        return repr(tree)
    if isinstance(tree, Mapping):
        keys = sorted(tree, key=repr)
        return "dict", *[(repr(key), _read(tree[key], leaves, units)) for key in keys]
    if is_array_api_obj(tree):
        if unit := _unit_of(tree.dtype):
            units.add(unit)
        return _read(np.asarray(to_host(densified(detach(tree)))), leaves, units)
    if isinstance(tree, numbers.Real):
        return _read(float(tree), leaves, units)
    if isinstance(tree, set | frozenset):
        return "set", *sorted(map(repr, tree))
    if hasattr(tree, "__array__"):
        return _read(np.asarray(tree), leaves, units)
    if dataclasses.is_dataclass(tree):
        fields = dataclasses.fields(tree)
        return _read({field.name: getattr(tree, field.name) for field in fields}, leaves, units)
    if (node := registered_leaves(tree)) is not None:
        return _read(node[0], leaves, units)
    raise Broke(f"returned a {type(tree).__name__}; return its arrays, or a tree of them")


@functools.cache
def _unit_of(dtype: Any) -> float | None:
    precision = PRECISIONS.get(str(dtype).rpartition(".")[2])
    return precision.unit if precision else None


class Runs(NamedTuple):
    """Outputs as arrays. Each begins with an axis of runs, or in a sample with (batch, run)."""

    values: Array
    """The numbers, padded to one width, with zeros in place of those that are not finite."""
    lengths: Array
    """How many of them the output had."""
    forms: Array
    """A hash of the output's form, and of where it is not finite."""
    traits: Array
    """How often its keys and words fall in each of a few buckets. Of no width if it has none."""
    is_blank: Array
    """`None`, or no finite number. Text or an empty table is an answer."""

    @property
    def runs(self) -> int:
        return int(self.forms.shape[-1])

    def part(self, runs: slice) -> "Runs":
        """Of a sample."""
        return Runs(*(each[:, runs] for each in self))


def padded(x: Array, width: int) -> Array:
    """With its last axis cut, or filled with zeros, to that width."""
    missing = np.zeros((*x.shape[:-1], max(width - x.shape[-1], 0)), x.dtype)
    return np.concatenate([x, missing], axis=-1) if missing.size else x[..., :width]


def paired(first: Runs, second: Runs) -> Runs:
    """The sample with as many runs on each of two batches."""
    return Runs(*(np.stack(_aligned(each, 1)) for each in zip(first, second, strict=True)))


def joined(samples: Sequence[Runs]) -> Runs:
    return Runs(*(np.concatenate(_aligned(each, 2), 1) for each in zip(*samples, strict=True)))


def _aligned(parts: Sequence[Array], axes: int) -> Sequence[Array]:
    width = max(part.shape[-1] for part in parts)
    return parts if parts[0].ndim == axes else [padded(part, width) for part in parts]


def tabulate(outputs: Sequence[Output]) -> Runs:
    forms, data = zip(*outputs, strict=True)
    lengths = np.fromiter(map(len, data), np.intp) // 8
    values = np.zeros((len(data), max(lengths.max(), 1)))
    values[np.arange(values.shape[1]) < lengths[:, None]] = np.frombuffer(b"".join(data))
    known: dict[Hashable, int] = {}
    kinds = np.array([known.setdefault(form, len(known)) for form in forms])
    return _runs(values, lengths, [*known], kinds)


def tabulate_draws(draws: Any, count: int) -> Runs:
    """From a list of outputs, or a tree of arrays with the runs along each first axis."""
    if isinstance(draws, np.ndarray) and draws.dtype.kind in "OUS":
        draws = draws.tolist()
    if isinstance(draws, list) and len(draws) == count:
        return tabulate([read_output(draw, set()) for draw in draws])

    def columns(tree: Any) -> list[Array]:
        tree = tuple(tree[k] for k in sorted(tree, key=repr)) if isinstance(tree, Mapping) else tree
        if isinstance(tree, tuple):
            return [column for part in tree for column in columns(part)]
        form, data = read_output(tree, set())
        if not isinstance(form, tuple) or form[:1] != (count,):
            raise ValueError(f"it must return {count} draws, as a list or along each first axis")
        return [np.frombuffer(data).reshape(count, -1)]

    values = np.concatenate([np.zeros((count, 0)), *columns(draws)], axis=1)
    lengths = np.full(count, values.shape[1])
    return _runs(padded(values, max(lengths[0], 1)), lengths, [lengths[0]], np.zeros(count, int))


def _runs(values: Array, lengths: Array, forms: list[Hashable], kinds: Array) -> Runs:
    """`kinds` says which of the `forms` each run has."""
    hashes, traits = (np.array(each)[kinds] for each in zip(*map(_described, forms), strict=True))
    is_blank = np.array([form == repr(None) for form in forms])[kinds]
    if not np.abs(values).max() <= _LARGEST:
        finite = np.isfinite(values)
        marks = np.nan_to_num(np.where(finite, 0, values), nan=1, posinf=2, neginf=3)
        hashes ^= fingerprints(marks)
        is_blank |= (lengths > 0) & ((~finite).sum(axis=1) == lengths)
        values = np.clip(np.where(finite, values, 0), -_LARGEST, _LARGEST)
    return Runs(values, lengths, hashes, traits if traits.any() else traits[:, :0], is_blank)


def fingerprints(values: Array) -> Array:
    """A hash of each vector that zeros at its end leave alone, since other runs set the width."""
    bits = (values + 0.0).view(np.uint64)
    odd = np.cumprod(np.full(bits.shape[-1], 0x9E3779B97F4A7C15, np.uint64))
    return ((bits ^ (bits >> 32)) * odd).sum(axis=-1).view(np.int64)


@functools.lru_cache(4096)
def _described(form: Hashable) -> tuple[int, Array]:
    """Its hash and its traits. Python's own hash of text differs from process to process."""

    def words(part: Any, place: int) -> Iterator[str]:
        if isinstance(part, tuple):
            yield from (word for i, each in enumerate(part) for word in words(each, i))
        elif isinstance(part, str) and part not in ("list", "dict", "set"):
            yield from (part, f"{part} {place}")

    buckets = np.array([zlib.crc32(word.encode()) % _TRAITS for word in words(form, 0)], int)
    traits = np.bincount(buckets, minlength=_TRAITS).astype(np.float32)
    return zlib.crc32(repr(form).encode()), traits
