"""The oracle: its verdicts over many seeds, its time, and the audit of ε."""

import multiprocessing
import time
from functools import partial
from unittest import mock

import numpy as np

import refimpl
from benchmarks.datasets import Setup
from benchmarks.measure import heading, row
from refimpl.accounting import calibrate_mu
from refimpl.dispatch import BACKEND_NAMES
from refimpl.dp_transfer import fc_sanitizer, linear_regression_sanitizer
from refimpl.testing import assert_conforms, audit, check, conformance, reference
from refimpl.testing.subjects import SUBJECTS
from tests.testing.correct import CORRECT, home_backend
from tests.testing.faults import FAULTS
from tests.testing.whole_fits import FITS
from tests.testing.worst_case import noise_times


def verdicts(setup: Setup) -> None:
    columns = ["subject", "faults", "caught", "correct implementations", "passed"]
    heading(f"Verdicts, on {setup.seeds} seeds", columns)
    for subject, implementations in CORRECT.items():
        faults = [fault for fault in FAULTS if fault.subject == subject]
        # Shrinking cannot change a verdict, and nor can the other properties undo a catch.
        with mock.patch.object(conformance, "_SHRINKING_SECONDS", 0):
            caught = [
                bool(check(subject, fault.implementation, only=fault.property, seed=seed).failures)
                for fault in faults
                for seed in range(setup.seeds)
            ]
        passed = []
        for each in implementations:
            for seed in range(setup.seeds):
                report = check(subject, each, backend=home_backend(each), seed=seed)
                passed.append(report.ok)
                if not report.ok:
                    print(report)
        row([subject, len(faults), _share(caught), len(implementations), _share(passed)])


def check_time(setup: Setup) -> None:
    heading("A default check of refimpl in a new process, seconds", ["subject", *BACKEND_NAMES])
    for subject in SUBJECTS:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            times = [pool.apply(_seconds, (subject, backend)) for backend in BACKEND_NAMES]
        row([subject, *(f"{seconds:.1f}" for seconds in times)])


def audit_gaussian(setup: Setup) -> None:
    columns = ["noise", "runs", "ε found, least to most", "ε if Gaussian"]
    heading(f"One Gaussian release that claims ε = 1, on {setup.seeds} seeds", columns)
    for factor, runs in ((1, 10_000), (1, 300_000), (0.25, 10_000)):
        scale = factor / calibrate_mu(1, 1e-5)
        releases = (
            partial(np.random.default_rng(s).normal, scale=scale) for s in range(setup.seeds)
        )
        found = [audit(release, 0, 1, runs=runs, draws="many") for release in releases]
        spans = ([getattr(a, name) for a in found] for name in ("epsilon", "epsilon_if_gaussian"))
        row([f"{factor:g}×", runs, *(f"{min(span):.2f} to {max(span):.2f}" for span in spans)])


def audit_fits(setup: Setup) -> None:
    columns = ["fit", "runs", "ε claimed", "ε found", "μ claimed", "μ found"]
    heading("Whole fits", [*columns, "ε and μ found with a quarter of the noise"])
    for name, make in FITS.items():
        fit = make()
        claim, found = fit.claim(), fit.audit()
        with noise_times(0.25):
            faulty = fit.audit()
        sound = (f"{x:.2f}" for x in (claim.epsilon, found.epsilon, claim.mu, found.mu))
        row([name, fit.runs, *sound, f"{faulty.epsilon:.2f} and {faulty.mu:.2f}"])


def _share(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def _seconds(subject: str, backend: str) -> float:
    classes = {
        "sanitizer": refimpl.Sanitizer,
        "fc_sanitizer": fc_sanitizer.Sanitizer,
        "linear_regression_sanitizer": linear_regression_sanitizer.Sanitizer,
        "encoder": refimpl.PrivacyEncoder,
        "noise_layer": refimpl.NoiseLayer,
    }
    start = time.perf_counter()
    assert_conforms(subject, classes.get(subject) or getattr(reference, subject), backend=backend)
    return time.perf_counter() - start
