"""A fit that its own noise or penalty would ruin is refused, and the cure that is named works."""

import re

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.preprocessing import normalize, scale

from refimpl import RemovableClassifier

pytestmark = pytest.mark.filterwarnings("error")
RADIUS = {"logistic": 1e-3, "squared": 1e-5}
"""The defaults. Given by name, they keep columns of unlike units from being a table."""


@pytest.mark.parametrize(
    ("load", "epsilon"), [(load_breast_cancer, 1), (load_wine, 0.1), (load_iris, 0.003)]
)
def test_noise_that_would_drown_the_model_is_refused(load, epsilon):
    x, y = load(return_X_y=True)
    model = RemovableClassifier(epsilon=epsilon, radius=1e-3, random_state=0)
    with pytest.raises(ValueError, match="own noise") as refusal:
        model.fit(x, y)
    assert not hasattr(model, "coef_")
    radius = float(re.search(r"radius=(\S+)", str(refusal.value))[1])
    assert model.set_params(radius=radius).fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine, load_iris])
def test_rows_that_the_penalty_outweighs_are_refused_until_they_are_scaled(load, loss):
    x, y = load(return_X_y=True)
    x = normalize(x) / 1000
    with pytest.raises(ValueError, match="unit norm"):
        RemovableClassifier(loss, radius=RADIUS[loss]).fit(x, y)
    x = normalize(scale(x))
    assert RemovableClassifier(loss, random_state=0).fit(x, y).score(x, y) > 0.8


@pytest.mark.parametrize("l2_reg", [1e-2, 10])
def test_a_search_may_try_a_large_penalty(l2_reg):
    x, y = load_breast_cancer(return_X_y=True)
    assert RemovableClassifier(l2_reg=l2_reg).fit(normalize(x), y).score(normalize(x), y) < 0.8


def test_a_rare_class_is_not_lost_in_silence():
    x = np.random.default_rng(0).normal(size=(2000, 5))
    y = x[:, 0] > 2.1
    for ruined, cause in ((x / 1000, "too small"), (x * [1, 400, 1, 1, 1], "of one class")):
        with pytest.raises(ValueError, match=cause):
            RemovableClassifier(radius=1e-3).fit(ruined, y)
    assert RemovableClassifier(random_state=0).fit(x / 3, y).predict(x[y] / 3).mean() > 0.8


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_a_rare_class_that_overlaps_the_common_one_is_not_refused(loss):
    rng = np.random.default_rng(0)
    x = normalize(rng.normal(size=(3000, 8)))
    y = rng.random(len(x)) < 0.03 * np.exp(2 * x[:, 0])
    assert not RemovableClassifier(loss).fit(x, y).predict(x).any()


def test_a_small_first_fit_hides_no_ruin():
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.raises(ValueError, match="move each output"):
        RemovableClassifier(radius=1e-3).fit(x[:60], y[:60])
    x = normalize(scale(x)) / 1e4
    model = RemovableClassifier().fit(x[18:21], y[18:21])
    with pytest.raises(ValueError, match=r"with the new rows.*too small"):
        model.add(x[21:], y[21:])
    assert (len(model.ids_), model.verify()) == (3, True)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("shape", [(6, 2), (40, 2), (200, 64), (3000, 8)])
def test_rows_with_nothing_to_learn_are_not_refused(shape, loss):
    rng = np.random.default_rng(0)
    x, y = normalize(rng.normal(size=shape)), np.arange(shape[0]) % 3
    assert RemovableClassifier(loss).fit(x, y).certificate_.action == "fit"


def test_an_erasure_is_never_refused_but_unscaled_new_rows_are():
    x, y = load_breast_cancer(return_X_y=True)
    unit = normalize(scale(x))
    rows = np.vstack([unit, unit[:100] / 1e4])
    model = RemovableClassifier().fit(rows, [*y, *y[:100]])
    with pytest.raises(ValueError, match="scale them as the first"):
        model.add(x[:5], y[:5])
    model.forget(range(len(x)))
    assert model.verify()
    with pytest.raises(ValueError, match="unit norm"):
        RemovableClassifier().fit(rows[len(x) :], y[:100])
