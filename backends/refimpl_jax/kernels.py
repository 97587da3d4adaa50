"""Tuned JAX kernels. Each takes and returns what its reference body does."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from refimpl.dispatch import KERNELS as REFERENCE
from refimpl.removal.solvers.squared import with_ridge
from refimpl.training.methods.newton import curvatures
from refimpl_jax import clipping, exact_sums
from refimpl_jax.cholesky import solve_symmetric
from refimpl_jax.encoder import encode_rows

KERNELS: dict[str, Callable[..., Any]] = {
    "clip_examples": clipping.clip_examples,
    "encode_rows": encode_rows,
    "square_sums": clipping.square_sums,
    **exact_sums.KERNELS,
}
_PANELS = 3
_TILE = 32


def tuned(body: Callable[..., Array], static: tuple[str, ...] = ()) -> Callable[..., Array]:
    """Compile `body` with full-precision products: the default is less on GPUs and TPUs."""

    @functools.wraps(body)
    def exact(*args: Any, **kwargs: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return body(*args, **kwargs)

    KERNELS[body.__name__] = jax.jit(exact, static_argnames=static)
    return body


# XLA fuses these well as they are written.
for _name in (
    "class_coupling",
    "class_curvature_products",
    "precondition",
    "softmax_change",
    "softmax_curvature",
    "softmax_nudge",
    "softmax_probabilities",
    "unit_rows",
):
    tuned(REFERENCE[_name])


def _weighted_grams(x: Array, weights: Array) -> Array:
    """A Gram matrix for each column of `weights`, by panels of the upper triangle alone."""
    width = x.shape[1]
    edges = sorted({width * i // _PANELS for i in range(_PANELS + 1)})
    operands = [(start, x.T[start:stop], x[:, start:]) for start, stop in pairwise(edges)]

    def one_gram(column: Array) -> Array:
        upper = jnp.concatenate(
            [jnp.pad((left * column) @ right, ((0, 0), (at, 0))) for at, left, right in operands]
        )
        return jnp.where(jnp.tri(width, dtype=bool), upper.T, upper)

    grams: Array = lax.map(one_gram, weights.T)
    return grams


@tuned
def gram(x: Array, labels: Array, weights: Array) -> Array:
    return _weighted_grams(x, weights[:, None])[0]


@tuned
def logistic_hessians(
    x: Array, labels: Array, weights: Array, w: Array, first: int, alpha: float
) -> Array:
    return _weighted_grams(x, curvatures(x, labels, weights, w, first, alpha))


@functools.partial(tuned, static=("count",))
def class_grams(x: Array, labels: Array, weights: Array, first: int, count: int) -> Array:
    """Each class multiplies its own rows alone, in tiles, since shapes must be fixed."""
    order = jnp.argsort(labels)
    bounds = jnp.searchsorted(labels[order], first + jnp.arange(count + 1, dtype=labels.dtype))

    def one_class(span: tuple[Array, Array]) -> Array:
        start, stop = span

        def add_tile(tile: Array, total: Array) -> Array:
            positions = start + tile * _TILE + jnp.arange(_TILE)
            members = order[jnp.minimum(positions, stop - 1)]
            own = x[members]
            return total + (own.T * jnp.where(positions < stop, weights[members], 0)) @ own

        tiles = (stop - start + _TILE - 1) // _TILE
        total: Array = lax.fori_loop(0, tiles, add_tile, jnp.zeros((x.shape[1],) * 2, x.dtype))
        return total

    grams: Array = lax.map(one_class, (bounds[:-1], bounds[1:]))
    return grams


@tuned
def solve_ridge(matrices: Array, vectors: Array, ridge: float) -> Array:
    shifted = matrices + ridge * jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return solve_symmetric(shifted, vectors[..., None])[..., 0]


@tuned
def newton_step(gram: Array, gradient: Array, l2_reg: float) -> Array:
    return solve_symmetric(with_ridge(gram, l2_reg), gradient.T).T


@tuned
def symmetric_inverse(matrices: Array) -> Array:
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return solve_symmetric(matrices, jnp.broadcast_to(identity, matrices.shape))
