"""Whole fits on every backend, against the algorithms on one array with no tuned code at all."""

import array_api_strict as strict
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from property_tests.releases import on_the_reference
from refimpl import NoiseKey, PrivateClassifier, PrivateRegressor
from refimpl.accounting import calibrate_mu
from refimpl.algorithms import METHODS, private_regression
from refimpl.algorithms.private_descent import Options
from refimpl.algorithms.rows import WholeRows
from refimpl.algorithms.table_encoding import release_votes
from refimpl.mechanisms.releases import Accountant, Draw, Noise

pytestmark = [
    pytest.mark.usefixtures("device_code"),
    pytest.mark.filterwarnings("ignore:by their noisy counts"),
]
CLASSES, STEPS, SEED = 4, 4, 1
_defined = {}  # the definition is slow, and the same for every backend


def defined(x, y, groups, epsilon, method, class_weight=None, sparse=False):
    """The head and the releases that the definition gives, with the estimator's noise."""
    accountant = Accountant(calibrate_mu(epsilon, 1e-5), Noise(NoiseKey(SEED)))
    labels = strict.asarray(y.astype(np.int32 if y.ndim == 1 else np.int8))
    rows = WholeRows(strict.asarray(x), labels, CLASSES, groups)  # no backend tunes these arrays
    rows.sparse = sparse
    if x.shape[1] < 128:
        assert not release_votes(rows, accountant)[1]
    head = METHODS[method](rows, accountant, Options(STEPS, class_weight=class_weight))
    return np.column_stack([head.coef, head.intercept]), accountant.releases


def assert_as_defined(host, given, x, y, groups, epsilon, method="auto", **more):
    model = PrivateClassifier(
        epsilon, classes=range(CLASSES), method=method, steps=STEPS, random_state=SEED
    )
    model.set_params(class_weight=more.get("class_weight")).fit(given, y, groups)
    case = x.shape, y.ndim, groups is None, epsilon, method, *more.items()
    if case not in _defined:
        _defined[case] = defined(x, y, groups, epsilon, method, **more)
    expected, releases = _defined[case]
    found = np.column_stack([host(model.coef_), host(model.intercept_)])
    assert [r.name for r in model.privacy_report_.releases] == [r.name for r in releases]
    # People's multiples come in steps when many are clipped at once.
    # Otherwise most seeds agree to 1e-3, but one rounding that differs can grow to 1.5 %.
    tolerance = 0.02 if groups is None else 0.04
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.thorough(library=["jax cpu"], method=["adam", "feature_covariance", "least_squares"])
@pytest.mark.thorough(library=["jax cpu"], epsilon=[2])
@pytest.mark.thorough(library=["jax cpu"], grouped=[True])  # test_sensitivity.py has its people
@pytest.mark.thorough(library=["array_api_strict cpu"], epsilon=[60], grouped=[False])
@pytest.mark.thorough(library=["torch cpu"], method=["adam", "feature_covariance"])
@pytest.mark.parametrize(("epsilon", "grouped"), [(2, False), (60, False), (60, True)])
def test_a_fit_gives_the_model_of_its_definition(library, method, blobs, epsilon, grouped):
    x, y = blobs(600, 12, CLASSES, noise=1.5, offset=1)
    groups = np.repeat(np.arange(54), [6] * 50 + [30, 30, 120, 120]) if grouped else None
    assert_as_defined(library.host, library.array(x), x, y, groups, epsilon, method)


@on_the_reference
@pytest.mark.parametrize("several", [False, True])
def test_so_does_one_with_class_weights_or_several_labels(library, blobs, several):
    x, y = blobs(600, 12, CLASSES, noise=1.5)
    y, weights = (x[:, :CLASSES] > 1, None) if several else (y, "balanced")
    assert_as_defined(library.host, library.array(x), x, y, None, 5, class_weight=weights)


@pytest.mark.parametrize("grouped", [False, True])
def test_so_does_one_on_wide_sparse_rows(grouped):
    rng = np.random.default_rng(0)
    y, x = rng.integers(CLASSES, size=400), np.zeros((400, 2100), np.float32)
    x[np.arange(400)[:, None], rng.zipf(1.3, (400, 9)) % 2100], x[np.arange(400), 100 + y] = 1, 2
    x[::50] = 0
    groups = np.repeat(np.arange(102), [3] * 100 + [30, 70]) if grouped else None
    assert_as_defined(np.asarray, scipy.sparse.csr_array(x), x, y, groups, 60, sparse=True)


@pytest.mark.thorough(library=["jax cpu", "array_api_strict cpu"])
@pytest.mark.thorough(library=["torch cpu"], grouped=[True])
@pytest.mark.parametrize("grouped", [False, True])
def test_so_does_a_regressor(library, blobs, grouped):
    x, _ = blobs(600, 128, CLASSES, offset=1)
    x /= np.arange(1, 129, dtype=np.float32)
    y, groups = 1e9 + np.exp(x[:, 0] / 2, dtype=float), np.arange(600) // 30 if grouped else None
    epsilon = 3000 if grouped else 30
    if (case := ("regressor", grouped)) not in _defined:
        accountant = Accountant(calibrate_mu(epsilon, 1e-5), Noise(NoiseKey(SEED)))
        rows = WholeRows(strict.asarray(x), y, 1, groups)
        coef, intercept, link = private_regression.fit(rows, accountant, Options())[:3]
        _defined[case] = np.interp(x @ coef + intercept, *link)
    model = PrivateRegressor(epsilon, random_state=SEED).fit(library.array(x), y, groups)
    assert np.sqrt(np.mean((model.predict(x) - _defined[case]) ** 2)) < 0.02 * y.std()
    assert model.score(x, y) > 0.7


@pytest.mark.parametrize("scale", [300.0, 2.0**40])
def test_the_noise_is_gaussian_at_its_scale(scale):
    noise = Draw((3, 100_000), scale).make(np.random.default_rng(0)) / scale
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert 350 < np.sum(noise > 3) < 460
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.02


def test_symmetric_noise_has_a_draw_of_its_own_for_each_entry_of_a_triangle():
    noise = Draw((4000, 5, 5), 1e6, symmetric=True).make(np.random.default_rng(0)) / 1e6
    np.testing.assert_array_equal(noise, noise.transpose(0, 2, 1))
    rows, columns = np.triu_indices(5)
    expected = np.diag(np.where(rows == columns, 1, 0.5))
    np.testing.assert_allclose(np.cov(noise[:, rows, columns].T), expected, atol=0.07)


def test_one_seed_gives_the_same_noise_on_a_finer_grid():
    """At the larger scale, many entries are too near a tie for floats to round them."""
    coarse, fine = (
        Draw((10, 9, 9), scale, symmetric=True).make(np.random.default_rng(0)) / scale
        for scale in (2.0**20, 2.0**48)
    )
    np.testing.assert_allclose(fine, coarse, atol=1e-5)
