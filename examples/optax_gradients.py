"""Check optax's clipped gradients: `python examples/optax_gradients.py`."""

import jax
import optax

from refimpl.testing import check


def loss(w: jax.Array, row: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(w @ row, label)


@jax.jit
def clipped_gradient_sum(w: jax.Array, x: jax.Array, y: jax.Array, max_norm: float) -> jax.Array:
    per_row = jax.vmap(jax.grad(loss), (None, 0, 0))(w, x, y)
    (total,), _ = optax.per_example_global_norm_clip([per_row], max_norm)
    return total


if __name__ == "__main__":
    print(check("clipped_gradient_sum", clipped_gradient_sum, backend="jax"))
