"""Fixtures for both suites: every array library, and small data sets."""

import gc
import importlib.util
import os
from dataclasses import dataclass

# Read when SciPy is first imported; without it one of scikit-learn's checks is skipped.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
# onnxruntime would report its use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test workers fill the cores already, and thread pools that share a core crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from refimpl.algorithms import METHODS
from refimpl.dispatch import load_backend, to_host
from refimpl.testing.target import CannotRun, Target

# JAX compiles for each new shape, so an example's time means nothing.
settings.register_profile(
    "default",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("default"), max_examples=500, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "default"))
THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough(**parameters): slow, with these values if given")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The thorough tier repeats quick tests on more methods and larger models."""
    for item in [] if THOROUGH else items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        for mark in item.iter_markers("thorough"):
            if all(given.get(name) in values for name, values in mark.kwargs.items()):
                item.add_marker(pytest.mark.skip("set HYPOTHESIS_PROFILE=thorough to run it"))


@dataclass(frozen=True)
class Library:
    name: str
    xp: object
    device: object
    device_name: str
    floats: tuple

    def array(self, values, dtype="float32"):
        values = np.array(values, dtype=np.float32 if dtype == "bfloat16" else dtype)
        return self.xp.asarray(values, dtype=getattr(self.xp, dtype), device=self.device)

    def finfo(self, dtype):
        return self.xp.finfo(getattr(self.xp, dtype))

    def host(self, x):
        return np.asarray(to_host(x), dtype=np.float64)


FLOATS = {
    "numpy": ("float32", "float64", "float16"),
    "array_api_strict": ("float32", "float64"),
    "torch": ("float32", "float64", "float16", "bfloat16"),
    "jax": ("float32", "float16", "bfloat16"),
}
EVERYWHERE = [*(f"{name} cpu" for name in FLOATS), "torch cuda", "jax cuda"]
# `refimpl selftest` names one backend and one device.
PLACES = [place] if (place := os.environ.get("REFIMPL_TEST_ON")) else EVERYWHERE


@pytest.fixture(scope="session", params=PLACES, ids=lambda place: "-".join(place.split()))
def library(request):
    name, device_name = request.param.split()
    try:
        device = Target(name, "float32", device_name).device
    except CannotRun as error:
        pytest.skip(str(error))
    xp = importlib.import_module("jax.numpy" if name == "jax" else name)
    return Library(name, xp, device, device_name, FLOATS[name])


@pytest.fixture(scope="session", params=list(METHODS))
def method(request):
    return request.param


@pytest.fixture(scope="session")
def blobs():
    """Makes rows around `classes` random directions, with their labels."""

    def make(rows=600, width=8, classes=3, seed=0, noise=0.5, offset=0.0):
        rng = np.random.default_rng(seed)
        y = rng.integers(classes, size=rows)
        x = rng.normal(size=(classes, width))[y] + noise * rng.normal(size=(rows, width)) + offset
        return x.astype(np.float32), y

    return make


@pytest.fixture(scope="class")  # for one test function, and all of its examples
def device_code():
    """torch and JAX run their accelerators' code on the CPU, in blocks of 256 rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refimpl_common.blocks._MAX_ROWS", 256)
        for name in filter(importlib.util.find_spec, ("torch", "jax")):
            patch.setitem(vars(load_backend(name)), "shares_cpu_kernels", lambda x: False)
        yield
