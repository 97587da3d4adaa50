"""Each row's highest scores, on the array API, which has no partial sort."""

import math

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, constant


def top_columns(scores: Array, k: int) -> Array:
    """The columns of each row's k highest scores, the highest first.

    The guarantee needs them to be distinct, and they are whatever the scores hold: they come from
    a permutation. A full sort would take longer than the product that made the scores. So the
    columns are dealt into groups, and only the k groups with the highest maxima are sorted.
    """
    xp, (count, size) = array_namespace(scores), scores.shape
    if k == 1:
        return xp.argmax(scores, axis=1, keepdims=True)
    depth = math.isqrt(size // k)
    if depth == 1:
        return _sorted_columns(scores, k)
    groups = size // depth
    dealt = depth * groups
    maxima = xp.max(xp.reshape(scores[:, :dealt], (count, depth, groups)), axis=1)
    best = _sorted_columns(maxima, k)
    columns = constant(np.arange(size), like=best)
    members = xp.reshape(columns[:dealt:groups][:, None] + best[:, None, :], (count, depth * k))
    if dealt < size:
        left_over = xp.broadcast_to(columns[dealt:], (count, size - dealt))
        members = xp.concat([members, left_over], axis=1)
    order = _sorted_columns(xp.take_along_axis(scores, members, axis=1), k)
    return xp.take_along_axis(members, order, axis=1)


def _sorted_columns(scores: Array, k: int) -> Array:
    return array_namespace(scores).argsort(-scores, axis=1, stable=True)[:, :k]
