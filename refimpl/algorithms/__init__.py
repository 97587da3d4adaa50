"""The algorithms, as pure functions on arrays. Each file starts with its releases."""

from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.algorithms import (
    adam,
    feature_covariance,
    least_squares,
    newton_sanitizer,
    private_regression,
)
from refimpl.algorithms.private_descent import Head, fit

METHODS: dict[str, Callable[..., Head]] = {
    "auto": fit,
    "newton": newton_sanitizer.fit,
    "least_squares": partial(fit, method=least_squares.solve),
    "feature_covariance": partial(fit, method=feature_covariance.descend),
    "adam": partial(fit, method=adam.descend),
}
REGRESSION = "regression"
ALGORITHMS: dict[str, Callable[..., Any]] = {**METHODS, REGRESSION: private_regression.fit}
ONE_VS_REST = ("newton", "least_squares")
"""They need one label a row, and treat each class alike."""
