"""`Head`: a trained linear model as plain data, which predicts in any array type, and its file.

The estimators and the commands predict through it. It imports neither scikit-learn nor SciPy, which
take longer to load than a prediction takes.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from refimpl.container import Contents
from refimpl.dispatch import (
    Array,
    beside,
    computing,
    concat,
    constant,
    give_back,
    hand_over,
    map_vectors,
    result_dtype,
    sharding_of,
    to_host,
    under_tracer,
    working_dtype,
)
from refimpl.dispatch.operations import is_plain, table_products
from refimpl.embedding import Embedder, checked_record, name_of
from refimpl.inputs import containers, raw, tables
from refimpl.inputs.batches import is_stream, raw_batches
from refimpl.inputs.encoding import Encoding
from refimpl.linear.algebra import log_sigmoid, log_softmax, sigmoid, softmax
from refimpl.linear.features import numeric_features
from refimpl.mechanisms.arguments import require_finite
from refimpl.mechanisms.clipping import safely_below, unit_rows
from refimpl_common import chunks

KINDS = ("PrivateClassifier", "PrivateRegressor", "RemovableClassifier")
Finish = Callable[[Array], Array]
_FEW_CLASSES = 16
_FEW = 32  # rows, for which taking all the columns at once is quicker than one at a time
_MANY = 2**12  # rows of a table, for which a compiled loop is worth loading


@dataclass(eq=False)
class Head:
    """A row x has the scores `coef @ x + intercept`: one for each class, or a regressor's one.

    Texts and images become rows by the `embedder`, and a table by the `encoding`. Every method
    takes them in any container, or in batches. The weights reach each device once, so make a new
    head after changing them.
    """

    kind: str
    """The estimator's name, one of `KINDS`."""
    coef: Array
    intercept: Array
    classes: Array | None = None
    """None for a regressor."""
    multilabel: bool = False
    feature_names: list[str] | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """How the command line turned a file's columns into rows and labels."""
    backend: str | None = None
    squared_loss: bool = False
    link: Array | None = None
    """A regressor's scores, rising, above their values. Between them it is linear, else flat."""
    embedder: Embedder | None = None
    encoding: Encoding | None = None
    _placed: dict[Any, list[Array]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, contents: Contents, backend: str | None = None) -> Self:
        """Call it inside `container.reading`."""
        config, tensors, classes = contents.sections["config"], contents.tensors, None
        count, width = tensors["coef"].shape
        if config["classes"] is not None:
            classes = np.array(config["classes"], dtype=config["classes_dtype"])
        if not tensors["intercept"].shape == (count,) == (1 if classes is None else len(classes),):
            raise ValueError("the weights and the class list differ in size")
        # Before format version 3, only the command line embedded, and it kept the model's name.
        record = config.get("embedder") or config["columns"].get("embedder")
        encoding = Encoding.from_json(config["encoding"]) if config.get("encoding") else None
        if encoding is not None and encoding.width != width:
            raise ValueError("the weights and the encoding differ in size")
        return cls(
            contents.kind,
            tensors["coef"],
            tensors["intercept"],
            classes,
            bool(config.get("multilabel")),
            config["feature_names"],
            dict(config["columns"]),
            backend,
            config.get("loss") == "squared",
            tensors["link"] if classes is None else None,
            None if record is None else Embedder(record=checked_record(record)),
            encoding,
        )

    def contents(self, settings: dict[str, Any]) -> Contents:
        """What the file of every linear model holds, with the estimator's `settings`."""
        config = {**settings, "classes": None}
        if (classes := self.classes) is not None:
            dtype = "str" if classes.dtype.kind == "U" else classes.dtype.name
            config |= {"classes": classes.tolist(), "classes_dtype": dtype}
        config |= {"feature_names": self.feature_names, "columns": self.columns}
        if self.embedder is not None:
            config["embedder"] = self.embedder.record_
        if self.encoding is not None:
            config["encoding"] = self.encoding.to_json()
        tensors = {"coef": to_host(self.coef), "intercept": to_host(self.intercept)}
        if self.link is not None:
            tensors["link"] = self.link
        return Contents(self.kind, tensors, {"config": config})

    @property
    def width(self) -> int:
        return int(self.coef.shape[1])

    @property
    def on_rows(self) -> Self:
        """The head that takes what `rows` gives. It shares the weights on each device."""
        head = replace(self, feature_names=None, embedder=None, encoding=None)
        head._placed = self._placed
        return head

    @property
    def reading(self) -> dict[str, Any]:
        """`columns`, and the name of the embedder."""
        return self.columns | (
            {"embedder": name_of(self.embedder.record_)} if self.embedder else {}
        )

    @property
    def unit_rows(self) -> bool:
        """Whether x is first scaled to unit norm."""
        return self.kind == "PrivateClassifier"

    @property
    def is_binary(self) -> bool:
        return self.coef.shape[0] == 2 and not self.multilabel

    def rows(self, X: Any, first_row: int = 0, quickly: bool = False) -> Array:
        """One batch as a matrix that `coef` fits. It may hold a NaN, unless it is a table's.

        With `quickly`, a row's last bits may depend on how many there are.
        """
        if self.encoding is not None:
            X = X if self.encoding.schema.texts else raw.embedded(X, self.embedder)
            return self._encoded(X, self.encoding, first_row, quickly)
        if (x := raw.embedded(X, self.embedder)) is not X:  # which has no names to check
            self._require_width(x.shape[1], self.width)
            return x
        x = X if is_plain(X) else containers.matrix(X, first_row)
        self.check_layout(X, x)
        return x

    def predict(self, X: Any, first_row: int = 0) -> Array:
        """Each row's likeliest class, its labels as zeros and ones, or a regressor's value."""
        if self.classes is None:
            return self._values(self._over_rows(X, _same, working_dtype, first_row))
        best = self._over_rows(X, self._best, _int32, first_row, self.is_binary)
        if self.multilabel:
            return best
        if isinstance(best, np.ndarray):
            return self.classes.take(best)
        found = self.classes[to_host(best)]
        # Strings fit in no other library, and JAX narrows int64 silently.
        if found.dtype.kind not in "iu" or max(map(abs, self.classes.tolist())) >= 2**31:
            return found
        return constant(found.astype(np.int32), best, array_namespace(best).asarray(0).dtype)

    def scores(self, X: Any) -> Array:
        """Of shape (rows, classes)."""
        return self._over_rows(X, _same)

    def lead(self, X: Any) -> Array:
        """Of two classes, the second's score less the first's."""
        return self._over_rows(X, lambda lead: lead[:, 0], lead=True)

    def probabilities(self, X: Any) -> Array:
        if self.is_binary:
            return self._over_rows(X, _either, lead=True)
        return self._over_rows(X, sigmoid if self.multilabel else softmax)

    def log_probabilities(self, X: Any) -> Array:
        return self._over_rows(X, log_sigmoid if self.multilabel else log_softmax)

    def confidence(self, X: Any) -> Array:
        """The model's estimate of the probability that each row's likeliest class is right.

        Under squared loss the scores themselves estimate the probabilities. Their softmax is nearly
        flat: among 77 classes it gives 0.03 to a perfect prediction.
        """
        values = self.scores(X) if self.squared_loss else self.probabilities(X)
        xp = array_namespace(values)
        return xp.clip(xp.max(values, axis=1), 0, 1)

    def check_layout(self, X: Any, checked: Array) -> None:
        """The width and the column names, in scikit-learn's words."""
        names = containers.column_names(containers.with_names(X, checked))
        if names != (known := self.feature_names):
            if names and known:
                raise ValueError(_other_names(names, known))
            warnings.warn(
                f"X has feature names, but {self.kind} was fitted without feature names"
                if names
                else f"X does not have valid feature names, but {self.kind} was fitted with "
                "feature names",
                stacklevel=2,
            )
        self._require_width(checked.shape[1], self.width)

    def weights(self) -> tuple[Array, Array]:
        """A regressor's scores count from its first knot, so that float32 keeps their digits."""
        return self.coef, self.intercept if self.link is None else self.intercept - self.link[0, 0]

    def ramps(self) -> tuple[Array, Array, Array, Array]:
        """The link as least + Σ rise · clip((score − start) / length, 0, 1), for `weights`."""
        assert self.link is not None
        knots, values = self.link
        return values[0], np.diff(values), knots[:-1] - knots[0], np.diff(knots)

    def _require_width(self, found: int, wanted: int) -> None:
        if found != wanted:
            raise ValueError(
                f"X has {found} features, but {self.kind} is expecting {wanted} features as input."
            )

    def _encoded(self, X: Any, encoding: Encoding, first_row: int, quickly: bool) -> Array:
        is_foreign = containers.is_foreign_array(X)
        if is_foreign or (isinstance(X, np.ndarray) and X.dtype.kind in "biuf"):
            X = X if is_plain(X) else containers.matrix(X)
            self._require_width(X.shape[1], len(encoding.columns))
            features = quickly and numeric_features(encoding)
            if features and not is_foreign and len(X) <= _FEW:
                return features.rows(X).astype(np.float32)
            if features and under_tracer(X):
                return map_vectors(features.rows, array_namespace(X).astype(X, working_dtype(X)))
        elif quickly and hasattr(X, "iloc") and X.ndim == 2 and len(X) <= _FEW:
            names = {*(containers.column_names(X) or ())}  # pandas is slow to give each column
            cells = dict(zip(X.columns, X.to_numpy(object).T, strict=True))
            X = cells if len(names) == X.shape[1] else X
        rows = encoding.rows(X, self.embedder, first_row)
        if not len(rows):
            raise ValueError("X has no rows")
        return constant(rows, X, working_dtype(X)) if is_foreign else rows

    def _values(self, scores: Array) -> Array:
        """In NumPy they are float64, since a target may be a timestamp."""
        assert self.link is not None
        if isinstance(scores, np.ndarray):
            return np.interp(scores[:, 0], self.link[0] - self.link[0, 0], self.link[1])
        least, *parts = self.ramps()
        rise, start, length = (constant(part, scores) for part in parts)
        xp = array_namespace(scores)
        return xp.sum(xp.clip((scores - start) / length, 0, 1) * rise, axis=1) + float(least)

    def _best(self, scores: Array) -> Array:
        xp = array_namespace(scores)
        if self.is_binary:
            return xp.astype(scores[:, 0] > 0, xp.int32)
        return xp.astype(scores > 0 if self.multilabel else xp.argmax(scores, axis=1), xp.int32)

    def _over_rows(
        self,
        X: Any,
        finish: Finish,
        dtype: Callable[[Array], Any] = result_dtype,
        first_row: int = 0,
        lead: bool = False,
    ) -> Array:
        """`finish` of each block's scores, or of their `lead`, in the array type of `X`."""

        def on_device(given: Any, first: int) -> Array:
            x = self._read_if_many(given, first)
            if (scores := self._table_scores(x, lead)) is not None:
                result = np.ascontiguousarray(finish(scores))
            elif is_plain(x := self.rows(x, first, quickly=True), self.backend):
                # On one row, what follows would take the longest.
                result = self._in_blocks(x, finish, first, lead, _same)
            else:
                result = map_vectors(lambda x: on_backend(x, first), x)  # it may be sharded
            if self.encoding is not None and is_array_api_obj(given) and given.ndim == 2:
                return give_back(result, given, dtype(given))  # its rows were float32
            return result

        def on_backend(x: Array, first: int) -> Array:
            def read(block: Array) -> Array:
                block = array_namespace(x).astype(block, working_dtype(x), copy=False)
                return hand_over(block, backend)

            with computing(x, self.backend) as backend:
                result = self._in_blocks(x, finish, first, lead, read)
            return give_back(result, x, dtype(x))

        def on_devices(given: Any, first: int) -> Array:
            if (sharded := sharding_of(given)) is None:
                return on_device(given, first)
            return sharded.map_rows(lambda x, start: on_device(x, first + start))

        if type(X) is list and len(X) == 1 and type(X[0]) is list and {*map(type, X[0])} == {float}:
            X = np.array(X)  # as a server passes one row
        elif self.embedder is not None:
            X = raw.unmistakable(X)
        if not is_stream(X):
            return on_devices(X, first_row)
        parts = [on_devices(batch.x, first_row + first) for first, batch in raw_batches(X)]
        if not parts:
            raise ValueError("X has no rows")
        array_namespace(*parts)  # refuses a mix of libraries
        return parts[0] if len(parts) == 1 else concat(parts)

    def _read_if_many(self, X: Any, first_row: int) -> Any:
        """As a `Table`, if `_table_scores` may serve."""
        if self.encoding is None or self.embedder is not None or self.coef.shape[0] > _FEW_CLASSES:
            return X
        if not (is_plain(X) or tables.is_frame(X)) or len(X) < _MANY:
            return X
        schema = self.encoding.schema
        is_in_order = hasattr(X, "iloc") and tuple(X.columns) == schema.names
        if is_in_order and all(dtype == np.float64 for dtype in X.dtypes):
            X = X.to_numpy()  # which spares a copy
        elif not is_plain(X):
            return self.encoding.read(X, None, first_row)
        self._require_width(X.shape[1], len(self.encoding.columns))
        return tables.Table(schema, X) if not any(schema.widths) else X

    def _table_scores(self, x: Any, lead: bool) -> Array | None:
        """Of a table of numbers alone, if the backend can spare the making of its rows."""
        if not (self.encoding and isinstance(x, tables.Table) and len(x) >= _MANY):
            return None
        has_words = any(map(np.any, x.categories.values()))
        if has_words or x.schema != self.encoding.schema:
            return None
        if (features := numeric_features(self.encoding)) is None:
            return None
        coef, intercept = self._beside(np.zeros((1, 1), np.float32), lead, False)
        found = table_products(x.numbers, features, coef, self.backend)
        if found is None:
            return None
        scores, squares = found[:-1], found[-1]
        if self.unit_rows:
            scores *= safely_below(1.0, coef) / np.sqrt(squares)
        scores += intercept[:, None]
        return scores.T

    def _in_blocks(self, x: Array, finish: Finish, first: int, lead: bool, read: Finish) -> Array:
        """A block is checked, scaled and scored while it is in the cache."""
        probe = read(x[:1, ...])
        xp, is_traced = array_namespace(probe), under_tracer(probe)
        coef, intercept = self._beside(probe, lead, is_traced)

        def product(block: Array) -> Array:
            # A sum or a maximum over a few neighbours is slow, so few classes each get a line.
            return (coef @ block.mT).mT if coef.shape[0] <= _FEW_CLASSES else block @ coef.mT

        def of_block(block: Array) -> Array:
            block = read(block)
            with np.errstate(all="ignore"):
                squares = None if is_traced else xp.vecdot(block, block)
            if squares is not None and xp.all((squares > 2.0**-80) & (squares < 2.0**80)):
                scores = product(block)
                if self.unit_rows:  # which spares a scaled copy of the block
                    scores *= (safely_below(1.0, block) / xp.sqrt(squares))[:, None]
            else:
                if not (is_traced or xp.all(xp.isfinite(block))):
                    require_finite("X", x, first)
                scores = product(unit_rows(block) if self.unit_rows else block)
            scores += intercept
            return finish(scores)

        if x.shape[0] == 1:
            return of_block(x)
        # A softmax copies the scores. BLAS's threads gain little on smaller blocks.
        entries = max(x.shape[1], 4 * coef.shape[0], 128)
        result = chunks.map_rows(of_block, x, chunks.block_rows(entries, probe, scale=3))
        return xp.reshape(xp.reshape(result, (-1,)), result.shape)  # row after row

    def _beside(self, like: Array, lead: bool, is_traced: bool) -> tuple[Array, Array]:
        key = None if is_traced else (type(like), device(like), like.dtype)
        placed = self._placed.get(key) or [beside(part, like) for part in self.weights()]
        if not is_traced:  # a tracer's arrays must not be reused
            self._placed[key] = placed
        coef, intercept = placed
        if lead:  # one product in place of two
            return coef[1:, :] - coef[:1, :], intercept[1:] - intercept[:1]
        return coef, intercept


def hashed_with(embedder: Embedder | None, encoding: Encoding | None) -> list[str]:
    """What decides a model's rows, to follow its classes in the hash of its weights."""
    record = None if embedder is None or isinstance(embedder.record_, str) else embedder.record_
    parts = [record, None if encoding is None else encoding.to_json()]
    return [json.dumps(parts, sort_keys=True)] if any(parts) else []  # as before version 3


def _same(x: Array) -> Array:
    return x


def _int32(x: Array) -> Any:
    return array_namespace(x).int32


def _either(lead: Array) -> Array:
    xp = array_namespace(lead)
    with np.errstate(over="ignore"):
        return (1 / (1 + xp.exp(xp.concat([lead.mT, -lead.mT])))).mT


def _other_names(names: list[str], known: list[str]) -> str:
    lists = {
        "unseen at fit time": sorted({*names} - {*known}),
        "seen at fit time, yet now missing": sorted({*known} - {*names}),
    }
    differences = "".join(
        f"Feature names {what}:\n" + "".join(f"- {name}\n" for name in found[:5])
        for what, found in lists.items()
        if found
    )
    return "The feature names should match those that were passed during fit.\n" + (
        differences or "Feature names must be in the same order as they were in fit.\n"
    )
