import collections
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from refimpl import Budget, PrivateClassifier, RemovableClassifier, limits
from refimpl.accounting import calibrate_mu
from refimpl.algorithms import private_descent as auto


def model(**settings):
    return PrivateClassifier(**{"classes": range(3), "random_state": 0, "steps": 3, **settings})


def batched(*columns, size=97):
    return [tuple(c[i : i + size] for c in columns) for i in range(0, len(columns[0]), size)]


def assert_identical(found, expected):
    np.testing.assert_array_equal(found.coef_, expected.coef_, strict=True)
    np.testing.assert_array_equal(found.intercept_, expected.intercept_, strict=True)
    assert found.privacy_report_ == expected.privacy_report_


@pytest.fixture
def small_machine(monkeypatch):
    """Its cache holds a few rows, and its memory has no room for a stream."""
    monkeypatch.setattr("refimpl_common.chunks.CACHE_ENTRIES", 400)
    monkeypatch.setattr(limits, "memory", lambda: 1.5e5)


@pytest.mark.thorough(method=["adam", "feature_covariance"])
@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("epsilon", [1, 30])  # "auto" whitens at the second
def test_every_source_gives_the_in_memory_model(method, epsilon, blobs, tmp_path):
    x, y = blobs(601)
    people = np.array([f"p{i % 450}" for i in range(601)])
    np.save(tmp_path / "x.npy", x)

    def one_buffer():
        buffer = np.empty((50, 8), np.float32)
        for part, *rest in batched(x, y, people, size=50):
            buffer[: len(part)] = part
            yield buffer[: len(part)], *rest

    def fit(*data, **options):
        return model(method=method, epsilon=epsilon).fit(*data, **options)

    expected = fit(x, y, people)
    assert expected.privacy_report_.unit == "group"
    assert_identical(fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, people), expected)
    assert_identical(fit([(x[:0], y[:0], people[:0]), *batched(x, y, people, size=400)]), expected)
    assert_identical(fit(lambda: (part for (part,) in batched(x)), y, people), expected)
    assert_identical(fit(one_buffer), expected)
    assert_identical(fit(one_buffer(), scratch=tmp_path), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


@pytest.mark.parametrize("spooled", [False, True])
def test_batches_of_any_library_give_its_arrays(library, blobs, tmp_path, spooled):
    x, y = blobs()
    source = [(library.array(part), labels) for part, labels in batched(x, y, size=200)]
    whole, streamed = library.array(x), model().fit(source, scratch=tmp_path if spooled else None)
    expected = model().fit(whole, y)
    assert type(streamed.coef_) is type(whole)
    np.testing.assert_array_equal(library.host(streamed.coef_), library.host(expected.coef_))
    assert type(streamed.predict(source)) is type(whole)
    np.testing.assert_allclose(
        library.host(streamed.predict_proba(source)),
        library.host(expected.predict_proba(whole)),
        atol=1e-6,
    )
    assert streamed.score(source) == expected.score(whole, y)


CONTAINERS = {
    "lists": lambda x: x.tolist(),
    "a list of arrays": list,
    "a deque": collections.deque,
    "a dict's values": lambda x: dict(enumerate(x)).values(),
    "a series of arrays": lambda x: pd.Series(list(x)),
    "an array of arrays": lambda x: pd.Series(list(x)).to_numpy(),
    "a frame": pd.DataFrame,
    "a frame of one column": lambda x: pd.DataFrame({"vector": list(x)}),
    "Arrow lists": lambda x: pa.chunked_array([pa.array(x.tolist())]),
    "an Arrow table": lambda x: pa.table({"vector": list(x)}),
    "CSR": scipy.sparse.csr_array,
    "COO": scipy.sparse.coo_array,
    "sparse columns": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(x.dtype, 0)),
}
ROWS_ONLY = {
    "printed lists": lambda x: [str(row) for row in x.tolist()],
    "Arrow strings": lambda x: pa.array([str(row) for row in x.tolist()]),
    "numbers as text": lambda x: x.astype(str).tolist(),
}


@pytest.mark.parametrize("name", CONTAINERS | ROWS_ONLY)
@pytest.mark.parametrize("size", [2, 5])  # a list of two rows is no pair (x, y)
def test_every_container_of_rows_works_in_a_batch(blobs, name, size):
    x, y = blobs(10)
    x, wrap = np.float64(x), (CONTAINERS | ROWS_ONLY)[name]
    expected = model().fit(x, y)
    pairs = [(wrap(part), labels) for part, labels in batched(x, y, size=size)]
    alone = [part for part, _ in pairs]
    for data in ([pairs], [list(map(list, pairs))], [alone, y], [lambda: iter(alone), y]):
        assert_identical(model().fit(*data), expected)
        assert expected.score(*data) == expected.score(x, y)
    np.testing.assert_array_equal(expected.predict(alone), expected.predict(x))
    scores = [expected.private_score(*d, epsilon=1, random_state=0) for d in ([pairs], [x, y])]
    assert scores[0].accuracy.high == scores[1].accuracy.high


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_of_rows_works_as_a_streams_labels(blobs, wrap):
    x, y = blobs(60)
    tags = np.int64(y[:, None] >= np.arange(3))
    estimator = model(classes=["new", "open", "urgent"])
    expected, accuracy = estimator.fit(x, tags).coef_, estimator.score(x, tags)
    for data in (
        [[(part, wrap(own)) for part, own in batched(x, tags, size=25)]],
        [[part for (part,) in batched(x, size=25)], wrap(tags)],
        [scipy.sparse.csr_array(x), wrap(tags)],
    ):
        np.testing.assert_array_equal(estimator.fit(*data).coef_, expected)
        assert estimator.score(*data) == accuracy


def test_a_data_loader_is_a_source_unless_it_shuffles(blobs):
    torch = pytest.importorskip("torch")
    x, y = map(torch.asarray, blobs())
    rows = torch.utils.data.TensorDataset(x, y)
    loader = torch.utils.data.DataLoader(rows, batch_size=64)
    assert torch.equal(model().fit(loader).coef_, model().fit(x, y).coef_)
    with pytest.raises(ValueError, match="turn off shuffling"):
        model().fit(torch.utils.data.DataLoader(rows, batch_size=64, shuffle=True))


@pytest.mark.parametrize("estimator", [model(), RemovableClassifier(l2_reg=0.1)], ids=type)
def test_predictions_stream(estimator, blobs, tmp_path, monkeypatch):
    x, y = blobs(noise=2)
    np.save(tmp_path / "x.npy", x)
    weights = np.arange(len(x))
    estimator.fit(x, y)
    monkeypatch.setattr("refimpl_common.chunks.CACHE_ENTRIES", 1000)
    for source in (np.load(tmp_path / "x.npy", mmap_mode="r"), batched(x)):
        np.testing.assert_array_equal(estimator.predict(source), estimator.predict(x))
        assert estimator.score(source, y, weights) == pytest.approx(
            np.average(estimator.predict(x) == y, weights=weights)
        )
    with pytest.raises(ValueError, match="600 rows but sample_weight has 601"):
        estimator.score(batched(x), y, np.ones(601))
    np.testing.assert_array_equal(estimator.predict(iter(batched(x))), estimator.predict(x))


def test_classes_are_gathered_over_batches_and_digits_train_as_integers(blobs):
    x, y = blobs(classes=12)
    x, y = x[np.argsort(y)], np.sort(y)
    expected = model(classes="from_labels")
    as_text = model(classes="from_labels").fit(batched(x, y.astype(str)))
    assert as_text.classes_.tolist() == sorted(map(str, range(12)))
    np.testing.assert_array_equal(
        as_text.coef_, expected.fit(x, y).coef_[as_text.classes_.astype(int)]
    )


def test_a_map_with_unsaved_changes_keeps_them(blobs, tmp_path):
    x, y = blobs()
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[:100] = x[:100] = 1
    assert_identical(model().fit(mapped, y), model().fit(x, y))


CHANGES = {
    "an entry": lambda x, y, g: (np.where(x == x[300, 4], np.nextafter(x, 9), x), y, g),
    "a label": lambda x, y, g: (x, np.append(y[:-1], (y[-1] + 1) % 3), g),
    "a group": lambda x, y, g: (x, y, np.append(g[:-1], -1)),
    "a row less": lambda *columns: [c[:-1] for c in columns],
    "a row more": lambda *columns: [np.concatenate([c, c[:1]]) for c in columns],
    "the order": lambda *columns: [c[::-1] for c in columns],
    "no rows": lambda *columns: [c[:0] for c in columns],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("good_passes", [1, 4])
def test_a_source_that_changes_is_an_error(blobs, change, good_passes):
    data = (*blobs(), np.arange(600))
    passes = iter([data] * good_passes + [change(*data)])
    estimator = model(budget=Budget(2, 1e-5))
    with pytest.raises(ValueError, match="changed between two passes"):
        estimator.fit(lambda: batched(*next(passes)))
    assert not hasattr(estimator, "coef_")
    assert estimator.budget.spent == pytest.approx(0 if good_passes == 1 else 1)


X, Y = np.ones((4, 2)), np.arange(4) % 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([iter([(X, Y)])], "X is an iterator"),
        ([lambda: []], "no rows"),
        ([[X, X]], "y is None"),
        ([[(X, Y)], Y], "y was given twice"),
        ([[X, X], Y], "at least 8 rows but y has 4"),
        ([[X[:3]], Y], "3 rows but y has 4"),
        ([[(X, Y), (X[0], Y)]], r"has 2 parts and x is \(2,\)"),
        ([lambda: [{1, 2}]], "x is set"),
        ([[(X, Y), (X[:, :1], Y)]], "row 4 differs from the first in its width"),
        ([[(X, Y, Y), (X, Y)]], "in its groups"),
        ([[(X, Y, Y), (X, Y, Y.astype(str))]], "in its groups: 'strings', not 'numbers'"),
        ([[(np.tile(X, 64), Y), (np.tile(X, 64) * np.nan, Y)]], "row 4 of X has a NaN"),
        ([[(X, Y), (X, Y + 1)]], "row 6 of y has the label 3"),
        ([np.ones((1, limits.WIDTH + 1)), [0]], "over the limit of 262,144"),
    ],
)
def test_a_bad_source_names_its_cause_and_spends_nothing(data, cause):
    budget = Budget(2, 1e-5)
    with pytest.raises((ValueError, TypeError), match=cause):
        model(budget=budget).fit(*data)
    assert budget.spent == 0


def test_a_scratch_folder_that_is_too_small_spends_nothing(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 5e5)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5000))
    budget = Budget(2, 1e-5)
    with pytest.raises(OSError, match="name another scratch folder"):
        model(budget=budget).fit([blobs()], scratch=tmp_path)
    assert budget.spent == 0


def test_noise_that_the_integers_cannot_hold_spends_nothing(blobs):
    budget = Budget(2, 1e-20)
    with pytest.raises(ValueError, match="epsilon is too small"):
        model(epsilon=1e-7, delta=1e-20, budget=budget).fit(*blobs(), np.arange(600))
    assert budget.spent == 0


def test_too_many_classes_are_refused():
    ids = np.arange(limits.CLASSES + 1)
    for classes in (ids, "from_labels"):
        with pytest.raises(ValueError, match="labels are not ids"):
            model(classes=classes).fit(np.ones((len(ids), 1)), ids)


def test_matrices_that_cannot_fit_are_refused_at_the_first_batch(method, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 2e8)
    read = []
    source = lambda: (read.append(i) or (np.ones((4, 4000)), Y) for i in range(3))  # noqa: E731
    estimator = model(method=method, budget=Budget(1e9, 1e-5))
    if method in ("auto", "adam"):
        estimator.fit(source)
        estimator.set_params(classes=range(2000), budget=Budget(2, 1e-5))
        read.clear()
    with pytest.raises(MemoryError, match=r"width 4,000, needs .* narrower rows"):
        estimator.fit(source)
    assert (read, estimator.budget.spent) == ([0], 0)


def test_auto_is_refused_if_it_would_whiten_rows_that_are_too_wide(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 2e8)
    with pytest.raises(MemoryError, match="4,000 × 4,000"):
        model(epsilon=1e6).fit(np.ones((4, 4000)), Y)


def test_auto_is_refused_if_the_noise_on_the_count_could_make_it_whiten(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 2e8)
    signal = auto.signal_of(4.01, 3, 4000, calibrate_mu(1e6, 1e-5))
    monkeypatch.setattr(auto, "STRONG_SIGNAL", signal)
    with pytest.raises(MemoryError, match="4,000 × 4,000"):
        model(epsilon=1e6).fit(np.ones((4, 4000)), Y)


def test_a_removable_fit_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 5e7)  # less than two copies of the rows
    with pytest.raises(MemoryError, match=r"width 4,000 .* narrower rows"):
        RemovableClassifier().fit(np.ones((1000, 4000)), np.arange(1000) % 2)


@pytest.mark.parametrize("spooled", [False, True])
def test_memory_does_not_grow_with_the_rows(blobs, tmp_path, monkeypatch, spooled):
    monkeypatch.setattr(limits, "memory", lambda: 5e5)
    batches, peaks = [blobs(10_000, seed=seed) for seed in range(12)], []
    for count in (4, 12):
        tracemalloc.start()
        estimator = model(method="adam", steps=1, delta=1e-7)
        estimator.fit(batches[:count], scratch=tmp_path if spooled else None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 80_000  # a byte for each row more


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's page counts")
def test_a_memory_maps_pages_do_not_stay_resident(tmp_path):
    np.save(tmp_path / "mapped.npy", np.ones((40_000, 128), np.float32))
    mapped = np.load(tmp_path / "mapped.npy", mmap_mode="r")
    model(method="adam", steps=1).fit(mapped, np.zeros(len(mapped), int)).predict(mapped[5:])
    after = Path("/proc/self/smaps").read_text().split("mapped.npy")[1]
    assert 1024 * int(after.split("Rss:")[1].split()[0]) < mapped.nbytes / 20
