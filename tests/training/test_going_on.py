"""`fit(start=)` and `train --start`."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import refimpl
from refimpl import Budget, PrivateClassifier, PrivateRegressor
from tests.cli.test_cli import run  # noqa: F401
from tests.io.reading import embedding_with
from tests.training.test_checkpoint import stopping_after

# ruff: noqa: F811

CLASSES, SAMPLES = 10, Path(__file__).parents[1] / "samples"


def classifier(epsilon, classes=range(CLASSES), **settings):
    return PrivateClassifier(epsilon, 1e-5, classes=classes, **{"random_state": 0} | settings)


def chain(model, months, *data, **more):
    start = None
    for _ in range(months):
        start = model.fit(*data, start=start, **more)
    return model


@pytest.fixture(scope="module")
def rows(blobs):
    return blobs(2000, 128, CLASSES, noise=2.0)


@pytest.fixture(scope="module")
def strong(rows):
    return classifier(8).fit(*rows)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.uniform(18, 90, 4000), "plan": rng.choice([*"abc"], 4000)})
    x.loc[::9, "age"] = np.nan
    return x, np.sqrt(x.age.fillna(99)) + 2 * (x.plan == "b")


@pytest.mark.parametrize("kind", ["rows", "groups", "two classes", "several labels", "public"])
def test_fits_add_up_even_under_one_seed(blobs, rows, kind):
    (x, y), more, model = rows, {}, classifier(0.1)
    if kind == "groups":
        more["groups"] = np.arange(len(y)) // 2
    if kind == "two classes":
        y, model = y % 2, classifier(0.05, [0, 1])
    if kind == "several labels":
        y, model = np.int8(y[:, None] % [2, 3, 4] == 0), classifier(0.1, range(3))
    if kind == "public":
        more["public"] = x[:20] + np.random.default_rng(0).normal(0, 9, (20, 128)), y[:20]
    alone = model.fit(x, y, **more).score(x, y)
    assert chain(model, 6, x, y, **more).score(x, y) > alone + 0.04


def test_a_strong_start_outweighs_a_few_rows(rows, strong):
    x, y = rows
    assert classifier(0.1).fit(x[:50], y[:50], start=strong).score(x, y) > 0.98


@pytest.mark.parametrize("epsilon", [0.5, 100], ids=["plain", "whitened"])
def test_a_useless_start_is_dropped_and_a_changed_class_is_learnt_afresh(rows, epsilon):
    (x, y), strong = rows, classifier(300).fit(*rows)
    useless = classifier(300).fit(x, np.random.default_rng(0).permutation(y))
    alone = classifier(epsilon).fit(x, y).score(x, y)
    assert classifier(epsilon).fit(x, y, start=useless).score(x, y) > alone - 0.02
    swapped = np.where(y < 2, 1 - y, y)
    model = classifier(epsilon).fit(x, swapped, start=strong)
    assert model.score(x, swapped) > alone - 0.02
    strength = model.privacy_report_.handover.strength
    assert max(strength[:2]) < min(strength[2:])


@pytest.mark.filterwarnings("ignore:by their noisy counts")
def test_classes_go_by_name_and_may_come_and_go(rows):
    x, y = rows[0], np.array([*"qwertyuiop"])[rows[1]]
    old = classifier(8, [*"qwertyuioz"], class_weight={"w": 1e4}).fit(x[y != "p"], y[y != "p"])
    new = classifier(0.5, [*"qwertyuiop"]).fit(x, y, start=old)
    assert new.score(x, y) > 0.97
    assert new.score(x[y == "p"], y[y == "p"]) > 0.85


def test_the_report_names_the_start_and_passes_its_flaws_on(rows, tmp_path):
    budget = Budget(3, 1e-5)
    first = classifier(1, "from_labels", budget=budget).fit(*rows)
    first.save(tmp_path / "m")
    model = PrivateClassifier(1, budget=budget)
    report = model.fit(*rows, start=refimpl.load(tmp_path / "m")).privacy_report_
    assert (report.seeded, report.classes_public) == (True, False)
    assert (report.epsilon, budget.spent) == pytest.approx((1, 1.46), abs=0.01)
    assert report.start_sha256 == model.fit(*rows, start=first).privacy_report_.start_sha256
    assert first.privacy_report_.start_sha256 is None


def test_every_form_of_a_model_gives_the_cost_of_its_whole_chain(run, rows):
    budget = Budget(3, 1e-5)
    model = chain(classifier(1, budget=budget, steps=2), 3, *rows)
    model.save("m")
    refimpl.export_onnx(model, "m.onnx")
    assert model.privacy_report_.total_epsilon == pytest.approx(budget.spent)
    for path in "m", "m.onnx":
        assert "total_epsilon" in run(f"inspect {path} --json")
        assert f"guarantee is epsilon = {budget.spent:.1f}" in str(refimpl.explain(path))


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_model_of_each_release_is_a_start(version):
    old = refimpl.load(SAMPLES / f"private_classifier_v{version}.safetensors")
    x = np.random.default_rng(0).normal(size=(300, old.n_features_in_))
    y, new = old.predict(x), classifier(0.02, old.classes_)
    alone = new.fit(x, y).score(x, y)
    assert new.fit(x, y, start=old).score(x, y) > max(alone, 0.7)
    assert new.privacy_report_.total_epsilon > old.privacy_report_.epsilon


def test_a_start_of_any_strength_leaves_finite_weights(rows, strong):
    old, report = copy(strong), strong.privacy_report_
    left = replace(report.handover, strength=[1e12] * CLASSES)
    old.privacy_report_ = replace(report, handover=left)
    assert classifier(0.1).fit(rows[0][:50], rows[1][:50], start=old).score(*rows) > 0.98


def test_a_table_with_a_strong_signal_keeps_little_of_its_start(table):
    model, (x, y) = classifier(3, [False, True]), table
    own = model.fit(x, y > 8).privacy_report_.handover.strength[0]
    assert model.fit(x, y > 8, start=model).privacy_report_.handover.strength[0] < 1.05 * own


def test_a_model_that_left_no_count_is_a_start_too(rows):
    for old in classifier(8).fit(*rows), classifier(8, method="adam").fit(*rows):
        old.privacy_report_ = replace(old.privacy_report_, handover=None)  # as in the releases
        assert classifier(0.05).fit(*rows, start=old).score(*rows) > 0.95


def test_a_bad_start_is_refused_before_anything_is_spent(rows, strong, table):
    (x, y), budget = rows, Budget(1, 1e-5)
    store = refimpl.RemovableClassifier("squared").fit(x[:50, :3], y[:50])
    for message, start, settings, data in [
        ("not private", store, {}, rows),
        ("fitted PrivateClassifier, not a PrivateRegressor", PrivateRegressor(), {}, rows),
        ("not fitted", classifier(1), {}, rows),
        ("width 128, but X has 127", strong, {}, (x[:, 1:], y)),
        ("X is a table", strong, {}, (table[0][:2000], y)),
        ("protects a row and this fit a group", strong, {}, (x, y, np.arange(len(y)))),
        ("none of this fit's classes", strong, {"classes": range(20, 30)}, (x, y + 20)),
        ("y has several labels", strong, {}, (x, np.eye(CLASSES, dtype=int)[y])),
        ("needs the method 'auto'", strong, {"method": "adam"}, rows),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            classifier(1, budget=budget, **settings).fit(*data, start=start)
    assert budget.spent == 0


def test_the_starts_embedder_is_the_default_and_another_is_refused(rows):
    texts, y = [f"text {i}" for i in range(2000)], rows[1]
    with embedding_with(lambda some: rows[0][[int(text[5:]) for text in some]]):
        old = classifier(8, embedder="stand-in").fit(texts, y)
        assert PrivateClassifier(1).fit(texts, y, start=old).score(texts, y) > 0.98
        other = refimpl.Embedder(record=old.embedder_.record_ | {"name": "other", "sha256": "1"})
        with pytest.raises(ValueError, match=r"embedded by stand-in.*other"):
            classifier(1, embedder=other).fit(texts, y, start=old)


def test_a_checkpoint_goes_on_only_from_its_own_start(rows, strong, tmp_path):
    with stopping_after(7):
        classifier(1).fit(*rows, start=strong, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its start"):
        classifier(1).fit(*rows, checkpoint=tmp_path)
    resumed = classifier(1).fit(*rows, start=strong, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.coef_, classifier(1).fit(*rows, start=strong).coef_)


@pytest.mark.thorough(library=["torch cpu", "jax cpu"])
def test_a_start_may_be_of_any_library(library, rows, device_code):
    x, y = library.array(rows[0][:300]), rows[1][:300]
    old = classifier(8, steps=4).fit(x, y)
    assert classifier(30, steps=2).fit(x, y, start=old).score(x, y) > 0.95


@pytest.mark.parametrize("is_numeric", [False, True])
def test_a_tables_model_outlives_its_encoding(table, is_numeric):
    x, y = table[0], table[1] if is_numeric else table[1] > 8
    model = PrivateRegressor(random_state=0) if is_numeric else classifier(1, [False, True])
    old = PrivateRegressor(30) if is_numeric else classifier(30, [False, True])
    old.set_params(random_state=0).fit(x, y)
    for seed in range(5, -1, -1):
        model.set_params(epsilon=0.1, random_state=seed).fit(x[:40], y[:40], start=old)
        assert (model.encoding_, model.score(x, y) > 0.95) == (old.encoding_, True)

    # Other knots, declared categories for hashed ones, another order, and a new column.
    x, columns = x.assign(new=1.0).iloc[:, ::-1], {"age": (0, 100), "plan": [*"cba"], "new": (0, 2)}
    alone = model.set_params(columns=columns).fit(x[:400], y[:400]).score(x, y)
    assert model.fit(x[:400], y[:400], start=old).score(x, y) > max(0.85, alone)


def test_a_regressor_keeps_a_good_start_and_drops_a_bad_one(blobs):
    x, _ = blobs(3000, 128, CLASSES)
    y, model = 1000 + np.float64(x[:, :9].sum(axis=1)), PrivateRegressor(0.5, random_state=0)
    alone = model.fit(x, y).score(x, y)
    assert chain(model, 4, x, y).score(x, y) > alone + 0.02
    for other in (2000 - y, y / 1000):
        old = PrivateRegressor(30, random_state=0).fit(x, other)
        assert model.fit(x, y, start=old).score(x, y) > alone - 0.05


@pytest.mark.parametrize("answer", ["--label y --classes 0,1", "--target y"])
def test_the_command_reads_the_file_as_the_start_did(run, table, answer):
    x, y = table
    x.assign(y=np.int8(y > 8), who=np.arange(len(y)) // 2, z=0).to_csv("t.csv", index=False)
    run(f"train t.csv {answer} --group who --ignore z --columns age=0..99 --epsilon 1 -o m0")
    run("train t.csv --start m0 --epsilon 1 -o m1")
    facts = run("train t.csv --start m1 --epsilon 1 -o m2 --json")
    assert (facts["unit"], facts["features"]) == ("group", ["age", "plan"])
    assert facts["start_sha256"] == run("inspect m1 --json")["weights_sha256"]
    assert refimpl.load("m2").columns == {"age": (0, 99)}
    run(f"train t.csv --start {SAMPLES / 'removable_export_v2.safetensors'} --epsilon 1 -o m3", 1)
    assert "not private" in run.err
