"""One charge on a budget's file covers one line of noisy values, however it is resumed."""

import itertools
import json
import shutil
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

from refimpl import Budget, BudgetExceededError, PrivateClassifier, container
from refimpl.accounting.on_disk import DiskAccount
from refimpl.training.checkpoint import Checkpoint
from tests import SAMPLES
from tests.accounting.forks import KILLED, die, finish, needs_fork, start
from tests.training.test_checkpoint import files, stopping_after

pytestmark = needs_fork
X, Y = np.eye(4), [0, 1, 0, 1]
WRITES = [
    (container, "write"),
    (container, "write_atomically"),
    (DiskAccount, "charge"),
    (DiskAccount, "advance"),
]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(checkpoint, budget="budget", epsilon=1, **settings):
    budget = budget and Budget.open(budget)
    model = PrivateClassifier(epsilon, classes=[0, 1], steps=2, budget=budget, **settings)
    return model.fit(X, Y, checkpoint=checkpoint).coef_


def charges():
    return len(Budget.open("budget").history)


@pytest.mark.thorough(kills=[1000])
@pytest.mark.parametrize(("method", "kills"), [("auto", 8), ("auto", 1000), ("newton", 1000)])
def test_a_fit_killed_before_any_of_its_writes_pays_once(method, kills):
    """Three writes start a fit, and each value takes three more."""

    def killed(writes):
        count = itertools.count()

        def dying(write):
            return lambda *a, **k: die() if next(count) == writes else write(*a, **k)

        with ExitStack() as stack:
            for owner, name in WRITES:
                stack.enter_context(mock.patch.object(owner, name, dying(getattr(owner, name))))
            fit(f"fit{writes}", f"budget{writes}", method=method, random_state=0)

    for writes in range(kills):
        budget = Budget.create(f"budget{writes}", 1, 1e-5)  # which can pay only once
        status = finish(start(killed, writes))
        before = files(budget.path.with_name(f"fit{writes}"))
        assert len(budget.history) == (writes > 2)  # after the checkpoint's first two files
        resumed = fit(f"fit{writes}", budget.path, method=method, random_state=0)
        assert before.items() <= files(budget.path.with_name(f"fit{writes}")).items()
        assert len(budget.history) == 1
        if writes > 2:
            unbroken = fit(None, None, method=method, random_state=0)
            np.testing.assert_array_equal(resumed, unbroken)
        if status != KILLED:
            break
    assert (status, writes >= 7) == (KILLED if kills == 8 else 0, True)


@pytest.mark.parametrize("writes", [1, 3])
def test_a_copy_or_an_older_backup_pays_in_full(writes):
    Budget.create("budget", 1.5, 1e-5)  # two fits
    with stopping_after(writes):
        fit("first")
    for name in ("second", "third"):
        shutil.copytree("first", name)
    with stopping_after(1):
        fit("first")
    assert charges() == 1
    second = fit("second")
    assert charges() == 2
    with pytest.raises(BudgetExceededError):
        fit("third")
    assert not np.allclose(fit("first"), second)
    np.testing.assert_array_equal(fit(shutil.copytree("second", "finished")), second)
    assert charges() == 2


def test_no_backup_of_a_finished_fit_draws_even_the_last_value_again():
    Budget.create("budget", 1, 1e-5)
    record, backups = Checkpoint.record, []

    def backed_up(self, index, *release):
        backups.append(shutil.copytree("fit", f"before{index}"))
        record(self, index, *release)

    with mock.patch.object(Checkpoint, "record", backed_up):
        fit("fit")
    assert len(backups) > 2
    for backup in backups:
        with pytest.raises(BudgetExceededError):
            fit(backup)


def test_a_copy_that_drew_as_many_values_elsewhere_pays_in_full():
    Budget.create("budget", 5, 1e-5)
    with stopping_after(3):
        fit("first")
    fit(shutil.copytree("first", "copy"), budget=None)
    fit("first")
    fit("copy")
    assert charges() == 2


def test_of_two_copies_that_are_resumed_at_once_only_one_goes_on():
    Budget.create("budget", 1, 1e-5)
    with stopping_after(3):
        fit("first")
    shutil.copytree("first", "copy")
    record = Checkpoint.record

    def overtaken(self, *release):
        if self.folder.name == "first":
            fit("copy")
        record(self, *release)

    with (
        mock.patch.object(Checkpoint, "record", overtaken),
        pytest.raises(ValueError, match="another copy of this checkpoint has gone on"),
    ):
        fit("first")
    with pytest.raises(BudgetExceededError):
        fit("first")


@pytest.mark.parametrize("payer", [None, "other"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_checkpoint_begun_without_this_budget_pays_in_full_once(payer, is_finished):
    Budget.create("budget", 1, 1e-5)
    Budget.create("other", 1, 1e-5)
    with stopping_after(3):
        fit("fit", payer)
    if is_finished:
        fit("fit", payer)
    np.testing.assert_array_equal(fit("fit"), fit("fit"))
    assert Budget.open("budget").spent == pytest.approx(1)


def test_a_checkpoint_of_an_earlier_release_pays_once():
    sample = json.loads((SAMPLES / "private_fit_v1.json").read_text())
    shutil.copytree(SAMPLES / "private_fit_v1", "fit")
    model = PrivateClassifier(**sample["settings"], budget=Budget.create("budget", 100, 1e-5))
    for _ in range(2):
        model.fit(np.float32(sample["rows"]), sample["labels"], checkpoint="fit")
    assert charges() == 1


def test_a_paid_checkpoint_does_not_pay_for_a_larger_epsilon():
    Budget.create("budget", 1, 1e-5)
    with stopping_after(1):
        fit("fit")
    with pytest.raises(ValueError, match="differs in its epsilon"):
        fit("fit", epsilon=8)
    with mock.patch.object(Checkpoint, "_require_same"), pytest.raises(BudgetExceededError):
        fit("fit", epsilon=8)
    fit("fit")


def test_a_seeded_checkpoint_from_elsewhere_shares_noise_with_no_other_fit():
    Budget.create("budget", 5, 1e-5)
    for name in ("first", "second"):
        with stopping_after(3):
            fit(name, None, random_state=0)
    assert not np.allclose(fit("first", random_state=0), fit(None, random_state=0))
    with pytest.raises(ValueError, match="noise stream of the budget's charge 1"):
        fit("second", random_state=0)
    assert charges() == 2
