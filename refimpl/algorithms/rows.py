"""The private rows, as an algorithm sees them: it can ask for sums, but not for their values."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.algorithms.rounding import Frame, described, round_rows
from refimpl.dispatch import Array, constant, to_host
from refimpl.mechanisms.exact_sum import BOUND, MAX_ROWS, PERSON, ExactSum, Rounded, Sum, person_sum

Total: TypeAlias = Callable[..., ExactSum]
"""`total(statistic, *arguments)`: a `Sum` over all the rows."""


class Rows(Protocol):
    """Every attribute is public."""

    classes: int
    width: int
    """Of a row in a `Frame`, which is one more than it came with."""
    grouped: bool
    multilabel: bool
    sparse: bool
    """Whether they came as a wide sparse matrix, which no frame should make dense."""
    like: Array
    """A float32 array on the device that holds the weights."""

    def count(self) -> ExactSum:
        """The number of people."""

    def rounded(self, frame: Frame) -> Total:
        """Round the rows as `frame` sees them."""


class WholeRows:
    """The definition of `Rows`, for one array. `refimpl_common` adds blocks and workers."""

    sparse = False

    def __init__(self, x: Array, labels: Array, classes: int, groups: Array | None = None) -> None:
        """`labels` are int32 indices or an int8 matrix, beside `x`. `groups` are on the host."""
        if x.shape[0] > MAX_ROWS:
            raise ValueError(f"one array can have at most {MAX_ROWS:,} rows")
        xp, self._x, self._labels = array_namespace(x), x, labels
        self.classes, self.width = classes, x.shape[1] + 1
        self.grouped, self.multilabel = groups is not None, labels.ndim == 2
        self.like = xp.zeros(1, dtype=xp.float32, device=device(x))
        names = () if groups is None else np.unique(groups)
        self._people = [constant(np.flatnonzero(groups == name), x, xp.int64) for name in names]

    def count(self) -> ExactSum:
        people = len(self._people) if self.grouped else self._x.shape[0]
        return ExactSum(lambda: np.asarray(people * BOUND, np.int64), (), BOUND, np.zeros(0))

    def rounded(self, frame: Frame) -> Total:
        xp = array_namespace(self._x)
        q, lengths = round_rows(self._x, *frame)
        rows = described(q, lengths, self._labels, xp.ones_like(lengths, dtype=xp.bool))
        people = [Rounded(*(xp.take(part, at, axis=0) for part in rows)) for at in self._people]

        def add(statistic: Sum, *arguments: Any) -> Array:
            def of(some: Rounded) -> Array:
                return xp.astype(statistic.of(some, *arguments), xp.int64)

            if not self.grouped:
                return of(rows)
            return sum(person_sum(statistic, of(own), own.q.shape[0]) for own in people)

        return totals(self, add)


def totals(rows: Rows, add: Callable[..., Array]) -> Total:
    """From a function that adds a statistic up. A number or a vector is released on the host, in
    float64, since the algorithms choose their settings from those.
    """

    def total(statistic: Sum, *arguments: Any) -> ExactSum:
        on_host = len(statistic.shape) < 2

        def take() -> Array:
            found = add(statistic, *arguments)
            return np.array(to_host(found)) if on_host else found

        like = np.zeros(0) if on_host else rows.like
        return ExactSum(
            take, statistic.shape, statistic.bound * weight(rows), like, statistic.symmetric
        )

    return total


def weight(rows: Rows) -> int:
    """One person moves a sum by at most this many times its bound for a row."""
    return PERSON if rows.grouped else 1
