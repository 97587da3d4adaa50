"""Fitting a `PrivateClassifier` on a removable model's rows, with the ids as its groups.

That class lies above this folder, so it is known here by its settings alone.
"""

from typing import Any

from sklearn.base import clone

from refimpl.linear.head import file_columns
from refimpl.removal.certificate import weights_hash
from refimpl.removal.ledger import Ledger, private_models
from refimpl.removal.private_models import PrivateModel
from refimpl.removal.retained import Retained


def prepared(estimator: Any, model: Any, ledger: Ledger) -> Any:
    """A clone, so that nobody holds the fitted model before the ledger does."""
    if isinstance(estimator, type) or not all(hasattr(estimator, n) for n in ("budget", "unit")):
        raise TypeError(f"the estimator must be a PrivateClassifier, not {estimator!r:.80}")
    if estimator.budget is None and any(earlier.budgeted for earlier in private_models(ledger)):
        raise ValueError(
            "earlier private models of this store were paid from a budget, which would not know "
            "of this one; name the budget, with --budget or budget="
        )
    private = clone(estimator)
    if private.classes is None and model.removal_report_.classes_public:
        private.classes = model.classes_
    return private


def fit(private: Any, model: Any, retained: Retained, public: Any) -> None:
    rows = retained.compact()
    by_row = private.unit == "row"
    if by_row and len(set(rows.ids)) < len(rows.ids):
        raise ValueError("an id has several rows, so the unit 'row' would not protect it")
    private.fit(rows.x, model.classes_[rows.labels], None if by_row else rows.ids, public=public)
    if hasattr(model, "feature_names_in_"):
        private.feature_names_in_ = model.feature_names_in_
    columns = file_columns(model).items()
    file_columns(private).update({"group" if role == "id" else role: n for role, n in columns})


def record_of(private: Any, number: int, time: str) -> PrivateModel:
    report = private.privacy_report_
    return PrivateModel(
        number=number,
        time=time,
        weights_sha256=private_hash(private),
        epsilon=report.epsilon,
        delta=report.delta,
        mu=report.mu,
        seeded=report.seeded,
        classes_public=report.classes_public,
        budgeted=private.budget is not None,
    )


def private_hash(private: Any) -> str:
    """It needs no salt, since the weights are private."""
    return weights_hash(private.classes_.tolist(), (private.coef_, private.intercept_))
