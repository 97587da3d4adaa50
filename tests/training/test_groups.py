"""Who counts as one person, and what a fit does when it is not told."""

import datetime
import decimal
import pickle
import uuid
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate

import refimpl
from refimpl import Budget, PrivacyLeakWarning, PrivateClassifier
from refimpl.data.batches import Batch, joined
from refimpl.training.noise_source import NoiseSource

PEOPLE = np.arange(600) % 150


def model(**settings):
    return PrivateClassifier(**{"classes": range(3), "random_state": 0, "steps": 2, **settings})


def halves(x, y, first, second):
    return [(x[:300], y[:300], first(PEOPLE[:300])), (x[300:], y[300:], second(PEOPLE[300:]))]


def each(function):
    return lambda people: [function(person) for person in people.tolist()]


DAY = datetime.date(2020, 1, 1)
SAME_IDS = {
    "int64, uint64": (lambda p: p + 2**62, lambda p: (p + 2**62).astype(np.uint64)),
    "a list past int64": (
        each(lambda p: p + 2**63 - 75),
        each(lambda p: np.uint64(p + 2**63 - 75)),
    ),
    "both signs": (each(lambda p: (2**63 + p) if p % 2 else -p),) * 2,
    "128 bits": (each(lambda p: 2**127 + p), each(lambda p: decimal.Decimal(2**127 + p))),
    "integers among floats": (each(lambda p: 2**60 + p if p else 0.0),) * 2,
    "int8, whole floats": (lambda p: (p - 75).astype(np.int8), lambda p: np.float32(p - 75)),
    "pandas, Arrow": (
        lambda p: pd.Series(p + 2**62, dtype="UInt64"),
        lambda p: pa.array(p + 2**62),
    ),
    "a category": (lambda p: pd.Categorical(p + 2**62), lambda p: p + 2**62),
    "UUIDs": (each(lambda p: uuid.UUID(int=p)), each(lambda p: str(uuid.UUID(int=p)))),
    "digests": (
        each(lambda p: bytes([255, p, 1])),
        lambda p: np.array([bytes([255, i, 1]) for i in p]),
    ),
    "dates": (
        each(lambda p: DAY + datetime.timedelta(p)),
        lambda p: (np.datetime64(DAY) + p).astype("datetime64[ns]"),
    ),
}


@pytest.mark.parametrize("spooled", [False, True])
@pytest.mark.parametrize("spellings", SAME_IDS.values(), ids=SAME_IDS)
def test_an_id_means_the_same_in_every_batch(blobs, spellings, spooled, tmp_path):
    x, y = blobs()
    found = model().fit(halves(x, y, *spellings), scratch=tmp_path if spooled else None)
    np.testing.assert_array_equal(found.coef_, model().fit(x, y, PEOPLE).coef_)


def test_a_person_with_a_hashed_id_counts_once(blobs, monkeypatch):
    x, y = blobs()
    counts, publish = [], NoiseSource.publish

    def spy(noise_source, name, spent, orders, use):
        [(total, _, unit)] = orders
        counts.append(total.take() * unit)
        return publish(noise_source, name, spent, orders, use)

    monkeypatch.setattr(NoiseSource, "publish", spy)
    ids = np.append(np.full(500, 2**62 + 1), np.arange(100))
    model().fit([(x[:250], y[:250], ids[:250]), (x[250:], y[250:], np.uint64(ids[250:]))])
    assert counts[0] == pytest.approx(100 + 500 / 512, abs=1e-9)  # 500 rows take 512 seats


def test_batches_are_joined_without_rounding_an_id():
    ids = np.array([2**62 + 1]), np.array([2**63 + 1], np.uint64), np.array([-1], np.int8)
    whole = joined([Batch(np.ones((1, 1)), None, part) for part in ids])
    assert whole.groups.tolist() == [2**62 + 1, 2**63 + 1, -1]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda p: p + 2.0**53, "row 300 of groups is the float 9007199254740992.0"),
        (lambda p: np.float32(p + 2**24), "too large to be an exact id"),
        (each(lambda p: 2**70 if p else 1e17), "row 300 of groups is the float 1e"),
        (each(lambda p: 2**70 if p else np.nan), "groups has a NaN"),
        (lambda p: pd.Series(p, dtype="Int64").shift(), "groups has a NaN"),
        (lambda p: np.ma.masked_equal(p, 2), "none missing, but row 302 is None"),
        (lambda p: np.float32(p / 10), "the same in a narrower float"),
    ],
)
def test_an_id_that_may_be_anyones_is_refused(blobs, second, cause):
    budget = Budget(2, 1e-5)
    with pytest.raises(ValueError, match=cause):
        model(budget=budget).fit(halves(*blobs(), lambda p: p / 10, second))
    assert budget.spent == 0


def test_ids_in_half_precision_are_refused(blobs):
    torch = pytest.importorskip("torch")
    x, y = map(torch.asarray, blobs())
    with pytest.raises(ValueError, match="too large to be an exact id"):
        model().fit(x, y, torch.arange(600).bfloat16())


def test_a_group_that_the_first_pass_did_not_see_is_refused(blobs):
    passes = iter([PEOPLE, PEOPLE, PEOPLE + 1])
    with pytest.raises(ValueError, match="changed between two passes"):
        model().fit(lambda: [(*blobs(), next(passes))])


@pytest.mark.parametrize("other", ["JOSÉ", "Jose\u0301", "José "])
def test_two_spellings_of_a_person_warn(blobs, other):
    with pytest.warns(PrivacyLeakWarning, match="count as two people"):
        model().fit(*blobs(), ["José", other, *map(str, range(598))])


def test_the_unit_is_enforced_and_saved(blobs, tmp_path):
    budget = Budget(2, 1e-5)
    for data in (blobs(), [[blobs()]]):
        with pytest.raises(ValueError, match="unit='group' needs groups"):
            model(unit="group", budget=budget).fit(*data)
    with pytest.raises(ValueError, match="unit='row' does not go with groups"):
        model(unit="row", budget=budget).fit(*blobs(), PEOPLE)
    with pytest.raises(ValueError, match="unit must be"):
        model(unit="person").fit(*blobs(), PEOPLE)
    assert budget.spent == 0
    model(unit="group").fit([(*blobs(), PEOPLE)]).save(tmp_path / "model")
    assert refimpl.load(tmp_path / "model").unit == "group"


def test_a_search_cannot_drop_the_groups(blobs):
    search = GridSearchCV(model(unit="group"), {"steps": [1, 2]}, cv=GroupKFold(2))
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        search.fit(*blobs(), groups=PEOPLE)
    with sklearn.config_context(enable_metadata_routing=True):
        best = search.fit(*blobs(), groups=PEOPLE).best_estimator_
        folds = cross_validate(
            model(), *blobs(), cv=GroupKFold(2), params={"groups": PEOPLE}, return_estimator=True
        )
    assert {m.privacy_report_.unit for m in [best, *folds["estimator"]]} == {"group"}


@pytest.mark.parametrize(("first", "second"), [(None, PEOPLE), (PEOPLE, None)])
def test_a_budget_that_pays_for_both_units_warns(blobs, first, second):
    estimator = model(budget=Budget(5, 1e-5))
    with warnings.catch_warnings(action="error"):
        estimator.fit(*blobs(), first).fit(*blobs(), first)
        spent = estimator.budget.spent
        with pytest.raises(PrivacyLeakWarning, match="unit 'row' and with the unit 'group'"):
            estimator.fit(*blobs(), second)
        assert estimator.budget.spent == spent
        estimator.fit(*blobs(), first)


def test_a_pickled_budget_holds_no_seed(blobs):
    budget = Budget(5, 1e-5)
    model(budget=budget, random_state=0x1122334455).fit(*blobs())
    assert (0x1122334455).to_bytes(5, "little") not in pickle.dumps(budget)


def test_a_delta_that_means_nothing_warns(blobs):
    budget = Budget(100, 1e-5)
    for make in (
        lambda: Budget(1, 0.1),
        lambda: model(delta=0.1).fit(*blobs(6)),
        lambda: model(delta=0.1, budget=budget).fit(*blobs(6)),
        lambda: model(delta=0.005).fit(*blobs()),
    ):
        with pytest.warns(PrivacyLeakWarning, match="too large to mean much") as caught:
            make()
        assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        model(delta=0.005).fit(*blobs(), PEOPLE)  # 150 people
        model(epsilon=1e-3).fit(*blobs())  # whose noisy count is huge


def test_a_list_of_narrow_floats_is_no_exact_id_either():
    with pytest.raises(ValueError, match="too large to be an exact id"):
        PrivateClassifier(classes=[0, 1]).fit(np.eye(2), [0, 1], [7, np.float32(2**24 + 1)])


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        ["7", "7.0"],
        [uuid.UUID(int=2**127 + 5), uuid.UUID(int=2**127 + 5).bytes],
        [datetime.datetime(2024, 1, 2, 10), "2024-01-02T10:00:00"],
    ],
)
def test_one_id_in_two_notations_warns(ids):
    with pytest.warns(PrivacyLeakWarning, match="count as two people"):
        PrivateClassifier(classes=[0, 1]).fit(np.eye(2), [0, 1], ids)
