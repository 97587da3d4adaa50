"""A store of a table: its encoding is declared, or is paid for in the certificate's epsilon."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.preprocessing import normalize

import refimpl
from refimpl import PrivateClassifier, RemovableClassifier, VerificationError, container
from refimpl.accounting import calibrate_mu
from refimpl.mechanisms.releases import Accountant
from tests.removal.forging import sealed

DECLARED = {"debt": (0, 5e4), "plan": ["free", "paid"], "year": (1990, 2030)}
MU = calibrate_mu(1, 1e-5)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    debt = np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(9, 1, rows))
    plan, year = rng.choice(["free", "paid"], rows), rng.integers(1990, 2030, rows)
    X = pd.DataFrame({"debt": debt, "plan": plan, "year": year})
    return X, ((debt > 8000) * 1 + (plan == "free") + (year > 2010) > 1).astype(int)


def store(**settings):
    return RemovableClassifier(classes=[0, 1], random_state=0, **settings)


@pytest.mark.parametrize("columns", [None, DECLARED])
def test_a_table_goes_through_every_request(columns):
    (X, y), (new, labels) = table(1500), table(300, seed=1)
    store(columns=columns).fit(X, y, ids=range(1500)).save("store")
    model = refimpl.load("store")
    encoding, more = model.encoding_, new[["year", "plan", "debt"]].assign(extra=1)
    model.add(more.to_dict("records"), labels, ids=range(1500, 1800))
    with pytest.raises(ValueError, match="already holds 300"):
        model.add(new, labels, ids=range(1500, 1800))
    with pytest.raises(ValueError, match="column 'plan'"):
        model.add(new[["debt", "year"]], labels, ids=range(2000, 2300))
    assert (model.forget([0, 1799]).encoding_share is None) == (columns is not None)
    assert model.encoding_ == encoding
    assert pickle.loads(pickle.dumps(model)).verify()
    model.export("export")
    assert refimpl.load("export").score(*table(500, seed=2)) > 0.85
    assert model.train_private(PrivateClassifier(3, random_state=0)).score(new, labels) > 0.8


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("rows", [30, 3000])
def test_the_encoding_and_the_weights_together_cost_the_certified_epsilon(
    rows, grouped, monkeypatch
):
    costs, release = [], Accountant.release

    def watched(self, name, total, sensitivity, share):
        costs.append(sensitivity / self.scale(sensitivity, share))
        return release(self, name, total, sensitivity, share)

    monkeypatch.setattr(Accountant, "release", watched)
    model = store().fit(*table(rows), range(rows), groups=np.arange(rows) // 2 if grouped else None)
    certificate, of_encoding = model.forget(0), math.hypot(*costs) * math.sqrt(2)
    assert 0 < of_encoding <= MU * math.sqrt(certificate.encoding_share)
    assert certificate.mu == pytest.approx(MU)
    assert model.lookup(0).erasure_epsilon == 1
    assert "learnt about the table's columns" in refimpl.explain(model)


def test_the_encoding_takes_ids_that_look_alike_for_one_person():
    X, y = table(3000)
    ids = [f"c-{row // 2}" for row in range(3000)]
    spelled = [name.upper() if row % 2 else name for row, name in enumerate(ids)]
    assert store().fit(X, y, spelled).encoding_ == store().fit(X, y, ids).encoding_


def test_noise_that_leaves_nothing_for_the_encoding_fails_verify():
    model = store().fit(*table(200))
    forged = sealed(model.certificate_, sigma=model.certificate_.sigma / 4)
    model.save("forged")
    contents = container.read("forged")
    contents.tensors["ledger"] = np.frombuffer(f"{forged.to_json()}\n".encode(), np.uint8)
    contents.sections["report"]["certificate_sha256"] = forged.sha256
    contents.sections["report"]["terms"]["sigma"] = forged.sigma
    container.write("forged", contents)
    with pytest.raises(VerificationError, match="sigma is too small"):
        refimpl.load("forged").check_records()


def test_the_hashes_cover_the_encoding_and_the_cells():
    store(columns=DECLARED).fit(*table(100)).save("store")
    for name, cause in ("knots", "weights"), ("cells", "rows"):
        forged = container.read("store")
        if name == "knots":
            forged.sections["config"]["encoding"][0]["knots"][0] -= 1
        else:
            forged.tensors["rows"] = forged.tensors["rows"] + np.eye(100, 9, 2) / 2
        container.write(name, forged)
        with pytest.raises(VerificationError, match=cause):
            refimpl.load(name).check_records()


def test_nothing_of_an_erased_row_or_its_label_stays():
    X, y = table(1000)
    X.loc[0, "debt"], secret = 123456.789, np.float64(123456.789).tobytes()
    model = RemovableClassifier(random_state=0).fit(X, [2, *y[1:]])
    assert model.encoding_ == RemovableClassifier(random_state=0).fit(X, y).encoding_
    assert secret in pickle.dumps(model)
    model.forget(0)
    assert secret not in pickle.dumps(model)
    assert model.classes_.tolist() == [0, 1]


def test_a_private_model_is_that_of_the_retained_cells_alone():
    X, y = table(600)
    models = []
    for first in (X[:200], X[:200].assign(debt=1.0, plan="gone")):
        model = store().fit(pd.concat([first, X[200:]]), y, ids=range(600))
        model.forget(range(200))
        models.append((model, model.train_private(PrivateClassifier(3, random_state=0))))
    (one, ours), (other, theirs) = models
    assert one.encoding_ != other.encoding_
    assert ours.encoding_ == theirs.encoding_
    assert np.array_equal(ours.coef_, theirs.coef_)
    assert ours.privacy_report_.encoding_share > 0


def test_unlike_units_make_a_table_and_vectors_stay_vectors():
    wine, kinds = load_wine(return_X_y=True)
    model = RemovableClassifier(random_state=0).fit(wine[::2], kinds[::2])
    assert model.encoding_
    assert model.score(wine[1::2], kinds[1::2]) > 0.93
    pytest.importorskip("onnx")
    refimpl.export_onnx(model, "wine.onnx")
    assert "learnt about the table's columns" in " ".join(refimpl.explain("wine.onnx").split())
    with pytest.warns(UserWarning, match="takes only numbers"):
        refimpl.export_onnx(model.fit(pd.DataFrame(wine[::6]), kinds[::6]), "frame.onnx")
    (iris, species), (digits, labels) = load_iris(return_X_y=True), load_digits(return_X_y=True)
    for x, y in (normalize(wine), kinds), (iris, species), (digits[:200], labels[:200]):
        for X in (x, pd.DataFrame(x).add_prefix("f")):
            model = RemovableClassifier("squared").fit(X, y)
            assert model.encoding_ is None
            assert model.certificate_.encoding_share is None


def test_no_one_person_turns_vectors_into_a_table():
    rng = np.random.default_rng(0)
    vectors, units = normalize(rng.normal(size=(12, 3))), rng.uniform(1, 2, (20, 3)) * [1, 1, 40]
    gaps = np.where(np.eye(20, 3, 0) + np.eye(20, 3, -3), np.nan, vectors[0])[:4]
    for extra in (units, gaps):
        forms = ""
        for count in range(len(extra) + 1):
            x = np.vstack([vectors, extra[:count]])
            try:
                forms += "vt"[bool(store().fit(x, np.arange(len(x)) % 2).encoding_)]
            except ValueError:
                forms += "-"
        assert (forms[0], forms[-1]) == ("v", "t")
        assert "vt" not in forms


def test_guos_mechanism_takes_only_a_declared_table():
    with pytest.raises(ValueError, match="declare every column"):
        store(mechanism="guo").fit(*table(100))
    assert store(mechanism="guo", l2_reg=1e-2, columns=DECLARED).fit(*table(100)).verify()
