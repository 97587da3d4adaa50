"""A membership test on planted, mislabelled rows, before and after they are forgotten."""

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.datasets import Setup
from benchmarks.measure import heading, row
from refimpl import RemovableClassifier

_CANARIES = 400
_STYLES = {"original": ("#c44e00", "-"), "forgot": ("#0b66c3", "-"), "retrained": ("black", ":")}


def run(setup: Setup) -> None:
    """Test rows get a wrong label, and a coin plants each. The attacker reads its probability."""
    data = setup.datasets[0]
    scores: dict[str, list[np.ndarray]] = {name: [] for name in _STYLES}
    members = []
    for seed in range(setup.seeds):
        rng = np.random.default_rng(seed)
        chosen = rng.choice(len(data.x_test), _CANARIES, replace=False)
        x = data.x_test[chosen]
        wrong = (data.y_test[chosen] + rng.integers(1, data.classes, _CANARIES)) % data.classes
        members.append(planted := rng.random(_CANARIES) < 0.5)

        model = RemovableClassifier(random_state=2 * seed)
        model.fit(np.vstack([data.x, x[planted]]), np.append(data.y, wrong[planted]))
        probabilities = {"original": model.predict_proba(x)}
        model.forget(len(data.x) + np.arange(planted.sum()))
        probabilities["forgot"] = model.predict_proba(x)
        retrained = RemovableClassifier(random_state=2 * seed + 1).fit(data.x, data.y)
        probabilities["retrained"] = retrained.predict_proba(x)
        for name, p in probabilities.items():
            scores[name].append(p[np.arange(_CANARIES), wrong])

    heading("Membership of planted rows", ["model", "AUC", "found at 5 % false alarms, %"])
    curves = {}
    for name, parts in scores.items():
        aucs = [roc_auc_score(*pair) for pair in zip(members, parts, strict=True)]
        false, true, _ = roc_curve(np.concatenate(members), np.concatenate(parts))
        spread = np.std(aucs, ddof=1) / np.sqrt(len(aucs))
        row(
            [
                name,
                f"{np.mean(aucs):.3f} ± {spread:.3f}",
                f"{100 * np.interp(0.05, false, true):.1f}",
            ]
        )
        curves[name] = false, true, np.mean(aucs)
    _plot(curves, setup)


def _plot(curves: dict[str, tuple[np.ndarray, np.ndarray, float]], setup: Setup) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=1, label="chance")
    for name, (false, true, auc) in curves.items():
        colour, dashes = _STYLES[name]
        axes.plot(false, true, dashes, color=colour, label=f"{name}, AUC {auc:.2f}")
    axes.set(
        title=f"Membership test on {setup.datasets[0].name}",
        xlabel="share of unplanted rows accused",
        ylabel="share of planted rows found",
        xlim=(0, 1),
        ylim=(0, 1),
    )
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(setup.plots / "membership.png", dpi=110, metadata={"Software": None})
