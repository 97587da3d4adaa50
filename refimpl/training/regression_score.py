"""A regressor's `private_score`: its releases, and the figures that they give.

With e a row's error, and d its target less the model's prediction for an average row:

| release                       | a row adds                                    |
|-------------------------------|-----------------------------------------------|
| error sizes, target sizes     | 1 to the power of two of e², or of d²         |
| absolute errors               | (t, 1 − t), for t = |e|/cap                   |
| squared errors                | the same, for t = (e/cap)²                    |
| targets                       | the same, for t = (1 + d/cap)/2               |
| squared targets               | the same, for ((d − its noisy mean)/cap)²     |

No private figure can follow one wild value. So e and d are first clipped, each to a cap that lies
past the last size that stands out. Every term then has a norm of at most 1, and a person adds their
rows' mean. The mean of t is a share, whose interval `intervals.py` gives. R² comes from three such
means, each with a third of the chance to miss.
"""

import math
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from refimpl.algorithms.private_regression import standing_out
from refimpl.dispatch import Array
from refimpl.linear.head import Head
from refimpl.training.intervals import Count, share
from refimpl.training.report import Estimate, Release
from refimpl.training.score_tables import PERSON, Scoring
from refimpl_common import chunks

_UNKNOWN_R2 = Estimate(math.nan, -math.inf, 1.0, -math.inf, 1.0)
_OCTAVES = 512
_MARGIN = 1.3
"""Of a cap over the sizes that stand out, for the few past those that the noise hides."""


@dataclass(frozen=True)
class RegressionScore:
    """What `PrivateRegressor.private_score` found. All of it may be published.

    Attributes
    ----------
    r2
        The share of the target's variance that the model explains. In every figure each person
        counts once, so with groups a row has the weight 1 / (its person's rows).
    rmse, mae
        The root of the mean squared error, and the mean absolute error, in the target's units.
    largest_error
        An error counts as no more than this, which lies past all but a few people's. Likewise, a
        target that is far from all others counts less in R². With too few people to tell the
        errors' size, it is infinite, and the figures are NaN.
    confidence, epsilon, delta, unit, seeded, releases
        As in `PrivateScore`.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> X, noise = np.split(np.random.default_rng(0).normal(size=(9000, 4)), [3], axis=1)
    >>> y = 3 * X[:, 0] + noise[:, 0]
    >>> model = refimpl.PrivateRegressor().fit(X[::2], y[::2])
    >>> score = model.private_score(X[1::2], y[1::2], epsilon=1.0)
    >>> score.r2.high > 0.8, score.rmse.low < 1.5
    (True, True)
    """

    r2: Estimate
    rmse: Estimate
    mae: Estimate
    largest_error: float
    confidence: float
    epsilon: float
    delta: float
    unit: str
    seeded: bool
    releases: tuple[Release, ...] = field(repr=False)

    def __float__(self) -> float:
        return self.r2.value


def exact_errors(head: Head, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """y, e and d. No bit of a row's depends on another row, as it could in a matrix product."""
    assert head.link is not None
    (knots, values), size = head.link, chunks.block_rows(head.width, scale=1 / 4)
    with np.errstate(all="ignore"):
        sums = [np.cumsum(x[s] * head.coef, axis=1)[:, -1] for s in chunks.spans(len(x), size)]
        scores = np.clip(np.nan_to_num(np.concatenate(sums) + head.intercept), *knots[[0, -1]])
        at = np.searchsorted(knots[1:-1], scores)
        predicted = values[at] + (scores - knots[at]) * (np.diff(values) / np.diff(knots))[at]
        return y, y - predicted, y - values[len(values) // 2]


class ErrorScoring(Scoring):
    """Its outcomes are those of `exact_errors`."""

    def figures(self) -> dict[str, Any]:
        _, e, d, _ = self._outcomes
        reach, cap = self._cap("target sizes", d, 0.12), self._cap("error sizes", e, 0.2)
        if math.isinf(cap + reach):
            unknown = Estimate(math.nan, 0.0, math.inf, 0.0, math.inf)
            figures = {"r2": _UNKNOWN_R2, "rmse": unknown, "mae": unknown}
            return {**figures, "largest_error": math.inf}
        z, e = float(-ndtri(ndtr(-self._z) / 3)), np.clip(e, -cap, cap) / cap

        def ends(counts: tuple[Count, Count]) -> Array:
            return np.array(astuple(share(*counts, z)))

        means = (
            2 * ends(self._mean("targets", (1 + np.clip(d, -reach, reach) / reach) / 2, 0.08)) - 1
        )
        mean = float(np.nan_to_num(means[0]))
        d = np.clip(d - mean * reach, -reach, reach) / reach
        squares = ends(self._mean("squared targets", d * d, 0.35))
        absolute = self._mean("absolute errors", np.abs(e), 0.2)
        squared = self._mean("squared errors", e * e, 1.0)

        # The mean square passes the variance by the square of the noisy mean's error.
        squares[[1, 3]] -= np.max((means[1:].reshape(2, 2) - mean) ** 2, axis=1)
        errors, variances = ends(squared), np.maximum(squares, 0) * (reach / cap) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            r2 = 1 - errors[[0, 2, 1, 4, 3]] / variances
        r2 = np.where(np.isfinite(r2), r2, astuple(_UNKNOWN_R2))
        return {
            "r2": Estimate(*r2.tolist()),
            "rmse": Estimate(*(cap * math.sqrt(t) for t in astuple(self._share(*squared)))),
            "mae": Estimate(*(cap * t for t in astuple(self._share(*absolute)))),
            "largest_error": cap,
        }

    def _cap(self, name: str, values: Array, cost: float) -> float:
        half = _OCTAVES // 2
        squares = np.clip(np.abs(values), 2.0 ** (-half / 2), 2.0 ** (half / 2 - 1)) ** 2
        cells = np.frexp(squares)[1] + half - 1
        table = self._histogram(name, (cells,), (_OCTAVES,), cost)
        kept = np.flatnonzero(standing_out(table.cells, math.sqrt(table.variance)))
        return _MARGIN * 2.0 ** ((int(kept[-1]) + 1 - half) / 2) if len(kept) else math.inf

    def _mean(self, name: str, t: Array, cost: float) -> tuple[Count, Count]:
        """For t from 0 to 1."""
        parts, rows = np.rint(t * PERSON).astype(np.int64), np.arange(len(t))
        terms = np.tile(rows, 2), np.repeat([0, 1], len(t)), np.r_[parts, PERSON - parts]
        table = self._release(name, terms, (2,), PERSON, cost)
        return table[0], table[1]
