"""A store with ids and groups erases a row or a person, and its private models hide the person."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl import PrivateClassifier, RemovableClassifier, VerificationError
from refimpl.accounting import gaussian_epsilon
from tests import SAMPLES
from tests.removal.forging import sealed, with_ledger

TICKETS, PEOPLE = [f"t-{n}" for n in range(30)], [f"c-{n // 3}" for n in range(30)]


@pytest.fixture
def model(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RemovableClassifier("squared", classes=range(3)).fit(*blobs(30), TICKETS, groups=PEOPLE)


def test_a_row_or_a_whole_person_goes(model):
    row, whole = model.forget("t-0"), model.forget(groups="c-1")
    assert (row.ids, row.unit, whole.ids, whole.unit) == (("t-0",), "row", ("c-1",), "group")
    model.save("store")
    model = refimpl.load("store")
    assert model.ids_ == TICKETS[1:3] + TICKETS[6:]
    assert model.groups_ == PEOPLE[1:3] + PEOPLE[6:]
    assert model.verify()
    assert b'"t-4"' not in Path("store").read_bytes()
    assert b"t-4" not in pickle.dumps(model)
    assert (model.lookup(group="c-0").rows, model.lookup("t-1").group) == (2, "c-0")
    assert (model.lookup("t-0").certificate, model.lookup(group="c-1").certificate) == (row, whole)
    with pytest.raises(ValueError, match="look up a person"):
        model.lookup("t-4")


def test_a_row_is_hidden_at_twice_a_persons_mu(model):
    report = model.train_private(PrivateClassifier(steps=1)).privacy_report_
    of_row, of_person = (pytest.approx(gaussian_epsilon(k * report.mu, 1e-5)) for k in (2, 1))
    assert report.unit == "group"
    assert model.forget(groups="c-1").private_epsilon == of_person
    assert model.forget("t-0").private_epsilon == of_row
    assert model.lookup("t-0").private_epsilon == model.lookup("t-1").private_epsilon == of_row
    assert model.lookup(group="c-0").private_epsilon == of_person
    with pytest.raises(ValueError, match="would not protect"):
        model.train_private(PrivateClassifier(unit="row"))
    *earlier, last = model.ledger_
    with pytest.raises(VerificationError, match="misstates"):
        with_ledger(model, "forged", *earlier, sealed(last, private_epsilon=1.0)).verify()


def test_one_of_two_ids_that_a_private_model_joined_is_hidden_at_twice_its_mu(blobs, model):
    refimpl.keygen("key")
    model = RemovableClassifier("squared", classes=range(3), signing_key="key")
    first = model.fit(*blobs(30), ["ann", "Ann", *PEOPLE[2:]]).train_private(PrivateClassifier())
    whole, part = (
        pytest.approx(gaussian_epsilon(k * first.privacy_report_.mu, 1e-5)) for k in (1, 2)
    )
    assert model.lookup("ann").private_epsilon == part
    erasures = [model.forget("ann", exact=True)]
    model.save("store")
    model = RemovableClassifier.load("store", signing_key="key")
    erasures += [model.forget("Ann"), model.forget("c-1")]
    later = model.train_private(PrivateClassifier(), start=first)
    for erasure, due in zip(erasures, (part, part, whole), strict=True):
        assert erasure.private_epsilon == model.lookup(*erasure.ids).private_epsilon == due
        assert later.verify_certificate(erasure, "key.pub").epsilon == due
    assert model.verify()


def test_a_pickle_keeps_nothing_of_a_persons_ids_that_looked_alike(blobs):
    model = RemovableClassifier("squared")
    model.fit(*blobs(30), ["hiv-test", "HIV-test", *TICKETS[2:]], groups=PEOPLE)
    model.forget(groups="c-0")
    assert b"hiv" not in pickle.dumps(model).lower()


def test_a_person_whose_rows_went_one_by_one_is_not_called_a_stranger(model):
    model.forget(TICKETS[:3])
    with pytest.raises(ValueError, match="erased one by one"):
        model.lookup(group="c-0")


def test_a_doubtful_request_changes_nothing(model, blobs):
    model.forget("t-0")
    model.forget(groups="c-1")
    x, y = blobs(31)
    ledger, new = model.ledger_, (x[-1:] + 0.1, y[-1:])
    for request, cause in [
        (lambda: model.forget("c-2", skip_unknown=True), "among the groups"),
        (lambda: model.forget(groups="t-9", skip_unknown=True), "among the ids"),
        (lambda: model.forget(groups="C-2", skip_unknown=True), "is spelled"),
        (lambda: model.add(*new, ["t-50"]), "has groups"),
        (lambda: model.add(*new, ["t-50"], groups=["c-1"]), "was forgotten"),
        (lambda: model.add(*new, ["t-0"], groups=["c-0"]), "a new id"),
        (lambda: model.add(*new, ["t-1"], groups=["c-2"]), "two groups"),
        (lambda: model.fit(*new, ["t-50"], groups=["c-1"]), "brings back"),
        (lambda: model.fit(*new, ["c-1"], groups=["household-0"]), "brings back"),
        (lambda: model.fit(*new, ["t-50"]), "has groups"),
        (lambda: model.fit(*new, groups=["c-2"]), "need ids"),
    ]:
        with pytest.raises(ValueError, match=cause):
            request()
    assert model.ledger_ == ledger
    assert model.add(*new, ["t-4"], groups=["c-1"], returning="c-1").returned_ids == ("c-1",)
    assert model.lookup(group="c-1").came_back_with == 3
    assert model.verify()


def test_a_copy_that_missed_a_persons_erasure_publishes_nothing(model):
    model.save("store")
    with RemovableClassifier.editing("store") as other:
        other.forget(groups="c-1")
    for publish in (
        lambda: model.export("export"),
        lambda: model.train_private(PrivateClassifier()),
    ):
        with pytest.raises(ValueError, match="has forgotten rows"):
            publish()


def test_a_refit_may_not_join_rows_that_a_private_model_hid_apart(blobs):
    x, y = blobs(30)
    model = RemovableClassifier("squared", classes=range(3)).fit(x, y, TICKETS)
    model.train_private(PrivateClassifier(steps=1))
    with pytest.raises(ValueError, match="protect only apart"):
        model.fit(x + 0.01, y, TICKETS, groups=PEOPLE)
    with pytest.raises(ValueError, match="no groups yet"):
        model.add(x[:1] + 0.01, y[:1], ["t-50"], groups=["c-0"])


def test_a_refit_may_name_a_persons_rows_only_beside_their_group(blobs):
    (x, y), people = blobs(30), np.arange(30) // 3
    model = RemovableClassifier("squared", classes=range(3)).fit(x, y, people)
    model.train_private(PrivateClassifier(steps=1))
    with pytest.raises(ValueError, match="protect only together"):
        model.fit(x, y, range(30))
    assert model.fit(x, y, range(30), groups=people).forget(29).private_epsilon > 2


@pytest.mark.parametrize("name", ["store_v1", "store_v2", "weighted_store_v2"])
def test_a_store_of_a_release_takes_groups_and_signs_its_private_models(name, model):
    shutil.copy(SAMPLES / f"removable_{name}.safetensors", "old")
    refimpl.keygen("key")
    with RemovableClassifier.editing("old", signing_key="key") as old:
        who, row = old.ids_[0], 10**6 if isinstance(old.ids_[0], int) else "new"
        old.add(np.eye(1, old.n_features_in_), old.classes_[:1], [row], groups=[who])
        for person in (who, next(name for name in old.ids_ if name != who)):
            with pytest.raises(ValueError, match="also a group"):
                old.forget(person)
        certificate = old.forget(groups=who)
        private = old.train_private(PrivateClassifier(classes=old.classes_, steps=1))
    assert private.verify_certificate(certificate, "key.pub").never_saw
    old = refimpl.load("old")
    assert old.verify()
    assert {who, row}.isdisjoint(old.ids_)
