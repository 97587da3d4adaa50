"""Test accuracy at each ε, as a mean over seeds."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

from benchmarks import peers
from benchmarks.datasets import DELTA, Dataset, Setup
from benchmarks.measure import heading, row
from refimpl import PrivateClassifier
from refimpl.accounting import calibrate_mu
from refimpl.algorithms import METHODS

EPSILONS = (1, 3, 8)
Trainer = Callable[[Dataset, float, int], peers.Predictor]


def run(setup: Setup) -> None:
    trainers: dict[str, Trainer] = {
        **{f"refimpl {name}": functools.partial(ours, method=name) for name in METHODS},
        "diffprivlib": peers.diffprivlib,
        "plain JAX Newton": peers.plain_newton,
    }
    for data in setup.datasets:
        heading(
            f"Accuracy on {data.name}, % (mean ± standard error of {setup.seeds} seeds)",
            ["trainer", *(f"ε = {epsilon}" for epsilon in EPSILONS), "seconds a fit"],
        )
        for name, trainer in trainers.items():
            report(name, dict.fromkeys(EPSILONS, trainer), data, setup.seeds)
        tuned = {epsilon: best_opacus(data, epsilon) for epsilon in EPSILONS}
        report("Opacus, best of 16 on the test split", tuned, data, setup.seeds)


def against_epsilon(setup: Setup) -> None:
    epsilons = (0.03, 0.1, 0.3, 1, 3, 10)
    figure = Figure(figsize=(4.5 * len(setup.datasets), 4.2), layout="constrained")
    panels = figure.subplots(1, len(setup.datasets), squeeze=False, sharey=True)[0]
    for data, axes in zip(setup.datasets, panels, strict=True):
        for step in (1, 10):
            part = replace(data, x=data.x[::step], y=data.y[::step])
            scores = [
                np.mean([score(ours(part, epsilon, seed), data) for seed in range(setup.seeds)])
                for epsilon in epsilons
            ]
            per_class = len(part.x) / data.classes
            (line,) = axes.plot(epsilons, scores, "o-", label=f"{per_class:,.0f} rows a class")
            plain = LogisticRegression(C=30, max_iter=1000).fit(part.x, part.y)
            axes.axhline(score(plain.predict, data), color=line.get_color(), linestyle=":")
        axes.set(xscale="log", xlabel="ε, at δ = 1e-5", title=data.name, ylim=(0, 100))
        axes.set_xticks(epsilons, map(str, epsilons))
        axes.legend(
            title="dotted: no privacy", loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2
        )
    panels[0].set_ylabel("test accuracy, %")
    figure.savefig(setup.plots / "epsilon.png", dpi=110)
    print(f"\nAccuracy against ε: {setup.plots / 'epsilon.png'}")


def ours(data: Dataset, epsilon: float, seed: int, **settings: object) -> peers.Predictor:
    model = PrivateClassifier(
        epsilon, DELTA, classes=range(data.classes), random_state=seed, **settings
    )
    return model.fit(data.x, data.y).predict


def best_opacus(data: Dataset, epsilon: float) -> Trainer:
    # The best sum of step sizes grows with the signal, so the grid does too.
    signal = calibrate_mu(epsilon, DELTA) * len(data.x)
    grid = itertools.product((20, 60), (True, False), (0.02, 0.06, 0.15, 0.3))
    candidates = [
        functools.partial(
            peers.opacus, steps=steps, max_norm=0.5, rate=r * signal / steps, bias=bias
        )
        for steps, bias, r in grid
    ]
    return max(candidates, key=lambda trainer: score(trainer(data, epsilon, 0), data))


def score(predict: peers.Predictor, data: Dataset) -> float:
    return 100 * float(np.mean(predict(data.x_test) == data.y_test))


def report(name: str, trainers: dict[int, Trainer], data: Dataset, seeds: int) -> None:
    cells, times = [], []
    for epsilon, trainer in trainers.items():
        scores = []
        for seed in range(seeds):
            start = time.perf_counter()
            predict = trainer(data, epsilon, seed)
            times.append(time.perf_counter() - start)
            scores.append(score(predict, data))
        cells.append(f"{np.mean(scores):.2f} ± {np.std(scores) / max(seeds - 1, 1) ** 0.5:.2f}")
    row([name, *cells, f"{np.median(times):.2f}"])
