"""Embedding texts and images, beside sentence-transformers and transformers."""

import csv
import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import refimpl
from benchmarks import measure
from benchmarks.datasets import DELTA, Setup
from refimpl.embedding import DEFAULT_EMBEDDER


def _texts(path: Path) -> list[str]:
    with path.open(newline="", encoding="utf-8") as file:
        return [row["text"] for row in csv.DictReader(file)]


def _cold(code: str) -> None:
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def speed(setup: Setup) -> None:
    from sentence_transformers import SentenceTransformer

    texts = _texts(setup.texts / "train.csv")[::10]
    ours, theirs = refimpl.Embedder().fit(), SentenceTransformer(DEFAULT_EMBEDDER)
    their_start = (
        f"from sentence_transformers import SentenceTransformer as S; S({DEFAULT_EMBEDDER!r})"
    )
    jobs = {
        f"{len(texts):,} of banking77's texts": (
            lambda: ours(texts),
            lambda: theirs.encode(texts),
            3,
        ),
        "one text": (lambda: ours(texts[:1]), lambda: theirs.encode(texts[:1]), 100),
        "one text, cold": (
            lambda: _cold("import refimpl; refimpl.Embedder()(['Where is my card?'])"),
            lambda: _cold(f"{their_start}.encode(['Where is my card?'])"),
            1,
        ),
    }
    title = f"Embedding on {ours.record_['precision']}"
    measure.heading(title, ["work", "refimpl, ms", "sentence-transformers, ms", "speed-up"])
    for name, (own, peer, rounds) in jobs.items():
        times = measure.race({"own": own, "peer": peer}, rounds)
        cells = map(measure.milliseconds, times.values())
        measure.row([name, *cells, measure.ratio(times["peer"], times["own"])])


def _scores(setup: Setup, x: np.ndarray, y: np.ndarray, *test: np.ndarray) -> list[str]:
    classes = np.unique(y)
    private = [
        refimpl.PrivateClassifier(epsilon=3, delta=DELTA, classes=classes, random_state=seed)
        .fit(x, y)
        .score(*test)
        for seed in range(setup.seeds)
    ]
    plain = LogisticRegression(C=30, max_iter=500).fit(x, y).score(*test)
    return [f"{100 * score:.2f}" for score in (np.mean(private), plain)]


def accuracy(setup: Setup) -> None:
    data = setup.datasets[0]
    measure.heading("Accuracy on banking77", ["vectors", "at ε = 3, %", "not private, %"])
    measure.row(["float32", *_scores(setup, data.x, data.y, data.x_test, data.y_test)])
    for precision in ("int16", "int8"):
        embed = refimpl.Embedder(precision=precision)
        x, x_test = (embed(_texts(setup.texts / name)) for name in ("train.csv", "test.csv"))
        measure.row([precision, *_scores(setup, x, data.y, x_test, data.y_test)])


def images(setup: Setup) -> None:
    from PIL import Image

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((setup.images / name).read_bytes()), np.uint8, offset=header
        )

    pixels = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:8000]
    y = read("train-labels-idx1-ubyte.gz", 8)[:8000]
    embed, rows = refimpl.Embedder(images=True).fit(), []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{i}.png") for i in range(len(pixels))]
        for image, path in zip(pixels, paths, strict=True):
            Image.fromarray(image).save(path)
        seconds = measure.seconds(lambda: rows.append(embed(paths[:6000])))
        x = np.vstack([*rows, embed(paths[6000:])])
    columns = ["vectors", "seconds", "at ε = 3, %", "not private, %"]
    measure.heading("6,000 of Fashion-MNIST's images as PNG files, and 2,000 to test", columns)
    flat = pixels.reshape(len(y), -1).astype(np.float32)
    flat /= np.linalg.norm(flat, axis=1, keepdims=True)
    for name, time, v in ("pixels", "", flat), (embed.record_["name"], f"{seconds:.0f}", x):
        measure.row([name, time, *_scores(setup, v[:6000], y[:6000], v[6000:], y[6000:])])
