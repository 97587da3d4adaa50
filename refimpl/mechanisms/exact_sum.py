"""Sums over private rows that are exact integers, with a bound on what one person adds.

A row's term is a vector of int8, or the outer product of two. Anything may propose those vectors,
so long as it looks at that row alone. `fits` then compares their squared norms with the bound, in
integers, and a row that fails adds nothing. Every sensitivity in a fit rests on that one check,
and on the three kernels in this file being exact.

| sum               | a row adds                          | one row moves it by at most |
|-------------------|-------------------------------------|-----------------------------|
| `tally`           | t                                   | 127 · `norm`                |
| `outer_products`  | r qᵀ                                | B = 127²                    |
| `gram_matrix`     | g gᵀ                                | B                           |
| `one_vs_rest`     | r_k q, or g_k g_kᵀ, in each class k | B · √(own² + other²(K − 1)) |

With groups, one person moves a sum by at most `PERSON` times that: see `person_sum`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device, is_writeable_array

from refimpl.dispatch import Array, compiled, kernel

BYTE = 127
BOUND = BYTE**2
"""B. With no more, even a row with one entry leaves its partner r within int8."""
PERSON = 2**14
"""The integer by which one person's whole weight is counted."""
MAX_ROWS = 2**17
"""In one call, so that a sum of products fits in int32."""
FLOAT32_INTEGERS = 2**24
"""float32 holds every integer up to here."""
FEW_ROWS = 64
"""People with no more rows can be clipped many at a time."""
_DIGIT = 128


class Rounded(NamedTuple):
    """Rows as int8. Every field has one entry for each row, which depends on that row alone."""

    q: Array
    labels: Array
    """Indices of classes, a 0 or a 1 for each class, or numeric targets."""
    lengths: Array
    """The row's norm before it was scaled."""
    phases: Array
    """A hash of the row in 15 bits, which picks its dither."""
    norms: Array
    """‖q‖, or 1 if that is more."""
    limits: Array
    """The largest ‖r‖² that may go with this q. It is 0 for a row that only fills a gap."""


class Sum(NamedTuple):
    """A statistic: `add(propose(rows, *arguments), rows)`."""

    propose: Callable[..., Any]
    add: Callable[[Any, Rounded], Array]
    shape: tuple[int, ...]
    bound: float
    """One row moves it by at most this, in the L2 norm."""
    symmetric: bool = False
    clips_people: bool = False
    """Whether a person adds their rows' sum, clipped, and not their rows' mean."""

    def of(self, rows: Rounded, *arguments: Any) -> Array:
        return self.add(self.propose(rows, *arguments), rows)


class ExactSum(NamedTuple):
    """A sum over all rows that is not yet taken. Only the accountant's noise takes it."""

    take: Callable[[], Array]
    """Returns it in int64, beside `like`."""
    shape: tuple[int, ...]
    bound: float
    """One person moves it by at most this, in the L2 norm."""
    like: Array
    """The noisy value gets this array's type, dtype and device."""
    symmetric: bool = False


# The check.


def room(squares: Array, bound: int) -> Array:
    """The largest ‖r‖² for which ‖r‖²‖q‖² ≤ bound², if `squares` is ‖q‖²."""
    return bound**2 // squares


@compiled
def fits(terms: Array, limits: Array) -> Array:
    """For each row of an int8 matrix, whether its squared norm is within its limit."""
    if terms.dtype != array_namespace(terms).int8:
        raise TypeError(f"a row's term must be int8, not {terms.dtype}")
    return square_norms(terms) <= limits


def square_norms(v: Array) -> Array:
    return pair_products(v, seats=1)[:, 0, 0]


@compiled
def measured(q: Array, labels: Array, lengths: Array, phases: Array, present: Array) -> Rounded:
    """The rows with their limits. A q too long to be measured exactly gets none."""
    xp, squares = array_namespace(q), square_norms(q)
    usable = xp.astype(present & (squares < FLOAT32_INTEGERS), xp.int32)
    limits = room(xp.clip(squares, min=BOUND), BOUND) * usable
    norms = xp.sqrt(xp.astype(xp.clip(squares, min=1), xp.float32))
    return Rounded(q, labels, lengths, phases, norms, limits)


@compiled
def checked(r: Array, limits: Array) -> Array:
    """`r`, which has a column for each row, with zeros in those that do not fit."""
    return r * array_namespace(r).astype(fits(r.mT, limits), r.dtype)


# The sums.


def tally(propose: Callable[..., Array], shape: tuple[int, ...], norm: float = 1.0) -> Sum:
    """Σ t, where `propose` gives a column t for each row, in which 127 stands for 1."""
    limit = math.ceil(BOUND * norm**2)

    def add(t: Array, rows: Rounded) -> Array:
        xp = array_namespace(t)
        kept = checked(t, _where_present(rows, limit))
        return xp.reshape(xp.sum(kept, axis=1, dtype=xp.int32), shape)

    return Sum(propose, add, shape, math.sqrt(limit))


def outer_products(
    propose: Callable[..., Array], shape: tuple[int, ...], clips_people: bool = False
) -> Sum:
    """Σ r qᵀ, where `propose` gives a column r for each row. `shape` may leave out q's end."""

    def add(r: Array, rows: Rounded) -> Array:
        total = integer_product(r, rows.q, fits(r.mT, rows.limits))[:, : shape[-1]]
        return total if len(shape) == 2 else total[0, :]

    return Sum(propose, add, shape, BOUND, clips_people=clips_people)


def gram_matrix(propose: Callable[..., Array], width: int) -> Sum:
    """Σ g gᵀ, where `propose` gives a row g for each row. ‖g gᵀ‖ is ‖g‖²."""

    def add(g: Array, rows: Rounded) -> Array:
        return integer_product(g.mT, g, fits(g, _where_present(rows, BOUND)))

    return Sum(propose, add, (width, width), BOUND, symmetric=True)


def one_vs_rest(
    propose: Callable[..., Any],
    shape: tuple[int, ...],
    classes: range,
    num_classes: int,
    alpha: Fraction,
) -> Sum:
    """For each of some `classes`, Σ r q if `shape` is a vector's, and else Σ g gᵀ. A row counts
    `alpha` times as much in a class that is not its own. `propose` gives a line of r for each
    class, or yields each one's g.

    Each class's term is checked alone, so the bound is that of all `num_classes` together.
    """
    own, other = alpha.denominator, alpha.numerator

    def weighted(over: Callable[[Array], Array], members: Array) -> Array:
        xp = array_namespace(members)
        total = xp.astype(over(members), xp.int64)
        if other:
            total *= own
            total += other * xp.astype(over(~members), xp.int64)
        return total

    def vectors(r: Array, rows: Rounded) -> Array:
        xp = array_namespace(r)
        r = xp.reshape(
            checked(xp.reshape(r, (1, -1)), xp.tile(rows.limits, (len(classes),))), r.shape
        )
        numbers = xp.arange(classes.start, classes.stop, dtype=xp.int32, device=device(r))
        members = numbers[:, None] == rows.labels
        return weighted(lambda some: integer_product(r * xp.astype(some, r.dtype), rows.q), members)

    def matrices(terms: Iterable[Array], rows: Rounded) -> Array:
        def of(k: int, g: Array) -> Array:
            kept = fits(g, _where_present(rows, BOUND))
            return weighted(lambda some: integer_product(g.mT, g, kept & some), rows.labels == k)

        return _stacked(itertools.starmap(of, zip(classes, terms, strict=True)), len(classes))

    bound, symmetric = one_vs_rest_bound(num_classes, alpha), len(shape) == 2
    add = matrices if symmetric else vectors
    return Sum(propose, add, (len(classes), *shape), bound, symmetric)


def one_vs_rest_bound(classes: int, alpha: Fraction) -> float:
    return BOUND * math.sqrt(alpha.denominator**2 + alpha.numerator**2 * (classes - 1))


def cell_counts(cells: Array, size: int, rows: Array | None = None) -> Array:
    """On the host: the people in each of `size` cells, with `PERSON` for one.

    `cells` has a line for each row, and `rows` says how many its person has. If a line names k
    different cells, one person moves the counts by at most `PERSON` · √k.
    """
    if rows is None:
        return PERSON * np.bincount(cells.ravel(), minlength=size).astype(np.int64)
    counts = np.zeros(size, np.int64)
    # Flat, since `add.at` in NumPy 2.4 reads past the end of weights that it should broadcast.
    np.add.at(counts, cells.ravel(), np.repeat(PERSON // rows, cells[:1].size))
    return counts


def _stacked(parts: Iterator[Array], count: int) -> Array:
    """As `stack`, but where arrays can be written to, it holds one part at a time."""
    xp = array_namespace(first := next(parts))
    if not is_writeable_array(first):
        return xp.stack([first, *parts])
    stack = xp.empty((count, *first.shape), dtype=first.dtype, device=device(first))
    for k, part in enumerate(itertools.chain([first], parts)):
        stack[k, ...] = part
    return stack


def _where_present(rows: Rounded, limit: int) -> Array:
    xp = array_namespace(rows.q)
    return xp.astype(rows.limits > 0, xp.int32) * limit


# People.


def person_sum(statistic: Sum, total: Array, rows: int) -> Array:
    """What a person adds, from the int64 sum of their `rows` terms: at most `PERSON` bounds.

    It is `PERSON` times the terms' mean. If the statistic clips people it is instead their sum,
    times the largest whole number that keeps it within that norm, up to a cap.
    """
    xp = array_namespace(total)
    sizes, signs = xp.abs(total), xp.sign(total)  # rounding towards zero makes nothing longer
    if not statistic.clips_people:
        return signs * (sizes // rows * PERSON + sizes % rows * PERSON // rows)
    sizes >>= max(0, rows.bit_length() - 8)  # so that the squares fit, and a multiple is left
    squares = xp.reshape(xp.sum(sizes * sizes), (1,))
    return signs * sizes * _multiples(squares, 1, _DIGIT * multiple_step(rows))


def people_sum(r: Array, rows: Rounded, runs: Sequence[tuple[slice, Array]]) -> Array:
    """As `person_sum` clips Σ r qᵀ, for many people at once, who each have at most `FEW_ROWS`.

    The rows are in runs, within which each person has equally many. A run is its span, and the
    `pair_products` of its q. A person's sum G has ‖G‖² = Σᵢⱼ (rᵢ·rⱼ)(qᵢ·qⱼ), and is never formed.
    """
    xp, classes, r = array_namespace(r), r.shape[0], checked(r, rows.limits)
    step, by_row = multiple_step(runs[0][1].shape[1]), []
    for span, pairs in runs:
        own, (people, seats, _) = r[:, span], pairs.shape
        steps = _multiples(person_squares(own, pairs), step, _DIGIT)
        gap = xp.zeros(own.shape[1] - people * seats, dtype=xp.int64, device=device(r))
        by_row += [xp.repeat(steps, seats), gap]
    both = integer_product(_digits(r, xp.astype(xp.concat(by_row), xp.int16)), rows.q)
    total = xp.astype(both[:classes, :], xp.int64)
    total *= _DIGIT
    total += both[classes:, :]
    total *= step
    return total


def large_people_sum(statistic: Sum, r: Array, rows: Rounded, people: Sequence[slice]) -> Array:
    """As `people_sum`, but a person at a time, so that they may have any number of rows."""
    xp, r = array_namespace(r), checked(r, rows.limits)

    def of(own: slice) -> Array:
        total = xp.astype(integer_product(r[:, own], rows.q[own, :]), xp.int64)
        return person_sum(statistic, total, own.stop - own.start)

    return sum(map(of, people))


def multiple_step(rows: int) -> int:
    """The cap on a person's multiple is 128 of these. A few rows may count double. Many need no
    such help, and get finer steps for it.
    """
    return (2 * PERSON if rows <= 16 else PERSON // 2) // _DIGIT


def _multiples(squares: Array, step: int, most: int) -> Array:
    """For each ‖G‖², the largest k ≤ `most` for which k · step · ‖G‖ ≤ B · `PERSON`."""
    xp = array_namespace(squares)
    k = xp.arange(most, 0, -1, dtype=xp.int64, device=device(squares))
    return most - xp.astype(xp.searchsorted(room(k * k, BOUND * PERSON // step), squares), k.dtype)


@compiled
def _digits(r: Array, multiples: Array) -> Array:
    """r · multiples as 128 · high + low, in int8, with high above low. No multiple passes 128."""
    xp = array_namespace(r)
    scaled = xp.astype(r, xp.int16)
    scaled *= multiples
    return xp.concat([xp.astype(scaled >> 7, xp.int8), xp.astype(scaled & 127, xp.int8)])


# The kernels. Here they work in float32, on numbers so small that it adds them exactly.


@kernel
def integer_product(a: Array, b: Array, kept: Array | None = None) -> Array:
    """a @ b in int32, for int8 matrices within ±127. Only the rows of b that are `kept` count."""
    xp, inner, step = array_namespace(a, b), a.shape[1], FLOAT32_INTEGERS // BOUND
    a = a if kept is None else a * xp.astype(kept, a.dtype)
    a, b = xp.astype(a, xp.float32), xp.astype(b, xp.float32)
    spans = [slice(i, min(i + step, inner)) for i in range(0, inner, step)]
    first, *rest = (xp.astype(a[:, span] @ b[span, :], xp.int32) for span in spans)
    return sum(rest, first)


@kernel
@compiled
def pair_products(v: Array, *, seats: int) -> Array:
    """(people, seats, seats) in int32: v·v′ within each run of `seats` rows of an int8 matrix.

    It is exact where ‖v‖² < 2²⁴. With one seat these are the squared norms, capped at 2²⁴.
    """
    xp, people = array_namespace(v), v.shape[0] // seats
    runs = xp.reshape(xp.astype(v[: people * seats, :], xp.float32), (people, seats, v.shape[1]))
    products = runs @ runs.mT if seats > 1 else xp.sum(runs * runs, axis=2, keepdims=True)
    return xp.astype(xp.clip(products, max=float(FLOAT32_INTEGERS)), xp.int32)


@kernel
def person_squares(r: Array, pairs: Array) -> Array:
    """In int64, each person's Σᵢⱼ (rᵢ·rⱼ) · pairsᵢⱼ, where no product is above B²."""
    xp = array_namespace(r)
    return xp.sum(pair_products(r.mT, seats=pairs.shape[1]) * pairs, axis=(1, 2), dtype=xp.int64)
