"""Numeric targets with nothing declared, beside diffprivlib, which is given every bound."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, make_friedman1, make_friedman2
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split

from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row
from benchmarks.peers import diffprivlib_logistic
from benchmarks.tables import Split, within_bounds
from refimpl import PrivateRegressor


def accuracy(setup: Setup) -> None:
    columns = ["data", "ε = 1", "ε = 3", "diffprivlib, given bounds, ε = 3", "no privacy, linear"]
    heading("Regression: R²", columns)
    for name, (x, x_test, y, y_test) in _cases(setup):
        seeds, encode = range(setup.seeds), _encoder(x)
        scores = [
            np.mean(
                [PrivateRegressor(e, random_state=s).fit(x, y).score(x_test, y_test) for s in seeds]
            )
            for e in (1, 3)
        ]
        ready, test = encode(x), (encode(x_test), y_test)
        # Its scores are heavy-tailed, so it gets their median.
        scores.append(np.median([_diffprivlib(ready, y, 3, seed).score(*test) for seed in seeds]))
        scores.append(Ridge(0.1).fit(ready, y).score(*test))
        row([name, *(f"{score:.3f}" if score > -1 else "< −1" for score in scores)])


def speed(setup: Setup) -> None:
    heading("A regression at ε = 1", ["data", "ms", "diffprivlib's time", "Ridge's time"])
    for name, (x, _, y, _) in _cases(setup):
        if len(y) < 10_000:
            continue
        encode = _encoder(x)
        entrants = {
            "refimpl": lambda x=x, y=y: PrivateRegressor().fit(x, y),
            "diffprivlib": lambda x=x, y=y, encode=encode: _diffprivlib(encode(x), y, 1, 0),
            "Ridge": lambda x=x, y=y, encode=encode: Ridge(0.1).fit(encode(x), y),
        }
        ours, *others = race(entrants, 3).values()
        row([name, milliseconds(ours), *(ratio(theirs, ours) for theirs in others)])


def _cases(setup: Setup) -> Iterator[tuple[str, Split]]:
    for name, folder, target in [
        ("diamonds' price", "diamonds", "price"),
        ("Adult's hours a week", "adult", "hours-per-week"),
        ("Adult's age", "adult", "age"),
    ]:
        files = (setup.texts.parent / folder / f"{split}.csv.gz" for split in ("train", "test"))
        x, x_test = map(pd.read_csv, files)
        yield name, (x, x_test, *(rows.pop(target).to_numpy(float) for rows in (x, x_test)))
    for name, (x, y) in {
        "diabetes": load_diabetes(return_X_y=True, scaled=False),
        "Friedman 1": make_friedman1(5000, noise=1, random_state=0),
        "Friedman 2": make_friedman2(5000, noise=30, random_state=0),
    }.items():
        yield name, train_test_split(pd.DataFrame(x).add_prefix("x"), y, random_state=0)
    data = setup.datasets[0]
    values = np.random.default_rng(0).normal(size=data.classes)
    yield (
        f"{data.name}, a number for each class",
        (data.x, data.x_test, values[data.y], values[data.y_test]),
    )


def _encoder(x: Any) -> Any:
    return within_bounds(x) if isinstance(x, pd.DataFrame) else np.asarray


def _diffprivlib(x: Any, y: Any, epsilon: float, seed: int) -> Any:
    diffprivlib_logistic()  # which makes it importable
    from diffprivlib.models import LinearRegression

    bounds = {"bounds_X": (x.min(axis=0), x.max(axis=0)), "bounds_y": (y.min(), y.max())}
    with warnings.catch_warnings(action="ignore"):
        return LinearRegression(epsilon=epsilon, random_state=seed, **bounds).fit(x, y)
