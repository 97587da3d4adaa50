"""A few rows that stand for all of them in the softmax Hessian.

A row that is classified with confidence adds little curvature, so rows are drawn in proportion to
what they add. The draws are evenly spaced and not random, and no shape depends on the values.
"""

from array_api_compat import array_namespace, device

from refimpl.dispatch import Array

_EVEN_SHARE = 0.2  # of the draws, so that one very long row cannot take them all


def sample_rows(x: Array, p: Array, count: int) -> tuple[Array, Array]:
    """`count` rows, stretched to keep the Hessian's sum, and their columns of probabilities."""
    xp, rows = array_namespace(x), x.shape[0]
    if count >= rows:
        return x, p
    traces = xp.sum(p * (1 - p), axis=0) * xp.vecdot(x, x)
    total = xp.sum(traces) + xp.finfo(x.dtype).smallest_normal
    shares = (1 - _EVEN_SHARE) * traces / total + _EVEN_SHARE / rows
    drawn = draw(shares[None, :], count)[0, :]
    stretch = xp.sqrt(xp.sum(shares) / (count * xp.take(shares, drawn)))
    return xp.take(x, drawn, axis=0) * stretch[:, None], xp.take(p, drawn, axis=1)


def draw(weights: Array, count: int) -> Array:
    """For each row of `weights`, `count` column numbers, in proportion to those weights."""
    xp, (lines, columns) = array_namespace(weights), weights.shape
    marks = (xp.arange(count, dtype=xp.float64, device=device(weights)) + 0.5) / count
    line = xp.arange(lines, dtype=xp.float64, device=device(weights))[:, None]
    # `searchsorted` takes one axis, so line k runs from k to k + 1. The addition avoids 0/0.
    ends = xp.cumulative_sum(xp.astype(weights, xp.float64) + 1e-100, axis=1)
    ends = xp.reshape(ends / ends[:, -1:] + line, (-1,))
    found = xp.searchsorted(ends, xp.reshape(marks + line, (-1,)))
    return xp.reshape(found % columns, (lines, count))
