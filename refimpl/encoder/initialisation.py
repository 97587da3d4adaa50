"""An encoder's first weights. NumPy draws them, so one seed serves every backend."""

from collections.abc import Callable

import numpy as np

from refimpl.dispatch import Array
from refimpl.encoder.config import (
    PrivacyEncoderConfig,
    layer_shapes,
    needs_left_inverse,
    posterior_shapes,
)


def initial_weights(
    config: PrivacyEncoderConfig, seed: int | None, rounded: Callable[[Array], Array]
) -> dict[str, Array]:
    """`rounded` takes float64 values to the precision that they will be kept in."""
    generator = np.random.default_rng(seed)
    weights: dict[str, Array] = {}
    for name, shape in posterior_shapes(config).items():  # σ = 0 lets the input through
        weights[name] = rounded(np.full(shape, name == "posterior.max_norm", np.float32))
    for layer, shape in layer_shapes(config).items():
        if layer.endswith("norm"):
            weight, bias = np.ones(shape), np.zeros(shape)
        elif layer.endswith("linear2") or (layer == "proj_down" and config["identity_init"]):
            weight, bias = np.zeros(shape), np.zeros(shape[0])
        else:  # as nn.Linear
            bound = shape[1] ** -0.5
            weight, bias = (generator.uniform(-bound, bound, s) for s in (shape, shape[0]))
        weights |= {f"{layer}.weight": rounded(weight), f"{layer}.bias": rounded(bias)}

    if needs_left_inverse(config):
        # Orthogonal columns of the same length: a random square matrix would magnify rounding.
        columns = np.linalg.qr(weights["proj_up.weight"].astype(np.float64)).Q
        weights["proj_up.weight"] = rounded(columns * np.sqrt(len(columns) / (3 * config["dim"])))
        inverse = np.linalg.pinv(weights["proj_up.weight"].astype(np.float64))
        weights["proj_down.weight"] = rounded(inverse)
        weights["proj_down.bias"] = rounded(-inverse @ weights["proj_up.bias"])
    return weights
