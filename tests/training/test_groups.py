"""Who counts as one person, and what a fit does when it is not told."""

import datetime
import decimal
import functools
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
from property_tests.releases import watching
from refimpl import Budget, PrivacyLeakWarning, PrivateClassifier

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
    "UUIDs": (each(lambda p: uuid.UUID(int=p + 1)), each(lambda p: str(uuid.UUID(int=p + 1)))),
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


def test_a_person_with_a_hashed_id_counts_once(blobs):
    x, y = blobs()
    ids = np.append(np.full(500, 2**62 + 1), np.arange(100))
    with watching() as seen:
        model().fit([(x[:250], y[:250], ids[:250]), (x[250:], y[250:], np.uint64(ids[250:]))])
    count = next(own.exact / own.bound for own in seen if own.name == "count")
    assert count == pytest.approx(100 + 500 / 512, abs=1e-9)  # 500 rows take 512 seats


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda p: p + 2.0**53, "row 300 of groups is 9007199254740992.0, a float so large"),
        (lambda p: np.float32(p + 2**24), "may have been rounded"),
        (each(lambda p: 2**70 if p else 1e17), "row 300 of groups is 1e"),
        (each(lambda p: 2**70 if p else np.nan), "row 300 of groups is missing"),
        (lambda p: pd.Series(p, dtype="Int64").shift(), "row 300 of groups is missing"),
        (lambda p: np.ma.masked_equal(p, 2), "row 302 of groups is missing"),
        (lambda p: np.float32(p / 10), "row 301 of groups is 0.1"),
    ],
)
def test_an_id_that_may_be_anyones_is_refused(blobs, second, cause):
    budget = Budget(2, 1e-5)
    with pytest.raises(ValueError, match=cause):
        model(budget=budget).fit(halves(*blobs(), lambda p: p, second))
    assert budget.spent == 0


def test_ids_in_half_precision_are_refused(blobs):
    torch = pytest.importorskip("torch")
    x, y = map(torch.asarray, blobs())
    with pytest.raises(ValueError, match="may have been rounded"):
        model().fit(x, y, torch.arange(600).bfloat16())


def test_a_group_that_the_first_pass_did_not_see_is_refused(blobs):
    passes = iter([PEOPLE, PEOPLE, PEOPLE + 1])
    with pytest.raises(ValueError, match="changed between two passes"):
        model().fit(lambda: [(*blobs(), next(passes))])


ALIKE = {
    "case and form": (lambda p: f"José {p}", lambda p: f" JOSE\u0301{p}\u200b"),
    "leading zeros": (lambda p: f"c-{p}", lambda p: f"C-{p:05}"),
    "notation": (lambda p: f"{p:04}", lambda p: f"{p:e}"),
    "UUIDs": (
        lambda p: uuid.UUID(int=3**80 // 2**16 * 2**16 + 256 * p),
        lambda p: (3**80 // 2**16 * 2**16 + 256 * p).to_bytes(16),
    ),
    "times": (
        lambda p: DAY + datetime.timedelta(p),
        lambda p: f"{DAY + datetime.timedelta(p)} 01:00:00+01:00",
    ),
}


@pytest.mark.parametrize("spellings", ALIKE.values(), ids=ALIKE)
def test_ids_that_look_alike_are_protected_as_one_person(blobs, spellings):
    x, y = blobs()
    batches, expected = halves(x, y, *map(each, spellings)), model().fit(x, y, PEOPLE)
    np.testing.assert_array_equal(model().fit(batches).coef_, expected.coef_)
    scores = (
        expected.private_score(*data, epsilon=1, random_state=0)
        for data in ([batches], [[(x, y, PEOPLE)]])
    )
    assert next(scores).accuracy == next(scores).accuracy


def test_a_stores_look_alikes_are_one_person_in_its_private_model(blobs):
    def private(ids, **settings):
        store = refimpl.RemovableClassifier("squared", classes=range(3)).fit(*blobs(60), ids)
        return store.train_private(model(**settings))

    one, two = ([f"{name}{i}" for name in names for i in range(30)] for names in ("pp", "pP"))
    np.testing.assert_array_equal(private(two).coef_, private(one).coef_)
    with pytest.raises(ValueError, match="several rows"):
        private(two, unit="row")


@pytest.mark.parametrize("marker", ["", "nan", "n/a", "NULL"])
def test_text_that_marks_a_missing_group_is_refused(blobs, marker):
    with pytest.raises(ValueError, match="marks a missing id"):
        model().fit(*blobs(), [marker, *map(str, PEOPLE[1:])])


@pytest.mark.parametrize("name", ["y", "groups"])
def test_a_series_in_another_order_than_the_frame_is_refused(blobs, name):
    x, y = blobs()
    frame = pd.DataFrame(x).sample(frac=1, random_state=0)
    columns = {"y": pd.Series(y), "groups": pd.Series(PEOPLE)}
    aligned = {key: series.loc[frame.index] for key, series in columns.items()}
    wrong, fitted = aligned | {name: columns[name]}, model().fit(frame, **aligned)
    for work in (model().fit, functools.partial(fitted.private_score, epsilon=1)):
        for X, more in ((frame, wrong), ([frame], wrong), ([(frame, *wrong.values())], {})):
            with pytest.raises(ValueError, match=r"the index of \w+ is not that of"):
                work(X, **more)
    parts = [frame[:300], frame[300:]]
    np.testing.assert_array_equal(model().fit(parts, **aligned).coef_, fitted.coef_)


def test_a_frame_that_names_its_people_needs_groups_or_the_unit(blobs):
    x, y = blobs()
    frame = pd.DataFrame(x, columns=list("abcdefgh")).assign(user_id=PEOPLE / 150)
    for X in (frame, [frame], frame.set_index("user_id")):
        with pytest.raises(ValueError, match="'user_id' of X is named like an id"):
            model().fit(X, y)
    assert model(unit="row").fit(frame, y).privacy_report_.unit == "row"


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
def test_a_budget_that_pays_for_both_units_refuses(blobs, first, second):
    estimator = model(budget=Budget(5, 1e-5))
    with warnings.catch_warnings(action="error"):
        estimator.fit(*blobs(), first).fit(*blobs(), first)
        spent = estimator.budget.spent
        with pytest.raises(ValueError, match="would then hold for neither unit"):
            estimator.fit(*blobs(), second)
        assert estimator.budget.spent == spent
        estimator.fit(*blobs(), first)


def test_a_pickled_budget_holds_no_seed(blobs):
    budget = Budget(5, 1e-5)
    model(budget=budget, random_state=0x1122334455).fit(*blobs())
    assert (0x1122334455).to_bytes(5, "little") not in pickle.dumps(budget)


def test_a_delta_that_means_nothing_is_refused(blobs):
    budget = Budget(100, 1e-5)
    for make in (
        lambda: Budget(1, 0.1),
        lambda: model(delta=0.1).fit(*blobs(6)),
        lambda: model(delta=0.1, budget=budget).fit(*blobs(6)),
    ):
        with pytest.raises(ValueError, match="too large to mean much"):
            make()
    with pytest.warns(PrivacyLeakWarning, match="too large to mean much"):
        model(delta=0.005).fit(*blobs())
    with warnings.catch_warnings(action="error"):
        model(delta=0.005).fit(*blobs(), PEOPLE)  # 150 people
        model(epsilon=1e-3).fit(*blobs())  # whose noisy count is huge


def test_a_list_of_narrow_floats_is_no_exact_id_either():
    with pytest.raises(ValueError, match="may have been rounded"):
        PrivateClassifier(classes=[0, 1]).fit(np.eye(2), [0, 1], [7, np.float32(2**24 + 1)])
