"""Wide sparse rows for the solver, in time and memory that follow their non-zeros."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from refimpl.algorithms.descent_to_delete import LabelledRows, Objective
from refimpl.dispatch import Array, Backend
from refimpl.inputs.sparse import is_wide
from refimpl_common.chunks import block_rows, spans

_MOST_FILLED = 1 / 16  # beyond this, dense products are as fast


class SparseRows(LabelledRows):
    """`x` is a CSR matrix."""

    def cast(self, dtype: Any) -> "SparseRows":
        return SparseRows(self.x.astype(dtype, copy=False), self.labels)

    def logits(self, w: Array) -> Array:
        return np.ascontiguousarray((self.x @ w.T).T)

    def pull_back(self, residuals: Array) -> Array:
        return np.ascontiguousarray((self.x.T @ residuals.T).T)

    def squares(self) -> Array:
        return self.x.power(2).sum(axis=1)


def pays(x: Array, backend: Backend) -> bool:
    return is_wide(x) and backend.name == "numpy" and x.nnz < _MOST_FILLED * np.prod(x.shape)


def parts_of(x: Array, labels: Array, classes: int) -> tuple[list[SparseRows], Array]:
    """The rows and a column of ones, without the columns that are empty; a mask of the others."""
    columns = np.append(np.bincount(x.indices, minlength=x.shape[1]) > 0, True)
    x = hstack([x, csr_array(np.ones((len(labels), 1), x.dtype))], "csr")[:, columns]
    size = block_rows(classes, least=x.shape[1])  # since each part's gradient is dense
    return [SparseRows(x[s], labels[s].copy()) for s in spans(len(labels), size)], columns


def widened(w: Array, columns: Array) -> Array:
    """With zeros outside the mask of `columns`, if there is one."""
    if columns is None:
        return w
    whole = np.zeros((len(w), len(columns)))
    whole[:, columns] = w
    return whole


def needed(x: Array, classes: int) -> int:
    """The bytes of a solve, and of publishing its weights."""
    (rows, width), used = x.shape, min(x.shape[1], x.nnz)
    logits = min(rows, block_rows(classes, least=used))
    return int(64 * x.nnz + 300 * rows + classes * (48 * width + 60 * used + 80 * logits))


def without_rows(x: Array, positions: Array) -> Array:
    """A copy, in which these rows have no entries."""
    counts, stays = np.diff(x.indptr), np.ones(x.shape[0], bool)
    stays[positions] = False
    kept, starts = np.repeat(stays, counts), np.append(0, np.cumsum(counts * stays))
    return csr_array((x.data[kept], x.indices[kept], starts.astype(x.indptr.dtype)), x.shape)


def diagonal_inverse(
    objective: Objective, probabilities: Iterator[Array]
) -> Callable[[Array], Array]:
    """Of each class's own block of the Hessian: its diagonal, once the columns are centred."""
    squares: Array = 0
    sums: Array = 0
    for part in objective.parts:
        if objective.loss == "logistic":
            curvature = (p := next(probabilities)) * (1 - p)
        else:
            curvature = np.ones((1, len(part.labels)), part.x.dtype)
        curvature = objective.weighted(part, curvature) / objective.count
        sums = sums + part.pull_back(curvature)
        squares = squares + SparseRows(part.x.power(2), None).pull_back(curvature)
    l2_reg, is_softmax = objective.l2_reg, objective.loss == "logistic"
    bias = sums[:, -1:] + l2_reg
    means = sums / bias
    scales = 1 / (np.maximum(squares - sums * means, 1e-6 * squares) + l2_reg)
    means[:, -1], scales[:, -1:] = 0, 1 / bias

    def inverse(gradient: Array) -> Array:
        # Moving all classes alike changes no probability, so the curvature that way is exactly λ.
        common = gradient.mean(axis=0) if is_softmax else 0
        step = gradient - common
        step -= means * step[:, -1:]
        step *= scales
        step[:, -1] -= np.vecdot(step, means)
        if is_softmax:
            step += common / l2_reg - step.mean(axis=0)
        return step

    return inverse
