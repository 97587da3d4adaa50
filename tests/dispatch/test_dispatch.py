import subprocess
import sys

import numpy as np
import pytest
from array_api_compat import device

import refimpl
from refimpl import PrivateClassifier, RemovableClassifier
from refimpl.algorithms import METHODS
from refimpl.dispatch import BACKEND_NAMES, KERNELS, choose_backend, load_backend


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_reference_imports_neither_torch_nor_jax():
    code = (
        "import sys, refimpl.cli; refimpl.cli.main(['demo']);"
        "print([m for m in ('torch', 'jax', 'refimpl_torch', 'refimpl_jax') if m in sys.modules])"
    )
    assert run_python(code).splitlines()[-1] == "[]"


def test_a_missing_library_is_an_error_and_not_a_fall_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "refimpl_jax.backend", None)
    load_backend.cache_clear()
    with pytest.raises(ImportError, match=r"\[jax\] extra"):
        PrivateClassifier(backend="jax").fit([[1.0], [2.0]], [0, 1])
    load_backend.cache_clear()


def test_the_argument_beats_the_context_which_beats_the_type():
    pytest.importorskip("torch")
    x = np.ones(1)
    with refimpl.use_backend("torch"):
        assert (choose_backend(x).name, choose_backend(x, "numpy").name) == ("torch", "numpy")
    assert choose_backend(x).name == "numpy"
    with pytest.raises(ValueError, match="numpy, torch, jax"), refimpl.use_backend("cupy"):
        pass


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_results_come_back_as_the_callers_arrays(library, backend, blobs):
    pytest.importorskip(backend)
    values, y = blobs()
    for dtype in library.floats:
        x = library.array(values, dtype)
        with refimpl.use_backend(backend):
            model = PrivateClassifier(8, classes=range(3)).fit(x, y)
            results = [model.coef_, model.intercept_, model.predict_proba(x)]
            results += [refimpl.clip_rows(x), refimpl.project_psd(x[:8, :])]
            labels = model.predict(x)
        for result in results:
            assert (type(result), result.dtype, device(result)) == (type(x), x.dtype, device(x))
        assert (type(labels), device(labels)) == (type(x), device(x))
        assert np.mean(library.host(labels) == y) > 0.9


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.usefixtures("device_code")
def test_fits_run_every_tuned_training_kernel(name, blobs, monkeypatch):
    pytest.importorskip(name)
    tuned, called = load_backend(name).kernels, set()
    for key, body in list(tuned.items()):
        monkeypatch.setitem(tuned, key, lambda *a, k=key, f=body, **c: called.add(k) or f(*a, **c))
    if name == "jax":
        sys.modules["jax"].clear_caches()  # a kernel inside another is called when that compiles
    for method in METHODS:
        model = PrivateClassifier(classes=range(3), backend=name, method=method).fit(*blobs())
    model.predict(blobs()[0])
    x, y = blobs()
    for labels in (y, np.eye(3)[y]):
        PrivateClassifier(classes=range(3), backend=name, steps=1).fit(x, labels, np.arange(len(y)))
    RemovableClassifier(backend=name).fit(*blobs())
    RemovableClassifier("squared", backend=name).fit(*blobs())
    RemovableClassifier(mechanism="guo", l2_reg=1e-2, backend=name).fit(*blobs()).forget([0])
    assert called == set(tuned) - {"clip_examples", "square_sums", "encode_rows"}
    assert set(tuned) <= set(KERNELS)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_float64_stays_float64_on_another_backend(name, blobs):
    pytest.importorskip(name)
    x, y = blobs()
    first, second = (
        PrivateClassifier(classes=range(3), random_state=0, backend=backend).fit(x.astype(float), y)
        for backend in ("numpy", name)
    )
    np.testing.assert_allclose(first.coef_, second.coef_, atol=1e-9)
