"""The searches on refimpl's own mechanisms. Each must also fail a claim that is too good."""

import numpy as np
import pytest

import refimpl
from property_tests.releases import watching
from refimpl.accounting import calibrate_mu
from refimpl.testing import Field, check_sensitivity, find_violation
from tests.testing.worst_case import noise_times

CLAIMS = "one_record_moves_it_at_most_the_bound", "keeps_epsilon_and_delta"
WIDTH, CLASSES, MOST_ROWS = 3, 3, 4
ROW = Field((WIDTH,)), Field((), 0, CLASSES - 1, "int64")
PERSON = (
    Field((MOST_ROWS, WIDTH)),
    Field((MOST_ROWS,), 0, CLASSES - 1, "int64"),
    Field((), 1, MOST_ROWS, "int64"),
)
UNTIMED = {"seconds": 1e6}


def is_convicted(report):
    return [failure.property in CLAIMS for failure in report.failures] == [True]


def rows_of(x, y, counts=None):
    """X, y and groups. A person has their first `count` rows, and people's rows are interleaved."""
    if counts is None:
        return x, y, None
    row, person = np.nonzero(np.arange(MOST_ROWS)[:, None] < counts)
    return x[person, row], y[person, row], person


def classifier(method, epsilon, **settings):
    return refimpl.PrivateClassifier(
        epsilon, classes=range(CLASSES), method=method, steps=2, **settings
    )


def observe(model, x, y, groups, replay=None):
    with watching(replay) as seen:
        model.fit(x, y, groups=groups)
    return seen


def sums_of_a_fit(method, record, epsilon, blobs):
    """A function of a batch with the fit's sums, by name, each as a share of what was paid for.

    Every fit is handed the same noisy outputs, since a release is private given the earlier ones.
    """
    model, (x, y) = classifier(method, epsilon, random_state=0), blobs(60, WIDTH, CLASSES, offset=1)
    history = observe(model, x, y, np.arange(60) // 2 if record is PERSON else None)
    releases, weights = model.privacy_report_.releases, model.coef_

    def sums(*batch):
        seen, named = observe(model, *rows_of(*batch), history), {}
        np.testing.assert_array_equal(model.coef_, weights)  # nothing else reaches the model
        for release, each in zip(releases, seen, strict=True):
            paid_for = each.scale * release.sensitivity / release.scale
            named.setdefault(release.name, []).append(each.exact / paid_for)
        return {name: np.array(parts) / len(parts) ** 0.5 for name, parts in named.items()}

    return sums, dict.fromkeys(release.name for release in releases)


@pytest.mark.thorough(method=["newton", "least_squares", "feature_covariance", "adam"])
@pytest.mark.thorough(epsilon=[1e4])
@pytest.mark.thorough(record=[ROW])
@pytest.mark.parametrize("epsilon", [2, 1e4])
@pytest.mark.parametrize("record", [ROW, PERSON], ids=["rows", "groups"])
def test_no_release_of_a_fit_moves_by_more_than_was_paid_for(method, record, epsilon, blobs):
    sums, names = sums_of_a_fit(method, record, epsilon, blobs)
    examples = 16 if epsilon == 2 else 100
    for name in names:

        def release(*batch, name=name):
            return sums(*batch)[name]

        report = check_sensitivity(release, record, 1, examples=examples, max_records=65, **UNTIMED)
        assert report.ok, f"{name}: {report}"
    assert is_convicted(check_sensitivity(sums, record, 0.9, examples=10, **UNTIMED))


@pytest.mark.thorough
@pytest.mark.parametrize("record", [ROW, PERSON], ids=["rows", "groups"])
def test_a_whole_fit_keeps_its_epsilon_until_its_noise_is_cut(method, record):
    def fit(*batch):
        model = classifier(method, 1).fit(*rows_of(*batch))
        return model.coef_, model.intercept_

    report = find_violation(fit, record, 1, 1e-5, runs=800, max_records=65, **UNTIMED)
    assert not report.failures, report
    with noise_times(1e-3):
        assert is_convicted(find_violation(fit, record, 1, 1e-5, runs=800, **UNTIMED))


@pytest.mark.thorough(library=["array_api_strict cpu", "jax cpu"])
@pytest.mark.thorough(dtype=["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_clipped_sum(library, dtype):
    if dtype not in library.floats:
        pytest.skip(f"{library.name} has no {dtype}")
    record = Field((2, 3), dtype=dtype), Field((), dtype=dtype)
    settings = {"backend": library.name, "device": library.device_name, **UNTIMED}
    settings |= {"examples": 20, "max_records": 2} if dtype == "float32" else {"examples": 300}

    def total(weights, bias):
        return refimpl.clipped_sum({"weights": weights, "bias": [bias]}, 0.5)

    report = check_sensitivity(total, record, 0.5, **settings)
    assert report.ok, str(report)
    assert not report.notes
    assert is_convicted(check_sensitivity(total, record, 0.45, **settings))


@pytest.mark.thorough(runs=[30_000])
@pytest.mark.parametrize("runs", [600, 30_000])
def test_a_noisy_clipped_sum(runs):
    key, scale = refimpl.NoiseKey(0), 1 / calibrate_mu(1, 1e-5)

    def search(scale):
        def step(x):
            return refimpl.noisy(refimpl.clipped_sum(x, 1), scale, key)

        return find_violation(step, ROW[:1], 1, 1e-5, runs=runs, **UNTIMED)

    assert not search(scale).failures
    assert is_convicted(search(scale / (50 if runs == 600 else 5)))


@pytest.mark.thorough(runs=[30_000])
@pytest.mark.thorough(positions=[1])
@pytest.mark.parametrize("runs", [600, 30_000])
@pytest.mark.parametrize("positions", [1, 3])
def test_the_noise_layer_hides_a_whole_input(positions, runs):
    def search(epsilon):
        layer = refimpl.NoiseLayer.calibrated(epsilon, 1e-5, 1.0, seed=0, positions=positions)
        settings = {"neighbours": "replace", "max_records": 1, "runs": runs, **UNTIMED}
        return find_violation(layer, (Field((positions, 2)),), 1, 1e-5, **settings)

    assert not search(1).failures
    assert is_convicted(search(200 if runs == 600 else 8))
