import math

import numpy as np
import pytest

from refimpl.accounting import calibrate_mu
from refimpl.testing import audit
from tests.testing.worst_case import audit_method, noise_times

SURE = 1 - 1e-6
MU = calibrate_mu(1, 1e-5)


def gaussian(mu, seed=0, shape=()):
    rng = np.random.default_rng(seed)
    return lambda value: value + rng.normal(size=shape) / mu


@pytest.mark.thorough
def test_one_gaussian_release_gives_half_of_its_epsilon():
    found = audit(gaussian(MU), 0, 1, runs=300_000)
    assert 0.5 <= found.epsilon <= found.epsilon_if_gaussian <= 1
    assert 0.9 * MU <= found.mu <= MU


def test_a_quarter_of_the_claimed_noise_is_exposed():
    assert audit(gaussian(4 * MU), 0, 1, runs=5000).epsilon > 1


def test_a_claim_gets_one_of_three_verdicts():
    def verdict(scale, runs):
        rng = np.random.default_rng(0)

        def release(value, size):
            return rng.laplace(value, scale, size)

        found = audit(release, 0, 1, runs=runs, epsilon=1, delta=0, draws="many")
        assert bool(found) == found.safe
        assert repr(found).startswith(found.verdict)
        return found.verdict

    assert [verdict(1, 100), verdict(1, 3000), verdict(0.5, 3000)] == [
        "inconclusive",
        "safe",
        "unsafe",
    ]
    assert not audit(float, 0, 0, runs=100).safe  # there is no claim


def test_the_bound_exceeds_the_truth_no_more_often_than_its_confidence_allows():
    def randomised_response(bit):
        return bit ^ int(rng.random() < 1 / (1 + math.e))  # ε = 1, and every event attains it

    rng = np.random.default_rng(0)
    bounds = [
        audit(randomised_response, 0, 1, runs=400, delta=0, confidence=0.8).epsilon
        for _ in range(60)
    ]
    assert np.mean(np.greater(bounds, 1)) <= 0.2
    assert np.median(bounds) > 0.7


def test_a_wide_release_that_ignores_the_data_gives_nothing():
    noise = gaussian(1, shape=200)
    found = audit(lambda data: noise(0), 0, 1, runs=500)
    assert (found.epsilon, found.mu, found.epsilon_if_gaussian) == (0, 0, 0)


def test_delta_excuses_a_rare_disclosure():
    rng = np.random.default_rng(0)
    for delta, exposed in ((0, True), (0.06, False)):
        found = audit(lambda bit: bit * (rng.random() < 0.05), 0, 1, runs=3000, delta=delta)
        assert (found.epsilon > 2) if exposed else (found.epsilon == 0)


@pytest.mark.parametrize(
    "leak",
    [
        lambda bit, z: {"weights": z, "count": [100 + bit]},
        lambda bit, z: z * (1 + 9 * bit),
        lambda bit, z: np.array([30 * z[0] + bit, 30 * z[0]]),
        lambda bit, z: z[bit:],
        lambda bit, z: (z, "yes" if bit and z[0] > 0 else None),
    ],
    ids=["an exact count", "a scale from the data", "shared noise", "a length", "text"],
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_learnt_score_finds_a_leak(leak, order):
    noise = gaussian(1, shape=5)
    assert audit(lambda bit: leak(bit, noise(0)), *order, runs=3000).epsilon > 2


def test_a_release_may_be_any_librarys_array(library):
    assert audit(library.array, [0.0], [1.0], runs=100).epsilon > 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"runs": 99}, "runs"),
        ({"confidence": 95}, "confidence"),
        ({"delta": -1}, "delta"),
        ({"mechanism": None}, "must be a function"),
        ({"mechanism": lambda n: math.nan}, "NaN"),
        ({"mechanism": lambda n: object()}, "pass score="),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        audit(**{"mechanism": float, "data": 0, "neighbour": 1, "runs": 100, **change})


@pytest.mark.thorough(method=["newton", "least_squares", "feature_covariance", "adam"])
def test_a_training_method_keeps_its_claim_until_its_noise_is_cut(method):
    settings = {"steps": 3, "confidence": SURE}
    found = audit_method(method, 4, runs=100, **settings)
    assert found.mu <= calibrate_mu(4, 1e-5)
    with noise_times(0.02):
        assert audit_method(method, 4, runs=100, **settings).mu > calibrate_mu(4, 1e-5)
