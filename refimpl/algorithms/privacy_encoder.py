"""The privacy encoder: clip a client's vectors, add Gaussian noise, and repair what can be.

An input holds a vector x at each position, such as each token of a text. Where a mask is true:

    c = x · min(1, C/‖x‖)                                           `protect`
    z = c + N(0, σ²I)
    m = Σₜ P(t | z) · table[t], or m = z without a table            `posterior_mean`
    y = m + proj_down(blocks(proj_up(m))), or without the first m   `forward`

The client sends y, and sends the other positions as they are (`repair`). Each block maps h to
h + linear2(GELU(norm(linear1(h)))). A new network is the identity (`initial_weights`).

The guarantee comes from the first two lines alone. The others read z and public values, so they
are post-processing, whatever their weights. Two clipped vectors are at most D = 2C apart, so two
inputs that differ at n masked positions are at most Δ = √n·D apart in the L2 norm. That is the
sensitivity. With μ = Δ/σ the release is (ε, δ)-private exactly when δ is at least

    Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2).

This is Theorem 8 of Balle and Wang (2018, arXiv 1805.06530). A caller may name a smaller D, to
compare only inputs that are so close: clipping is a projection onto a ball, so it moves no two
vectors apart, but for its rounding.

Four functions serve the whole library, and the proof needs only this of them:

    shrink_rows(x, C)         is c, aimed a rounding error short of C, so that ‖c‖ ≤ C is exact
    add_noise(c, σ)           is z, from a fresh draw, rounded to a grid that σ alone sets
    gaussian_epsilon(μ, δ)    is the least ε that meets the bound above, rounded up
    calibrate_mu(ε, δ)        is only a first guess, which `least_sigma` checks

The input's shape, the mask, the unmasked positions, σ, C, the table and the weights are public.
Each call is a release of its own: a vector that is sent twice counts twice in n.

The network has no paper. Its layers, and the names below, follow the interface of `PrivacyEncoder`
and `ResidualMLPBlock` in Stained Glass, which has not been run beside this code.

| symbol  | in the source                | here                                    |
|---------|------------------------------|-----------------------------------------|
| σ, ε, δ | the same, in Balle and Wang  | `sigma`, `epsilon`, `delta`             |
| Δ       | Δ, in Balle and Wang         | `sensitivity`                           |
| C, n, D |                              | `max_norm`, `positions`, `distance`     |
| mask    | `noise_mask`                 | `mask`                                  |
| layers  | `proj_up`, `proj_down`, ...  | `weights["proj_up.weight"]`, and so on  |

Departures, each with its reason:

- The interface describes the network alone. The clipping and the noise of one public scale are
  refimpl's, since they are what gives an ε.
- z is rounded, so that its last bits show nothing of c. That is post-processing too.
- μ and σ are rounded up, so that no ε is understated.
- The posterior mean is refimpl's, and optional. It has the least squared error of any estimate
  from z, so the network has only a correction to learn. For float32's sake, no token's weight is
  below e⁻⁴⁰ of the largest, and σ² counts as at least 10⁻²⁰ there.
- The array API has no erf, so a polynomial gives GELU's Φ, to within rounding.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device
from numpy.polynomial import Chebyshev, Polynomial

from refimpl.accounting import calibrate_mu, gaussian_epsilon
from refimpl.dispatch import Array
from refimpl.mechanisms.clipping import shrink_rows

Layer = Callable[[Array], Array]
"""A function that treats each vector (the last axis) alone."""
Apply = Callable[[Layer, Array], Array]
"""Gives `layer(x)`. A backend's may take a block of vectors at a time."""

LAYER_NORM_EPS = 1e-5
_ROUNDING = sys.float_info.epsilon
_MIN_LOG_WEIGHT = -40.0  # beside the largest; smaller ones give subnormal products, which are slow
_MIN_VARIANCE = 1e-20  # its inverse, times a squared norm, still fits in float32


def at_once(layer: Layer, x: Array) -> Array:
    return layer(x)


# The mechanism and its guarantee


def protect(
    x: Array,
    mask: Array | None,
    sigma: float,
    max_norm: float | None,
    add_noise: Callable[[Array, float], Array],
    apply: Apply = at_once,
) -> Array:
    """z at the masked positions, by default all, and x at the others. Without a C, c is x."""

    def release(vectors: Array) -> Array:
        return add_noise(vectors if max_norm is None else shrink_rows(vectors, max_norm), sigma)

    # The other positions may hold anything, such as a NaN.
    chosen = x if mask is None else select(mask, x, array_namespace(x).zeros_like(x))
    return select(mask, apply(release, chosen), x)


def repair(x: Array, z: Array, mask: Array | None, post_processor: Callable[..., Array]) -> Array:
    """What is sent. z is the result of `protect`, so no masked x reaches the post-processor."""
    return select(mask, post_processor(z, mask), x)


def select(mask: Array | None, chosen: Array, other: Array) -> Array:
    return chosen if mask is None else array_namespace(other).where(mask[..., None], chosen, other)


def sensitivity(max_norm: float | None, positions: int, distance: float | None = None) -> float:
    """Δ = √n·D. By default D is 2C, which is infinite if nothing is clipped."""
    if distance is None:
        distance = math.inf if max_norm is None else 2 * max_norm
    return math.sqrt(positions) * distance if positions else 0.0


def epsilon_of(sigma: float, sensitivity: float, delta: float) -> float:
    """The ε of μ = Δ/σ. The margin covers the roundings of √n, of Δ and of this ratio."""
    mu = sensitivity / sigma * (1 + 4 * _ROUNDING) if sigma else math.inf
    return gaussian_epsilon(mu if sensitivity else 0.0, delta)


def least_sigma(epsilon: float, sensitivity: float, delta: float) -> float:
    """The least σ, to within rounding, whose `epsilon_of` is at most `epsilon`."""
    sigma, margin = sensitivity / calibrate_mu(epsilon, delta), _ROUNDING
    while epsilon_of(sigma, sensitivity, delta) > epsilon:
        sigma, margin = sigma * (1 + margin), 2 * margin
    return sigma


# The posterior mean


class Mixture(NamedTuple):
    """How z is distributed: token t has the chance prior[t], and then z ~ N(c[t], σ²I)."""

    table: Array  # each token's embedding; c[t] is that row, clipped
    log_prior: Array
    sigma: Array  # this and `max_norm` have no axes
    max_norm: Array

    @classmethod
    def of(cls, table: Array, prior: Array, sigma: float, max_norm: float) -> "Mixture":
        """`prior` is a NumPy array. It joins the table, on its device and in its dtype."""
        xp, parts = array_namespace(table), (np.log(prior), sigma, max_norm)
        return cls(table, *(xp.asarray(p, dtype=table.dtype, device=device(table)) for p in parts))


def token_prior(counts: Array) -> Array:
    """Each token's probability, from its count in public texts, as a NumPy array.

    The unseen tokens share the mass of those seen once (Good-Turing), up to half a count each.
    """
    unseen = counts == 0
    share = max(np.sum(counts == 1), 1) / max(unseen.sum(), 1)
    smoothed = np.where(unseen, min(share, 0.5), counts)
    return smoothed / smoothed.sum()


def posterior_mean(z: Array, mixture: Mixture, apply: Apply = at_once) -> Array:
    """m for each row of z. With σ = 0, as in a new encoder, it is z itself."""
    logits = token_logits(mixture)
    mean = apply(lambda rows: weighted_mean(logits(rows), mixture.table), z)
    return array_namespace(z).where(mixture.sigma > 0, mean, z)


def token_logits(mixture: Mixture) -> Layer:
    """From rows z to ln P(t | z) for every token t, up to a term in z alone.

    By Bayes' rule that is ln prior[t] − ‖z − c[t]‖²/2σ², in which ‖z‖² is such a term.
    """
    table, log_prior, sigma, max_norm = mixture
    xp = array_namespace(table)
    norms = xp.linalg.vector_norm(table, axis=1)
    shrink = max_norm / xp.maximum(norms, max_norm)  # c[t] = shrink[t]·table[t]
    precision = 1 / xp.clip(sigma * sigma, _MIN_VARIANCE)
    slope, offset = precision * shrink, log_prior - precision * (shrink * norms) ** 2 / 2
    return lambda z: z @ table.mT * slope + offset


def weighted_mean(logits: Array, table: Array) -> Array:
    """softmax(logits) @ table."""
    xp = array_namespace(logits)
    floor = xp.full_like(logits[:, :1], _MIN_LOG_WEIGHT)
    weights = xp.exp(xp.maximum(logits - xp.max(logits, axis=1, keepdims=True), floor))
    return weights @ table / xp.sum(weights, axis=1, keepdims=True)


# The network. Its layers are functions, so that a torch module can pass its own.


def forward(m: Array, proj_up: Layer, blocks: Layer, proj_down: Layer, use_skip: bool) -> Array:
    output = proj_down(blocks(proj_up(m)))
    return m + output if use_skip else output


def residual_block(h: Array, linear1: Layer, norm: Layer, gelu: Layer, linear2: Layer) -> Array:
    return h + linear2(gelu(norm(linear1(h))))


def linear(h: Array, weight: Array, bias: Array) -> Array:
    return h @ weight.mT + bias


def layer_norm(h: Array, weight: Array, bias: Array) -> Array:
    xp = array_namespace(h)
    centred = h - xp.mean(h, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + LAYER_NORM_EPS) * weight + bias


def gelu(h: Array) -> Array:
    """h·Φ(h), in float32 or float64.

    For a ≥ 0, Φ(−a) = exp(−a²/2)·p(t), where p is smooth in t = (a − 4)/(a + 4).
    """
    xp = array_namespace(h)
    a = xp.minimum(xp.abs(h), xp.full_like(h, 40.0))  # Φ(−40) is below every float
    t, p = (a - 4) / (a + 4), xp.zeros_like(a)
    for coefficient in tail_polynomial(20 if h.dtype == xp.float64 else 9):
        p = p * t + coefficient
    tail = p * xp.exp(-a * a / 2)
    return h * xp.where(h < 0, tail, 1 - tail)


@functools.cache
def tail_polynomial(degree: int) -> list[float]:
    """The coefficients of p, highest first. SciPy's `erfcx(u)` is exp(u²)·erfc(u)."""
    from scipy.special import erfcx

    p = Chebyshev.interpolate(lambda t: erfcx(4 * (1 + t) / (1 - t) / np.sqrt(2)) / 2, degree)
    return [float(c) for c in p.convert(kind=Polynomial).coef[::-1]]


class Operations(NamedTuple):
    """A backend may put its library's own version in the place of each."""

    linear: Callable[[Array, Array, Array], Array] = linear
    layer_norm: Callable[[Array, Array, Array], Array] = layer_norm
    gelu: Layer = gelu


DEFINITIONS = Operations()


def encode(
    m: Array, weights: Mapping[str, Array], use_skip: bool, operations: Operations = DEFINITIONS
) -> Array:
    """`forward`, with the layers that these weights make."""
    layers = layers_of(weights, operations)

    def blocks(h: Array) -> Array:
        for name in block_names(weights):
            linear1, norm, linear2 = (layers[f"{name}.{p}"] for p in ("linear1", "norm", "linear2"))
            h = residual_block(h, linear1, norm, operations.gelu, linear2)
        return h

    return forward(m, layers["proj_up"], blocks, layers["proj_down"], use_skip)


def layers_of(weights: Mapping[str, Array], operations: Operations) -> dict[str, Layer]:
    """The layer called `name` has the weights `name.weight` and `name.bias`."""

    def layer(name: str) -> Layer:
        operation = operations.layer_norm if name.endswith("norm") else operations.linear
        return lambda h: operation(h, weights[f"{name}.weight"], weights[f"{name}.bias"])

    names = (key.removesuffix(".bias") for key in weights if key.endswith(".bias"))
    return {name: layer(name) for name in names}


def block_names(weights: Mapping[str, Array]) -> Sequence[str]:
    return [f"blocks.{i}" for i in range(sum(key.endswith(".norm.bias") for key in weights))]


def layer_shapes(dim: int, hidden_dim: int, n_layers: int) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's weight, in the order of `forward`. Its bias has the first axis."""
    square = (hidden_dim, hidden_dim)
    block = {"linear1": square, "norm": (hidden_dim,), "linear2": square}
    blocks = {f"blocks.{i}.{part}": block[part] for i in range(n_layers) for part in block}
    return {"proj_up": (hidden_dim, dim), **blocks, "proj_down": (dim, hidden_dim)}


def initial_weights(
    shapes: Mapping[str, tuple[int, ...]],
    use_skip: bool,
    identity_init: bool,
    seed: int | None,
    rounded: Layer,
) -> dict[str, Array]:
    """For layers of these shapes. NumPy draws them, so one seed serves every backend.

    `linear2` is zero, so each block is the identity. With `identity_init` the whole network is:
    `proj_down` is zero too or, without the skip, undoes `proj_up`. `rounded` takes float64 values
    to the precision that they will be kept in, so that the inverse is that of what is kept.
    """
    generator = np.random.default_rng(seed)
    weights: dict[str, Array] = {}
    for name, shape in shapes.items():
        if name.endswith("norm"):
            weight, bias = np.ones(shape), np.zeros(shape)
        elif name.endswith("linear2") or (name == "proj_down" and identity_init):
            weight, bias = np.zeros(shape), np.zeros(shape[0])
        else:  # as torch's `nn.Linear`
            bound = shape[1] ** -0.5
            weight, bias = (generator.uniform(-bound, bound, s) for s in (shape, shape[0]))
        weights |= {f"{name}.weight": rounded(weight), f"{name}.bias": rounded(bias)}

    if identity_init and not use_skip:
        # Orthogonal columns, as long as the drawn ones: a random matrix would magnify rounding.
        hidden_dim, dim = shapes["proj_up"]
        columns = np.linalg.qr(weights["proj_up.weight"].astype(np.float64)).Q
        weights["proj_up.weight"] = rounded(columns * np.sqrt(hidden_dim / (3 * dim)))
        inverse = np.linalg.pinv(weights["proj_up.weight"].astype(np.float64))
        weights["proj_down.weight"] = rounded(inverse)
        weights["proj_down.bias"] = rounded(-inverse @ weights["proj_up.bias"])
    return weights
