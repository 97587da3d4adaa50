"""Scores that tell a mechanism's outputs on two batches apart, learnt from runs on both.

Nothing here is evidence: `betting` and `audit` test the scores on fresh runs. A poor score costs
power, and raises no false alarm. A run's scores must not depend on the runs beside it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.steps.outputs import Runs, fingerprints, padded

Scorer: TypeAlias = Callable[[Runs], Array]
"""From a sample to its scores, with the axes (batch, run, score)."""

_NARROW, _WIDEST_COVARIANCE, _SUMMARIES = 32, 1000, 8
_TREE_DEPTH, _TREE_RUNS, _LEAST_GAIN = 6, 200, 10.0
_TREE_CUTS = np.r_[
    2.0 ** np.arange(-9, -3), np.arange(1, 12) / 12, 1 - 2.0 ** np.arange(-4, -10, -1)
]


def separations(sample: Runs) -> tuple[float, float, Array]:
    """As `squared_distance`, but proof against heavy tails: in position, and in scale or form.

    Then come scores that need next to no learning, with the axes (batch, run, score).
    """
    values = np.concatenate([sample.values, sample.traits], axis=-1)
    centred = values - _quantiles(values.reshape(-1, values.shape[-1]), 0.5)
    sizes = np.abs(centred)
    typical = _quantiles(sizes.reshape(-1, sizes.shape[-1]), 0.75)
    positions = centred / (sizes + typical + 1e-300)
    spread = np.abs(positions).sum(axis=-1, keepdims=True)
    keys = sample.forms, fingerprints(sample.values) ^ sample.forms
    kinds = [_log_ratios(each)(each)[..., None] for each in keys]
    moved, total = positions[..., [_gaps(positions).argmax()]], positions.sum(-1, keepdims=True)
    forms = sample.forms[..., None] == np.unique(sample.forms)[:16]
    return (
        max(map(squared_distance, (values, positions))),
        squared_distance(np.concatenate([np.abs(positions), spread, forms], axis=-1)),
        np.concatenate([moved, total, spread, *kinds], axis=-1),
    )


def squared_distance(values: Array) -> float:
    """Of the means, in standard deviations. Less a standard error, or wide outputs would win.

    The error is that of the differences run by run, which is small where two runs share a key.
    """
    runs, differences = values.shape[1], values[1] - values[0]
    gaps = differences.mean(axis=0) ** 2
    variances = values.var(1, ddof=1).mean(0) + 1e-12 * gaps
    if not (width := np.count_nonzero(variances)):
        return -np.inf
    squares = gaps / (variances + 1e-300)
    chance = (differences.var(0, ddof=1) / (variances + 1e-300)).sum() / width / (runs - 1)
    together = squares.sum() - chance * (width + np.sqrt(2 * width))
    return float(max(together, squares.max() - chance * (2.4 + 2 * np.log(width))))


def jumps(sample: Runs) -> Array:
    """How far each output is from the last, beside the usual step, if the batches take turns."""
    values = np.concatenate([sample.values, sample.traits, sample.lengths[..., None]], axis=-1)
    steps = np.abs(np.diff(values.swapaxes(0, 1).reshape(2 * sample.runs, -1), axis=0))
    return (steps / (steps.mean(axis=0) + 1e-300)).max(axis=1)


def learn_scorer(sample: Runs, shifts: Sequence[Array] = ()) -> Scorer:
    """`shifts` are other estimates of the direction in which the record moves the values."""
    numbers, words = sample.values.shape[-1], sample.traits.shape[-1]

    def entries(sample: Runs) -> Array:
        values = padded(sample.values, numbers)
        return np.concatenate([values, padded(sample.traits, words)], axis=-1) if words else values

    values, width = entries(sample), numbers + words
    medians = _quantiles(values.swapaxes(0, 1), 0.5)
    centre, deviations = medians.mean(axis=0), np.abs(values - medians[:, None])
    # An entry without noise gives the batch away, and must not divide by zero.
    floor = 1e-9 * (np.abs(medians[1] - medians[0]) + deviations.mean(axis=(0, 1))) + 1e-30
    typical = _quantiles(deviations.swapaxes(0, 1), 0.5)
    unit = np.where(typical.min(axis=0) > 0, typical.mean(axis=0), deviations.mean((0, 1))) + floor

    z, middles = (values - centre) / unit, (medians - centre) / unit
    tame = np.clip(z, *_quantiles(z.reshape(-1, width), np.array([0.002, 0.998])))
    scales = np.abs(tame - middles[:, None]).mean(axis=1) + 1e-9
    directions = _directions(tame, [padded(shift, width) / unit for shift in shifts])
    quadratic, telling = _quadratic(tame), np.argsort(-_gaps(tame), kind="stable")[:16]
    moved, scaled = int(telling[0]), int(_gaps(np.log(np.abs(z) + 1e-9)).argmax())
    # Log likelihood ratios of Laplace noise, with shared scales and with each batch's own.
    laplace = [np.stack([1 / scales.mean(axis=0), 1 / own], axis=1) for own in scales]
    is_mixed = sample.lengths.min() < sample.lengths.max() or 0.01 < np.mean(values % 1 == 0) < 1

    def measures(sample: Runs) -> tuple[Array, Array]:
        """The scores, and the entries that the record moves most."""
        z = entries(sample) - centre
        z /= unit
        sizes = np.abs(z)
        first, second = (np.abs(z - m) @ w for m, w in zip(middles, laplace, strict=True))
        columns = [z[..., moved]]
        columns += [
            sizes[..., scaled],
            quadratic(z),
            *np.moveaxis((first - second).round(9), -1, 0),
        ]
        if width > 1:
            columns += [*np.moveaxis(z @ directions, -1, 0), z[..., scaled]]
            columns += [np.vecdot(z, z), sizes.max(axis=-1)]
            columns += [np.log(sizes + 1e-9).sum(axis=-1)] if width <= _NARROW else []
        columns += _summaries(sample) if is_mixed else []
        return np.stack(columns, axis=-1), z[..., telling]

    tables = [(keys, _log_ratios(keys(sample))) for keys in _categories(numbers, moved)]
    is_joint = sample.runs >= _TREE_RUNS and (width > 1 or is_mixed or words)
    if is_joint:
        scores, most_moved = measures(sample)
        plain = slice(-_SUMMARIES, None) if is_mixed else slice(3)
        additive = _additive(scores[..., plain])
        tree = _tree(np.concatenate([scores, most_moved, additive(scores[..., plain])], axis=-1))

    def scorer(sample: Runs) -> Array:
        scores, most_moved = measures(sample)
        learnt = [table(keys(sample)) for keys, table in tables]
        if is_joint:
            summed = additive(scores[..., plain])
            learnt += [summed[..., 0], tree(np.concatenate([scores, most_moved, summed], axis=-1))]
        return np.nan_to_num(np.concatenate([scores, np.stack(learnt, axis=-1)], axis=-1))

    return scorer


def _quantiles(x: Array, shares: float | Array) -> Array:
    """Along the first axis. A sort is several times as fast as `np.quantile`."""
    return np.sort(x, axis=0)[np.asarray(shares * len(x), int)]


def _gaps(values: Array) -> Array:
    """Between the two means of each entry, in standard deviations."""
    return np.abs(np.diff(values.mean(axis=1), axis=0)[0]) / (values.std(axis=1).mean(0) + 1e-9)


def _summaries(sample: Runs) -> list[Array]:
    """What does not depend on an entry's place, for outputs that vary in length or mix kinds."""
    values, lengths = sample.values, sample.lengths
    held, real = np.arange(values.shape[-1]) < lengths[..., None], values != np.rint(values)
    last = np.take_along_axis(values, np.maximum(lengths - 1, 0)[..., None], axis=-1)[..., 0]
    first = np.where(values.any(axis=-1), (values != 0).argmax(axis=-1), lengths)
    least, most = (np.where(real, sign * values, -1e100).max(axis=-1) for sign in (-1, 1))
    zeros = (held & (values == 0)).sum(axis=-1)
    return [lengths, first, zeros, real.sum(axis=-1), last, values.sum(axis=-1), least, most]


def _directions(z: Array, shifts: list[Array]) -> Array:
    """Fisher's discriminants, as columns: for independent entries, and for correlated ones."""
    runs, width = z.shape[1:]
    residuals = (z - z.mean(axis=1, keepdims=True)).reshape(-1, width)
    spread = np.sqrt((residuals**2).mean(axis=0) + 1e-12)
    moves = np.transpose([np.diff(z.mean(axis=1), axis=0)[0], *shifts]) / spread[:, None]
    directions = [moves, spread[:, None]]
    if 1 < width <= min(4 * runs, _WIDEST_COVARIANCE):
        # Where entries share their noise, a direction with none of it gets the most weight.
        residuals /= spread
        correlations = residuals.T @ residuals / (2 * runs) + 1e-6 * np.eye(width)
        directions.append(np.linalg.solve(correlations, moves))
    return np.concatenate(directions, axis=1) / spread[:, None]


def _quadratic(z: Array) -> Callable[[Array], Array]:
    """The log likelihood ratio of two Gaussians, with whole covariances if the runs suffice."""
    runs, width = z.shape[1:]
    means = z.mean(axis=1)
    if width > min(_NARROW, runs // 8):
        weights = 1 / (z.var(axis=1) + 1e-12)
        linear = 2 * (means[1] * weights[1] - means[0] * weights[0])
        return lambda x: (x * x) @ (weights[0] - weights[1]) + x @ linear
    roots = []
    for side in z - means[:, None]:
        variances, axes = np.linalg.eigh(side.T @ side / runs)
        roots.append(axes / np.sqrt(np.maximum(variances, 0) + 1e-12 * (1 + variances[-1])))

    def ratio(x: Array) -> Array:
        first, second = ((x - mean) @ root for mean, root in zip(means, roots, strict=True))
        return np.vecdot(first, first) - np.vecdot(second, second)

    return ratio


def _additive(x: Array) -> Callable[[Array], Array]:
    """A sum of ramps in each column, by least squares. It needs fewer runs than a tree does."""
    knots = _quantiles(x.reshape(-1, x.shape[-1]), np.array([0.01, 0.1, 0.35, 0.65, 0.9, 0.99]))
    knot, column = np.nonzero(np.diff(knots, axis=0))
    low, high = knots[knot, column], knots[knot + 1, column]

    def ramps(x: Array) -> Array:
        return (np.clip(x[..., column], low, high) - low) / (high - low)

    basis = ramps(x)
    basis -= basis.mean(axis=(0, 1))
    gram = np.tensordot(basis, basis, ((0, 1), (0, 1))) + 30 * np.eye(len(low))
    weights = np.linalg.solve(gram, np.diff(basis.sum(axis=1), axis=0).T)
    return lambda x: (ramps(x) @ weights).round(9)


def _tree(x: Array) -> Callable[[Array], Array]:
    """The log likelihood ratio in each leaf of a decision tree, whose leaves are joint events.

    It splits by the symmetric Kullback-Leibler divergence, which a rare, lopsided leaf raises most.
    """
    runs, width = x.shape[1:]
    flat, side = x.reshape(-1, width), np.repeat([0, 1], runs)
    cuts, rows = _quantiles(flat, _TREE_CUTS), np.arange(2 * runs)
    count = len(cuts) + 1
    bins = np.stack([cuts[:, i].searchsorted(flat[:, i]) + i * count for i in range(width)], axis=1)

    def divergence(counts: Array) -> Array:
        return (counts[:, 1] - counts[:, 0]) * np.log((counts[:, 1] + 5) / (counts[:, 0] + 5))

    node, levels = np.zeros(2 * runs, np.intp), []
    for nodes in 2 ** np.arange(_TREE_DEPTH):
        cells = (2 * node + side)[:, None] * (width * count) + bins
        counts = np.bincount(cells.ravel(), minlength=2 * nodes * width * count)
        left = counts.reshape(nodes, 2, width, count).cumsum(axis=-1)
        left, whole = left[..., :-1], left[..., -1:]
        gains = (divergence(left) + divergence(whole - left) - divergence(whole)).reshape(nodes, -1)
        column, cut = np.divmod(gains.argmax(axis=1), len(cuts))
        threshold = np.where(gains.max(axis=1) > _LEAST_GAIN, cuts[cut, column], np.inf)
        node = 2 * node + (flat[rows, column[node]] > threshold[node])
        levels.append((column, threshold))
    leaves = _log_ratios(node.reshape(2, runs))

    def ratio(x: Array) -> Array:
        node = np.zeros((*x.shape[:-1], 1), np.intp)
        for column, threshold in levels:
            node = 2 * node + (np.take_along_axis(x, column[node], axis=-1) > threshold[node])
        return leaves(node[..., 0])

    return ratio


def _categories(width: int, entry: int) -> list[Callable[[Runs], Array]]:
    """Ways to sort outputs into kinds: by form, by exact value, and by an entry's fraction."""

    def exact(sample: Runs) -> Array:
        return fingerprints(sample.values[..., : min(width, 4 * _NARROW)]) ^ sample.forms

    def fraction(sample: Runs) -> Array:  # whole-numbered noise leaves it as it was
        # Zero if no run is that wide, as it is for a narrow run beside a wide one.
        return np.rint(sample.values[..., entry : entry + 1].sum(axis=-1) % 1 * 64) % 64

    return [lambda sample: sample.forms, exact, fraction]


def _log_ratios(keys: Array) -> Callable[[Array], Array]:
    """How much more often each key came on the second batch. Keys seen once count as one key."""
    known, counts = np.unique(keys, return_counts=True)
    known = known[counts > 1]
    if not len(known):
        return lambda new: np.zeros(new.shape)

    def index(new: Array) -> Array:
        places = known.searchsorted(new)
        return np.where(known.take(places, mode="clip") == new, places, len(known))

    first, second = (np.bincount(side, minlength=len(known) + 1) + 1 for side in index(keys))
    return lambda new: np.log(second / first)[index(new)]
