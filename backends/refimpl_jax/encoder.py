"""The tuned body of `encode_rows`: one compiled function for a block of rows, with folded ends."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from refimpl.dispatch import backend_of
from refimpl.encoder.folding import FoldedEnds, fold_ends, folding_pays
from refimpl.encoder.network import Network, layer_norm, linear, rows_at_a_time


def encode_rows(x: Array, network: Network, use_skip: bool) -> Array:
    size = rows_at_a_time(max(network.proj_up.weight.shape), backend_of(x).on_accelerator(x))
    with jax.default_matmul_precision("highest"):
        ends = _fold_ends(network) if folding_pays(network, len(x)) else None
        parts = []
        for start in range(0, len(x), size):
            count = min(size, len(x) - start)
            rows = lax.dynamic_slice_in_dim(x, start, count)
            # Texts come in every length, and each shape would be compiled.
            if padding := min(size, 1 << (count - 1).bit_length()) - count:
                rows = jnp.pad(rows, ((0, padding), (0, 0)))
            parts.append(_encode(rows, network, ends, use_skip)[:count])
    return jnp.concatenate(parts)


_fold_ends = jax.jit(fold_ends)


@functools.partial(jax.jit, static_argnames="use_skip")
def _encode(rows: Array, network: Network, ends: FoldedEnds | None, use_skip: bool) -> Array:
    up, blocks, down = network
    z = rows.astype(up.weight.dtype)
    h = linear(z, up)
    for i, block in enumerate(blocks):
        inner = linear(z, ends.first) if ends and i == 0 else linear(h, block.linear1)
        active = jax.nn.gelu(layer_norm(inner, block.norm), approximate=False)
        if not (ends and i == len(blocks) - 1):
            h = h + linear(active, block.linear2)
    output: Array = linear(active, ends.last) + h @ down.weight.T if ends else linear(h, down)
    return (z + output if use_skip else output).astype(rows.dtype)
