"""Linear algebra on noisy releases, with the same bits on any number of threads."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import scipy.linalg

from refimpl.dispatch import Array
from refimpl_common.threads import Threads, one_thread


def _on_one_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    def body(*args: Any) -> Any:
        with one_thread():
            return function(*args)

    return body


def solve_ridge(matrices: Array, vectors: Array, ridge: float) -> Array:
    """By Cholesky, a matrix to a thread."""

    def solve(matrix: Array, vector: Array) -> Array:
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += ridge
        try:
            factor = scipy.linalg.cho_factor(shifted.T, True, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:  # the noise has outweighed the ridge, against long odds
            return np.linalg.solve(matrix + ridge * np.eye(len(matrix), dtype=matrix.dtype), vector)
        return scipy.linalg.cho_solve(factor, vector, check_finite=False)

    with closing(Threads()) as threads, one_thread():
        return np.stack([*threads.map(solve, zip(matrices, vectors, strict=True))])


KERNELS: dict[str, Callable[..., Any]] = {
    "eigh": _on_one_thread(lambda matrix: scipy.linalg.eigh(matrix, driver="evd")),
    "product": _on_one_thread(np.matmul),
    "solve_ridge": solve_ridge,
}
