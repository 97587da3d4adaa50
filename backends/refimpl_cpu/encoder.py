"""The encoder on NumPy: BLAS takes the products, and each layer between them is one pass."""

import math

import numpy as np

from refimpl.algorithms import privacy_encoder
from refimpl.algorithms.privacy_encoder import LAYER_NORM_EPS, Operations
from refimpl.dispatch import Array
from refimpl_common.encoding import Weights, tuned_rows
from refimpl_cpu import layers
from refimpl_cpu.compiler import loop, writes
from refimpl_cpu.vectors import (
    LANES,
    absolute,
    exp2,
    floats,
    load,
    maximum,
    minimum,
    row_major,
    store,
)

_TAIL = tuple(privacy_encoder.tail_polynomial(9))
_FAR = 9.0  # `exp2` reaches this far, and beyond it GELU is within 2e-18 of max(h, 0)


def encode_rows(x: Array, weights: Weights, use_skip: bool) -> Array:
    is_narrow = weights["proj_up.weight"].dtype == np.float32
    operations = Operations(linear, layer_norm, gelu) if is_narrow else Operations(linear)
    return tuned_rows(x, weights, use_skip, operations=operations)


def linear(h: Array, weight: Array, bias: Array) -> Array:
    output = h @ weight.mT
    output += bias
    return output


def layer_norm(h: Array, weight: Array, bias: Array) -> Array:
    """In place, as `gelu` is: the network gives both what its last layer has just made."""
    h = row_major(h)
    return layers.layer_norm(h, np.stack([weight, bias]), LAYER_NORM_EPS, out=h)


def gelu(h: Array) -> Array:
    _gelu(h := row_major(h))
    return h


@loop(writes("float32"))
def _gelu(h: Array) -> None:
    """The definition's, as max(h, 0) − a·Φ(−a)."""
    for i in range(len(h)):
        for j in range(0, h.shape[1], LANES):
            entries = load(h, i, j)
            a = minimum(absolute(entries), _FAR)
            t, p = (a - 4) / (a + 4), floats(0)
            for coefficient in _TAIL:
                p = p * t + coefficient
            store(h, i, j, maximum(0, entries) - a * p * exp2(a * a * (-0.5 / math.log(2))))
