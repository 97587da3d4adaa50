import re
from unittest import mock

import numpy as np
import pytest

import refimpl
from property_tests.test_kernels import arguments
from refimpl import PrivateClassifier
from refimpl.data.rows import Rows
from refimpl.dispatch import KERNELS, load_backend
from refimpl.training import centring, gradient, spectrum, temperature
from refimpl.training.noise_source import NoiseSource

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
@pytest.mark.parametrize("mechanism", [refimpl.clip_rows, refimpl.project_psd])
def test_mechanisms_without_noise_can_be_traced(transform, mechanism):
    x = jnp.arange(18.0).reshape(2, 3, 3) - 5
    np.testing.assert_allclose(transform(mechanism)(x), mechanism(x), atol=1e-5)


def test_probabilities_can_be_traced_but_a_fit_cannot(blobs):
    x, y = blobs()
    model = PrivateClassifier(classes=range(3)).fit(x, y)
    np.testing.assert_allclose(jax.jit(model.predict_proba)(x), model.predict_proba(x), atol=1e-5)
    with pytest.raises(RuntimeError, match="tracer"):
        jax.jit(lambda x: model.fit(x, y).coef_)(x)


def test_a_traced_row_that_is_not_finite_becomes_zero():
    clipped = jax.jit(refimpl.clip_rows)(jnp.array([[jnp.nan, 1], [jnp.inf, 1], [0, 0.5]]))
    np.testing.assert_array_equal(clipped, [[0, 0], [0, 0], [0, 0.5]])


def lowered(function, platform, *arguments):
    """The StableHLO, with the default that a TPU has. Only arrays are traced."""
    leaves, tree = jax.tree.flatten(arguments)
    traced = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")]

    def call(*arrays):
        given = dict(zip(traced, arrays, strict=True))
        return function(*tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)]))

    with jax.default_matmul_precision("bfloat16"):
        exported = jax.export.export(jax.jit(call), platforms=[platform])
        return exported(*(jnp.asarray(leaves[i]) for i in traced)).mlir_module()


INT8_PRODUCT = r"\(tensor<\w*xi8>, tensor<\w*xi8>\) -> tensor<\w*xi32>"


def inexact_products(code):
    products = [line for line in code.splitlines() if "stablehlo.dot_general" in line]
    exact = r"precision = \[HIGHEST, HIGHEST\] : \(tensor<\w*f(32|64)>, tensor<\w*f(32|64)>\)"
    exact += f"|{INT8_PRODUCT}"
    return len(products), [line for line in products if not re.search(exact, line)]


WITHOUT_PRODUCTS = {
    *("centred_unit_rows", "row_norms", "square_sums", "unit_offsets", "unit_rows"),
    *("adam_step", "momentum_step", "noisy_value", "operand", "round_weights", "settled"),
    *("softmax_change", "softmax_curvature", "softmax_nudge", "softmax_probabilities"),
    *("newton_step", "solve_ridge"),
}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", sorted(KERNELS))
def test_every_kernel_lowers_with_full_precision_products(name, platform):
    backend = load_backend("jax")

    def as_a_fit_calls_it(*given):
        with backend.full_precision():
            return backend.kernels.get(name, KERNELS[name])(*given)

    # A tuned kernel must be exact by itself.
    body = backend.kernels.get(name, as_a_fit_calls_it)
    count, inexact = inexact_products(lowered(body, platform, *arguments(40, 6, 3, seed=1)[name]))
    assert not inexact
    assert count or name in WITHOUT_PRODUCTS


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_lowered_code_would_show_an_inexact_product(platform):
    given = arguments(40, 6, 3, seed=1)["preconditioned_step"]
    count, inexact = inexact_products(lowered(KERNELS["preconditioned_step"], platform, *given))
    assert count == len(inexact) == 2


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_fit_lowers_to_int8_products_and_no_float64(method, platform, blobs, monkeypatch):
    """Every program that a fit compiles is lowered again, for the other platform."""
    kernels, codes = load_backend("jax").kernels, {}

    def lowering(name, body):
        def call(*given):
            key = given[2] if name == "accumulate" else name
            if key not in codes and not load_backend("jax").tracing():
                codes[key] = ""
                codes[key] = lowered(body, platform, *given)
            return body(*given)

        return call

    for name, body in list(kernels.items()):
        monkeypatch.setitem(kernels, name, lowering(name, body))
    PrivateClassifier(30, classes=range(3), method=method, steps=1, backend="jax").fit(*blobs())
    assert [key for key, code in codes.items() if "f64" in code] == []
    expected = {centring.clipped_offset_sum: 0, temperature.overconfidence: 1}
    if method not in ("newton", "least_squares"):
        expected[gradient.clipped_gradient_sum] = 2
    if method in ("auto", "feature_covariance"):
        expected[spectrum.rounded_gram] = 1
    for statistic, count in expected.items():
        products = re.findall("stablehlo.dot_general.*", codes[statistic])
        assert [bool(re.search(INT8_PRODUCT, line)) for line in products] == [True] * count


@pytest.mark.parametrize("name", ["auto", "adam", "feature_covariance"])
def test_a_step_uploads_one_array_and_reads_none(name, blobs, monkeypatch):
    """On a CPU the guard sees no read, since none is a copy. So reads are counted as well."""
    backend, publish = load_backend("jax"), NoiseSource.publish_exact
    uploads = mock.Mock(wraps=backend.placement.upload)
    reads = mock.Mock(wraps=type(jnp.zeros(1))._value.fget)
    monkeypatch.setattr(backend.placement, "upload", uploads)
    monkeypatch.setattr(type(jnp.zeros(1)), "_value", property(reads))
    for module in ("data.blocks", "data.rows", "training.noise_source"):
        monkeypatch.setattr(
            f"refimpl.{module}.to_host",
            lambda x: (reads(jnp.asarray(x)), np.asarray(x))[1],
        )
    counts = []

    def guarded(noise_source, release, *rest):
        if release != "gradient":
            return publish(noise_source, release, *rest)
        counts.append((uploads.call_count, reads.call_count))
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            return publish(noise_source, release, *rest)

    monkeypatch.setattr(NoiseSource, "publish_exact", guarded)
    PrivateClassifier(classes=range(3), method=name, steps=4, backend="jax").fit([blobs()])
    assert np.diff(counts[1:], axis=0).tolist() == [[1, 0]] * 2


@pytest.mark.parametrize("name", ["newton", "least_squares"])
def test_a_fit_takes_every_float_sum_at_full_precision(name, blobs, monkeypatch):
    """Also the statistics that are no kernel."""
    seen, join = set(), Rows._joined

    def spy(self, *given):
        seen.add(jax.config.jax_default_matmul_precision)
        return join(self, *given)

    monkeypatch.setattr(Rows, "_joined", spy)
    with jax.default_matmul_precision("bfloat16"):
        PrivateClassifier(classes=range(3), method=name, steps=1, backend="jax").fit(*blobs())
    assert seen == {"highest"}


# The quick tier lowers these methods' kernels above.
@pytest.mark.thorough(method=["adam", "feature_covariance", "least_squares"])
def test_nothing_that_a_fit_compiles_holds_a_float64(method, blobs, tmp_path):
    x, y = blobs(width=13)
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        model = PrivateClassifier(30, classes=range(3), method=method, steps=1)
        model.fit(jnp.asarray(x), y, groups=np.arange(len(y)) % 400)
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert any("accumulate" in name for name in programs)
    assert [name for name, code in programs.items() if re.search(r"[<x]f64>", code)] == []


def test_a_fit_leaves_the_settings_as_it_found_them(blobs):
    x, y = blobs()
    with jax.default_matmul_precision("bfloat16"):
        PrivateClassifier(classes=range(3)).fit(jnp.asarray(x), jnp.asarray(y))
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    assert not jax.config.jax_enable_x64


def test_labels_and_groups_beyond_int32_are_not_narrowed(blobs):
    x, y = blobs()
    wide = y * 2**32 + 5
    model = PrivateClassifier(8, classes=np.unique(wide))
    model.fit(jnp.asarray(x), wide, groups=np.arange(len(x)) * 2**32)
    assert np.mean(model.predict(jnp.asarray(x)) == wide) > 0.9


def test_a_settled_value_is_computed_once():
    """Else a bound could be checked on one copy, and another be added that rounded otherwise."""

    def roundings(settle):
        def checked(x):
            rounded = settle(jnp.round(x * 3 + 1))
            return rounded * (jnp.sum(rounded**2, axis=1, keepdims=True) <= 9)

        program = jax.jit(checked).lower(jnp.ones((1024, 384))).compile().as_text()
        return program.count(" round-nearest-even(")

    assert roundings(load_backend("jax").kernels["settled"]) == 1 < roundings(lambda x: x)
