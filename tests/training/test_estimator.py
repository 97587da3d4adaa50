import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

from refimpl import Budget, PrivateClassifier


@parametrize_with_checks(
    [PrivateClassifier(classes="from_labels", method=name) for name in ("auto", "newton")],
    expected_failed_checks=lambda _: {
        "check_estimators_pickle": "its 30 rows are too few to be a table, and vectors have no NaN"
    },
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def split(x, y):
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)
    return (x_train, y_train), (x_test, y_test)


def test_every_method_learns_digits_with_its_defaults(method):
    train, test = split(*load_digits(return_X_y=True))
    model = PrivateClassifier(3, classes=range(10), method=method, random_state=0)
    assert model.fit(*train).score(*test) > (0.93 if method == "auto" else 0.85)


def test_confidence_matches_accuracy(method, blobs):
    train, (x, y) = split(*blobs(20_000, 32, 10, noise=3))
    model = PrivateClassifier(3, classes=range(10), method=method, random_state=0).fit(*train)
    assert model.predict_proba(x).max(axis=1).mean() == pytest.approx(model.score(x, y), abs=0.05)


@pytest.mark.parametrize("offset", [3, 100])
def test_a_common_offset_costs_little(blobs, offset):
    scores = []
    for shift in (0, offset):
        train, test = split(*blobs(8000, 64, 10, noise=2, offset=shift))
        scores.append(PrivateClassifier(classes=range(10), random_state=0).fit(*train).score(*test))
    assert scores[1] > scores[0] - 0.02


def test_a_lopsided_prior_is_learnt():
    rng = np.random.default_rng(0)
    train, test = split(rng.normal(size=(8000, 32)), (rng.random(8000) < 0.1).astype(int))
    assert PrivateClassifier(classes=[0, 1], random_state=0).fit(*train).score(*test) > 0.88


def test_the_logits_are_linear_in_unit_rows(blobs):
    x, y = blobs()
    model = PrivateClassifier(classes=range(3)).fit(x, y)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    np.testing.assert_allclose(
        model.decision_function(x), unit @ model.coef_.T + model.intercept_, atol=1e-3
    )


def test_data_frames_and_string_labels(blobs):
    pd = pytest.importorskip("pandas")
    x, y = blobs()
    frame = pd.DataFrame(x, columns=list("abcdefgh"))
    labels = pd.Series(np.array(["spam", "ham", "eggs"])[y], dtype="category")
    model = PrivateClassifier(8, classes={"spam", "ham", "eggs", "unseen"}).fit(frame, labels)
    assert model.classes_.tolist() == ["eggs", "ham", "spam", "unseen"]
    assert np.mean(model.predict(frame) == labels) > 0.9
    np.testing.assert_array_equal(model.predict(frame[frame.columns[::-1]]), model.predict(frame))


def test_string_labels_on_every_library(library, blobs):
    x, y = blobs()
    labels = ["abc"[i] for i in y]
    model = PrivateClassifier(8, classes=["a", "b", "c"]).fit(library.array(x), labels)
    assert np.mean(model.predict(library.array(x)) == labels) > 0.9


def test_the_classes_are_read_from_the_labels_only_on_request(blobs, tmp_path):
    with pytest.raises(ValueError, match="needs classes"):
        PrivateClassifier().fit(*blobs())
    with warnings.catch_warnings(action="error"):
        assert PrivateClassifier(classes=range(3)).fit(*blobs()).privacy_report_.classes_public
        PrivateClassifier(classes="from_labels").fit(*blobs()).save(tmp_path / "m")
    loaded = PrivateClassifier.load(tmp_path / "m")
    assert (loaded.classes, loaded.privacy_report_.classes_public) == ("from_labels", False)


@pytest.mark.parametrize("spell", [float, round, "{:.2f}".format, "${:,.0f}".format])
def test_salaries_are_no_classes_even_on_request(blobs, spell):
    salaries = [spell(s) for s in np.random.default_rng(0).uniform(2e4, 9e4, 600).tolist()]
    with pytest.raises(ValueError, match="y is continuous"):
        PrivateClassifier(classes="from_labels").fit(blobs()[0], salaries)


def test_unseeded_fits_differ_and_the_report_says_which_were_seeded(blobs):
    models = [PrivateClassifier(classes=range(3), random_state=s) for s in (None, None, 0)]
    assert [m.fit(*blobs()).privacy_report_.seeded for m in models] == [False, False, True]
    assert not np.allclose(models[0].coef_, models[1].coef_)


def test_a_fitted_model_holds_nothing_that_grows_with_the_rows(blobs):
    models = [PrivateClassifier(classes=range(3), method="adam", random_state=0) for _ in range(2)]
    small, large = (
        pickle.dumps(m.fit(*blobs(n))) for m, n in zip(models, (900, 9000), strict=True)
    )
    assert len(small) == len(large)


def with_value(array, index, value):
    array = np.array(array, dtype=object if value is None else None)
    array[index] = value
    return array


X, Y = np.ones((6, 3)), np.arange(6) % 2


@pytest.mark.parametrize(
    ("settings", "data", "cause"),
    [
        ({}, (with_value(np.tile(X, 64), (4, 2), np.nan), Y), "row 4 of X has a NaN in column 2"),
        ({}, (with_value(np.tile(X, 64), (1, 0), np.inf), Y), "row 1 of X has an infinity"),
        ({}, (X[:0], Y[:0]), "no rows"),
        ({}, (X[None], Y), r"shape \(rows, width\)"),
        ({}, (X, Y[:5]), "X has 6 rows but y has 5"),
        ({}, (X, Y, Y[:5]), "X has 6 rows but groups has 5"),
        ({}, (X, Y, with_value(Y, 0, None)), "groups .* missing"),
        ({}, (X, with_value(Y, 3, 7)), "row 3 of y has the label 7, which is not in classes"),
        ({}, (X, with_value(Y * 1.0, 3, np.nan)), "y has a NaN"),
        ({}, (X, Y.astype(str)), "strings in both or numbers in both"),
        ({"classes": ["a", "nan"]}, (X, ["a"] * 5 + [np.nan]), "row 5 of y is nan"),
        ({"classes": [0]}, (X, Y), "at least two"),
        ({"classes": [0, 1, 1]}, (X, Y), "more than once"),
        ({"epsilon": 0}, (X, Y), "epsilon must be positive"),
        ({"epsilon": np.inf}, (X, Y), "epsilon must be positive and finite"),
        ({"epsilon": "1"}, (X, Y), "epsilon must be a number"),
        ({"delta": 0}, (X, Y), "delta must lie"),
        ({"delta": 1}, (X, Y), "delta must lie"),
        ({"method": "sgd"}, (X, Y), "method must be one of"),
        ({"method": ["adam"]}, (X, Y), "method must be one of"),
        ({"backend": "cupy"}, (X, Y), "backend must be one of"),
        ({"steps": 0}, (X, Y), "steps must be at least 1"),
        ({"steps": 10**400}, (X, Y), "steps must be at most"),
        ({"random_state": -1}, (X, Y), "random_state"),
        ({"budget": 1.0}, (X, Y), "refimpl.Budget"),
    ],
)
def test_bad_input_names_its_cause_spends_nothing_and_keeps_the_model(settings, data, cause):
    model, budget = PrivateClassifier(classes=[0, 1]).fit(X[:, :2], Y), Budget(5, 1e-5)
    before = model.coef_
    with pytest.raises((ValueError, TypeError), match=cause):
        model.set_params(**{"budget": budget, **settings}).fit(*data)
    assert budget.spent == 0
    assert model.coef_ is before
    assert model.n_features_in_ == 2


def test_rows_and_labels_from_two_libraries_are_refused():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    with pytest.raises(TypeError, match="X is a torch array but y is a jax array"):
        PrivateClassifier(classes=[0, 1]).fit(torch.asarray(X), jnp.asarray(Y))


@pytest.mark.thorough(name=["adam", "feature_covariance"], classes=[10])
@pytest.mark.parametrize("name", ["auto", "adam", "feature_covariance"])
@pytest.mark.parametrize(("width", "classes"), [(256, 10), (256, 100)])
def test_peak_memory_is_within_one_and_a_half_times_the_input(blobs, name, width, classes):
    x, y = blobs(40_000, width, classes)
    model = PrivateClassifier(8, classes=range(classes), method=name, steps=2)
    model.fit(x, y)  # which loads the kernels
    tracemalloc.start()
    model.fit(x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x.nbytes + peak <= 1.5 * x.nbytes


def test_blocks_of_rows_and_of_classes_do_not_change_the_model(method, blobs, monkeypatch):
    x, y = blobs(601, classes=5)
    # At this epsilon the noise, whose order follows the blocks of classes, is negligible.
    model = PrivateClassifier(1e14, classes=range(5), method=method, random_state=0, steps=2)
    whole = model.fit(x.astype(float), y).coef_
    monkeypatch.setattr("refimpl_common.chunks.CACHE_ENTRIES", 200)
    monkeypatch.setattr("refimpl.algorithms.rows.PART_ENTRIES", 2 * 81)
    np.testing.assert_allclose(model.fit(x.astype(float), y).coef_, whole, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("method", ["auto", "adam", "newton"])
@pytest.mark.parametrize(("rarity", "strength"), [(4.5, 1.5), (-3, 2), (2, 0.5)])
def test_two_classes_get_calibrated_probabilities(method, rarity, strength):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 40))
    truth = 1 / (1 + np.exp(rarity - strength * x[:, 0]))
    y = rng.random(20_000) < truth
    model = PrivateClassifier(4, classes=[False, True], method=method, random_state=0).fit(x, y)
    p = model.predict_proba(x)[:, 1]
    if rarity < 0:
        p, truth = 1 - p, 1 - truth
    riskiest = np.argsort(p)[-600:]
    assert p[riskiest].mean() == pytest.approx(truth[riskiest].mean(), rel=0.15)
    assert p.mean() == pytest.approx(truth.mean(), rel=0.15)
