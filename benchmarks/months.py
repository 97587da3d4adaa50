"""Twelve monthly fits on growing data, which share one ε, with `start=` and without."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.datasets import DELTA, Dataset, Setup, embeddings
from benchmarks.measure import heading, row
from benchmarks.regression import _cases
from benchmarks.tables import adult
from refimpl import PrivateClassifier, PrivateRegressor
from refimpl.accounting import calibrate_mu, gaussian_epsilon

MONTHS, CHANGE = 12, 6


def vectors(setup: Setup) -> None:
    columns = ["no start", "from last month's", "from a useless model"]
    columns += ["labels change, no start", "labels change, from last month's"]
    heading("Month twelve: accuracy in %", ["data", "total ε", *columns])
    for data in setup.datasets[0], embeddings("HWU64", setup.hwu64):
        for epsilon in (1, 3):
            means = np.mean([_year(data, epsilon, seed) for seed in range(setup.seeds)], axis=0)
            row([data.name, epsilon, *(f"{100 * mean:.1f}" for mean in means)])


def tables(setup: Setup) -> None:
    columns = [f"month {month}, {kind}" for month in (3, 12) for kind in ("no start", "start")]
    heading("Tables by month, at a total ε of 1", ["data", *columns])
    for name, split in ("Adult, AUC", adult(setup)), ("diamonds, R²", next(_cases(setup))[1]):
        means = np.mean([_table_year(*split, seed) for seed in range(setup.seeds)], axis=0)
        row([name, *(f"{mean:.3f}" for mean in means)])


def _monthly(epsilon: float) -> float:
    return gaussian_epsilon(calibrate_mu(epsilon, DELTA) / MONTHS**0.5, DELTA)


def _chain(fit: Callable[[int, Any], Any], start: Any = None, first: int = 1) -> dict[int, Any]:
    return {month: (start := fit(month, start)) for month in range(first, MONTHS + 1)}


def _year(data: Dataset, epsilon: float, seed: int) -> list[float]:
    """The useless model has shuffled labels and little noise, so it claims a great weight. From the
    month of the change on, a fifth of the classes have each other's labels.
    """
    rng, classes = np.random.default_rng(seed), np.arange(data.classes)
    order, changed = rng.permutation(len(data.y)), classes.copy()
    some = rng.permutation(classes)[: data.classes // 5]
    changed[some] = np.roll(some, 1)

    def fit(month: int, start: Any, y: Any = data.y, own: float = _monthly(epsilon)) -> Any:
        rows = order[: len(order) * month // MONTHS]
        model = PrivateClassifier(own, DELTA, classes=classes, random_state=seed)
        return model.fit(data.x[rows], y[rows], start=start)

    year, useless = _chain(fit), fit(MONTHS, None, rng.permutation(data.y), 8)
    drifted = _chain(lambda *given: fit(*given, changed[data.y]), year[CHANGE - 1], CHANGE)
    before = fit(MONTHS, None), year[MONTHS], fit(MONTHS, useless)
    after = fit(MONTHS, None, changed[data.y]), drifted[MONTHS]
    scores = [model.score(data.x_test, data.y_test) for model in before]
    return scores + [model.score(data.x_test, changed[data.y_test]) for model in after]


def _table_year(x: Any, x_test: Any, y: Any, y_test: Any, seed: int) -> list[float]:
    order, is_binary = np.random.default_rng(seed).permutation(len(y)), y.dtype == bool

    def fit(month: int, start: Any) -> Any:
        rows, terms = order[: len(order) * month // MONTHS], (_monthly(1), DELTA)
        model = (
            PrivateClassifier(*terms, classes=[False, True])
            if is_binary
            else PrivateRegressor(*terms)
        )
        return model.set_params(random_state=seed).fit(x.iloc[rows], y[rows], start=start)

    year = _chain(fit)
    return [
        roc_auc_score(y_test, m.decision_function(x_test)) if is_binary else m.score(x_test, y_test)
        for month in (3, MONTHS)
        for m in (fit(month, None), year[month])
    ]
