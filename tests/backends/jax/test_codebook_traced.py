import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refimpl

jax = pytest.importorskip("jax")
jnp = jax.numpy
PUBLIC = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")


def fitted(epsilon=2.0, **arguments):
    return refimpl.CodebookNoise(epsilon, size=30, **arguments).fit(PUBLIC)


def test_each_run_and_each_mapped_element_draws_afresh():
    noise, x = fitted(seed=0), jnp.asarray(PUBLIC)
    assert noise.n_nearest > 1
    compiled = jax.jit(noise)
    first = compiled(x)
    assert (first == fitted(seed=0)(PUBLIC)).all()
    unmapped = jax.jit(jax.vmap(lambda _: noise(x)))(jnp.arange(2))
    mapped = jax.vmap(compiled)(jnp.stack([x, x]))
    outputs = [np.asarray(each) for each in (first, compiled(x), *unmapped, *mapped)]
    assert len({each.tobytes() for each in outputs}) == 6
    assert np.isin(outputs, noise.codewords_).all()


def test_no_gradient_reaches_the_input():
    noise, x = fitted(40.0), jnp.asarray(PUBLIC)
    assert not jax.grad(jax.jit(lambda x: (noise(x) ** 2).sum()))(x).any()


def test_a_compiled_call_sends_nothing_for_a_bad_row_or_at_an_old_epsilon():
    noise = fitted(40.0)
    compiled, x = jax.jit(noise), jnp.asarray(PUBLIC[:2]).at[1, 3].set(jnp.inf)
    assert np.isnan(compiled(x)).tolist() == [[False] * 4, [True] * 4]
    noise.epsilon = 1.0
    with pytest.raises(Exception, match="when this function was compiled"):
        compiled(x).block_until_ready()
    with pytest.raises(RuntimeError, match="cannot run under jit"):
        jax.jit(noise.choose)(x)


@pytest.mark.thorough
def test_on_a_mesh_the_sharding_is_kept_and_copies_share_a_draw():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    worker = Path(__file__).parents[2] / "workers/jax_codebook.py"
    subprocess.run([sys.executable, worker], env=os.environ | flags, check=True, timeout=600)
