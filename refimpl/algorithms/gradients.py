"""The clipped gradient of a linear head: two int8 products, and one pass between them.

    logits = w qᵀ        r = the residuals, clipped and rounded        gradient = Σ r qᵀ

A row's gradient is the outer product of its residual and itself, so clipping the residual clips it.
"""

from collections.abc import Callable, Sequence

from array_api_compat import array_namespace, device

from refimpl.algorithms.rounding import as_bytes, dithered, logits, round_weights
from refimpl.algorithms.rows import Rows, Total, weight
from refimpl.dispatch import Array, kernel
from refimpl.linear.softmax import sigmoid
from refimpl.mechanisms.exact_sum import Rounded, integer_product, outer_products
from refimpl.mechanisms.releases import Accountant, Draw

ROW_NORM = 0.5
"""A person's rows are clipped to this first, which then stands for the person's bound. Rows that
are nearly right so leave more of it to the person's others. Sigmoids get it too: most rows
have a label right only by being negative, and at a smaller norm they would drown the positives.
"""


def noisy_gradients(
    rows: Rows,
    total: Total,
    accountant: Accountant,
    max_norm: float,
    shares: Sequence[float],
    offsets: Array | None,
) -> Callable[..., Array]:
    """A function of w, and of a factor on it, that spends the next of `shares` on one release:
    the sum of the people's gradients, each clipped to `max_norm`, which is the sensitivity.

    With several labels a row the loss is a sigmoid's for each, and `offsets` are added to the
    logits. A row's gradient over all of them is clipped as one.
    """
    gradient = outer_products(residuals_at, (rows.classes, rows.width), clips_people=True)
    row_norm, unspent = ROW_NORM if rows.grouped or rows.multilabel else max_norm, iter(shares)
    scales = (accountant.integer_scale(gradient.bound * weight(rows), share) for share in shares)
    accountant.expect(Draw(gradient.shape, scale) for scale in scales)

    def release(w: Array, factor: float = 1.0) -> Array:
        exact = total(gradient, *round_weights(w, factor), row_norm, offsets)
        return accountant.release("gradient", exact, max_norm, next(unspent))

    return release


def residuals_at(
    rows: Rounded, w: Array, scale: Array, max_norm: float, offsets: Array | None
) -> Array:
    return residuals(integer_product(w, rows.q.mT), rows, scale, max_norm, offsets)


@kernel
def residuals(
    products: Array, rows: Rounded, scale: Array, max_norm: float, offsets: Array | None
) -> Array:
    """Probabilities less labels, in int8, with a column for each row. Each column is clipped to
    `max_norm`, for which the root of the row's limit stands.
    """
    xp, z = array_namespace(products), logits(products, rows, scale)
    limits = xp.astype(rows.limits, z.dtype)
    if offsets is None:
        return as_bytes(_of_softmax(z, rows, limits, max_norm))
    return as_bytes(_of_sigmoids(z + offsets[:, None], rows, limits, max_norm))


def _of_softmax(z: Array, rows: Rounded, limits: Array, max_norm: float) -> Array:
    xp = array_namespace(z)
    is_own = xp.arange(z.shape[0], dtype=xp.int32, device=device(z))[:, None] == rows.labels

    # Times Σ odds, the residual is the odds in the wrong classes, and minus their sum in its own.
    odds = xp.exp(z - xp.max(z, axis=0))
    wrong = xp.where(is_own, xp.zeros_like(odds), odds)
    own = xp.sum(wrong, axis=0)
    norms = xp.sqrt(xp.sum(wrong * wrong, axis=0) + own * own)
    factors = xp.sqrt(limits) / xp.maximum(norms, max_norm * xp.sum(odds, axis=0))

    # The own class's entry is the largest, and takes no more than the others leave of the limit.
    r = dithered(wrong * factors, rows.phases)
    left = xp.floor(xp.sqrt(xp.abs(limits - xp.sum(r * r, axis=0)) + 0.5))
    return xp.where(is_own, -xp.minimum(xp.round(own * factors), left), r)


def _of_sigmoids(z: Array, rows: Rounded, limits: Array, max_norm: float) -> Array:
    xp = array_namespace(z)
    r = sigmoid(z) - xp.astype(rows.labels.mT, z.dtype)
    # Dithering adds about classes/6 to the squares, give or take ‖r‖. Leave room for that, twice.
    squares = xp.maximum(limits - z.shape[0] / 6 - 2 * xp.sqrt(limits), limits / 2)
    r = r * (xp.sqrt(squares) / xp.clip(xp.sqrt(xp.sum(r * r, axis=0)), min=max_norm))
    rounded = dithered(r, rows.phases)
    return xp.where(xp.sum(rounded * rounded, axis=0) <= limits, rounded, xp.trunc(r))
