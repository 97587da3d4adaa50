"""Choosing codewords from public rows. It runs in NumPy, so that every backend gets one codebook.

Nothing here is private, and nothing reads a client's seed: the same rows and ε give the same
codebook. Every setting that matters is chosen on public rows that are held out.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.encoder.codebook.clustering import Clustering, cell_sums, unit
from refimpl.encoder.codebook.record import Codebook
from refimpl.encoder.codebook.response import best_k

LARGEST_CHOSEN_SIZE = 2048
"""It bounds the time to build and to encode. A caller may ask for more."""
_MOST_ROWS = 2**15
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.15, 2000
_INVERSE_RIDGES = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_TYPICAL = 10


def build(
    x: Array, y: Array | None, texts: Sequence[str] | None, epsilon: float, size: int | None
) -> Codebook:
    """With `texts`, each codeword is one of the rows, and not a mean of them."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(x.any(axis=1)))
    if y is None:
        if texts is not None:  # a host could not tell two codewords with one text apart
            order = np.array(list({texts[row]: row for row in order}.values()), np.int64)
        order = _distinct(x, order, max(_MOST_ROWS, size or 0))
        rows, classes = unit(x[order]), None
        cells, ranks = _cells_by_similarity(rows, epsilon, size)
        directions = unit(cell_sums(rows, cells))
    else:
        rows, ranks = unit(x[order]), None
        classes, cells = _cells_by_class(y, order, size)
        directions = _classifier(rows, cells)
    if texts is None:
        return Codebook(_means(x[order], rows, cells), directions, ranks, epsilon, classes)
    chosen = order[_typical_rows(rows, cells, None if y is None else directions)]
    return Codebook(x[chosen], directions, ranks, epsilon, classes, tuple(texts[i] for i in chosen))


def _distinct(x: Array, order: Array, most: int) -> Array:
    """At most `most` rows, no two with one direction."""
    first: dict[bytes, int] = {}
    for start in range(0, len(order), most):
        block = order[start : start + most]
        for row, direction in zip(block, unit(x[block]) + 0.0, strict=True):  # −0 becomes 0
            first.setdefault(direction.tobytes(), row)
        if len(first) >= most:
            break
    if len(first) < 2:
        raise ValueError("a codebook needs two public rows that differ in direction")
    return np.array(list(first.values())[:most])


def _cells_by_similarity(rows: Array, epsilon: float, size: int | None) -> tuple[Array, Array]:
    """Each row's cell, and a new row's mean similarity to its nearest cell, its second, and on.

    More codewords lie closer to an input, but each takes some of its probability. So the size
    doubles until a held-out row's expected similarity to its output has twice failed to rise.
    """
    count = min(int(len(rows) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    held_out, rest = rows[:count] if count else rows, rows[count:]
    clustering = Clustering(rest)
    best, falls = (-math.inf, 0, np.empty(0)), 0
    for candidate in _sizes(len(rows), size):
        centres = unit(cell_sums(rest, clustering.cells(min(candidate, len(rest)))))
        ranks = _similarity_by_rank(held_out, centres, candidate)
        _, similarity = best_k(ranks, epsilon)
        best, falls = (
            ((similarity, candidate, ranks), 0) if similarity > best[0] else (best, falls + 1)
        )
        if falls == 2:
            break
    _, size, ranks = best
    return Clustering(rows).cells(size), ranks


def _sizes(count: int, size: int | None) -> list[int]:
    if size is not None:
        return [min(size, count)]
    largest = min(count, LARGEST_CHOSEN_SIZE)
    return [*(2**power for power in range(1, (largest - 1).bit_length())), largest]


def _similarity_by_rank(rows: Array, centres: Array, size: int) -> Array:
    """Stretched to `size` ranks, which is more than there are centres if every row is to be one."""
    ranks = np.sort(rows @ centres.T, axis=1).mean(axis=0, dtype=np.float64)[::-1]
    places = np.linspace(0, len(centres) - 1, size)
    return np.interp(places, np.arange(len(centres)), ranks).clip(-1, 1)


def _cells_by_class(y: Array, order: Array, size: int | None) -> tuple[Array, Array]:
    classes, cells = np.unique(y[order], return_inverse=True)
    if missing := set(y.tolist()) - set(classes.tolist()):
        raise ValueError(f"every public row of the class {min(missing)!r} is zero; drop them")
    limits.check_classes(len(classes))
    if len(classes) < 2:
        raise ValueError("y must hold two classes or more; leave it out to cluster the rows")
    if size is not None and size < len(classes):
        raise ValueError(
            f"size is {size}, but each of the {len(classes)} classes needs a codeword; "
            "leave it out, or merge classes"
        )
    limits.require_memory(24 * len(y) * len(classes), "the classifier", "give fewer public rows")
    return classes, cells


def _classifier(rows: Array, cells: Array) -> Array:
    """A softmax regression's weights. With no intercept, a row's length cannot change its class."""
    spare = np.setdiff1d(np.arange(len(rows)), np.unique(cells, return_index=True)[1])
    held_out = spare[: int(len(spare) * _HELD_OUT_SHARE)]
    rest = np.setdiff1d(np.arange(len(rows)), held_out)
    model = LogisticRegression(fit_intercept=False, max_iter=200)
    best = (math.inf, _INVERSE_RIDGES[-1])
    # NumPy's and SciPy's thread pools take turns here, and each spins while the other works.
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # one row may be a class
        for inverse_ridge in _INVERSE_RIDGES if len(held_out) else ():
            model.set_params(C=inverse_ridge).fit(rows[rest], cells[rest])
            chances = model.predict_proba(rows[held_out])[np.arange(len(held_out)), cells[held_out]]
            if (loss := -np.log(chances + 1e-30).mean()) > best[0]:
                break
            best = loss, inverse_ridge
        weights = model.set_params(C=best[1]).fit(rows, cells).coef_
    both = np.concatenate([-weights, weights]) / 2 if len(weights) == 1 else weights
    return np.array(both, np.float32, order="C")


def _means(x: Array, rows: Array, cells: Array) -> Array:
    """Each cell's direction at its rows' mean length, which is what a host's model expects."""
    lengths = np.vecdot(x, rows.astype(np.float64))
    counts = np.bincount(cells)
    means = unit(cell_sums(rows, cells)) * (np.bincount(cells, lengths) / counts)[:, None]
    alone = counts[cells] == 1
    means[cells[alone]] = x[alone]
    return means.astype(x.dtype)


def _typical_rows(rows: Array, cells: Array, classifier: Array | None) -> Array:
    """Each cell's most central row; for a class, the least ambiguous of the most central ones."""
    centrality = np.vecdot(rows, unit(cell_sums(rows, cells))[cells])
    by_cell = np.split(np.lexsort((-centrality, cells)), np.cumsum(np.bincount(cells))[:-1])
    if classifier is None:
        return np.array([members[0] for members in by_cell])
    chosen = []
    for cell, members in enumerate(by_cell):
        logits = rows[members[:_TYPICAL]] @ classifier.T
        margins = logits[:, cell] - np.delete(logits, cell, axis=1).max(axis=1)
        chosen.append(members[margins.argmax()])
    return np.array(chosen)
