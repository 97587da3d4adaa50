import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refimpl import clip, clip_rows, clipped_sum
from tests.mechanisms.derivatives import BOUND, BY_BOUND, BY_ROWS, CLIPPED, ROWS, WEIGHTS

jax = pytest.importorskip("jax")
jnp, jit, vmap = jax.numpy, jax.jit, jax.vmap


def scanned(x, bound):
    return jax.lax.scan(lambda total, row: (total + clip(row, bound), None), jnp.zeros(3), x)[0]


def of_a_tree(x, bound):
    return jnp.hstack(clipped_sum((x[:, :2], x[:, 2]), bound))


SUMS = {
    "clip_rows": lambda x, bound: clip_rows(x, bound).sum(0),
    "tree": of_a_tree,
    "vmap of jit": lambda x, bound: vmap(jit(clip), (0, None))(x, bound).sum(0),
    "mapped bound": lambda x, bound: vmap(jit(of_a_tree), (None, 0))(x, jnp.full(2, bound))[1],
    "scan": scanned,
    "checkpoint": jax.checkpoint(of_a_tree),
}


@pytest.mark.thorough(name=["mapped bound", "checkpoint"])
@pytest.mark.parametrize("name", SUMS)
def test_a_compiled_call_has_the_right_derivatives(name):
    loss = jit(lambda x, bound: SUMS[name](x, bound) @ WEIGHTS)
    value, (by_rows, by_bound) = jax.value_and_grad(loss, (0, 1))(ROWS, BOUND)
    np.testing.assert_allclose(value, CLIPPED.sum(0) @ WEIGHTS, rtol=1e-5)
    np.testing.assert_allclose(by_rows, BY_ROWS, rtol=1e-5)
    np.testing.assert_allclose(by_bound, BY_BOUND, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("function", [clip_rows, clip, clipped_sum])
def test_second_derivatives_match_differences_in_both_modes(function):
    from jax.test_util import check_grads

    with jax.enable_x64(True):
        x = jnp.array([[3, -4, 1], [0, 0, 0], [0.1, 0.2, 0]], jnp.float64)
        check_grads(jit(function), (x, jnp.float64(BOUND)), order=2)


def test_a_constant_bound_is_not_rounded_to_float32():
    """0.1 rounds up, so this row is too long."""
    x = jnp.array([[0.1]])
    for function in (lambda x: clip_rows(x, 0.1), vmap(jit(lambda x: clip_rows(x, 0.1)))):
        assert 0.0999999 < function(x).item() <= 0.1
    assert abs(jax.grad(jit(lambda x: clip(x, 0.1)))(0.1)) < 1e-6


def test_a_traced_bound_that_is_not_positive_and_finite_gives_zeros():
    bounds = jnp.array([BOUND, 0, -1, jnp.inf, jnp.nan])
    rows, sums = jit(vmap(lambda bound: (clip_rows(ROWS, bound), clipped_sum(ROWS, bound))))(bounds)
    np.testing.assert_allclose(rows[0], CLIPPED, rtol=1e-6)
    assert not rows[1:].any()
    assert not sums[1:].any()


def test_the_compiler_measures_the_values_that_it_scales():
    """These rows are zero, or huge if a fused multiply-add computes them."""
    u, v = np.float32(np.random.default_rng(0).normal(size=(2, 7)) * 1e6)
    rounded = np.broadcast_to(u * v, (32, 7))
    for function, most in ((clip_rows, 1), (clipped_sum, 32.001)):
        step = jit(lambda u, v, rounded, f=function: f(u * v - rounded, 1.0))
        optimised = step.lower(u, v, rounded).compile({"xla_backend_optimization_level": 3})
        assert np.linalg.norm(np.float64(optimised(u, v, rounded)), axis=-1).max() <= most


@pytest.mark.thorough
def test_clipping_on_two_devices():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    result = subprocess.run(
        [sys.executable, "-m", "tests.workers.jax_clipping"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def layer_gradients(x, errors):
    """Each example's, for a linear layer whose output has these errors."""
    weights = {"w": jnp.zeros((x.shape[-1], errors.shape[-1])), "b": jnp.zeros(errors.shape[-1])}
    loss = jax.grad(lambda p, x, e: ((x @ p["w"] + p["b"]) * e).sum())
    return vmap(loss, (None, 0, 0))(weights, x, errors)


@jit
def layer_sum(x, errors):
    return clipped_sum(layer_gradients(x, errors), 1.0)


@pytest.mark.thorough(tokens=[(2,)])
@pytest.mark.parametrize("tokens", [(), (2,)])
def test_a_linear_layers_gradients_are_built_only_if_they_are_sums(tokens):
    rng = np.random.default_rng(0)
    x, errors = (np.float32(rng.normal(0, 0.2, (600, *tokens, n))) for n in (7, 5))
    assert ("[600,7,5]" in layer_sum.lower(x, errors).as_text("hlo")) == bool(tokens)
    gradients = jax.tree.map(np.float64, jit(layer_gradients)(x[1:], errors[1:]))
    x[0], errors[0] = np.inf, 0  # which is dropped
    for name, total in clipped_sum(gradients, 1.0).items():
        np.testing.assert_allclose(layer_sum(x, errors)[name], total, 1e-5, 1e-5)


def test_gradients_that_are_not_built_keep_the_bound():
    for size, other in ((1e30, 1e-40), (3e38, 1e-38), (1e-38, 3e38), (3e38, 3e38), (1e19, 1e19)):
        sums = layer_sum(jnp.full((1, 3), size), jnp.full((1, 2), other))
        assert sum((np.float64(total) ** 2).sum() for total in sums.values()) <= 1


@pytest.mark.thorough
def test_gradients_that_are_not_built_have_their_derivatives():
    x, errors = jnp.float32([[1, 2, 3]]), jnp.float32([[0.5, -1]])
    built = jax.grad(lambda x: clipped_sum(layer_gradients(x, errors), 1.0)["w"][0, 0])(x)
    found = vmap(jax.grad(lambda x: layer_sum(x, errors)["w"][0, 0]))(x[None])
    np.testing.assert_allclose(found[0], built, atol=1e-6)
