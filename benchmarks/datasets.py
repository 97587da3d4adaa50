"""The benchmark data, as float32 rows of unit norm."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DELTA = 1e-5


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: int
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


@dataclass(frozen=True)
class Setup:
    datasets: list[Dataset]
    """Times are taken on the first."""
    seeds: int
    plots: Path
    texts: Path
    """The folder of banking77's CSV files."""


def banking77(folder: Path) -> Dataset:
    train, test = np.load(folder / "train.npz"), np.load(folder / "test.npz")
    return Dataset("banking77", 77, _unit(train["X"]), train["y"], _unit(test["X"]), test["y"])


def fashion_mnist(folder: Path) -> Dataset:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    parts = []
    for split in ("train", "t10k"):
        parts.append(_unit(read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784)))
        parts.append(read(f"{split}-labels-idx1-ubyte.gz", 8).astype(np.int64))
    return Dataset("Fashion-MNIST", 10, *parts)


def _unit(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)
