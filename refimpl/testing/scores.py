"""Scores that tell two data sets' releases apart. A poor one lowers an audit's bound, no more."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj
from sklearn.covariance import ledoit_wolf

from refimpl.dispatch import Array, to_host

_WIDEST_COVARIANCE = 1000


def flatten(release: Any) -> Array:
    """A release's numbers, as one float64 vector."""
    if isinstance(release, Mapping):
        release = [release[key] for key in sorted(release, key=repr)]
    if isinstance(release, tuple | list):
        return np.concatenate([np.empty(0), *map(flatten, release)])
    if not isinstance(release, numbers.Real | np.ndarray | np.generic):
        if not is_array_api_obj(release):
            raise TypeError(
                f"a release must hold numbers or arrays, not a {type(release).__name__}; "
                "return its weights, or pass score="
            )
        release = to_host(release)
    values = np.array(release, dtype=np.float64).ravel()
    if not np.isfinite(values).all():
        raise ValueError("a release holds a NaN or an infinity; pass score= to give it a value")
    return values


def learn_scores(releases: Array) -> Callable[[Array], Array]:
    """From (2, runs, size) releases, a function from (n, size) releases to (n, scores).

    The scores are log likelihood ratios of Gaussians: with a shared covariance, with shared
    variances, and with each data set's own variances.
    """
    means, variances = releases.mean(axis=1), releases.var(axis=1)
    centre, shift = means.mean(axis=0), means[1] - means[0]
    # An entry without noise gives the data set away, and must not divide by zero.
    variances += 1e-12 * (shift**2 + variances.max(axis=0)) + 1e-300
    spread = np.sqrt(variances.mean(axis=0))
    directions = [shift / spread]
    if 1 < len(shift) <= _WIDEST_COVARIANCE:
        residuals = ((releases - means[:, None]) / spread).reshape(-1, len(shift))
        covariance = ledoit_wolf(residuals, assume_centered=True)[0] + 1e-9 * np.eye(len(shift))
        directions.append(np.linalg.solve(covariance, shift / spread))
    linear = np.transpose(directions / spread)

    def scores(x: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            distances = ((x[:, None] - means) ** 2 / variances).sum(axis=-1)
            found = np.column_stack([(x - centre) @ linear, distances[:, 0] - distances[:, 1]])
        return np.nan_to_num(found)

    return scores
