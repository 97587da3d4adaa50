"""`PrivateRegressor`: the scikit-learn face of a private fit to a numeric target."""

import os
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from refimpl import container
from refimpl.accounting import Budget
from refimpl.accounting.charges import noting_charges
from refimpl.dispatch import Array, to_host
from refimpl.inputs.batches import Batch
from refimpl.linear.estimator import fill_head, head_of
from refimpl.mechanisms.releases import Accountant
from refimpl.training.estimator import PrivateModel
from refimpl.training.evaluation import Terms, evaluate
from refimpl.training.fit import Folder
from refimpl.training.regression_score import ErrorScoring, RegressionScore, exact_errors
from refimpl.training.score_tables import Outcomes

_SAVED_SETTINGS = ("epsilon", "delta", "unit")


class PrivateRegressor(RegressorMixin, PrivateModel):
    """Predicts a number from a table or a vector, under (epsilon, delta)-differential privacy.

    It needs no bounds on `X` or `y`, and no tuning. The model is a linear score, and a rising link
    from that score to the target's mean. A vector's length counts. With too few rows for its
    epsilon, the model falls back towards a constant.

    Parameters
    ----------
    epsilon, delta, unit, budget, random_state, backend, progress, columns, text, embedder
        As for `PrivateClassifier`.

    Attributes
    ----------
    coef_, intercept_
        Of the score, which is in the target's units and is near 0 for an average row. Like `link_`,
        they are NumPy's float64, since a target may be far from zero.
    link_
        Scores in its first line, and their predictions in the second. `np.interp` joins them.
    privacy_report_
        The guarantee, and every release behind it.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> X = np.random.default_rng(0).normal(size=(5000, 3))
    >>> model = refimpl.PrivateRegressor(epsilon=1.0).fit(X, 2000 + 30 * X[:, 0])
    >>> model.score(X, 2000 + 30 * X[:, 0]) > 0.9
    True
    """

    _kind = "PrivateRegressor"

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float | None = None,
        *,
        unit: str | None = None,
        budget: Budget | None = None,
        random_state: int | None = None,
        backend: str | None = None,
        progress: bool = False,
        columns: Any = None,
        text: Any = None,
        embedder: Any = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.unit = unit
        self.budget = budget
        self.random_state = random_state
        self.backend = backend
        self.progress = progress
        self.columns = columns
        self.text = text
        self.embedder = embedder

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        start: Self | None = None,
        checkpoint: Folder = None,
        scratch: Folder = None,
        distributed: str | None = None,
    ) -> Self:
        """Train on rows `X` with a number in `y` for each, and return the estimator.

        The other arguments are those of `PrivateClassifier.fit`. If this raises on bad input, such
        as a missing target, no budget is spent and the estimator is as it was.
        """
        settings, given = self._check_settings(start), Batch(X, y, groups)
        with noting_charges():
            self.link_ = self._fit(settings, given, None, checkpoint, scratch, distributed).link
            if not self.coef_.any():
                warnings.warn(
                    f"by their noisy count, these people are too few to learn from at epsilon = "
                    f"{float(self.epsilon):g}, so the model predicts a constant. Give it more "
                    "people or fewer columns, or raise epsilon",
                    stacklevel=2,
                )
        return self

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² on these rows. It carries no noise, so it is not private for them."""
        from sklearn.metrics import r2_score  # which is slow to load

        parts = zip(*self._compared(X, y, sample_weight), strict=True)
        found, true, weights = map(np.concatenate, parts)
        return float(r2_score(true, np.float64(found), sample_weight=weights))

    def private_score(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        epsilon: float,
        delta: float | None = None,
        unit: str | None = None,
        budget: Budget | None = None,
        confidence: float = 0.95,
        random_state: int | None = None,
    ) -> RegressionScore:
        """R² and the errors' size on private rows, under (epsilon, delta)-privacy for them.

        The arguments are those of `PrivateClassifier.private_score`.
        """
        head, terms = head_of(self), Terms(epsilon, delta, unit, budget, confidence, random_state)

        def judge(batch: Batch, first_row: int) -> tuple[Array, ...]:
            return exact_errors(head, to_host(batch.x), batch.y)

        def figures(outcomes: Outcomes, accountant: Accountant, z: float) -> dict[str, Any]:
            return ErrorScoring(outcomes, [], accountant, z).figures()

        with noting_charges():
            return RegressionScore(**evaluate(self, Batch(X, y, groups), terms, judge, figures))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds no seed and no budget."""
        container.write(path, self._contents(_SAVED_SETTINGS))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # on the 200 rows of scikit-learn's checks
        return tags

    def _fill(self, contents: container.Contents) -> None:
        fill_head(self, contents, _SAVED_SETTINGS)
