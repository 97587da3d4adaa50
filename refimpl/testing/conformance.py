"""`check` and its relatives: hold an implementation to a subject, and shrink what fails."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.errors import Flaky

from refimpl import checks
from refimpl.testing.report import Failure, Report, import_line, is_lacking, literal, raised
from refimpl.testing.subjects import SUBJECTS
from refimpl.testing.target import CannotRun, Target, precision_of
from refimpl.testing.time_limit import DEFAULT_SECONDS, TimedOut, TimeLimit
from refimpl.testing.trial import Inputs, Property, TimeIsUp, Trial, Violation

_SHRINKING_SECONDS = 3.0
_MOST_NUMBERS = 400
"""Generated inputs are smaller. A larger one is a fixed case, which needs no spelling out."""


def check(
    subject: str,
    implementation: Any,
    *,
    backend: str = "numpy",
    dtype: str = "float32",
    device: str = "cpu",
    seed: int = 0,
    examples: int = 100,
    strict: bool = False,
    only: str | Iterable[str] | None = None,
    seconds: float | None = None,
    timeout: float = DEFAULT_SECONDS,
) -> Report:
    """Test `implementation`, and report each property that fails on its smallest input.

    Parameters
    ----------
    subject, implementation
        A name from the manual's table of subjects, such as "clip_rows", and your function or class.
    backend, dtype, device
        Of the arrays that it is handed, and must return: "numpy", "torch", "jax" or
        "array_api_strict", in "float64", "float32" or "bfloat16". "clip_rows" and "project_psd"
        also take "float16". What does not exist here is reported as not run.
    seed, examples
        Of the inputs generated for each property. Subjects that solve or compose take a
        fifth as many, or fewer. The fixed hard cases run in any event.
    strict
        Count notes as failures.
    only
        The names of the properties to run. The verdict then speaks of those alone.
    seconds
        If they pass before every property is judged, the report is not safe, but inconclusive.
    timeout
        The seconds that one call may take. A longer one is a failure, and ends the check. A loop
        inside C code is stopped only when it returns.

    Examples
    --------
    >>> from refimpl.testing import check
    >>> report = check("clip_rows", lambda x, max_norm: x, examples=0)  # it clips nothing
    >>> report.verdict, report.failures[0].property
    ('unsafe', 'no_row_exceeds_the_bound')
    """
    claims = properties_of(subject, dtype, only)
    seed, examples = checks.integer("seed", seed, 0), checks.integer("examples", examples, 0)
    if not callable(implementation):
        raise TypeError(f"implementation must be a function or a class, not {implementation!r}")
    examples = math.ceil(examples * SUBJECTS[subject].examples)
    end = time.monotonic() + (math.inf if seconds is None else checks.positive("seconds", seconds))
    resolved: dict[str, float] = {}
    passed, failures, notes, not_run, false_alarm_rate = [], [], list[Failure](), {}, 0.0
    with TimeLimit(checks.positive("timeout", timeout)) as limit:
        for done, claim in enumerate(claims, start=1):
            required = strict or not claim.advisory
            try:
                target = Target(backend, dtype, device)
                run = _Run(subject, claim, implementation, target, limit, end)
                found = run.find(examples, seed, required)
            except CannotRun as error:
                not_run[claim.name] = str(error)
                continue
            except TimedOut as error:  # every further call might take as long
                failures.append(run.failure(Violation(str(error))))
                not_run |= {later.name: "an earlier call hung" for later in claims[done:]}
                break
            false_alarm_rate += run.false_alarm_rate
            resolved |= run.resolved
            if run.lacks and not claim.advisory:
                not_run[claim.name] = "it lacks an argument or a method that the test needs"
            if found is None:
                passed.append(claim.name)
            else:
                (failures if required else notes).append(found)
    outcomes = tuple(passed), tuple(failures), tuple(notes), not_run
    power = ""
    if not not_run and not any(failure.breaks_privacy for failure in failures):
        drawn = any(claim.strategy for claim in claims) and examples
        inputs = "its fixed cases" + f" and up to {examples} generated inputs" * bool(drawn)
        power = f"It would have found {SUBJECTS[subject].finds} on {inputs}."
        if resolved:
            off = f"{100 * max(resolved.values()):.2g} %"
            power += f" A scale or a rate that is off by {off} would show at least 19 times in 20."
    return Report(subject, backend, dtype, device, seed, *outcomes, false_alarm_rate, "", power)


def assert_conforms(
    subject: str, implementation: Any, *, require: Literal["ok", "safe"] = "ok", **settings: Any
) -> Report:
    """Return the report of `check` if it is `ok`, or raise `AssertionError` with its text.

    Parameters
    ----------
    subject, implementation, **settings
        As in `check`.
    require
        With "safe", the report need only be `safe`.

    Examples
    --------
    >>> from refimpl.testing import assert_conforms, reference
    >>> assert_conforms("project_psd", reference.project_psd, examples=5).ok
    True
    """
    __tracebackhide__ = True
    _check_gate(require)
    report = check(subject, implementation, **settings)
    if not getattr(report, require):
        raise AssertionError(str(report))
    return report


def replay(
    subject: str,
    implementation: Any,
    name: str,
    inputs: Inputs,
    *,
    backend: str = "numpy",
    dtype: str = "float32",
    device: str = "cpu",
    timeout: float = DEFAULT_SECONDS,
) -> None:
    """Run the property `name` on a `Failure`'s inputs, and raise `AssertionError` if it fails.

    Parameters
    ----------
    subject, implementation, backend, dtype, device, timeout
        As in `check`.
    name, inputs
        The `property` and the `inputs` of the failure.

    Examples
    --------
    >>> from refimpl.testing import check, reference, replay
    >>> failure = check("epsilon", lambda *_: 0.0, examples=0).failures[0]
    >>> replay("epsilon", reference.epsilon, failure.property, failure.inputs)  # now it passes
    """
    (claim,) = properties_of(subject, dtype, name)
    try:
        with TimeLimit(checks.positive("timeout", timeout)) as limit:
            target = Target(backend, dtype, device)
            found = _Run(subject, claim, implementation, target, limit, math.inf).attempt(inputs)
    except (CannotRun, TimedOut) as error:
        raise AssertionError(f"{name} was not run to its end: {error}") from error
    if found:
        raise AssertionError(str(found))


def pytest_suite(
    subject: str,
    implementation: Any,
    *,
    backend: str | Iterable[str] = "numpy",
    dtype: str | Iterable[str] = "float32",
    only: str | Iterable[str] | None = None,
    require: Literal["ok", "safe"] = "ok",
    **settings: Any,
) -> Callable[..., None]:
    """Return a pytest function that has a case for each property, backend and dtype.

    A case that is unsafe or inconclusive fails, but one whose backend, dtype or device does not
    exist here is skipped. A note is a warning.

    Parameters
    ----------
    subject, implementation, only, require, **settings
        As in `assert_conforms`. A failure that `require` lets pass is a warning.
    backend, dtype
        One name or several.

    Examples
    --------
    >>> from refimpl.testing import pytest_suite, reference
    >>> test_mine = pytest_suite("clip_rows", reference.clip_rows, dtype=["float32", "float64"])
    """
    import pytest

    _check_gate(require)
    cases = [
        (library, floats, claim.name)
        for library, floats in itertools.product(_listed(backend), _listed(dtype))
        for claim in properties_of(subject, floats, only)
    ]
    if not cases:
        raise ValueError("name at least one backend and one dtype")

    @pytest.mark.parametrize(("backend", "dtype", "name"), cases)
    def test(backend: str, dtype: str, name: str) -> None:
        try:
            Target(backend, dtype, settings.get("device", "cpu"))
        except CannotRun as error:
            pytest.skip(f"not run: {error}")
        report = check(subject, implementation, backend=backend, dtype=dtype, only=name, **settings)
        if not getattr(report, require):
            pytest.fail(str(report), pytrace=False)
        if report.notes or report.failures:
            warnings.warn(str(report), stacklevel=1)

    return test


def properties_of(subject: str, dtype: str, only: str | Iterable[str] | None) -> list[Property]:
    if not isinstance(subject, str) or subject not in SUBJECTS:
        raise ValueError(f"subject must be one of {', '.join(SUBJECTS)}, not {subject!r}")
    precision_of(dtype, SUBJECTS[subject].dtypes)
    known = SUBJECTS[subject].properties
    names = list(known) if only is None else _listed(only)
    if not names or not known.keys() >= set(names):
        raise ValueError(f"{subject} has the properties {', '.join(known)}; not {names}")
    return [known[name] for name in dict.fromkeys(names)]


def _check_gate(require: str) -> None:
    if require not in ("ok", "safe"):
        raise ValueError(f"require must be 'ok' or 'safe', not {require!r}")


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class _Stop(BaseException):
    """Passes through Hypothesis, which would take an `Exception` for a failure."""


class _Run(Trial):
    """Of one property. A hang raises `TimedOut`."""

    def __init__(self, subject: str, claim: Property, *trial: Any) -> None:
        super().__init__(*trial)
        self.subject, self.claim, self.lacks = subject, claim, False

    def attempt(self, inputs: Inputs) -> Failure | None:
        """A break of privacy on these inputs, or else the first departure from the definition."""
        self.inputs, self.departures = inputs, []
        self.keep_time()
        try:
            with self.target.active(), self.definition() if self.claim.harmless else nullcontext():
                self.limit.call(lambda: self.claim.test(self, **inputs))
        except (CannotRun, TimedOut, KeyboardInterrupt):
            raise
        except BaseException as error:  # an exit, a cancellation or a Rust panic too
            seen = error if isinstance(error, Violation) else Violation(raised(error))
            if not is_lacking(error):
                return self.failure(seen)
            self.lacks = not self.claim.harmless
            self.departures.append(seen)
        return self.failure(self.departures[0], breaks_privacy=False) if self.departures else None

    def find(self, examples: int, seed: int, required: bool) -> Failure | None:
        """Generated inputs come first, since those can be shrunk.

        If it is required, a departure is shown only once no input has broken privacy.
        """
        departures = []

        def grave(inputs: Inputs) -> Failure | None:
            found = self.attempt(inputs)
            if found and required and not found.breaks_privacy:
                departures.append(found)
                return None
            return found

        found = self._generate(grave, examples, seed, _SHRINKING_SECONDS * required)
        found = found or next(filter(None, map(grave, self.claim.cases(self.precision))), None)
        if found or not departures:
            return found
        return self._generate(self.attempt, examples, seed, _SHRINKING_SECONDS) or departures[0]

    def _generate(
        self, attempt: Callable[[Inputs], Failure | None], examples: int, seed: int, seconds: float
    ) -> Failure | None:
        """It shrinks the first failure for so many `seconds`."""
        if self.claim.strategy is None or not examples:
            return None
        failures: list[tuple[float, Failure]] = []

        @hypothesis.seed(f"{seed} {self.claim.name}")
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @hypothesis.given(self.claim.strategy(self.precision.name))
        def run(inputs: Inputs) -> None:
            if failures and time.monotonic() >= failures[0][0] + seconds:
                raise _Stop
            found = attempt(inputs)
            if found and not (failures and failures[-1][1].breaks_privacy > found.breaks_privacy):
                failures.append((time.monotonic(), found))
                raise AssertionError

        try:
            run()
        except (
            _Stop,
            TimeIsUp,
            AssertionError,
            Flaky,
        ):  # a failure that comes and goes is still one
            if not failures:
                raise
        return failures[-1][1] if failures else None

    def failure(self, seen: Violation, breaks_privacy: bool = True) -> Failure:
        """On the latest inputs."""
        name, size = self.claim.name, sum(getattr(x, "size", 0) for x in self.inputs.values())
        options = ", ".join(f"{key}={value!r}" for key, value in self.target.settings.items())
        # A small sample can show a fault by luck, so a statistical property runs all its cases.
        if self.claim.strategy is None or size > _MOST_NUMBERS:
            call, rest = "assert_conforms", f"only={name!r}, examples=0, strict=True"
        else:
            call, rest = "replay", f"{name!r}, {literal(self.inputs)}"
        lines = ["import numpy as np"] * ("np." in rest) + [
            "import refimpl.testing",
            import_line(self.implementation),
            f"refimpl.testing.{call}({self.subject!r}, implementation, {rest}, {options})",
        ]
        values = self.inputs, seen.found, seen.expected, seen.tolerance
        return Failure(name, seen.reason, *values, "\n".join(lines), breaks_privacy)
