"""What a removal asks of a TPU, read from every program that JAX compiles for it."""

import re

import numpy as np
import pytest

from refimpl import RemovableClassifier
from refimpl.dispatch import KERNELS, load_backend

jax = pytest.importorskip("jax")

from jax._src.interpreters import mlir  # noqa: E402
from jax.extend.core import jaxpr_as_fun  # noqa: E402

# Part of the key of JAX's caches, so nothing that another test compiled goes unseen.
RECORDING = jax.make_user_context()


@pytest.fixture(autouse=True)
def quick_compiles():
    """Each of some hundred small programs runs only a few times."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def lowered_for_tpu(work):
    """The StableHLO of all that `work` runs, single operations included."""
    programs, lower = [], mlir.lower_jaxpr_to_module

    def record(name, program, **settings):
        programs.append(program)
        return lower(name, program, **settings)

    with pytest.MonkeyPatch.context() as patch, RECORDING(object()):
        patch.setattr(mlir, "lower_jaxpr_to_module", record)
        work()

    def run_all(inputs):
        return [jaxpr_as_fun(p)(*given) for p, given in zip(programs, inputs, strict=True)]

    inputs = [[jax.ShapeDtypeStruct(a.shape, a.dtype) for a in p.in_avals] for p in programs]
    with jax.enable_x64(True):
        return jax.jit(run_all).trace(inputs).lower(lowering_platforms=("tpu",)).as_text()


def factorisations(code):
    return set(re.findall(r"(?:@|stablehlo\.)(LuDecomposition|cholesky)\b.*xf64>", code))


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.usefixtures("device_code")
def test_fit_forget_and_verify_need_no_lu(blobs, loss):
    """A TPU has LU in float32 alone. A weak penalty makes the solver invert in float64."""
    x, y = blobs(40, 3, noise=2)

    def work():
        for l2_reg in (0.1, 1e-5):
            model = RemovableClassifier(loss, l2_reg=l2_reg, backend="jax")
            model.fit(x, y).forget([0])
            assert model.verify()

    assert factorisations(lowered_for_tpu(work)) == {"cholesky"}


def test_the_lowered_code_would_show_an_lu_even_if_compiled_before():
    def work():
        with load_backend("jax").full_precision():
            KERNELS["solve_psd"](jax.numpy.eye(3), np.ones((2, 3)), 0.1)

    work()
    assert factorisations(lowered_for_tpu(work)) == {"LuDecomposition"}
