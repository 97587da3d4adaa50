"""The algorithm of last-K removal, with a dense matrix in place of a network's derivatives."""

from dataclasses import dataclass

import array_api_strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from refimpl import ConvergenceError, NoiseKey
from refimpl.accounting import calibrate_mu
from refimpl.algorithms import last_k_removal
from refimpl.algorithms.last_k_removal import FeatureRows, Jacobian, Problem

WIDTH, RADIUS = 3, 1e-5

few = settings(max_examples=settings.default.max_examples // 10)
seeds = st.integers(0, 2**40)
penalties = st.sampled_from([1e-2, 1.0])
libraries = st.sampled_from([np, array_api_strict])
each_loss = pytest.mark.parametrize("loss", ["logistic", "squared"])
each_shape = pytest.mark.parametrize(("outputs", "offsets"), [(3, 5), (3, 0), (1, 5), (1, 0)])


@dataclass
class Network:
    x: np.ndarray
    y: np.ndarray
    derivatives: np.ndarray
    """Of the features, as (rows, features, offsets)."""
    head: np.ndarray
    w: np.ndarray

    @classmethod
    def random(cls, seed, outputs, offsets, rows=24):
        rng = np.random.default_rng(seed)
        x = np.column_stack([rng.normal(size=(rows, WIDTH)), np.ones(rows)])
        y, w = (
            rng.integers(max(outputs, 2), size=rows),
            rng.normal(size=x[0].size * outputs + offsets),
        )
        head = last_k_removal.public_head(outputs, WIDTH)
        return cls(x, y, rng.normal(size=(rows, WIDTH, offsets)), head, w)

    def problem(self, xp, loss, l2_reg):
        def part(rows):
            x, y, derivatives = self.x[rows], self.y[rows], self.derivatives[rows]
            matrix = xp.asarray(derivatives.reshape(len(x) * WIDTH, -1))
            jacobian = Jacobian(
                lambda u: xp.reshape(xp.astype(matrix, u.dtype) @ u, (-1, WIDTH)),
                lambda slopes: xp.reshape(slopes, (-1,)) @ xp.astype(matrix, slopes.dtype),
                xp.asarray(self.head),
            )
            return FeatureRows(xp.asarray(x), xp.asarray(y), jacobian if derivatives.size else None)

        cut = 2 * len(self.y) // 3
        return Problem([part(slice(cut)), part(slice(cut, None))], len(self.head), loss, l2_reg)

    def gradient(self, w, loss, l2_reg):
        """Of mean loss + (λ/2)‖w‖², from the whole matrix that takes weights to logits."""
        outputs = len(self.head)
        own = [np.kron(np.eye(outputs), row) for row in self.x]
        design = np.concatenate([own, self.head @ self.derivatives], axis=2)
        z, y = design @ w, self.y[:, None]
        if outputs == 1:
            residuals = expit(z) - y if loss == "logistic" else z - (2 * y - 1)
        else:
            residuals = (softmax(z, axis=1) if loss == "logistic" else z) - np.eye(outputs)[self.y]
        return np.einsum("ik,ikj->j", residuals, design) / len(y) + l2_reg * w


@few
@each_loss
@each_shape
@given(seed=seeds, l2_reg=penalties, xp=libraries)
def test_the_measured_gradient_is_the_dense_one(loss, outputs, offsets, seed, l2_reg, xp):
    network = Network.random(seed, outputs, offsets)
    found = last_k_removal.gradient(network.problem(xp, loss, l2_reg), xp.asarray(network.w))
    expected = network.gradient(network.w, loss, l2_reg)
    np.testing.assert_allclose(np.from_dlpack(found), expected, atol=1e-12)


@settings(few, max_examples=few.max_examples // 2)
@each_loss
@each_shape
@given(seed=seeds, l2_reg=penalties, xp=libraries)
def test_any_two_starts_end_within_the_radius_of_one_optimum(
    loss, outputs, offsets, seed, l2_reg, xp
):
    network = Network.random(seed, outputs, offsets)
    problem = network.problem(xp, loss, l2_reg)
    starts = map(xp.asarray, (0 * network.w, network.w))
    ends = [np.from_dlpack(last_k_removal.solve(problem, start, RADIUS)) for start in starts]
    for w in ends:
        assert np.linalg.norm(network.gradient(w, loss, l2_reg)) / l2_reg <= RADIUS + 1e-10
    assert np.linalg.norm(ends[0] - ends[1]) <= 2 * RADIUS


def test_a_radius_that_is_not_reached_publishes_nothing():
    network = Network.random(0, 3, 5)
    with pytest.raises(ConvergenceError, match="could not reach the radius"):
        last_k_removal.publish(
            network.problem(np, "squared", 1), network.w, 1e-30, 1, 1e-5, NoiseKey()
        )


def test_the_noise_hides_twice_the_radius():
    network = Network.random(0, 500, 0)
    problem = network.problem(np, "squared", 1.0)
    published = last_k_removal.publish(problem, network.w, RADIUS, 0.5, 1e-5, NoiseKey(0))
    noise, _ = last_k_removal.noise_in(published, problem, RADIUS)
    assert noise.std() == pytest.approx(2 * RADIUS / calibrate_mu(0.5, 1e-5), rel=0.06)


@few
@pytest.mark.parametrize("outputs", [1, 3])
@given(seed=seeds, rows=st.sampled_from([2, 24]), xp=libraries)
def test_with_no_penalty_the_result_is_the_shortest_least_squares_fit(outputs, seed, rows, xp):
    network = Network.random(seed, outputs, 0, rows)
    found = last_k_removal.shortest_optimum(network.problem(xp, "squared", 0))
    targets = 2 * network.y[:, None] - 1 if outputs == 1 else np.eye(outputs)[network.y]
    expected = np.linalg.lstsq(network.x, targets, rcond=None)[0].T
    np.testing.assert_allclose(np.from_dlpack(found), expected.ravel(), atol=1e-8)
