"""The leading eigenvectors of Σ x xᵀ, without forming that matrix if the rows are wide."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, constant
from refimpl.removal.objective import dot

Rows = Callable[[], Iterable[Array]]
"""Yields matrices of rows, anew at each call."""


def leading_eigenvectors(rows: Rows, size: int) -> tuple[Array, Array]:
    """`size` eigenvalues, falling, and their orthonormal columns.

    With fewer than the width they are estimates, from one step of subspace iteration.
    """
    like = next(iter(rows()))
    xp, width = array_namespace(like), like.shape[1]
    if size == width:
        values, vectors = xp.linalg.eigh(sum(x.mT @ x for x in rows()))
    else:  # the start is no secret, and a fixed one lets a seed repeat a model
        start = constant(np.random.default_rng(0).standard_normal((width, size), np.float32), like)
        span = xp.linalg.qr(sum(x.mT @ (x @ start) for x in rows()))[0]
        values, vectors = xp.linalg.eigh(sum(z.mT @ z for z in (x @ span for x in rows())))
        vectors = span @ vectors
    return xp.flip(values), xp.flip(vectors, axis=1) + 0  # a copy: reversed arrays are slow


def scale_in_basis(gradient: Array, basis: Array, within: Array, beyond: Array) -> Array:
    """Each row's coordinates times `within`, and its part outside the basis times `beyond`."""
    return ((gradient @ basis) * (within - beyond)) @ basis.mT + beyond * gradient


def mean_beyond(trace: Array, diagonal: Array, width: int) -> Array:
    """The mean eigenvalue outside a basis, from the `diagonal` in it, whose last axis is summed."""
    xp = array_namespace(diagonal)
    left = trace - xp.sum(diagonal, axis=-1, keepdims=True)
    rounding = 16 * xp.finfo(diagonal.dtype).eps * trace
    return xp.maximum(left / (width - diagonal.shape[-1]), rounding)


@dataclass(frozen=True)
class GramInverse:
    """An approximate inverse of mean x xᵀ + λI. It depends on the rows, so never save it."""

    basis: Array
    within: Array
    beyond: Array

    @classmethod
    def of(cls, rows: Rows, count: int, l2_reg: float, size: int) -> Self:
        values, basis = leading_eigenvectors(rows, size)
        xp, width = array_namespace(basis), basis.shape[0]
        values = xp.maximum(values, 16 * xp.finfo(basis.dtype).eps * values[0]) / count
        if size == width:
            return cls(basis, 1 / (values + l2_reg), 0.0)
        rest = mean_beyond(sum(dot(x, x) for x in rows()) / count, values, width)
        return cls(basis, 1 / (values + l2_reg), 1 / (rest + l2_reg))

    def __call__(self, gradient: Array) -> Array:
        return scale_in_basis(gradient, self.basis, self.within, self.beyond)
