"""The benchmark data, as float32 rows of unit norm."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DELTA = 1e-5
IMAGENET = 1_281_167, 2048, 1000
"""Rows, width and classes."""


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
    hwu64: Path
    device: str
    images: Path
    """The folder of Fashion-MNIST."""


def embeddings(name: str, folder: Path) -> Dataset:
    train, test = np.load(folder / "train.npz"), np.load(folder / "test.npz")
    classes = int(train["y"].max()) + 1
    return Dataset(name, classes, _unit(train["X"]), train["y"], _unit(test["X"]), test["y"])


def fashion_mnist(folder: Path) -> Dataset:
    (x, y), (x_test, y_test) = (fashion_images(folder, split) for split in ("train", "t10k"))
    return Dataset(
        "Fashion-MNIST", 10, _unit(x.reshape(-1, 784)), y, _unit(x_test.reshape(-1, 784)), y_test
    )


def fashion_images(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    pixels = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return pixels, read(f"{split}-labels-idx1-ubyte.gz", 8).astype(np.int64)


def synthetic(rows: int, width: int, classes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Overlapping classes with a common offset and a falling spectrum, as embeddings have."""
    centres = np.random.default_rng(0).standard_normal((classes, width), np.float32)
    rng = np.random.default_rng([1, seed])
    y = rng.integers(classes, size=rows)
    x = 0.2 * centres[y] + rng.standard_normal((rows, width), np.float32)
    return x / np.sqrt(np.arange(1, width + 1, dtype=np.float32)) + 0.05, y


def _unit(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)
