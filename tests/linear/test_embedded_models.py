"""Estimators with an embedder take texts and images wherever they take vectors."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_predict

import refimpl
from refimpl import Embedder, PrivateClassifier, PrivateRegressor, RemovableClassifier, container
from tests.embedding.test_embedder import image_model, text_model
from tests.workers.common import table_fit, weights
from tests.workers.launch import two_processes

SAMPLES = Path(__file__).parents[1] / "samples"
CLASSES = ["a_b", "g_h"]
_RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(_RANDOM.choice([*("abc", "fgh")[i % 2]], 5)) for i in range(60)]
LABELS = CLASSES * 30


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def vectors(bert):
    return Embedder(bert)(TEXTS)


@pytest.fixture
def embedded(monkeypatch):
    """The number of items in each call of an embedder."""
    counts, transform = [], Embedder.transform

    def spy(self, X):
        counts.append(len(X))
        return transform(self, X)

    monkeypatch.setattr(Embedder, "__call__", spy)
    return counts


def private(embedder, **more):
    settings = {"classes": CLASSES, "random_state": 0, "steps": 4, "epsilon": 3, **more}
    return PrivateClassifier(embedder=embedder, **settings)


def store(embedder):
    return RemovableClassifier("squared", classes=CLASSES, l2_reg=1e-2, embedder=embedder)


def halves(x=TEXTS):
    return [(x[:30], LABELS[:30]), (x[30:], LABELS[30:])]


@pytest.fixture(scope="module")
def model(bert):
    return private(bert).fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    "hold", [tuple, np.array, pd.Series, pa.array, lambda texts: pd.DataFrame({"body": texts})]
)
def test_texts_in_any_container_are_their_vectors(bert, model, vectors, hold):
    assert_array_equal(private(bert).fit(hold(TEXTS), LABELS).coef_, model.coef_)
    assert_array_equal(model.predict_proba(hold(TEXTS)), model.predict_proba(vectors))
    assert model.score(hold(TEXTS), LABELS) == model.score(vectors, LABELS) > 0.9


def test_the_class_names_are_public_examples(bert, model, vectors):
    names = Embedder(bert)(["a b", "g h", "c c"])
    assert model.privacy_report_.public_examples == 2
    by_hand = private(bert).fit(vectors, LABELS, public=refimpl.WithNames(names[:2], CLASSES))
    assert_array_equal(model.coef_, by_hand.coef_)
    public = refimpl.WithNames(names, [*CLASSES, "a_b"], names=2)
    assert_array_equal(
        private(bert).fit(TEXTS, LABELS, public=(["c c"], ["a_b"])).coef_,
        private(bert).fit(vectors, LABELS, public=public).coef_,
    )
    for more in ({"class_names": False}, {"method": "adam"}, {"classes": "from_labels"}):
        assert private(bert, **more).fit(TEXTS, LABELS).privacy_report_.public_examples == 0
    with pytest.raises(ValueError, match=r"public holds the private rows.*\[?0\b"):
        private(bert).fit(TEXTS, LABELS, public=(TEXTS[:1], LABELS[:1]))


@pytest.mark.parametrize("scratch", [None, "."])
def test_a_stream_is_embedded_once(bert, model, embedded, scratch):
    streamed = private(bert).fit(halves, scratch=scratch)
    assert embedded == [30, 30, len(CLASSES)]
    assert_array_equal(streamed.coef_, model.coef_)
    forms = (TEXTS, LABELS), (halves(),)
    scores = [model.private_score(*given, epsilon=5, random_state=0) for given in forms]
    assert scores[0].accuracy == scores[1].accuracy


def test_a_stream_that_is_shuffled_away_from_its_labels_is_refused(bert):
    def shuffled():
        texts = _RANDOM.permutation(TEXTS)
        return [texts[:30], texts[30:]]

    with pytest.raises(ValueError, match="changed between two passes"):
        private(bert).fit(shuffled, LABELS)


def test_cheap_refusals_come_before_embedding(bert, model, embedded):
    wrong, kept = [*LABELS[:-1], "typo"], store(bert).fit(TEXTS, LABELS, ids=range(60))
    embedded.clear()
    for cause, call in {
        "typo": lambda: private(bert).fit(TEXTS, wrong),
        "row 59": lambda: private(bert).fit(lambda: [halves()[0], (TEXTS[30:], wrong[30:])]),
        "ypo": lambda: private(bert, text="body").fit({"body": TEXTS, "n": range(60)}, wrong),
        "59": lambda: model.score(TEXTS, LABELS[1:]),
        "budget": lambda: private(bert, budget=refimpl.Budget(1, 1e-5)).fit(TEXTS, LABELS),
        "'typo'": lambda: model.private_score(TEXTS, wrong, epsilon=1),
        "typ": lambda: store(bert).fit(TEXTS, wrong),
        "an id for each row": lambda: kept.add(TEXTS, LABELS),
        r"pass one as \[X\]": lambda: model.predict("a b"),
        "embedder must be": lambda: private(len).fit(TEXTS, LABELS),
    }.items():
        with pytest.raises((ValueError, TypeError, refimpl.BudgetExceededError), match=cause):
            call()
    assert embedded == []


def test_texts_need_an_embedder_and_vectors_its_width(bert, vectors):
    for make in (private, store):
        with pytest.raises(ValueError, match="embedder="):
            make(None).fit(TEXTS, LABELS)
        for embedder in (bert, Embedder(bert).fit()):
            with pytest.raises(ValueError, match=r"width 35, but the embedder .* gives 36"):
                make(embedder).fit(vectors[:, 1:], LABELS)


def test_a_model_of_named_vectors_takes_texts(bert, vectors):
    model = store(bert).fit(pd.DataFrame(vectors).add_prefix("e"), LABELS)
    assert model.score(TEXTS, LABELS) > 0.9


def test_a_fit_does_not_load_a_loaded_embedder_again(bert):
    embedder = Embedder(shutil.copytree(bert, "gone")).fit()
    shutil.rmtree("gone")
    assert private(embedder).fit(TEXTS, LABELS).score(TEXTS, LABELS) > 0.9


def test_the_sample_keeps_its_embedders_record_under_its_signature():
    model = refimpl.load(SAMPLES / "removable_embedder_export_v3.safetensors")
    model.check_records()
    assert model.embedder_.record_ == {
        "name": "an/embedder",
        "revision": "1" * 40,
        "input": "texts",
        "sha256": "2" * 64,
        "precision": "int16",
    }
    assert model.predict(np.eye(2)).tolist() == CLASSES


@pytest.mark.thorough
def test_workers_share_one_embedder(bert, other, model, tmp_path):
    given = {"embedders": [bert, other], "texts": TEXTS, "labels": LABELS}
    Path("given.json").write_text(json.dumps(given))
    assert two_processes("tests.workers.torch_embedder", tmp_path) == [0, 0]
    for rank in range(2):
        found = json.loads(Path(f"{rank}.json").read_text())
        expected = [weights(model), model.embedder_.record_]
        assert found["halves"] == found["idle"] == expected
        assert found["tables"] == [table_fit(bert, TEXTS, LABELS)] * 2
        assert "embedder" in found["other weights"]


@pytest.mark.parametrize("make", [private, store, lambda name: PrivateRegressor(20, embedder=name)])
def test_a_saved_model_takes_texts_and_refuses_other_weights(bert, other, make):
    shutil.copytree(bert, "first")
    model = make("first")
    model.fit(TEXTS, np.arange(60) % 2 if isinstance(model, PrivateRegressor) else LABELS)
    expected = model.predict(TEXTS)
    model.save("model")
    for copy in (refimpl.load("model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(TEXTS), expected)
    assert not hasattr(clone(model), "embedder_")
    Path("first").rename("moved")
    assert_array_equal(refimpl.load("model", embedder="moved").predict(TEXTS), expected)
    shutil.copytree(other, "first")
    for loaded in (refimpl.load("model"), type(model).load("model", embedder=other)):
        with pytest.raises(ValueError, match="other weights"):
            loaded.predict(TEXTS)


def test_a_store_adds_texts_and_its_signature_covers_its_embedder(bert, other, vectors):
    refimpl.keygen("key")
    kept = store(bert).set_params(signing_key="key").fit(TEXTS[:40], LABELS[:40])
    kept.add(TEXTS[40:], LABELS[40:])
    kept.forget(3)
    assert kept.verify()
    trained = kept.train_private(private(None))
    assert trained.privacy_report_.public_examples == 2
    assert_array_equal(trained.predict(TEXTS), trained.predict(vectors))
    with pytest.raises(ValueError, match="other weights"):
        kept.train_private(private(other))
    kept.export("export")
    refimpl.load("export", embedder=shutil.copytree(bert, "copy")).check_records("key.pub")
    for record in (Embedder(other).fit().record_, other, None):
        forged = container.read("export")
        forged.sections["config"]["embedder"] = record
        container.write("forged", forged)
        with pytest.raises(refimpl.VerificationError):
            refimpl.load("forged").check_records("key.pub")


def test_a_releases_model_embeds_as_the_release_did(bert, model):
    model.save("model")
    old = container.read("model")
    del old.sections["config"]["embedder"]
    old.sections["config"]["columns"] = {"text": "body", "embedder": bert}
    container.write("old", old)
    texts = [*TEXTS[:3], "a " * 50 + "h " * 50]
    cut = pytest.importorskip("sentence_transformers").SentenceTransformer(bert).encode(texts)
    assert_allclose(refimpl.load("old").predict_proba(texts), model.predict_proba(cut), atol=1e-5)


def test_a_text_beside_columns_is_embedded_after_loading(bert):
    table = pd.DataFrame({"n": np.arange(60.0), "body": TEXTS})
    model = private(bert, text="body", epsilon=20).fit(table, LABELS)
    model.save("model")
    loaded = refimpl.load("model")
    assert loaded.text == ["body"]
    assert loaded.score(table[["body", "n"]], LABELS) > 0.9
    assert_allclose(loaded.predict_proba(table[:1]), model.predict_proba(table)[:1], atol=1e-5)
    assert loaded.private_score(table, LABELS, epsilon=20, random_state=0).accuracy.value > 0.8


@pytest.mark.thorough
def test_the_default_embedder_and_a_column_each_add_to_the_other():
    random = np.random.default_rng(0)
    is_money, is_large = random.random((2, 600)) < 0.5
    topics = np.where(is_money, "I was charged twice for", "the app crashes when I open")
    bodies = [f"{topic} order {i % 20}" for i, topic in enumerate(topics)]
    table = pd.DataFrame({"body": bodies, "amount": random.uniform(1, 3, 600) * 100**is_large})
    y = 2 * is_money + is_large
    model = PrivateClassifier(8, classes=range(4), text="body", random_state=0).fit(table, y)
    assert model.score(table, y) > 0.95


def test_a_store_takes_a_text_beside_columns(bert, embedded):
    table = pd.DataFrame({"n": np.arange(60.0), "body": TEXTS})
    model = RemovableClassifier(
        classes=sorted({*LABELS}), embedder=bert, text="body", random_state=0
    )
    with pytest.raises(ValueError, match="mismatched shapes"):
        model.fit(table, LABELS, ids=range(59))
    assert not embedded
    model.fit(table[:50], LABELS[:50], ids=range(50)).save("store")
    model = refimpl.load("store")
    model.add(table[50:], LABELS[50:], ids=range(50, 60))
    model.forget(3)
    assert model.verify()
    assert model.score(table, LABELS) > 0.9
    private = model.train_private(PrivateClassifier(50, random_state=0))
    assert private.score(table, LABELS) > 0.9


def test_scikit_learn_may_number_the_labels(bert):
    found = cross_val_predict(private(bert), TEXTS, LABELS, cv=2, method="predict_proba")
    assert found.shape == (60, 2)


def test_onnx_says_that_it_needs_the_embedder(model):
    onnx = pytest.importorskip("onnx")
    with pytest.warns(UserWarning, match="holds no embedder"):
        refimpl.export_onnx(model, "m.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}
    assert json.loads(metadata["embedder_record"]) == model.embedder_.record_


def test_images_come_as_arrays_or_paths(tmp_path):
    dino, Image = image_model(tmp_path), pytest.importorskip("PIL.Image")
    grey = _RANDOM.integers(100, size=(60, 8, 8), dtype=np.uint8)
    grey[1::2, :4] += 150
    model = private(dino).fit(list(grey), LABELS)
    assert model.privacy_report_.public_examples == 0
    for given in (grey, halves(grey), halves(list(map(Image.fromarray, grey)))):
        labels = LABELS if given is grey else None
        assert_array_equal(private(dino).fit(given, labels).coef_, model.coef_)
    Image.fromarray(grey[1]).save("1.png")
    assert_array_equal(model.predict_proba([Path("1.png")]), model.predict_proba([grey[1]]))
    assert store(dino).fit(list(grey), LABELS).score(grey, LABELS) > 0.9
