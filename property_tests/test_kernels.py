"""Each kernel on each backend, against a definition in float64 that calls nothing of refimpl's.

`encode_rows` and `minimise` are held to theirs in test_encoder.py and test_removal.py.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special

from refimpl.algorithms import rounding
from refimpl.dispatch import computing
from refimpl.linear import algebra
from refimpl.mechanisms import exact_sum, scaling


def each_array(function, value):
    if not isinstance(value, tuple):
        return function(value) if getattr(value, "ndim", 0) else value
    parts = [each_array(function, part) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def arguments(rows, width, classes, seed):
    """For each case. The shapes do not depend on the seed, so JAX compiles each case once."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width))
    x *= rng.choice([0, 0.5, 1], (rows, 1)) / np.linalg.norm(x, axis=1, keepdims=True)
    y, kept = rng.integers(classes, size=rows, dtype=np.int32), rng.random(rows) < 0.7
    far, w = x * rng.choice([1, 1e-30, 1e30], (rows, 1)), rng.normal(size=(classes, width))
    frame = np.float32(rng.normal(size=width) / width), 0.1
    whitener = np.round(3800 * np.linalg.qr(rng.normal(size=(width + 1,) * 2))[0])
    rounded = rounding.described(*rounding.round_rows(x, *frame, None), y, kept)
    several = rounded._replace(labels=rng.integers(2, size=(rows, classes), dtype=np.int8))
    q, bytes_ = rounded.q, rng.integers(-127, 128, (classes, width + 1), np.int8)
    products, scale = bytes_.astype(np.int32) @ q.T, np.full(1, 0.01, np.float32)
    r = rng.integers(-30, 31, (classes, rows), np.int8)
    square = rng.normal(size=(classes, width, width))
    # Well conditioned, and positive definite or not.
    signs = rng.choice([1, rng.choice([-1, 1])], (classes, 1, 1))
    symmetric = (square @ square.mT / width + 2 * np.eye(width)) * signs
    return {
        "round_rows": (far, *frame, None),
        "round_rows, whitened": (far, *frame, np.float32(whitener)),
        "rescaled": (q, rng.integers(2**15 + 1, size=rows, dtype=np.int32), rounded.phases),
        "residuals": (products, rounded, scale, 0.7, None),
        "residuals, with offsets": (products, rounded, scale, 0.7, np.float32(w[:, 0])),
        "residuals, of sigmoids": (products, several, scale, 0.7, np.float32(w[:, 0])),
        "integer_product": (r, q, kept),
        "pair_products": (q if seed & 1 else np.asfortranarray(q),),
        "person_squares": (r, np.int32(pair_products(q))),
        "solve_psd": (symmetric, square[:, :2], 0.5),
        "eigh": (square[0] + square[0].T + 9 * np.diag(np.arange(width)),),
        "product": (w, x.T),
        "clip_examples": ((x, rng.random((rows, 2))), 0.7, 1, False),
    }


def length(x):
    return np.hypot.reduce(x, axis=-1, keepdims=True, initial=0)


def unit(x):
    return x / np.where(length(x) > 0, length(x), 1)


def round_rows(x, centre, feature, whitener):
    rows = np.column_stack([unit(x) - centre, np.full(len(x), feature)])
    rows = rows if whitener is None else rows @ whitener
    return 127 * unit(rows), length(rows)[:, 0]


def residuals(products, rows, scale, max_norm, offsets):
    """In the units in which `max_norm` is 127² / ‖q‖."""
    z = products.T * scale / length(rows.q.astype(float))
    z += 0 if offsets is None else offsets
    if rows.labels.ndim == 1:
        r = special.softmax(z, axis=1) - np.eye(len(products))[rows.labels]
    else:
        r = special.expit(z) - rows.labels
    return (r / np.maximum(length(r), max_norm)).T * np.sqrt(rows.limits)


def pair_products(v):
    seats = min(len(v), 7)
    runs = v[: len(v) // seats * seats].astype(int).reshape(-1, seats, v.shape[1])
    return np.einsum("pid,pjd->pij", runs, runs)


def clip_examples(leaves, max_norm, axes, add):
    factors = max_norm / np.maximum(length(np.hstack(leaves)), max_norm)
    return *(x * factors for x in leaves), np.ones(len(factors), bool)


def unsigned(values, vectors):
    """An eigenvector's sign is free."""
    return values, abs(vectors)


# The kernel, its definition, the dtypes of its results, and the error over the largest entry.
# A definition does not round to integers.
KERNELS = {
    "round_rows": (rounding.round_rows, round_rows, "int8 float32", 0.005),
    "rescaled": (rounding.rescaled, lambda q, by, _: q * by[:, None] / 2**15, "int8", 0),
    "residuals": (rounding.residuals, residuals, "int8", 0.025),
    "integer_product": (
        exact_sum.integer_product,
        lambda a, b, kept: a[:, kept].astype(int) @ b[kept],
        "int32",
        0,
    ),
    "pair_products": (
        lambda v: exact_sum.pair_products(v, seats=min(v.shape[0], 7)),
        pair_products,
        "int32",
        0,
    ),
    "person_squares": (
        exact_sum.person_squares,
        lambda r, pairs: np.einsum("pij,pij->p", pair_products(r.T), pairs),
        "int64",
        0,
    ),
    "solve_psd": (
        algebra.solve_psd,
        lambda m, rows, ridge: rows @ np.linalg.pinv(m + ridge * np.eye(m.shape[-1])),
        "float32",
        2e-5,
    ),
    "eigh": (
        lambda m: unsigned(*algebra.eigh(m)),
        lambda m: unsigned(*linalg.eigh(m, driver="ev")),
        "float32 float32",
        2e-4,
    ),
    "product": (algebra.product, lambda a, b: np.einsum("ik,kj", a, b), "float32", 2e-5),
    "clip_examples": (scaling.clip_examples, clip_examples, "float32 float32 bool", 2e-5),
}
CASES = [*KERNELS, "round_rows, whitened", "residuals, with offsets", "residuals, of sigmoids"]


def kernel_of(case):
    return KERNELS[case.partition(",")[0]]


def parts(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", [(150, 19, 11), (1, 1, 2)], ids=["ragged", "least"])
@pytest.mark.thorough(library=["jax cpu"], shape=[(1, 1, 2)])
@settings(max_examples=settings.default.max_examples // 8)
@given(seed=st.integers(0, 2**32))
def test_a_kernel_matches_its_definition_and_keeps_its_input(library, case, shape, seed):
    (kernel, definition, dtypes, error), given_ = kernel_of(case), arguments(*shape, seed)[case]
    native = each_array(
        lambda a: library.array(a, a.dtype.name.replace("float64", "float32")), given_
    )
    with computing(library.array([0])):
        results = parts(kernel(*native))
    expected = parts(definition(*given_))
    for found, wanted, dtype in zip(results, expected, dtypes.split(), strict=True):
        assert (tuple(found.shape), found.dtype) == (wanted.shape, getattr(library.xp, dtype))
        tolerance = (dtype == "int8") + error * (1.0 + abs(wanted).max())
        np.testing.assert_allclose(library.host(found), wanted, rtol=0, atol=tolerance)
    np.testing.assert_equal(
        each_array(library.host, native), each_array(lambda a: a.astype(np.float32), given_)
    )
