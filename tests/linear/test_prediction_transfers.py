"""Prediction never reads the weights back to the host, and uploads them at most once."""

import numpy as np
import pytest

from refimpl import PrivateClassifier
from refimpl.cli import main
from refimpl.dispatch import load_backend

WEIGHT_SHAPES = [(3, 8), (3,)]


@pytest.fixture(params=["torch", "jax"])
def backend(request):
    pytest.importorskip(request.param)
    return load_backend(request.param)


@pytest.fixture
def rows(blobs):
    return blobs(rows=40)


@pytest.fixture
def model(rows):
    return PrivateClassifier(8, classes=range(3), method="adam", steps=1).fit(*rows)


@pytest.fixture
def transfers(backend, monkeypatch):
    """The shapes of the weights that are read to the host, and of those that are uploaded."""
    seen = {"reads": [], "uploads": []}

    def watch(owner, name, shapes):
        function = getattr(owner, name)

        def spy(x, *rest):
            if tuple(x.shape) in WEIGHT_SHAPES:
                shapes.append(tuple(x.shape))
            return function(x, *rest)

        monkeypatch.setitem(vars(owner), name, spy)  # a backend is frozen

    watch(backend, "to_numpy", seen["reads"])
    watch(backend.placement, "upload", seen["uploads"])
    return seen


def upload_weights(model, backend):
    model.coef_, model.intercept_ = map(backend.xp.asarray, (model.coef_, model.intercept_))


def test_weights_in_the_rows_library_stay_off_the_host(model, rows, backend, transfers):
    x, y = rows
    expected = model.predict_proba(x)
    upload_weights(model, backend)
    x = backend.xp.asarray(x)
    np.testing.assert_allclose(model.predict_proba(x), expected, atol=1e-5)
    model.predict(x)
    model.score([x[:20], x[20:]], y)
    assert transfers == {"reads": [], "uploads": []}


def test_host_weights_are_uploaded_once_a_call(model, rows, backend, transfers):
    x, y = rows
    batches = [backend.xp.asarray(part) for part in np.split(x, 2)]
    before = model.decision_function(batches)
    model.score(batches, y)
    assert transfers == {"reads": [], "uploads": 2 * WEIGHT_SHAPES}
    model.intercept_ += 1  # no upload outlives its call
    np.testing.assert_allclose(model.decision_function(batches), before + 1, atol=1e-4)


def test_jaxs_transfer_guard_sees_only_host_weights_move(model, rows, capfd):
    """On a CPU the guard reports no reads, but what is read must be uploaded again."""
    jax = pytest.importorskip("jax")
    batches = [jax.numpy.asarray(part) for part in np.split(rows[0], 2)]

    def uploads():
        model.predict_proba(batches)  # compiling uploads constants
        capfd.readouterr()
        with jax.transfer_guard_host_to_device("log_explicit"):
            model.predict_proba(batches)
        return capfd.readouterr().err.count("host-to-device")

    from_the_host = uploads()
    upload_weights(model, load_backend("jax"))
    assert from_the_host - uploads() == len(WEIGHT_SHAPES)  # the rest are the slices' bounds


def test_the_command_does_not_move_the_weights_for_each_batch(
    model, rows, backend, transfers, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("refimpl.io.predictions._PROBABILITIES_AT_A_TIME", 3 * 20)
    model.save("m")
    np.save("x.npy", rows[0])
    assert main(["predict", "m", "x.npy", "--backend", backend.name]) == 0
    assert capsys.readouterr().out.split() == [str(label) for label in model.predict(rows[0])]
    assert not transfers["reads"]
    assert len(transfers["uploads"]) <= len(WEIGHT_SHAPES)
