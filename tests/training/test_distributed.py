"""Real workers on the loopback interface, against one process."""

import json

import numpy as np
import pytest

from refimpl import Budget
from tests.workers.common import (
    NOISE_WIDTH,
    data,
    going_on,
    model,
    noise_over_scale,
    regression,
    weights,
)
from tests.workers.launch import finish, processes, start, two_processes

# Six standard errors. Noise from each of two workers would be 41 % larger.
NOISE_TOLERANCE = 6 / np.sqrt(2 * NOISE_WIDTH)


def results(folder, workers):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(workers)]


def assert_is_the_one_process_model(found, backend, method="auto"):
    """Bit for bit, where the sums are exact."""
    expected = np.array(weights(model(method, backend=backend).fit(*data())))
    tolerance = 1e-3 * abs(expected).max() if method in ("newton", "least_squares") else 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_one_process_has_the_calibrated_noise():
    noise = noise_over_scale(lambda estimator, *columns: estimator.fit(*columns))
    assert noise == pytest.approx(1, abs=NOISE_TOLERANCE)


@pytest.mark.thorough(workers=[3])
@pytest.mark.parametrize("workers", [2, 3])
def test_torch_workers_train_as_one_process(tmp_path, workers):
    budget = Budget.create(tmp_path / "budget", 30, 1e-5)  # which can pay only once
    pytest.importorskip("torch")
    assert processes(workers, "tests.workers.torch_fit", tmp_path) == [0, -9, 0][:workers]
    first, *_, last = everyone = results(tmp_path, workers)
    for method in ("auto", "adam", "newton", "least_squares", "feature_covariance"):
        assert_is_the_one_process_model(first[method], "torch", method)
    continued = going_on(lambda estimator, *columns: estimator.fit(*columns))
    predictions = regression(lambda estimator, *columns: estimator.fit(*columns))
    for found in everyone:
        assert found["going on"] == found["idle going on"] == continued
        assert found["regression"] == found["idle regression"] == predictions
        for weights_found in (found["classes"], found["idle"], found["resumed"][1]):
            assert_is_the_one_process_model(weights_found, "torch")
        assert_is_the_one_process_model(found["hashed ids"], "torch")
        assert (found["unseeded"], found["noise"]) == (first["unseeded"], first["noise"])
        assert found["noise"] == pytest.approx(1, abs=NOISE_TOLERANCE)
        assert found["from a file"] == found["resumed"]
        assert "of the budget remains" in found["file spent"]
        assert "worker 1 has a budget file that worker 0 does not" in found["file unseen"]
        assert "BLAS 1. They would round differently" in found["unlike"]
        assert "hold the same rows" in found["same rows"]
        assert "differ in their steps: 1 and 2" in found["settings"]
        assert "in their width: 7, not 8" in found["width"]
    assert len(budget.history) == 1
    assert first["resumed"][0] == "worker 1 stopped: the disk is gone"
    assert first["full disk"] == "the disk is full"
    assert last["full disk"] == "worker 0 stopped: the disk is full"
    assert "has a NaN" in last["bad row"]
    assert first["bad row"] == f"worker {workers - 1} stopped: {last['bad row']}"
    error, is_fitted = json.loads((tmp_path / "lost 0.json").read_text())
    assert "a worker was lost" in error
    assert not is_fitted


@pytest.mark.thorough(count=[1])
@pytest.mark.parametrize("count", [1, 2])
def test_four_jax_devices_train_as_one(tmp_path, count):
    pytest.importorskip("jax")
    budget = Budget.create(tmp_path / "budget", 100, 1e-5)
    if count == 1:
        assert finish(start("tests.workers.jax_fit", tmp_path)) == [0]
    else:
        assert two_processes("tests.workers.jax_fit", tmp_path) == [0, 0]
    assert len(budget.history) == 1
    x, y, _ = data()
    expected = model(backend="jax").fit(*data())
    for found in results(tmp_path, count):
        assert_is_the_one_process_model(found["auto"], "jax")
        assert_is_the_one_process_model(found["replicas"], "jax")
        if count == 1:
            assert_is_the_one_process_model(found["newton"], "jax", "newton")
        else:
            assert_is_the_one_process_model(found["streamed"], "jax")
        assert found["noise"] == pytest.approx(1, abs=NOISE_TOLERANCE)
        assert found["devices"] == [4, 4, 4]
        np.testing.assert_allclose(found["probabilities"], expected.predict_proba(x), atol=1e-3)
        assert found["accuracy"] == pytest.approx([expected.score(x, y)] * 2, abs=0.002)
        assert "row 599 of X has a NaN" in found["bad row"]


@pytest.mark.parametrize("engine", ["torch", "jax", "mpi"])
def test_an_engine_that_has_not_started_is_named(engine):
    if engine != "mpi":
        pytest.importorskip(engine)
    with pytest.raises(ValueError, match=r"init_process_group|initialize\(\)|not 'mpi'"):
        model().fit(*data(), distributed=engine)
