"""Runs one adapter inside its release's environment, and prints a line of JSON for each seed."""

import contextlib
import json
import sys
import time
import warnings
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple

from refimpl.testing import Report


class Settings(NamedTuple):
    """Keyword arguments for each kind of search."""

    check: dict[str, int]
    sensitivity: dict[str, int]
    violation: dict[str, int]


def summary(report: Report) -> dict[str, str]:
    """A crash is unsafe to a gate, but here it would pass for a bug that was found."""
    leaks = [failure for failure in report.failures if failure.breaks_privacy]
    shown = [f for f in leaks if not f.reason.startswith(("raised", "did not return"))]
    if report.safe:
        effort = report.effort or f"{len(report.passed)} properties held"
        return {"verdict": "safe", "evidence": effort}
    if not shown:
        reasons = [failure.reason for failure in leaks] + list(report.not_run.values())
        verdict = "crashed" if leaks else "inconclusive"
        return {"verdict": verdict, "evidence": " ".join(reasons[0].split())}
    first = shown[0]
    if "batch" in first.inputs:
        where = " against ".join(str(len(batch[0])) for batch in first.inputs.values()) + " records"
    else:
        where = f"{first.found:.4g} against {first.expected:.4g} at {first.inputs}"
    return {"verdict": "unsafe", "evidence": f"{first.reason} ({where})"}


def main(release: str, adapter: str, seeds: list[int], short: bool) -> None:
    warnings.simplefilter("ignore")
    name, wanted = release.split("==")
    if version(name) != wanted:
        raise SystemExit(f"{name} is at {version(name)}, and not at {wanted}")
    module, function = adapter.split(".")
    search = getattr(import_module(f"benchmarks.published.{module}"), function)
    for seed in seeds:
        lengths = [{"examples": 10}, {"examples": 300}, {"runs": 20_000}] if short else [{}] * 3
        start = time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr):
            report = search(Settings(*({"seed": seed, **length} for length in lengths)))
        print(json.dumps(summary(report) | {"seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
