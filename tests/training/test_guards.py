"""What would make a report untrue: a large δ, dropped groups, copied rows, a wrapper's seed."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn import model_selection
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.datasets import load_digits, load_iris
from sklearn.ensemble import BaggingClassifier, VotingClassifier
from sklearn.feature_selection import RFECV
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import refimpl
from refimpl import Budget, PrivateClassifier
from refimpl.accounting import calibrate_mu
from refimpl.training import WithNames

PEOPLE = np.arange(600) // 10


def model(epsilon=1.0, **options):
    return PrivateClassifier(epsilon, **{"classes": range(3), "steps": 1} | options)


def cost(report):
    return sum((release.sensitivity / release.scale) ** 2 for release in report.releases) ** 0.5


@pytest.fixture
def budget():
    """One that the test must not charge."""
    yield (budget := Budget(10, 1e-5))
    assert budget.spent == 0


@pytest.fixture(scope="module")
def crowd(blobs):
    return blobs(110_000, width=2)


def test_the_default_delta_is_below_one_over_the_people(crowd, method):
    budget = Budget(1, 1e-5)
    report = model(method=method, budget=budget).fit(*crowd).privacy_report_
    assert (report.delta, report.mu) == (1e-6, calibrate_mu(1, 1e-6))
    assert report.epsilon <= 1
    assert 0.999 * report.mu < cost(report) <= report.mu
    assert sum(release.share for release in report.releases) == pytest.approx(1)
    assert budget.spent == pytest.approx(1)  # the most that any count could have cost


def test_few_people_and_a_chosen_delta_are_left_alone(crowd):
    x, y = crowd
    assert model().fit(x[:90_000], y[:90_000]).privacy_report_.delta == 1e-5
    assert model().fit(x, y, np.arange(len(y)) // 4).privacy_report_.delta == 1e-5
    assert model(1e-7).fit(x[:9], y[:9]).privacy_report_.delta == 1e-5  # whose count says nothing
    assert model(budget=Budget(1, 1e-8)).fit(x[:9], y[:9]).privacy_report_.delta == 1e-8
    with pytest.warns(refimpl.PrivacyLeakWarning, match="epsilon=1.14 at delta=1e-06"):
        assert model(delta=1e-5).fit(x, y).privacy_report_.delta == 1e-5


def test_a_reported_delta_holds_for_every_likely_count(crowd):
    x, y = (part[:98_995] for part in crowd)  # 7 deviations of 3 votes under 100,000
    reports = [model(random_state=seed).fit(x, y).privacy_report_ for seed in range(8)]
    assert {report.delta for report in reports} == {1e-5, 1e-6}
    assert max(map(cost, reports)) <= calibrate_mu(1, 1e-6)


def test_the_default_delta_reaches_checkpoints_files_and_scores(crowd, blobs, tmp_path):
    first, again = (model().fit(*crowd, checkpoint=tmp_path / "fit") for _ in range(2))
    np.testing.assert_array_equal(first.coef_, again.coef_)
    again.save(tmp_path / "model")
    loaded = refimpl.load(tmp_path / "model")
    assert (loaded.delta, loaded.privacy_report_) == (None, first.privacy_report_)
    small = model().fit(*blobs(width=2))
    assert small.private_score(*blobs(width=2), epsilon=1).delta == 1e-5
    score = small.private_score(*crowd, epsilon=1)
    assert score.delta == 1e-6
    assert cost(score) == pytest.approx(calibrate_mu(1, 1e-6))


def piped(estimator):
    return Pipeline([("unit", Normalizer()), ("head", estimator)])


@pytest.mark.parametrize("wrap", [clone, piped])
@pytest.mark.parametrize(
    "search",
    [
        lambda m, *data, **given: GridSearchCV(m, {}, cv=2).fit(*data, **given),
        lambda m, *data, **given: GridSearchCV(m, {}, cv=2, n_jobs=2).fit(*data, **given),
        lambda m, *data, **given: cross_validate(m, *data, n_jobs=2, **given),
        lambda m, *data, **given: RFECV(m).fit(*data, **given),
        model_selection.cross_val_score,
        model_selection.cross_val_predict,
        model_selection.learning_curve,
        model_selection.permutation_test_score,
    ],
)
def test_a_search_that_would_drop_the_groups_is_refused(blobs, budget, wrap, search):
    with pytest.raises(ValueError, match="only to its splitter"):
        search(wrap(model(budget=budget)), *blobs(), groups=PEOPLE)


def test_a_search_runs_if_the_groups_arrive_or_are_not_people(blobs):
    def unit(estimator, cv=2, **given):
        best = GridSearchCV(piped(estimator), {}, cv=cv).fit(*blobs(), **given).best_estimator_
        return best[-1].privacy_report_.unit

    assert unit(model()) == unit(model(unit="row"), GroupKFold(2), groups=PEOPLE) == "row"
    assert unit(model(), GroupKFold(2), groups=PEOPLE, head__groups=PEOPLE) == "group"
    with sklearn.config_context(enable_metadata_routing=True):
        assert unit(model(), GroupKFold(2), groups=PEOPLE) == "group"
        assert unit(model(unit="row"), GroupKFold(2), groups=PEOPLE) == "row"
        aliased = model().set_fit_request(groups="people")
        assert unit(aliased, GroupKFold(2), groups=PEOPLE // 2, people=PEOPLE) == "group"


class Wrapper(ClassifierMixin, BaseEstimator):
    def __init__(self, inner):
        self.inner = inner

    def fit(self, x, y):
        self.inner_ = clone(self.inner).fit(x, y)
        return self


@pytest.mark.parametrize("routing", [False, True])
def test_a_wrapper_that_takes_no_groups_is_refused_in_a_search(blobs, budget, routing):
    search = GridSearchCV(Wrapper(model(budget=budget)), {}, cv=GroupKFold(2))
    with (
        sklearn.config_context(enable_metadata_routing=routing),
        pytest.raises(ValueError, match="only to its splitter"),
    ):
        search.fit(*blobs(), groups=PEOPLE)


@pytest.mark.parametrize("wrap", [clone, piped])
def test_only_the_user_sets_a_seed(blobs, budget, wrap):
    with pytest.raises(ValueError, match="BaggingClassifier sets the random_state"):
        BaggingClassifier(wrap(model(budget=budget))).fit(*blobs())
    search = GridSearchCV(model(), {"random_state": [5]}, cv=2).fit(*blobs())
    assert search.best_estimator_.random_state == 5
    assert piped(model()).set_params(head__random_state=6)[-1].random_state == 6


def test_a_resampled_frame_is_refused_but_not_a_joined_one(blobs, budget):
    x, y = blobs()
    frame = pd.DataFrame(x).assign(y=y)
    joined = frame.set_axis(np.arange(600) % 300)
    fitted = model(8, steps=8).fit(joined.drop(columns="y"), y)
    assert fitted.score(x, y) > 0.9
    for drawn in (
        frame.sample(frac=1, replace=True, random_state=0),
        joined.sample(frac=3, replace=True, random_state=0),
        (frame > 0).sample(frac=1, replace=True, random_state=0).astype(int),
        frame.iloc[[*range(600), 7, 7]],
    ):
        rows, labels = drawn.drop(columns="y"), drawn["y"]
        for given in ((rows, labels), ([(rows[:300], labels[:300]), (rows[300:], labels[300:])],)):
            with pytest.raises(ValueError, match="sampling with replacement"):
                model(budget=budget).fit(*given)
            with pytest.raises(ValueError, match="sampling with replacement"):
                fitted.private_score(*given, epsilon=1, budget=budget)


def test_people_may_send_equal_rows_but_a_batch_may_not_come_twice(blobs, budget):
    answers, y = np.random.default_rng(0).integers(1, 3, (600, 3)), np.arange(200) % 3
    for order in (np.arange(600), np.lexsort([*answers.T, np.arange(600) // 200])):
        files = [pd.DataFrame(part) for part in np.split(answers[order], 3)]
        for given in ((pd.concat(files), np.tile(y, 3)), ([(file, y) for file in files],)):
            assert model().fit(*given).privacy_report_.unit == "row"
    with pytest.raises(ValueError, match="a batch comes twice"):
        model(budget=budget).fit([blobs()] * 2)
    assert model().fit([(*blobs(), PEOPLE)] * 2).privacy_report_.unit == "group"


def test_a_torch_loader_must_give_each_row_once(blobs, budget, tmp_path):
    torch = pytest.importorskip("torch")
    data, (x, y) = torch.utils.data, blobs()
    rows = data.TensorDataset(torch.asarray(x), torch.asarray(y))
    fitted = model(random_state=0).fit(x, y)

    def loader(dataset=rows, **options):
        return data.DataLoader(dataset, batch_size=100, **options)

    def embedded(batches):
        for _, (features, labels) in enumerate(batches):
            yield 2 * features, labels

    for repeating in (
        loader(sampler=data.WeightedRandomSampler(np.ones(600), 600)),
        loader(sampler=data.RandomSampler(rows, num_samples=700)),
        loader(sampler=data.DistributedSampler(rows, num_replicas=7, rank=0)),
        loader(data.Subset(rows, [*range(600), 5])),
        loader(rows + data.Subset(rows, [5]), shuffle=True),
        data.DataLoader(rows, batch_sampler=[[0, 1], [1, 2]]),
    ):
        for source in (repeating, lambda batches=repeating: embedded(batches)):
            for scratch in (None, tmp_path):
                with pytest.raises(ValueError, match="count as another person"):
                    model(budget=budget).fit(source, scratch=scratch)
        with pytest.raises(ValueError, match="count as another person"):
            fitted.private_score(repeating, epsilon=1, budget=budget)
    with pytest.raises(ValueError, match="shuffles the rows"):
        model(budget=budget).fit(loader(torch.asarray(x), shuffle=True), y, scratch=tmp_path)
    for second in (loader(shuffle=True), loader(data.Subset(rows, [5])), repeating):
        with pytest.raises(ValueError, match="count as another person"):
            model(budget=budget).fit(itertools.chain(loader(), second), scratch=tmp_path)
    parts = [loader(part) for part in data.random_split(rows, [300, 300])]
    chained = model(random_state=0).fit(itertools.chain(*parts), scratch=tmp_path)
    np.testing.assert_array_equal(chained.coef_, fitted.coef_)
    named = data.TensorDataset(*rows.tensors, torch.asarray(PEOPLE))
    weighted = loader(named, sampler=data.WeightedRandomSampler(np.ones(600), 600))
    assert model().fit(weighted, scratch=tmp_path).privacy_report_.unit == "group"
    halves = data.ConcatDataset(data.random_split(rows, [300, 300]))
    shuffled = model(random_state=0).fit(loader(halves, shuffle=True), scratch=tmp_path)
    np.testing.assert_array_equal(shuffled.coef_, fitted.coef_)


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x,
        lambda x: x.astype(np.float16),
        lambda x: (3 * x).round(3).tolist(),
        sparse.csr_array,
        lambda x: np.concatenate([x[:-2] + 1, x[-2:]]),
    ],
)
def test_copies_of_private_rows_are_not_public(blobs, budget, copy):
    (x, y), some = blobs(width=32), np.arange(590, 0, -30)
    for rows in ((x, y), ([(x[:7], y[:7]), (x[7:], y[7:])],)):
        with pytest.raises(ValueError, match="public holds the private rows"):
            model(budget=budget).fit(*rows, public=(copy(x[some]), y[some]))


def test_private_rows_are_found_when_narrow_wide_repeated_or_late(blobs, budget):
    wide = sparse.random_array((200, 3000), density=0.01, rng=0).tocsr()
    repeated = [np.concatenate([part] * 4) for part in blobs()]
    for x, y in (load_iris(return_X_y=True), (wide, np.arange(200) % 3), repeated, blobs(70_000)):
        with pytest.raises(ValueError, match="public holds the private rows"):
            model(budget=budget).fit(x, y, public=(x[-12:], y[-12:]))


@pytest.mark.parametrize("width", [2, 6, 32])
def test_one_real_valued_row_that_two_people_hold_is_private(blobs, budget, width):
    x, y = blobs(640, width=width)
    public = x[599:], y[599:]
    repeated = np.r_[:600, :100, 599]  # other people's twins make no difference
    with pytest.raises(ValueError, match="leave out its rows 0, counting"):
        model(budget=budget).fit(x[repeated], y[repeated], public=public)
    often = np.r_[:600, [599] * 6]
    batches = [(x[at], y[at], at) for at in (often[:602], often[602:])]
    with pytest.raises(ValueError, match="leave out its rows 0, counting"):
        model(budget=budget).fit(batches, public=public)
    assert model().fit(x[often], y[often], np.arange(606), public=public).n_features_in_ == width


def test_people_may_type_a_few_of_the_classes_names(blobs, budget):
    x, y = blobs(800, width=64, classes=16)
    real = x[[600 + np.flatnonzero(y[600:] == k)[0] for k in range(16)]]
    names, labels = real + np.abs(x).mean() * np.random.default_rng(0).normal(size=64), range(16)

    def fit(typed, public, **options):
        rows = np.vstack([x[len(typed) : 600], typed])
        return model(classes=labels, **options).fit(
            rows, np.roll(y[:600], -len(typed)), public=public
        )

    assert fit(names[:2], (names, labels)).privacy_report_.public_examples == 16
    sent = pickle.loads(pickle.dumps(WithNames(names, labels)))  # as to a search's workers
    assert fit(names[:9], sent).privacy_report_.public_examples == 16
    with pytest.raises(ValueError, match="names must be at least 0"):
        WithNames(names, labels, -1)  # which would have hidden all but the last from the search
    for typed, examples in ((names[:3], names), (real[:1], real)):
        with pytest.raises(ValueError, match="WithNames"):
            fit(typed, (examples, labels), budget=budget)


def test_examples_may_equal_private_rows_by_chance(blobs):
    y = blobs()[1]
    answers = np.random.default_rng(0).integers(1, 3, (800, 10))
    surveys = np.random.default_rng(0).integers(1, 4, (20, 300, 10))
    digits, digit = load_digits(return_X_y=True)
    for rows, labels, public in (
        (answers[:600], y, (answers[600:], y[:200])),
        *((survey[:200], y[:200], (survey[200:], y[:100])) for survey in surveys),
        (digits[:600], digit[:600] % 3, (digits[600:], digit[600:] % 3)),
    ):
        assert model(0.1).fit(rows, labels, public=public).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize("people", [5, 60, 250])
def test_good_examples_are_kept_however_few_the_people(blobs, people, offset):
    x, y = blobs(2000, width=64, classes=20, noise=1.0)
    x = x + offset * x.std() * np.random.default_rng(0).normal(size=64)
    public = x[[1000 + np.flatnonzero(y[1000:] == k)[0] for k in range(20)]], np.arange(20)
    names = public[0] / np.linalg.norm(public[0], axis=1, keepdims=True)
    alone = np.mean((x[500:1000] @ names.T).argmax(axis=1) == y[500:1000])
    for seed in range(10):
        fitted = PrivateClassifier(classes=range(20), random_state=seed)
        fitted.fit(x[:people], y[:people], public=public)
        assert fitted.score(x[500:1000], y[500:1000]) > alone - 0.08
        assert fitted.privacy_report_.public_examples == 20


def test_the_report_does_not_count_examples_that_were_distrusted(blobs):
    x, y = blobs(1000, width=64, noise=1.0)
    wrong = x[600:], (y[600:] + 1) % 3
    assert model().fit(x[:600], y[:600], public=wrong).privacy_report_.public_examples == 0


@pytest.mark.parametrize("estimator", [PrivateClassifier, refimpl.RemovableClassifier])
def test_a_name_is_not_guessed_from_a_number(blobs, estimator):
    (x, y), names = blobs(), np.array(["billing", "fraud", "spam"])
    for classes in (names, names[::-1]):
        with pytest.raises(ValueError, match="given order or in sorted order"):
            estimator(classes=classes, class_weight={"fraud": 9}).fit(x, y)
    by_name = estimator(classes=names, class_weight={"fraud": 9}, random_state=0)
    with pytest.raises(ValueError, match="numbers the labels that occur"):
        VotingClassifier([("head", by_name)]).fit(x[y > 0], names[y[y > 0]])
    by_number = estimator(classes=names, class_weight={1: 9}, random_state=0).fit(x, y)
    np.testing.assert_array_equal(by_name.fit(x, names[y]).coef_, by_number.coef_)
    np.testing.assert_array_equal(by_name.intercept_, by_number.intercept_)


def test_scaled_tables_and_offset_embeddings_are_not_refused(blobs):
    rng, (wide, y) = np.random.default_rng(0), blobs(width=384)
    ages, incomes = rng.normal(40, 10, 600), rng.lognormal(10, 1, 600)
    table = np.column_stack([ages, incomes, rng.random(600) < 0.5, np.arange(600) == 9])
    wide[:, 7] += 45 * wide.std()
    for x in (StandardScaler().fit_transform(table), table / [100, 1e8, 1, 1], 20 * wide):
        assert model().fit(x, y).n_features_in_ == x.shape[1]
