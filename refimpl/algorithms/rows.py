"""The private rows, as an algorithm sees them: it can ask for sums, but not for their values.

`RowSums` lists those sums. Each rounds a row's term to int8 (`rounding.py`), and has it checked
and added by `mechanisms/exact_sum.py`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.algorithms.rounding import (
    GOLDEN,
    PHASES,
    WIDE_NORM,
    Frame,
    Link,
    Units,
    as_bytes,
    described,
    dithered,
    errors,
    logits,
    longest_entries,
    residuals,
    round_weights,
    two_digits,
    weighted_rows,
)
from refimpl.dispatch import Array, compiled, constant, to_host
from refimpl.linear.algebra import one_hot
from refimpl.mechanisms.exact_sum import (
    BOUND,
    BYTE,
    MAX_ROWS,
    PERSON,
    ExactSum,
    Rounded,
    Sum,
    cell_counts,
    gram_matrix,
    integer_product,
    one_vs_rest,
    one_vs_rest_bound,
    outer_products,
    person_sum,
    tally,
)
from refimpl.mechanisms.releases import Accountant

ROW_NORM = 0.5
"""A person's rows are clipped to this first, which then stands for the person's bound. Rows that
are nearly right so leave more of it to the person's others. Sigmoids get it too: most rows
have a label right only by being negative, and at a smaller norm they would drown the positives.
"""
PART_ENTRIES = 2**22
"""A stack of matrices is released in parts of this size, each of which a checkpoint records."""

Formula: TypeAlias = Callable[..., Array]
"""A function of arrays, entry by entry."""
Total: TypeAlias = Callable[..., ExactSum]
"""`total(statistic, *arguments)`: a `Sum` over all the rows."""
Cells: TypeAlias = Callable[[Array, Array], Array]
"""`cells(x, y)`: on the host, each row's cell, or `most` different ones, from that row alone."""


class Rows(Protocol):
    """Every attribute is public."""

    classes: int
    width: int
    """Of a row in a `Frame`, which is one more than it came with."""
    grouped: bool
    multilabel: bool
    sparse: bool
    """Whether they came as a wide sparse matrix, which no frame should make dense."""
    tabular: bool
    """Whether they have come through an `Encoding`, which bounds their norm."""
    like: Array
    """A float32 array on the device that holds the weights."""

    def count(self) -> ExactSum:
        """The number of people."""

    def histogram(self, cells: Cells, size: int, most: int = 1) -> ExactSum:
        """The people in each cell, from the rows as they came. A person's rows share one count."""

    def rounded(self, frame: Frame) -> Total:
        """Round the rows as `frame` sees them."""


class WholeRows:
    """The definition of `Rows`, for one array. `refimpl_common` adds blocks and workers."""

    sparse = tabular = False

    def __init__(self, x: Array, labels: Array, classes: int, groups: Array | None = None) -> None:
        """`labels` are int32 indices or an int8 matrix beside `x`, or float64 targets on the host,
        where `groups` are too.
        """
        if x.shape[0] > MAX_ROWS:
            raise ValueError(f"one array can have at most {MAX_ROWS:,} rows")
        xp, self._x, self._labels = array_namespace(x), x, labels
        self.classes, self.width = classes, x.shape[1] + 1
        self.grouped, self.multilabel = groups is not None, labels.ndim == 2
        self.like = xp.zeros(1, dtype=xp.float32, device=device(x))
        names = () if groups is None else np.unique(groups)
        self._sizes = None if groups is None else (groups[:, None] == groups).sum(axis=1)
        self._people = [constant(np.flatnonzero(groups == name), x, xp.int64) for name in names]

    def count(self) -> ExactSum:
        people = len(self._people) if self.grouped else self._x.shape[0]
        return ExactSum(lambda: np.asarray(people * BOUND, np.int64), (), BOUND, np.zeros(0))

    def histogram(self, cells: Cells, size: int, most: int = 1) -> ExactSum:
        counts = cell_counts(cells(self._x, self._labels), size, self._sizes)
        return ExactSum(lambda: counts, (size,), PERSON * math.sqrt(most), np.zeros(0))

    def rounded(self, frame: Frame) -> Total:
        xp, (q, lengths) = array_namespace(self._x), frame.round(self._x)
        labels = constant(frame.labels(self._labels), self.like) if frame.units else self._labels
        rows = described(q, lengths, labels, xp.ones_like(lengths, dtype=xp.bool))
        people = [Rounded(*(xp.take(part, at, axis=0) for part in rows)) for at in self._people]

        def add(statistic: Sum, *arguments: Any) -> Array:
            def of(some: Rounded) -> Array:
                return xp.astype(statistic.of(some, *arguments), xp.int64)

            if not self.grouped:
                return of(rows)
            return sum(person_sum(statistic, of(own), own.q.shape[0]) for own in people)

        return totals(self, add)


class InUnits:
    """`Rows` with numeric targets, which every frame sees in these `units`."""

    def __init__(self, rows: Rows, units: Units) -> None:
        self._rows, self._units = rows, units

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rows, name)

    def rounded(self, frame: Frame) -> Total:
        return self._rows.rounded(frame._replace(units=self._units))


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
            take, statistic.shape, statistic.bound * _weight(rows), like, statistic.symmetric
        )

    return total


def _weight(rows: Rows) -> int:
    """One person moves a sum by at most this many times its bound for a row."""
    return PERSON if rows.grouped else 1


def refuse_huge_noise(
    rows: Rows, accountant: Accountant, share: float, alpha: Fraction = Fraction(0)
) -> None:
    """Raise before anything is spent, if the noise at a fit's least share would not fit in int64.

    `alpha` is that of its one-vs-rest sums, if it has any.
    """
    accountant.integer_scale(one_vs_rest_bound(rows.classes, alpha) * _weight(rows), share)


def class_ranges(rows: Rows) -> list[range]:
    """The classes in runs, each so short that a width × width matrix for each can be held."""
    most = max(1, PART_ENTRIES // rows.width**2)
    count = math.ceil(rows.classes / math.ceil(rows.classes / most))
    return [range(k, min(k + count, rows.classes)) for k in range(0, rows.classes, count)]


class RowSums:
    """Sums over people, in one frame. Each docstring gives a row's term, and then its bound.

    A row is seen as v = [row/‖row‖ − centre, feature] @ whitener, and x is v/‖v‖. Its labels y are
    a vector of zeros and ones. A person adds their rows' mean term, except in `gradient`.
    `centre` and `whitener` are on the host, and weights w are beside `rows.like`.
    """

    def __init__(
        self, rows: Rows, centre: Array, feature: float = 0.0, whitener: Array | None = None
    ) -> None:
        self._rows, self.centre, self.feature = rows, centre, feature
        self._stretch, self.whitener, integers = 1.0, None, None
        if whitener is not None:  # in integers, its product with a row is exact
            self._stretch = WIDE_NORM / math.sqrt(np.max(np.sum(whitener**2, axis=0)))
            rounded = np.round(whitener * self._stretch)
            self.whitener, integers = rounded / self._stretch, constant(rounded, rows.like)
        self._total = rows.rounded(Frame(constant(centre, rows.like), feature, integers))

    def offsets(self, radius: float) -> ExactSum:
        """v without its feature, clipped to `radius`; `radius`."""
        return self._total(outer_products(_clipped_lengths, self.centre.shape), radius)

    def distances(self, radius: float) -> ExactSum:
        """min(‖v‖, `radius`), rounded up; `radius`."""
        return self._total(tally(_capped_lengths, ()), radius)

    def labels(self) -> ExactSum:
        """y/‖y‖; 1."""
        classes = self._rows.classes
        return self._total(tally(partial(_unit_labels, classes=classes), (classes,)))

    def label_norms(self, cap: float) -> ExactSum:
        """min(‖y‖, `cap`); `cap`. For several labels a row."""
        return self._total(tally(_capped_label_norms, ()), cap)

    def correct(self, w: Array) -> ExactSum:
        """1 if the row's class has the largest logit; 1."""
        return self._total(tally(_correct, ()), round_weights(w, 1.0)[0])

    def hits(self, w: Array, by_class: bool) -> ExactSum:
        """y/‖y‖ where the logit is the largest, or with several labels positive, and then where it
        is not; 1. Unless `by_class`, only the shares of the row's labels that are of each kind.
        """
        size = 2 * self._rows.classes**by_class
        return self._total(tally(partial(_hits, size=size), (size,)), round_weights(w, 1.0)[0])

    def overconfidence(self, w: Array, factor: float, count: int) -> ExactSum:
        """max softmax(f w v) − correct, for f = `factor` · 1, 2, 4, … `count` times; √`count`."""
        gaps = tally(partial(_overconfidence, count=count), (count,), math.sqrt(count))
        return self._total(gaps, *round_weights(w, factor / self._stretch))

    def classes_by_lead(self, w: Array, edges: Array) -> ExactSum:
        """For two classes, 1 in cell 2j + y, where (w₁ − w₀) v is above j of `edges`; 1."""
        weights = round_weights(w[1:, :] - w[:1, :], 1 / self._stretch)
        counts = tally(_classes_by_lead, (2 * len(edges) + 2,))
        return self._total(counts, *weights, constant(edges, self._rows.like))

    def gram(self) -> ExactSum:
        """x xᵀ; 1."""
        return self._total(gram_matrix(weighted_rows, self._rows.width))

    def gradient(
        self, w: Array, max_norm: float, offsets: Array | None, factor: float = 1.0
    ) -> ExactSum:
        """(softmax(`factor` · w x + `offsets`) − y) xᵀ, clipped to `max_norm`; `max_norm`.

        With several labels a row, a sigmoid for each takes the softmax's place. Then, and with
        groups, a row's term is clipped to `ROW_NORM` and scaled by `max_norm` over that.
        A person adds their rows' sum, times up to 2, within the bound: see `person_sum`.
        """
        rows = self._rows
        row_norm = ROW_NORM if rows.grouped or rows.multilabel else max_norm
        statistic = outer_products(_residuals_at, (rows.classes, rows.width), clips_people=True)
        return self._total(statistic, *round_weights(w, factor), row_norm, offsets)

    def error_sizes(self, w: Array, link: Link, cells: int) -> ExactSum:
        """1 in cell ⌊log₂|e|⌋ + `cells`/2, or the nearest; 1. Here e is y − link(w v)."""
        return self._at(tally(partial(_error_sizes, cells=cells), (cells,)), w, link)

    def error_gradient(self, w: Array, link: Link, clip: float) -> ExactSum:
        """x · e, with e clipped to `clip`; `clip`."""
        return self._at(outer_products(_error_entries, (self._rows.width,)), w, link, clip)

    def near_knots(self, w: Array, link: Link, clip: float | None = None) -> ExactSum:
        """1, or else e clipped to `clip`, shared between the two knots round w v; 1, or `clip`."""
        return self._at(tally(_near_knots, link.values.shape), w, link, clip)

    def _at(self, statistic: Sum, w: Array, link: Link, *more: Any) -> ExactSum:
        """From weights and a link on the host."""
        like, (digits, step) = self._rows.like, two_digits(w)
        w, values = constant(digits, like, array_namespace(like).int8), constant(link.values, like)
        first = float(link.knots[0]) / link.gap
        return self._total(statistic, w, step / link.gap, first, values, *more)

    def member_sums(self) -> ExactSum:
        """y xᵀ; 1. For one label a row."""
        shape = self._rows.classes, self._rows.width
        return self._total(outer_products(partial(_members, classes=shape[0]), shape))

    def member_grams(self, classes: range) -> ExactSum:
        """For each of `classes`, x xᵀ if the row is in it; 1, over all the classes."""

        def propose(rows: Rounded) -> Iterator[Array]:
            return itertools.repeat(weighted_rows(rows), len(classes))

        return self._by_class(propose, 2, classes, Fraction(0))

    def class_sums(self, f: Formula, w: Array, classes: range, alpha: Fraction) -> ExactSum:
        """For each k of `classes`, a f(w_k·x, y_k) x, where |f| ≤ 1; √Σa², over all the classes.

        a is 1 in the row's own class, and `alpha` in the others.
        """
        bytes_, scale = round_weights(w, 1.0)
        own = bytes_[classes.start : classes.stop, :], scale, classes.start
        return self._by_class(partial(_class_entries, f=f), 1, classes, alpha, *own)

    def class_grams(
        self, f: Formula, most: float, w: Array, classes: range, alpha: Fraction
    ) -> ExactSum:
        """As `class_sums`, with a f(w_k·x) x xᵀ, where 0 ≤ f ≤ `most`; `most` · √Σa²."""

        def propose(rows: Rounded, w: Array, scale: Array) -> Iterator[Array]:
            weights = _class_weights(rows, w, scale, f=f, most=most)
            return (weighted_rows(rows, weights[k, :]) for k in range(len(classes)))

        bytes_, scale = round_weights(w, 1.0)
        own = bytes_[classes.start : classes.stop, :], scale
        return self._by_class(propose, 2, classes, alpha, *own)

    def _by_class(
        self, propose: Callable[..., Any], axes: int, classes: range, alpha: Fraction, *given: Any
    ) -> ExactSum:
        shape = (self._rows.width,) * axes
        return self._total(one_vs_rest(propose, shape, classes, self._rows.classes, alpha), *given)


# The terms in int8, with a column for each row. In a tally 127 stands for the bound, and in an
# outer product r qᵀ it is B.


@compiled
def _clipped_lengths(rows: Rounded, radius: float) -> Array:
    xp = array_namespace(rows.lengths)
    wanted = xp.clip(rows.lengths / radius, max=1.0) * (BOUND / rows.norms)
    return as_bytes(xp.minimum(dithered(wanted[None, :], rows.phases), longest_entries(rows)))


@compiled
def _capped_lengths(rows: Rounded, radius: float) -> Array:
    return as_bytes(array_namespace(rows.lengths).ceil(rows.lengths / radius * BYTE))[None, :]


@compiled
def _unit_labels(rows: Rounded, *, classes: int) -> Array:
    if rows.labels.ndim == 1:
        return one_hot(rows.labels, classes, like=rows.q, axis=0) * BYTE
    xp = array_namespace(rows.labels)
    return rows.labels.mT * as_bytes(BYTE / xp.clip(_label_norms(rows), min=1.0))


@compiled
def _capped_label_norms(rows: Rounded, cap: float) -> Array:
    return as_bytes(dithered(_label_norms(rows)[None, :] / cap * BYTE, rows.phases))


def _label_norms(rows: Rounded) -> Array:
    xp = array_namespace(rows.labels)
    return xp.sqrt(xp.astype(xp.sum(rows.labels, axis=1, dtype=xp.int32), xp.float32))


@compiled
def _correct(rows: Rounded, w: Array) -> Array:
    xp = array_namespace(w)
    return xp.astype(_is_best(integer_product(w, rows.q.mT), rows), xp.int8)[None, :] * BYTE


@compiled
def _hits(rows: Rounded, w: Array, *, size: int) -> Array:
    xp, products = array_namespace(w), integer_product(w, rows.q.mT)
    y = _unit_labels(rows, classes=w.shape[0])
    is_hit = _is_best(products, rows)[None, :] if rows.labels.ndim == 1 else products > 0
    hits = y * xp.astype(is_hit, xp.int8)
    if size > 2:
        return xp.concat([hits, y - hits])
    both = xp.stack([xp.sum(part, axis=0, dtype=xp.int32) for part in (hits, y - hits)])
    return xp.astype(both * BYTE // xp.clip(both[0, :] + both[1, :], min=1), xp.int8)


def _is_best(products: Array, rows: Rounded) -> Array:
    xp = array_namespace(products)
    return xp.astype(xp.argmax(products, axis=0), xp.int32) == rows.labels


@compiled
def _overconfidence(rows: Rounded, w: Array, scale: Array, *, count: int) -> Array:
    xp, products = array_namespace(w), integer_product(w, rows.q.mT)
    right = xp.astype(_is_best(products, rows), scale.dtype)
    products -= xp.max(products, axis=0)
    odds = xp.astype(products, scale.dtype)
    del products  # with many classes, these arrays are a fit's largest
    odds *= scale * rows.lengths / rows.norms
    odds = xp.exp(odds)
    sums = [xp.sum(odds, axis=0)]
    for _ in range(count - 1):
        odds *= odds  # which doubles the logits
        sums.append(xp.sum(odds, axis=0))
    gaps = 1 / xp.stack(sums) - right
    return as_bytes(dithered(gaps * BYTE, rows.phases))


@compiled
def _classes_by_lead(rows: Rounded, w: Array, scale: Array, edges: Array) -> Array:
    xp, leads = (
        array_namespace(w),
        logits(integer_product(w, rows.q.mT), rows, scale) * rows.lengths,
    )
    spans = xp.sum(xp.astype(leads > edges[:, None], xp.int32), axis=0, dtype=xp.int32)
    return one_hot(2 * spans + rows.labels, 2 * edges.shape[0] + 2, like=w, axis=0) * BYTE


def _residuals_at(
    rows: Rounded, w: Array, scale: Array, max_norm: float, offsets: Array | None
) -> Array:
    return residuals(integer_product(w, rows.q.mT), rows, scale, max_norm, offsets)


@compiled
def _error_sizes(
    rows: Rounded, w: Array, step: float, first: float, link: Array, *, cells: int
) -> Array:
    xp, (_, e) = array_namespace(w), errors(rows, w, step, first, link)
    sizes = xp.log2(xp.clip(xp.abs(e), min=1e-30)) + cells // 2
    cell = xp.astype(xp.clip(sizes, min=0.0, max=cells - 1.0), xp.int32)
    return one_hot(cell, cells, like=w, axis=0) * BYTE


@compiled
def _error_entries(
    rows: Rounded, w: Array, step: float, first: float, link: Array, clip: float
) -> Array:
    xp, (_, e) = array_namespace(w), errors(rows, w, step, first, link)
    e = xp.clip(e / clip, min=-1.0, max=1.0)
    longest = longest_entries(rows)
    return as_bytes(xp.minimum(dithered((e * longest)[None, :], rows.phases), longest))


@compiled
def _near_knots(
    rows: Rounded, w: Array, step: float, first: float, link: Array, clip: float | None
) -> Array:
    xp, (places, e) = array_namespace(w), errors(rows, w, step, first, link)
    knots = link.shape[0]
    places = xp.clip(places, min=0.0, max=knots - 1.0)
    e = xp.ones_like(e) if clip is None else xp.clip(e / clip, min=-1.0, max=1.0)
    whole = xp.clip(dithered(e[None, :] * BYTE, rows.phases), max=float(BYTE))
    above = xp.round(whole * (places - xp.floor(places)))
    below = one_hot(xp.astype(places, xp.int32), knots, like=w, axis=0)
    return below * as_bytes(whole - above) + xp.roll(below, 1, axis=0) * as_bytes(above)


@compiled
def _members(rows: Rounded, *, classes: int) -> Array:
    return one_hot(rows.labels, classes, like=rows.q, axis=0) * as_bytes(longest_entries(rows))


@compiled
def _class_entries(rows: Rounded, w: Array, scale: Array, first: int, *, f: Formula) -> Array:
    xp, longest = array_namespace(w), longest_entries(rows)
    y = one_hot(rows.labels - first, w.shape[0], like=scale, axis=0)
    values = f(logits(integer_product(w, rows.q.mT), rows, scale), y)
    r = dithered(values * longest, rows.phases + first % PHASES * GOLDEN)
    return as_bytes(xp.minimum(r, longest))


@compiled
def _class_weights(rows: Rounded, w: Array, scale: Array, *, f: Formula, most: float) -> Array:
    return f(logits(integer_product(w, rows.q.mT), rows, scale)) / most
