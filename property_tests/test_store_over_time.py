"""A store under any sequence of additions, erasures, private models, kills and trips to a file."""

import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from refimpl import PrivateClassifier, RemovableClassifier, VerificationError
from refimpl.accounting import gaussian_epsilon

WIDTH, CLASSES = 4, 3
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
batches = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, CLASSES - 1)), min_size=1, max_size=6
)


class Store(RuleBasedStateMachine):
    def __init__(self, library, loss, folder):
        super().__init__()
        self.library, self.loss, self.file = library, loss, Path(folder, "model")
        self.rows, self.erased, self.erasures, self.private = [], set(), [], 0

    def new_model(self):
        return RemovableClassifier(self.loss, classes=range(CLASSES), **self.settings)

    def new_rows(self, batch):
        noise = self.rng.normal(0, 0.5, (len(batch), WIDTH))
        return [(np.eye(WIDTH)[y] + z, y, name) for (name, y), z in zip(batch, noise, strict=True)]

    def columns(self, rows):
        x, y, ids = zip(*rows, strict=True)
        return self.library.array(np.array(x)), list(y), list(ids)

    def exported(self):
        self.model.export(self.file.with_name("export"))
        return RemovableClassifier.load(self.file.with_name("export"))

    @initialize(
        batch=batches,
        seed=st.integers(0, 2**32),
        l2_reg=st.sampled_from([1e-5, 1e-2]),
        class_weight=st.sampled_from([None, {0: 5.0}]),
    )
    def fit(self, batch, seed, **settings):
        self.rng, self.settings = np.random.default_rng(seed), settings
        self.rows = self.new_rows(batch)
        self.model = self.new_model().set_params(signing_key=KEY).fit(*self.columns(self.rows))

    @rule(batch=batches)
    def add(self, batch):
        rows, back = self.new_rows(batch), self.erased & {name for name, _ in batch}
        if back:
            with pytest.raises(ValueError, match="was forgotten"):
                self.model.add(*self.columns(rows))
        assert {*self.model.add(*self.columns(rows), returning=back).returned_ids} == back
        self.rows, self.erased = self.rows + rows, self.erased - back

    @precondition(lambda self: len({name for *_, name in self.rows}) > 1)
    @rule(data=st.data())
    def forget(self, data):
        held = sorted({name for *_, name in self.rows})
        gone = data.draw(st.sets(st.sampled_from(held), min_size=1, max_size=len(held) - 1))
        before, certificate = self.exported(), self.model.forget(sorted(gone))
        assert len(certificate.private_models) == self.private
        with pytest.raises(VerificationError, match="from before the erasure"):
            before.verify_certificate(certificate, KEY.public_key())
        self.rows = [row for row in self.rows if row[-1] not in gone]
        self.erased |= gone
        self.erasures.append(certificate.only(min(gone)))

    @precondition(lambda self: self.private < 2)
    @rule()
    def publish(self):
        self.model.train_private(PrivateClassifier(steps=1))
        self.private += 1

    @rule()
    def save_and_load(self):
        self.model.save(self.file)
        backend = self.model.backend
        self.model = RemovableClassifier.load(self.file, backend=backend, signing_key=KEY)

    @invariant()
    def is_a_fresh_fit_on_the_retained_rows(self):
        assert self.model.verify()
        assert self.model.ids_ == [name for *_, name in self.rows]
        x, y, _ = zip(*self.rows, strict=True)
        # At so large an ε the fresh fit has next to no noise.
        fresh = self.new_model().set_params(epsilon=1e4).fit(np.array(x, np.float32), y)
        ours, theirs = self.model.certificate_, fresh.certificate_
        gap = self.exported().coef_ - fresh.coef_
        assert np.abs(gap).max() <= 2 * ours.radius + 7 * (ours.sigma + theirs.sigma)

    @invariant()
    def its_export_follows_every_erasure(self):
        export = self.exported()
        assert all(export.verify_certificate(each, KEY.public_key()) for each in self.erasures)


@pytest.mark.thorough(library=["torch cpu", "array_api_strict cpu"], loss=["logistic"])
@pytest.mark.thorough(library=["jax cpu"])  # it compiles anew for each number of rows
@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_after_any_history_the_model_is_a_fresh_fit_on_its_rows(library, loss, tmp_path):
    few = settings(max_examples=max(3, settings.default.max_examples // 10), stateful_step_count=12)
    run_state_machine_as_test(
        lambda: Store(library, loss, tempfile.mkdtemp(dir=tmp_path)), settings=few
    )


class Killed(BaseException):
    pass


class Published(NamedTuple):
    model: PrivateClassifier | None
    """None if the process died before it was handed out."""
    number: int
    mu: float
    rows: frozenset
    """Each row that it was trained on, as (id, person)."""
    start: "Published | None"

    @property
    def chain(self):
        return [self, *(self.start.chain if self.start else ())]

    def saw(self, unit, name):
        return any(row[unit == "group"] == name for row in self.rows)


kills = st.sampled_from([None, None, None, "before", "after"])


class Audit(RuleBasedStateMachine):
    """A store on disk, beside a plain record of which model was trained on which rows."""

    def __init__(self, folder):
        super().__init__()
        self.file, self.rng = Path(folder, "store"), np.random.default_rng(0)
        self.count, self.models, self.erasures, self.lost = 0, [], [], []
        x, y, ids, people = self.new_rows([0, 0, 1, 1, 2, 3])
        model = RemovableClassifier("squared", classes=range(CLASSES), signing_key=KEY)
        model.fit(x, y, ids, groups=people).save(self.file)
        self.rows, self.gone = {*zip(ids, people, strict=True)}, set()

    def new_rows(self, people):
        ids = [*range(self.count, self.count + len(people))]
        y, self.count = np.array(ids) % CLASSES, ids[-1] + 1
        return np.eye(WIDTH)[y] + self.rng.normal(0, 0.5, (len(y), WIDTH)), y, ids, people

    def request(self, act, kill):
        """Its result, if it gave one. A kill comes just `before` or `after` the file's rename."""
        rename, result = os.replace, None

        def dying(*names):
            if kill != "before":
                rename(*names)
            if kill:
                raise Killed

        try:
            editing = RemovableClassifier.editing(self.file, signing_key=KEY)
            with mock.patch("os.replace", dying), editing as store:
                result = act(store)
        except Killed:
            assert kill
        self.store = RemovableClassifier.load(self.file)
        return result

    @initialize()
    def load(self):
        self.store = RemovableClassifier.load(self.file)

    @rule(people=st.lists(st.integers(0, 4), min_size=1, max_size=3), kill=kills)
    def add(self, people, kill):
        (x, y, ids, _), back = self.new_rows(people), self.gone & {*people}
        self.request(lambda store: store.add(x, y, ids, groups=people, returning=back), kill)
        if kill != "before":
            self.rows, self.gone = self.rows | {*zip(ids, people, strict=True)}, self.gone - back

    @precondition(lambda self: len({person for _, person in self.rows}) > 1)
    @rule(data=st.data(), unit=st.sampled_from(["row", "group"]), kill=kills)
    def forget(self, data, unit, kill):
        held = sorted({row[unit == "group"] for row in self.rows})
        names = data.draw(
            st.sets(st.sampled_from(held), min_size=1, max_size=min(2, len(held) - 1))
        )
        role = "ids" if unit == "row" else "groups"
        certificate = self.request(lambda store: store.forget(**{role: names}), kill)
        if kill == "before":
            self.lost.append(certificate)
            return
        self.erasures += [certificate.only(name) for name in names]
        self.rows = {row for row in self.rows if row[unit == "group"] not in names}
        self.gone |= names if unit == "group" else set()

    @rule(data=st.data(), epsilon=st.sampled_from([0.5, 2.0]), kill=kills)
    def publish(self, data, epsilon, kill):
        start = data.draw(st.sampled_from([*(m for m in self.models[::-1] if m.model), None]))
        estimator, number = PrivateClassifier(epsilon, steps=1), len(self.store.ledger_)
        model = self.request(
            lambda s: s.train_private(estimator, start=start and start.model), kill
        )
        assert (model is None) == bool(kill)
        if kill != "before":
            mu = self.store.certificate_.private_models[0].mu
            self.models.append(Published(model, number, mu, frozenset(self.rows), start))

    @staticmethod
    def due(models, unit, name):
        """The least ε that is proved for these models together."""
        mu = math.hypot(*(model.mu for model in models if model.saw(unit, name)))
        return mu and gaussian_epsilon(mu * (2 if unit == "row" else 1), 1e-5) * (1 - 1e-9)

    @invariant()
    def it_holds_the_rows_that_it_should(self):
        assert {*zip(self.store.ids_, self.store.groups_, strict=True)} == self.rows

    @invariant()
    def verify_claims_no_more_than_is_true(self):
        for own in (own for own in self.models if own.model):
            for erasure in self.erasures + self.lost:
                if erasure in self.lost or own.number < erasure.number:
                    with pytest.raises(VerificationError):
                        own.model.verify_certificate(erasure, KEY.public_key())
                    continue
                found = own.model.verify_certificate(erasure, KEY.public_key())
                assert found.epsilon >= self.due(own.chain, erasure.unit, *erasure.ids)
                is_clean = own.chain[-1].number > erasure.number and not found.came_back
                assert found.never_saw == is_clean == (found.epsilon == 0)

    @invariant()
    def certificates_and_lookup_count_every_model_that_saw_the_rows(self):
        for erasure in self.erasures:
            earlier = [own for own in self.models if own.number < erasure.number]
            assert erasure.private_epsilon >= self.due(earlier, erasure.unit, *erasure.ids)
        asked = {(erasure.unit, *erasure.ids) for erasure in self.erasures}
        for unit, name in asked | {*zip(("row", "group"), min(self.rows), strict=True)}:
            found = self.store.lookup(**{"id" if unit == "row" else "group": name})
            heirs = {m.number for m in self.models if any(own.saw(unit, name) for own in m.chain)}
            assert heirs <= {model.number for model in found.private_models}
            assert found.private_epsilon >= self.due(self.models, unit, name)

    def teardown(self):
        assert RemovableClassifier.load(self.file).verify()


def test_no_certificate_claims_more_than_who_has_seen_whom_allows(tmp_path):
    few = settings(max_examples=max(4, settings.default.max_examples // 10), stateful_step_count=14)
    run_state_machine_as_test(lambda: Audit(tempfile.mkdtemp(dir=tmp_path)), settings=few)
