"""The reference against automatic differentiation, which shares no code with it."""

from fractions import Fraction

import numpy as np
import pytest

from refimpl.algorithms import newton_sanitizer as newton
from refimpl.algorithms.gradients import residuals_at
from refimpl.algorithms.rounding import Frame, round_weights
from refimpl.algorithms.rows import WholeRows
from refimpl.mechanisms.exact_sum import BOUND, one_vs_rest, outer_products

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # inside torch.func
torch = pytest.importorskip("torch")


@pytest.fixture
def problem(blobs):
    x, y = blobs(400, 5, 3)
    x = x.astype(float) / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    return x, y, np.ones(len(x)), 3 * np.random.default_rng(0).normal(size=(3, 5))


def exact_sum(problem, statistic, *arguments):
    """With the weights as its first arguments, and without the intercept's feature."""
    x, y, _, w = problem
    total = WholeRows(x, np.int32(y), 3).rounded(Frame(np.zeros(5, np.float32)))
    found = total(
        statistic, *round_weights(np.pad(np.float32(w), ((0, 0), (0, 1))), 1.0), *arguments
    )
    return found.take()[(slice(None), *[slice(5)] * (len(found.shape) - 1))] / BOUND


def test_the_clipped_sum_equals_clipped_per_row_gradients(problem):
    x, y, _, w = map(torch.asarray, problem)
    per_row = torch.vmap(
        torch.func.grad(lambda w, x, y: torch.nn.functional.cross_entropy(w @ x, y)), (None, 0, 0)
    )(w, x, y)
    norms = per_row.flatten(1).norm(dim=1)
    assert norms.min() < 0.5 < norms.max()
    expected = (per_row / (norms / 0.5).clamp(min=1)[:, None, None]).sum(0)
    error = (
        0.5 * exact_sum(problem, outer_products(residuals_at, (3, 6)), 0.5, None) - expected.numpy()
    )
    assert np.linalg.norm(error) < 0.01 * expected.norm()


def test_newtons_statistics_are_the_derivatives_of_the_weighted_logistic_loss(problem):
    x, y, _, w = map(torch.asarray, problem)

    def loss(w, k):
        weight = torch.where(y == k, 1.0, 0.25).double()
        return torch.nn.functional.binary_cross_entropy_with_logits(
            x @ w + newton.LOGIT_OFFSET, (y == k).double(), weight, reduction="sum"
        )

    classes = range(3), 3, Fraction(1, 4)
    gradients = exact_sum(problem, one_vs_rest(newton.errors, (6,), *classes), 0) / 4
    hessians = exact_sum(problem, one_vs_rest(newton.curved_rows, (6, 6), *classes)) / 4 / 4
    for found, derivative in ((gradients, torch.func.grad), (hessians, torch.func.hessian)):
        expected = torch.stack([derivative(loss)(w[k], k) for k in range(3)])
        assert np.linalg.norm(found - expected.numpy()) < 0.03 * expected.norm()
