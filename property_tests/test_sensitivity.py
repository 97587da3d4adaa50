"""Each release, on neighbouring data, moves by no more than its report says.

A fit on the neighbour is handed the first fit's noisy outputs, so that both see one history.
The values are read where the noise is added, below the accountant. They are compared in
Python's integers, with no tolerance.
"""

from collections import defaultdict
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from property_tests.releases import on_the_reference, watching
from refimpl import PrivateClassifier, PrivateRegressor
from refimpl.accounting import calibrate_mu
from refimpl.algorithms import METHODS
from refimpl.algorithms import newton_sanitizer as newton
from refimpl.algorithms.rows import RowSums, WholeRows
from refimpl.dispatch import computing, load_backend

pytestmark = pytest.mark.usefixtures("device_code")
ROWS, WIDTH, CLASSES = 24, 4, 3
AS_GIVEN = SimpleNamespace(array=lambda x: x, host=np.asarray)


def observe(library, model, x, y, groups, replay=None, **options):
    with watching(replay) as seen:
        model.fit(library.array(x), y, groups=groups, **options)
    return seen


def bounded_shifts(report, first, second):
    """By name, how far each release has moved, over its sensitivity. None may pass 1."""
    assert sum((r.sensitivity / r.scale) ** 2 for r in report.releases) <= report.mu**2
    moved = defaultdict(list)
    for release, a, b in zip(report.releases, first, second, strict=True):
        # What was paid for is this ratio of sensitivity to noise.
        allowed = Fraction(a.scale) * Fraction(release.sensitivity) / Fraction(release.scale)
        square = sum(int(entry) ** 2 for entry in np.ravel(a.exact - b.exact))
        assert square <= allowed**2, release.name
        moved[release.name].append(square**0.5 / float(allowed))
    return moved


def shifts(library, model, x, y, person, grouped, **options):
    """For each release, how far removing the last `person` rows moves it, over its sensitivity."""
    groups = np.minimum(np.arange(len(y)), len(y) - person) if grouped else None
    first = observe(library, model, x, y, groups, **options)
    report, coef = model.privacy_report_, library.host(model.coef_)
    intercept = library.host(model.intercept_)
    keep = slice(len(y) - person)
    rest = x[keep], y[keep], groups[keep] if grouped else None
    second = observe(library, model, *rest, first, **options)

    # The model and the report are functions of the noisy outputs alone.
    assert model.privacy_report_ == report
    np.testing.assert_array_equal(library.host(model.coef_), coef)
    np.testing.assert_array_equal(library.host(model.intercept_), intercept)
    return bounded_shifts(report, first, second)


@on_the_reference
@pytest.mark.thorough(
    library=["array_api_strict cpu"], method=["adam", "feature_covariance", "least_squares"]
)
@settings(max_examples=settings.default.max_examples // 4)
@given(
    data=st.data(),
    epsilon=st.sampled_from([0.5, 50, 1e5]),
    person=st.sampled_from([1, 4, 7]),
    offset=st.sampled_from([0, 100]),
)
def test_no_release_moves_by_more_than_its_sensitivity(
    library, method, blobs, data, epsilon, person, offset
):
    seed = data.draw(st.integers(0, 99))
    classes = data.draw(st.sampled_from([2, CLASSES]))
    x, y = blobs(ROWS + person, WIDTH, classes, seed, offset=offset)
    wild = st.floats(allow_nan=False, allow_infinity=False, width=32)
    x[ROWS:] = data.draw(
        arrays(np.float32, (data.draw(st.sampled_from([1, person])), WIDTH), elements=wild)
    )
    y[ROWS:] = data.draw(st.integers(0, classes - 1))
    model = PrivateClassifier(
        epsilon,
        classes=range(classes),
        method=method,
        random_state=seed,
        steps=2,
    )
    shifts(library, model, x, y, person, grouped=person > 1)


@pytest.mark.thorough(
    library=["jax cpu"], method=["adam", "feature_covariance", "least_squares", "newton"]
)
def test_a_hostile_row_reaches_each_sensitivity(library, method, blobs):
    """So the bounds waste no noise, and a fault of 3 % in one would show."""
    model = PrivateClassifier(1e5, classes=range(CLASSES), method=method, random_state=0, steps=3)
    x, y = blobs(ROWS + 1, WIDTH, CLASSES, offset=3)
    x[-1] = -x[:-1].mean(axis=0)
    moved = shifts(library, model, x, y, person=1, grouped=False)
    for name in moved.keys() - {"overconfidence", "class Hessians", "class gradients"}:
        assert 0.97 < max(moved[name]) <= 1 + 1e-12, name


@on_the_reference
def test_hostile_weights_reach_the_other_sensitivities(library):
    """To within the rounding to int8, and never beyond."""
    row = library.array([[1]])
    undecided = library.array([[-newton.LOGIT_OFFSET, 0]] * 3)
    wrong = library.array([[-1e3, 0], [1e3, 0], [5e2, 0]])
    classes = range(3), newton.negative_weight(3)
    with computing(row):
        sums = RowSums(WholeRows(row, library.array([0], "int32"), 3), np.zeros(1))
        worst = [
            sums.class_grams(newton.curvature, 1 / 4, undecided, *classes),
            sums.class_sums(newton.error, wrong, *classes),
            sums.overconfidence(wrong, 1.0, 5),
        ]
        for exact in worst:
            assert 0.96 < np.linalg.norm(library.host(exact.take())) / exact.bound <= 1 + 1e-12


SIZES = [1, 2, 3, 16, 17, 33, 64, 65, 300, 1024, 1100]
"""On both sides of each edge between the ways in which a person is summed."""
FITS = {
    "plain": {},
    "public examples and class weights": {"class_weight": "balanced"},
    "several labels": {},
    "a start": {},
    "a start, and several labels": {},
}


@on_the_reference
@pytest.mark.filterwarnings("ignore:by their noisy counts")
@pytest.mark.thorough(kind=["a start, and several labels"])
@pytest.mark.parametrize("kind", FITS)
@settings(max_examples=settings.default.max_examples // 10)
@given(
    seed=st.integers(0, 2**16),
    size=st.sampled_from([0, *SIZES]),
    alike=st.booleans(),
    epsilon=st.sampled_from([2, 1e5]),
)
def test_a_person_anywhere_moves_each_sum_by_at_most_its_bound(
    library, blobs, kind, seed, size, alike, epsilon
):
    """A size of 0 stands for one more row in a fit without groups."""
    rng = np.random.default_rng(seed)
    others = np.repeat(np.arange(1, 13), rng.choice(SIZES[:-2], 12))
    groups = rng.permutation(np.concatenate([others, np.zeros(size or 1, int)]))
    x, y = blobs(len(groups), WIDTH, CLASSES, seed)
    if "several labels" in kind:
        y = (rng.random((len(x), CLASSES)) < 0.4).astype(int)
    person = groups == 0
    if alike:  # which makes their sum as long as it can be
        x[person], y[person] = -1e20 * x[0], y[0]
    model = PrivateClassifier(
        epsilon, classes=range(CLASSES), random_state=seed, steps=2, **FITS[kind]
    )
    public = {"public": blobs(9, WIDTH, CLASSES, seed)} if "public" in kind else {}
    if "start" in kind:
        earlier = PrivateClassifier(1e5, classes=range(CLASSES), random_state=seed, steps=2)
        public["start"] = earlier.fit(x, y, groups if size else None)
    first = observe(library, model, x, y, groups if size else None, **public)
    rest = x[~person], y[~person], groups[~person] if size else None
    second = observe(library, model, *rest, first, **public)
    bounded_shifts(model.privacy_report_, first, second)


@pytest.mark.thorough(library=["jax cpu"], size=[size for size in SIZES if size != 17])
@pytest.mark.parametrize("size", SIZES)
def test_a_hostile_person_reaches_the_bound_of_a_gradient(library, blobs, size):
    x, y = blobs(ROWS + size, WIDTH, CLASSES, offset=3)
    x[ROWS:], y[ROWS:] = -x[:ROWS].mean(axis=0), 0
    model = PrivateClassifier(1e5, classes=range(CLASSES), method="adam", random_state=0, steps=1)
    assert 0.75 < shifts(library, model, x, y, size, grouped=True)["gradient"][0] <= 1


@pytest.mark.parametrize("size", [0, 3, 40, 100, 1100])
def test_a_person_with_sparse_rows_moves_each_sum_by_at_most_its_bound(size):
    rng, person = np.random.default_rng(size), size or 1
    x = scipy.sparse.random(ROWS + person, 2100, 0.003, "lil", random_state=size)
    x[ROWS:, 7], y = 1e3, np.append(rng.integers(CLASSES, size=ROWS), [0] * person)
    model = PrivateClassifier(1e5, classes=range(CLASSES), random_state=0, steps=2)
    moved = shifts(AS_GIVEN, model, x.tocsr(), y, person, grouped=bool(size))
    assert "Gram matrix" not in moved
    assert max(moved["gradient"]) > 0.75


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kind", ["auto", "newton", "least_squares", "several labels", "sparse"])
def test_each_sum_is_that_of_its_parts_to_the_bit(blobs, kind, grouped):
    """So no person's term depends on who else is there, or on the shape of their block."""
    rng, (x, y) = np.random.default_rng(0), blobs(1500, 37, 11)
    people = rng.zipf(1.2, len(x)) % 200 if grouped else np.arange(len(x))
    if kind == "several labels":
        y = x[:, :11] > 1
    if kind == "sparse":
        x = scipy.sparse.csr_array(np.pad(x * (x > 1), ((0, 0), (0, 2100))))
    name = kind if kind in METHODS else "auto"
    model = PrivateClassifier(1e4, classes=range(11), method=name, steps=2)

    def sums(rows, replay=None):
        return observe(AS_GIVEN, model, x[rows], y[rows], people[rows] if grouped else None, replay)

    whole, few = sums(np.arange(len(y))), people % 37 == 1
    for both, one, other in zip(whole, sums(few, whole), sums(~few, whole), strict=True):
        np.testing.assert_array_equal(both.exact, one.exact + other.exact, both.name)


@on_the_reference
@pytest.mark.thorough(library=["array_api_strict cpu"])
@settings(max_examples=settings.default.max_examples // 8)
@given(
    data=st.data(),
    epsilon=st.sampled_from([0.5, 3, 30, 1e5]),
    person=st.sampled_from([1, 4, 7]),
    offset=st.sampled_from([0, 100]),
)
def test_nor_does_a_regressors_or_its_scores(library, blobs, data, epsilon, person, offset):
    """With an offset the rows are a table's. The epsilons reach each of the fit's paths."""
    seed = data.draw(st.integers(0, 99))
    x, _ = blobs(4 * ROWS + person, WIDTH, CLASSES, seed, offset=offset)
    y, wild = np.exp(x[:, 0] - offset, dtype=float), {"allow_nan": False, "allow_infinity": False}
    x[-person:] = data.draw(
        arrays(np.float32, (person, WIDTH), elements=st.floats(**wild, width=32))
    )
    y[-person:] = data.draw(arrays(float, person, elements=st.floats(**wild)))
    model = PrivateRegressor(epsilon, random_state=seed)
    shifts(library, model, x, y, person, grouped=person > 1)

    groups = np.minimum(np.arange(len(y)), len(y) - person)
    with watching() as first:
        score = model.private_score(x, y, groups, epsilon=epsilon)
    with watching(first) as second:
        rest = x[:-person], y[:-person], groups[:-person]
        assert repr(model.private_score(*rest, epsilon=epsilon)) == repr(score)
    mu = calibrate_mu(epsilon, score.delta)
    bounded_shifts(SimpleNamespace(releases=score.releases, mu=mu), first, second)


@pytest.mark.parametrize("offset", [0, 100], ids=["vectors", "a table"])
@pytest.mark.parametrize("kind", ["classes", "two classes", "several labels", "a number"])
def test_a_start_is_judged_within_the_sensitivities_too(blobs, kind, offset):
    x, y = blobs(20 * ROWS, 5 * WIDTH if offset else 128, CLASSES, offset=offset)
    several = np.eye(CLASSES, dtype=bool)[y] | (np.arange(len(y)) % 9 == 0)[:, None]
    y = {"two classes": y % 2, "several labels": several, "a number": x[:, 0]}.get(kind, y)
    classes = range(2 if kind == "two classes" else CLASSES)
    make = PrivateRegressor if kind == "a number" else partial(PrivateClassifier, classes=classes)
    start = make(300, random_state=0).fit(x, y)
    later = make(5 if offset else 30, random_state=0)  # a strong fit of a table needs no start
    moved = shifts(AS_GIVEN, later, x, y, 1, grouped=False, start=start)
    assert max(moved["error sizes" if kind == "a number" else "hits by class"]) > 0.95


def test_a_hostile_row_reaches_a_regressors_sensitivities(blobs):
    x, _ = blobs(20 * ROWS, 2 * WIDTH, CLASSES)  # narrower ones are a table's
    y = np.append(np.float64(x[:-1, 0]), 1e9)
    x[-1] = -3 * x[:-1].std(axis=0)
    moved = shifts(AS_GIVEN, PrivateRegressor(30, random_state=0), x, y, 1, grouped=False)
    assert {"Gram matrix", "gradient", "errors near knots", "row sizes"} <= moved.keys()
    for name in moved.keys() - {"spread", "mean"}:
        assert max(moved[name]) > (0.7 if "knots" in name else 0.97), name


@pytest.mark.parametrize("grouped", [False, True])
def test_a_regressors_sums_are_those_of_their_parts(blobs, grouped):
    x, _ = blobs(1500, 130, 11)
    y = np.exp(x[:, 0], dtype=float)
    people = np.random.default_rng(0).zipf(1.2, len(x)) % 200 if grouped else np.arange(len(x))
    model = PrivateRegressor(30, random_state=0)

    def sums(rows, replay=None):
        given = x[rows], y[rows], people[rows] if grouped else None
        with watching(replay) as seen:
            model.fit(*given).private_score(*given, epsilon=30)
        return seen

    whole, few = sums(np.arange(len(y))), people % 37 == 1
    for both, one, other in zip(whole, sums(few, whole), sums(~few, whole), strict=True):
        np.testing.assert_array_equal(both.exact, one.exact + other.exact, both.name)


def test_a_kernel_that_proposes_too_much_adds_nothing(method, blobs, monkeypatch):
    """The bound rests on the reference's check alone."""

    def all_127(kernel):
        return lambda *args: np.full_like(kernel(*args), 127)

    kernels = load_backend("numpy").kernels
    for name in ("residuals", "rescaled"):
        monkeypatch.setitem(kernels, name, all_127(kernels[name]))
    model = PrivateClassifier(1e5, classes=range(CLASSES), method=method, random_state=0, steps=2)
    for person in (1, 5):
        moved = shifts(AS_GIVEN, model, *blobs(ROWS + person, WIDTH), person, grouped=person > 1)
        spoiled = moved.keys() & {"gradient", "Gram matrix", "class Hessians"}
        assert {max(moved[name]) for name in spoiled} == {0}


def test_a_formula_that_passes_its_bound_moves_no_sum_further():
    sums = RowSums(WholeRows(np.ones((1, 1), np.float32), np.zeros(1, np.int32), 3), np.zeros(1))
    given_ = np.ones((3, 2), np.float32), range(3), newton.negative_weight(3)
    for exact in (
        sums.class_sums(lambda z, y: -9 * z, *given_),
        sums.class_grams(lambda z: 9 * z, 1 / 4, *given_),
    ):
        assert np.linalg.norm(exact.take()) <= exact.bound
