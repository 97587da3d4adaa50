import array_api_strict
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, Ridge

from refimpl import NoiseKey, RemovableClassifier, noisy
from refimpl.algorithms import guo
from refimpl.algorithms.descent_to_delete import LabelledRows, Objective, solve
from refimpl.testing.subjects.accounting import true_delta

ROWS, WIDTH, CLASSES = 60, 5, 3

few = settings(max_examples=settings.default.max_examples // 5)
seeds = st.integers(0, 2**40)
penalties = st.sampled_from([1e-5, 1e-2, 1.0])
requests = st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=8, unique=True)
class_weights = st.lists(st.floats(0.01, 100), min_size=CLASSES, max_size=CLASSES).map(np.array)
each_loss = pytest.mark.parametrize("loss", ["logistic", "squared"])
NO_NOISE = 1e12  # an ε at which σ is a millionth of the radius
# The reference's own solver runs on array-api-strict, and the tuned one on every backend.
each_solver = pytest.mark.parametrize("xp", [np, array_api_strict], ids=["tuned", "reference"])


@pytest.fixture(scope="module")
def data(blobs):
    return lambda seed, noise=1.0: blobs(ROWS, WIDTH, CLASSES, seed, noise)


def fit(x, y, loss, **settings):
    return RemovableClassifier(loss, classes=range(CLASSES), **settings).fit(x, y)


def noiseless(xp, x, y, loss, **settings):
    return fit(xp.asarray(x.astype(float)), y, loss, epsilon=NO_NOISE, **settings)


def weights(model):
    return np.column_stack([np.from_dlpack(model.coef_), np.from_dlpack(model.intercept_)])


def published(library, model):
    return np.column_stack([library.host(model.coef_), library.host(model.intercept_)])


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def optimum(x, y, loss, l2_reg, c=None):
    """By scikit-learn, which needs every class to occur: the extra rows have no weight."""
    rows = np.vstack([with_ones(x), np.zeros((CLASSES, WIDTH + 1))])
    labels = np.append(y, range(CLASSES))
    c = None if c is None else np.take(c, labels)
    if loss == "squared":
        ridge = Ridge(len(x) * l2_reg, fit_intercept=False)
        return ridge.fit(rows, np.eye(CLASSES)[labels], c).coef_
    solver = {"solver": "newton-cg", "tol": 1e-13, "max_iter": 1000, "fit_intercept": False}
    return LogisticRegression(C=1 / (len(x) * l2_reg), **solver).fit(rows, labels, c).coef_


@few
@each_loss
@each_solver
@pytest.mark.filterwarnings("ignore:.*[Ll]ine [Ss]earch")  # scikit-learn's, at float64's limit
@given(
    seed=seeds,
    l2_reg=penalties,
    gone=requests,
    noise=st.sampled_from([0.1, 1, 5]),
    c=st.none() | class_weights,
)
def test_the_optimum_agrees_with_scikit_learn(xp, data, loss, seed, l2_reg, gone, noise, c):
    x, y = data(seed, noise)
    by_class = None if c is None else dict(enumerate(c))
    model = noiseless(xp, x, y, loss, l2_reg=l2_reg, radius=1e-4, class_weight=by_class)
    assert np.linalg.norm(weights(model) - optimum(x, y, loss, l2_reg, c)) <= 1.001e-4
    model.forget(gone)
    expected = optimum(np.delete(x, gone, 0), np.delete(y, gone), loss, l2_reg, c)
    assert np.linalg.norm(weights(model) - expected) <= 1e-4


@few
@each_loss
@each_solver
@given(seed=seeds, l2_reg=penalties, start=st.integers(0, ROWS), count=st.sampled_from([1, 8, 59]))
def test_forgetting_equals_retraining_within_twice_the_radius(
    xp, data, loss, seed, l2_reg, start, count
):
    x, y = data(seed)
    gone = (start + np.arange(count)) % ROWS
    model = noiseless(xp, x, y, loss, l2_reg=l2_reg)
    certificate = model.forget(gone)
    retrained = noiseless(np, np.delete(x, gone, 0), np.delete(y, gone), loss, l2_reg=l2_reg)
    assert np.linalg.norm(weights(model) - weights(retrained)) <= 2 * certificate.radius
    assert model.verify()


@few
@each_loss
@given(seed=seeds, gone=requests, draw=st.data())
def test_order_and_batching_do_not_matter(data, loss, seed, gone, draw):
    at_once, in_turn = (noiseless(np, *data(seed), loss) for _ in range(2))
    radius = at_once.forget(gone).radius
    shuffled = np.array(draw.draw(st.permutations(gone)))
    for request in np.array_split(shuffled, draw.draw(st.integers(1, len(gone)))):
        in_turn.forget(request)
    assert np.linalg.norm(weights(at_once) - weights(in_turn)) <= 2 * radius
    assert at_once.ids_ == in_turn.ids_


def guos_step(x, y, loss, l2_reg, c, gone, sigma, seed):
    """The model before and after, under a limit that never asks for a new fit."""

    def on(rows):
        return guo.OneVsRest(with_ones(x[rows]), y[rows], c[y[rows]], len(rows), loss, l2_reg)

    everyone, start = np.arange(ROWS), np.zeros((CLASSES, WIDTH + 1))
    before = guo.fit(on(everyone), start, sigma, 1e-6, NoiseKey(seed))
    return before, guo.forget(on(np.delete(everyone, gone)), on(gone), before, sigma, np.inf, None)


@given(seed=seeds, l2_reg=penalties, gone=requests, c=class_weights)
def test_one_newton_step_is_exact_for_squared_loss(data, seed, l2_reg, gone, c):
    x, y = data(seed)
    before, after = guos_step(x, y, "squared", l2_reg, c, gone, sigma=1e-12, seed=seed)
    expected = optimum(np.delete(x, gone, 0), np.delete(y, gone), "squared", l2_reg, c)
    np.testing.assert_allclose(after.w, expected, atol=1e-6)
    assert after.spent == before.spent


@few
@each_loss
@pytest.mark.parametrize("mechanism", ["measured", "guo"])
@given(seed=seeds)
def test_forgetting_nothing_changes_nothing(data, loss, mechanism, seed):
    x, y = data(seed)
    model = fit(x, y, loss, mechanism=mechanism, l2_reg=1e-2)
    before, ledger = weights(model), model.ledger_
    assert model.forget([]) == ledger[-1]
    assert model.ledger_ == ledger
    np.testing.assert_array_equal(weights(model), before)


@few
@each_loss
@pytest.mark.parametrize("mechanism", ["measured", "guo"])
@pytest.mark.usefixtures("device_code")
@pytest.mark.thorough(library=["jax cpu"], loss=["logistic"])  # it compiles for half a minute
@given(seed=seeds, gone=requests)
def test_backends_agree_under_one_seed(library, data, loss, mechanism, seed, gone):
    x, y = data(seed)
    shared = {"mechanism": mechanism, "l2_reg": 1e-2, "epsilon": 1e-2, "random_state": seed}
    model, reference = fit(library.array(x), y, loss, **shared), fit(x, y, loss, **shared)
    assert model.forget(gone).ids == reference.forget(gone).ids
    np.testing.assert_allclose(published(library, model), weights(reference), atol=3e-6)
    assert model.verify()


@given(seed=seeds, l2_reg=penalties, scale=st.sampled_from([1e-3, 1, 100]))
@each_loss
def test_the_gradient_bounds_the_distance_from_any_weights(data, loss, seed, l2_reg, scale):
    x, y = data(seed)
    objective = Objective([LabelledRows(with_ones(x), y)], ROWS, loss, l2_reg)
    best = solve(objective, np.zeros((CLASSES, WIDTH + 1)), 1e-6).w
    w = best + scale * np.random.default_rng(seed).normal(size=best.shape)
    point = objective.measure(w)
    outputs = with_ones(x) @ w.T
    residuals = (softmax(outputs, axis=1) if loss == "logistic" else outputs) - np.eye(CLASSES)[y]
    expected = residuals.T @ with_ones(x) / ROWS + l2_reg * w
    np.testing.assert_allclose(point.gradient, expected, atol=1e-12 * (1 + scale))
    assert point.distance >= np.linalg.norm(w - best) - 1e-6


@given(
    seed=seeds,
    l2_reg=st.sampled_from([1e-3, 0.1]),
    gone=requests,
    scale=st.floats(0.1, 5),
    c=st.just(np.ones(CLASSES)) | class_weights,
)
def test_guos_bound_covers_the_gradient_that_its_step_leaves(data, seed, l2_reg, gone, scale, c):
    x, y = data(seed)
    x = scale * x.astype(float)
    solver, stepped = guos_step(x, y, "logistic", l2_reg, c, gone, sigma=0.01, seed=seed)
    linear = noisy(np.zeros((CLASSES, WIDTH + 1)), 0.01, NoiseKey(seed))

    rows, targets = with_ones(np.delete(x, gone, 0)), np.eye(CLASSES)[np.delete(y, gone)]
    weighted = rows * (targets @ c)[:, None]

    def gradient(w):
        return (expit(rows @ w.T) - targets).T @ weighted + len(rows) * l2_reg * w + linear

    assert np.linalg.norm(gradient(stepped.w), axis=1).sum() <= stepped.spent + 1e-12
    for k, p in enumerate(expit(solver.w @ rows.T)):
        hessian = (rows.T * p * (1 - p)) @ weighted + len(rows) * l2_reg * np.eye(WIDTH + 1)
        newton = solver.w[k] - np.linalg.solve(hessian, gradient(solver.w)[k])
        np.testing.assert_allclose(stepped.w[k], newton, atol=1e-6)


@example(power=-2.8088488150362383, delta=1e-12, seed=0)
@given(power=st.floats(-3, 2), delta=st.sampled_from([1e-12, 1e-5, 0.1]), seed=seeds)
def test_the_noise_hides_twice_the_radius(data, power, delta, seed):
    terms = fit(*data(seed), "squared", radius=1e-8, epsilon=10**power, delta=delta).certificate_
    mu = 2 * terms.radius / terms.sigma
    assert true_delta(mu, 10**power) <= delta < true_delta(mu, 10**power * (1 - 1e-6))
