"""Beyond memory: a million rows from Parquet, beside the latest release. Linux only."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import Setup, synthetic
from benchmarks.measure import heading, row
from benchmarks.release import RELEASE, running, versions

WIDTH, CLASSES, SHARD_ROWS = 384, 100, 100_000

# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
_COMMAND = """
import re, sys
from refimpl.cli import main
assert main(sys.argv[1:]) == 0
print(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0])
"""


def million_rows(setup: Setup) -> None:
    heading(
        "`refimpl train` from Parquet at ε = 1",
        ["flags", "100,000 rows, s", "MB", "1,000,000 rows, s", "MB", f"{RELEASE}, s", "speed-up"],
    )
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as name, versions() as sources:
        shards = Path(name, "shards")
        shards.mkdir()
        for i in range(10):
            x, y = synthetic(SHARD_ROWS, WIDTH, CLASSES, seed=i)
            vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)
            table = pa.table({"embedding": vectors.cast(pa.list_(pa.float32())), "label": y})
            pq.write_table(table, shards / f"{i}.parquet")
        runs = [("now", shards / "0.parquet"), (RELEASE, shards), ("now", shards)]
        for flags, rounds in (("", 3), ("--no-scratch", 1)):
            found = [
                [_train(sources[v], Path(name, "model"), flags, d) for v, d in runs]
                for _ in range(rounds)
            ]
            small, then, large = np.median(found, axis=0)
            sizes = (text for run in (small, large) for text in (f"{run[0]:.1f}", f"{run[1]:.0f}"))
            row(
                [
                    f"`{flags}`" if flags else "none",
                    *sizes,
                    f"{then[0]:.1f}",
                    f"{then[0] / large[0]:.2f}×",
                ]
            )


def _train(source: Path, model: Path, flags: str, data: Path) -> tuple[float, float]:
    """Seconds, and the peak resident MB."""
    arguments = ["train", data, "--label", "label", "--epsilon", "1", "-o", model, *flags.split()]
    command = [sys.executable, "-c", _COMMAND, *arguments, "--classes", *map(str, range(CLASSES))]
    start = time.perf_counter()
    peak = subprocess.check_output(command, **running(source)).split()[-1]
    return time.perf_counter() - start, int(peak) * 1024 / 1e6
