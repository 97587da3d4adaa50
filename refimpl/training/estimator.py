"""`PrivateClassifier`: the scikit-learn face of a private fit."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from sklearn.utils.validation import check_is_fitted

from refimpl import checks, container
from refimpl.accounting import Budget, calibrate_mu, gaussian_epsilon
from refimpl.accounting.budget import check_unit
from refimpl.accounting.caveats import is_large, warn_of_large_delta
from refimpl.algorithms import METHODS
from refimpl.algorithms.private_descent import TRUST
from refimpl.data import inputs
from refimpl.data.class_weights import by_label
from refimpl.dispatch import load_backend
from refimpl.linear.head import LinearClassifier
from refimpl.mechanisms.keys import require_eager
from refimpl.training import record
from refimpl.training.evaluation import PrivateScoreMixin
from refimpl.training.job import Folder, PrivateFit
from refimpl.training.public import PublicExamples
from refimpl.training.report import PrivacyReport
from refimpl.training.terms import check_budget, payer


class PrivateClassifier(PrivateScoreMixin, LinearClassifier):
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
    unit
        "group" makes `fit` refuse to run without `groups`, and "row" with them. By default
        either runs, and the report says which it was.
    method
        "auto", "newton", "least_squares", "feature_covariance" or "adam".
    budget
        A `Budget` that pays for each fit, or refuses it.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    backend
        "numpy", "torch" or "jax". By default the type of `X` decides. On a CPU all three run the
        same compiled kernels.
    steps
        The number of descent or Newton steps, in place of the method's own choice.
    class_weight
        "balanced", or a dict of public weights by label. A class's predicted odds are multiplied
        by its weight, which "balanced" takes from noisy counts. Either warns of classes that are
        too small to learn.
    progress
        Show a progress bar on long fits.

    Attributes
    ----------
    coef_, intercept_
        Of shapes (classes, width) and (classes,), in the array type, dtype and device of `X`.
    classes_
        The sorted labels, as a NumPy array. With several labels a row, the names of the columns.
    multilabel_
        Whether it was fitted with several labels a row.
    privacy_report_
        The guarantee, and every release behind it.

    Examples
    --------
    >>> import refimpl
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = refimpl.PrivateClassifier(epsilon=3.0, delta=1e-5, classes=range(10)).fit(X, y)
    >>> model.score(X, y) > 0.85, model.privacy_report_.unit
    (True, 'row')
    """

    privacy_report_: PrivacyReport
    unit: str | None = None  # an earlier release's pickle has none
    class_weight: Any = None
    _unit_rows = True
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        *,
        classes: Any = None,
        unit: str | None = None,
        method: str = "auto",
        budget: Budget | None = None,
        random_state: int | None = None,
        backend: str | None = None,
        steps: int | None = None,
        class_weight: Any = None,
        progress: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.classes = classes
        self.unit = unit
        self.method = method
        self.budget = budget
        self.random_state = random_state
        self.backend = backend
        self.steps = steps
        self.class_weight = class_weight
        self.progress = progress

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        public: tuple[Any, Any] | None = None,
        checkpoint: Folder = None,
        scratch: Folder = None,
        distributed: str | None = None,
    ) -> Self:
        """Train on rows `X` with labels `y`, and return the estimator.

        If this raises on bad input, no budget is spent and the estimator is as it was.

        Parameters
        ----------
        X
            A matrix, which may be sparse, a memory map or a sharded `jax.Array`, or a column of
            vectors. Or batches `(x, y)` or `(x, y, groups)`, from an iterable or from a function
            that returns one: every pass must give the same rows in the same order.
        y
            A label for each row, unless the batches bring them. Or a matrix of zeros and ones with
            a column for each of `classes`, in their given order, for several labels a row.
        groups
            A person's id for each row. The guarantee then covers all of a person's rows together.
        public
            `(X, y)`: examples that need no privacy, such as each class's embedded name. They may
            cover only some classes. The model can reveal them. Only the method "auto" takes them.
        checkpoint
            A folder that records each release. The same call goes on from it after an
            interruption. It holds a hash of the rows, so keep it as private as they are.
        scratch
            A folder for nameless copies of batched rows, so that `X` is read only once.
        distributed
            "torch" or "jax": every worker of that engine makes this call, with its own rows.
        """
        self._check_settings()
        if distributed not in (None, "torch", "jax"):
            raise ValueError(f"distributed must be 'torch' or 'jax', not {distributed!r}")
        require_eager()
        if public is not None and self.method != "auto":
            raise ValueError(f"public examples need the method 'auto', not {self.method!r}")
        examples = None if public is None else PublicExamples.of(public)
        if public is not None and public[0] is X:
            raise ValueError("public holds the private rows X, which the model would reveal")
        weights = self.class_weight
        if isinstance(weights, Mapping):
            weights = repr(
                sorted(
                    (str(k), checks.positive("a class's weight", v))
                    for k, v in by_label(weights).items()
                )
            )
        mu = calibrate_mu(self.epsilon, self.delta)
        outcome = PrivateFit(
            mu=mu,
            settings={
                "epsilon": float(self.epsilon),
                "delta": float(self.delta),
                "method": self.method,
                "steps": None if self.steps is None else int(self.steps),
                "seeded": self.random_state is not None,
                "classes_public": self.classes is not None,
                "class_weight": weights,
                "public_examples": None if examples is None else examples.digest(),
            },
            budget=payer(self.budget, self.epsilon, self.delta),
            classes=None if self.classes is None else inputs.class_list(self.classes),
            unit=self.unit,
            seed=None if self.random_state is None else int(self.random_state),
            backend=self.backend,
            progress=self.progress,
            checkpoint=checkpoint,
            scratch=scratch,
            distributed=distributed,
            public=examples,
            class_weight=self.class_weight,
            given_classes=self.classes,
        ).run(X, y, groups)

        self.coef_, self.intercept_ = outcome.coef, outcome.intercept
        self._adopt(outcome.classes, outcome.layout)
        self.multilabel_ = outcome.multilabel
        used = any(r.name == TRUST for r in outcome.releases)
        self.privacy_report_ = PrivacyReport(
            epsilon=gaussian_epsilon(mu, self.delta),
            delta=float(self.delta),
            mu=mu,
            method=self.method,
            unit=outcome.unit,
            seeded=self.random_state is not None,
            classes_public=self.classes is not None,
            releases=outcome.releases,
            public_examples=len(examples.y) if examples is not None and used else 0,
            backend=outcome.backend,
        )
        _warn_of_small_classes(outcome.too_small, float(self.epsilon))
        if self.delta * outcome.fewest_people >= 1 and not is_large(self.delta):
            warn_of_large_delta(self.delta, stacklevel=2)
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
        check_unit(self.unit)
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if not isinstance(self.class_weight, Mapping | None) and not (
            isinstance(self.class_weight, str) and self.class_weight == "balanced"
        ):
            raise ValueError(
                f"class_weight must be 'balanced', a dict or None, not {self.class_weight!r}"
            )
        if self.steps is not None:
            checks.integer("steps", self.steps, minimum=1)
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        check_budget(self.budget)
        if self.backend is not None:
            load_backend(self.backend)


def _warn_of_small_classes(labels: list[object], epsilon: float) -> None:
    if labels:
        more = f" and {len(labels) - 20} more" if len(labels) > 20 else ""
        warnings.warn(
            f"by their noisy counts, these classes are too small to learn well at epsilon = "
            f"{epsilon:g}: {', '.join(map(repr, labels[:20]))}{more}. Give public examples of "
            "them, merge them, or raise epsilon",
            stacklevel=3,
        )
