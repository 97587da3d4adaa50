"""Rows and labels in the containers that people keep them in."""

import collections
import datetime
import decimal
import enum
import traceback
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import refimpl
from refimpl import Budget, PrivateClassifier, RemovableClassifier, limits


def private(**settings):
    shared = {"epsilon": 8, "classes": range(3), "random_state": 0, "steps": 3}
    return PrivateClassifier(**shared | settings)


def removable(**settings):
    return RemovableClassifier(**{"l2_reg": 0.1, "classes": range(3), "random_state": 0} | settings)


@pytest.fixture(params=[private, removable])
def model(request):
    return request.param


@pytest.fixture
def data(blobs):
    """Every float type holds these rows, and prints them in full."""
    x, y = blobs(200)
    return np.round(4 * x) / 4, y


def torch_rows(x):
    torch = pytest.importorskip("torch")
    return [torch.tensor(row, dtype=torch.bfloat16, requires_grad=True) for row in x]


def in_ml_dtype(name):
    return lambda x: x.astype(getattr(pytest.importorskip("ml_dtypes"), name))


CONTAINERS = {
    "a series of arrays": lambda x: pd.Series(list(x), index=np.arange(len(x))[::-1]),
    "a series of lists": lambda x: pd.Series(x.tolist()),
    "a frame of one column": lambda x: pd.DataFrame({"vector": list(x)}),
    "an Arrow-backed series": lambda x: pd.Series(
        list(x), dtype=pd.ArrowDtype(pa.list_(pa.float32()))
    ),
    "Arrow lists": lambda x: pa.chunked_array([pa.FixedSizeListArray.from_arrays(x.ravel(), 8)]),
    "an Arrow table": lambda x: pa.table({"vector": list(x)}),
    "nullable columns": lambda x: pd.DataFrame(x).astype("Float32"),
    "a deque": collections.deque,
    "a dict's values": lambda x: dict(enumerate(x)).values(),
    "one-row matrices": lambda x: pd.Series(list(x[:, None])),
    "tensors": torch_rows,
    "np.matrix": lambda x: x.view(np.matrix),
    "an unmasked array": np.ma.asarray,
    "big-endian": lambda x: x.astype(">f4"),
    "long doubles": lambda x: x.astype(np.longdouble),
    "bfloat16": in_ml_dtype("bfloat16"),
    "decimals": lambda x: [[decimal.Decimal(v) for v in row] for row in x.tolist()],
    "numbers as text": lambda x: x.astype(str),
    "printed lists": lambda x: pd.Series(map(str, x.tolist())),
    "printed arrays": lambda x: [str(row) for row in x],
    "printed reprs": lambda x: pd.DataFrame({"vector": map(repr, x)}),
    "printed scalars": lambda x: np.array([str(list(row)) for row in x]),
    "printed tensors": lambda x: [repr(row * 1) for row in torch_rows(x)],
    "CSR": scipy.sparse.csr_matrix,
    "COO": scipy.sparse.coo_array,
    "sparse columns": lambda x: pd.DataFrame(x).astype(pd.SparseDtype("float32", 0)),
}


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_any_container_gives_the_matrixs_model(model, data, wrap):
    x, y = data
    found = model().fit(wrap(x), y)
    expected = model().fit(x.astype(found.coef_.dtype), y)
    np.testing.assert_array_equal(found.coef_, expected.coef_)
    np.testing.assert_allclose(found.predict_proba(wrap(x)), expected.predict_proba(x), atol=1e-5)
    assert found.score(wrap(x), y) == expected.score(x, y)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_other_libraries_sparse_and_eight_bit_rows(model, data):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax.experimental.sparse")
    x, y = torch.asarray(data[0]).to(torch.float8_e5m2), data[1]
    expected = model().fit(x.float(), y)
    for rows in (x, x.float().to_sparse(), x.float().to_sparse_csr()):
        assert torch.equal(model().fit(rows, y).coef_, expected.coef_)
    for rows in (jax.BCOO.fromdense(x.float().numpy()), in_ml_dtype("float8_e5m2")(data[0])):
        assert expected.predict(rows).tolist() == expected.predict(x).tolist()


def test_sparse_rows_are_made_dense_a_few_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr("refimpl_common.chunks.CACHE_ENTRIES", 2**14)
    monkeypatch.setattr(limits, "memory", lambda: 1e7)
    x = scipy.sparse.random_array((4000, 1000), density=0.003, dtype=np.float32, rng=0).tocsr()
    y, people = np.arange(4000) % 3, np.arange(4000) // 2
    grouped = ([x, y, people], {"scratch": tmp_path})  # which keeps the people's rows
    for source, options in (([x, y], {}), ([[(x, y)]], {}), grouped):
        expected = private(method="adam", steps=1).fit(x.toarray(), y, *source[2:]).coef_
        tracemalloc.start()
        fitted = private(method="adam", steps=1).fit(*source, **options)
        fitted.predict(source[0])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 4 * 4000 * 1000 / 4
        np.testing.assert_array_equal(fitted.coef_, expected)
    with pytest.raises(ValueError, match="4000 rows but y has 4001"):
        private().fit([(x, np.append(y, 0))])


def test_a_store_refuses_sparse_rows_that_it_could_not_hold(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 1e8)
    with pytest.raises(MemoryError, match="sparse rows"):
        removable().fit(scipy.sparse.csr_array((100_000, 1000)), np.arange(100_000) % 3)


TEXTS = ["my PIN is 4711", "close my account", "a lost card"]


@pytest.mark.parametrize(
    "rows",
    [
        TEXTS,
        TEXTS[0],
        np.array(TEXTS),
        np.array(TEXTS, "S")[:, None],
        pd.Series(TEXTS),
        pd.DataFrame({"text": TEXTS}),
        pa.array(TEXTS),
        [[1.0] * 128 + [text] for text in TEXTS],
    ],
    ids=type,
)
def test_raw_text_gets_advice_and_stays_out_of_the_message(model, data, rows):
    fitted = model().fit(*data)
    for call in (lambda: model().fit(rows, [0, 1, 2]), lambda: fitted.predict(rows)):
        with pytest.raises(ValueError, match="embed it first") as caught:
            call()
        assert "PIN" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (lambda: [(TEXTS, [0, 1, 2])], "row 0 of X holds text"),
        ([[1, 2], [3, 4], [5]], "differ in length, from 1 to 2"),
        (pd.Series([np.ones(2), None, np.ones(2)]), "row 1 of X is missing"),
        ([[1, 2] * 64, [3, pd.NA] * 64, [5, 6] * 64], "row 1 of X has a NaN in column 1"),
        (
            np.ma.masked_equal(np.tile(np.eye(3) + np.arange(3), 50), 3),
            "row 2 of X has a masked value",
        ),
        (pd.DataFrame([[1, 2]] * 3, columns=["v", "v"]), "two columns named 'v'"),
        ([str(np.arange(2000.0))] * 3, "shortened"),
        ([np.ones(2, "f4"), np.ones(2, "f4"), np.ones(2)], "row 2 of X is float64, but the first"),
        ([np.ones((2, 2), "f4"), np.ones((1, 2))], "in its dtype: 'float64', not 'float32'"),
    ],
)
def test_bad_rows_name_their_cause(rows, cause):
    budget = Budget(8, 1e-5)
    with pytest.raises(ValueError, match=cause):
        private(budget=budget).fit(rows, None if callable(rows) else [0, 1, 2])
    assert budget.spent == 0


@pytest.mark.parametrize("row", [list, tuple, np.array, str])
def test_no_row_decides_the_weights_dtype(model, row):
    whole = [[1, 0], [0, 1], [1, 1], [2, 1]]
    for rows in (whole, [*whole[1:], [0.5, 1]]):
        assert model().fit(list(map(row, rows)), [0, 1, 2, 0]).coef_.dtype == np.float64


def test_pixels_words_dead_columns_and_long_rows_are_not_refused(blobs):
    rng = np.random.default_rng(0)
    x, y = blobs(width=64)
    words = rng.poisson(20 / np.arange(1, 501), (600, 500))
    with warnings.catch_warnings(action="error"):
        for rows in (
            load_digits().data[:600],
            words,
            x * np.where(np.arange(64) < 3, 1e-30, 1),
            x * 10.0 ** rng.integers(-9, 9, (600, 1)),
        ):
            private().fit(rows, y)


class Colour(enum.Enum):
    BLUE, GREEN, RED = "blue", "green", "red"


LABELS = {
    "booleans": [False, True],
    "signs": [-1, 1],
    "past 2⁵³": [2**63 - 2, 2**63 - 1, 2**63],
    "128 bits": [-(2**127), 2**127, 2**127 + 1],
    "bytes": [b"a", b"b"],
    "members": list(Colour),
    "dates": [datetime.date(2020, 1, day) for day in (1, 2)],
    "decimals": [decimal.Decimal(1), decimal.Decimal(2)],
}


@pytest.mark.parametrize("classes", LABELS.values(), ids=LABELS)
def test_labels_of_any_usual_type(model, blobs, classes, tmp_path):
    x, y = blobs(classes=len(classes))
    labels = [classes[i] for i in y]
    expected = model(classes=range(len(classes))).fit(x, y)
    for column in (labels, pd.Series(labels), pd.Series(labels, dtype="category")):
        model(classes=classes).fit(x, column).save(tmp_path / str(id(column)))
        found = refimpl.load(tmp_path / str(id(column)))
        (tmp_path / str(id(column))).unlink()
        np.testing.assert_array_equal(found.coef_, expected.coef_)
        assert found.score(x, column) == expected.score(x, y)


def test_labels_that_look_alike_are_two_classes_only_if_both_are_listed(model, data):
    x, labels = data[0], np.array(["café", "cafe\u0301", "tea"])[data[1]]
    with pytest.raises(ValueError, match="differ only in case, spacing or Unicode form"):
        model(classes="from_labels").fit(x, labels)
    assert len(model(classes=set(labels)).fit(x, labels).classes_) == 3
    with pytest.raises(ValueError, match=r"spelled 'cafe\\u0301', and the class 'caf\\xe9'"):
        model(classes=["café", "tea"]).fit(x, labels)


def test_scikit_learns_wrappers_work_with_string_classes(model, blobs):
    x, y = blobs()
    classes = ["spam", "ham", "eggs"]
    labels, estimator = np.array(classes)[y], model(classes=classes)
    members = [("ours", estimator), ("theirs", LogisticRegression())]
    for ensemble in (
        VotingClassifier(members[:1]),
        VotingClassifier(members, voting="soft"),
        StackingClassifier(members[:1], cv=2),
    ):
        assert ensemble.fit(x, labels).score(x, labels) > 0.9
    assert np.mean(cross_val_predict(estimator, x, labels, cv=2) == labels) > 0.9
    for method in ("predict_proba", "predict_log_proba", "decision_function"):
        scores = cross_val_predict(estimator, x, labels, cv=2, method=method)
        assert np.mean(np.sort(classes)[scores.argmax(axis=1)] == labels) > 0.9
    with pytest.raises(ValueError, match=r"pass classes=range\(3\)"):
        VotingClassifier([("ours", model(classes=[1, 2, 3]))]).fit(x, y + 1)


def test_log_probabilities_stay_finite(library, data):
    fitted, x = private().fit(*data), library.array(data[0])
    np.testing.assert_allclose(
        np.exp(library.host(fitted.predict_log_proba(x))), fitted.predict_proba(data[0]), atol=1e-5
    )
    fitted.coef_ = 1e4 * fitted.coef_
    assert library.host(fitted.predict_proba(x)).min() == 0
    assert np.isfinite(library.host(fitted.predict_log_proba(x))).all()


@pytest.mark.parametrize("estimator", [PrivateClassifier, RemovableClassifier])
@pytest.mark.parametrize("with_dense_column", [False, True])
def test_a_sparse_frame_keeps_its_column_names(estimator, with_dense_column):
    y = np.arange(300) % 3
    frame = pd.get_dummies(pd.Series(np.array(list("abc"))[y]), sparse=True)
    if with_dense_column:
        frame.insert(1, "x", np.linspace(0.5, 1, 300, dtype=np.float32))
    model = estimator(epsilon=8, classes=range(3), random_state=0).fit(frame, y)
    dense = clone(model).fit(pd.DataFrame(frame.to_numpy(np.float32), columns=frame.columns), y)
    assert list(model.feature_names_in_) == list(frame.columns)
    np.testing.assert_array_equal(model.coef_, dense.coef_)
    assert model.score(frame, y) == 1
    with pytest.raises(ValueError, match=r"'a'|- a"):
        model.predict(frame.rename(columns={"a": "z"}))


def test_a_frame_of_numbers_keeps_a_narrow_dtype(blobs):
    x, y = blobs()
    frame = pd.DataFrame(x).astype({0: "float32[pyarrow]"})
    assert PrivateClassifier(classes=range(3)).fit(frame, y).coef_.dtype == np.float32


def test_numerals_as_classes_are_not_taken_for_positions(blobs):
    x, y = blobs(classes=2)
    with pytest.raises(ValueError, match="strings in both"):
        PrivateClassifier(classes=["1", "2", "3"]).fit(x, y + 1)


AS_LABELS = {name: wrap for name, wrap in CONTAINERS.items() if "printed" not in name}
del AS_LABELS["numbers as text"]  # Text is a class's name.


@pytest.mark.parametrize("wrap", AS_LABELS.values(), ids=AS_LABELS)
def test_any_container_of_rows_holds_several_labels_a_row(data, wrap):
    x, tags = data[0], np.float32(data[0] > 0)
    expected = private(classes=list("abcdefgh")).fit(x, tags)
    found = private(classes=list("abcdefgh")).fit(x, wrap(tags))
    np.testing.assert_array_equal(found.coef_, expected.coef_)
    assert found.score(x, wrap(tags)) == expected.score(x, tags)


def test_a_printed_sparse_vector_is_not_taken_for_its_numbers():
    with pytest.raises(ValueError, match="row 0 of X is a printed sparse vector"):
        private().fit(["(9,[0,2],[1.0,2.0])"] * 3, [0, 1, 2])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_other_libraries_sparse_labels(data):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax.experimental.sparse")
    x, tags = torch.asarray(data[0]), np.float32(data[0] > 0)
    expected = private(classes=range(8)).fit(x, tags).coef_
    for y in (torch.asarray(tags).to_sparse(), jax.BCOO.fromdense(tags)):
        assert torch.equal(private(classes=range(8)).fit(x, y).coef_, expected)
