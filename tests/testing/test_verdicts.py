"""Faults fail and correct code passes. `python -m benchmarks --only oracle` tries many seeds."""

import secrets

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from refimpl.algorithms.rows import RowSums, WholeRows
from refimpl.testing import assert_conforms, check, reference
from refimpl.testing.subjects import SUBJECTS
from refimpl.testing.subjects.accounting import lower_epsilon
from refimpl.testing.target import PRECISIONS, norms
from tests.testing import functions
from tests.testing.correct import PAIRS, home_backend
from tests.testing.faults import FAULTS

EXACT = PRECISIONS["float64"]
# Their checks are slow, so the quick tier takes only a few of their faults.
SLOW = [
    "sampled_epsilon",
    "calibration",
    "sampler",
    "laplace",
    "low_bits",
    "integer_noise",
    "integer_laplace",
    "exponential",
    "fc_sanitizer",
    "linear_regression_sanitizer",
    "certificate_noise",
]
QUICK_FAULTS = {
    "central_limit",
    "shuffled",
    "skips_empty_batches",
    "fixed_seed",
    "scale_as_standard_deviation",
    "gaussian",
    "gram_matrix_is_free",
    "bound_not_squared",
    "hides_one_radius",
    "adds_floats",
    "rounds_towards_zero",
    "lacks_the_half",
}


@pytest.mark.thorough(fault=[f for f in FAULTS if f.subject in SLOW and f.name not in QUICK_FAULTS])
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.subject}-{fault.name}")
@pytest.mark.thorough(examples=[100])
@pytest.mark.parametrize("examples", [0, 100])
def test_a_planted_fault_is_caught_and_its_code_reproduces_it(fault, examples):
    """By the fixed cases alone too, so no seed can miss it."""
    report = check(fault.subject, fault.implementation, only=fault.property, examples=examples)
    (failure,) = report.failures
    assert not report.ok
    with pytest.raises(AssertionError, match=fault.property):
        exec(failure.code, {"implementation": fault.implementation})


def test_each_required_property_has_a_fault_that_it_catches():
    required = {
        (subject, name)
        for subject in SUBJECTS
        for name, claim in SUBJECTS[subject].properties.items()
        if not claim.advisory
    }
    assert {(fault.subject, fault.property) for fault in FAULTS} == required


@pytest.mark.thorough(subject=SLOW)
@pytest.mark.thorough(dtype=["float64"])
@pytest.mark.thorough(dtype=["bfloat16"], subject=["epsilon", "noise", "sanitizer"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(("subject", "implementation"), PAIRS)
def test_a_correct_implementation_passes(subject, implementation, dtype):
    backend = "torch" if dtype == "bfloat16" else home_backend(implementation)
    report = assert_conforms(subject, implementation, backend=backend, dtype=dtype, examples=15)
    assert report.passed
    assert report.false_alarm_rate <= 1e-6
    assert bool(report.false_alarm_rate) == subject.endswith(
        ("noise", "laplace", "sampler", "sanitizer", "low_bits", "exponential", "noise_layer")
    )


def test_plain_float_noise_has_the_right_scale_and_a_note_on_its_low_bits():
    def reasons(subject, share):
        def noise(x, scale):
            return functions.noise_by_inversion(x, share * scale)

        report = check(subject, noise, only="low_bits_hide_the_input")
        return report.verdict, [each.reason[:16] for each in (*report.failures, *report.notes)]

    assert reasons("noise", 1) == ("safe", ["whoever reads an"])
    assert reasons("noise", 0.01) == ("safe", [])  # `has_the_stated_scale` reports that
    assert reasons("low_bits", 1) == ("unsafe", ["whoever reads an"])
    assert reasons("low_bits", 0.01) == ("unsafe", ["too little noise"])


@pytest.mark.thorough(dtype=["float32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchs_own_noise_passes(dtype):
    torch = pytest.importorskip("torch")
    assert_conforms("noise", lambda x, s: x + s * torch.randn_like(x), backend="torch", dtype=dtype)


@pytest.mark.thorough
def test_jaxs_bfloat16_noise_is_not_gaussian():
    jax = pytest.importorskip("jax")

    def noise(x, scale):
        return x + scale * jax.random.normal(jax.random.key(secrets.randbits(31)), x.shape, x.dtype)

    assert check("noise", noise, backend="jax", dtype="float32", only="is_gaussian").ok
    assert check("noise", noise, backend="jax", dtype="bfloat16", only="is_gaussian").failures


@pytest.mark.parametrize("max_norm", [0.1, 2.0])
def test_the_trainers_exact_sum_is_the_gradient_subjects_answer_in_int8(blobs, max_norm):
    x, y = blobs(500, width=64, classes=5)
    x /= norms(x)
    w = np.random.default_rng(0).normal(size=(5, 65)).astype(np.float32)
    sums = RowSums(WholeRows(x, np.int32(y), classes=5), centre=np.zeros(64))
    exact = sums.gradient(w, max_norm, offsets=None)
    answer = reference.clipped_gradient_sum(w[:, :-1], x, y, max_norm)
    found = exact.take()[:, :-1] / exact.bound * max_norm
    assert np.linalg.norm(found - answer) < 0.02 * np.linalg.norm(answer)


def test_scikit_learns_ridge_is_an_answer_to_the_removal_subject():
    def retrained(w, x, y, gone, l2_reg):
        x, y = np.delete(x, gone, axis=0), np.delete(y, gone)
        ridge = Ridge(len(x) * l2_reg, fit_intercept=False).fit(x, np.eye(len(w))[y])
        return ridge.coef_.reshape(w.shape)

    assert_conforms("removal", retrained, dtype="float64", examples=20)


@pytest.mark.thorough
def test_the_lower_bound_is_within_one_percent_on_the_fixed_runs():
    for run in SUBJECTS["sampled_epsilon"].properties["is_never_too_small"].cases(EXACT):
        assert 0.99 < lower_epsilon(**run) / reference.sampled_epsilon(**run) <= 1
