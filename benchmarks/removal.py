"""Forgetting: its time beside Guo's step and retraining, and its accuracy."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.datasets import Dataset, Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from benchmarks.tables import adult, within_bounds
from refimpl import NoiseKey, RemovableClassifier
from refimpl.algorithms import guo
from refimpl.algorithms.descent_to_delete import LabelledRows, Objective
from refimpl.dispatch import BACKEND_NAMES

L2_REG = RemovableClassifier().l2_reg
_REMOVALS_A_ROUND = 7


def speed(setup: Setup) -> None:
    data = setup.datasets[0]
    x, y = data.x[1:], data.y[1:]
    ones = np.column_stack([x, np.ones(len(x))])
    strength = 1 / (len(x) * L2_REG)
    model = RemovableClassifier().fit(data.x, data.y)
    w = np.column_stack([model.coef_, model.intercept_]).astype(np.float64)
    radius = model.certificate_.radius
    assert radius is not None
    solver, tolerance = _quickest_to_the_radius(ones, y, strength, radius)
    exact = LogisticRegression(
        C=strength, solver=solver, tol=tolerance, max_iter=10_000, fit_intercept=False
    )
    default = LogisticRegression(C=strength)
    peers = {
        "Guo's step, plain torch, float32": _plain_guo_step(data, w),
        "Guo's step, ours, float64": _our_guo_step(data, w),
        "LogisticRegression, defaults": lambda: default.fit(x, y),
        "the same on one thread": _on_one_thread(lambda: default.fit(x, y)),
        f"{solver} to the radius, on one thread": _on_one_thread(lambda: exact.fit(ones, y)),
    }
    _compare(data, "logistic", peers, rounds=3)


def squared_speed(setup: Setup) -> None:
    data = setup.datasets[0]
    x, y = data.x[1:], data.y[1:]
    ridge, targets = Ridge(alpha=len(x) * L2_REG), np.eye(data.classes, dtype=np.float32)[y]
    peers: dict[str, Callable[[], object]] = {
        "Ridge": lambda: ridge.fit(x, targets),
        "Ridge on one thread": _on_one_thread(lambda: ridge.fit(x, targets)),
    }
    _compare(data, "squared", peers, rounds=15)


def stores(setup: Setup) -> None:
    """A fit beside scikit-learn's, and an erasure as a command makes it."""
    data = setup.datasets[0]
    peers = {
        "logistic": partial(LogisticRegression(C=1 / (len(data.x) * L2_REG)).fit, data.x, data.y),
        "squared": partial(Ridge(len(data.x) * L2_REG).fit, data.x, np.eye(data.classes)[data.y]),
    }
    columns = ["loss", "fit, ms", "faster than scikit-learn", "load, forget and save, ms"]
    heading("A store, on NumPy", columns)
    for loss, peer in peers.items():
        fit = partial(_fitted, data, loss)
        ours, theirs = race({"ours": fit, "peer": _on_one_thread(peer)}, rounds=3).values()
        with tempfile.TemporaryDirectory() as folder:
            fit().save(path := Path(folder, "store"))
            times = np.array([seconds(partial(_forget_in_file, path, i)) for i in range(9)])
        row([loss, milliseconds(ours), ratio(theirs, ours), milliseconds(times)])


def tables(setup: Setup) -> None:
    """A store of the raw Adult census, at its default ε of 1."""
    x, x_test, y, y_test = adult(setup)
    stores = [RemovableClassifier(random_state=seed).fit(x, y) for seed in range(setup.seeds)]
    encode = within_bounds(x)
    peer = LogisticRegression(C=1000, max_iter=300).fit(encode(x), y)
    heading("A store of a table", ["model", "AUC on Adult"])
    for name, scores in {
        "a store, with nothing declared": [own.decision_function(x_test) for own in stores],
        "no privacy, linear": [peer.decision_function(encode(x_test))],
    }.items():
        row([name, f"{np.mean([roc_auc_score(y_test, own) for own in scores]):.3f}"])


def _fitted(data: Dataset, loss: str) -> RemovableClassifier:
    return RemovableClassifier(loss).fit(data.x, data.y)


def _forget_in_file(path: Path, number: int) -> None:
    with RemovableClassifier.editing(path) as model:
        model.forget(number)


def accuracy(setup: Setup) -> None:
    columns = ["data", "loss", "fitted", "forgot", "retrained", "verify"]
    heading("Test accuracy, %, after 1,000 rows in 100 requests", columns)
    for data, loss in itertools.product(setup.datasets, ("logistic", "squared")):
        model = RemovableClassifier(loss, random_state=0).fit(data.x, data.y)
        scores = [model.score(data.x_test, data.y_test)]
        requests = np.random.default_rng(0).permutation(len(data.x))[:1000].reshape(100, 10)
        for ids in requests:
            model.forget(ids)
        kept = np.array(model.ids_)
        retrained = RemovableClassifier(loss, random_state=1).fit(data.x[kept], data.y[kept])
        scores += [m.score(data.x_test, data.y_test) for m in (model, retrained)]
        figures = [f"{100 * score:.2f}" for score in scores]
        row([data.name, loss, *figures, model.verify()])


def _compare(data: Dataset, loss: str, peers: dict[str, Callable[[], object]], rounds: int) -> None:
    removals: dict[str, list[float]] = {name: [] for name in BACKEND_NAMES}

    def entrant(backend: str) -> Callable[[], None]:
        model = RemovableClassifier(loss, backend=backend).fit(data.x, data.y)
        ids = iter(np.random.default_rng(0).permutation(len(data.x)))
        return lambda: removals[backend].extend(
            seconds(lambda: model.forget(next(ids))) for _ in range(_REMOVALS_A_ROUND)
        )

    times = race(peers | {name: entrant(name) for name in BACKEND_NAMES}, rounds)
    # The first turn was the race's warm-up.
    ours = {name: np.reshape(t, (rounds + 1, -1))[1:] for name, t in removals.items()}
    heading(f"Forgetting one row, {loss} loss", ["peer", "ms", *ours])
    row(["median removal, ms", "", *map(milliseconds, ours.values())])
    row(["mean removal, ms", "", *(milliseconds(t.mean()) for t in ours.values())])
    row(["slowest removal, ms", "", *(milliseconds(t.max()) for t in ours.values())])
    for name in peers:
        speedups = (ratio(times[name][:, None], t) for t in ours.values())
        row([name, milliseconds(times[name]), *speedups])


def _on_one_thread(work: Callable[[], object]) -> Callable[[], object]:
    """On few cores, scikit-learn's OpenMP and BLAS pools slow each other down."""

    def limited() -> object:
        with threadpool_limits(1):
            return work()

    return limited


def _quickest_to_the_radius(
    ones: np.ndarray, y: np.ndarray, strength: float, radius: float
) -> tuple[str, float]:
    """The solver, with the loosest tolerance at which its result could be certified."""
    objective = Objective([LabelledRows(ones, y)], len(y), "logistic", L2_REG)
    found: dict[tuple[str, float], float] = {}
    for solver in ("lbfgs", "newton-cg"):
        loosest = np.inf
        for tolerance in (3e-8, 1e-8, 3e-9, 1e-9, 3e-10, 1e-10, 1e-11):
            if tolerance > loosest:
                continue
            model = LogisticRegression(
                C=strength, solver=solver, tol=tolerance, max_iter=10_000, fit_intercept=False
            )
            took = seconds(_on_one_thread(lambda: model.fit(ones, y)))  # noqa: B023
            reached = objective.measure(model.coef_).distance
            if reached <= radius:
                found[solver, tolerance] = took
            if reached <= radius or took > min(found.values(), default=np.inf):
                break
            # The radius falls about as the tolerance does, so skip those that are far too loose.
            loosest = max(3 * tolerance * radius / reached, 1e-11)
        else:
            print(f"\n{solver} stops at a radius of {reached:.2g} in {took:.1f} s")
    return min(found, key=found.__getitem__)


def _plain_guo_step(data: Dataset, weights: np.ndarray) -> Callable[[], object]:
    """A Hessian and a solve for each class. The bound's spectral norm is left out."""
    x = torch.nn.functional.pad(torch.tensor(data.x), (0, 1), value=1)
    w, target = torch.tensor(weights, dtype=torch.float32), torch.eye(data.classes)[data.y[0]]
    gone, kept, ridge = x[0], x[1:], (len(x) - 1) * L2_REG * torch.eye(x.shape[1])

    def step() -> object:
        shares = torch.outer(torch.sigmoid(w @ gone) - target, gone) + L2_REG * w
        return [
            torch.linalg.solve((kept.T * (p * (1 - p))) @ kept + ridge, share)
            for p, share in zip(torch.sigmoid(w @ kept.T), shares, strict=True)
        ]

    return step


def _our_guo_step(data: Dataset, w: np.ndarray) -> Callable[[], object]:
    """The step alone, though with these settings its bound would then demand retraining."""
    x = np.column_stack([data.x, np.ones(len(data.x))])
    rest, gone = (
        guo.OneVsRest(x[rows], labels, np.ones(len(labels)), len(labels), "logistic", L2_REG)
        for rows, labels in ((slice(1, None), data.y[1:]), (slice(1), data.y[:1]))
    )
    return lambda: guo.forget(rest, gone, guo.Trained(w, 0.0), 1.0, np.inf, NoiseKey())
