"""Whether a fit's own noise or penalty would ruin it.

The radius and λ are fixed before the rows are seen: had they been chosen from the rows, they would
keep a trace of those that are forgotten. So they cannot adapt to the rows' scale, and a fit that
they do not suit is refused. Both checks count mistakes on a sample of each class, overall and by
class. They use no secret noise, so the same rows always get the same answer. No erasure is checked.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import issparse

from refimpl.dispatch import Array
from refimpl.removal.certificate import Guarantee
from refimpl.removal.matrix import squared_lengths

_SAMPLE, _SAMPLE_ENTRIES = 1024, 2**20
_NOISY_LOGITS = 2**16
_MOST_ACCURACY_LOST, _MOST_RECALL_LOST = 0.03, 0.1
_HARMLESS_OUTPUT_NOISE = {"logistic": 0.5, "squared": 0.02}
_MOST_OUTPUT_NOISE = {"logistic": 2.0, "squared": 0.25}
_MOST_GROWTH = 10
_DEFAULT_L2_REG = 1e-5
_TINY = 0.01
"""No squared length above this is tiny, whatever the penalty."""


@dataclass(frozen=True)
class _Sample:
    x: Array
    labels: Array
    shares: Array
    """Of the loss, that each row stands for. They sum to 1."""
    logits: Array
    """Before the noise."""

    @classmethod
    def of(cls, x: Array, labels: Array, w: Array, class_weights: Array | None) -> Self:
        """As many rows of each class as of any other, as far as it has them."""
        order = np.random.default_rng(0).permutation(len(labels))
        counts = np.bincount(labels, minlength=len(w))
        ranks = np.empty_like(order)
        starts = np.repeat(np.cumsum(counts) - counts, counts)
        ranks[np.argsort(labels[order], kind="stable")] = np.arange(len(labels)) - starts
        chosen = order[np.sort(np.argsort(ranks, kind="stable")[: _rows(x.shape, len(w))])]
        x, labels = x[chosen].astype(np.float64), labels[chosen]
        logits = x @ w[:, :-1].T + w[:, -1]
        if issparse(x):  # a column of zeros changes no check
            x = x[:, np.union1d(x.indices, 0)].toarray()
        c = counts if class_weights is None else counts * class_weights
        shares = c[labels] / np.bincount(labels)[labels]
        return cls(x, labels, shares / shares.sum(), logits)

    def is_wrong(self, logits: Array) -> Array:
        return (logits.argmax(axis=-1) != self.labels).astype(np.float64)


def check_fit(
    guarantee: Guarantee, x: Array, labels: Array, w: Array, class_weights: Array | None
) -> None:
    """`w` is the solver's, before the noise. All are on the host."""
    sample = _Sample.of(x, labels, w, class_weights)
    _check_penalty(guarantee, sample)
    # Few rows are fitted with a wide margin, which hides noise that other rows would not bear.
    _check_noise(guarantee, sample, _MOST_OUTPUT_NOISE[guarantee.loss])


def check_grown(
    guarantee: Guarantee, x: Array, labels: Array, w: Array, class_weights: Array | None
) -> None:
    """After an addition. Its settings are the fit's, so only mistakes that are counted stop it."""
    sample = _Sample.of(x, labels, w, class_weights)
    try:
        _check_penalty(guarantee, sample)
        _check_noise(guarantee, sample, math.inf)
    except ValueError as error:
        raise ValueError(
            f"with the new rows, {error}. That takes a new fit on all the rows; nothing was changed"
        ) from None


def needed(x: Array, classes: int) -> int:
    """The bytes that a check takes: copies of the sample and its logits, a solve, and noise."""
    rows, width = _rows(x.shape, classes), x.shape[1]
    if issparse(x):
        width = min(width, int(np.sort(np.diff(x.indptr))[-rows:].sum()))
    gram = min(rows // 2, width) ** 2
    return int(8 * (rows * (5 * width + 3 * classes) + 3 * gram + _NOISY_LOGITS))


def _rows(shape: tuple[int, ...], classes: int) -> int:
    return min(shape[0], _SAMPLE, max(_SAMPLE_ENTRIES // (shape[1] + classes), _SAMPLE // 4))


def check_addition(guarantee: Guarantee, new: Array, old: Array) -> None:
    """Rows that missed the scaling of the others."""
    length = np.median(_lengths(new))
    is_noisy = (noise := guarantee.sigma * length) > _HARMLESS_OUTPUT_NOISE[guarantee.loss]
    if is_noisy and length > _MOST_GROWTH * _lengths(old).max():
        raise ValueError(
            f"the new rows have a norm of about {length:.3g}, far more than the model's own, and "
            f"its noise would move their outputs by about {noise:.2g}; scale them as the first "
            "rows were scaled; nothing was changed"
        )


def _check_noise(guarantee: Guarantee, sample: _Sample, most: float) -> None:
    """Noise of scale σ on each weight adds independent N(0, σ²(‖x‖² + 1)) to a row's logits."""
    if guarantee.radius is None or sample.logits.shape[1] < 2:
        return
    scales = guarantee.sigma * (lengths := _lengths(sample.x))
    lead = np.diff(np.partition(sample.logits, -2)[:, -2:])[:, 0]
    near = np.flatnonzero(lead < 6 * scales)  # any other row keeps its class
    was_wrong = sample.is_wrong(sample.logits)
    # A class that wins its ties by chance takes as many rows wrongly as it stands to lose.
    mistaken = np.bincount(sample.logits.argmax(axis=1), was_wrong, sample.logits.shape[1])
    sizes = np.bincount(sample.labels, minlength=len(mistaken))

    def excess(more_wrong: Array, leeway: float = 1) -> str | None:
        """What is lost, if it is too much. Among few rows, one near tie is no ruin."""
        allowed = _MOST_ACCURACY_LOST + 1 / len(lengths)
        if (lost := sample.shares[near] @ more_wrong) > leeway * allowed:
            right = 1 - sample.shares @ was_wrong
            return f"take its accuracy from {right:.0%} to about {right - lost:.0%}"
        rows = np.bincount(sample.labels[near], more_wrong, len(sizes)) - mistaken
        if (over := rows - leeway * (_MOST_RECALL_LOST * sizes + 1)).max() > 0:
            return f"lose it about {rows[over.argmax()] / sizes[over.argmax()]:.0%} of one class"
        return None

    def harm(factor: float, leeway: float) -> str | None:
        if excess(1 - was_wrong[near], leeway):  # or else no noise could cost too much
            logits = sample.logits[near]
            draws = min(math.ceil(_NOISY_LOGITS / logits.size), 256)
            noisy = np.random.default_rng(0).standard_normal((draws, *logits.shape))
            noisy *= factor * scales[near, None]
            noisy += logits
            is_wrong = noisy.argmax(axis=-1) != sample.labels[near]
            if lost := excess(is_wrong.mean(axis=0) - was_wrong[near], leeway):
                return lost
        noise = factor * np.median(scales)
        return f"move each output by about {noise:.2g}" if noise > leeway * most else None

    if lost := harm(1, leeway=1):
        factor = next((f for f in 0.1 ** np.arange(1, 9) if not harm(f, leeway=0.25)), 1e-9)
        raise ValueError(
            f"the model's own noise would {lost} on these rows, whose norm is about "
            f"{np.median(lengths):.3g} with the bias. Centre their columns and scale the rows to "
            "about unit norm, with constants that do not come from rows which may be erased; or "
            f"ask for less noise, with radius={guarantee.radius * factor:.1g} (--radius)"
        )


def _check_penalty(guarantee: Guarantee, sample: _Sample) -> None:
    """Ruined is a model nearer to guessing the commonest class than to one that ignores scale.

    On tiny rows, so is any that falls clearly short of that one, with each class counting alike.
    A penalty above the default is the caller's choice, so then only tiny rows are checked.
    """
    was_wrong, by_class = sample.is_wrong(sample.logits), np.bincount(sample.labels, sample.shares)
    centred = sample.x - np.median(sample.x[:33], axis=0)
    spread = np.quantile(np.einsum("ij,ij->i", centred, centred), 0.9)
    del centred
    # On rows so close together, λ outweighs the loss's curvature in every direction. Under
    # logistic loss, a class has less of that the rarer it is.
    rarest = min(2 * by_class[by_class > 0].min(), 1) if guarantee.loss == "logistic" else 1
    is_short = np.median(_lengths(sample.x)) ** 2 - 1 < _TINY
    l2_reg = guarantee.l2_reg if is_short else min(guarantee.l2_reg, _DEFAULT_L2_REG)
    is_tiny = spread < min(4 * l2_reg / rarest, _TINY)
    shares = 1 / np.bincount(sample.labels)[sample.labels] if is_tiny else sample.shares
    shares = shares / shares.sum()
    error, guessing = shares @ was_wrong, 1 - by_class.max()
    is_doubtful = error > guessing / 2 and guarantee.l2_reg <= _DEFAULT_L2_REG
    if len(shares) < 4 or not (is_tiny or is_doubtful):
        return
    gaps = shares * (was_wrong - sample.is_wrong(_held_out_ridge(replace(sample, shares=shares))))
    reachable = error - (lost := gaps.sum())
    is_poor = reachable < 0.75 * guessing and error > (guessing + reachable) / 2
    if lost > 3 * np.linalg.norm(gaps) and (lost > _MOST_ACCURACY_LOST if is_tiny else is_poor):
        too = "" if guarantee.radius else f" and perturbation={guarantee.sigma:g}"
        raise ValueError(
            f"under l2_reg={guarantee.l2_reg:g}{too} the model's {'balanced ' * bool(is_tiny)}"
            f"accuracy on these rows is {1 - error:.0%}, where {1 - reachable:.0%} can be had: "
            "they are too small for that penalty, or too much alike. Centre their columns, scale "
            "those alike and the rows to about unit norm, or lower l2_reg (--l2-reg)"
        )


def _held_out_ridge(sample: _Sample) -> Array:
    """Each half's logits, from least squares on the other half's standardised columns."""
    x = sample.x - np.median(sample.x, axis=0)
    bulk = np.quantile(np.abs(x), 0.9, axis=0)  # a few long rows must not hide the rest
    scale = np.where(bulk > 0, bulk, np.abs(x).max(axis=0))
    x = np.clip(x / np.where(scale > 0, scale, 1), -1e4, 1e4)  # which keeps the solve well posed
    x = np.column_stack([x, np.ones(len(x))])
    targets = (sample.labels[:, None] == np.arange(sample.logits.shape[1])).astype(np.float64)
    roots = np.sqrt(sample.shares * len(x))[:, None]
    logits, halves = np.empty_like(targets), (slice(0, None, 2), slice(1, None, 2))
    for fitted, held_out in (halves, halves[::-1]):
        rows = roots[fitted] * x[fitted]
        wanted, ridge = roots[fitted] * targets[fitted], 0.3 * x.shape[1]
        if len(rows) < x.shape[1]:  # the dual form
            w = rows.T @ np.linalg.solve(rows @ rows.T + ridge * np.eye(len(rows)), wanted)
        else:
            w = np.linalg.solve(rows.T @ rows + ridge * np.eye(x.shape[1]), rows.T @ wanted)
        logits[held_out] = x[held_out] @ w
    return logits


def _lengths(x: Array) -> Array:
    """With the bias's 1."""
    return np.sqrt(squared_lengths(x) + 1)
