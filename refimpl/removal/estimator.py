"""`RemovableClassifier`: keeps its rows, forgets them on request, and certifies the result."""

import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from refimpl import checks, container
from refimpl.accounting.caveats import PrivacyLeakWarning
from refimpl.accounting.charges import now
from refimpl.data import containers, inputs
from refimpl.dispatch import (
    Array,
    backend_of,
    load_backend,
    to_host,
)
from refimpl.linear.head import LinearClassifier
from refimpl.linear.record import fill_head, head_contents
from refimpl.mechanisms.keys import NoiseKey, key_on_stream, require_eager
from refimpl.removal import (
    additions,
    admission,
    audit,
    id_warnings,
    ledger,
    old_pickles,
    overwriting,
    private_training,
    publication,
    record,
)
from refimpl.removal import class_weight as weighting
from refimpl.removal.certificate import Certificate, Guarantee, Id, weights_hash
from refimpl.removal.ids import request_ids, row_ids
from refimpl.removal.ledger import Ledger
from refimpl.removal.memory import require_room
from refimpl.removal.request import Request, published, with_private_model
from refimpl.removal.retained import Retained
from refimpl.removal.settings import check_scale, linear_head_guarantee
from refimpl.removal.signatures import PublicKey, SigningKey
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
    signing_key
        The file from `refimpl keygen`, or an `Ed25519PrivateKey`, to sign each certificate. No file
        or pickle holds it. Each method that issues a certificate takes one too.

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
    signing_key: SigningKey | None = None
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
        signing_key: SigningKey | None = None,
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
        self.signing_key = signing_key

    def fit(
        self, X: Any, y: Any, ids: Any = None, *, signing_key: SigningKey | None = None
    ) -> Self:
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
        request, key = self._request("fit", (), signing_key), self._key(number=0)
        x, labels = additions.checked_rows(X, y)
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
            state = RemovalState(rows, b"", (), 0.0, index_ignored, numbered=ids is None)
            attributes = published(solver, key, request, report, state, classes, like=x)
            self._adopt(classes, layout)
            self.__dict__.update(attributes, _earlier=earlier)
        return self

    def add(
        self,
        X: Any,
        y: Any,
        ids: Any = None,
        *,
        returning: Any = (),
        signing_key: SigningKey | None = None,
    ) -> Certificate:
        """Keep these rows too, update the weights, and add a certificate to the ledger.

        The weights have the guarantee of `forget`, so every earlier removal still holds.

        Parameters
        ----------
        X, y, ids
            As in `fit`. The labels must be among `classes_`. An id may have rows already. If the
            fit had no ids, then by default the row numbers go on.
        returning
            The forgotten ids whose people have come back. Any other forgotten id is refused.

        Examples
        --------
        >>> from refimpl import RemovableClassifier
        >>> model = RemovableClassifier("squared").fit([[1, 0], [0, 1]], [0, 1], ids=["ann", "bo"])
        >>> model.add([[1, 1]], [1], ids=["cy"]).number, model.ids_
        (1, ['ann', 'bo', 'cy'])
        """
        with self._lock:
            state = self._require_rows()
            request = self._request("add", state.ledger, signing_key)
            x, labels = additions.checked_rows(X, y)
            self._check_layout(X, x)
            indices = inputs.class_indices(labels, self.classes_)
            if ids is None:
                if not state.numbered:
                    raise ValueError("add needs an id for each row, by which to forget it")
                ids = admission.next_numbers(len(indices), state.rows, state.ledger)
            admission.check_kind(names := row_ids(ids, x), state.rows, state.numbered)
            back = admission.returned(names, request_ids(returning), state.rows, state.ledger)
            id_warnings.check_index(X, y, ids)
            guarantee = self.removal_report_.guarantee
            rows = additions.grown(state.rows, to_host(x), indices, names, guarantee)
            self._update(replace(request, returned_ids=back), rows)
            return self.certificate_

    def forget(self, ids: Any, *, signing_key: SigningKey | None = None) -> Certificate:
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
        names = request_ids(ids)
        with self._lock:
            state = self._require_rows()
            if not names:
                return state.ledger[-1]
            request = self._request("forget", state.ledger, signing_key)
            positions = state.rows.find(names, state.ledger)
            rows = state.rows.without(positions)
            self._warn_of_emptied_classes(state.rows.labels[positions], rows)
            id_warnings.warn_of_survivors(names, rows)
            if state.index_ignored:
                id_warnings.warn_of_row_numbers()
            self._update(replace(request, ids=names), rows, positions)
            state.rows.wipe(positions)
            return self.certificate_

    def train_private(
        self, estimator: Any, *, public: Any = None, signing_key: SigningKey | None = None
    ) -> Any:
        """Fit a private model on the retained rows, and enter it in the ledger.

        Each later erasure's certificate lists it. `save` this object before that model goes out.

        Parameters
        ----------
        estimator
            A `PrivateClassifier`, of which a fitted clone is returned. The ids are its groups,
            unless they are row numbers. It takes this model's `classes` if it has none.
        public
            As in `PrivateClassifier.fit`.

        Examples
        --------
        >>> from refimpl import PrivateClassifier, RemovableClassifier
        >>> model = RemovableClassifier("squared", classes=[0, 1])
        >>> _ = model.fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1])
        >>> private = model.train_private(PrivateClassifier(epsilon=2.0))
        >>> round(model.forget(2).private_epsilon, 6)
        2.0
        """
        with self._lock:
            state, report = self._require_rows(), self.removal_report_
            request = self._request("publish", state.ledger, signing_key)
            self.check_records()  # the new certificate repeats the last one's hashes
            private = private_training.prepared(estimator, self, state)
            private_training.fit(private, self, state, public)
            entry = private_training.record_of(private, len(state.ledger), request.time)
            self.__dict__.update(with_private_model(entry, request, report, state))
            return private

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

    def verify_certificate(self, certificate: Certificate, public_key: PublicKey) -> bool:
        """Check the signature, and that the weights are this certificate's or a later one's.

        It needs no rows, so it works on an export. Returns True or raises `VerificationError`. A
        signature shows who said it. Only `verify`, on the rows, shows that it is true.

        Parameters
        ----------
        certificate
            A signed one, in which ids may be hidden.
        public_key
            The `.pub` file from `refimpl keygen`, or an `Ed25519PublicKey`.
        """
        if not isinstance(certificate, Certificate):
            raise TypeError("certificate must be a Certificate; Certificate.from_json reads one")
        with self._lock:
            sha256 = self.weights_sha256()
            audit.check_follows(self.removal_report_.proof, sha256, certificate, public_key)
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
            This model's own earlier state there is replaced. A file with certificates that this
            model lacks is refused, and so is another store. Another fit's file goes with a warning.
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
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        signing_key: SigningKey | None = None,
    ) -> Self:
        """Open a file from `save` or `export`. Its weights are NumPy arrays."""
        model = cls(backend=backend, signing_key=signing_key)
        fill_removable(model, container.read(path))
        return model

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            attributes = dict(super().__getstate__())
            for name in ("_mutex", "_solver", "_earlier", "signing_key"):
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
        ledger.signer((), self.signing_key)
        weighting.check(self.class_weight)
        return linear_head_guarantee(**{name: getattr(self, name) for name in record.SETTINGS})

    def _key(self, number: int) -> NoiseKey:
        """Under a seed too, each publication has noise of its own."""
        require_eager()
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        return key_on_stream(self.random_state, number)

    def _request(self, action: str, entries: Ledger, key: SigningKey | None) -> Request:
        """It is dated before the work, whose length depends on the rows."""
        signer = ledger.signer(entries, self.signing_key if key is None else key)
        return Request(action, now(), signer)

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

    def _update(self, request: Request, rows: Retained, removed: Array = None) -> None:
        """Solve on `rows` and publish. If they differ only by `removed`, the solver goes on."""
        state, report, solver = self._require_rows(), self.removal_report_, self._solver
        key, guarantee = self._key(number=len(state.ledger)), report.guarantee
        mechanism = publication.mechanism_of(guarantee)
        if solver is None:  # from a file, whose tampered rows a new certificate would make sound
            last = state.ledger[-1]  # the weights are only where the solver starts
            publication.check_certificate(
                last, state.matches(last.weights_sha256, just_hashed=True)
            )
        with computing(self.coef_, self.backend) as backend:
            is_warm = solver is not None and backend_of(solver.w).name == backend.name
            mostly_gaps = 2 * rows.count < len(rows.live)
            if is_warm and removed is not None and not mostly_gaps:
                solver = mechanism.remove(solver, removed, key)
            else:
                require_room(rows.x, len(self.classes_), guarantee)
                rows = rows.compact()
                c = weighting.as_vector(report.class_weight, self.classes_)
                objective, w = objective_on(
                    backend, self.coef_, rows, self._weights(), guarantee, c
                )
                solver = mechanism.solve(objective, w, key)
            state = replace(state, rows=rows)
            attributes = published(solver, key, request, report, state, self.classes_, self.coef_)
        self.__dict__.update(attributes)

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


def state_of(model: RemovableClassifier) -> RemovalState:
    """For the command line, which looks at the rows before it adds any."""
    return model._require_rows()


def load_checked(path: str | os.PathLike[str], backend: str | None) -> RemovableClassifier:
    """`load` and then `check_records`, but hashing the rows only once."""
    model = RemovableClassifier.load(path, backend=backend)
    matches = model._require_rows().matches(model.weights_sha256(), just_hashed=True)
    publication.check_certificate(model.certificate_, matches)
    return model


def note_ignored_index(model: RemovableClassifier) -> None:
    """Record that the fit's ids are row numbers though its file had an index. `forget` warns."""
    model._state = replace(model._require_rows(), index_ignored=True)
