"""`PrivateClassifier`: checks its input, pays the budget, and runs a method."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from refimpl import checks, container
from refimpl.accounting import Budget, calibrate_mu, gaussian_epsilon
from refimpl.dispatch import backend_of, choose_backend, give_back, load_backend
from refimpl.mechanisms.noise import key_on_stream, require_eager
from refimpl.training import inputs, record
from refimpl.training.accountant import Accountant
from refimpl.training.head import LinearClassifier, result_dtype
from refimpl.training.pipeline import METHODS, train
from refimpl.training.report import PrivacyReport
from refimpl.training.rows import Rows


class PrivacyLeakWarning(UserWarning):
    """Something was read from the private rows that the guarantee does not cover."""


class PrivateClassifier(LinearClassifier):
    """A linear classifier on embeddings, trained under (epsilon, delta)-differential privacy.

    Neighbouring data sets differ by adding or removing one row, or one group's rows. The class
    list, the width and these arguments are public; the number of rows is not. Only a row's
    direction counts: it is scaled to unit norm in training and in prediction.

    Parameters
    ----------
    epsilon, delta
        The guarantee of one fit.
    classes
        Every possible label. Without it the labels are read from `y`, which leaks, and warns.
    method
        "auto", "newton", "least_squares", "feature_covariance" or "adam".
    budget
        A `Budget` that pays for each fit, or refuses it.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    backend
        "numpy", "torch" or "jax". By default the type of `X` decides.
    steps
        The number of descent or Newton steps, in place of the method's own choice.
    progress
        Show a progress bar on long fits.

    Attributes
    ----------
    coef_, intercept_
        Of shapes (classes, width) and (classes,), in the array type, dtype and device of `X`.
    classes_
        The sorted labels, as a NumPy array.
    privacy_report_
        The guarantee, and every release behind it.
    """

    privacy_report_: PrivacyReport
    _unit_rows = True

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        *,
        classes: Any = None,
        method: str = "auto",
        budget: Budget | None = None,
        random_state: int | None = None,
        backend: str | None = None,
        steps: int | None = None,
        progress: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.classes = classes
        self.method = method
        self.budget = budget
        self.random_state = random_state
        self.backend = backend
        self.steps = steps
        self.progress = progress

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on rows `X` with labels `y`. Rows that share a value of `groups` are one person's.

        If this raises on bad input, no budget is spent and the estimator is as it was.
        """
        self._check_settings()
        require_eager()
        with self._accountant() as accountant:
            x, y, layout = self._training_data(X, y)
            classes = self._classes(y)
            labels = inputs.class_indices(y, classes)
            weights = inputs.row_weights(groups, x)

            backend = choose_backend(x, self.backend)
            with backend.full_precision(), backend_of(x).full_precision():
                head = train(
                    Rows(x, labels, weights, len(classes), backend),
                    accountant,
                    self.method,
                    steps=self.steps,
                    progress=self.progress,
                )
                self.coef_, self.intercept_ = (give_back(a, x, result_dtype(x)) for a in head)

        self._adopt(classes, layout)
        self.privacy_report_ = PrivacyReport(
            epsilon=gaussian_epsilon(accountant.mu, self.delta),
            delta=float(self.delta),
            mu=accountant.mu,
            method=self.method,
            unit="row" if groups is None else "group",
            seeded=self.random_state is not None,
            classes_public=self.classes is not None,
            releases=tuple(accountant.releases),
        )
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds no seed and no budget."""
        check_is_fitted(self)
        container.write(path, record.from_model(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backend: str | None = None) -> Self:
        """Open a saved model. Its weights are NumPy arrays, and it predicts on any array type."""
        return record.into_model(cls(backend=backend), container.read(path))

    def _check_settings(self) -> None:
        checks.positive("epsilon", self.epsilon)
        checks.probability("delta", self.delta)
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if self.steps is not None:
            checks.integer("steps", self.steps, minimum=1)
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise TypeError(f"budget must be a refimpl.Budget, not {self.budget!r}")
        if self.backend is not None:
            load_backend(self.backend)

    def _classes(self, y: Any) -> Any:
        if self.classes is not None:
            return inputs.class_list(self.classes)
        classes = inputs.classes_in(y)
        warnings.warn(
            "the class list was read from the private labels, which leaks which labels occur; "
            "pass the public list as classes",
            PrivacyLeakWarning,
            stacklevel=3,
        )
        return classes

    @contextmanager
    def _accountant(self) -> Iterator[Accountant]:
        """Reserve the whole cost first. It comes back only if nothing was released."""
        mu = calibrate_mu(self.epsilon, self.delta)
        budget = Budget(self.epsilon, self.delta) if self.budget is None else self.budget
        reservation = budget._reserve(mu)
        accountant = Accountant(mu, key_on_stream(self.random_state, reservation.stream))
        try:
            yield accountant
        finally:
            if not accountant.releases:
                budget._refund(reservation)
