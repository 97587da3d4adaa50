"""`RemovableClassifier`: keeps its rows, forgets them on request, and certifies the result."""

import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace
from sklearn.utils.validation import check_is_fitted

from refimpl import checks, container
from refimpl.accounting.caveats import PrivacyLeakWarning
from refimpl.data import containers, inputs
from refimpl.data.batches import Batch
from refimpl.data.sources import checked
from refimpl.dispatch import (
    Array,
    Backend,
    backend_of,
    give_back,
    load_backend,
    result_dtype,
    sharding_of,
    to_host,
)
from refimpl.linear.head import LinearClassifier
from refimpl.linear.record import fill_head, head_contents
from refimpl.mechanisms.keys import NoiseKey, key_on_stream, require_eager
from refimpl.removal import class_weight as weighting
from refimpl.removal import id_warnings, old_pickles, overwriting, publication, record
from refimpl.removal.certificate import Certificate, Guarantee, Id, weights_hash
from refimpl.removal.ids import request_ids, row_ids
from refimpl.removal.ledger import Ledger
from refimpl.removal.memory import require_room
from refimpl.removal.retained import Retained
from refimpl.removal.settings import check_scale, linear_head_guarantee
from refimpl.removal.solving import computing, objective_on
from refimpl.removal.state import RemovalReport, RemovalState


class RemovableClassifier(LinearClassifier):
    """A linear classifier that can forget rows, and certify that it has.

    After `forget`, the weights are (epsilon, delta)-indistinguishable from those of a fit that
    never saw the rows. Both are solved to within `radius` of the optimum of
    mean loss + (l2_reg/2)‖w‖², bias included, so the sensitivity of the noise is twice `radius`.
    The class list, the width, the forgotten ids and these arguments are public.

    The retained rows get no protection: the object holds them, and so do `save` and a pickle.

    Parameters
    ----------
    loss
        "logistic" (softmax cross-entropy) or "squared" (against one-hot labels).
    l2_reg
        The penalty λ. Rows are used as they are; the default suits rows of about unit norm.
    epsilon, delta
        The guarantee of each published model. No budget runs out.
    radius
        How near the optimum to solve; the noise grows with it. By default it is 1e-3 for logistic
        loss and 1e-5 for squared, and less, down to 1e-6, under a larger `l2_reg`.
    mechanism
        "measured" follows Neel et al. (arXiv 2007.02923). "guo" follows Guo et al.
        (arXiv 1911.03030), and is there for comparison.
    classes
        Every possible label. Without it they are read from `y`, and stay after their rows go.
    class_weight
        A dict from label to the weight of its rows in the loss; any other class gets 1. The weights
        are public, and must not be computed from the rows, so "balanced" is refused.
    perturbation
        For "guo" alone: the scale of the objective's random linear term.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    backend
        "numpy", "torch" or "jax". By default the type of `X` decides.

    Attributes
    ----------
    coef_, intercept_
        Of shapes (classes, width) and (classes,), in the array type, dtype and device of `X`.
    classes_
        The sorted labels, as a NumPy array.
    removal_report_
        The `guarantee` of the weights, their `class_weight`, and their `certificate_sha256`. An
        export has it too.

    Examples
    --------
    >>> from refimpl import RemovableClassifier
    >>> X, y = [[1, 0], [0.9, 0.1], [0, 1], [0.1, 0.9]], ["no", "no", "yes", "yes"]
    >>> model = RemovableClassifier().fit(X, y, ids=["ann", "bo", "bo", "cy"])
    >>> model.forget("bo").ids
    ('bo',)
    >>> model.ids_, model.verify(), model.predict([[0, 1]]).tolist()
    (['ann', 'cy'], True, ['yes'])
    >>> model.save("with-rows.safetensors")
    >>> RemovableClassifier.load("with-rows.safetensors").ledger_ == model.ledger_
    True
    """

    removal_report_: RemovalReport
    class_weight: Mapping[Any, float] | None = None  # an earlier release's pickle has none
    _state: RemovalState | None = None
    """None in an exported model."""
    _earlier: Ledger = ()
    """The certificates from before this object was fitted again. They stay in memory."""
    _solver: Any = None
    """Holds un-noised weights and curvature from forgotten rows, so it stays in memory."""

    def __init__(
        self,
        loss: str = "logistic",
        *,
        l2_reg: float = 1e-5,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        radius: float | None = None,
        mechanism: str = "measured",
        classes: Any = None,
        class_weight: Mapping[Any, float] | None = None,
        perturbation: float = 0.01,
        random_state: int | None = None,
        backend: str | None = None,
    ) -> None:
        self.loss = loss
        self.l2_reg = l2_reg
        self.epsilon = epsilon
        self.delta = delta
        self.radius = radius
        self.mechanism = mechanism
        self.classes = classes
        self.class_weight = class_weight
        self.perturbation = perturbation
        self.random_state = random_state
        self.backend = backend

    def fit(self, X: Any, y: Any, ids: Any = None) -> Self:
        """Train on a copy of the rows, and start a new ledger.

        Parameters
        ----------
        X, y
            The rows, of shape (rows, width), and a label for each.
        ids
            An integer, string, UUID, date or bytes for each row. One person's rows may share one.
            By default they are the row numbers, and never a frame's index.
        """
        guarantee = self._check_settings()
        key = self._key(number=0)
        if (sharded := sharding_of(X)) is not None and sharded.spans_processes:
            raise ValueError(
                "X spans several processes, but a removable model keeps its rows in one; "
                "gather them, and fit there"
            )
        x, labels, _ = checked(Batch(X, y))
        if labels.ndim != 1:
            raise ValueError(f"y should be a 1d array, with a value a row, not {labels.shape}")
        layout = containers.layout(X, x)
        if self.classes is None:
            classes = listed = inputs.classes_in(labels)
        else:
            listed = inputs.class_list(self.classes)
            classes = inputs.classes_for(listed, labels.dtype.kind == "U")
        pairs = weighting.as_pairs(self.class_weight, classes, listed)
        values = to_host(x)
        require_room(values, len(classes), guarantee)
        rows = Retained.of(
            np.array(values, dtype=np.result_type(values.dtype, np.float32), order="C"),
            inputs.class_indices(labels, classes),
            row_ids(ids, x),
        )
        check_scale(guarantee, rows.x)
        index_ignored = id_warnings.check_index(X, y, ids)
        id_warnings.warn_of_look_alikes(rows)
        with self._lock, computing(x, self.backend) as backend:
            earlier = self._earlier
            if (old := self._state) is not None:
                earlier += old.ledger
                id_warnings.warn_of_returning_ids(rows, old.rows, earlier, numbered=ids is None)
            start = np.zeros((len(classes), x.shape[1] + 1))
            c = weighting.as_vector(pairs, classes)
            objective, w = objective_on(backend, x, rows, start, guarantee, c)
            solver = publication.mechanism_of(guarantee).solve(objective, w, key).prepared()
            report = RemovalReport(guarantee, self.classes is not None, "", b"", pairs)
            state = RemovalState(rows, b"", (), 0.0, index_ignored)
            published = self._published(solver, key, report, state, classes, like=x)
            self._adopt(classes, layout)
            self.__dict__.update(published, _earlier=earlier)
        return self

    def forget(self, ids: Any) -> Certificate:
        """Drop every row of these ids, update the weights, and add a certificate to the ledger.

        Parameters
        ----------
        ids
            One id or several. If one is unknown or already forgotten, nothing changes.

        Returns
        -------
        Certificate
            That of the new weights, or with no ids the current one.

        Examples
        --------
        >>> from refimpl import RemovableClassifier
        >>> model = RemovableClassifier("squared").fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1])
        >>> model.forget(2).previous_sha256 == model.ledger_[0].sha256
        True
        """
        request = request_ids(ids)
        with self._lock:
            state = self._require_rows()
            if not request:
                return state.ledger[-1]
            positions = state.rows.find(request, state.ledger)
            rows = state.rows.without(positions)
            self._warn_of_emptied_classes(state.rows.labels[positions], rows)
            id_warnings.warn_of_survivors(request, rows)
            if state.index_ignored:
                id_warnings.warn_of_row_numbers()
            key = self._key(number=len(state.ledger))
            with computing(self.coef_, self.backend) as backend:
                solver, rows = self._solve_without(positions, rows, backend, key)
                report, left = self.removal_report_, replace(state, rows=rows)
                published = self._published(
                    solver, key, report, left, self.classes_, like=self.coef_, ids=request
                )
            self.__dict__.update(published)
            state.rows.wipe(positions)
            return self.certificate_

    def verify(self) -> bool:
        """Check the ledger and the hashes, then solve again from the retained rows alone.

        Returns True or raises `VerificationError`; a sound model fails with probability below
        1e-9. It detects mistakes and tampering. It cannot prove that the noise was random.
        """
        with self._lock:
            state = self._require_rows()
            matches = state.matches(self.weights_sha256())
            last, rows = state.ledger[-1], state.rows
            require_room(rows.x, len(self.classes_), last)
            publication.check_certificate(last, matches)  # before its class weights are trusted
            c = weighting.as_vector(last.class_weight, self.classes_)
            with computing(self.coef_, self.backend) as backend:
                objective, w = objective_on(
                    backend, self.coef_, rows.compact(), self._weights(), last, c
                )
                rounding = publication.rounding_bound([w], state.dtype_eps)
                publication.verify(last, matches, objective, w, rounding)
        return True

    def check_records(self) -> None:
        """The quick part of `verify`: check the ledger and the hashes, without solving."""
        with self._lock:
            matches = self._require_rows().matches(self.weights_sha256())
            publication.check_certificate(self.certificate_, matches)

    def weights_sha256(self) -> str:
        """The hash of the weights as they are now, which their certificate should hold."""
        check_is_fitted(self)
        salt = self.removal_report_.salt
        return weights_hash(self.classes_.tolist(), (self.coef_, self.intercept_), salt)

    @property
    def ledger_(self) -> Ledger:
        """Every certificate, from the fit's on. Each holds the hash of the one before."""
        return self._require_rows(AttributeError).ledger

    @property
    def certificate_(self) -> Certificate:
        """The certificate of the current weights."""
        return self.ledger_[-1]

    @property
    def ids_(self) -> list[Id]:
        """The id of each retained row."""
        return self._require_rows(AttributeError).rows.live_ids()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the weights, the ledger and **the retained rows** to one file. See `export`.

        Parameters
        ----------
        path
            This model's own earlier state there is replaced. A file with removals that this model
            lacks is refused, and so is another store. Another fit's file goes with a warning.
        overwrite
            Replace any of those without a word.
        """
        check_is_fitted(self)
        with self._lock:
            contents = self._contents(self._state)
            if self._state is not None and not overwrite:
                overwriting.check(path, self._state, self._earlier)
            for leftover in container.leftovers(path):  # it may hold rows forgotten since
                leftover.unlink(missing_ok=True)
            container.write(path, contents, private=True)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file that only predicts: it holds no row and no id."""
        check_is_fitted(self)
        with self._lock:
            container.write(path, self._contents(None))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backend: str | None = None) -> Self:
        """Open a file from `save` or `export`. Its weights are NumPy arrays."""
        model = cls(backend=backend)
        fill_removable(model, container.read(path))
        return model

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            attributes = dict(super().__getstate__())
            for name in ("_mutex", "_solver", "_earlier"):
                attributes.pop(name, None)
            if self._state is not None:
                attributes["_state"] = replace(self._state, rows=self._state.rows.compact())
            return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.upgraded(attributes))

    @property
    def _lock(self) -> threading.RLock:
        """Two threads that forgot at once would each keep the other's rows."""
        lock: threading.RLock = self.__dict__.setdefault("_mutex", threading.RLock())
        return lock

    def _check_settings(self) -> Guarantee:
        if self.backend is not None:
            load_backend(self.backend)
        self._key(number=0)
        weighting.check(self.class_weight)
        return linear_head_guarantee(**{name: getattr(self, name) for name in record.SETTINGS})

    def _key(self, number: int) -> NoiseKey:
        """Under a seed too, each publication has noise of its own."""
        require_eager()
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        return key_on_stream(self.random_state, number)

    def _require_rows(self, error: type[Exception] = ValueError) -> RemovalState:
        check_is_fitted(self)
        if self._state is None:
            raise error("this model was exported, so it has no rows and no ledger; use its store")
        return self._state

    def _contents(self, state: RemovalState | None) -> container.Contents:
        contents = head_contents(self, record.KIND, record.SETTINGS)
        record.add_report(contents, self.removal_report_)
        if state is not None:
            record.add_state(contents, state)
        return contents

    def _weights(self) -> Array:
        return np.column_stack([to_host(self.coef_), to_host(self.intercept_)]).astype(np.float64)

    def _solve_without(
        self, positions: Array, rows: Retained, backend: Backend, key: NoiseKey
    ) -> tuple[Any, Retained]:
        guarantee, solver = self.removal_report_.guarantee, self._solver
        mechanism = publication.mechanism_of(guarantee)
        mostly_gaps = 2 * rows.count < len(rows.live)
        if solver is not None and backend_of(solver.w).name == backend.name and not mostly_gaps:
            return mechanism.remove(solver, positions, key), rows
        require_room(rows.x, len(self.classes_), guarantee)
        rows = rows.compact()
        c = weighting.as_vector(self.removal_report_.class_weight, self.classes_)
        objective, start = objective_on(backend, self.coef_, rows, self._weights(), guarantee, c)
        return mechanism.solve(objective, start, key), rows

    def _published(
        self,
        solver: Any,
        key: NoiseKey,
        report: RemovalReport,
        state: RemovalState,
        classes: Array,
        like: Array,
        ids: tuple[Id, ...] = (),
    ) -> dict[str, Any]:
        """The attributes of the next model, to be set all at once."""
        finfo = array_namespace(like).finfo(result_dtype(like))
        (coef, intercept), certificate, secret, salt = publication.publish(
            report.guarantee,
            solver.w,
            key,
            finfo=finfo,
            names=classes.tolist(),
            to_weights=lambda w: [_hand_back(part, like) for part in (w[:, :-1], w[:, -1])],
            hash_rows=state.rows.commitment,
            ids=ids,
            previous=state.ledger[-1] if state.ledger else None,
            class_weight=report.class_weight,
        )
        ledger = (*state.ledger, certificate)
        return {
            "coef_": coef,
            "intercept_": intercept,
            "removal_report_": replace(report, certificate_sha256=certificate.sha256, salt=salt),
            "_state": replace(state, secret=secret, ledger=ledger, dtype_eps=float(finfo.eps)),
            "_solver": solver,
        }

    def _warn_of_emptied_classes(self, labels: Array, rows: Retained) -> None:
        if self.removal_report_.classes_public:
            return
        if len(gone := np.setdiff1d(labels, rows.labels[rows.live])):
            warnings.warn(
                f"the class {self.classes_.tolist()[gone[0]]!r} has no rows left, but stays in the "
                "class list, which was read from the labels and so shows that a row had it",
                PrivacyLeakWarning,
                stacklevel=3,
            )


def fill_removable(model: RemovableClassifier, contents: container.Contents) -> None:
    """Give an unfitted model what a file holds."""
    with container.reading(contents, record.KIND):
        report = record.read_report(contents)
        fill_head(model, contents, record.SETTINGS, report.classes_public)
        model.class_weight = dict(report.class_weight) or None
        model.removal_report_, model._state = report, record.read_state(contents, report)


def note_ignored_index(model: RemovableClassifier) -> None:
    """Record that the fit's ids are row numbers though its file had an index. `forget` warns."""
    model._state = replace(model._require_rows(), index_ignored=True)


def _hand_back(weights: Array, like: Array) -> Array:
    # Adding 0 copies. A view would keep, and pickle, the array behind it.
    weights = give_back(weights + 0, like, result_dtype(like))
    return backend_of(like).placement.move(weights, like) if sharding_of(like) else weights
