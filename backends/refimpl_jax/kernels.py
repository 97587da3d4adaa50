"""Tuned JAX kernels. Each takes and returns what its reference body does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from refimpl.dispatch import KERNELS as REFERENCE
from refimpl.removal.solvers.squared import with_ridge
from refimpl_jax import clipping
from refimpl_jax.cholesky import solve_symmetric
from refimpl_jax.compiling import compiled
from refimpl_jax.encoder import encode_rows

KERNELS: dict[str, Callable[..., Any]] = {
    "clip_examples": clipping.clip_examples,
    "encode_rows": encode_rows,
    "square_sums": clipping.square_sums,
}


def tuned(body: Callable[..., Array]) -> Callable[..., Array]:
    """Compile `body` with full-precision products: the default is less on GPUs and TPUs."""

    @functools.wraps(body)
    def exact(*args: Any, **kwargs: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return body(*args, **kwargs)

    KERNELS[body.__name__] = jax.jit(exact)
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
for _name in (
    "digits",
    "integer_gram",
    "overconfidence",
    "pair_products",
    "rescaled",
    "residuals",
    "round_rows",
    "solve_ridge",
    "square_norms",
):
    KERNELS[_name] = compiled(REFERENCE[_name])


def integer_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="default", preferred_element_type=jnp.int32)


KERNELS["integer_product"] = compiled(integer_product)


@tuned
def newton_step(gram: Array, gradient: Array, l2_reg: float) -> Array:
    return solve_symmetric(with_ridge(gram, l2_reg), gradient.T).T


@tuned
def symmetric_inverse(matrices: Array) -> Array:
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return solve_symmetric(matrices, jnp.broadcast_to(identity, matrices.shape))
