"""Run refimpl's own property tests on a backend and a device of this machine."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from refimpl.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_target(parser)
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests that match, as in pytest")


def run(args: argparse.Namespace) -> int:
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
    command = [sys.executable, "-m", "pytest", str(root / "property_tests"), "-k", args.k or ""]
    command += ["-c", "pytest.ini", f"--rootdir={root}", f"--confcutdir={root}", "-q"]
    command += ["--import-mode=importlib", "-p", "no:cacheprovider", "--junitxml=results.xml"]
    environment = os.environ | {
        "REFIMPL_TEST_ON": f"{args.backend} {args.device}",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.call(command, cwd=scratch, env=environment, stdout=2)
