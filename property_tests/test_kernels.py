"""Every kernel against its reference body in float64, and that body against its definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special

from refimpl.algorithms.rounding import described, round_rows
from refimpl.dispatch import KERNELS, backend_of
from refimpl.encoder.folding import folded
from refimpl.encoder.network import Block, Layer, Network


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
    narrow = centre.astype(np.float32), 0.1
    whitener = np.round(3800 * np.linalg.qr(rng.normal(size=(width + 1,) * 2))[0])
    rounded = described(*round_rows(x, *narrow, None), block[1], block[2] > 0)
    bytes_ = rng.integers(-127, 128, (classes, width + 1), np.int8)
    logits = bytes_.astype(np.int32) @ rounded.q.T, rounded, np.full(1, 0.01, np.float32)
    several = rounded._replace(labels=rng.integers(2, size=(rows, classes), dtype=np.int8))
    sigmoids = logits[0], several, logits[2], 0.7, w[:, 0].astype(np.float32)
    far = x * rng.choice([1, 1e-30, 1e30], (rows, 1))
    return {
        "digits": (rounded.q.T, rng.integers(129, size=rows, dtype=np.int32)),
        "eigh": (square[0] + square[0].T + 9 * np.diag(np.arange(width)),),
        "integer_gram": (rounded.q, block[2] > 0),
        "integer_product": (rounded.q, bytes_.T),
        "overconfidence": logits,
        "pair_products": (rounded.q if seed & 1 else np.asfortranarray(rounded.q),),
        "person_squares": (rounded.q.T, pair_products(rounded.q, min(rows, 7)).astype(np.int32)),
        "product": (w, x.T),
        "rescaled": (rounded.q, rng.integers(2**15 + 1, size=rows, dtype=np.int32), rounded.phases),
        "residuals": sigmoids if seed & 1 else (*logits, 0.7, None),
        "round_rows": (far, *narrow, whitener.astype(np.float32) if seed & 1 else None),
        "row_norms": (x,),
        "square_norms": (rounded.q if seed & 1 else rounded.q.T,),
        "encode_rows": (x, folded(network) if seed & 8 else network, bool(seed & 4)),
        "clamp_eigenvalues": (square,),
        "clip_examples": ((x, p.T), 0.7, 1, bool(seed & 1)),
        "class_coupling": (x, p, directions),
        "class_curvature_products": (x, p, directions),
        "gram": (x, block[2]),
        "newton_step": (symmetric[0], w, 0.5),
        "precondition": (w, directions, *leading, leakage, *rest, 0.5),
        "softmax_change": (p, rates, 0.3),
        "softmax_curvature": (p, rates),
        "softmax_nudge": (p, rates, 0.003),
        "softmax_probabilities": (30 * rates,),
        "solve_ridge": (symmetric, w, 0.5),
        "square_sums": (directions, 1 + seed % 2),
        "symmetric_inverse": (symmetric,),
        "unit_rows": (x,),
    }


# In float32 a value that is near a tie may round to the next integer.
ROUNDED = dict.fromkeys(["overconfidence", "residuals", "round_rows"], 0.03) | {"eigh": 1e-4}


def constants(name, rows):
    return {"seats": min(rows, 7)} if name == "pair_products" else {}


def parts(name, result):
    if name == "eigh":  # a vector's sign is free
        return result[0], abs(result[1])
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
        result = backend.kernels.get(name, KERNELS[name])(*native, **constants(name, shape[0]))
    expected = KERNELS[name](*each_array(np.copy, given_), **constants(name, shape[0]))
    for found, wanted in zip(parts(name, result), parts(name, expected), strict=True):
        assert tuple(found.shape) == wanted.shape
        wanted_dtype = wanted.dtype.name if name != "square_sums" else "kept"
        dtype = {"float64": "float32", "kept": "float64"}.get(wanted_dtype, wanted_dtype)
        assert found.dtype == getattr(library.xp, dtype)
        tolerance = ROUNDED.get(name, 2e-5 * (wanted.dtype.kind == "f"))
        slack = name in ROUNDED and wanted.dtype.kind == "i"
        np.testing.assert_allclose(
            library.host(found), wanted, atol=slack + tolerance * (1.0 + abs(wanted).max())
        )
    np.testing.assert_equal(
        each_array(library.host, native), each_array(lambda a: a.astype(np.float32), given_)
    )


def length(x):
    return np.hypot.reduce(x, axis=-1, keepdims=True, initial=0)


def unit(x):
    return x / np.where(length(x) > 0, length(x), 1)


def clipped_examples(leaves, max_norm, axes, add):
    factors = max_norm / np.maximum(length(np.hstack(leaves)), max_norm)
    clipped = [(x * factors).sum(axis=0) if add else x * factors for x in leaves]
    return *clipped, np.ones(len(factors), bool)


def rounded_rows(x, centre, feature, whitener):
    rows = np.column_stack([unit(x) - centre, np.full(len(x), feature)])
    rows = rows if whitener is None else rows @ whitener
    return 127 * unit(rows), length(rows)[:, 0]


def residuals(products, rows, scale, max_norm, offsets):
    """In floats, and in the units in which `max_norm` is 127² / ‖q‖."""
    z = products.T * scale / length(rows.q.astype(float))
    if offsets is None:
        r = special.softmax(z, axis=1) - np.eye(len(products))[rows.labels]
    else:
        r = special.expit(z + offsets) - rows.labels
    return (r / np.maximum(length(r), max_norm)).T * np.sqrt(rows.limits)


def overconfidence(products, rows, scale):
    z = products * scale * rows.lengths / length(rows.q.astype(float))[:, 0]
    tops = [special.softmax(z * 2**i, axis=0).max(axis=0) for i in range(5)]
    return 127 * (np.array(tops) - (z.argmax(axis=0) == rows.labels))


def pair_products(v, seats):
    runs = v[: len(v) // seats * seats].astype(int).reshape(-1, seats, v.shape[1])
    return np.einsum("pid,pjd->pij", runs, runs)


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
    "clip_examples": clipped_examples,
    "clamp_eigenvalues": nearest_psd,
    "class_coupling": lambda x, p, u: np.einsum(
        "jn,kn,jan,kbn->jakb", p, p, u @ x.T, u @ x.T
    ).reshape(-1, u.shape[0] * u.shape[1]),
    "class_curvature_products": lambda x, p, u: u @ np.einsum("kn,ni,nj->kij", p - p * p, x, x),
    "digits": lambda r, multiples: np.vstack(np.divmod(r * multiples, 128)),
    "eigh": lambda matrix: parts("eigh", linalg.eigh(matrix, driver="ev")),
    "encode_rows": network_output,
    "gram": lambda x, weights: x.T @ np.diag(weights) @ x,
    "integer_gram": lambda g, kept: g[kept].T.astype(int) @ g[kept],
    "integer_product": lambda a, b: a.astype(int) @ b,
    "newton_step": ridge_solutions,
    "overconfidence": overconfidence,
    "pair_products": pair_products,
    "person_squares": lambda r, pairs: np.einsum(
        "pij,pij->p", pair_products(r.T, pairs.shape[1]), pairs
    ),
    "precondition": preconditioned,
    "product": lambda a, b: np.einsum("ik,kj", a, b),
    "rescaled": lambda q, factors, phases: q * factors[:, None] / 2**15,
    "residuals": residuals,
    "round_rows": rounded_rows,
    "row_norms": lambda x: length(x)[:, 0],
    "square_norms": lambda v: (v.astype(int) ** 2).sum(axis=1),
    "square_sums": lambda x, axes: length(x.reshape(*x.shape[:axes], -1))[..., 0] ** 2,
    "softmax_change": lambda p, rates, step: special.softmax(np.log(p) + step * rates, 0) - p,
    "softmax_nudge": lambda p, rates, step: special.softmax(np.log(p) + step * rates, 0) - p,
    "softmax_curvature": lambda p, rates: sum(
        r @ (np.diag(q) - np.outer(q, q)) @ r for q, r in zip(p.T, rates.T, strict=True)
    ),
    "softmax_probabilities": lambda logits: special.softmax(logits, axis=0),
    "solve_ridge": ridge_solutions,
    "symmetric_inverse": np.linalg.pinv,
    "unit_rows": unit,
}
# A definition does not round to integers.
UNROUNDED = dict.fromkeys(["overconfidence", "rescaled", "residuals", "round_rows"], 0.03)


@pytest.mark.parametrize("name", sorted(KERNELS))
@settings(max_examples=settings.default.max_examples // 8)
@given(seed=st.integers(0, 2**32))
def test_a_reference_body_matches_its_definition(name, seed):
    given_ = arguments(150, 12, 11, seed)[name]
    expected = DEFINITIONS[name](*given_, **constants(name, 150))
    result = parts(name, KERNELS[name](*each_array(np.copy, given_), **constants(name, 150)))
    for found, wanted in zip(result, parts(None, expected), strict=True):
        assert np.shape(found) == np.shape(wanted)
        tolerance = UNROUNDED.get(name, 1e-9) * np.max(np.abs(wanted))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)
