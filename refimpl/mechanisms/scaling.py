"""The arithmetic of clipping: measure each example in float64, then scale it in its own dtype.

An example is one index into the first `axes` axes of every leaf. Its result depends on its own
entries alone. With `eager` set the code may look at values, and then only to skip a step that
would change no bit.

One example moves the sum by at most the bound C, rounding included. The n terms are added in
float64, through a tree in which each meets at most D = 650 roundings. So the sum S is off by at
most D·n·C·2⁻⁵³. Two factors just below 1 then make room for every error:

- 1 − e·n·ln(N/n), with e = 2⁻⁴² and N = 2³⁷, for n up to 2³⁵. As the shortfall is concave in n, the
  exact sums of n − 1 and n terms end at most C − e·(n − 1)·C apart. That covers both their errors.
- For a result in float32, 1/(1 + a·(1 + ‖S‖/C)), with a = 1.25·2⁻²³. Let r be the larger of two
  neighbours' norms. Between them this map shortens distances by at least 1 + a·r/C, and rounding
  moves each by at most 2⁻²⁴·r over as much. So they end at most C apart.

No factor could spare a large float32 sum: at a norm of 2²³·C, its floats may be C apart.

A leaf may be an `Outer`, as the gradients of a linear layer are. The example is then the exact
product of two vectors, and its squared norm is the product of theirs. Nothing cancels in that, and
it has no more roundings than a sum over the entries would. So all of the above holds for it too.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from array_api_compat import array_namespace, device

from refimpl.dispatch import Array, kernel

_EPS = sys.float_info.epsilon
# Float64 squares are summed as they are between 1 / _WIDE and _WIDE, and else after a _SHIFT.
_WIDE, _SHIFT = 2.0**900, 2.0**600
_BLOCK, _BLOCK_WIDTH = 2**16, 2**13  # fits the cache; BLAS starts threads for a longer product
FAN_IN = 128
"""Any order will do among this many. Five levels of them take 2³⁵ terms."""
MOST_IN_FLOAT32 = 2**16
"""At this many times the bound, a float32 sum falls short by 1 %."""


class Outer(NamedTuple):
    """The leaf `left[:, :, None] * right[:, None, :]` of a sum, never built. Both are float32."""

    left: Array
    right: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.left.shape, self.right.shape[1]

    @property
    def dtype(self) -> Any:
        return self.left.dtype

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return array_namespace(self.left)

    def dense(self) -> Array:
        return self.left[:, :, None] * self.right[:, None, :]


class Factors(NamedTuple):
    """For each example, in a leaf's working dtype: the clipped leaf is (leaf · coarse) · fine."""

    coarse: Array | None
    """A power of two, which is 1 unless a single factor would leave the dtype's range.

    None if it is known to be 1 for every example, and all of them are finite.
    """
    fine: Array
    """1 for an example within the bound, and 0 for one that is dropped."""


class Scaling(NamedTuple):
    factors: dict[str, Factors]
    """By the name of the leaf's dtype, since each rounds by its own amount."""
    finite: Array
    inverse_bound: Array
    """About 1 / max_norm for an example that is shrunk, and 0 for the others."""


@kernel
def clip_examples(
    leaves: tuple[Array, ...], max_norm: float | Array, axes: int, add: bool
) -> tuple[Array, ...]:
    """The clipped leaves, or with `add` their sums over the examples. Then, which were finite.

    An example that is not finite becomes zero, as all do if the bound is not positive and finite.
    """
    scaling = find_scaling(leaves, max_norm, axes, add, eager=True)
    if not add:
        return *(array_namespace(x).asarray(scaled(x, scaling)) for x in leaves), scaling.finite
    sums = [(outer_sum if isinstance(x, Outer) else float64_sum)(x, scaling) for x in leaves]
    return *rounded_sums(sums, leaves, max_norm), scaling.finite


def square_sums(x: Array, axes: int) -> Array:
    """Each example's sum of squares, in float64, where the square of a float32 is exact."""
    xp = array_namespace(x)
    count, width = math.prod(x.shape[:axes]), math.prod(x.shape[axes:])
    rows = xp.reshape(x, (count, width))
    if 0 in x.shape:
        return xp.reshape(xp.sum(rows, axis=1, dtype=xp.float64), x.shape[:axes])

    def of_block(block: Array) -> Array:
        # A flat copy is in row order, whatever the strides were, so it adds up in one order.
        block = xp.reshape(xp.astype(xp.reshape(block, (-1,)), xp.float64), block.shape)
        return xp.vecdot(block, block)

    sums = [
        sum(of_block(rows[some, columns]) for columns in _spans(width, _BLOCK_WIDTH))
        for some in _spans(count, _BLOCK // min(width, _BLOCK_WIDTH))
    ]
    return xp.reshape(xp.concat(sums), x.shape[:axes])


def find_scaling(
    leaves: Sequence[Array],
    max_norm: float | Array,
    axes: int,
    add: bool,
    eager: bool,
    squares_of: Callable[[Array, int], Array] = square_sums,
) -> Scaling:
    """Factors after which no example is longer than `max_norm`, even once it is rounded."""
    xp = array_namespace(*leaves)
    norms, shift = _shifted_norms(leaves, axes, eager, squares_of)
    widths = [math.prod(x.shape[axes:]) for x in leaves]
    one_of_each = {str(x.dtype): x for x in leaves}
    rounding = {name: rounding_of(x, add) for name, x in one_of_each.items()}
    narrowest = min((each.working for each in rounding.values()), key=lambda d: xp.finfo(d).bits)
    least = float(xp.finfo(narrowest).smallest_normal)
    margin, target = margin_and_target(widths, [rounding[str(x.dtype)] for x in leaves], max_norm)
    one, finite = xp.ones_like(norms), xp.isfinite(norms)

    # The usual case, in a few steps: every example is finite, and no factor is near underflow.
    is_plain = eager and shift is None and isinstance(target, float) and least < target < 1 / least
    if is_plain and xp.all(norms < target / least / 4):
        inside, usual = norms * margin <= max_norm, {}
        norms = xp.where(inside, one, norms)
        for name, each in rounding.items():
            fine = xp.where(inside, one, one * (target * (1 - each.relative)) / norms)
            usual[name] = Factors(None, xp.astype(fine, each.working))
        return Scaling(usual, finite, xp.astype(~inside, narrowest) * (1 / target))

    zero, bound, shift = xp.zeros_like(norms), one * max_norm, one if shift is None else shift
    kept = finite & (bound > 0) & xp.isfinite(bound)
    inside = kept & (norms * margin <= bound * shift)
    shrunk = kept & ~inside & (one * target > 0)
    target, norms = xp.where(shrunk, one * target, one), xp.where(shrunk, norms, one)

    def factors(dtype: Any, eps: float) -> Factors:
        tiny = float(xp.finfo(dtype).smallest_normal)
        # A float32 cannot hold the shift, and needs none.
        coarse, rest = (shift, one) if dtype == xp.float64 else (one, shift)
        aim = target * (1 - eps)
        step = xp.where(aim / norms * rest < tiny, one * max(tiny, 2.0**-420), one)
        fine = aim / (norms * step) * rest
        # A subnormal factor could be rounded up by far more than eps.
        fine = xp.where(shrunk & (fine >= tiny), fine, xp.where(inside, one, zero))
        coarse = xp.where(shrunk, coarse * step, one)
        plain = eager and xp.all(finite & (coarse == 1))
        return Factors(None if plain else xp.astype(coarse, dtype), xp.astype(fine, dtype))

    inverse = 1 / xp.where(target < least, least, xp.where(target > 1 / least, 1 / least, target))
    return Scaling(
        {name: factors(each.working, each.relative) for name, each in rounding.items()},
        finite,
        xp.astype(xp.where(shrunk, inverse, zero), narrowest),
    )


def margin_and_target(
    widths: Sequence[int], roundings: Sequence["Rounding"], max_norm: float | Array
) -> tuple[float, float | Array]:
    """An example stays if its norm times the margin is within the bound, or else is shrunk."""
    # Twice the worst error of a norm. A shrunk example backs off twice, to pass this test again.
    margin = 1 + (sum(widths) / 2 + 8) * _EPS
    pairs = zip(widths, roundings, strict=True)
    subnormal_error = sum([(math.sqrt(width) + 1) * each.subnormal for width, each in pairs])
    return margin, max_norm / margin / margin - subnormal_error


def scaled(x: Array, scaling: Scaling, ratio: Array | None = None) -> Array:
    """A leaf of the clipped examples, in its own dtype. `ratio` is from `derivative_ratio`."""
    return array_namespace(x).astype(product(x, scaling, ratio), x.dtype, copy=False)


def product(x: Array, scaling: Scaling, ratio: Array | None = None) -> Array:
    """A leaf of the clipped examples, in its working dtype."""
    fine = scaling.factors[str(x.dtype)].fine
    clipped = _coarsely_scaled(x, scaling) * _per_entry(fine, x)
    if ratio is None:
        return clipped
    return clipped * _per_entry(array_namespace(x).astype(ratio, fine.dtype), x)


def float64_sum(x: Array, scaling: Scaling, block: int = _BLOCK) -> Array:
    """The sum of a leaf of the clipped examples, which widens `block` entries at a time."""
    weights, x = scaling.factors[str(x.dtype)].fine, _coarsely_scaled(x, scaling)
    xp, count, width = array_namespace(x), x.shape[0], math.prod(x.shape[1:])
    if 0 in x.shape:
        return xp.sum(x, axis=0, dtype=xp.float64)
    rows, weights = xp.reshape(x, (count, width)), xp.astype(weights, xp.float64)
    columns = _spans(width, block // min(count, FAN_IN))
    whole, step = count // FAN_IN * FAN_IN, max(1, block // (FAN_IN * width)) * FAN_IN

    def of_groups(some: slice, size: int) -> Array:
        own = xp.reshape(weights[some], (-1, 1, size))
        sums = [
            own @ xp.reshape(xp.astype(rows[some, each], xp.float64), (own.shape[0], size, -1))
            for each in columns
        ]
        return (xp.concat(sums, axis=2) if sums[1:] else sums[0])[:, 0, :]

    groups = [of_groups(some, FAN_IN) for some in _spans(whole, step)]
    groups += [of_groups(slice(whole, count), count - whole)] if count > whole else []
    return xp.reshape(tree_sum(xp.concat(groups)), x.shape[1:])


def outer_sum(
    x: Outer, scaling: Scaling, multiply: Callable[[Array, Array], Array] = lambda a, b: a.mT @ b
) -> Array:
    """The float64 sum of the clipped examples, as products of matrices."""
    xp, (coarse, fine) = array_namespace(x.left), scaling.factors[str(x.dtype)]
    left, right, weights = (xp.astype(each, xp.float64) for each in (*x, fine))
    if coarse is not None:
        left, right = (xp.where(scaling.finite[:, None], each, 0.0) for each in (left, right))
        weights = weights * xp.astype(coarse, xp.float64)
    left = left * weights[:, None]
    return in_halves(lambda some: multiply(left[some, :], right[some, :]), 0, x.shape[0])


def in_halves(total: Callable[[slice], Array], start: int, stop: int) -> Array:
    """A sum whose parts `total` may add in any order. A term meets at most 512 + 28 roundings."""
    if stop - start <= 4 * FAN_IN:
        return total(slice(start, stop))
    middle = (start + stop) // 2
    return in_halves(total, start, middle) + in_halves(total, middle, stop)


def tree_sum(terms: Array) -> Array:
    """Along the first axis."""
    xp = array_namespace(terms)
    add = partial(xp.sum, axis=0)
    while (count := terms.shape[0]) > FAN_IN:
        whole = count // FAN_IN * FAN_IN
        sums = add(xp.reshape(terms[:whole, ...], (FAN_IN, count // FAN_IN, *terms.shape[1:])))
        terms = xp.concat([sums, add(terms[whole:, ...])[None, ...]]) if count > whole else sums
    return add(terms)


def float64_terms(x: Array, scaling: Scaling) -> Array:
    """A leaf of the clipped examples, for a compiler that sums it as it makes it."""
    xp, fine = array_namespace(x), scaling.factors[str(x.dtype)].fine
    wide = xp.astype(_coarsely_scaled(x, scaling), xp.float64)
    return wide * _per_entry(xp.astype(fine, xp.float64), x)


def rounded_sums(
    sums: Sequence[Array], leaves: Sequence[Array], bound: float | Array
) -> list[Array]:
    """The float64 sums of the clipped leaves, scaled as the header says and then rounded."""
    count, dtypes = leaves[0].shape[0], list(map(working_type, leaves))
    xp = array_namespace(*sums)
    one = xp.ones((), dtype=xp.float64, device=device(sums[0]))
    n, bound = one * max(count, 1), one * bound
    factor = 1 - 2.0**-42 * n * xp.log(2.0**37 / n)
    bound = xp.where(bound > 0, bound, one)  # else the sums are 0
    if xp.float32 in dtypes:
        squares = [xp.sum((total / bound) ** 2) for total in sums]
        factor = factor / (1 + 1.25 * 2.0**-23 * (1 + factor * xp.sqrt(sum(squares))))
    # A subnormal entry is off by up to the smallest normal number, since XLA flushes it.
    tiny = max(float(xp.finfo(dtype).smallest_normal) for dtype in dtypes)
    subnormal = math.sqrt(sum(math.prod(x.shape) for x in sums)) * tiny
    room = 1 - 4 * subnormal / bound
    factor = factor * xp.where(room > 0, room, 0 * one)
    return [xp.astype(xp.asarray(x * factor), t) for x, t in zip(sums, dtypes, strict=True)]


def derivative_ratio(
    leaves: Sequence[Array],
    max_norm: Array | None,
    scaling: Scaling,
    as_one: Callable[[Array], Array],
) -> Array:
    """Exactly 1 for each example, with the derivatives that its factors lack as constants.

    A shrunk example's factor is proportional to max_norm / norm, and any other's is constant.
    `as_one(v)` is v over a constant copy of v. The norm is taken after scaling to about 1, where
    no square overflows. A bound that is a constant is given as None.
    """
    xp, inverse = array_namespace(*leaves), scaling.inverse_bound
    squares = xp.zeros_like(inverse)
    for x in leaves:
        unit = product(x, scaling) * _per_entry(inverse, x)
        squares = squares + xp.sum(unit * unit, axis=tuple(range(inverse.ndim, x.ndim)))
    ratio = 1 / as_one(xp.sqrt(xp.where(squares > 0, squares, 1.0)))
    if max_norm is None:
        return ratio
    return ratio * as_one(xp.where(squares > 0, max_norm, 1.0))


def working_type(x: Array) -> Any:
    xp = array_namespace(x)
    return xp.float32 if xp.finfo(x.dtype).bits <= 32 else xp.float64


class Rounding(NamedTuple):
    working: Any
    """The dtype in which a leaf is scaled."""
    relative: float
    """Covers rounding the factor and the product."""
    subnormal: float
    """Covers the error of an entry among the subnormal numbers."""


def rounding_of(x: Array, add: bool) -> Rounding:
    xp = array_namespace(x)
    working = working_type(x)
    formats = xp.finfo(working), xp.finfo(working if add else x.dtype)
    steps = [float(each.smallest_normal) * float(each.eps) for each in formats]
    return Rounding(working, max(float(each.eps) for each in formats), steps[0] + steps[1] / 2)


def _shifted_norms(
    leaves: Sequence[Array], axes: int, eager: bool, squares_of: Callable[[Array, int], Array]
) -> tuple[Array, Array | None]:
    """Each example's norm times a power of two that keeps its squares in range, and that power.

    The power is None if it is known to be 1 for all.
    """
    xp = array_namespace(*leaves)
    parts = [
        squares_of(x.left, 1) * squares_of(x.right, 1)
        if isinstance(x, Outer)
        else squares_of(x, axes)
        for x in leaves
    ]
    total = xp.asarray(sum(parts[1:], parts[0]))  # NumPy's sum of 0-d arrays is no array
    wide = [working_type(x) == xp.float64 for x in leaves]
    if not any(wide):
        return xp.sqrt(total), None
    one = xp.ones_like(total)
    shift = xp.where(total > _WIDE, one / _SHIFT, xp.where(total < 1 / _WIDE, one * _SHIFT, one))
    if eager and xp.all(shift == 1):
        return xp.sqrt(total), None
    total = sum(
        squares_of(x * _per_entry(shift, x), axes) if is_wide else part * shift * shift
        for x, is_wide, part in zip(leaves, wide, parts, strict=True)
    )
    return xp.sqrt(total), shift


def _coarsely_scaled(x: Array, scaling: Scaling) -> Array:
    xp, (coarse, fine) = array_namespace(x), scaling.factors[str(x.dtype)]
    x = xp.astype(x, fine.dtype, copy=False)
    if coarse is None:
        return x
    return xp.where(_per_entry(scaling.finite, x), x, 0.0) * _per_entry(coarse, x)


def _per_entry(values: Array, x: Array) -> Array:
    """One value for each example, shaped to broadcast against its leaf `x`."""
    return values[(..., *(None,) * (x.ndim - values.ndim))]


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
