"""`find_violation`: on mechanisms from the literature, on an optax step, and its error rates."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import Setup
from benchmarks.measure import heading, row
from refimpl.testing import find_violation
from tests.testing.steps.published import BROKEN, SCALED, SOUND


def literature(setup: Setup) -> None:
    heading("Default searches, with no pair given", ["mechanism", "is", "verdict", "seconds"])
    for kind, mechanisms in (("broken", BROKEN), ("sound", SOUND)):
        for name, mechanism in mechanisms.items():
            f, start = partial(mechanism.f, np.random.default_rng(0)), time.perf_counter()
            report = find_violation(f, mechanism.record, 1, 0)
            row([name, kind, report.verdict, f"{time.perf_counter() - start:.1f}"])


def optax_step(setup: Setup) -> None:
    """With EARLIER_CHECKOUT set to a folder of refimpl's source, that is timed too."""
    columns = ["code", "draws", "noise", "verdict", "runs", "seconds", "runs a second"]
    heading("A jitted optax.contrib.dpsgd step with 192 weights, compilation included", columns)
    here, earlier = Path(__file__).parent, os.environ.get("EARLIER_CHECKOUT")
    searches = [("earlier", "one", 1, 15)] * bool(earlier)
    searches += [("this", "one", 1, 15), ("this", "mapped", 1, 15), ("this", "mapped", 0.5, 60)]
    for code, draws, share, seconds in searches:
        root = Path(earlier) if code == "earlier" else here.parent
        environment = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{root / 'backends'}"}
        words = [sys.executable, "-P", here / "optax_step.py", draws, str(share), str(seconds)]
        verdict, runs, took = json.loads(subprocess.check_output(words, env=environment))
        row([code, draws, f"{share:g}×", verdict, runs, f"{took:.1f}", f"{runs / took:.0f}"])


def error_rates(setup: Setup) -> None:
    verdicts = ["unsafe", "inconclusive", "safe"]
    heading("25 searches of each, with 1,000 to 500,000 runs", ["mechanism", "noise", *verdicts])
    for share in (1, 0.5):
        total = Counter[str]()
        for name, mechanism in SCALED.items():
            found = Counter[str]()
            for seed, runs in enumerate([*np.geomspace(1000, 50_000, 24).astype(int), 500_000]):
                f = partial(mechanism.f, np.random.default_rng(seed), share)
                settings = {"runs": runs, "seed": seed, "draws": "many", **mechanism.settings}
                report = find_violation(f, mechanism.record, 1, mechanism.delta, **settings)
                found[report.verdict] += 1
            row([name, f"{share:g}×", *(found[verdict] for verdict in verdicts)])
            total += found
        row(["all", f"{share:g}×", *(total[verdict] for verdict in verdicts)])
