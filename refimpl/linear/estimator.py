"""What the estimators share: scikit-learn's face on a `Head`."""

import importlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from refimpl.container import Contents
from refimpl.dispatch import Array, known_backend, to_host, unsplit
from refimpl.embedding import Embedder
from refimpl.inputs import containers, labels, raw
from refimpl.inputs.batches import is_stream, raw_batches
from refimpl.inputs.encoding import Encoding, declarations
from refimpl.inputs.ids import require_aligned
from refimpl.linear.features import Features, require_declared
from refimpl.linear.head import Head


class LinearModel(BaseEstimator):
    """A regressor has a vector `coef_`, a scalar `intercept_` and a `link_`, and no `classes_`."""

    backend: str | None
    coef_: Array
    intercept_: Array
    link_: Array
    embedder: Any = None  # for pickles from before there was one
    embedder_: Embedder | None
    encoding_: Encoding | None
    _columns: dict[str, Any]
    _kind: ClassVar[str]
    """Its name in its file."""

    def predict(self, X: Any) -> Array:
        """Each row's likeliest class, or a regressor's value.

        Numbers come in the array type of `X`, and other classes in NumPy. With several labels a
        row, it is a matrix of zeros and ones.
        """
        return head_of(self).predict(X)

    def to_torch(self) -> Any:
        """A `torch.nn.Module` from rows to logits or values, with its own copy of the weights.

        After `torch.jit.script` or `torch.export.export`, it is saved and loaded without refimpl.
        A table comes as a matrix of its columns in order: numbers, with NaN for an empty cell, a
        declared word as its position in its list, and a vector or an embedded text as its entries.
        """
        head, features = head_of(self), None
        if head.encoding is not None:
            require_declared(head.encoding, "a torch module")
            features = Features.of(head.encoding)
        known_backend("torch")
        return importlib.import_module("refimpl_torch.head").as_module(head, features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_settings(self) -> object:
        raise NotImplementedError

    def _labels(self, y: Any, x: Array, first_row: int, given: Any) -> Array:
        """`given` is all of `y`, or this batch's, as the caller passed it."""
        return labels.targets(y, x, first_row)

    def _compared(self, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Array, Array, Array]]:
        """For `score`: each batch's predictions, labels and weights, on the host."""
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        head, weights = head_of(self), None
        if sample_weight is not None:
            weights = labels.on_host(unsplit(sample_weight))
        rows, total, X = 0, 0.0, X if head.embedder is None else raw.unmistakable(X)
        for first_row, batch in raw_batches(X, y):
            if batch.y is None:
                raise ValueError("score needs labels: pass y, or batches (x, y)")
            require_aligned(X=batch.x, y=batch.y)
            given = batch.y if y is None else y
            if (zeros := raw.stand_in(batch.x, head.embedder)) is not batch.x:
                self._labels(batch.y, zeros, first_row, given)
            found = to_host(head.predict(batch.x, first_row))
            x = batch.x if containers.is_foreign_array(batch.x) else found
            true = self._labels(batch.y, x, first_row, given)
            rows = first_row + len(true)
            own = np.ones(len(true))
            if weights is not None:
                own = weights[first_row:rows] if is_stream(X) else weights
                own = labels.column("sample_weight", own, x, first_row)
            total += float(own.sum())
            yield found, true, own
        if weights is not None and len(weights) != rows:
            raise labels.mismatch(rows, "sample_weight", len(weights))
        if not total:
            raise ValueError("X has no rows, or their weights sum to zero")

    def _adopt(
        self,
        classes: Array | None,
        layout: dict[str, Any],
        embedder: Embedder | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(layout, **({} if classes is None else {"classes_": classes}))
        self._columns, self.embedder_, self.encoding_ = {}, embedder, encoding


class LinearClassifier(ClassifierMixin, LinearModel):
    """The logits of a row x are `coef_ @ x + intercept_`, one for each of `classes_`."""

    classes_: Array
    multilabel_: bool

    def decision_function(self, X: Any) -> Array:
        """The logits; with two classes, the second's lead over the first, as in scikit-learn."""
        head = head_of(self)
        return head.lead(X) if head.is_binary else head.scores(X)

    def predict_proba(self, X: Any) -> Array:
        """Each row's probability of each of `classes_`."""
        return head_of(self).probabilities(X)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        return head_of(self).log_probabilities(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on these rows. It carries no noise, so it is not private for them.

        With several labels a row, all of them must be right, as in scikit-learn.
        """
        right = total = 0.0
        for found, true, weights in self._compared(X, y, sample_weight):
            right += float(weights @ (found == true).reshape(len(true), -1).all(axis=1))
            total += float(weights.sum())
        return right / total

    def _labels(self, y: Any, x: Array, first_row: int, given: Any) -> Array:
        if not is_multilabel(self):
            found = labels.column("y", y, x, first_row)
            labels.require_comparable(found, self.classes_)
            return found
        if len(columns := containers.column_names(given) or []) > 1:  # one of vectors names none
            labels.require_label_columns(columns, self.classes_)
        if (found := labels.labels(y, x, first_row)).shape[1:] != self.classes_.shape:
            raise ValueError(
                f"y must be a matrix with a column for each of {len(self.classes_)} labels"
            )
        return found


def head_of(model: LinearModel) -> Head:
    """The fitted model as it is now. It shares the model's arrays and columns."""
    if "coef_" not in (known := vars(model)):
        check_is_fitted(model, "coef_")
    coef, intercept, classes = model.coef_, model.intercept_, known.get("classes_")
    if classes is None:
        coef, intercept = coef[None, :], np.reshape(intercept, 1)
    names, report = known.get("feature_names_in_"), known.get("removal_report_")
    return Head(
        model._kind,
        coef,
        intercept,
        classes,
        known.get("multilabel_", False),
        None if names is None else names.tolist(),
        file_columns(model),
        model.backend,
        report is not None and report.guarantee.loss == "squared",
        known.get("link_"),
        known.get("embedder_"),
        known.get("encoding_"),
    )


def use_embedder(model: LinearModel, given: Any) -> None:
    """Have a loaded model embed with a copy of its own embedder's weights, or on another device."""
    model.embedder = model.embedder_ = raw.in_place_of(model.embedder_, given)


def is_multilabel(model: LinearModel) -> bool:
    return getattr(model, "multilabel_", False)


def file_columns(model: LinearModel) -> dict[str, Any]:
    """How the command line turned a file's columns into rows and labels. Update it in place."""
    columns: dict[str, Any] = model.__dict__.setdefault("_columns", {})
    return columns


def declared_columns(model: LinearModel) -> Any:
    """Its `columns`, or else those that it took from its start."""
    own = getattr(model, "columns", None)
    return vars(model).get("_declared") if own is None else own


def check_settings(model: LinearModel) -> None:
    """For a caller that wants a bad setting refused before it reads any rows."""
    model._check_settings()


def head_contents(model: LinearModel, settings: tuple[str, ...]) -> Contents:
    """The model's file, with these of its settings."""
    values = {name: np.asarray(getattr(model, name)).item() for name in settings}
    if declared := declarations(declared_columns(model)):
        values["declared"] = Encoding((*declared.values(),)).to_json()
    return head_of(model).contents(values)


def fill_head(
    model: LinearModel, contents: Contents, settings: tuple[str, ...], classes_public: bool = False
) -> None:
    """Give an unfitted model the head of a file, and these of its settings."""
    head, config = Head.read(contents), contents.sections["config"]
    model.set_params(**{name: config[name] for name in settings})
    model.coef_, model.intercept_ = head.coef, head.intercept
    if head.classes is None:
        model.coef_, model.intercept_, model.link_ = head.coef[0], head.intercept[0], head.link
    else:
        model.set_params(classes=config["classes"] if classes_public else None)
    width = head.width if head.encoding is None else len(head.encoding.columns)
    layout: dict[str, Any] = {"n_features_in_": width}
    if head.feature_names is not None:
        layout["feature_names_in_"] = np.array(head.feature_names, dtype=object)
    model._adopt(head.classes, layout, head.embedder, head.encoding)
    model.embedder = head.embedder
    if declared := Encoding.from_json(config.get("declared", [])).columns:
        model.set_params(columns={c.name: c.width or c.knots or [*c.categories] for c in declared})
    if head.encoding is not None and (texts := head.encoding.schema.texts):
        model.set_params(text=[*texts])
    file_columns(model).update(head.columns)
