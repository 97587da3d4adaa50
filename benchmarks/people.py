"""Privacy per person, public examples, rare classes and several labels a row."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.datasets import DELTA, Dataset, Setup, embeddings
from benchmarks.measure import heading, milliseconds, race, ratio, row
from refimpl import PrivateClassifier
from refimpl.accounting import calibrate_mu, gaussian_epsilon


@dataclass(frozen=True)
class Case:
    rows: int = 1
    """Of each person."""
    topical: bool = False
    tail: bool = False
    class_weight: str | None = None


CASES = {
    "a row a person": (Case(), (0.1, 0.3, 1, 8)),
    "3 rows a person": (Case(3), (1,)),
    "10 rows a person": (Case(10), (1, 3)),
    "10 topical rows a person": (Case(10, topical=True), (3,)),
    "long tail": (Case(tail=True), (3,)),
    'long tail, "balanced"': (Case(tail=True, class_weight="balanced"), (3,)),
}


def accuracy(setup: Setup) -> None:
    sets = [(embeddings(folder.name, folder), folder) for folder in (setup.texts, setup.hwu64)]
    columns = [f"{data.name}{suffix}" for data, _ in sets for suffix in ("", ", with names")]
    heading(f"People and names, % (mean of {setup.seeds} seeds)", ["case", "ε", *columns])
    for name, (case, epsilons) in CASES.items():
        for epsilon in epsilons:
            cells = [
                f"{mean_score(data, case, epsilon, names, setup.seeds):.1f}"
                for data, folder in sets
                for names in (None, names_in(folder))
            ]
            row([name, epsilon, *cells])
    cells = []
    for data, folder in sets:
        wrong = np.random.default_rng(0).permutation(names_in(folder))
        cells += ["", f"{mean_score(data, Case(), 1, wrong, setup.seeds):.1f}"]
    row(["names given to the wrong classes", 1, *cells])


def plot(setup: Setup) -> None:
    data, epsilons = setup.datasets[0], (0.1, 0.3, 1, 3, 10)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for colour, rows in enumerate((1, 3, 10)):
        for names, style in ((None, "o-"), (names_in(setup.texts), "o--")):
            scores = [mean_score(data, Case(rows), e, names, setup.seeds) for e in epsilons]
            label = None if names is not None else f"{len(data.x) // rows:,} people, {rows} each"
            axes.plot(epsilons, scores, style, color=f"C{colour}", label=label)
    axes.set(xscale="log", xlabel="ε for each person, at δ = 1e-5", ylabel="test accuracy, %")
    axes.set_xticks(epsilons, map(str, epsilons))
    axes.legend(title="dashed: with the classes' names", loc="lower right")
    figure.savefig(setup.plots / "people.png", dpi=110)


def several_labels(setup: Setup) -> None:
    """A row is the sum of one to three texts' embeddings, and has the labels of all of them."""
    data, rng = setup.datasets[0], np.random.default_rng(0)

    def mixed(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = rng.integers(len(x), size=(3, len(x)))
        parts = np.where(rng.random(parts.shape) < 0.5, parts, parts[0])
        return x[parts].sum(axis=0), np.eye(data.classes, dtype=int)[y[parts]].max(axis=0)

    (x, y), (x_test, y_test) = mixed(data.x, data.y), mixed(data.x_test, data.y_test)
    heading("Several labels a row: micro / macro F1, %", ["ε", "one fit", "OneVsRestClassifier"])
    for epsilon in (1, 3):
        each = gaussian_epsilon(calibrate_mu(epsilon, DELTA) / data.classes**0.5, DELTA)
        ours = PrivateClassifier(epsilon, DELTA, classes=range(data.classes))
        theirs = OneVsRestClassifier(PrivateClassifier(each, DELTA, classes=[0, 1]))
        cells = []
        for model in (ours, theirs):
            found = model.fit(x, y).predict(x_test)
            scores = (f1_score(y_test, found, average=kind) for kind in ("micro", "macro"))
            cells.append(" / ".join(f"{100 * score:.1f}" for score in scores))
        row([epsilon, *cells])


def time(setup: Setup) -> None:
    data, sizes = setup.datasets[0], (3, 10, 40, 1000)
    order = np.random.default_rng(0).permutation(len(data.x))
    heading("A grouped fit's time over an ungrouped one's", ["ungrouped, ms", *sizes])
    model = PrivateClassifier(3, DELTA, classes=range(data.classes))
    groups = {"none": None} | {str(rows): order // rows for rows in sizes}
    fits = {name: partial(model.fit, data.x, data.y, ids) for name, ids in groups.items()}
    plain, *grouped = race(fits, 25).values()
    row([milliseconds(plain), *(ratio(times, plain) for times in grouped)])


def names_in(folder: Path) -> np.ndarray:
    return np.load(folder / "names.npy").astype(np.float32)


def mean_score(
    data: Dataset, case: Case, epsilon: float, names: np.ndarray | None, seeds: int
) -> float:
    scores = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        kept = long_tail(data, rng) if case.tail else slice(None)
        x, y = data.x[kept], data.y[kept]
        model = PrivateClassifier(
            epsilon,
            DELTA,
            classes=range(data.classes),
            class_weight=case.class_weight,
            random_state=seed,
        )
        public = None if names is None else (names, np.arange(data.classes))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "by their noisy counts")
            model.fit(x, y, people(y, case, rng), public=public)
        found = model.predict(data.x_test)
        balanced = balanced_accuracy_score(data.y_test, found)
        scores.append(balanced if case.tail else np.mean(found == data.y_test))
    return 100 * float(np.mean(scores))


def people(y: np.ndarray, case: Case, rng: np.random.Generator) -> np.ndarray | None:
    if case.rows == 1:
        return None
    order = rng.permutation(len(y))
    if case.topical:
        threes = np.split(np.argsort(y, kind="stable"), range(3, len(y), 3))
        order = np.concatenate([threes[i] for i in rng.permutation(len(threes))])
    return np.argsort(order) // case.rows


def long_tail(data: Dataset, rng: np.random.Generator) -> np.ndarray:
    sizes = np.bincount(data.y).max() * np.geomspace(1, 1 / 20, data.classes)
    members = (np.flatnonzero(data.y == k) for k in rng.permutation(data.classes))
    return np.concatenate(
        [rng.permutation(m)[: int(n)] for m, n in zip(members, sizes, strict=True)]
    )
