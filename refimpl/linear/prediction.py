"""`Head`: a trained linear model as plain data, which predicts in any array type, and its file.

The estimators and the commands predict through it. It imports neither scikit-learn nor SciPy, which
take longer to load than a prediction takes.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace, device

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
from refimpl.dispatch.operations import is_plain
from refimpl.inputs import containers
from refimpl.inputs.batches import is_stream, raw_batches
from refimpl.linear.algebra import log_sigmoid, log_softmax, sigmoid, softmax
from refimpl.mechanisms.arguments import require_finite
from refimpl.mechanisms.clipping import safely_below, unit_rows
from refimpl_common import chunks

KINDS = ("PrivateClassifier", "PrivateRegressor", "RemovableClassifier")
Finish = Callable[[Array], Array]


@dataclass(eq=False)
class Head:
    """A row x has the scores `coef @ x + intercept`: one for each class, or a regressor's one.

    Every method takes rows in any container, or batches of them. The weights reach each device
    once, so make a new head after changing them.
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
    _placed: dict[Any, list[Array]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, contents: Contents, backend: str | None = None) -> Self:
        """Call it inside `container.reading`."""
        config, tensors, classes = contents.sections["config"], contents.tensors, None
        count, _ = tensors["coef"].shape
        if config["classes"] is not None:
            classes = np.array(config["classes"], dtype=config["classes_dtype"])
        if not tensors["intercept"].shape == (count,) == (1 if classes is None else len(classes),):
            raise ValueError("the weights and the class list differ in size")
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
        )

    def contents(self, settings: dict[str, Any]) -> Contents:
        """What the file of every linear model holds, with the estimator's `settings`."""
        config = {**settings, "classes": None}
        if (classes := self.classes) is not None:
            dtype = "str" if classes.dtype.kind == "U" else classes.dtype.name
            config |= {"classes": classes.tolist(), "classes_dtype": dtype}
        config |= {"feature_names": self.feature_names, "columns": self.columns}
        tensors = {"coef": to_host(self.coef), "intercept": to_host(self.intercept)}
        if self.link is not None:
            tensors["link"] = self.link
        return Contents(self.kind, tensors, {"config": config})

    @property
    def width(self) -> int:
        return int(self.coef.shape[1])

    @property
    def unit_rows(self) -> bool:
        """Whether x is first scaled to unit norm."""
        return self.kind == "PrivateClassifier"

    def predict(self, X: Any, first_row: int = 0) -> Array:
        """Each row's likeliest class, its labels as zeros and ones, or a regressor's value."""
        if self.classes is None:
            return self._values(self._over_rows(X, lambda scores: scores, working_dtype, first_row))
        best = self._over_rows(X, self._best, lambda x: array_namespace(x).int32, first_row)
        if self.multilabel:
            return best
        if isinstance(best, np.ndarray):
            return self.classes[best]
        found = self.classes[to_host(best)]
        # Strings fit in no other library, and JAX narrows int64 silently.
        if found.dtype.kind not in "iu" or max(map(abs, self.classes.tolist())) >= 2**31:
            return found
        return constant(found.astype(np.int32), best, array_namespace(best).asarray(0).dtype)

    def scores(self, X: Any, finish: Finish = lambda scores: scores) -> Array:
        """Of shape (rows, classes), or what `finish` makes of each block of them."""
        return self._over_rows(X, finish, result_dtype, 0)

    def probabilities(self, X: Any) -> Array:
        return self.scores(X, sigmoid if self.multilabel else softmax)

    def log_probabilities(self, X: Any) -> Array:
        return self.scores(X, log_sigmoid if self.multilabel else log_softmax)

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
        if checked.shape[1] != self.width:
            raise ValueError(
                f"X has {checked.shape[1]} features, but {self.kind} is expecting {self.width} "
                "features as input."
            )

    def weights(self) -> tuple[Array, Array]:
        """A regressor's scores count from its first knot, so that float32 keeps their digits."""
        return self.coef, self.intercept if self.link is None else self.intercept - self.link[0, 0]

    def ramps(self) -> tuple[Array, Array, Array, Array]:
        """The link as least + Σ rise · clip((score − start) / length, 0, 1), for `weights`."""
        assert self.link is not None
        knots, values = self.link
        return values[0], np.diff(values), knots[:-1] - knots[0], np.diff(knots)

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
        return xp.astype(scores > 0 if self.multilabel else xp.argmax(scores, axis=1), xp.int32)

    def _over_rows(self, X: Any, finish: Finish, dtype: Callable[[Array], Any], first_row: int) -> Array:
        is_ready = is_plain(X, self.backend) and X.shape[1] == self.width and not is_stream(X)
        if is_ready and self.feature_names is None:  # on one row, the steps below take the longest
            return self._in_blocks(X, finish, first_row)

        def on_device(raw: Any, first: int) -> Array:
            x = containers.matrix(raw, first)
            self.check_layout(raw, x)
            return map_vectors(lambda x: computed(x, first), x)  # a traced one may be sharded

        def computed(x: Array, first: int) -> Array:
            xp = array_namespace(x)
            with computing(x, self.backend) as backend:

                def read(block: Array) -> Array:
                    return hand_over(xp.astype(block, working_dtype(x), copy=False), backend)

                result = self._in_blocks(x, finish, first, read)
            return give_back(result, x, dtype(x))

        def on_devices(raw: Any, first: int) -> Array:
            if (sharded := sharding_of(raw)) is None:
                return on_device(raw, first)
            return sharded.map_rows(lambda x, start: on_device(x, first + start))

        parts = [on_devices(batch.x, first_row + first) for first, batch in raw_batches(X)]
        if not parts:
            raise ValueError("X has no rows")
        array_namespace(*parts)  # refuses a mix of libraries
        return parts[0] if len(parts) == 1 else concat(parts)

    def _in_blocks(self, x: Array, finish: Finish, first: int, read: Finish = lambda x: x) -> Array:
        """A block is checked, scaled and scored while it is in the cache."""
        if x.shape[0] == 1:
            return finish(self._block_scores(read(x), first))
        probe = read(x[:1, ...])
        entries = max(x.shape[1], 4 * self.coef.shape[0])  # a softmax copies the scores
        spans = chunks.spans(x.shape[0], chunks.block_rows(entries, probe, scale=1 / 4))
        parts = [finish(self._block_scores(read(x[s, ...]), first + s.start)) for s in spans]
        return parts[0] if len(parts) == 1 else array_namespace(probe).concat(parts)

    def _block_scores(self, x: Array, first_row: int) -> Array:
        xp, is_traced = array_namespace(x), under_tracer(x)
        key = type(x), None if is_traced else device(x), x.dtype
        if is_traced or key not in self._placed:  # a tracer's arrays must not be reused
            self._placed[key] = [beside(part, x) for part in self.weights()]
        coef, intercept = self._placed.pop(key) if is_traced else self._placed[key]
        if not is_traced:
            # One pass finds a NaN and takes the norms. Scaling the scores then spares a copy of x.
            with np.errstate(all="ignore"):
                squares = xp.vecdot(x, x)
            if xp.all((squares > 2.0**-80) & (squares < 2.0**80)):
                scores = x @ coef.mT
                if self.unit_rows:
                    scores *= (safely_below(1.0, x) / xp.sqrt(squares))[:, None]
                scores += intercept
                return scores
            require_finite("X", x, first_row)
        return (unit_rows(x) if self.unit_rows else x) @ coef.mT + intercept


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
