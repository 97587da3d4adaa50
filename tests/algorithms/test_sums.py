"""What the training methods release, against automatic differentiation and plain NumPy."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.special import softmax

from refimpl.algorithms import newton_sanitizer as newton
from refimpl.algorithms import private_descent
from refimpl.algorithms.private_descent import noise_edge, shrunk_eigenvalues
from refimpl.algorithms.rows import RowSums, WholeRows

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # inside torch.func
torch = pytest.importorskip("torch")


@pytest.fixture
def problem(blobs):
    x, y = blobs(400, 5, 3)
    x = x.astype(float) / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    return x, y, 3 * np.random.default_rng(0).normal(size=(3, 5))


@pytest.fixture
def sums(problem):
    return RowSums(WholeRows(problem[0], np.int32(problem[1]), 3), np.zeros(5))


def padded(w):
    """With a weight for the intercept's feature, which is 0 here."""
    return np.pad(np.float32(w), ((0, 0), (0, 1)))


def assert_close(exact, sensitivity, expected, error):
    found = exact.take()[tuple(map(slice, expected.shape))] * sensitivity / exact.bound
    assert np.linalg.norm(found - np.asarray(expected)) < error * np.linalg.norm(expected)


def test_the_clipped_sum_equals_clipped_per_row_gradients(problem, sums):
    x, y, w = map(torch.asarray, problem)
    per_row = torch.vmap(
        torch.func.grad(lambda w, x, y: torch.nn.functional.cross_entropy(w @ x, y)), (None, 0, 0)
    )(w, x, y)
    norms = per_row.flatten(1).norm(dim=1)
    assert norms.min() < 0.5 < norms.max()
    expected = (per_row / (norms / 0.5).clamp(min=1)[:, None, None]).sum(0)
    assert_close(sums.gradient(padded(problem[2]), 0.5, None), 0.5, expected.numpy(), 0.01)


def test_newtons_statistics_are_the_derivatives_of_the_weighted_logistic_loss(problem, sums):
    x, y, w = map(torch.asarray, problem)

    def loss(w, k):
        weight = torch.where(y == k, 1.0, 0.25).double()
        return torch.nn.functional.binary_cross_entropy_with_logits(
            x @ w + newton.LOGIT_OFFSET, (y == k).double(), weight, reduction="sum"
        )

    given, spread = (padded(problem[2]), range(3), Fraction(1, 4)), (1 + 2 / 16) ** 0.5
    for exact, sensitivity, derivative in (
        (sums.class_sums(newton.error, *given), spread, torch.func.grad),
        (sums.class_grams(newton.curvature, 1 / 4, *given), spread / 4, torch.func.hessian),
    ):
        expected = torch.stack([derivative(loss)(w[k], k) for k in range(3)])
        assert_close(exact, sensitivity, expected.numpy(), 0.03)


def test_the_other_sums_are_those_that_the_default_method_lists(problem):
    x, y, w = problem
    centre, labels = x.mean(axis=0), np.eye(3)[y]
    sums, v = RowSums(WholeRows(x, np.int32(y), 3), centre), x - centre
    lengths = np.linalg.norm(v, axis=1, keepdims=True)
    unit, right = v / lengths, (v @ w.T).argmax(axis=1) == y
    assert lengths.min() < 0.9 < lengths.max()
    tops = [softmax(f * v @ w.T, axis=1).max(axis=1) for f in (0.25, 0.5, 1)]
    grams = np.einsum("nk,ni,nj->kij", labels, unit, unit)
    assert_close(sums.distances(0.9), 0.9, lengths.clip(max=0.9).sum(), 0.01)
    assert_close(sums.labels(), 1, labels.sum(axis=0), 1e-9)
    assert_close(sums.correct(padded(w)), 1, right.sum(), 0.03)
    assert_close(sums.overconfidence(padded(w), 0.25, 3), 3**0.5, (tops - 1.0 * right).sum(1), 0.03)
    pair, edges = RowSums(WholeRows(x, np.int32(y % 2), 2), centre), np.array([-1, 0.5])
    cells = np.bincount(2 * np.searchsorted(edges, v @ (w[1] - w[0])) + y % 2, minlength=6)
    assert_close(pair.classes_by_lead(padded(w[:2]), edges), 1, cells, 0.03)
    assert_close(sums.gram(), 1, unit.T @ unit, 0.03)
    assert_close(sums.member_sums(), 1, labels.T @ unit, 0.01)
    assert_close(sums.member_grams(range(3)), 1, grams, 0.03)
    shifted = RowSums(WholeRows(x, np.int32(y), 3), -centre)
    v = x + centre
    clipped = v / np.linalg.norm(v / 0.9, axis=1, keepdims=True).clip(min=1)
    assert_close(shifted.offsets(0.9), 0.9, clipped.sum(axis=0), 0.01)


def test_a_shrunk_eigenvalue_is_the_true_matrix_along_the_noisy_eigenvector():
    width, rng = 400, np.random.default_rng(0)
    edge = noise_edge(1.0, width)
    gram, found, along = np.zeros((width, width)), [], []
    gram[0, 0] = edge
    for _ in range(10):
        noise = rng.normal(size=gram.shape)
        observed, vectors = np.linalg.eigh(gram + (noise + noise.T) / 2)
        found.append(shrunk_eigenvalues(observed, edge)[-1])
        along.append(vectors[:, -1] @ gram @ vectors[:, -1])
    assert np.mean(along) == pytest.approx(0.75 * edge, rel=0.05)  # well below the eigenvalue
    assert np.mean(found) == pytest.approx(np.mean(along), rel=0.05)
    assert not shrunk_eigenvalues(np.array([-2 * edge, 0, edge]), edge).any()


def test_an_eigenvalue_within_the_noise_shrinks_to_zero():
    """`edge**2` is above `edge * edge` for a rare edge, which gave NaN."""
    edges = np.random.default_rng(0).uniform(1, 1000, 10_000).tolist()
    assert all(private_descent.shrunk_eigenvalues(np.zeros(1), edge) == 0 for edge in edges)
