import copy
import math
import pickle
from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import binomtest
from sklearn import metrics

import refimpl
from refimpl import Budget, BudgetExceededError, PrivateClassifier
from refimpl.mechanisms.releases import Draw
from refimpl.training.evaluation import ExactHead
from refimpl.training.intervals import Count, share

Z = 1.959964
EXACT = {"epsilon": 1e9, "random_state": 0}


def rows(count, seed):
    """Four classes that overlap, the last of them rare."""
    rng = np.random.default_rng(seed)
    y = rng.choice(4, count, p=[0.5, 0.3, 0.18, 0.02])
    return (rng.normal(size=(count, 6)) + 1.5 * np.eye(4, 6)[y]).astype(np.float32), y


@pytest.fixture(scope="module")
def fitted():
    return PrivateClassifier(8, classes=range(4), random_state=0).fit(*rows(2000, 0))


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


def figures(score):
    tables = (score.recall, score.coverage, score.precision)
    return [score.accuracy, *(figure for table in tables for figure in table.values())]


def exact_figures(model, x, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    right, sure = model.predict(x) == y, model.predict_proba(x).max(axis=1)

    def mean(values, among=slice(None)):
        return np.average(values[among], weights=weights[among])

    cuts = (0.5, 0.7, 0.9)
    return [
        mean(right),
        *(mean(right, y == k) for k in range(4)),
        *(mean(sure >= t) for t in cuts),
        *(mean(right, sure >= t) for t in cuts),
    ]


def numbers(score):
    return np.array([astuple(figure) for figure in figures(score)])


@pytest.mark.parametrize("grouped", [False, True])
def test_without_noise_the_figures_are_those_of_predict(model, grouped):
    x, y = rows(600, 1)
    groups = np.random.default_rng(0).geometric(0.03, 600) if grouped else None
    weights = 1 / np.bincount(groups)[groups] if grouped else None
    score = model.private_score(x, y, groups, **EXACT)
    assert score.unit == ("group" if grouped else "row")
    found = [figure.value for figure in figures(score)]
    np.testing.assert_allclose(found, exact_figures(model, x, y, weights), atol=2e-3)
    assert float(score) == float(score.accuracy) == found[0]


@pytest.mark.parametrize(
    ("count", "size"), [pytest.param(400, 1, marks=pytest.mark.thorough), (1200, 4)]
)
def test_each_interval_holds_its_figure_as_often_as_it_says(model, count, size):
    x, y = rows(count, 1)
    groups = np.arange(count) // size if size > 1 else None
    truth = np.array(exact_figures(model, x, y))
    runs = np.array(
        [
            numbers(model.private_score(x, y, groups, epsilon=1, confidence=0.8, random_state=seed))
            for seed in range(300)
        ]
    )
    held = ((runs[..., 1] <= truth) & (truth <= runs[..., 2])).mean(axis=0)
    assert held.min() > 0.72  # 3.5 standard errors
    assert held[[0, 1, 5, 8]].max() < 0.88  # where the counts are large, it is no wider than needed


def test_the_population_interval_allows_for_the_sample(model):
    x, y = rows(100_000, 2)
    truth = np.array(exact_figures(model, x, y))
    groups = np.arange(1000) // 2
    runs = []
    for seed, own in enumerate(np.arange(100_000).reshape(400, 250)):
        twice = np.repeat(own, 2)  # a person's rows are as alike as can be
        score = model.private_score(x[twice], y[twice], groups[:500], epsilon=8, random_state=seed)
        runs.append(numbers(score))
    runs = np.array(runs)
    held = ((runs[..., 3] <= truth) & (truth <= runs[..., 4])).mean(axis=0)
    assert held.min() > 0.91
    assert held[0] < 0.985
    assert ((runs[:, 0, 1] <= truth[0]) & (truth[0] <= runs[:, 0, 2])).mean() < 0.6


@pytest.mark.parametrize(("a", "b"), [(0, 3), (5, 0), (2, 2), (30, 4), (1e9, 1e8)])
def test_an_interval_covers_at_any_count(a, b):
    noise = np.random.default_rng(0).normal(size=(2000, 2)) * [3, 5]
    found = [share(Count(a + u, 9), Count(b + v, 25), Z) for u, v in noise.tolist()]
    assert np.mean([e.low <= a / (a + b) <= e.high for e in found]) > 0.935
    for e in found:
        assert 0 <= e.population_low <= e.low <= e.high <= e.population_high <= 1
        assert e.low <= e.value <= e.high or (math.isnan(e.value) and (e.low, e.high) == (0, 1))


def test_without_noise_the_population_interval_is_wilsons():
    found = share(Count(17, 1e-12), Count(3, 1e-12), Z)
    wilson = binomtest(17, 20).proportion_ci(method="wilson")
    np.testing.assert_allclose((found.population_low, found.population_high), wilson, rtol=1e-6)


def test_batches_order_and_containers_change_no_bit(model, tmp_path):
    x, y = rows(300, 1)
    groups = np.array([f"p{i % 41}" for i in range(300)])
    order = np.random.default_rng(0).permutation(300)
    batches = [(x[part], y[part], groups[part]) for part in np.array_split(order, 7)]
    model.save(tmp_path / "model")
    settings = {"epsilon": 3, "random_state": 5}
    expected = numbers(model.private_score(x, y, groups, **settings))
    for score in (
        model.private_score(iter(batches), **settings),
        model.private_score(lambda: batches, **settings),
        model.private_score(sparse.csr_array(x), y, groups, **settings),
        model.private_score(x.tolist(), y.tolist(), groups.tolist(), **settings),
        refimpl.load(tmp_path / "model").private_score(x, y, groups, **settings),
    ):
        np.testing.assert_array_equal(numbers(score), expected)


def test_every_library_gives_the_same_figures(model, library):
    x, y = rows(100, 1)
    expected = model.private_score(x, y, epsilon=3, random_state=1)
    found = model.private_score(library.array(x), y, epsilon=3, random_state=1)
    np.testing.assert_array_equal(numbers(found), numbers(expected))


def test_a_rows_answer_does_not_depend_on_its_block():
    rng = np.random.default_rng(0)
    x, coef = rng.normal(size=(67, 385)), rng.normal(size=(5, 385))
    x[:3] *= [[0], [1e-310], [1e300]]
    head = ExactHead(coef, rng.normal(size=5))
    alone = np.array([head(row[None]) for row in x])[..., 0].T
    np.testing.assert_array_equal(head(x), alone)
    np.testing.assert_array_equal(head(np.asfortranarray(x[::-1])), alone[:, ::-1])


def test_the_estimators_budget_pays_unless_another_is_given(model):
    x, y = rows(50, 1)
    model.budget, other = Budget(1.5, 1e-5), Budget(1, 1e-5)
    score = model.private_score(x, y, epsilon=1)
    assert model.budget.spent == pytest.approx(1) == score.epsilon
    cost = sum((release.sensitivity / release.scale) ** 2 for release in score.releases)
    assert cost == pytest.approx(refimpl.accounting.calibrate_mu(1, 1e-5) ** 2)
    model.private_score(x, y, epsilon=1, budget=other, thresholds=())
    assert (model.budget.spent, other.spent) == pytest.approx((1, 1))
    with pytest.raises(BudgetExceededError):
        model.private_score(lambda: pytest.fail("the rows were read"), epsilon=1.4)
    with pytest.raises(BudgetExceededError, match="copy"):
        pickle.loads(pickle.dumps(model)).private_score(x, y, epsilon=0.1)
    with pytest.raises(ValueError, match="protects each row, but"):
        model.private_score(x, y, np.arange(50), epsilon=0.1)


def test_one_seed_never_gives_the_same_noise_twice():
    first_draws, make = [], Draw.make

    def spy(draw, generator):
        first_draws.append(copy.deepcopy(generator).normal())
        return make(draw, generator)

    x, y = rows(50, 1)
    with mock.patch.object(Draw, "make", spy):
        model = PrivateClassifier(classes=range(4), random_state=7, steps=2).fit(x, y)
        budget = Budget(3, 1e-5)
        for _ in range(2):
            assert model.private_score(x, y, epsilon=1, budget=budget, random_state=7).seeded
        for _ in range(2):
            assert not model.private_score(x, y, epsilon=1).seeded
    assert len(set(first_draws)) == len(first_draws) > 12


X, Y = rows(20, 1)
BAD = {
    "NaN": ([[(X, Y), (np.full((1, 6), np.nan, "f"), [0])]], {}),
    "row 19 of y has the label 9": ([X, [*Y[:-1], 9]], {}),
    "needs labels": ([X], {}),
    "6 features": ([X[:, :5], Y], {}),
    "no rows": ([iter([])], {}),
    "groups has 3": ([X, Y, [1, 2, 3]], {}),
    "groups: 'strings', not 'numbers'": ([[(X, Y, Y), (X, Y, Y.astype(str))]], {}),
    "groups: 'none', not 'numbers'": ([[(X, Y, Y), (X, Y)]], {}),
    "epsilon must be positive": ([X, Y], {"epsilon": 0}),
    "epsilon is too small": ([X, Y], {"epsilon": 1e-7, "delta": 1e-12}),
    "delta must lie": ([X, Y], {"delta": 1}),
    "from 0 to 1, not 50": ([X, Y], {"thresholds": [50]}),
    "list of probabilities": ([X, Y], {"thresholds": 0.5}),
    "over the limit of 100": ([X, Y], {"thresholds": np.linspace(0, 1, 101)}),
    "confidence must lie": ([X, Y], {"confidence": 95}),
    "random_state must be": ([X, Y], {"random_state": -1}),
    "must be a refimpl.Budget": ([X, Y], {"budget": 1.0}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_costs_nothing(model, message):
    model.budget = Budget(2, 1e-5)
    data, settings = BAD[message]
    with pytest.raises((ValueError, TypeError), match=message):
        model.private_score(*data, **{"epsilon": 1, **settings})
    assert model.budget.spent == 0


def test_the_unit_cannot_slip():
    model = PrivateClassifier(classes=range(4), steps=1).fit(X, Y, np.arange(20) // 2)
    with pytest.raises(ValueError, match="fitted with groups"):
        model.private_score(X, Y, epsilon=1)
    assert model.private_score(X, Y, epsilon=1, unit="row").unit == "row"
    one, two = (model.private_score(X, Y, ["ann", ann] * 10, **EXACT) for ann in ("ann", "Ann"))
    assert one.accuracy == two.accuracy
    with pytest.raises(ValueError, match="needs groups"):
        model.set_params(unit="group").private_score(X, Y, epsilon=1)
    with pytest.raises(ValueError, match="does not go with groups"):
        model.set_params(unit="row").private_score(X, Y, Y, epsilon=1)


def test_a_large_delta_is_refused(model):
    for budget in (None, Budget(5, 1e-5)):
        with pytest.raises(ValueError, match="too large to mean much"):
            model.private_score(X, Y, epsilon=0.1, delta=0.05, budget=budget)


def risks(count, seed, strength=1.5, rarity=3):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=(count, 39)), np.full(count, 0.1)]
    return x, (rng.logistic(size=count) < strength * x[:, 0] - rarity).astype(int)


@pytest.fixture(scope="module", params=[(1.5, 3), (0.3, 0), (6, -4)], ids=["rare", "weak", "sharp"])
def binary(request):
    model = PrivateClassifier(8, classes=[0, 1], random_state=0)
    return model.fit(*risks(4000, 0, *request.param)), *risks(3000, 1, *request.param)


@pytest.mark.parametrize("grouped", [False, True])
def test_without_noise_the_binary_figures_are_scikit_learns(binary, grouped):
    model, x, y = binary
    groups = np.random.default_rng(0).geometric(0.003, len(y)) if grouped else None
    weights = 1 / np.bincount(groups)[groups] if grouped else np.ones(len(y))
    score = model.private_score(x, y, groups, thresholds=[0.05, 0.55], **EXACT)
    p, weighted = model.predict_proba(x)[:, 1], {"sample_weight": weights}

    def near(estimate, value):
        return estimate.value == pytest.approx(value, abs=0.01)

    auc = metrics.roc_auc_score(y, p, **weighted)
    assert score.auc.value == pytest.approx(auc, abs=0.003)
    assert auc - 0.025 < score.auc.low <= auc <= score.auc.high < auc + 0.025
    for t in (0.05, min(score.calibration)[1]):
        assert near(score.positive_precision[t], metrics.precision_score(y, p >= t, **weighted))
        assert near(score.positive_recall[t], metrics.recall_score(y, p >= t, **weighted))
    sure, right = np.maximum(p, 1 - p) >= 0.55, (p > 0.5) == y
    assert near(score.coverage[0.55], np.average(sure, weights=weights))
    assert near(score.precision[0.55], np.average(right[sure], weights=weights[sure]))
    assert near(score.precision[0.05], np.average(right, weights=weights))
    assert near(score.accuracy, np.average(right, weights=weights))
    assert 5 <= len(score.calibration) <= 10
    for (low, high), rate in score.calibration.items():
        inside = (low <= p) & (p < high)
        assert inside.sum() < 200 or near(rate, np.average(y[inside], weights=weights[inside]))


@pytest.mark.parametrize("count", [200, 3000])
def test_the_auc_is_within_its_interval(binary, count):
    model, x, y = binary[0], binary[1][:count], binary[2][:count]
    truth = metrics.roc_auc_score(y, model.decision_function(x))
    found = [model.private_score(x, y, epsilon=1, random_state=seed).auc for seed in range(40)]
    assert np.mean([auc.low <= truth <= auc.high for auc in found]) >= 0.85  # 3 standard errors
    assert all(e.population_low <= e.low <= e.high <= e.population_high for e in found)
    assert count < 3000 or np.mean([abs(auc.value - truth) for auc in found]) < 0.03


def test_only_a_binary_score_has_a_plot(model, tmp_path):
    with pytest.raises(ValueError, match="two classes"):
        model.private_score(X, Y, epsilon=1).plot(tmp_path / "score.svg")
    assert not list(tmp_path.iterdir())
    score = model.set_params(classes=[0, 1]).fit(X, Y % 2).private_score(X, Y % 2, epsilon=1)
    score.plot(tmp_path / "score.svg")
    assert "calibration" in (tmp_path / "score.svg").read_text()


@pytest.mark.parametrize("grouped", [False, True])
def test_several_labels_a_row_have_figures_by_label(grouped):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 40))
    y = (x[:, :5] + 0.5 * rng.normal(size=(900, 5)) > 0.8).astype(int)
    groups = rng.geometric(0.02, 900) if grouped else None
    weighted = {"sample_weight": 1 / np.bincount(groups)[groups] if grouped else None}
    model = PrivateClassifier(8, classes=list("edcba"), random_state=0).fit(x, y)
    score, said = model.private_score(x, y, groups, **EXACT), model.predict(x)
    assert score.accuracy.value == pytest.approx(metrics.accuracy_score(y, said, **weighted), 1e-3)
    precision, recall, *_ = metrics.precision_recall_fscore_support(y, said, **weighted)
    for found, expected in (score.label_precision, precision), (score.recall, recall):
        np.testing.assert_allclose([found[name].value for name in "edcba"], expected, 1e-3)
    with pytest.raises(ValueError, match="a column for each of 5"):
        model.private_score(x, y[:, :4], epsilon=1)


def test_rows_with_many_labels_count_in_full_if_they_are_common():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 130))
    y = np.where(x[:, :1] > 0, rng.random((900, 80)) < 0.9, x[:, 1:81] > 2)
    model = PrivateClassifier(8, classes=range(80), random_state=0).fit(x, y)
    found = model.private_score(x, y, **EXACT).recall
    expected = metrics.recall_score(y, model.predict(x), average=None)
    np.testing.assert_allclose([found[k].value for k in range(80)], expected, 1e-3)
