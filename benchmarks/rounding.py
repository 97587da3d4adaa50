"""What int8 costs in accuracy: beside the first release, which sums in floats."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.datasets import Dataset, Setup, embeddings
from benchmarks.measure import heading, row
from benchmarks.release import FIRST_RELEASE, running, versions

EPSILONS = (1, 3, 8)

_WORKER = f"""
import sys
import numpy as np
from refimpl import PrivateClassifier
x, y, x_test, y_test = np.load(sys.argv[1]).values()
for epsilon in {EPSILONS}:
    model = PrivateClassifier(epsilon, classes=range(y.max() + 1))
    fits = (model.set_params(random_state=seed).fit(x, y) for seed in range(int(sys.argv[2])))
    print(100 * np.mean([fit.score(x_test, y_test) for fit in fits]))
"""


def run(setup: Setup) -> None:
    heading(
        f"Accuracy in %, {FIRST_RELEASE} → now (mean of {setup.seeds} seeds)",
        ["data", *(f"ε = {epsilon}" for epsilon in EPSILONS)],
    )
    hwu64 = [embeddings("HWU64", setup.hwu64)] if setup.hwu64.is_dir() else []
    with versions(FIRST_RELEASE) as sources, tempfile.NamedTemporaryFile(suffix=".npz") as file:
        for data in (*setup.datasets, *hwu64, *hard_to_round()):
            np.savez(file.name, data.x, data.y, data.x_test, data.y_test)
            command = [sys.executable, "-c", _WORKER, file.name, str(setup.seeds)]
            then, now = (
                map(float, subprocess.check_output(command, **running(source)).split())
                for source in sources.values()
            )
            row([data.name, *(f"{a:.2f} → {b:.2f}" for a, b in zip(then, now, strict=True))])


def hard_to_round() -> Iterator[Dataset]:
    rng = np.random.default_rng(0)

    def split(name: str, x: np.ndarray, y: np.ndarray) -> Dataset:
        x = x.astype(np.float32)
        return Dataset(name, y.max() + 1, x[10_000:], y[10_000:], x[:10_000], y[:10_000])

    y = rng.integers(1000, size=70_000)
    x = 0.55 * rng.normal(size=(1000, 128))[y] + rng.normal(size=(len(y), 128))
    yield split("1,000 classes", x / np.sqrt(np.arange(1, 129)) + 0.05, y)

    y = rng.integers(20, size=30_000)
    x = 0.5 * rng.normal(size=(20, 256))[y] + rng.standard_t(1.5, (len(y), 256))
    yield split("heavy tails (Student's t, 1.5)", x, y)

    rates = rng.dirichlet(np.full(1000, 0.3), 20) * 8
    yield split("sparse counts (8 in 1,000)", rng.poisson(rates[y]), y)
