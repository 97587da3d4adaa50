"""`check`, `selftest` and `vectors`: testing an implementation, this one or another."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from refimpl.cli import options, output
from refimpl.cli.options import command, flag, path, repeated, switch

_DTYPES = ("float64", "float32", "bfloat16")
_TARGET = options.BACKEND, flag("--device", None, "such as cuda:1; default: cpu", default="cpu")


@command(
    flag(
        "subject",
        "SUBJECT",
        "clip_rows, project_psd, epsilon, sampled_epsilon, calibration, sampler, noise, "
        "laplace, low_bits, integer_noise, integer_laplace, exponential, clipped_gradient_sum, "
        "sanitizer, fc_sanitizer, linear_regression_sanitizer, removal, softmax_removal, "
        "certificate_noise, encoder or noise_layer",
    ),
    flag("implementation", "MODULE:NAME", "imported, from the current folder too"),
    *_TARGET,
    flag("--dtype", None, "float64, float32 (the default) or bfloat16", default="float32"),
    flag("--seed", None, "of the generated inputs; default: 0", type=int),
    flag("--examples", "N", "for each property; default: 100", type=int),
    switch("--strict", "count notes as failures"),
    repeated("--only", "PROPERTY", "run this one"),
    flag("--require", None, "safe passes what keeps privacy; default: ok", choices=("ok", "safe")),
    flag("--seconds", None, "for the whole check, which is then inconclusive", type=float),
    flag("--timeout", "SECONDS", "of one call; default: 30", type=float),
)
def check(args: argparse.Namespace) -> int:
    from refimpl import testing
    from refimpl.testing.conformance import properties_of

    try:
        properties_of(args.subject, args.dtype, args.only or None)
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from error
    inputs = ("backend", "dtype", "device", "seed", "examples")
    names = (*inputs, "strict", "only", "seconds", "timeout")
    with contextlib.redirect_stdout(sys.stderr):  # what it prints must not spoil the report
        implementation = _load(args.implementation)
        report = testing.check(args.subject, implementation, **options.given(args, names))
    output.say(report.to_json() if args.json else str(report))
    if report.verdict == "inconclusive":
        return 3
    return 0 if getattr(report, args.require or "ok") else 1


def _load(reference: str) -> Any:
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *name.split("."))):
        raise argparse.ArgumentError(None, f"{reference!r} is not like package.module:name")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise ImportError(
            f"cannot import {module_name}: {type(error).__name__}: {error}"
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise ImportError(f"{module_name} has no {name}") from error


@command(*_TARGET, flag("-k", "EXPRESSION", "only the tests that match, as in pytest"))
def selftest(args: argparse.Namespace) -> int:
    from refimpl.testing.target import CannotRun, Target

    if importlib.util.find_spec("pytest") is None:
        raise ImportError("selftest needs pytest; install refimpl with its [testing] extra")
    try:
        Target(args.backend, "float32", args.device)
    except CannotRun as error:
        raise ValueError(f"nothing was run: {error}") from error

    with tempfile.TemporaryDirectory() as scratch:
        status = _run_pytest(args, Path(scratch))
        if status not in (0, 1) or not Path(scratch, "results.xml").exists():
            raise ValueError("no test matches -k" if status == 5 else "pytest could not run")
        tests = list(ElementTree.parse(Path(scratch, "results.xml")).iter("testcase"))
    failed = [t.get("name") for t in tests if t.findall("failure") or t.findall("error")]
    skipped = Counter(skip.get("message") for test in tests for skip in test.findall("skipped"))
    passed = len(tests) - len(failed) - skipped.total()
    ok = status == 0 and passed > 0
    facts = {"backend": args.backend, "device": args.device, "ok": ok, "passed": passed}
    not_run = [f"{reason} ({count})" for reason, count in skipped.items()]
    output.show(args, {**facts, "failed": failed, "not_run": not_run})
    return 0 if ok else 1


def _run_pytest(args: argparse.Namespace, scratch: Path) -> int:
    """Apart from the current folder, its configuration and its plugins."""
    package = Path(__file__).parent.parent
    root = shipped if (shipped := package / "testing/own_tests").is_dir() else package.parent
    (scratch / "pytest.ini").touch()
    words = [sys.executable, "-m", "pytest", str(root / "property_tests"), "-k", args.k or ""]
    words += ["-c", "pytest.ini", f"--rootdir={root}", f"--confcutdir={root}", "-q"]
    words += ["--import-mode=importlib", "-p", "no:cacheprovider", "--junitxml=results.xml"]
    environment = os.environ | {
        "REFIMPL_TEST_ON": f"{args.backend} {args.device}",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.call(words, cwd=scratch, env=environment, stdout=2)


@command(
    path("-o --output", "DIR", "made if it is missing", required=True),
    flag("--dtype", None, "default: all three", nargs="+", choices=_DTYPES, default=_DTYPES),
)
def vectors(args: argparse.Namespace) -> None:
    from refimpl.testing.vectors import write_vectors

    if args.output.exists() and not args.output.is_dir():
        raise ValueError(f"cannot write into {args.output}: it is not a folder")
    files = write_vectors(args.output, args.dtype)
    output.show(args, {"folder": str(args.output), "files": len(files)})
