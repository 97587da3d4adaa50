"""The rules of a budget, in memory and on disk alike."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from refimpl import Budget, BudgetExceededError, PrivateClassifier
from refimpl.accounting import calibrate_mu, gaussian_epsilon
from refimpl.accounting.charges import Balance
from refimpl.mechanisms.releases import Draw
from tests.accounting.forks import finish, needs_fork, start
from tests.accounting.test_budget_file import PEOPLE, UNREADABLE, X, Y, model

BAD = np.full((len(Y), 128), np.nan)  # a narrower array may be a table with empty cells


@pytest.fixture
def budget(new_budget):
    return new_budget(2, 1e-5)


def failing(error):
    """As the first noise is drawn."""
    return mock.patch.object(Draw, "make", side_effect=error)


def test_fits_share_a_budget_until_it_runs_out(budget):
    assert (budget.spent, budget.remaining) == (0, 2)
    model(budget).fit(X, Y)
    assert budget.spent == pytest.approx(1)
    model(budget).fit(X, Y)
    assert budget.spent == pytest.approx(gaussian_epsilon(2**0.5 * 0.2680511, 1e-5))
    model(budget, budget.remaining).fit(X, Y)
    assert budget.spent == pytest.approx(2)
    with pytest.raises(BudgetExceededError, match="remains"):
        model(budget, 0.01).fit(X, Y)


@pytest.mark.parametrize("delta", [1e-5, 1e-8])
def test_one_fit_with_no_delta_can_take_the_whole_budget(new_budget, delta):
    budget = new_budget(1, delta)
    report = model(budget).fit(X, Y).privacy_report_
    assert (budget.remaining, report.delta) == (0, delta)


def test_fits_evaluations_and_own_releases_share_one_total(budget):
    model(budget, random_state=0).fit(X, Y).private_score(X, Y, epsilon=0.5)
    budget.spend(0.1, "a count")
    mus = [calibrate_mu(1, 1e-5), calibrate_mu(0.5, 1e-5), 0.1]
    assert [(c.kind, c.name, c.mu, c.unit, c.seeded) for c in budget.history] == [
        ("fit", "", mus[0], "row", True),
        ("evaluation", "", mus[1], "row", False),
        ("release", "a count", mus[2], None, False),
    ]
    assert budget.spent == pytest.approx(gaussian_epsilon(np.linalg.norm(mus), 1e-5))
    with pytest.raises(BudgetExceededError, match="the fit needs epsilon=2 "):
        model(budget, 2).fit(UNREADABLE)
    with pytest.raises(BudgetExceededError, match="the evaluation needs"):
        model(None).fit(X, Y).private_score(UNREADABLE, epsilon=2, budget=budget)
    model(budget, budget.remaining).fit(X, Y)
    with pytest.raises(BudgetExceededError, match="the release needs"):
        budget.spend(1e-3, "one more")
    assert (len(budget.history), budget.spent) == (4, pytest.approx(2))


def test_a_cost_that_floats_would_round_away_is_refused(budget):
    budget.spend(calibrate_mu(2, 1e-5), "all of it")
    with pytest.raises(BudgetExceededError):
        budget.spend(5e-324, "the least")


@pytest.mark.parametrize(
    "bad",
    [
        *({"mu": mu} for mu in (0, -1, np.nan, np.inf, "1")),
        *({"name": name} for name in ("", None, "n" * 5000)),
        {"unit": "person"},
    ],
)
def test_a_bad_charge_is_named_and_costs_nothing(budget, bad):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} must"):
        budget.spend(**{"mu": 0.1, "name": "a count"} | bad)
    assert budget.history == ()


@given(
    st.floats(0.01, 50),
    st.floats(1e-12, 1e-3),
    st.floats(0, 0.99),
    st.integers(1, 1000),
    st.sampled_from([None, 4]),
)
def test_the_share_of_each_of_n_fits_is_affordable_and_tight(epsilon, delta, used, fits, digits):
    total = Fraction(calibrate_mu(epsilon, delta)) ** 2
    balance = Balance(epsilon, delta, total, total * Fraction(used))
    each = balance.remaining(fits, digits)

    def is_affordable(epsilon):
        return balance.used + fits * Fraction(calibrate_mu(epsilon, delta)) ** 2 <= total

    assert each == 0 or is_affordable(float(f"{each:.{digits or 17}g}"))
    assert not is_affordable(each * 1.002 + 1e-6)


def test_bad_input_costs_nothing_and_fixes_no_unit(budget):
    with pytest.raises(ValueError, match="NaN"):
        model(budget).fit(BAD, Y)
    with pytest.raises(ValueError, match="epsilon is too small"):
        model(budget, 1e-7, delta=1e-20).fit(X, Y, PEOPLE)
    assert (budget.history, budget.unit, budget.remaining) == ((), None, 2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError, OSError])
@pytest.mark.parametrize("kind", ["fit", "evaluation"])
def test_a_failure_after_a_charge_says_once_that_it_stays_spent(budget, kind, error):
    fitted = model(None).fit(X, Y)
    work = {
        "fit": lambda: model(budget).fit(X, Y),
        "evaluation": lambda: fitted.private_score(X, Y, epsilon=1, budget=budget),
    }
    with failing(error), pytest.raises(error) as caught:
        work[kind]()
    (note,) = caught.value.__notes__
    assert note.endswith(f"was charged epsilon=1 for this {kind}, which stays spent")
    assert budget.spent == pytest.approx(1)


def test_a_failure_with_no_charge_of_its_own_claims_none(budget):
    model(budget).fit(X, Y)
    with pytest.raises(ValueError, match="NaN") as bad_input:
        model(budget).fit(BAD, Y)
    with pytest.raises(BudgetExceededError) as refused:
        model(budget, 2).fit(X, Y)
    with failing(OSError), pytest.raises(OSError, match=r"^$") as unpaid:
        model(None).fit(X, Y)
    assert not any(hasattr(each.value, "__notes__") for each in (bad_input, refused, unpaid))


def test_a_failed_fit_with_a_checkpoint_says_how_to_go_on(budget, tmp_path):
    for _ in range(2):
        with failing(OSError), pytest.raises(OSError, match="stays spent; with the same checkp"):
            model(budget).fit(X, Y, checkpoint=tmp_path / "fit")
    model(budget).fit(X, Y, checkpoint=tmp_path / "fit")
    assert len(budget.history) == 1


@pytest.mark.parametrize("folder", ["checkpoint", "scratch"])
def test_a_folder_that_cannot_be_used_costs_nothing(budget, tmp_path, folder):
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError), match="file"):
        model(budget).fit([(X, Y)], **{folder: tmp_path / "file/folder"})
    assert budget.history == ()


@pytest.mark.parametrize(
    ("mu", "unit", "refusal"), [(0.5, None, "the fit needs"), (0.01, "group", "each group")]
)
def test_a_rival_that_charges_while_the_rows_are_read_stops_the_fit(budget, mu, unit, refusal):
    def batches():
        if not budget.history:
            budget.spend(mu, "rival", unit=unit)
        return [(X, Y)]

    with failing(AssertionError), pytest.raises((BudgetExceededError, ValueError), match=refusal):
        model(budget).fit(batches)
    assert [charge.name for charge in budget.history] == ["rival"]


@pytest.mark.parametrize("by", ["creation", "a fit", "a release"])
@pytest.mark.parametrize(("unit", "own", "other"), [("row", None, PEOPLE), ("group", PEOPLE, None)])
def test_a_budget_has_one_unit(new_budget, by, unit, own, other):
    budget = new_budget(5, 1e-5, unit=unit if by == "creation" else None)
    if by == "a fit":
        model(budget).fit(X, Y, own)
    if by == "a release":
        budget.spend(0.1, "a count", unit=unit)
    before = budget.history
    for work in (
        lambda: model(budget).fit(X, Y, other),
        lambda: model(None).fit(X, Y, other).private_score(X, Y, other, epsilon=1, budget=budget),
        lambda: budget.spend(0.1, "a count", unit="row" if unit == "group" else "group"),
    ):
        with pytest.raises(ValueError, match=f"protects each {unit}, but"):
            work()
    assert (budget.history, budget.unit) == (before, unit)
    model(budget).fit(X, Y, own)


def test_a_large_delta_is_refused_and_costs_nothing(new_budget, budget):
    for work in (
        lambda: new_budget(1, 0.01),
        lambda: model(budget, 0.1, delta=0.01).fit(UNREADABLE),
        lambda: model(None).fit(X, Y).private_score(UNREADABLE, epsilon=1, delta=0.5),
    ):
        with pytest.raises(ValueError, match="too large to mean much"):
            work()
    assert budget.history == ()


def test_copies_and_clones_are_the_same_budget(budget):
    assert copy.copy(budget) is copy.deepcopy(budget) is clone(model(budget)).budget is budget


def test_a_grid_search_cannot_multiply_the_budget(new_budget, blobs):
    budget = new_budget(1.5, 1e-5)
    estimator = PrivateClassifier(1, classes=range(3), budget=budget)
    search = GridSearchCV(estimator, {"steps": [2, 3]}, cv=2, error_score="raise")
    with pytest.raises(BudgetExceededError):
        search.fit(*blobs())
    assert 1 < budget.spent <= 1.5


def test_threads_cannot_overspend_and_share_no_noise(budget):
    with ThreadPoolExecutor(8) as pool:
        fits = [pool.submit(model(budget, random_state=0).fit, X, Y) for _ in range(8)]
    assert [type(fit.exception()) for fit in fits].count(BudgetExceededError) == 5
    weights = {fit.result().coef_.tobytes() for fit in fits if fit.exception() is None}
    assert len(weights) == len(budget.history) == 3


def test_one_seed_gives_each_fit_its_own_noise_and_a_new_budget_repeats_them(new_budget):
    def two_fits(budget):
        return [model(budget, random_state=0).fit(X, Y).coef_ for _ in range(2)]

    first, second = two_fits(new_budget(2, 1e-5))
    assert not np.allclose(first, second)
    other = new_budget(2, 1e-5)
    with pytest.raises(ValueError, match="NaN"):
        model(other, random_state=0).fit(BAD, Y)
    np.testing.assert_array_equal(two_fits(other), [first, second])


def test_a_pickle_reads_as_the_budget_does(budget):
    model(budget, random_state=0).fit(X, Y, PEOPLE)
    budget.spend(0.1, "a count")
    other = pickle.loads(pickle.dumps(budget))
    for name in ("epsilon", "delta", "unit", "spent", "remaining", "history"):
        assert getattr(other, name) == getattr(budget, name)


def test_a_pickle_of_a_budget_in_memory_refuses_to_spend():
    with pytest.raises(BudgetExceededError, match="unpickled"):
        pickle.loads(pickle.dumps(model(Budget(5, 1e-5)))).fit(UNREADABLE)


@needs_fork[0]
@needs_fork[1]
def test_a_forked_budget_in_memory_refuses_to_spend():
    budget = Budget(5, 1e-5)

    def child():
        assert budget.remaining == 5
        with pytest.raises(BudgetExceededError, match="fork"):
            budget.spend(0.1, "a count")

    assert finish(start(child)) == 0
