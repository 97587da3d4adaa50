"""An encoder's architecture, and the name and shape of each of its weights."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np

from refimpl import checks


class PrivacyEncoderConfig(TypedDict):
    """Every argument of a `PrivacyEncoder` but the seed.

    Attributes
    ----------
    dim, hidden_dim, n_layers, use_skip, identity_init
        As in `refimpl.PrivacyEncoder`.
    vocab_size
        The same, but the key is left out if it is 0.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.PrivacyEncoder(dim=2, hidden_dim=8).get_config()
    {'dim': 2, 'hidden_dim': 8, 'n_layers': 4, 'use_skip': True, 'identity_init': True}
    """

    dim: int
    hidden_dim: int
    n_layers: int
    use_skip: bool
    identity_init: bool
    vocab_size: NotRequired[int]


def checked_config(
    dim: Any, hidden_dim: Any, n_layers: Any, use_skip: Any, identity_init: Any, vocab_size: Any = 0
) -> PrivacyEncoderConfig:
    config = PrivacyEncoderConfig(
        dim=checks.integer("dim", dim, minimum=1),
        hidden_dim=checks.integer("hidden_dim", hidden_dim, minimum=1),
        n_layers=checks.integer("n_layers", n_layers, minimum=0),
        use_skip=_flag("use_skip", use_skip),
        identity_init=_flag("identity_init", identity_init),
    )
    if vocab_size := checks.integer("vocab_size", vocab_size, minimum=0):
        config["vocab_size"] = vocab_size
    if needs_left_inverse(config) and hidden_dim < dim:
        raise ValueError(
            f"hidden_dim ({hidden_dim}) must be at least dim ({dim}) for an identity without the "
            "skip connection; widen it, or set use_skip=True or identity_init=False"
        )
    return config


def needs_left_inverse(config: PrivacyEncoderConfig) -> bool:
    return config["identity_init"] and not config["use_skip"]


def layer_shapes(config: PrivacyEncoderConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's weight, in the order of the forward pass."""
    dim, hidden = config["dim"], config["hidden_dim"]
    block = {"linear1": (hidden, hidden), "norm": (hidden,), "linear2": (hidden, hidden)}
    blocks = {
        f"blocks.{i}.{part}": block[part] for i in range(config["n_layers"]) for part in block
    }
    return {"proj_up": (hidden, dim), **blocks, "proj_down": (dim, hidden)}


def posterior_shapes(config: PrivacyEncoderConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each field of the posterior's `Mixture`, in order, if the encoder has one."""
    if not (size := config.get("vocab_size")):
        return {}
    shapes = {"table": (size, config["dim"]), "log_prior": (size,), "sigma": (), "max_norm": ()}
    return {f"posterior.{name}": shape for name, shape in shapes.items()}


def weight_shapes(config: PrivacyEncoderConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each weight, under its name in a torch encoder's state dict."""
    shapes = posterior_shapes(config)
    for layer, shape in layer_shapes(config).items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return shapes


def check_weights(weights: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Require finite NumPy arrays of floats, with exactly these names and shapes."""
    for name in sorted(weights.keys() ^ shapes.keys()):
        raise ValueError(f"the weight {name!r} is {'missing' if name in shapes else 'unexpected'}")
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise ValueError(f"the weight {name!r} has shape {weights[name].shape}, not {shape}")
        if weights[name].dtype.kind != "f" or not np.isfinite(weights[name]).all():
            raise ValueError(f"the weight {name!r} must hold finite floats")
    if "posterior.sigma" in shapes:
        checks.non_negative("posterior.sigma", float(weights["posterior.sigma"]))
        checks.positive("posterior.max_norm", float(weights["posterior.max_norm"]))


def check_width(shape: tuple[int, ...], dim: int) -> None:
    if len(shape) == 0 or shape[-1] != dim:
        raise ValueError(
            f"the input has shape {tuple(shape)}, but this encoder takes vectors of width {dim} "
            "along the last axis"
        )


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)
