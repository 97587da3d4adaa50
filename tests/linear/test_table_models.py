"""A model that holds its encoding takes raw rows, as do its ONNX file and its torch module."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import refimpl
from refimpl import PrivateClassifier, PrivateRegressor, RemovableClassifier
from tests import SAMPLES

PLANS = ["free", "paid", "2", ""]
DECLARED = {"plan": PLANS, "stars": [1, 2, 3], "age": (18, 90), "label": (1.7e9, 1.7e9 + 100)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows, seed):
    """One column has the name of an output, and values that float32 cannot tell apart."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": np.where(random.random(rows) < 0.2, np.nan, random.uniform(0, 100, rows)),
            "plan": random.choice([*PLANS, "unseen"], rows),
            "taste": list(random.normal(size=(rows, 3)).astype(np.float32)),
            "stars": random.integers(5, size=rows),
            "label": 1.7e9 + random.uniform(0, 100, rows),
        }
    )
    signal = X.age.fillna(80) / 50 + (X.plan == "paid") - (X.plan == "") + (X.stars == 2)
    return X, (signal + (X.label - 1.7e9) / 50 + np.stack(X.taste)[:, 0]).to_numpy()


def fitted(kind, X, y, **settings):
    if kind is PrivateRegressor:
        return kind(20, random_state=0, **settings).fit(X, 1.6e9 + y)
    settings |= {"epsilon": 20} if kind is PrivateClassifier else {"l2_reg": 1e-3}
    return kind(classes=[0, 1], random_state=0, **settings).fit(X, np.int64(y > np.median(y)))


def answers(model, X):
    if isinstance(model, PrivateRegressor):
        return model.predict(X) - 1.6e9
    return model.decision_function(X)


def served(model, inputs):
    refimpl.export_onnx(model, "m.onnx")
    pytest.importorskip("onnx").checker.check_model("m.onnx", full_check=True)
    found = pytest.importorskip("onnxruntime").InferenceSession("m.onnx").run(None, inputs)[-1]
    return as_answers(found)


def as_answers(found):
    return found - 1.6e9 if found.ndim == 1 else found[:, 1] - found[:, 0]


KINDS = [PrivateClassifier, PrivateRegressor, RemovableClassifier]


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return fitted(request.param, *table(600, 0), columns=DECLARED)


@pytest.fixture(scope="module")
def new():
    X = table(50, 1)[0]
    X.loc[:1, "age"] = np.inf, -np.inf
    X["taste"] = [np.float32([np.nan, 1, 1]), np.zeros(3, np.float32), *X.taste[2:]]
    return X


def test_columns_are_found_by_name_after_loading(model, new):
    model.save("model")
    loaded, expected = refimpl.load("model"), answers(model, new)
    assert np.std(expected) > 0.1
    mixed = new[new.columns[::-1]].assign(extra="x")
    for X in (mixed, mixed.to_dict("records"), pa.table(mixed), [mixed[:2], mixed[2:]]):
        assert_allclose(answers(loaded, X), expected, atol=1e-5)
    assert loaded.feature_names_in_.tolist() == list(new)
    assert loaded.n_features_in_ == 5
    assert loaded.columns == {**DECLARED, "stars": ["1", "2", "3"]}
    with pytest.raises(ValueError, match="'stars'"):
        loaded.predict(new.drop(columns="stars"))


def test_onnx_takes_raw_columns(model, new):
    pytest.importorskip("onnx")
    inputs = {name: new[name].to_numpy(np.float64) for name in ("age", "stars")}
    inputs |= {"plan": new.plan.replace("", "NA").to_numpy(object), "taste": np.stack(new.taste)}
    inputs["column 4"] = new.label.to_numpy()
    assert_allclose(served(model, inputs), answers(model, new), atol=1e-4)


def test_torch_takes_the_columns_as_a_matrix(model, new):
    torch = pytest.importorskip("torch")
    places = [PLANS.index(plan) if plan in PLANS else -1 for plan in new.plan]
    x = torch.tensor(np.column_stack([new.age, places, np.stack(new.taste), new.stars, new.label]))
    module = torch.jit.script(model.to_torch())
    assert_allclose(as_answers(module(x).detach().numpy()), answers(model, new), atol=1e-4)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1.7e9, np.float64)])
def test_a_table_of_numbers_stays_one_matrix(kind, offset, dtype):
    pytest.importorskip("onnx")
    x = np.random.default_rng(0).normal(size=(2000, 3)) * [1, 1e3, 1e-3] + [offset, 0, 0]
    x[::7, 1] = np.nan
    model = fitted(kind, x := x.astype(dtype), x[:, 0] - offset + 1e3 * x[:, 2])
    expected = answers(model, x[:100])
    assert model.encoding_ is not None
    assert_allclose(answers(model, x[:8]), expected[:8], atol=1e-4)
    assert_allclose(served(model, {"X": x[:100]}), expected, atol=1e-4)


def test_a_table_of_numbers_gives_its_array_type_back():
    torch, jax = map(pytest.importorskip, ("torch", "jax"))
    x = np.random.default_rng(0).uniform(size=(300, 2)).astype(np.float32)
    model = fitted(PrivateClassifier, x, x[:, 0], columns={0: (0, 1), 1: (0, 1)})
    x[0, 0] = np.nan
    expected = model.predict_proba(x)
    found = model.predict_proba(torch.tensor(x, dtype=torch.float64))
    assert found.dtype == torch.float64
    assert_allclose(found, expected, atol=1e-5)
    assert_allclose(jax.jit(model.predict_proba)(x), expected, atol=1e-5)


def test_a_regressor_of_vectors_is_served_too():
    torch, _ = map(pytest.importorskip, ("torch", "onnx"))
    x = np.random.default_rng(0).normal(size=(1000, 128)).astype(np.float32)
    model = fitted(PrivateRegressor, x, x[:, 0].astype(np.float64))
    expected = answers(model, x)
    assert model.encoding_ is None
    assert_allclose(served(model, {"X": x}), expected, atol=1e-4)
    assert_allclose(as_answers(model.to_torch()(torch.tensor(x)).detach()), expected, atol=1e-4)


def test_undeclared_categories_are_named(tmp_path):
    pytest.importorskip("onnx")
    model = fitted(PrivateClassifier, *table(600, 0))
    for export in (model.to_torch, lambda: refimpl.export_onnx(model, "m.onnx")):
        with pytest.raises(ValueError, match="the categories of 'plan' declared"):
            export()
    assert not list(tmp_path.iterdir())


def test_the_samples_predict_as_they_did():
    expected = json.loads((SAMPLES / "tables_v3.json").read_text())
    rows = expected.pop("rows")
    for name, values in expected.items():
        model = refimpl.load(SAMPLES / f"{name}_v3.safetensors")
        assert_allclose(answers(model, rows), values, atol=1e-4)
        if isinstance(model, RemovableClassifier):
            model.check_records()


def test_a_head_predicts_without_the_heavy_libraries():
    names = ["private_classifier_v3", "removable_signed_store_v2", "removable_export_v3"]
    program = """
import sys, numpy
from refimpl.io import saved
for name in sys.argv[1:]:
    head = saved.head_in(saved.read(name)).on_rows
    head.predict(numpy.ones((1, head.width), "float32")), head.confidence(numpy.eye(head.width))
print({"sklearn", "scipy", "pyarrow", "pandas", "numba"} & sys.modules.keys())
"""
    files = [SAMPLES / f"{name}.safetensors" for name in names]
    assert subprocess.check_output([sys.executable, "-c", program, *files]).strip() == b"set()"


@pytest.mark.parametrize("kind", [PrivateClassifier, PrivateRegressor])
def test_many_rows_of_numbers_are_predicted_as_a_few_are(kind):
    X, y = table(4500, 0)
    X = X.drop(columns=["plan", "taste"])
    model = fitted(kind, X, y, columns={"stars": [1, 2, 3]})
    X.iloc[:2, 0] = np.inf, -np.inf
    predict = getattr(model, "predict_proba", model.predict)
    expected = np.concatenate([predict(X[:2000]), predict(X[2000:])])
    for rows in (X, X.astype(float), X.to_numpy()):
        assert_allclose(predict(rows), expected, rtol=0, atol=1e-4)
