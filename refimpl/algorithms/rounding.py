"""Rounding to int8: the step between an algorithm's real numbers and its exact sums.

Everything here is a proposal, which `mechanisms/exact_sum.py` checks. A row's scale and dither come
from that row alone, and the weights' scale is public.
"""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.dispatch import Array, compiled, kernel
from refimpl.dispatch.transforms import vector_norms
from refimpl.linear.algebra import one_hot, sigmoid
from refimpl.mechanisms.clipping import unit_rows
from refimpl.mechanisms.exact_sum import BOUND, BYTE, Rounded, integer_product, measured

WIDE_NORM = 3800
"""Rounding adds at most √width/2 to a norm, so this one stays under 2¹² at any allowed width."""
PHASES = 2**15
GOLDEN = 20251
"""`PHASES` over the golden ratio: its multiples spread evenly."""
_WILD = 2.0**40
_ENDS = (0, 1), (-1, -2)


class Units(NamedTuple):
    """For regression, in which a row's length counts, and its label is a number y."""

    radius: float
    """A power of two, for rows in float64. x/max(‖x‖, radius) takes the place of x/‖x‖."""
    origin: float = 0.0
    scale: float = 1.0

    def of(self, y: Array) -> Array:
        """(y − origin)/scale in float32, which could not hold y itself. Both are on the host."""
        with np.errstate(over="ignore"):
            return np.float32(np.clip((y - self.origin) / self.scale, -_WILD, _WILD))


class Frame(NamedTuple):
    """How a row x is seen: as [x/‖x‖ − centre, feature] @ whitener. All of it is public."""

    centre: Array
    feature: float = 0.0
    """The constant whose weight is the intercept."""
    whitener: Array | None = None
    """Integers in float32, rounded from columns of norm at most `WIDE_NORM`."""
    units: Units | None = None

    def round(self, x: Array) -> tuple[Array, Array]:
        radius = self.units and self.units.radius
        return round_rows(x, self.centre, self.feature, self.whitener, radius)

    def labels(self, y: Array) -> Array:
        return y if self.units is None else self.units.of(y)


# Rows.


@kernel
@compiled
def round_rows(
    x: Array, centre: Array, feature: float, whitener: Array | None, radius: float | None = None
) -> tuple[Array, Array]:
    """The rows in a `Frame`: their directions in int8, and their lengths."""
    xp = array_namespace(x)
    unit = unit_rows(x)
    if radius is not None:
        unit *= xp.clip(vector_norms(xp.clip(x, min=-radius, max=radius) / radius), max=1.0)
    x = xp.astype(unit, xp.float32, copy=False) - centre
    x = xp.concat([x, xp.ones_like(x[:, :1]) * feature], axis=1)
    if whitener is not None:
        # At 12 bits a side no partial sum passes 2²⁴, so the order of the additions is no matter.
        steps = _lengths(x)[:, None] / WIDE_NORM
        x = (xp.round(x / steps) @ whitener) * steps
    lengths, peaks = _lengths(x), xp.clip(xp.max(xp.abs(x), axis=1), min=1e-15)
    # A row with a few large entries gets a shorter q, and so room for a longer r.
    scales = xp.minimum(target_norm(x.shape[1]) / lengths, BYTE / peaks)
    return xp.astype(xp.round(x * scales[:, None]), xp.int8), lengths


def target_norm(width: int) -> float:
    """The norm N that rows are scaled to, which leaves B/N for their residuals.

    Rounding costs about width/24N² of a row, and N/2B of its residual. This N minimises the sum.
    """
    return max(float(BYTE), math.cbrt(width * BOUND / 6))


def described(q: Array, lengths: Array, labels: Array, present: Array) -> Rounded:
    """The result of `round_rows`, ready to be summed."""
    return measured(q, labels, lengths, _phases(q, labels), present)


@compiled
def _phases(q: Array, labels: Array) -> Array:
    xp = array_namespace(labels)
    columns = xp.arange(q.shape[1], dtype=xp.int32, device=device(labels))
    hashes = integer_product(xp.astype(columns % 127 * 37 % 127 + 1, xp.int8)[None, :], q.mT)[0, :]
    return (hashes + 73 * labels if labels.dtype == xp.int32 else hashes) % PHASES * GOLDEN % PHASES


def _lengths(x: Array) -> Array:
    return array_namespace(x).clip(vector_norms(x)[:, 0], min=1e-15)


# Weights, and a row's term.


@compiled
def round_weights(w: Array, factor: float) -> tuple[Array, Array]:
    """`factor` · w as int8 and a scale."""
    xp = array_namespace(w)
    step = (xp.max(xp.abs(w)) + 1e-30) / BYTE
    return xp.astype(xp.round(w / step), xp.int8), step * factor


def two_digits(w: Array) -> tuple[Array, float]:
    """A vector on the host as step · (128 · high + low), and the step."""
    step = float(np.max(np.abs(w)) + 1e-30) / (128 * BYTE)
    return np.stack(np.divmod(np.round(w / step), 128)), step


def logits(products: Array, rows: Rounded, scale: Array) -> Array:
    """(classes, rows), for rows of norm 1. `products` is the rounded weights times qᵀ."""
    return array_namespace(products).astype(products, scale.dtype) * (scale / rows.norms)


def dithered(values: Array, phases: Array) -> Array:
    """Each entry of a column for each row, rounded down or up so as to be right on average.

    With many classes, rounding to nearest would zero every small probability.
    """
    xp = array_namespace(values)
    offsets = (_spread(values.shape[0], phases)[:, None] + phases) % PHASES
    return xp.floor(values + xp.astype(offsets, values.dtype) / PHASES)


def longest_entries(rows: Rounded) -> Array:
    """For each row, the largest whole number that can go with its q as an r of one entry."""
    xp = array_namespace(rows.q)
    return xp.floor(xp.sqrt(xp.astype(rows.limits, xp.float32) + 0.5))


def as_bytes(values: Array) -> Array:
    xp = array_namespace(values)
    return xp.astype(xp.clip(values, min=-float(BYTE), max=float(BYTE)), xp.int8)


def _spread(count: int, like: Array) -> Array:
    xp = array_namespace(like)
    return xp.arange(count, dtype=xp.int32, device=device(like)) % PHASES * GOLDEN % PHASES


# A regression's errors.


class Link(NamedTuple):
    """Straight between evenly spaced knots, and straight on past the ends. On the host."""

    knots: Array
    values: Array

    @property
    def gap(self) -> float:
        return float(self.knots[1] - self.knots[0])

    def extended(self, gaps: float) -> Array:
        """Its knots above their values, with one more at each end, so many `gaps` further on."""
        points = np.stack(self)
        low, high = (points[:, [i]] + gaps * (points[:, [i]] - points[:, [j]]) for i, j in _ENDS)
        return np.hstack([low, points, high])


def errors(rows: Rounded, w: Array, step: float, first: float, link: Array) -> tuple[Array, Array]:
    """Each row's place among the knots, and its y − link(w v).

    `w` has two digits. Its `step` and the `first` knot are in gaps. `link` has the knots' values.
    """
    xp = array_namespace(w)
    digits = xp.astype(integer_product(w, rows.q.mT), xp.float32)
    places = (128 * digits[0, :] + digits[1, :]) * (rows.lengths / rows.norms * step) - first
    below = xp.floor(xp.clip(places, min=0.0, max=link.shape[0] - 2.0))
    at = xp.astype(below, xp.int32)
    low, rise = xp.take(link, at), xp.take(link[1:] - link[:-1], at)
    return places, rows.labels - (low + (places - below) * rise)


# Rows for a Gram matrix.


def weighted_rows(rows: Rounded, weights: Array | float = 1.0) -> Array:
    """Rows g for which g gᵀ is about B · weight · x xᵀ, for x of norm 1 and weights up to 1."""
    return rescaled(rows.q, _root_weights(rows, weights), rows.phases)


@kernel
@compiled
def rescaled(q: Array, factors: Array, phases: Array) -> Array:
    """q · factors / 2¹⁵, dithered, in int8. Each row has a dither of its own for each column."""
    xp = array_namespace(q)
    offsets = phases[:, None] * (_spread(q.shape[1], phases) | 1) % PHASES
    return xp.astype((xp.astype(q, xp.int32) * factors[:, None] + offsets) >> 15, xp.int8)


@compiled
def _root_weights(rows: Rounded, weights: Array | float) -> Array:
    # Dithering adds about width/6 to ‖g‖², give or take 0.8‖g‖. Leave room for that, thrice over.
    xp, squares = array_namespace(rows.q), max(BOUND - rows.q.shape[1] / 6 - 2.5 * BYTE, BOUND / 2)
    factors = xp.clip((squares * weights) ** 0.5 / rows.norms, max=1.0)
    return xp.astype(factors * PHASES, xp.int32)


# Residuals. A row's gradient is the outer product of its residual and itself, so clipping the
# residual clips it.


@kernel
@compiled
def residuals(
    products: Array, rows: Rounded, scale: Array, max_norm: float, offsets: Array | None
) -> Array:
    """Probabilities less labels, in int8, with a column for each row. Each column is clipped to
    `max_norm`, for which the root of the row's limit stands.
    """
    xp, z = array_namespace(products), logits(products, rows, scale)
    limits = xp.astype(rows.limits, z.dtype)
    z = z if offsets is None else z + offsets[:, None]
    return as_bytes(
        (_of_softmax if rows.labels.ndim == 1 else _of_sigmoids)(z, rows, limits, max_norm)
    )


def clipped_residuals(
    z: Array, is_own: Array, max_norm: float | Array, length: float | Array
) -> tuple[Array, Array]:
    """softmax(z) − y for each column, clipped to `max_norm`, for which `length` stands.

    Returns its entries in the wrong classes, and minus its entry in the own class.
    """
    xp = array_namespace(z)
    # Times Σ odds, the residual is the odds in the wrong classes, and minus their sum in its own.
    odds = xp.exp(z - xp.max(z, axis=0))
    wrong = xp.where(is_own, xp.zeros_like(odds), odds)
    own = xp.sum(wrong, axis=0)
    norms = xp.sqrt(xp.sum(wrong * wrong, axis=0) + own * own)
    factors = length / xp.maximum(norms, max_norm * xp.sum(odds, axis=0))
    return wrong * factors, own * factors


def _of_softmax(z: Array, rows: Rounded, limits: Array, max_norm: float) -> Array:
    xp = array_namespace(z)
    is_own = xp.astype(one_hot(rows.labels, z.shape[0], like=rows.q, axis=0), xp.bool)
    wrong, own = clipped_residuals(z, is_own, max_norm, xp.sqrt(limits))
    # The own class's entry is the largest, and takes no more than the others leave of the limit.
    r = dithered(wrong, rows.phases)
    left = xp.floor(xp.sqrt(xp.abs(limits - xp.sum(r * r, axis=0)) + 0.5))
    return xp.where(is_own, -xp.minimum(xp.round(own), left), r)


def _of_sigmoids(z: Array, rows: Rounded, limits: Array, max_norm: float) -> Array:
    xp = array_namespace(z)
    r = sigmoid(z) - xp.astype(rows.labels.mT, z.dtype)
    # Dithering adds about classes/6 to the squares, give or take ‖r‖. Leave room for that, twice.
    squares = xp.maximum(limits - z.shape[0] / 6 - 2 * xp.sqrt(limits), limits / 2)
    r = r * (xp.sqrt(squares) / xp.clip(xp.sqrt(xp.sum(r * r, axis=0)), min=max_norm))
    rounded = dithered(r, rows.phases)
    return xp.where(xp.sum(rounded * rounded, axis=0) <= limits, rounded, xp.trunc(r))
