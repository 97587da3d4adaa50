"""Prediction with a linear head in any array type."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from array_api_compat import array_namespace
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from refimpl.dispatch import (
    Array,
    backend_of,
    choose_backend,
    constant,
    give_back,
    load_backend,
    to_host,
)
from refimpl.training import inputs
from refimpl.training.rows import block_size, read_rows, read_unit_rows
from refimpl.training.softmax import softmax


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """The logits of a row x are `coef_ @ x + intercept_`, one for each of `classes_`."""

    backend: str | None
    classes_: Array
    coef_: Array
    intercept_: Array
    _columns: dict[str, str]
    """How the command line turned a file's columns into rows and labels, if it did."""
    _unit_rows: ClassVar[bool] = False
    """Whether x is first scaled to unit norm."""

    def decision_function(self, X: Any) -> Array:
        """The logits; with two classes, the second's lead over the first, as in scikit-learn."""
        if len(getattr(self, "classes_", ())) == 2:
            return self._scores(X, lambda logits: logits[:, 1] - logits[:, 0])
        return self._scores(X, lambda logits: logits)

    def predict_proba(self, X: Any) -> Array:
        """Each row's probability of each of `classes_`."""
        return self._scores(X, softmax)

    def predict(self, X: Any) -> Array:
        """Each row's likeliest class, in the array type of `X` for integers, else in NumPy."""
        X = self._features(X)
        labels = self._labels(X)
        xp = array_namespace(X)
        # Strings fit in no other library, and JAX narrows int64 silently.
        small_integers = labels.dtype.kind in "iu" and max(map(abs, self.classes_.tolist())) < 2**31
        if backend_of(X).name == "numpy" or not small_integers:
            return labels
        return constant(labels.astype(np.int32), X, xp.asarray(0).dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on these rows. It carries no noise, so it is not private for them."""
        X = self._features(X)
        y = inputs.column("y", y, X)
        inputs.require_comparable(y, self.classes_)
        weights = (
            None if sample_weight is None else inputs.column("sample_weight", sample_weight, X)
        )
        return float(np.average(self._labels(X) == y, weights=weights))

    def to_torch(self) -> Any:
        """A `torch.nn.Module` from raw rows to logits, with its own copy of the weights."""
        check_is_fitted(self)
        load_backend("torch")
        from refimpl_torch.head import as_module

        return as_module(self.coef_, self.intercept_, self._unit_rows)

    def _training_data(self, X: Any, y: Any) -> tuple[Array, Array, dict[str, Any]]:
        """Checked rows and labels, and the attributes to `_adopt` once the fit has succeeded."""
        x = inputs.features(X)
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        stand_in = BaseEstimator()
        validate_data(stand_in, X if hasattr(X, "columns") else x, skip_check_array=True)
        return x, inputs.column("y", y, x), vars(stand_in)

    def _adopt(self, classes: Array, layout: dict[str, Any]) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(layout)
        self.classes_ = classes
        self._columns = {}

    def _features(self, X: Any) -> Array:
        check_is_fitted(self)
        checked = inputs.features(X)
        validate_data(
            self, X if hasattr(X, "columns") else checked, reset=False, skip_check_array=True
        )
        return checked

    def _labels(self, X: Array) -> Array:
        best = self._map_logits(X, lambda logits: array_namespace(logits).argmax(logits, axis=1))
        return self.classes_[to_host(best)]

    def _scores(self, X: Any, finish: Callable[[Array], Array]) -> Array:
        X = self._features(X)
        return give_back(self._map_logits(X, finish), X, result_dtype(X))

    def _map_logits(self, X: Array, finish: Callable[[Array], Array]) -> Array:
        backend = choose_backend(X, self.backend)
        read = read_unit_rows if self._unit_rows else read_rows
        with backend.full_precision():
            probe = read(X[:1, ...], backend)
            coef, intercept = (constant(to_host(a), probe) for a in (self.coef_, self.intercept_))
            size = block_size(X.shape, len(self.classes_), backend.on_accelerator(probe))
            spans = (slice(i, min(i + size, X.shape[0])) for i in range(0, X.shape[0], size))
            return backend.xp.concat(
                [finish(read(X[s, ...], backend) @ coef.mT + intercept) for s in spans]
            )


def result_dtype(X: Array) -> Any:
    xp = array_namespace(X)
    return X.dtype if xp.isdtype(X.dtype, "real floating") else xp.float32
