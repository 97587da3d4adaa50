import copy
import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from refimpl import Budget, BudgetExceededError, NoiseKey, PrivateClassifier
from refimpl.accounting import calibrate_mu, gaussian_delta, gaussian_epsilon
from refimpl.accounting.budget import paying
from refimpl.accounting.charges import Request
from refimpl.accounting.gaussian import rdp_mu
from refimpl.mechanisms.exact_sum import ExactSum
from refimpl.mechanisms.releases import Accountant, Noise


@pytest.mark.parametrize(
    ("epsilon", "exact", "rdp"),
    [(0.1, 0.0325208, 0.0207947), (1, 0.2680511, 0.2040585), (8, 1.6660306, 1.4485415)],
)
def test_known_values_of_mu(epsilon, exact, rdp):
    assert calibrate_mu(epsilon, 1e-5) == pytest.approx(exact, abs=1e-7)
    assert rdp_mu(epsilon, 1e-5) == pytest.approx(rdp, abs=1e-7)


def test_limits():
    assert (gaussian_epsilon(0, 1e-5), gaussian_epsilon(math.inf, 1e-5)) == (0, math.inf)
    assert (gaussian_delta(0, 1), gaussian_delta(math.inf, 1)) == (0, 1)
    assert gaussian_epsilon(1e200, 1e-5) == math.inf
    with pytest.raises(ValueError, match="mu"):
        gaussian_epsilon(math.nan, 1e-5)


def test_dp_accounting_finds_the_reported_epsilon_from_the_releases(method, blobs):
    dp = pytest.importorskip("dp_accounting")
    report = PrivateClassifier(2, classes=range(3), method=method).fit(*blobs()).privacy_report_
    peer = dp.pld.PLDAccountant()
    for release in report.releases:
        peer.compose(dp.GaussianDpEvent(release.scale / release.sensitivity))
    assert peer.get_epsilon(report.delta) == pytest.approx(report.epsilon, rel=1e-3)


def test_the_accountant_refuses_a_release_beyond_the_budget():
    accountant = Accountant(1.0, Noise(NoiseKey()))
    total = ExactSum(lambda: np.zeros(2, np.int64), (2,), 1, np.zeros(0))
    accountant.release("first", total, 1.0, 0.6)
    with pytest.raises(RuntimeError, match="overspend"):
        accountant.release("second", total, 1.0, 0.401)
    assert [release.name for release in accountant.releases] == ["first"]


def model_on(budget, epsilon=1.0, **settings):
    return PrivateClassifier(epsilon, classes=range(3), budget=budget, **settings)


def test_fits_share_a_budget_until_it_runs_out(blobs):
    budget = Budget(2, 1e-5)
    assert (budget.spent, budget.remaining) == (0, 2)
    model_on(budget).fit(*blobs())
    assert budget.spent == pytest.approx(1)
    model_on(budget).fit(*blobs())
    assert budget.spent == pytest.approx(gaussian_epsilon(2**0.5 * 0.2680511, 1e-5))
    model_on(budget, budget.remaining).fit(*blobs())
    assert budget.spent == pytest.approx(2)
    with pytest.raises(BudgetExceededError, match="remains"):
        model_on(budget, 0.01).fit(*blobs())


def test_one_fit_can_take_the_whole_budget(blobs):
    budget = Budget(1, 1e-5)
    model_on(budget).fit(*blobs())
    assert budget.remaining == 0


def test_a_fit_that_cannot_pay_reads_no_row():
    class Unreadable:
        def __array__(self, *args, **kwargs):
            raise AssertionError("a row was read")

    with pytest.raises(BudgetExceededError):
        model_on(Budget(0.5, 1e-5)).fit(Unreadable(), Unreadable())


def test_a_fit_that_fails_after_a_release_stays_paid_for(blobs, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("refimpl.algorithms.private_descent.release_temperature", interrupt)
    budget = Budget(2, 1e-5)
    with pytest.raises(KeyboardInterrupt):
        model_on(budget).fit(*blobs())
    assert budget.spent == pytest.approx(1)


def test_a_refund_returns_its_own_cost_alone_and_frees_no_stream_in_use():
    budget = Budget(5, 1e-5)
    refunded = paying(budget, Request("fit", 0.1))
    refunded.__enter__()
    with paying(budget, Request("fit", 0.5, has_released=lambda: True)) as kept:
        refunded.__exit__(None, None, None)
    assert budget.spent == pytest.approx(gaussian_epsilon(0.5, 1e-5))
    with paying(budget, Request("fit", 0.1)) as later:
        assert later.stream != kept.stream


def test_copies_are_the_same_ledger():
    budget = Budget(1, 1e-5)
    assert copy.copy(budget) is copy.deepcopy(budget) is clone(model_on(budget)).budget is budget


def test_a_grid_search_cannot_multiply_the_budget(blobs):
    budget = Budget(1.5, 1e-5)
    search = GridSearchCV(model_on(budget), {"steps": [2, 3]}, cv=2, error_score="raise")
    with pytest.raises(BudgetExceededError):
        search.fit(*blobs())
    assert 1 < budget.spent <= 1.5


def test_an_unpickled_budget_can_be_read_but_not_spent(blobs):
    model = pickle.loads(pickle.dumps(model_on(Budget(5, 1e-5)).fit(*blobs())))
    assert model.budget.spent == pytest.approx(1)
    with pytest.raises(BudgetExceededError, match="unpickled"):
        model.fit(*blobs())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_budget_refuses_to_spend():
    budget = Budget(5, 1e-5)

    def child():
        with pytest.raises(BudgetExceededError, match="fork"):
            budget.spend(0.1, "a count")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_threads_cannot_overspend(blobs):
    budget = Budget(2, 1e-5)  # three and a half fits at epsilon 1
    with ThreadPoolExecutor(8) as pool:
        fits = [pool.submit(model_on(budget).fit, *blobs()) for _ in range(8)]
    assert sum(fit.exception() is None for fit in fits) == 3


def test_seeded_fits_on_one_budget_share_no_noise_yet_repeat(blobs):
    def two_fits():
        budget = Budget(5, 1e-5)
        return [model_on(budget, random_state=0).fit(*blobs()).coef_ for _ in range(2)]

    first, second = two_fits()
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(two_fits(), [first, second])
