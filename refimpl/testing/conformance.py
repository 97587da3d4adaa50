"""`check` and its relatives: hold an implementation against a subject's properties."""

from collections.abc import Iterable
from typing import Any

from refimpl import checks
from refimpl.testing import reproduction, search
from refimpl.testing.report import Failure, Report
from refimpl.testing.subject import Inputs, Property
from refimpl.testing.subjects import SUBJECTS
from refimpl.testing.target import CannotRun, Target
from refimpl.testing.trial import Trial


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
) -> Report:
    """Test `implementation`, and report each property that fails on its smallest input.

    Parameters
    ----------
    subject, implementation
        One of these names, with its function or class:

        | "clip_rows"            | f(x, max_norm)                            |
        | "project_psd"          | f(x), for a matrix or a stack             |
        | "epsilon"              | f(noise_multiplier, steps, delta)         |
        | "noise"                | f(x, scale)                               |
        | "clipped_gradient_sum" | f(w, x, y, max_norm)                      |
        | "sanitizer"            | a class like `refimpl.Sanitizer`          |
        | "removal"              | f(w, x, y, forget_indices, l2_reg)        |
        | "encoder"              | a class like `refimpl.PrivacyEncoder`     |
    backend, dtype, device
        Of the arrays that it is handed, and must return. If they do not exist here, the
        properties are reported as not run, and `ok` is false.
    seed, examples
        Of the inputs generated for each property. The fixed hard cases run in any event.
    strict
        Count notes as failures.
    only
        The names of the properties to run.
    """
    claims = properties_of(subject, dtype, only)
    seed, examples = checks.integer("seed", seed, 0), checks.integer("examples", examples, 0)
    if not callable(implementation):
        raise TypeError(f"implementation must be a function or a class, not {implementation!r}")
    settings = {"backend": backend, "dtype": dtype, "device": device}
    passed, failures, notes, not_run, false_alarm_rate = [], [], [], {}, 0.0
    for claim in claims:
        required = strict or not claim.advisory
        try:
            trial = Trial(implementation, Target(**settings))
            found = search.find(claim, trial, examples, seed, shrink=required)
        except CannotRun as error:
            not_run[claim.name] = str(error)
            continue
        false_alarm_rate += trial.false_alarm_rate
        if found is None:
            passed.append(claim.name)
        elif required:
            failures.append(_failure(subject, implementation, claim, found, settings))
        else:
            notes.append(_failure(subject, implementation, claim, found, settings))
    outcomes = tuple(passed), tuple(failures), tuple(notes), not_run
    return Report(subject, backend, dtype, device, seed, *outcomes, false_alarm_rate)


def assert_conforms(subject: str, implementation: Any, **settings: Any) -> Report:
    """`check`, raising `AssertionError` with the report's text unless it is `ok`."""
    __tracebackhide__ = True
    report = check(subject, implementation, **settings)
    if not report.ok:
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
) -> None:
    """Run the property `name` on a `Failure`'s inputs, and raise `AssertionError` if it fails."""
    (claim,) = properties_of(subject, dtype, name)
    settings = {"backend": backend, "dtype": dtype, "device": device}
    try:
        found = search.attempt(claim, Trial(implementation, Target(**settings)), inputs)
    except CannotRun as error:
        raise AssertionError(f"not run: {error}") from error
    if found:
        raise AssertionError(str(_failure(subject, implementation, claim, found, settings)))


def properties_of(subject: str, dtype: str, only: str | Iterable[str] | None) -> list[Property]:
    if not isinstance(subject, str) or subject not in SUBJECTS:
        raise ValueError(f"subject must be one of {', '.join(SUBJECTS)}, not {subject!r}")
    known, dtypes = SUBJECTS[subject].properties, SUBJECTS[subject].dtypes
    if not isinstance(dtype, str) or dtype not in dtypes:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, dtypes))}, not {dtype!r}")
    names = list(known) if only is None else [only] if isinstance(only, str) else list(only)
    if not names or not known.keys() >= set(names):
        raise ValueError(f"{subject} has the properties {', '.join(known)}; not {names}")
    return [known[name] for name in dict.fromkeys(names)]


def _failure(
    subject: str,
    implementation: Any,
    claim: Property,
    found: search.Counterexample,
    settings: dict[str, str],
) -> Failure:
    inputs, seen = found
    code = reproduction.code(subject, implementation, claim, inputs, settings)
    return Failure(claim.name, seen.reason, inputs, seen.found, seen.expected, seen.tolerance, code)
