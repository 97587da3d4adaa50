"""The algorithms, as pure functions on arrays. Each file starts with its releases."""

from refimpl.algorithms import (
    adam,
    feature_covariance,
    least_squares,
    newton_sanitizer,
    private_descent,
)

METHODS = {
    "auto": private_descent.fit,
    "newton": newton_sanitizer.fit,
    "least_squares": least_squares.fit,
    "feature_covariance": feature_covariance.fit,
    "adam": adam.fit,
}
ONE_VS_REST = ("newton", "least_squares")
"""They need one label a row, and treat each class alike."""
