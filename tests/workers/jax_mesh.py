"""Tests that need four devices. `tests/backends/jax/test_mesh.py` runs them.

What a mesh gives is compared with what NumPy gives from the same seed.
"""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import refimpl

MESH = jax.make_mesh((2, 2), ("a", "b"))
SPLIT, BY_ROWS, REPLICATED = ("a", "b"), ("a",), ()

rng = np.random.default_rng(0)
Y = np.arange(8) % 3
X = (rng.normal(size=(3, 4))[Y] + rng.normal(size=(8, 4))).astype(np.float32)
STACK = rng.normal(size=(2, 4, 4)).astype(np.float32)
MASK = np.arange(8) % 3 > 0
ENCODER = refimpl.PrivacyEncoder(4, 8, n_layers=1, seed=0, identity_init=False)


@pytest.fixture(autouse=True, params=["no mesh set", "mesh set"])
def _context(request):
    with jax.set_mesh(MESH) if request.param == "mesh set" else nullcontext():
        yield


def put(values, axes=SPLIT):
    return jax.device_put(values, NamedSharding(MESH, P(*axes[: values.ndim])))


def assert_matches(found, expected, axes, atol=1e-5):
    """On every device, so that replicas must agree too."""
    assert found.sharding.is_equivalent_to(put(expected, axes).sharding, found.ndim)
    assert found.sharding.mesh == MESH  # its axes are still explicit
    for shard in found.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], atol=atol)


def private(**settings):
    return refimpl.PrivateClassifier(
        8, classes=range(3), method="adam", steps=1, random_state=0, **settings
    )


@pytest.fixture(scope="module")
def model():
    return private().fit(X, Y)


def layer_on_numpy(put):
    with refimpl.use_backend("numpy"):
        return refimpl.NoiseLayer(1, 1, seed=0)(put(X), put(MASK))


def sanitized(put):
    sanitizer = refimpl.Sanitizer(1, s1=1, s2=1, random_seed=0)
    return sanitizer.apply_noise((put(STACK), put(STACK[:, 0])))


MECHANISMS = {
    "clip": lambda put: refimpl.clip(put(X)),
    "noisy": lambda put: refimpl.noisy(put(X), 1, refimpl.NoiseKey(0)),
    "sanitizer": sanitized,
    "layer": lambda put: refimpl.NoiseLayer(1, 1, ENCODER, seed=0)(put(X), put(MASK)),
    "layer on NumPy": layer_on_numpy,
    "encoder": lambda put: ENCODER(put(STACK)),
}


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_result_is_sharded_as_the_input(name):
    found, expected = (jax.tree.leaves(MECHANISMS[name](place)) for place in (put, np.asarray))
    for pair in zip(found, expected, strict=True):
        assert_matches(*pair, SPLIT, atol=1e-4)


@pytest.mark.parametrize("function", [refimpl.clip, ENCODER], ids=["clip", "encoder"])
def test_a_traced_result_is_sharded_as_the_input(function):
    axes = (None, "a", "b")  # which no reshape to rows can keep
    assert_matches(jax.jit(function)(put(STACK, axes)), function(STACK), axes)


def test_the_encoder_can_be_mapped_over_a_split_axis():
    axes = ("a", None, "b")
    assert_matches(jax.jit(jax.vmap(ENCODER))(put(STACK, axes)), ENCODER(STACK), axes)


@pytest.mark.parametrize("axes", [REPLICATED, BY_ROWS], ids=["whole", "in part"])
def test_replicas_share_one_draw(axes):
    """With a draw each, their mean would have less noise than was paid for."""
    zeros = put(np.zeros_like(X), axes)
    for noised in (refimpl.noisy(zeros, 1, refimpl.NoiseKey()), refimpl.NoiseLayer(1, None)(zeros)):
        values = np.asarray(noised)
        assert len(np.unique(values)) == values.size
        assert_matches(noised, values, axes, atol=0)


def test_jitted_probabilities_are_sharded_as_the_rows(model):
    assert_matches(jax.jit(model.predict_proba)(put(X)), model.predict_proba(X), BY_ROWS)


def test_batches_are_predicted_and_scored(model):
    batches = [put(X[:4]), put(X[4:])]
    assert_matches(model.predict_proba(batches), model.predict_proba(X), BY_ROWS)
    assert model.score(batches, put(Y), put(Y + 1)) == pytest.approx(model.score(X, Y, Y + 1))


def test_a_last_batch_may_be_too_short_to_split(model):
    batches = [put(X[:4]), put(X[4:7], REPLICATED)]
    assert_matches(model.predict(batches), model.predict(X[:7]), REPLICATED)


def test_a_bad_row_of_a_batch_is_numbered_from_the_first_batch():
    wide = np.tile(X, 32)  # a narrow row may have empty cells
    model = refimpl.PrivateClassifier(classes=range(3), method="adam", steps=1).fit(wide, Y)
    bad = wide[4:].copy()
    bad[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 7 of X has a NaN"):
        model.predict([put(wide[:4]), put(bad)])


def test_a_fit_on_batches_gives_replicated_weights(model):
    fitted = private().fit([put(X[:4]), put(X[4:])], put(Y))
    assert_matches(fitted.coef_, model.coef_, REPLICATED, atol=1e-3 * abs(model.coef_).max())


@pytest.mark.usefixtures("device_code")
def test_a_removable_model_keeps_replicated_weights():
    def fit(*columns):
        settings = {"l2_reg": 0.1, "classes": range(3), "random_state": 0}
        return refimpl.RemovableClassifier("squared", **settings).fit(*columns)

    found, expected = fit(put(X), put(Y)), fit(X, Y)
    for ids in ([], [1]):
        found.forget(ids)
        expected.forget(ids)
        assert_matches(found.coef_, expected.coef_, REPLICATED)
        assert_matches(found.intercept_, expected.intercept_, REPLICATED)
    assert found.verify()
    assert_matches(found.predict_proba(put(X)), expected.predict_proba(X), BY_ROWS)
