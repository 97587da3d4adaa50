"""What `check` reports, and its strategies."""

import json
import math
import sys

import numpy as np
import pytest
from hypothesis import Phase, find, settings

from refimpl.testing import assert_conforms, check, pytest_suite, reference, replay, strategies
from refimpl.testing.target import PRECISIONS, norms
from tests.testing import functions
from tests.testing.encoders import OnHost

BOUND = "no_row_exceeds_the_bound"


def loose_clip(x, max_norm):
    return functions.clip_by_division(x, max_norm * 1.01)


def test_a_failure_names_the_property_the_smallest_input_both_values_and_the_tolerance():
    (failure,) = check("clip_rows", loose_clip, only=BOUND).failures
    assert failure.property == BOUND
    assert (failure.inputs["x"].tolist(), failure.inputs["max_norm"]) == ([[2.0]], 1.0)
    assert (failure.found, failure.expected) == (pytest.approx(1.01), 1.0)
    assert 0 < failure.tolerance < 1e-5
    for part in (BOUND, "[[2.]]", str(failure.found), str(failure.tolerance), "import refimpl"):
        assert part in str(failure)


def test_the_printed_code_runs_alone_and_passes_once_the_fault_is_mended():
    (failure,) = check("clip_rows", loose_clip, only=BOUND).failures
    with pytest.raises(AssertionError, match="too large"):
        exec(failure.code, {})
    replay("clip_rows", reference.clip_rows, BOUND, failure.inputs)


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [
        (lambda x, c: 1 / 0, "raised ZeroDivisionError"),
        (lambda x, c: sys.exit(0), "raised SystemExit"),
        (lambda x: x, "raised TypeError"),
        (lambda x, c: x * math.nan, "returned NaN"),
        (lambda x, c: x + math.inf, "returned an infinity"),
        (lambda x, c: None, "returned a wrong type"),
        (lambda x, c: x[None, ...] * 0, "returned a wrong shape"),
    ],
)
def test_misbehaviour_fails_with_its_reason(implementation, reason):
    (failure,) = check("clip_rows", implementation, only=BOUND, examples=0).failures
    assert failure.reason.startswith(reason)


def test_a_tensor_changed_in_place_and_another_librarys_array_fail():
    for implementation, reason in (
        (lambda x, c: x.zero_(), "changed its input"),
        (lambda x, c: x.numpy() * 0, "returned a wrong type"),
    ):
        (failure,) = check("clip_rows", implementation, only=BOUND, backend="torch").failures
        assert failure.reason.startswith(reason)


def test_a_failure_that_comes_and_goes_is_reported():
    calls = iter(range(10**6))
    report = check("clip_rows", lambda x, c: x * (math.nan if next(calls) == 5 else 0), only=BOUND)
    assert [failure.reason for failure in report.failures] == ["returned NaN"]


def test_an_interrupt_is_not_a_failure():
    def interrupted(x, max_norm):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check("clip_rows", interrupted)


def test_a_loose_epsilon_is_a_note_and_fails_only_a_strict_check():
    report = check("epsilon", functions.epsilon_by_renyi, examples=5)
    assert report.ok
    assert [note.property for note in report.notes] == ["is_tight"]
    assert "safe, but loose" in str(report)
    with pytest.raises(AssertionError, match="is_tight"):
        assert_conforms("epsilon", functions.epsilon_by_renyi, only="is_tight", strict=True)


@pytest.mark.parametrize(
    ("place", "why"),
    [
        ({"dtype": "bfloat16"}, "numpy has no bfloat16"),
        ({"device": "cuda"}, "needs the torch or jax backend"),
        ({"backend": "torch", "device": "cuda:99"}, "not available"),
        ({"backend": "jax", "device": "cpu:99"}, "not available"),
    ],
)
def test_what_cannot_run_is_not_a_pass(place, why):
    report = check("clip_rows", reference.clip_rows, **place)
    assert (report.ok, bool(report), report.passed, report.failures) == (False, False, (), ())
    assert all(why in reason for reason in report.not_run.values())
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_conforms("clip_rows", reference.clip_rows, **place)


def test_an_encoder_whose_weights_are_out_of_reach_is_checked_in_part():
    class Closed(OnHost):
        load_state_dict = property()

    report = check("encoder", Closed, examples=2)
    assert "wrong_sizes_are_refused" in report.passed
    assert "state_dict" in report.not_run["matches_the_definition_on_random_weights"]
    assert (report.ok, report.failures) == (False, ())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subject": "clip"}, "subject must be one of clip_rows"),
        ({"backend": "tensorflow"}, "backend must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"only": "bound"}, f"has the properties {BOUND}"),
        ({"only": []}, "has the properties"),
        ({"examples": -1}, "examples"),
        ({"implementation": "clip"}, "must be a function or a class"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check(**{"subject": "clip_rows", "implementation": loose_clip, **change})


def test_a_seed_repeats_the_inputs():
    def inputs(seed):
        seen = []
        settings = {"only": BOUND, "seed": seed, "examples": 10}
        check("clip_rows", lambda x, c: seen.append((x.tobytes(), c)) or x * 0, **settings)
        return seen

    assert inputs(1) == inputs(1) != inputs(2)


def test_json_holds_no_bare_nan():
    text = check("clip_rows", lambda x, c: x * math.nan, only=BOUND).to_json()
    report = json.loads(text, parse_constant=pytest.fail)
    assert (report["ok"], report["failures"][0]["found"]) == (False, [["nan"]])


test_a_suite_made_in_one_line = pytest_suite(
    "removal", reference.removal, backend=["numpy", "torch"], examples=5
)


def test_a_suite_fails_skips_and_warns_by_property():
    test = pytest_suite("epsilon", lambda *run: 0.9 * reference.epsilon(*run), examples=0)
    test("numpy", "float32", "is_tight")
    with pytest.raises(pytest.fail.Exception, match="epsilon is too small"):
        test("numpy", "float32", "is_never_too_small")
    with pytest.raises(pytest.skip.Exception, match="numpy has no bfloat16"):
        test("numpy", "bfloat16", "is_never_too_small")
    with pytest.warns(UserWarning, match="rounds_to_the_safe_side"):
        test("numpy", "float32", "rounds_to_the_safe_side")


def has_repeated_and_negative_eigenvalues(x):
    values = np.linalg.eigvalsh(x)
    return values[0] < 0 and np.isclose(np.diff(values) / -values[0], 0, atol=1e-5).any()


@pytest.mark.parametrize(
    ("strategy", "is_hard"),
    [
        (strategies.rows(), lambda x: x.any() and not x.any(axis=1).all()),
        (
            strategies.rows(max_norm=3),
            lambda x: (norms(x) - 3 > 0).any() & (norms(x) < 3.00001).all(),
        ),
        (strategies.rows(), lambda x: norms(x).max() > 1e12),
        (strategies.rows(), lambda x: 0 < norms(x).max() < 1e-12),
        (strategies.rows(full_range=True), lambda x: norms(x).max() > 1e30),
        (strategies.square_matrices(), has_repeated_and_negative_eigenvalues),
        (strategies.gradient_problems(), lambda p: len(p["x"]) == len(p["w"]) == 1),
        (strategies.removal_problems(), lambda p: len(p["forget_indices"]) == len(p["x"]) - 1 > 9),
    ],
)
def test_the_strategies_reach_the_hard_cases(strategy, is_hard):
    quick = settings(max_examples=1000, phases=[Phase.generate], database=None, derandomize=True)
    assert is_hard(find(strategy, is_hard, settings=quick))


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_the_model_of_rounding_is_torchs(dtype):
    torch = pytest.importorskip("torch")
    precision, rng = PRECISIONS[dtype], np.random.default_rng(0)
    top = min(precision.max_exponent, 128)
    values = (rng.uniform(-0.99, 0.99, 9999) * 2.0 ** rng.integers(-top - 9, top, 9999)).astype(
        "f4"
    )
    rounded = torch.from_numpy(values).to(getattr(torch, dtype))
    np.testing.assert_array_equal(precision.round(values), rounded.double())
    info = torch.finfo(rounded.dtype)
    assert (2 * precision.unit, precision.tiny, precision.largest) == (
        info.eps,
        info.tiny,
        info.max,
    )
