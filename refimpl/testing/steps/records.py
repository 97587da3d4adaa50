"""What a record may hold, and a pair of batches that differ in one record."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.testing.target import PRECISIONS

Batch: TypeAlias = tuple[Array, ...]
"""A host array for each field, with the records along its first axis."""

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = (*PRECISIONS, *_INTEGERS, "bool")
_MOST_ENTRIES = 2**22


@dataclass(frozen=True)
class Field:
    """One array of a record, such as its features or its label.

    Parameters
    ----------
    shape
        Of one record's array, without the batch axis. A label has the shape `()`.
    low, high
        The least and the greatest value, both included, as numbers or as arrays that broadcast
        to `shape`. Without them the searches try values of any size.
    dtype
        The name of a float or integer type, or `"bool"`.
    allow_nan, allow_infinity
        A float may also be NaN, or an infinity of either sign, whatever the bounds.

    Examples
    --------
    >>> from refimpl.testing import Field
    >>> record = Field((28, 28), 0, 1), Field((), 0, 9, "int64")  # an image in one of 10 classes
    """

    shape: tuple[int, ...]
    low: Any = None
    high: Any = None
    dtype: str = "float32"
    allow_nan: bool = False
    allow_infinity: bool = False

    def __post_init__(self) -> None:
        axes: Any = (self.shape,) if isinstance(self.shape, numbers.Integral) else self.shape
        if not isinstance(axes, tuple | list):
            raise TypeError(f"shape must be a tuple of integers, not {self.shape!r}")
        shape = tuple(checks.integer("each axis of shape", axis, minimum=1) for axis in axes)
        if math.prod(shape) > _MOST_ENTRIES:
            raise ValueError(f"a field holds at most {_MOST_ENTRIES:,} numbers, not {shape}")
        name = str(getattr(self.dtype, "__name__", self.dtype)).rpartition(".")[2]
        name = {"float": "float64", "int": "int64"}.get(name, name)
        if name not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {self.dtype!r}")
        for flag in ("allow_nan", "allow_infinity"):
            if not isinstance(allowed := getattr(self, flag), bool):
                raise TypeError(f"{flag} must be True or False, not {allowed!r}")
            if allowed and name not in PRECISIONS:
                raise ValueError(f"{flag} needs a float dtype, not {name}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", name)
        for end in ("low", "high"):
            object.__setattr__(self, end, _checked_end(end, getattr(self, end), shape))
        if np.any(np.greater(*Domain(self).limits)):
            raise ValueError(f"no {name} lies between low={self.low} and high={self.high}")


def _checked_end(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    if value is None:
        return None
    try:
        values = np.asarray(value)
        valid = values.dtype.kind in "biuf" and not np.isnan(np.broadcast_to(values, shape)).any()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{name} must be a number, or numbers of shape {shape}, not {value!r}")
    if np.all(values == (-np.inf if name == "low" else np.inf)):
        return None
    return values.tolist()


class Domain:
    """The values of a field, worked out in float64."""

    def __init__(self, field: Field) -> None:
        self.shape, self.precision = field.shape, PRECISIONS.get(field.dtype)
        self.host_dtype = np.dtype("float32" if field.dtype == "bfloat16" else field.dtype)
        low = np.asarray(-np.inf if field.low is None else field.low, np.float64)
        high = np.asarray(np.inf if field.high is None else field.high, np.float64)
        self.is_bounded = field.dtype == "bool" or np.isfinite(low).all() & np.isfinite(high).all()
        self.specials = [np.nan] * field.allow_nan + [np.inf, -np.inf] * field.allow_infinity
        # Float32 holds the sixth power of this, so ordinary code does not overflow on it.
        self.huge = 100.0 if field.dtype == "float16" else 1e6
        least, most = self.limits = self._held(low, 1), self._held(high, -1)
        self.ordinary = (
            np.where(np.isinf(low), np.maximum(least, np.minimum(most, 0) - self.huge), least),
            np.where(np.isinf(high), np.minimum(most, np.maximum(least, 0) + self.huge), most),
        )
        """The limits, with a huge value in place of a missing one."""

    def _held(self, end: Array, inwards: int) -> Array:
        """An end, moved inwards to a value that the dtype holds."""
        if precision := self.precision:
            near = precision.round(end)
            step = np.maximum(np.abs(near), precision.tiny) * precision.unit * 1.01
            return np.where(
                (near - end) * inwards < 0, precision.round(near + inwards * step), near
            )
        least, most = 0, 1
        if self.host_dtype.kind != "b":
            held = np.iinfo(self.host_dtype)
            least, most = max(held.min, -(2**53)), min(held.max, 2**53)
        return np.maximum(np.ceil(end), least) if inwards > 0 else np.minimum(np.floor(end), most)

    def nearest(self, values: Array, extreme: bool = False) -> Array:
        """The closest values that the field may hold, in its host dtype."""
        low, high = self.limits if extreme else self.ordinary
        given = np.asarray(values, np.float64)
        values = np.minimum(np.maximum(np.where(np.isnan(given), 0, given), low), high)
        if self.precision is None:
            values = np.rint(values)
        elif self.precision.name == "bfloat16":
            values = self.precision.round(values)
        for special in self.specials:
            values = np.where(_same(given, special), special, values)
        return np.asarray(values + 0.0).astype(self.host_dtype)  # the sum turns -0 into 0


def _same(first: Array, second: Array) -> Array:
    return (first == second) | (np.isnan(first) & np.isnan(second))


class Pair(NamedTuple):
    """Two neighbouring batches, held so that no edit of `rows` can make them strangers."""

    rows: Batch
    """The records that differ, and then the shared ones."""
    differing: int
    """1 if a record is added, and 2 if the first replaces the second."""
    position: int
    """How many shared records come before the one that differs."""

    @property
    def shared(self) -> int:
        return len(self.rows[0]) - self.differing

    def batches(self, copies: int = 1) -> tuple[Batch, Batch]:
        """The batch and its neighbour, in which the record that differs stands `copies` times."""
        shared = list(range(self.differing, len(self.rows[0])))
        before, after = shared[: self.position], shared[self.position :]
        old = [1] * copies if self.differing == 2 else []
        return take(self.rows, before + old + after), take(self.rows, before + [0] * copies + after)

    def keeping(self, shared: Array) -> "Pair":
        """With the shared records at these ascending indices alone."""
        order = [*range(self.differing), *(np.asarray(shared) + self.differing)]
        return Pair(take(self.rows, order), self.differing, int(np.sum(shared < self.position)))

    def with_field(self, index: int, values: Array) -> "Pair":
        return self._replace(rows=(*self.rows[:index], values, *self.rows[index + 1 :]))


def take(batch: Batch, indices: Any) -> Batch:
    return tuple(values[np.asarray(indices, np.intp)] for values in batch)


def join(*batches: Batch) -> Batch:
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def pair_of(batch: Batch, neighbour: Batch, differing: int) -> Pair:
    """The pair with these two batches. It raises if they are not neighbours."""
    batch, neighbour = sorted((batch, neighbour), key=lambda rows: len(rows[0]))
    same = np.ones(len(batch[0]), bool)
    for old, new in zip(batch, neighbour, strict=True):
        same &= np.all(_same(old, new[: len(old)]), axis=tuple(range(1, old.ndim)))
    at = len(neighbour[0]) - 1 if same.all() else int(same.argmin())
    shared = take(neighbour, np.delete(np.arange(len(neighbour[0])), at))
    replaced = take(batch, [at] * (differing - 1))
    pair = Pair(join(take(neighbour, [at]), replaced, shared), differing, at)
    sides = zip(sum(pair.batches(), ()), batch + neighbour, strict=True)
    if not all(np.array_equal(*each, equal_nan=True) for each in sides):
        raise ValueError("these differ in more, or in less")
    return pair
