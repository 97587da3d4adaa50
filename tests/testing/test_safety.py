"""Which failures break privacy, the gates on that, and code that hangs."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refimpl import Sanitizer
from refimpl.testing import assert_conforms, check, pytest_suite, reference
from refimpl.testing.time_limit import TimedOut, TimeLimit
from tests.testing.faults import FAULTS
from tests.testing.functions import clip_by_division, lengths

# The planted faults that leave privacy intact, and those that break it only through a property
# other than their own.
HARMLESS = {
    "clip_rows": "changes_its_input returns_float64 bound_one_percent_low stretches_short_rows",
    "noise": "one_percent_high zero_means_the_default",
    "clipped_gradient_sum": "takes_the_mean wrong_sign counts_a_bias",
    "sampler": "two_percent_low one_step_fewer",
    "laplace": "one_percent_high",
    "integer_noise": "twice_the_scale",
    "integer_laplace": "twice_the_scale",
    "exponential": "half_the_epsilon diffprivlibs_permute_and_flip",
    "noise_layer": "clips_them broadcasts",
    "removal": "penalty_one_percent_high",
    "sanitizer": "seed_zero_is_no_seed wastes_one_percent original_prints "
    "original_lets_wrong_stats_through",
}
HIDDEN = {
    "clip_rows": "clips_the_whole_array",
    "clipped_gradient_sum": "drops_a_partial_batch",
    "integer_laplace": "rounds_down counts_zero_twice adds_in_float32",
    "exponential": "ten_percent_high sensitivity_from_the_scores",
    "removal": "subtracts_it_twice",
    "noise_layer": "centres_them",
}
SLOW = "sanitizer", "sampler", "laplace", "integer_laplace", "exponential"


def chosen(names):
    faults = {(fault.subject, fault.name): fault for fault in FAULTS}
    return [
        pytest.param(
            faults[subject, name],
            id=f"{subject}-{name}",
            marks=[pytest.mark.thorough] * (subject in SLOW),
        )
        for subject in names
        for name in names[subject].split()
    ]


@pytest.mark.parametrize("fault", chosen(HARMLESS))
def test_a_harmless_fault_is_safe_and_not_ok(fault):
    report = check(fault.subject, fault.implementation, examples=0)
    assert (report.safe, report.ok) == (True, False)


@pytest.mark.parametrize("fault", chosen(HIDDEN))
def test_a_fault_that_looks_like_a_departure_is_not_safe(fault):
    assert not check(fault.subject, fault.implementation, examples=0).safe


@pytest.mark.parametrize(
    "subject",
    ["clip_rows", "project_psd", "noise", "clipped_gradient_sum", "removal", "softmax_removal"],
)
def test_zeros_are_safe_and_not_ok(subject):
    report = check(subject, lambda first, *_: np.zeros_like(first), examples=0)
    assert (report.safe, report.ok) == (True, False)
    assert "safe, but departs" in str(report)


@pytest.mark.thorough
def test_empty_batches_are_safe_and_not_ok():
    report = check("sampler", lambda n, rate, steps: [[]] * steps)
    assert (report.safe, report.ok) == (True, False)


class Plain:
    """Sound, but with no choice of accountant, no `refresh_key`, and no checks."""

    def __init__(self, steps, max_norm=1, num_classes=1000, s1=0, s2=0, random_seed=None):
        self.make = lambda: Sanitizer(steps, max_norm, num_classes, s1, s2, random_seed)
        self.sigmas = s1, s2

    def compute_epsilon(self, delta):
        return self.make().compute_epsilon(delta)


def test_a_missing_argument_or_method_is_no_break_of_privacy():
    report = check("sanitizer", Plain, examples=0, only="epsilon_follows_its_formula")
    assert (report.verdict, report.ok) == ("safe", False)
    assert "accountant" in report.failures[0].reason
    assert check("sanitizer", Plain, examples=0, only="clips_each_row").verdict == "inconclusive"
    assert check("clip_rows", lambda x: x, examples=0).verdict == "inconclusive"
    assert check("clip_rows", lambda x, c: len(x, c), examples=0).verdict == "unsafe"


def test_a_missing_check_breaks_privacy_only_where_a_scale_was_promised():
    def verdict(skips):
        def noise(x, scale):
            return x if skips(scale) else reference.noise(x, scale)

        return check("noise", noise, only="a_bad_scale_never_releases_the_input").verdict

    assert (verdict(lambda s: not s > 0), verdict(np.isinf)) == ("safe", "unsafe")


def test_a_check_that_runs_out_of_time_is_inconclusive_everywhere():
    report = check("clip_rows", reference.clip_rows, seconds=1e-9)
    assert (report.verdict, report.safe, report.power) == ("inconclusive", False, "")
    assert repr(report).startswith("inconclusive: time ran out")
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_conforms("clip_rows", reference.clip_rows, require="safe", seconds=1e-9)
    with pytest.raises(pytest.fail.Exception, match="inconclusive"):
        pytest_suite("clip_rows", reference.clip_rows, seconds=1e-9)(*CASE)


def short(x, max_norm):
    return x * np.minimum(max_norm / (lengths(x) + 1e-3), 1)


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [
        (lambda x, c: x.astype(float), "a row's norm is too large"),
        (lambda x, c: x if len(x) > 1000 else 0 * x, "a row's norm is too large"),
        (lambda x, c: 1 / 0 if len(x) > 1000 else 0 * x, "raised ZeroDivisionError"),
    ],
)
def test_an_early_departure_hides_no_later_break(implementation, reason):
    report = check("clip_rows", implementation, only="matches_the_definition", examples=5)
    assert not report.safe
    assert report.failures[0].reason.startswith(reason)


def test_a_departure_is_shrunk_too():
    report = check("clip_rows", lambda x, c: clip_by_division(x, c / 2), examples=10)
    assert report.failures[0].inputs["x"].tolist() == [[2.0]]


def test_what_raised_or_was_not_run_is_not_safe_even_in_post_processing():
    assert not check("project_psd", lambda x: 1 / 0, examples=0).safe
    assert not check("project_psd", lambda x: x[0], examples=0).safe
    assert not check("project_psd", reference.project_psd, dtype="bfloat16").safe


def test_any_exception_but_an_interrupt_gives_a_report():
    def raises(kind):
        def implementation(*_):
            raise kind

        return check("epsilon", implementation, examples=0)

    assert "raised GeneratorExit" in raises(GeneratorExit).failures[0].reason
    with pytest.raises(KeyboardInterrupt):
        raises(KeyboardInterrupt)


@pytest.mark.parametrize(("factor", "safe"), [(1, False), (0, True), (np.nan, True)])
def test_a_row_whose_norm_overflows_must_not_come_through(factor, safe):
    def clip(x, max_norm):
        overflows = np.isinf((x * x).sum(axis=1, keepdims=True))
        return np.where(overflows, factor * x, reference.clip_rows(x, max_norm))

    assert check("clip_rows", clip, examples=0).safe == safe


def test_both_gates_can_ask_for_safety_alone():
    assert not assert_conforms("clip_rows", short, require="safe", examples=0).ok
    for require, implementation in (("ok", short), ("safe", lambda x, c: x)):
        settings = {"require": require, "examples": 0}
        with pytest.raises(AssertionError, match="failed"):
            assert_conforms("clip_rows", implementation, **settings)
        with pytest.raises(pytest.fail.Exception):
            pytest_suite("clip_rows", implementation, **settings)(*CASE)
    with pytest.warns(UserWarning, match="safe, but departs"):
        pytest_suite("clip_rows", short, require="safe", examples=0)(*CASE)
    for gate in (assert_conforms, pytest_suite):
        with pytest.raises(ValueError, match="require must be"):
            gate("clip_rows", short, require="passed")


CASE = "numpy", "float32", "matches_the_definition"


def spins(*_):
    while True:
        with contextlib.suppress(Exception):
            sum(range(100))


def waits(*_):
    with contextlib.suppress(BaseException):
        threading.Event().wait()
    time.sleep(1000)


def gives_up(x, max_norm):
    with contextlib.suppress(BaseException):
        threading.Event().wait()
    return 0 * x


@pytest.mark.parametrize("implementation", [spins, waits, gives_up])
def test_a_hang_is_a_failure_that_ends_the_check(implementation):
    report = check("clip_rows", implementation, timeout=0.1)
    assert [failure.reason for failure in report.failures] == ["did not return within 0.1 s"]
    assert (report.safe, report.passed, bool(report.not_run)) == (False, (), True)


def test_a_hang_is_stopped_in_another_thread():
    with ThreadPoolExecutor() as pool:
        report = pool.submit(check, "epsilon", spins, timeout=0.1).result()
    assert report.failures[0].reason == "did not return within 0.1 s"


def test_the_clock_runs_only_in_a_call_and_other_alarms_get_through():
    rung = []
    before = signal.signal(signal.SIGALRM, handler := lambda *_: rung.append(1))
    try:
        with TimeLimit(0.05) as limit:
            with pytest.raises(TimedOut):
                limit.call(spins)
            time.sleep(0.25)
            signal.raise_signal(signal.SIGALRM)
        assert (rung, signal.getsignal(signal.SIGALRM)) == ([1], handler)
    finally:
        signal.signal(signal.SIGALRM, before)
