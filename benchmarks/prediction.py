"""Prediction in a warm process, beside scikit-learn's: one row and many, vectors and raw tables."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import refimpl
from benchmarks.datasets import Setup
from benchmarks.measure import heading, race, ratio, row

_ROWS = 100_000
_METHODS = ("predict", "predict_proba")


def speed(setup: Setup) -> None:
    columns = [f"{name}, {rows}" for rows in ("1 row", f"{_ROWS:,} rows") for name in _METHODS]
    heading("Prediction: times as fast as scikit-learn's logistic regression", ["rows", *columns])
    random = np.random.default_rng(0)
    x = random.standard_normal((_ROWS, 384), np.float32)
    for classes in (77, 10, 2):
        y = x[:, :classes].argmax(axis=1)
        _compare(f"width 384, {classes} classes", x, y, LogisticRegression(max_iter=5))
    x = random.lognormal(size=(_ROWS, 12)) * np.logspace(-2, 4, 12)
    y = np.int64(x[:, 0] / 0.01 > x[:, -1] / 1e4)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5))
    _compare("12 raw numbers, beside a pipeline", x, y, peer)
    words = {f"word{j}": random.choice([*"abcdefgh"], _ROWS) for j in range(8)}
    table = pd.DataFrame({f"number{j}": x[:, -j] for j in range(6)} | words)
    encoder = make_column_transformer((OneHotEncoder(), [*words]), remainder=StandardScaler())
    peer = make_pipeline(encoder, LogisticRegression(max_iter=5))
    _compare("a frame of 6 numbers and 8 categories, beside a pipeline", table, y, peer)


def _compare(name: str, X: Any, y: Any, peer: Any) -> None:
    model = refimpl.PrivateClassifier(classes=np.unique(y), random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        entrants = {"ours": model, "peer": peer}
        for entrant in entrants.values():
            entrant.fit(X[:5000], y[:5000])
    cells = []
    for rows, rounds in ((X[:1], 101), (X, 5)):
        for method in _METHODS:
            calls = {who: partial(getattr(each, method), rows) for who, each in entrants.items()}
            times = race(calls, rounds)
            cells.append(ratio(times["peer"], times["ours"]))
    row([name, *cells])
