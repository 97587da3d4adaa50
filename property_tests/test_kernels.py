"""Every kernel against its reference body in float64, and that body against its definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special

from refimpl.data.rounding import round_rows
from refimpl.dispatch import KERNELS, backend_of
from refimpl.encoder.folding import folded
from refimpl.encoder.network import Block, Layer, Network
from refimpl.training.gradient import clipped_gradient_sum


def each_array(function, value):
    if not isinstance(value, tuple):
        return function(value) if getattr(value, "ndim", 0) else value
    parts = [each_array(function, part) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def arguments(rows, width, classes, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width))
    x *= rng.choice([0, 0.5, 1], (rows, 1)) / np.linalg.norm(x, axis=1, keepdims=True)
    block = x, rng.integers(classes, size=rows, dtype=np.int32), rng.choice([0, 0.75, 1], rows)
    w, centre = rng.normal(size=(classes, width)), rng.normal(size=width) / width
    square = rng.normal(size=(classes, width, width))
    # Well conditioned, and positive definite or not.
    signs = rng.choice([1, rng.choice([-1, 1])], (classes, 1, 1))
    symmetric = (square @ square.mT / width + 2 * np.eye(width)) * signs
    p, rates = rng.dirichlet(np.ones(classes), rows).T, rng.normal(size=(classes, rows))
    rank = min(width, 3)
    directions, leakage = rng.normal(size=(2, classes, rank, width)) / width
    coupled = min(rank, 2 + seed % 2)
    leading = rng.normal(size=(classes * coupled,) * 2), rng.random((classes, rank - coupled))
    basis = np.linalg.qr(square[0])[0][:, : max(1, width - seed % 3)]
    rest = basis, rng.random((classes, basis.shape[1])), rng.random((classes, 1))

    def layer(*shape):
        return Layer(rng.normal(size=shape) / shape[-1] ** 0.5, rng.normal(size=shape[0]))

    blocks = tuple(Block(layer(40, 40), layer(40), layer(40, 40)) for _ in range(seed % 4))
    network = Network(layer(40, width), blocks, layer(width, 40))
    rounded, bytes_ = (
        round_rows(*block, centre, 0.1, None),
        rng.integers(-127, 128, w.shape, np.int8),
    )
    wide = np.pad(bytes_, ((0, 0), (0, 1))), np.full(1, 0.01), 0.7
    total = rng.integers(-(2**20), 2**20, (classes, width + 1), np.int32)
    vectors = np.round(3800 * np.linalg.qr(square[0])[0])
    several = rng.integers(2, size=(rows, classes), dtype=np.int8)
    return {
        "accumulate": (total, 2, clipped_gradient_sum, rounded, *wide),
        "adam_step": (w, w / 2, w * w, -w, 0.3, 0.5, 0.1),
        "integer_gram": (rounded.q,),
        "integer_product": (rounded.q, wide[0].T),
        "momentum_step": (w, w / 2, -w, 0.3),
        "noisy_value": (total, total // 3, 0.1, x),
        "operand": (bytes_,),
        "preconditioned_step": (w, w[::-1], vectors, rng.random(width) / 3800**2),
        "round_rows": (*block, centre, 0.1, None),
        "round_weights": (w, 0.5),
        "row_norms": (x,),
        "settled": (x,),
        "encode_rows": (x, folded(network) if seed & 8 else network, bool(seed & 4)),
        "centred_unit_rows": (x, centre, 0.1),
        "clamp_eigenvalues": (square,),
        "clip_examples": ((x, p.T), 0.7, 1, bool(seed & 1)),
        "class_coupling": (x, p, directions),
        "class_curvature_products": (x, p, directions),
        "class_grams": (*block, 1, classes - 1),
        "clipped_gradient_sum": (rounded, *wide),
        "gram": block,
        "logistic_hessians": (*block, w[1:], 1, 0.3),
        "newton_step": (symmetric[0], w, 0.5),
        "precondition": (w, directions, *leading, leakage, *rest, 0.5),
        "sigmoid_residuals": (rounded._replace(labels=several), *wide, w[:, 0]),
        "softmax_residuals": (rounded, *wide),
        "softmax_change": (p, rates, 0.3),
        "softmax_curvature": (p, rates),
        "softmax_nudge": (p, rates, 0.003),
        "softmax_probabilities": (30 * rates,),
        "solve_ridge": (symmetric, w, 0.5),
        "square_sums": (directions, 1 + seed % 2),
        "symmetric_inverse": (symmetric,),
        "unit_offsets": (x * rng.choice([1, 1e-30, 1e30], (rows, 1)), centre),
        "unit_rows": (x,),
    }


# In float32 a value that is near a tie may round to the next integer.
ROUNDED = {"accumulate": 1e-3, "clipped_gradient_sum": 0.02, "preconditioned_step": 1e-3}
ROUNDED |= dict.fromkeys(["round_weights", "sigmoid_residuals", "softmax_residuals"], 0.03)


def parts(name, result):
    if name == "round_rows":  # the rest is computed from q
        return result.q, result.lengths, result.norms, result.weights
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", sorted(KERNELS))
@settings(max_examples=settings.default.max_examples // 3)
@given(shape=st.sampled_from([(1, 1, 2), (150, 19, 11)]), seed=st.integers(0, 2**32))
def test_a_kernel_matches_its_reference_and_keeps_its_input(library, name, shape, seed):
    given_ = arguments(*shape, seed)[name]
    native = each_array(
        lambda a: library.array(a, a.dtype.name.replace("float64", "float32")), given_
    )
    backend = backend_of(library.array([0]))
    with backend.full_precision():
        if name == "accumulate":  # which takes its total over
            native = (library.array(given_[0], "int64"), *native[1:])
        result = backend.kernels.get(name, KERNELS[name])(*native)
    expected = KERNELS[name](*each_array(np.copy, given_))
    tolerance = 0.02 if name == "round_rows" else ROUNDED.get(name, 2e-5)
    for found, wanted in zip(parts(name, result), parts(name, expected), strict=True):
        assert tuple(found.shape) == wanted.shape
        if name not in ("accumulate", "operand", "round_weights"):  # int8 where that is faster
            wanted_dtype = wanted.dtype.name if name != "square_sums" else "kept"
            dtype = {"float64": "float32", "kept": "float64"}.get(wanted_dtype, wanted_dtype)
            assert found.dtype == getattr(library.xp, dtype)
        np.testing.assert_allclose(
            library.host(found), wanted, atol=tolerance * (1.0 + abs(wanted).max())
        )
    kept = slice(name == "accumulate", None)
    np.testing.assert_equal(
        each_array(library.host, native[kept]),
        each_array(lambda a: a.astype(np.float32), given_[kept]),
    )


def length(x):
    return np.hypot.reduce(x, axis=-1, keepdims=True, initial=0)


def unit(x):
    return x / np.where(length(x) > 0, length(x), 1)


def clipped_examples(leaves, max_norm, axes, add):
    factors = max_norm / np.maximum(length(np.hstack(leaves)), max_norm)
    clipped = [(x * factors).sum(axis=0) if add else x * factors for x in leaves]
    return *clipped, np.ones(len(factors), bool)


def centred(x, centre, feature):
    return np.column_stack([unit(x) - centre, np.full(len(x), feature)])


def adam(w, mean, square, g, rate, correction, floor):
    mean, square = np.average([mean, g], 0, [1, 1]), np.average([square, g**2], 0, [99, 1])
    return w - rate * mean / ((square / correction) ** 0.5 + floor), mean, square


def scaled_residuals(rows, residuals, max_norm):
    """In floats, and in the units in which `max_norm` is 127² / ‖q‖."""
    limits = rows.weights * 127**2 / rows.norms
    return residuals * limits[:, None] / np.maximum(length(residuals), max_norm)


def softmax_residuals(rows, w, scale, max_norm):
    p = special.softmax(unit(rows.q.astype(float)) @ w.T * scale, axis=1)
    return scaled_residuals(rows, p - np.eye(len(w))[rows.labels], max_norm)


def sigmoid_residuals(rows, w, scale, max_norm, offsets):
    p = special.expit(unit(rows.q.astype(float)) @ w.T * scale + offsets)
    return scaled_residuals(rows, p - rows.labels, max_norm)


def network_output(x, network, use_skip):
    def affine(h, layer):
        return np.einsum("ni,oi->no", h, layer.weight) + layer.bias

    h = affine(x, network.proj_up)
    for first, norm, second in network.blocks:
        u = affine(h, first)
        u = (u - u.mean(1, keepdims=True)) / np.sqrt(u.var(1, keepdims=True) + 1e-5)
        u = u * norm.weight + norm.bias
        h = h + affine(u * special.ndtr(u), second)
    return affine(h, network.proj_down) + use_skip * x


def logistic_hessians(x, labels, weights, w, first, alpha):
    importance = np.where(labels[:, None] == first + np.arange(len(w)), 1, alpha)
    slopes = 0.25 / np.cosh((x @ w.T - 2) / 2) ** 2
    return np.einsum("n,nk,ni,nj->kij", weights, importance * slopes, x, x)


def preconditioned(gradient, directions, inverse, uncoupled, leakage, basis, within, beyond, l2):
    """With whole matrices: P (Uᵀ H U + Eᵀ D E) P + (I − P)/λ, where P centres the classes."""
    classes, width = gradient.shape
    eye = np.eye(gradient.size)
    centre = np.kron(np.eye(classes) - 1 / classes, np.eye(width))
    leading = linalg.block_diag(*directions)
    eliminate = eye - linalg.block_diag(*leakage).T @ leading
    outside = np.eye(width) - basis @ basis.T
    pairs = zip(within, beyond, strict=True)
    rest = linalg.block_diag(*(basis @ np.diag(a) @ basis.T + b * outside for a, b in pairs))
    coupled = directions.shape[1] - uncoupled.shape[1]
    first, later = (linalg.block_diag(*part) for part in np.split(directions, [coupled], axis=1))
    matrix = first.T @ inverse @ first + later.T @ np.diag(uncoupled.ravel()) @ later
    matrix += eliminate.T @ rest @ eliminate
    return ((centre @ matrix @ centre + (eye - centre) / l2) @ gradient.ravel()).reshape(-1, width)


def ridge_solutions(matrices, vectors, ridge):
    return np.einsum(
        "...ij,...j", np.linalg.pinv(matrices + ridge * np.eye(vectors.shape[-1])), vectors
    )


def nearest_psd(square):
    """The mean of a symmetric matrix and its absolute value, from the polar decomposition."""
    return np.array([(m + linalg.polar(m)[1]) / 2 for m in (square + square.mT) / 2])


# Each says the same as its kernel in other terms, and calls nothing of refimpl's.
DEFINITIONS = {
    "accumulate": lambda total, times, statistic, *args: total + times * statistic(*args),
    "adam_step": adam,
    "centred_unit_rows": lambda *args: unit(centred(*args)),
    "clip_examples": clipped_examples,
    "clamp_eigenvalues": nearest_psd,
    "class_coupling": lambda x, p, u: np.einsum(
        "jn,kn,jan,kbn->jakb", p, p, u @ x.T, u @ x.T
    ).reshape(-1, u.shape[0] * u.shape[1]),
    "class_curvature_products": lambda x, p, u: u @ np.einsum("kn,ni,nj->kij", p - p * p, x, x),
    "class_grams": lambda x, labels, weights, first, count: np.array(
        [x.T @ np.diag(weights * (labels == k)) @ x for k in range(first, first + count)]
    ),
    "clipped_gradient_sum": lambda rows, *args: softmax_residuals(rows, *args).T @ rows.q,
    "sigmoid_residuals": sigmoid_residuals,
    "softmax_residuals": softmax_residuals,
    "encode_rows": network_output,
    "gram": lambda x, labels, weights: x.T @ np.diag(weights) @ x,
    "integer_gram": lambda g: g.T.astype(int) @ g,
    "integer_product": lambda a, b: a.astype(int) @ b,
    "logistic_hessians": logistic_hessians,
    "momentum_step": lambda w, v, g, rate: (w - rate * (v := g + 0.3 * (v - g)), v),
    "newton_step": ridge_solutions,
    "noisy_value": lambda total, noise, unit, like: unit * total + unit * noise,
    "operand": lambda x: x,
    "precondition": preconditioned,
    "preconditioned_step": lambda w, g, v, rates: w - g @ v @ np.diag(rates) @ v.T,
    "round_rows": lambda x, labels, weights, centre, feature, _: (
        127 * unit(rows := centred(x, centre, feature)),
        length(rows)[:, 0],
        np.full(len(x), 127),
        weights,
    ),
    "round_weights": lambda w, factor: (127 * w / abs(w).max(), factor * abs(w).max() / 127),
    "row_norms": lambda x: length(x)[:, 0],
    "settled": lambda x: x,
    "square_sums": lambda x, axes: length(x.reshape(*x.shape[:axes], -1))[..., 0] ** 2,
    "softmax_change": lambda p, rates, step: special.softmax(np.log(p) + step * rates, 0) - p,
    "softmax_nudge": lambda p, rates, step: special.softmax(np.log(p) + step * rates, 0) - p,
    "softmax_curvature": lambda p, rates: sum(
        r @ (np.diag(q) - np.outer(q, q)) @ r for q, r in zip(p.T, rates.T, strict=True)
    ),
    "softmax_probabilities": lambda logits: special.softmax(logits, axis=0),
    "solve_ridge": ridge_solutions,
    "symmetric_inverse": np.linalg.pinv,
    "unit_offsets": lambda x, centre: unit(x) - centre,
    "unit_rows": unit,
}
# A definition does not round to integers.
UNROUNDED = dict.fromkeys(["clipped_gradient_sum", "round_rows", "round_weights"], 0.03)
UNROUNDED |= {"preconditioned_step": 1e-3, "sigmoid_residuals": 0.03, "softmax_residuals": 0.03}


@pytest.mark.parametrize("name", sorted(KERNELS))
@settings(max_examples=settings.default.max_examples // 8)
@given(seed=st.integers(0, 2**32))
def test_a_reference_body_matches_its_definition(name, seed):
    given_ = arguments(150, 12, 11, seed)[name]
    expected = DEFINITIONS[name](*given_)
    result = parts(name, KERNELS[name](*each_array(np.copy, given_)))
    for found, wanted in zip(result, parts(None, expected), strict=True):
        assert np.shape(found) == np.shape(wanted)
        tolerance = UNROUNDED.get(name, 1e-9) * np.max(np.abs(wanted))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)
