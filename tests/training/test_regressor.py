import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_diabetes, make_friedman2
from sklearn.utils.estimator_checks import parametrize_with_checks

import refimpl
from refimpl import Budget, PrivateRegressor
from tests.training.test_checkpoint import stopping_after

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6000, 5))
SCORE, NOISE = X @ [0.8, -0.6, 0, 0, 0], RNG.normal(size=len(X))
Y = SCORE + NOISE / 3


def fitted(x=X, y=Y, groups=None, epsilon=1.0, seed=0, **options):
    return PrivateRegressor(epsilon, random_state=seed).fit(x, y, groups, **options)


def wide(x):
    """So that they are vectors, whatever they hold."""
    return np.pad(x, ((0, 0), (0, 128)))


@parametrize_with_checks(
    [PrivateRegressor()],
    expected_failed_checks=lambda _: {
        "check_estimators_pickle": "its 30 rows are too few to be a table, and vectors have no NaN"
    },
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-12), (0, 1e25), (2000, 10), (-1.7e9, 5)])
def test_the_targets_units_do_not_matter(origin, unit):
    y = origin + unit * Y
    assert fitted(y=y).score(X, y) > 0.88


def test_a_far_target_is_found_at_a_small_epsilon():
    x, y = X[:3000], 1e6 + Y[:3000]
    assert min(fitted(x, y, epsilon=0.2, seed=seed).score(x, y) for seed in range(5)) > 0.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (0, 1e-9), (3e6, 1e5)])
def test_a_vectors_length_counts_on_any_scale(origin, unit, dtype):
    x = wide(origin + unit * X[:, :1]).astype(dtype)
    model = fitted(x, 2 * X[:, 0], epsilon=3)
    assert model.score(x, 2 * X[:, 0]) > 0.99
    assert model.coef_[0] * unit == pytest.approx(2, rel=0.05)


def test_so_does_that_of_a_wide_sparse_row():
    x = scipy.sparse.hstack([7 * X, scipy.sparse.random(len(X), 3000, 1e-3, rng=0)]).tocsr()
    assert fitted(x, epsilon=3).score(x, Y) > 0.85


MEANS = {
    "skewed": (np.exp(0.7 * SCORE), RNG.lognormal(-0.18, 0.6, len(X))),
    "mostly zeros": (50 / (1 + np.exp(-SCORE)), (RNG.random(len(X)) < 0.2) / 0.2),
    "heavy tails": (5 + SCORE, 1 + RNG.standard_t(2.5, len(X)) / 5),
}


@pytest.mark.parametrize("kind", MEANS)
def test_predictions_aim_at_the_mean(kind):
    means, factors = MEANS[kind]
    found = fitted(y=means * factors, epsilon=3).predict(X)
    assert found.mean() == pytest.approx(np.mean(means * factors), rel=0.06)
    assert np.mean((found - means) ** 2) < (0.25 if kind == "mostly zeros" else 0.1) * means.var()


def test_a_wild_row_spoils_nothing():
    x, y = X.copy(), Y.copy()
    x[0], y[1:3] = 1e300, [1.7e308, -1e12]
    assert fitted(x, y).score(X, Y) > 0.88


@pytest.mark.parametrize("value", [0.0, 0.1, -3e15])
def test_a_constant_target_is_predicted(value):
    found = fitted(y=np.full(len(X), value)).predict(X)
    np.testing.assert_allclose(found, value, rtol=1e-3, atol=1e-20)


@pytest.mark.parametrize("rows", [150, 400])
def test_with_few_rows_and_no_signal_it_is_nearly_constant(rows):
    y = 100 + 20 * NOISE
    scores = [fitted(X[:rows], y[:rows], seed=seed).score(X, y) for seed in range(8)]
    assert np.mean(scores) > -0.15


@pytest.mark.parametrize("rows", [10, 40, 70])
def test_a_few_people_never_give_a_wild_prediction(rows):
    x, y = wide(X[:rows]), 100 + 20 * NOISE[:rows]
    with pytest.warns(UserWarning, match="predicts a constant"):
        found = [fitted(x, y, seed=seed).predict(x[:1]) for seed in range(40)]
    assert np.max(np.abs(found)) < 1000


def test_it_learns_small_and_bent_tables():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    assert np.mean([fitted(x, y, epsilon=3, seed=seed).score(x, y) for seed in range(3)]) > 0.35
    x, y = make_friedman2(5000, noise=30, random_state=0)  # no sum of its columns gets past 0.87
    assert fitted(x, y, epsilon=3).score(x, y) > 0.96


@pytest.mark.parametrize("bad", [np.nan, np.inf, None, pd.NA, "", "cheap", 1j, pd.Timestamp(0)])
def test_a_target_that_is_no_number_is_refused_before_anything_is_spent(bad):
    y, budget = [*Y[:7], bad, *Y[8:20]], Budget(5, 1e-5)
    with pytest.raises(ValueError, match=r"row 7 of y is .*target is a number"):
        PrivateRegressor(budget=budget).fit(X[:20], y)
    assert not budget.spent


def test_batches_text_and_a_resumed_fit_give_the_same_model(tmp_path):
    groups = np.arange(len(X)) // 2
    expected = fitted(groups=groups)
    assert expected.privacy_report_.unit == "group"
    assert expected.score(X, Y) > 0.85
    batches = [(X[s], Y[s].astype(str), groups[s]) for s in np.split(np.arange(len(X)), [7, 999])]
    resumed = PrivateRegressor(random_state=0, budget=Budget(1, 1e-5))  # which can pay only once
    with stopping_after(20):
        resumed.fit(X, Y, groups, checkpoint=tmp_path)
    resumed.fit(X, Y, groups, checkpoint=tmp_path)
    for model in (resumed, fitted(batches, None), fitted(iter(batches), None, scratch=tmp_path)):
        np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert expected.score(batches) == pytest.approx(expected.score(X, Y))


def test_a_saved_model_takes_raw_rows(tmp_path):
    table = pd.DataFrame({"size": np.exp(X[:, 0]), "plan": np.where(X[:, 1] > 0, "free", "paid")})
    model = fitted(table, 1.7e9 + Y)
    model.save(tmp_path / "model")
    loaded = refimpl.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    assert loaded.score(table, 1.7e9 + Y) > 0.7
    assert loaded.privacy_report_ == model.privacy_report_
    assert "predicts a number" in refimpl.explain(tmp_path / "model")


@pytest.mark.parametrize("kind", ["plain", "skewed", "shifted"])
def test_private_scores_intervals_hold(kind):
    y = np.prod(MEANS["skewed"], axis=0) if kind == "skewed" else 1e6 + Y
    model, y = fitted(y=y), y + (kind == "shifted")
    errors = y - model.predict(X)
    exact = {"r2": model.score(X, y), "rmse": np.mean(errors**2) ** 0.5, "mae": abs(errors).mean()}
    scores = [model.private_score(X, y, epsilon=3, random_state=seed) for seed in range(30)]
    for name, value in exact.items():
        found = [getattr(score, name) for score in scores]
        assert sum(e.low <= value <= e.high for e in found) >= 26, name
        assert kind == "skewed" or np.median([e.high - e.low for e in found]) < 0.45
        assert all(e.population_low <= e.low <= e.high <= e.population_high for e in found)


def test_a_private_score_of_few_rows_claims_nothing_and_is_paid_for():
    model, budget = fitted(), Budget(5, 1e-5)
    score = model.private_score(X[:9], Y[:9], epsilon=1, budget=budget, random_state=0)
    assert (score.r2.low, score.r2.high, score.rmse.high) == (-np.inf, 1, np.inf)
    assert budget.spent == pytest.approx(1)


def test_people_too_few_to_find_the_target_leave_a_start_as_it_was(tmp_path):
    start = fitted(y=1e6 + Y)
    fitted(X[:5], 1e6 + Y[:5], start=start).save(tmp_path / "model")
    np.testing.assert_allclose(refimpl.load(tmp_path / "model").predict(X), start.predict(X))
