"""A model of sparse rows keeps them sparse, and is otherwise the model of the dense rows."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from refimpl import PrivateClassifier, RemovableClassifier, VerificationError, container


def words(rows=90, width=2100, seed=0):
    """Each row has a word of its class, and three others."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 3
    columns = np.column_stack([y, rng.integers(3, width, (rows, 3))]).ravel()
    entries = rng.uniform(0.3, 0.7, 4 * rows).astype("f"), (np.arange(4 * rows) // 4, columns)
    return sparse.coo_array(entries, (rows, width)), y


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({}, 2100),
        ({}, 40),
        ({"loss": "squared", "class_weight": {0: 3}}, 2100),
        ({"loss": "squared"}, 40),
        ({"mechanism": "guo", "l2_reg": 0.1}, 40),
    ],
    ids=str,
)
def test_sparse_rows_give_the_model_of_dense_ones(settings, width, tmp_path):
    (x, y), (more, labels), models = words(width=width), words(9, width, seed=1), []
    for rows, added in ((x, more.toarray()), (x.toarray(), more)):
        model = RemovableClassifier(epsilon=1e9, random_state=0, **settings).fit(rows, y)
        model.forget([3, 4])
        model.add(added, labels)
        for again in (more, more.toarray()):
            with pytest.raises(ValueError, match="already holds 9 of the 9"):
                model.add(again, labels)
        model.forget(91)
        model.save(tmp_path / "store", overwrite=True)
        with RemovableClassifier.editing(tmp_path / "store") as model:
            model.random_state = 0
            model.forget(range(2, 90, 3))
        assert pickle.loads(pickle.dumps(model)).verify()
        models.append(model)
    assert np.linalg.norm(models[0].coef_ - models[1].coef_) < 2e-3


@pytest.mark.parametrize("rows", [300, 2400], ids=["dual", "primal"])
def test_counts_that_iterations_are_slow_on_are_solved(rows):
    x = sparse.random_array((rows, 400), density=0.02, rng=0).tocsr()
    x = sparse.hstack([30 * x, 30 * x[:, :200] + x[:, 200:], sparse.csr_array((rows, 2000))])
    settings = {"class_weight": {0: 3}, "epsilon": 1e3}
    model = RemovableClassifier("squared", **settings).fit(x, np.arange(rows) % 3)
    model.forget(range(5))
    assert model.verify()


def test_wide_rows_are_never_made_dense(tmp_path):
    x, y = words(2000, 30_000)
    tracemalloc.start()
    model = RemovableClassifier(classes=range(3)).fit(x, y)
    model.forget(7)
    model.add(*words(5, 30_000, seed=1))
    model.save(tmp_path / "store")
    assert RemovableClassifier.load(tmp_path / "store").verify()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2000 * 30_000 / 5
    assert (tmp_path / "store").stat().st_size < 1.5 * (8 * x.nnz + model.coef_.nbytes)
    assert model.train_private(PrivateClassifier(epsilon=8, steps=5)).score(x, y) > 0.6


def test_the_file_holds_the_rows_as_if_the_forgotten_one_had_never_come(tmp_path):
    (x, y), kept = words(), np.delete(np.arange(90), 5)
    model = RemovableClassifier(classes=range(3)).fit(x, y, ids=range(90))
    model.forget(5)
    model.save(tmp_path / "forgot")
    model.fit(x.tocsr()[kept], y[kept], ids=kept, overwrite=True).save(tmp_path / "never")
    forgot, never = (container.read(tmp_path / name).tensors for name in ("forgot", "never"))
    differing = {name for name in forgot if forgot[name].tobytes() != never[name].tobytes()}
    assert differing == {"coef", "intercept", "ledger", "secret"}


def test_a_forgotten_row_leaves_no_entry_and_a_moved_entry_shows(tmp_path):
    x, y = words()
    x, model = x.tocsr(), RemovableClassifier().fit(x, y)
    model.forget(5)
    held = [model._state.rows.x, *(part.x for part in model._solver.objective.parts)]
    assert [np.isin(x[[4, 5]].data, each.data).sum() for each in held] == [4, 4]
    model.save(path := tmp_path / "store")
    contents = container.read(path)
    contents.tensors["row_columns"] = contents.tensors["row_columns"] + (np.arange(356) == 3)
    container.write(path, contents)
    with pytest.raises(VerificationError, match="not those last certified"):
        RemovableClassifier.load(path).verify()
