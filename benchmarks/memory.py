"""A fit's peak resident memory, input included, as a multiple of the input. Linux only."""

import multiprocessing
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.datasets import Dataset, Setup
from benchmarks.measure import heading, row
from refimpl import PrivateClassifier

_METHODS = ("auto", "adam", "feature_covariance")


def run(setup: Setup) -> None:
    heading("Peak memory, input included, over the input", ["data", *_METHODS])
    for data in setup.datasets:
        row([data.name, *(f"{peak:.2f}×" for peak in in_new_process(_peaks, data))])


def in_new_process(function: Callable[..., list[float]], *arguments: object) -> list[float]:
    # There, freed arrays go back to the system, so a warm-up hides nothing.
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"), context.Pool(1) as pool:
        return pool.apply(function, arguments)


def extra_bytes(work: Callable[[], object]) -> int:
    work()  # loads and compiles the code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _bytes("VmRSS")
    work()
    return _bytes("VmHWM") - before


def _peaks(data: Dataset) -> list[float]:
    models = (PrivateClassifier(classes=range(data.classes), method=m) for m in _METHODS)
    return [1 + extra_bytes(partial(model.fit, data.x, data.y)) / data.x.nbytes for model in models]


def _bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
