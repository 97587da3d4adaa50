"""Raw tables with nothing declared, beside diffprivlib, which is given each column's bounds."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row
from benchmarks.peers import diffprivlib_logistic
from refimpl import PrivateClassifier

Split = tuple[Any, Any, Any, Any]
"""The rows for training and for the test, and then their labels."""


def accuracy(setup: Setup) -> None:
    census = adult(setup)
    rescaled = [
        x.assign(age=x.age * 1000, gain=x.pop("capital-gain") / 1000) for x in _copies(census)
    ]
    cases: list[tuple[str, float, Callable[[int], Split]]] = [
        ("Adult, AUC", 1, lambda _: census),
        ("Adult with two columns rescaled, AUC", 1, lambda _: (*rescaled, *census[2:])),
        ("breast cancer, AUC", 3, _bundled(load_breast_cancer)),
        ("wine, accuracy", 3, _bundled(load_wine)),
        ("years and a day's timestamps, AUC", 1, _times),
    ]
    heading("Tables", ["data", "ε", "refimpl", "diffprivlib, given bounds", "no privacy, linear"])
    for name, epsilon, split in cases:
        scores = [_scores(split(seed), epsilon, seed) for seed in range(setup.seeds)]
        row([name, epsilon, *(f"{mean:.3f}" for mean in np.mean(scores, axis=0))])
    _beside_texts(setup)


def speed(setup: Setup) -> None:
    x, _, y, _ = adult(setup)
    encode, peer = within_bounds(x), diffprivlib_logistic()
    ready = encode(x)
    with warnings.catch_warnings(action="ignore"):
        entrants = {
            "refimpl, from the frame": lambda: PrivateClassifier(classes=[False, True]).fit(x, y),
            "diffprivlib, from the frame": lambda: peer(data_norm=1).fit(encode(x), y),
            "diffprivlib, from ready rows": lambda: peer(data_norm=1).fit(ready, y),
        }
        times = race(entrants, 7)
    heading("A fit on Adult at ε = 1", ["fit", "ms", "over refimpl's time"])
    for name, own in times.items():
        row([name, milliseconds(own), ratio(own, times["refimpl, from the frame"])])


def _scores(split: Split, epsilon: float, seed: int) -> list[float]:
    x, x_test, y, y_test = split

    def score(model: Any, rows: Any) -> float:
        if len(model.classes_) > 2:
            return float(np.mean(model.predict(rows) == y_test))
        return float(roc_auc_score(y_test, model.decision_function(rows)))

    ours = PrivateClassifier(epsilon, classes=np.unique(y), random_state=seed).fit(x, y)
    encode = within_bounds(x)
    with warnings.catch_warnings(action="ignore"):
        peer = diffprivlib_logistic()(epsilon=epsilon, data_norm=1, random_state=seed)
        others = peer, LogisticRegression(C=1000, max_iter=300)
        return [score(ours, x_test), *(score(m.fit(encode(x), y), encode(x_test)) for m in others)]


def within_bounds(frame: Any) -> Callable[[Any], Any]:
    """One-hot categories, and numbers within ±1 by their true bounds, in rows of norm at most 1."""
    numbers = frame.select_dtypes(["number", "datetime"]).apply(pd.to_numeric)
    low, high = numbers.min(), numbers.max()
    kinds = {name: pd.CategoricalDtype(frame[name].unique()) for name in frame if name not in low}

    def encode(x: Any) -> Any:
        parts = [(2 * (x[low.index].apply(pd.to_numeric) - low) / (high - low) - 1).clip(-1, 1)]
        parts += [pd.get_dummies(x[name].astype(kind)) for name, kind in kinds.items()]
        return np.hstack([part.to_numpy(float) for part in parts]) / frame.shape[1] ** 0.5

    return encode


def _beside_texts(setup: Setup) -> None:
    """banking77's vectors, with simulated columns."""
    data, fixed = setup.datasets[0], np.random.default_rng(0)
    teams, levels = fixed.integers(8, size=data.classes), fixed.normal(size=data.classes)

    def columns(y: Any, is_informative: bool) -> dict[str, Any]:
        rng, count = np.random.default_rng(len(y)), len(y)
        y = y if is_informative else rng.permutation(y)
        team = np.where(rng.random(count) < 0.8, teams[y], rng.integers(8, size=count))
        return {
            "team": np.char.add("team ", team.astype(str)),
            "amount": np.exp(5 + levels[y] + rng.normal(size=count) / 2),
            "year": rng.integers(1990, 2025, count),
            "ticket": np.char.add("t-", rng.integers(10**9, size=count).astype(str)),
        }

    cases: dict[str, Callable[[Any, Any], Any]] = {
        "the texts alone": lambda x, _: x,
        "informative columns alone": lambda _, y: columns(y, True),
        "the texts and informative columns": lambda x, y: {"text": x, **columns(y, True)},
        "the texts and useless columns": lambda x, y: {"text": x, **columns(y, False)},
    }
    heading("Texts beside columns: accuracy in % on banking77", ["rows", "ε = 1", "ε = 3"])
    for name, rows in cases.items():
        x, x_test = rows(data.x, data.y), rows(data.x_test, data.y_test)
        means = []
        for epsilon in (1, 3):
            models = (
                PrivateClassifier(epsilon, classes=range(data.classes), random_state=seed)
                for seed in range(setup.seeds)
            )
            means.append(np.mean([m.fit(x, data.y).score(x_test, data.y_test) for m in models]))
        row([name, *(f"{100 * mean:.1f}" for mean in means)])


def adult(setup: Setup) -> Split:
    folder = setup.texts.parent / "adult"
    x, x_test = (pd.read_csv(folder / f"{name}.csv.gz") for name in ("train", "test"))
    return x, x_test, *(rows.pop("income").str.contains(">").to_numpy() for rows in (x, x_test))


def _copies(split: Split) -> list[Any]:
    return [x.copy() for x in split[:2]]


def _bundled(load: Callable[..., Any]) -> Callable[[int], Split]:
    x, y = load(return_X_y=True, as_frame=True)
    return lambda seed: train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)


def _times(seed: int) -> Split:
    rng = np.random.default_rng(seed)
    years, seconds = rng.integers(1990, 2025, 6000), rng.integers(86_400, size=6000)
    x = pd.DataFrame({"year": years, "time": pd.to_datetime(1_700_000_000 + seconds, unit="s")})
    y = (years - 2007) / 6 + (seconds - 43_200) / 15_000 > rng.logistic(size=6000)
    return x[:5000], x[5000:], y[:5000], y[5000:]
