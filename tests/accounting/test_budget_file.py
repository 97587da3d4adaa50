"""A budget on disk, in one process."""

import os
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from refimpl import Budget, BudgetExceededError, PrivacyLeakWarning, PrivateClassifier
from refimpl.accounting import calibrate_mu, database, gaussian_epsilon
from refimpl.accounting.charges import Balance
from refimpl.training import noise_source
from tests import SAMPLES

X, Y, PEOPLE = np.eye(4), [0, 1, 0, 1], [0, 0, 1, 2]
UNREADABLE = mock.Mock(side_effect=AssertionError("the rows were read"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "budget"


@pytest.fixture
def budget(path):
    return Budget.create(path, 2, 1e-5)


@pytest.fixture(params=["memory", "disk"])
def either(request, path):
    return Budget(2, 1e-5) if request.param == "memory" else Budget.create(path, 2, 1e-5)


def model(budget, epsilon=1, **settings):
    return PrivateClassifier(epsilon, classes=[0, 1], steps=1, budget=budget, **settings)


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def test_fits_evaluations_and_own_releases_share_one_total(either):
    model(either, random_state=0).fit(X, Y).private_score(X, Y, epsilon=0.5)
    either.spend(0.1, "a count")
    mus = [calibrate_mu(1, 1e-5), calibrate_mu(0.5, 1e-5), 0.1]
    assert [(c.kind, c.name, c.mu, c.unit, c.seeded) for c in either.history] == [
        ("fit", "", mus[0], "row", True),
        ("evaluation", "", mus[1], "row", False),
        ("release", "a count", mus[2], None, False),
    ]
    assert either.spent == pytest.approx(gaussian_epsilon(np.linalg.norm(mus), 1e-5))
    with pytest.raises(BudgetExceededError, match="the fit needs epsilon=2 "):
        model(either, 2).fit(UNREADABLE)
    with pytest.raises(BudgetExceededError, match="the evaluation needs"):
        model(None).fit(X, Y).private_score(UNREADABLE, epsilon=2, budget=either)
    model(either, either.remaining).fit(X, Y)
    with pytest.raises(BudgetExceededError, match="the release needs"):
        either.spend(1e-3, "one more")
    assert (len(either.history), either.spent) == (4, pytest.approx(2))


def test_a_cost_that_floats_would_round_away_is_refused(either):
    either.spend(calibrate_mu(2, 1e-5), "all of it")
    with pytest.raises(BudgetExceededError):
        either.spend(5e-324, "the least")


@pytest.mark.parametrize(
    "bad",
    [
        *({"mu": mu} for mu in (0, -1, np.nan, np.inf, "1")),
        *({"name": name} for name in ("", None, "n" * 5000)),
        {"unit": "person"},
    ],
)
def test_a_bad_charge_is_named_and_costs_nothing(bad):
    budget = Budget(2, 1e-5)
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
        model(budget).fit(X * np.nan, Y)
    with pytest.raises(ValueError, match="epsilon is too small"):
        model(budget, 1e-7, delta=1e-20).fit(X, Y, PEOPLE)
    assert (budget.history, budget.unit, budget.remaining) == ((), None, 2)


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_the_charge_is_on_disk_before_any_noisy_value_and_stays(budget, path, method):
    def stop(*_):
        raise InterruptedError(len(Budget.open(path).history))

    with (
        mock.patch.object(noise_source, "in_units", stop),
        pytest.raises(InterruptedError, match=r"^1$"),
    ):
        model(budget, method=method).fit(X, Y)
    assert budget.spent == pytest.approx(1)


@pytest.mark.parametrize(
    ("mu", "unit", "refusal"), [(0.5, None, "the fit needs"), (0.01, "group", "each group")]
)
def test_a_rival_that_charges_while_the_rows_are_read_stops_the_fit(
    budget, path, mu, unit, refusal
):
    def rival(*_):
        Budget.open(path).spend(mu, "rival", unit=unit)
        return None, None

    with (
        mock.patch("refimpl.training.job.PrivateFit._public_settings", rival),
        mock.patch.object(noise_source, "in_units", side_effect=AssertionError),
        pytest.raises((BudgetExceededError, ValueError), match=refusal),
    ):
        model(budget).fit(X, Y)
    assert [charge.name for charge in budget.history] == ["rival"]


@pytest.mark.parametrize("by", ["creation", "the first charge"])
@pytest.mark.parametrize(("unit", "own", "other"), [("row", None, PEOPLE), ("group", PEOPLE, None)])
def test_a_file_has_one_unit(path, by, unit, own, other):
    budget = Budget.create(path, 5, 1e-5, unit=unit if by == "creation" else None)
    if by != "creation":
        model(budget).fit(X, Y, own)
    before = budget.history
    for work in (
        lambda: model(budget).fit(X, Y, other),
        lambda: model(None).fit(X, Y, other).private_score(X, Y, other, epsilon=1, budget=budget),
        lambda: budget.spend(0.1, "a count", unit="row" if unit == "group" else "group"),
    ):
        with pytest.raises(ValueError, match=f"protects each {unit}, but"):
            work()
    assert (budget.history, Budget.open(path).unit) == (before, unit)
    model(budget).fit(X, Y, own)


def test_memory_warns_of_an_own_release_in_the_other_unit():
    budget = Budget(2, 1e-5)
    budget.spend(0.1, "rows", unit="row")
    with pytest.warns(PrivacyLeakWarning, match="unit 'row' and with the unit 'group'"):
        budget.spend(0.1, "people", unit="group")
    assert budget.unit is None


def test_the_file_is_the_same_whatever_the_seed_and_the_rows(budget, path, tmp_path):
    def contents(seed, *data):
        copy = shutil.copy(path, tmp_path / f"budget{seed}")
        with mock.patch("secrets.token_hex", return_value="0" * 32):
            fitted = model(Budget.open(copy), random_state=seed)
            fitted.fit(*data, checkpoint=tmp_path / str(seed)).private_score(*data, epsilon=1)
        return copy.read_bytes()

    with mock.patch("refimpl.accounting.charges.datetime") as clock:
        clock.now().strftime.return_value = "2030-01-01T00:00:00Z"
        assert contents(1, X, Y) == contents(2, np.ones((9, 4)), [1] * 9) != path.read_bytes()


def test_one_seed_gives_each_fit_its_own_noise_and_a_new_file_repeats_them(tmp_path):
    def two_fits(path):
        Budget.create(path, 2, 1e-5)
        return [model(Budget.open(path), random_state=0).fit(X, Y).coef_ for _ in range(2)]

    first, second = two_fits(tmp_path / "a")
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(two_fits(tmp_path / "b"), [first, second])


def test_clones_and_pickles_spend_the_same_file_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = Budget.create("50% é?mode=ro#.db", 2, 1e-5)
    monkeypatch.chdir(tmp_path.parent)
    clone(model(budget)).fit(X, Y)
    pickle.loads(pickle.dumps(model(budget))).fit(X, Y)
    assert len(budget.history) == 2
    assert os.listdir(tmp_path) == ["50% é?mode=ro#.db"]


def test_a_pickled_model_predicts_without_the_file_but_does_not_fit(budget, path):
    pickled = pickle.dumps(model(budget).fit(X, Y))
    path.unlink()
    assert len(pickle.loads(pickled).predict(X)) == 4
    with pytest.raises(FileNotFoundError, match="no such budget"):
        pickle.loads(pickled).fit(UNREADABLE)
    assert not path.exists()


def test_threads_cannot_overspend(budget):
    with ThreadPoolExecutor(8) as pool:
        fits = [pool.submit(model(budget).fit, X, Y) for _ in range(8)]
    assert [type(fit.exception()) for fit in fits].count(BudgetExceededError) == 5
    assert len(budget.history) == 3


def test_create_replaces_nothing(budget, path, tmp_path):
    budget.spend(0.1, "a count")
    (tmp_path / "link").symlink_to("nowhere")
    (tmp_path / "moved-journal").write_text("left by a kill")
    for name in ("budget", "link", "."):
        with pytest.raises(FileExistsError, match="never replaces"):
            Budget.create(tmp_path / name, 9, 1e-5)
    with mock.patch.object(database, "_require_vacant"), pytest.raises(FileExistsError):
        Budget.create(path, 9, 1e-5)  # as when another process is just ahead
    for name in ("moved", "budget-journal", "n" * 250):
        with pytest.raises(ValueError, match="journal"):
            Budget.create(tmp_path / name, 9, 1e-5)
    with pytest.raises(FileNotFoundError, match="missing/budget"):
        Budget.create(tmp_path / "missing/budget", 9, 1e-5)
    assert sorted(os.listdir(tmp_path)) == ["budget", "link", "moved-journal"]
    assert (Budget.open(path).epsilon, len(budget.history)) == (2, 1)


def test_a_file_system_without_hard_links_is_named(path):
    with (
        mock.patch("os.link", side_effect=PermissionError(1, "Operation not permitted")),
        pytest.raises(PermissionError, match="hard links"),
    ):
        Budget.create(path, 2, 1e-5)
    assert os.listdir(path.parent) == []


def foreign(path):
    path.unlink()
    execute(path, "CREATE TABLE budget (epsilon)")


FAULTS = {
    "missing": (os.unlink, "no such budget"),
    "empty": (lambda path: path.write_bytes(b""), "not a budget"),
    "text": (lambda path: path.write_text("epsilon = 2"), "not a budget"),
    "a folder": (lambda path: (path.unlink(), path.mkdir()), "not a budget"),
    "foreign": (foreign, "not a budget"),
    "cut short": (lambda path: os.truncate(path, 5000), "damaged"),
    "later": (lambda path: execute(path, "PRAGMA user_version = 4"), "version 4.*upgrade"),
    "total edited": (lambda path: execute(path, "UPDATE budget SET used = '0'"), "damaged"),
    "table dropped": (lambda path: execute(path, "DROP TABLE budget"), "damaged"),
    "charge deleted": (lambda path: execute(path, "DELETE FROM charges"), "damaged|lost charges"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_is_named_and_pays_for_nothing(budget, path, fault):
    budget.spend(0.1, "a count")
    damage, cause = FAULTS[fault]
    damage(path)
    before = {file: file.is_file() and file.read_bytes() for file in path.parent.iterdir()}
    for work in (lambda: Budget.open(path), lambda: model(budget).fit(UNREADABLE)):
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            work()
    assert {file: file.is_file() and file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.thorough(step=[1])
@pytest.mark.parametrize("step", [7, 1])
def test_no_changed_byte_changes_what_was_spent(path, step):
    whole = (SAMPLES / "budget_v2.sqlite").read_bytes()
    path.write_bytes(whole)
    expected, refused = (Budget.open(path).spent, Budget.open(path).history), 0
    for place in [i for i, byte in enumerate(whole) if byte][::step]:
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        try:
            budget = Budget.open(path)
            assert (budget.spent, budget.history) == expected
        except (ValueError, OSError):
            refused += 1
    assert refused > 700 / step


def test_a_replaced_or_rolled_back_file_is_refused_by_whoever_had_opened_it(budget, path, tmp_path):
    older = shutil.copy(path, tmp_path / "older")
    budget.spend(0.1, "a count")
    os.replace(older, path)
    Budget.open(path).spend(0.1, "another")
    with pytest.raises(ValueError, match="lost charges"):
        model(budget).fit(UNREADABLE)
    path.unlink()
    Budget.create(path, 2, 1e-5)
    with pytest.raises(ValueError, match="replaced by another budget"):
        model(budget).fit(UNREADABLE)


def test_a_file_that_stays_locked_is_named(budget, path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TimeoutError, match="has been locked"):
            model(budget).fit(UNREADABLE)
    assert budget.history == ()


def test_the_sample_of_format_version_2_opens_and_spends(path):
    budget = Budget.open(shutil.copy(SAMPLES / "budget_v2.sqlite", path))
    assert (budget.epsilon, budget.delta, budget.unit) == (3, 1e-6, "group")
    assert [(c.kind, c.name, round(c.epsilon, 2)) for c in budget.history] == [
        ("fit", "week 1", 1),
        ("evaluation", "week 1", 0.5),
        ("release", "naïve count", 0.5),
    ]
    model(budget, budget.remaining, delta=1e-6).fit(X, Y, PEOPLE)
    assert budget.spent == pytest.approx(3)


def test_a_released_pickle_has_a_history_and_pickles_again():
    budget = pickle.loads((SAMPLES / "9a92d77/budget.pickle").read_bytes())
    for copy in (budget, pickle.loads(pickle.dumps(budget))):
        assert [(c.time, c.kind, c.epsilon) for c in copy.history] == [
            (None, "fit", pytest.approx(4))
        ]
        with pytest.raises(BudgetExceededError, match="copy"):
            copy.spend(0.1, "a count")
