"""The solvers reach the radius on rows of every shape and scale, within their memory."""

import gc
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from threadpoolctl import threadpool_info, threadpool_limits

from refimpl import ConvergenceError, RemovableClassifier, limits
from refimpl.algorithms.descent_to_delete import LabelledRows, Objective, solve
from refimpl.dispatch import KERNELS, computing, load_backend
from refimpl.linear.algebra import gram, solve_psd

each_loss = pytest.mark.parametrize("loss", ["logistic", "squared"])
NO_NOISE = 1e12  # an ε at which σ is a millionth of the radius


@pytest.fixture
def unit_blobs(blobs):
    def make(rows, width, classes=3):
        x, y = blobs(rows, width, classes, noise=4)
        x /= np.sqrt(np.arange(1, width + 1, dtype=np.float32))
        return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(float), y

    return make


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def distance_bound(x, y, w, loss, l2_reg, c=1):
    """By the definition, in float64."""
    outputs = softmax(x @ w.T, axis=1) if loss == "logistic" else x @ w.T
    gradient = (c * (outputs - np.eye(len(w))[y]).T) @ x / len(x) + l2_reg * w
    return np.linalg.norm(gradient) / l2_reg


def solved(library, x, y, loss, l2_reg, radius, class_weights=None):
    with computing(library.array([0])):
        rows = LabelledRows(library.array(x, "float64"), library.array(y, "int32"))
        c = None if class_weights is None else library.array(class_weights, "float64")
        start = library.array(np.zeros((y.max() + 1, x.shape[1])), "float64")
        return library.host(solve(Objective([rows], len(x), loss, l2_reg, c), start, radius).w)


def distance_to_optimum(model, x, y):
    """At least that of the published weights, by way of weights that the definition vouches for."""
    kept, w = model.ids_, np.column_stack([model.coef_, model.intercept_])
    x, y, terms = with_ones(x[kept]), y[kept], model.certificate_
    c = np.array([(model.class_weight or {}).get(label, 1.0) for label in model.classes_])
    objective = Objective([LabelledRows(x, y)], len(x), terms.loss, terms.l2_reg, c)
    near = solve(objective, w, terms.radius / 100).w
    return np.linalg.norm(w - near) + distance_bound(x, y, near, terms.loss, terms.l2_reg, c[y])


@each_loss
@pytest.mark.thorough(library=["jax cpu"], loss=["logistic"])
def test_every_body_of_minimise_reaches_the_radius(library, unit_blobs, loss):
    (x, y), c = unit_blobs(200, 40), np.array([3, 1, 0.5])
    w = solved(library, x, y, loss, 1e-4, 1e-5, c)
    assert distance_bound(x, y, w, loss, 1e-4, c[y]) <= 1e-5


@pytest.mark.usefixtures("device_code")
@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("loss", "rows", "width", "classes"),
    [
        ("logistic", 9000, 128, 12),  # several parts, and a sample of their rows
        ("logistic", 150, 1200, 3),  # a basis that is thinner than the rows
        ("logistic", 600, 16, 100),
        ("squared", 2000, 30, 3),  # sums for each of several parts
        ("squared", 515, 2100, 3),  # the dual, with a row of padding
        pytest.param("squared", 1600, 1540, 3, marks=pytest.mark.thorough(backend=["torch"])),
    ],
)
def test_each_model_is_within_its_radius(unit_blobs, backend, loss, rows, width, classes):
    pytest.importorskip(backend)
    x, y = unit_blobs(rows, width, classes)
    settings = {"l2_reg": 1e-4, "radius": 1e-4, "class_weight": {0: 3}, "backend": backend}
    model = RemovableClassifier(loss, epsilon=NO_NOISE, classes=range(classes), **settings)
    model.fit(x, y)
    for request in ([rows - 1], range(0, rows - 1, 20)):
        model.forget(request)
    assert distance_to_optimum(model, x, y) <= 1e-4 * (1 / 16 + 1 / 50)


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_on_a_cpu_every_backend_gives_numpys_bits(unit_blobs, backend):
    pytest.importorskip(backend)
    x, y = unit_blobs(200, 40)
    models = [
        RemovableClassifier(epsilon=NO_NOISE, classes=range(3), random_state=0, backend=name)
        for name in (backend, "numpy")
    ]
    for model in models:
        model.fit(x.astype(np.float64), y).forget(7)
    assert models[0].coef_.tobytes() == models[1].coef_.tobytes()


def test_threads_share_the_parts_and_leave_the_limits_as_they_were(unit_blobs):
    (x, y), model = unit_blobs(9000, 128, 12), RemovableClassifier(epsilon=NO_NOISE, l2_reg=1e-4)
    with threadpool_limits(2):
        before = threadpool_info(), threading.active_count()
        model.fit(x, y).forget([0, 8999])
        assert (threadpool_info(), threading.active_count()) == before
    assert distance_to_optimum(model, x, y) <= 1e-4 * (1 / 16 + 1 / 50)


@each_loss
@pytest.mark.parametrize(("rows", "width", "classes"), [(300, 600, 3), (900, 10, 40)])
def test_the_radius_is_reached_with_no_memory_to_spare(
    unit_blobs, monkeypatch, loss, rows, width, classes
):
    """So there is no exact solve, no logits are held, and the preconditioner is small."""
    x, y = unit_blobs(rows, width, classes)
    monkeypatch.setattr(limits, "memory", lambda: 2**18)
    c = np.geomspace(0.1, 10, classes)
    objective = Objective([LabelledRows(x, y)], rows, loss, 1e-4, c)
    w = solve(objective, np.zeros((classes, width)), 1e-4).w
    assert distance_bound(x, y, w, loss, 1e-4, c[y]) <= 1e-4


@pytest.mark.parametrize("length", [30, 1e5])
def test_long_rows_that_repeat_with_other_labels_are_solved(unit_blobs, length):
    x, y = length * unit_blobs(5, 600)[0][np.arange(60) % 5], np.arange(60) % 3
    model = RemovableClassifier("squared", radius=1e-3, epsilon=1e7).fit(x, y)
    model.forget(0)
    assert model.verify()


@pytest.mark.parametrize("rows", [100, 1540])
def test_columns_of_very_different_scales_are_solved(blobs, rows):
    x, y = blobs(rows, 520, 3)
    model = RemovableClassifier("squared").fit(x * np.logspace(-9, 1, 520, dtype=np.float32), y)
    model.forget(rows - 1)
    assert model.verify()


@pytest.mark.parametrize("length", [3e3, 1e4, 3e4])
def test_one_long_row_does_not_stop_an_erasure(unit_blobs, length):
    x, y = unit_blobs(120, 6)
    x[0] *= length
    model = RemovableClassifier("squared", l2_reg=1e-3).fit(x, y)
    assert [model.forget(name).number for name in (5, 0, 6)] == [1, 2, 3]


@each_loss
def test_a_forgotten_outlier_leaves_no_rounding_error_behind(blobs, loss):
    x, y = blobs(noise=2)
    x = np.vstack([1e5 * x[:1], x[1:]], dtype=float)
    model = RemovableClassifier(loss, l2_reg=1.0, radius=1e-5, epsilon=NO_NOISE).fit(x, y)
    model.forget(0)
    assert distance_to_optimum(model, x, y) <= 1e-5 * (1 / 16 + 1 / 50)


@each_loss
def test_a_radius_out_of_reach_is_an_error_on_wide_rows_too(unit_blobs, loss):
    with pytest.raises(ConvergenceError, match="could not reach"):
        RemovableClassifier(loss, l2_reg=1e-2, radius=1e-30).fit(*unit_blobs(30, 600))


@each_loss
@pytest.mark.parametrize(
    "fault", [lambda w: w, lambda w: w + 1e-3, lambda w: w * np.nan, lambda w: None]
)
def test_a_faulty_kernel_cannot_earn_a_certificate(blobs, monkeypatch, loss, fault):
    model = RemovableClassifier(loss).fit(*blobs(noise=2))
    before = pickle.dumps(model)
    with monkeypatch.context() as patch:
        patch.setitem(load_backend("numpy").kernels, "minimise", lambda p, *_: (fault(p.w), None))
        with pytest.raises(ConvergenceError, match="load it before each erasure"):
            model.forget(range(20))
    assert pickle.dumps(model) == before
    model.forget(range(20))
    assert model.verify()


def test_the_optimum_for_other_classes_cannot_earn_a_certificate(blobs, monkeypatch):
    x, y = blobs(classes=3, noise=2)
    objective = Objective([LabelledRows(x, y)], len(x), "logistic", 0.1)
    wider = solve(objective, np.zeros((4, x.shape[1])), 1e-6).w
    monkeypatch.setitem(load_backend("numpy").kernels, "minimise", lambda *_: (wider, None))
    with pytest.raises(ValueError, match="shape"):
        solve(objective, np.zeros((3, x.shape[1])), 1e-6)


@each_loss
def test_a_model_in_memory_erases_in_one_or_two_attempts(unit_blobs, monkeypatch, loss):
    model, attempts = RemovableClassifier(loss).fit(*unit_blobs(2000, 30)), []
    tuned = load_backend("numpy").kernels["minimise"]
    assert tuned is not KERNELS["minimise"]

    def counted(*args):
        attempts.append(args)
        return tuned(*args)

    monkeypatch.setitem(load_backend("numpy").kernels, "minimise", counted)
    for row in range(20):
        model.forget(row)
    assert 20 <= len(attempts) <= 40


@pytest.mark.parametrize(
    "settings", [{}, {"loss": "squared"}, {"mechanism": "guo", "l2_reg": 0.1}], ids=str
)
def test_no_array_in_memory_holds_a_forgotten_row(blobs, settings):
    x, y = blobs(40, 4)
    model = RemovableClassifier(**settings).fit(x, y)
    model.forget(5)
    seen, waiting, held = set(), [vars(model)], []
    while waiting:
        if id(each := waiting.pop()) not in seen and not isinstance(each, type):
            seen.add(id(each))
            if isinstance(each, np.ndarray):
                held.append(each.tobytes())
            elif callable(each):
                waiting += [cell.cell_contents for cell in getattr(each, "__closure__", None) or ()]
            elif type(each).__module__.startswith("refimpl") or type(each) in (dict, list, tuple):
                waiting += gc.get_referents(each)
    assert sum(x[6].tobytes() in data for data in held) >= 2  # the model's rows, and the solver's
    assert not any(x[5].tobytes() in data for data in held)


def peak_bytes(*works):
    tracemalloc.start()
    try:
        for work in works:
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_loss
def test_wide_rows_need_no_square_matrix(unit_blobs, loss):
    (x, y), model = unit_blobs(40, width := 3000), RemovableClassifier(loss)
    assert peak_bytes(lambda: model.fit(x, y).forget(0), model.verify) < 4 * width**2


@pytest.mark.parametrize(
    ("loss", "rows", "width", "classes"),
    [
        ("logistic", 300, 1500, 3),
        ("logistic", 600, 16, 200),
        ("logistic", 12_000, 1, 300),  # all the logits would not fit
        ("squared", 700, 800, 3),
    ],
)
def test_a_fit_is_refused_or_keeps_to_the_memory(
    unit_blobs, monkeypatch, loss, rows, width, classes
):
    (x, y), room = unit_blobs(rows, width, classes), 2**20
    model = RemovableClassifier(loss, l2_reg=100 if width == 1 else 1e-3, radius=1e-6)
    monkeypatch.setattr(limits, "memory", lambda: room)
    with pytest.raises(MemoryError, match="removable model"):
        model.fit(x, y)
    while True:
        room *= 1.2
        try:
            peak = peak_bytes(lambda: model.fit(x, y).forget(0))
            break
        except MemoryError:
            continue
    assert room / 4 < peak < room


@pytest.mark.parametrize("corner", [3.0, -3.0])
def test_a_system_is_solved_whether_definite_or_not(library, corner):
    matrices, rows = np.array([[[2, 1], [1, 2]], [[2, 1], [1, corner]]]), np.ones((2, 3, 2))
    expected = rows @ np.linalg.inv(matrices + 0.1 * np.eye(2))
    with computing(library.array([0])):
        for dtype, error in (("float32", 1e-5), ("float64", 1e-12)):
            m, v = library.array(matrices, dtype), library.array(rows, dtype)
            stacked, alone = solve_psd(m, v, 0.1), solve_psd(m[1, ...], v[1, ...], 0.1)
            np.testing.assert_allclose(library.host(stacked), expected, rtol=error)
            np.testing.assert_allclose(library.host(alone), expected[1], rtol=error)


@pytest.mark.parametrize("width", [3, 301, 1030])
def test_a_gram_matrix_is_whole(library, width):
    x = np.random.default_rng(0).integers(-9, 9, (5, width))
    np.testing.assert_array_equal(library.host(gram(library.array(x))), x.T @ x)
