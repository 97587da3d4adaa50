"""Spherical k-means on public rows of unit norm."""

import numpy as np
from scipy.sparse import csr_array

from refimpl.dispatch import Array
from refimpl.encoder.chunks import rows_at_a_time
from refimpl.encoder.codebook.nearest import top_columns

_NEIGHBOURS = 10
_SEED_POOL, _SEED_TRIALS = 4096, 8
_MOST_ROUNDS, _SETTLED = 20, 0.005


class Clustering:
    """Clusters one set of rows into any number of cells. The rows must be in a random order.

    Each row is first averaged with its nearest neighbours. That takes out what is peculiar to one
    text, so that cells follow topics more than wording.
    """

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self._neighbours = nearest(rows, rows, min(_NEIGHBOURS + 1, len(rows)))
        self._seeds = _spread_out(rows[:_SEED_POOL], len(rows))

    def cells(self, size: int) -> Array:
        """Each row's cell, from 0. None is empty."""
        count = len(self._rows)
        if size == count:
            return np.arange(count)
        # To average over more rows than a cell holds would blur the cells.
        neighbours = self._neighbours[:, : count // size]
        smooth = unit(sum(self._rows[column] for column in neighbours.T))
        centres, cells = smooth[self._seeds[:size]], np.full(count, -1)
        for _ in range(_MOST_ROUNDS):
            cells, before = _assign(smooth, centres), cells
            if np.mean(cells != before) <= _SETTLED:
                break
            centres = unit(cell_sums(smooth, cells))
        return cells


def unit(rows: Array) -> Array:
    """In float32. A zero row stays zero."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    scaled = (rows / np.where(largest > 0, largest, 1)).astype(np.float32, copy=False)
    return scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1)


def cell_sums(rows: Array, cells: Array) -> Array:
    return csr_array((np.ones(len(rows), rows.dtype), (cells, np.arange(len(rows))))) @ rows


def nearest(rows: Array, others: Array, k: int) -> Array:
    step = rows_at_a_time(len(others), accelerated=False)
    blocks = (rows[start : start + step] for start in range(0, len(rows), step))
    return np.concatenate([top_columns(block @ others.T, k) for block in blocks])


def _assign(rows: Array, centres: Array) -> Array:
    """An empty cell takes the row that fits its own cell worst."""
    cells = nearest(rows, centres, 1)[:, 0]
    counts = np.bincount(cells, minlength=len(centres))
    if counts.all():
        return cells
    worst_first = iter(np.argsort(np.vecdot(rows, centres[cells]), kind="stable"))
    for empty in np.flatnonzero(counts == 0):
        row = next(row for row in worst_first if counts[cells[row]] > 1)
        counts[cells[row]] -= 1
        cells[row] = empty
    return cells


def _spread_out(pool: Array, count: int) -> Array:
    """An order of `count` rows: half of the pool by greedy k-means++, and then all the others."""
    distances = np.maximum(1 - pool @ pool.T, 0)
    np.fill_diagonal(distances, 0)
    rng, chosen, gaps = np.random.default_rng(0), [0], distances[0]
    while len(chosen) < len(pool) // 2 and gaps.any():
        weights = gaps.astype(np.float64)
        trials = rng.choice(len(pool), _SEED_TRIALS, p=weights / weights.sum())
        outcomes = np.minimum(distances[trials], gaps)
        best = outcomes.sum(axis=1).argmin()
        chosen.append(trials[best])
        gaps = outcomes[best]
    return np.concatenate([chosen, np.setdiff1d(np.arange(count), chosen)])
