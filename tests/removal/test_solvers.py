"""The solvers on wide rows and in low precision, and the work that they save."""

import hashlib
import json
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from refimpl import ConvergenceError, RemovableClassifier, limits
from refimpl.dispatch import backend_of
from refimpl.removal import blocks, retained
from refimpl.removal.blocks import CoarseBlock
from refimpl.removal.objective import Objective
from refimpl.removal.solvers import conjugate, effort, preconditioner, sampling
from refimpl.removal.solvers.spectrum import GramInverse
from refimpl.removal.solvers.squared import WideSquaredSolver

each_loss = pytest.mark.parametrize("loss", ["logistic", "squared"])


@pytest.fixture
def unit_blobs(blobs):
    def make(rows, width, classes=3):
        x, y = blobs(rows, width, classes, noise=4)
        x /= np.sqrt(np.arange(1, width + 1, dtype=np.float32))
        return x / np.linalg.norm(x, axis=1, keepdims=True), y

    return make


@pytest.fixture
def frugal(monkeypatch):
    """Small rows are treated as many and wide ones are."""
    monkeypatch.setattr(blocks, "keeps_moments", lambda *_: False)
    monkeypatch.setattr("refimpl.removal.solvers.squared.keeps_moments", lambda *_: False)
    monkeypatch.setattr(preconditioner, "softmax_sizes", lambda *_: effort.Sizes(80, 6, 3, 12))
    monkeypatch.setattr("refimpl.removal.solvers.squared.squared_basis", lambda *_: 12)


def distance_bound(model, x, y, w, c=1):
    """By the definition, in float64."""
    x, terms = np.column_stack([x, np.ones(len(x))]), model.certificate_
    outputs = softmax(x @ w.T, axis=1) if terms.loss == "logistic" else x @ w.T
    gradient = (c * (outputs - np.eye(len(w))[y]).T) @ x / len(x) + terms.l2_reg * w
    return np.linalg.norm(gradient) / terms.l2_reg


def calls(monkeypatch, owner, name):
    made, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: made.append(a) or original(*a, **k))
    return made


@each_loss
@pytest.mark.thorough(library=["jax cpu"])
def test_a_sample_and_a_thin_basis_reach_the_radius(library, unit_blobs, frugal, loss):
    x, y = unit_blobs(200, 40)
    model = RemovableClassifier(loss, l2_reg=1e-3, class_weight={0: 3}).fit(library.array(x), y)
    radius = model.forget(range(5)).radius
    assert model._solver.cached.basis.shape == (41, 12)
    w, c = library.host(model._solver.w), np.where(y[5:] == 0, 3, 1)
    assert distance_bound(model, x[5:], y[5:], w, c) <= radius


@each_loss
def test_wide_rows_need_no_square_matrix(unit_blobs, loss, monkeypatch):
    x, y = unit_blobs(40, width := 3000)
    estimates = calls(monkeypatch, limits, "require_memory")
    tracemalloc.start()
    try:
        model = pickle.loads(pickle.dumps(RemovableClassifier(loss).fit(x, y)))
        radius = model.forget(0).radius
        assert model.verify()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < min(estimate for estimate, *_ in estimates)
    assert peak < 4 * width**2
    assert distance_bound(model, x[1:], y[1:], model._solver.w) <= radius


def test_a_wide_radius_out_of_reach_is_an_error(unit_blobs, frugal):
    model = RemovableClassifier("squared", l2_reg=1e-2).fit(*unit_blobs(30, 20))
    assert isinstance(model._solver, WideSquaredSolver)
    with pytest.raises(ConvergenceError, match="could not reach"):
        model.set_params(radius=1e-30).fit(*unit_blobs(30, 20))


@pytest.mark.parametrize("rows", [10, 2000, 10**5, 10**7])
@pytest.mark.parametrize("classes", [2, 100])
def test_no_factorisation_outgrows_the_iterations(rows, classes):
    for width in (2**12, 2**15, 2**18):
        iteration = max(effort.iteration_cost(rows, width, classes), 2.5e8)
        for spent in (effort.ROUGH, effort.THOROUGH, effort.UTMOST):
            sizes = effort.softmax_sizes(rows, width, classes, spent)
            basis = effort.squared_basis(rows, width, classes, spent)
            assert 1 <= sizes.coupled <= sizes.rank <= sizes.basis
            assert width * max(sizes.basis, basis) ** 2 <= spent * iteration
        assert not blocks.keeps_moments(rows, width, classes) or width**3 <= 4 * iteration


def test_a_sample_keeps_the_curvature_in_every_direction():
    rng = np.random.default_rng(0)
    x, p = rng.normal(size=(4000, 4)), softmax(4 * rng.normal(size=(3, 4000)), axis=0)
    x[:500] = 0
    x[-1] *= 30
    whole, sample = (
        np.einsum("kn,ni,nj->kij", p * (1 - p), x, x)
        for x, p in ((x, p), sampling.sample_rows(x, p, 1000))
    )
    ratios = np.linalg.eigvals(np.linalg.solve(whole, sample)).real
    assert 0.8 < ratios.min() < ratios.max() < 1.25


def test_draws_follow_each_lines_weights(library):
    weights = library.array(np.array([[0, 3, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1e-30]]))
    with backend_of(weights).full_precision():
        drawn = library.host(sampling.draw(weights, 4))
    assert drawn.tolist() == [[1, 1, 1, 2], [0, 1, 2, 3], [3, 3, 3, 3]]


def test_a_basis_as_large_as_the_rank_inverts_exactly():
    x = np.random.default_rng(0).normal(size=(6, 30))
    inverse = GramInverse.of(lambda: (x[:2], x[2:]), 6, 0.1, size=8)
    np.testing.assert_allclose(inverse(x.T @ x / 6 + 0.1 * np.eye(30)), np.eye(30), atol=1e-10)


def test_a_loaded_model_builds_only_what_its_requests_pay_for(unit_blobs, monkeypatch):
    model = pickle.loads(pickle.dumps(RemovableClassifier().fit(*unit_blobs(300, 10))))
    built = calls(monkeypatch, preconditioner, "build")
    for row in range(3):
        model.forget(row)
    assert [args[-1] for args in built] == [effort.ROUGH]
    for row in range(3, 14):
        model.forget(row)
    assert [args[-1] for args in built] == [effort.ROUGH, effort.THOROUGH]


@pytest.fixture
def bfloat16(monkeypatch):
    """As on a device that has the instructions. torch emulates them, with the same rounding."""
    torch = pytest.importorskip("torch")

    def forced(x):
        return replace(backend_of(x), coarse_dtype=lambda _: torch.bfloat16)

    monkeypatch.setattr(conjugate, "backend_of", forced)
    return torch.bfloat16


@each_loss
def test_bfloat16_products_need_no_second_measurement(
    unit_blobs, frugal, bfloat16, loss, monkeypatch
):
    x, y = unit_blobs(200, 40)
    model = RemovableClassifier(loss, l2_reg=1e-3, radius=1e-3, backend="torch").fit(x, y)
    coarse = calls(monkeypatch, CoarseBlock, "pull_back")
    measured = calls(monkeypatch, Objective, "measure")
    for row in range(1, 6):
        radius = model.forget(row - 1).radius
        assert distance_bound(model, x[row:], y[row:], model._solver.w.numpy()) <= radius
    assert {batch.block.x.dtype for batch, _ in coarse} == {bfloat16}
    assert sum(objective.count > 1 for objective, _ in measured) <= 6
    assert not any(isinstance(b, CoarseBlock) for b in model._solver.objective.batches)


@each_loss
@pytest.mark.parametrize("factor", [0, -1, 30, float("nan")])
def test_wrong_coarse_products_fall_back_to_float32(
    unit_blobs, frugal, bfloat16, loss, factor, monkeypatch
):
    x, y = unit_blobs(100, 20)
    model = RemovableClassifier(loss, l2_reg=1e-3, backend="torch").fit(x, y)
    right = CoarseBlock.logits
    monkeypatch.setattr(CoarseBlock, "logits", lambda *args: factor * right(*args))
    wrong = calls(monkeypatch, CoarseBlock, "logits")
    radius = model.forget(0).radius
    assert wrong
    assert distance_bound(model, x[1:], y[1:], model._solver.w.numpy()) <= radius


@pytest.mark.parametrize("native", [True, False])
def test_bfloat16_is_chosen_by_the_cpus_instructions(native, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    expected = torch.bfloat16 if native and torch.backends.mkldnn.is_available() else None
    assert backend_of(x := torch.ones(1)).coarse_dtype(x) == expected
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert backend_of(x).coarse_dtype(x) is None


@pytest.mark.parametrize("ids", [[0, -7, 2**70, 5, 5], ["", 'a"\\', "é\n", "\ud800", "7"]])
def test_a_rows_digest_is_as_released(ids, monkeypatch):
    monkeypatch.setattr(retained, "_HASHED_ENTRIES", 6)
    x, labels = np.asfortranarray(np.arange(15, dtype="f4").reshape(5, 3) / 7), np.arange(5)
    expected = [
        hashlib.sha256(json.dumps([name, label]).encode() + row.astype("<f8").tobytes()).digest()
        for row, label, name in zip(x, labels.tolist(), ids, strict=True)
    ]
    assert retained.Retained.of(x, labels, ids).digests.tobytes() == b"".join(expected)
