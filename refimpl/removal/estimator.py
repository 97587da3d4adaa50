"""`RemovableClassifier`: keeps its rows, forgets them on request, and certifies the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from refimpl import checks, container
from refimpl.accounting.charges import noting_charges, now
from refimpl.dispatch import Array, known_backend
from refimpl.inputs import raw
from refimpl.inputs.labels import class_indices, classes_for, classes_in, listed_classes
from refimpl.inputs.reading import TableReader
from refimpl.linear.estimator import (
    LinearClassifier,
    file_columns,
    fill_head,
    head_contents,
    head_of,
    use_embedder,
)
from refimpl.linear.head import Head, hashed_with
from refimpl.mechanisms.keys import NoiseKey, key_on_stream, require_eager
from refimpl.removal import (
    admission,
    erasure,
    intake,
    ledger,
    private_models,
    settings,
    signatures,
    store,
    tabular,
    updates,
)
from refimpl.removal.certificate import Certificate, Guarantee, check_certificate
from refimpl.removal.certified_model import CertifiedModel
from refimpl.removal.ledger import Ledger, PendingEntry
from refimpl.removal.retained import RemovalReport, RemovalState, Retained
from refimpl.removal.signatures import SigningKey


class RemovableClassifier(CertifiedModel, LinearClassifier):
    """A linear classifier that can forget rows, and certify that it has.

    After `forget`, the weights are (epsilon, delta)-indistinguishable from those of a fit that
    never saw the rows. Both are solved to within `radius` of the optimum of
    mean loss + (l2_reg/2)‖w‖², bias included, so the sensitivity of the noise is twice `radius`.
    The width, the forgotten ids and these arguments are public.

    The retained rows get no protection: the object holds them, and so do `save` and a pickle.

    Parameters
    ----------
    loss
        "logistic" (softmax cross-entropy) or "squared" (against one-hot labels).
    l2_reg
        The penalty λ. Vectors are used as they are; the default suits a norm of about 1.
        A fit that the penalty or the noise would ruin is refused.
    epsilon, delta
        The guarantee of each erasure, for all later models together. No budget runs out. It
        includes what the fit learns about a table's columns.
    radius
        How near the optimum to solve; the noise grows with it. By default it is 1e-3 for logistic
        loss and 1e-5 for squared, and less, down to 1e-6, under a larger `l2_reg`. It is a quarter
        of that for a table with undeclared columns. If it is given, finite numbers are vectors.
    mechanism
        "measured" follows Neel et al. (arXiv 2007.02923). "guo" follows Guo et al.
        (arXiv 1911.03030), and is there for comparison.
    classes
        Every possible label. By default, or with "from_labels", the classes are the labels of the
        retained rows, so a class leaves the model with its last row.
    class_weight
        A dict from label to the weight of its rows in the loss; any other class gets 1. The weights
        are public, and must not be computed from the rows, so "balanced" is refused.
    embedder
        An `Embedder`, or a model's name. `X` may then hold texts or images, in every method.
    columns, text
        As in `PrivateClassifier`. If every column is declared, the encoding depends on no row.
    perturbation
        For "guo" alone: the scale of the objective's random linear term.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    backend
        "numpy", "torch" or "jax". By default the type of `X` decides.
    signing_key
        The file from `keygen`, or an `Ed25519PrivateKey`, to sign each certificate. No file
        or pickle holds it. Each method that issues a certificate takes one too.

    Attributes
    ----------
    coef_, intercept_
        Of shapes (classes, width) and (classes,), in the array type, dtype and device of `X`.
    classes_
        The sorted labels, as a NumPy array.
    embedder_
        The fitted embedder, or None. The certificates' hash of the weights covers its record.
    encoding_
        How a table's cells become the rows that `coef_` weighs, or None. Only a fit changes it.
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

    _solver: Any = None
    """Holds un-noised weights and curvature from forgotten rows, so it stays in memory."""
    columns: Any = None  # for pickles from before there were tables
    text: Any = None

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
        embedder: Any = None,
        columns: Any = None,
        text: Any = None,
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
        self.embedder = embedder
        self.columns = columns
        self.text = text
        self.perturbation = perturbation
        self.random_state = random_state
        self.backend = backend
        self.signing_key = signing_key

    def fit(
        self,
        X: Any,
        y: Any,
        ids: Any = None,
        *,
        groups: Any = None,
        overwrite: bool = False,
        signing_key: SigningKey | None = None,
    ) -> Self:
        """Train on a copy of the rows. A model that has served requests keeps its ledger.

        Parameters
        ----------
        X, y
            Vectors or a table, and a label for each row. Sparse rows stay sparse. Without `columns`
            or `text`, rows are a table's if they have categories, gaps or very unlike units.
        ids
            An integer, string, UUID, date or bytes for each row. One person's rows may share one.
            By default they are the row numbers, and never a frame's index. An id that this model
            has forgotten is refused.
        groups
            Whose each row is, if `ids` name single rows. Either can then be forgotten, and private
            models protect the groups.
        overwrite
            Start a new ledger, which is tied to no file. A forgotten id is still refused.
        """
        guarantee = self._check_settings()
        given = intake.first_rows(X, y, raw.own_embedder(self.embedder), self.columns, self.text)
        labels = given.labels
        if (listed := listed_classes(self.classes)) is None:
            classes = classes_in(labels)
        else:
            classes = classes_for(listed, labels.dtype.kind == "U")
        indices = class_indices(labels, classes)
        names, index_ignored = admission.fit_ids(ids, given.X, y, given.x)
        if people := admission.row_groups(groups, ids, given.X, y, given.x):
            admission.require_one_owner(names, people)
        owners, has_radius = people or names, self.radius is not None
        given = given.settled(owners, by_units=not has_radius and guarantee.radius is not None)
        with self._lock:
            old = self._state
            earlier = old.ledger if old and listed is None else ()
            pairs = settings.weight_pairs(self.class_weight, classes, earlier)
            entries, numbered = admission.continued_ledger(
                old, names, people, ids is None, overwrite
            )
            pending = self._pending("fit", entries, signing_key, grouped=bool(people))
            key, given, encoding = self._key(len(entries)), given.embedded(), None
            if given.is_table:
                encoding, guarantee = tabular.encoding_of(
                    given.x, self.columns, owners, guarantee, has_radius, key
                )
            values, cells, like, layout = given.for_fit(encoding, len(classes), guarantee)
            rows = Retained.of(values, indices, names, people, cells)
            if old and ledger.private_models(entries):
                admission.require_same_people(old.rows, rows)
            settings.check_scale(guarantee, rows.x)
            report = RemovalReport(guarantee, listed is not None, "", b"", pairs)
            state = RemovalState(rows, b"", entries, 0.0, index_ignored, numbered)
            reading = hashed_with(given.embedder, encoding)
            update = updates.new_weights(
                pending, report, state, classes, key, like, self.backend, reading
            )
            carried = self._carried_over(state, layout, overwrite)
            self._adopt(classes, layout, given.embedder, encoding)
            self.__dict__.update(update, **carried)
        return self

    def add(
        self,
        X: Any,
        y: Any,
        ids: Any = None,
        *,
        groups: Any = None,
        returning: Any = (),
        exact: bool = False,
        again: bool = False,
        new_classes: Any = (),
        signing_key: SigningKey | None = None,
    ) -> Certificate:
        """Keep these rows too, update the weights, and add a certificate to the ledger.

        The weights have the guarantee of `forget`, so every earlier removal still holds.

        Parameters
        ----------
        X, y, ids, groups
            As in `fit`. The labels must be among `classes_`. An id may have rows already. If the
            fit had no ids, then by default the row numbers go on. If it had no groups and these
            rows do, each of the older ids becomes a group.
        returning
            The forgotten ids whose people have come back. Any other forgotten id is refused.
            With groups, these are groups.
        exact
            An id that looks like another, held or forgotten, is a different person's. By default
            it is refused.
        again
            Take the rows even if the model holds most of them already, or three in a row.
        new_classes
            Labels to take in beside `classes_`, if those were read from the labels.

        Examples
        --------
        >>> from refimpl import RemovableClassifier
        >>> model = RemovableClassifier("squared").fit([[1, 0], [0, 1]], [0, 1], ids=["ann", "bo"])
        >>> model.add([[1, 1]], [1], ids=["cy"]).number, model.ids_
        (1, ['ann', 'bo', 'cy'])
        """
        with self._lock:
            state, report = self._require_rows(), self.removal_report_
            pending = self._pending("add", state.ledger, signing_key, groups is not None)
            given = intake.more_rows(X, y, head := head_of(self))
            is_public = report.classes_public
            classes = admission.widened_classes(self.classes_, new_classes, given.labels, is_public)
            indices = class_indices(given.labels, classes)
            people = admission.row_groups(groups, ids, given.X, y, given.x)
            names, people, back, index_ignored = admission.added_ids(
                ids, people, given.X, y, given.x, state, returning, exact
            )
            rows = self._relabelled(state.rows, self.classes_, classes, bool(people))
            values, cells = given.embedded(head.encoding).for_addition(head, rows.x)
            new = Retained.of(values, indices, names, people, cells)
            if not again:
                admission.require_new(rows, new, by_id=not state.numbered)
            rows = admission.grown(rows, new, report.guarantee)
            state = replace(state, rows=rows, index_ignored=index_ignored)
            self._update(replace(pending, returned_ids=back), state, classes)
            return self.certificate_

    def forget(
        self,
        ids: Any = None,
        *,
        groups: Any = None,
        exact: bool = False,
        skip_unknown: bool = False,
        row_numbers: bool = False,
        signing_key: SigningKey | None = None,
    ) -> Certificate:
        """Drop every row of these ids, update the weights, and add a certificate to the ledger.

        Parameters
        ----------
        ids
            One id or several. If one is unknown or already forgotten, or if an id that looks like
            one of them would be kept, nothing changes.
        groups
            In place of `ids`, whole people. The certificate names them, and none of their rows.
        exact
            Ids that only look like these are different people's, and are kept.
        skip_unknown
            Go on past the ids that the model does not hold.
        row_numbers
            The ids are row numbers from 0, though the fit's frame had another index.

        Returns
        -------
        Certificate
            That of the new weights. If there is nothing to erase, it is the latest one that forgot
            any of these ids, or else the current one, and hides every other id.
        """
        with self._lock:
            state = self._require_rows()
            asked, unit = erasure.asked_for(ids, groups, state)
            names, skipped = erasure.erased_ids(
                asked, unit, state, exact=exact, skip_unknown=skip_unknown, row_numbers=row_numbers
            )
            if not names and (skipped or not self._has_empty_class()):
                earlier = ledger.certificates_of(skipped, state.ledger, unit)
                return earlier[-1] if earlier else state.ledger[-1].only(())
            pending = self._pending("forget", state.ledger, signing_key, bool(state.rows.groups))
            joined = erasure.were_joined(names, unit, state)
            pending = replace(pending, ids=names, unit=pending.unit and unit, joined=joined)
            positions = state.rows.positions(names, unit)
            rest = replace(state, rows=state.rows.without(positions))
            self._update(pending, rest, self.classes_, positions if names else None)
            state.rows.wipe(positions)
            return self.certificate_

    def train_private(
        self,
        estimator: Any,
        *,
        public: Any = None,
        start: Any = None,
        signing_key: SigningKey | None = None,
    ) -> Any:
        """Fit a private model on the retained rows, and enter it in the ledger.

        Each later erasure's certificate lists it. So that none goes unrecorded, this model is first
        saved to the file that it was loaded from or first saved to, and to the one it was last.
        A signed store signs it, for `PrivateClassifier.verify_certificate`.

        Parameters
        ----------
        estimator
            A `PrivateClassifier`, of which a fitted clone is returned. It protects the groups, or
            else the ids. If it has no `classes`, it takes those that this model was given. It takes
            this model's embedder and declared columns, and makes an encoding of its own. Its budget
            also pays for the earlier private models, if it has not yet.
        public, start
            As in `PrivateClassifier.fit`. The start must be a private model of this ledger, since
            nobody could say whom any other has seen.

        Examples
        --------
        >>> from refimpl import PrivateClassifier, RemovableClassifier
        >>> model = RemovableClassifier("squared", classes=[0, 1])
        >>> _ = model.fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1])
        >>> private = model.train_private(PrivateClassifier(epsilon=2.0))
        >>> round(model.forget(2).private_epsilon, 6)
        2.0
        """
        with (
            self._lock,
            noting_charges(),
            store.publishing(self._homes, state := self._require_rows(), only_reads=False) as files,
        ):
            pending = self._pending("publish", state.ledger, signing_key, bool(state.rows.groups))
            self.check_records()  # the new certificate repeats the last one's hashes
            private = private_models.clone_for(estimator, self, state)
            for file in files:
                store.require_own(file, self._contents(state), state.ledger)
            self.__dict__.update(
                private_models.fit_and_enter(pending, private, self, state, public, start)
            )
            for file in files:
                store.save(file, self._contents(self._state), self._require_rows(), (), False)
            return private

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            attributes = {**super().__getstate__(), "signing_key": None}
            for name in ("_mutex", "_solver"):
                attributes.pop(name, None)
            if self._state is not None:
                attributes["_state"] = replace(self._state, rows=self._state.rows.compact())
            return attributes

    def __setattr__(self, name: str, value: Any) -> None:
        # scikit-learn prints the parameters in a repr and in a search's log.
        super().__setattr__(name, signatures.printable(value) if name == "signing_key" else value)

    def _head(self) -> Head:
        return head_of(self)

    def _head_contents(self) -> container.Contents:
        return head_contents(self, store.SETTINGS)

    def _fill_head(self, contents: container.Contents) -> None:
        fill_head(self, contents, store.SETTINGS, self.removal_report_.classes_public)
        self.class_weight = dict(self.removal_report_.class_weight) or None

    def _use_embedder(self, embedder: Any) -> None:
        use_embedder(self, embedder)

    def _check_settings(self) -> Guarantee:
        known_backend(self.backend)
        self._key(number=0)
        ledger.signer((), self.signing_key)
        raw.own_embedder(self.embedder)
        has_text = bool(TableReader(self.columns, self.text).text)
        if self.embedder is not None and self.columns is not None and not has_text:
            raise ValueError("with columns, an embedder needs text=, the columns that it embeds")
        settings.check_class_weight(self.class_weight)
        return settings.linear_head_guarantee(**{n: getattr(self, n) for n in store.SETTINGS})

    def _key(self, number: int) -> NoiseKey:
        """Under a seed too, each publication has noise of its own."""
        require_eager()
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        return key_on_stream(self.random_state, number)

    def _pending(
        self, action: str, entries: Ledger, key: SigningKey | None, grouped: bool
    ) -> PendingEntry:
        signer = ledger.signer(entries, self.signing_key if key is None else key)
        return PendingEntry(action, now(), signer, unit="group" if grouped else None)

    def _carried_over(
        self, state: RemovalState, layout: dict[str, Any], overwrite: bool
    ) -> dict[str, Any]:
        """A refit of the same people keeps their files, and of the same rows their columns."""
        if self._state is None or not self._homes:
            return {}
        same_people, same_rows = self._state.overlap(state)
        is_linked = state.ledger or (same_people and not overwrite)
        kept: dict[str, Any] = {"_homes": self._homes if is_linked else ()}
        if same_rows and file_columns(self):
            kept["_columns"] = file_columns(self)
            if "feature_names_in_" in vars(self).keys() - layout.keys():
                kept["feature_names_in_"] = self.feature_names_in_
        return kept

    def _relabelled(
        self, rows: Retained, old: Array, new: Array, grouped: bool = False
    ) -> Retained:
        if len(new) == len(old) and (rows.groups or not grouped):
            return rows
        # The rows are hashed anew, which would make a changed one look sound.
        self._require_rows().check(hash_again=True)
        return rows.relabelled(old, new, grouped)

    def _update(
        self, pending: PendingEntry, state: RemovalState, labelled: Array, removed: Array = None
    ) -> None:
        """Solve on the rows of `state`, whose labels count the classes `labelled`, and publish."""
        report, last, head = self.removal_report_, state.ledger[-1], head_of(self)
        if self._solver is None:  # from a file, whose changed rows a certificate would make sound
            self._require_rows().check()
            check_certificate(last, {})
        classes = labelled if report.classes_public else state.rows.occurring(labelled)

        def start(zeros: Array) -> Array:
            # Any but the certified weights could hold a trace of a forgotten row.
            if self.weights_sha256() == last.weights_sha256:
                known = dict(zip(self.classes_.tolist(), self._weights(), strict=True))
                return np.stack([known.get(name, zeros[0]) for name in classes.tolist()])
            return zeros

        update = updates.new_weights(
            pending,
            replace(report, class_weight=settings.fitted_weights(state.ledger, classes)),
            replace(state, rows=self._relabelled(state.rows, labelled, classes)),
            classes,
            self._key(number=len(state.ledger)),
            self.coef_,
            self.backend,
            hashed_with(head.embedder, head.encoding),
            start=start,
            solver=self._solver,
            removed=removed,
        )
        self.__dict__.update(update, classes_=classes)
