"""Whole fits as mechanisms to audit. Each has a *canary*: one person whom its output shows best.

For the weights, the canary lies alone on an axis or has a category of their own. An encoding shows
only what many people share, so there the canary joins a crowd that is one short of showing.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from refimpl import PrivateClassifier, PrivateRegressor
from refimpl.testing import audit
from tests.testing.worst_case import noise_times

DELTA, WILD = 1e-5, 1e30


class Fit(NamedTuple):
    model: Callable[..., Any]
    without: tuple
    """The arguments of `fit`."""
    with_canary: tuple
    score: Callable[[Any], float]
    epsilon: float = 4
    runs: int = 200

    def fitted(self, rows, seed=0):
        return self.model(self.epsilon, DELTA, random_state=seed).fit(*rows)

    def claim(self):
        return self.fitted(self.without).privacy_report_

    def audit(self, confidence=0.95):
        seeds = itertools.count()
        return audit(
            lambda rows: self.fitted(rows, next(seeds)),
            self.without,
            self.with_canary,
            runs=self.runs,
            score=self.score,
            confidence=confidence,
        )


def classifier(classes, **settings):
    return partial(PrivateClassifier, classes=range(classes), **settings)


def neighbours(rows, canary_rows=1):
    return tuple(part[:-canary_rows] for part in rows), rows


def vectors(count, classes, canary_rows=1, width=5):
    """The classes lie round a circle. The canary's rows come last, on the last axis."""
    y = np.append(np.arange(count) % classes, [0] * canary_rows)
    angles, x = 2 * np.pi * y[:count] / classes + 2.4, np.zeros((len(y), width), np.float32)
    x[:count, :4] = np.outer(np.cos(angles), [1, 0, 0.3, -0.3])
    x[:count, 1], x[count:, -1] = np.sin(angles), 1
    return x, y


def lean(model, direction=None):
    """The first class's weight on the canary's axis. Calibration blurs the weights' scale."""
    w = model.coef_ - model.coef_.mean(axis=0) if model.coef_.ndim == 2 else model.coef_[None]
    return (w[0, -1] if direction is None else w[0] @ direction) / (np.linalg.norm(w) or 1)


def of_vectors(classes):
    return Fit(classifier(classes), *neighbours(vectors(90, classes)), lean)


def of_groups():
    """The others have two rows each, and the canary 20."""
    x, y = vectors(180, 3, canary_rows=20)
    groups = np.minimum(np.arange(200) // 2, 90)
    return Fit(classifier(3), *neighbours((x, y, groups), 20), lean)


def of_a_regressor():
    """The canary's target is wild. With half the rows, the fit would learn only a constant."""
    x, y = vectors(300, 3, width=100)[0], np.append(np.random.default_rng(0).normal(size=300), WILD)
    return Fit(PrivateRegressor, *neighbours((x, y)), lean)


def of_a_table():
    """The canary has a wild amount, and a plan that no one else has."""
    y = np.append(np.arange(300) % 3, 0)
    plans = [*np.array(["free", "paid", "team"])[y[:-1]].tolist(), "secret"]
    table = pd.DataFrame({"plan": plans, "amount": [*np.arange(300) % 2, WILD]})
    probes = pd.DataFrame({"plan": ["secret", None], "amount": WILD})

    def score(model):
        return lean(model, np.subtract(*model.encoding_.rows(probes)))

    return Fit(classifier(3), *neighbours((table, y)), score)


def of_an_encoding(usual, rare, shows):
    """The score reads `encoding_` alone. Its releases have a small share, so ε is larger."""

    def rows(crowd):
        return pd.DataFrame({"cell": usual + [rare] * crowd}), np.arange(len(usual) + crowd) % 2

    def score(model):
        return float(shows(model.encoding_.columns[0]))

    model = classifier(3, steps=1)
    fits = (Fit(model, rows(crowd), rows(crowd + 1), score, 10, 600) for crowd in range(30))
    with noise_times(1e-3):
        return next(fit for fit in fits if score(fit.fitted(fit.with_canary)))


FITS = {
    "vectors": partial(of_vectors, 3),
    "two classes": partial(of_vectors, 2),
    "groups": of_groups,
    "the regressor, a wild target": of_a_regressor,
    "a table, one person's category and wild value": of_a_table,
    "its encoding alone, a category": partial(
        of_an_encoding, ["free"] * 12, "secret", lambda column: len(column.hashes) > 1
    ),
    "its encoding alone, a wild value": partial(
        of_an_encoding, [1.0] * 12, WILD, lambda column: max(column.knots, default=0) > 1e20
    ),
}
