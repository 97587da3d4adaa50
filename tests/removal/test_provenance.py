"""A signed store's private model is checked against an erasure, with the public key alone."""

import copy
import math

import numpy as np
import pytest

import refimpl
from refimpl import PrivateClassifier, RemovableClassifier, VerificationError, container
from refimpl.accounting import gaussian_epsilon
from tests import SAMPLES

PEOPLE = [f"c-{row // 2}" for row in range(60)]


@pytest.fixture
def store(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("key", "other"):
        refimpl.keygen(name)
    model = RemovableClassifier("squared", classes=range(3), signing_key="key")
    return model.fit(*blobs(60), PEOPLE)


def published(store, change=lambda contents: None, **more):
    store.train_private(PrivateClassifier(), **more).save("model")
    change(contents := container.read("model"))
    container.write("model", contents)
    return refimpl.load("model")


def test_only_a_later_model_of_the_same_ledger_passes(store, blobs):
    before, backup = published(store), copy.deepcopy(store).set_params(signing_key="key")
    certificate = store.forget(["c-1", "c-2"]).only("c-1")
    backup.forget("c-3")
    after = published(store)
    found = after.verify_certificate(certificate, "key.pub")
    assert (found.never_saw, found.epsilon, found.through) == (True, 0, ())
    for model, given, key, cause in [
        (before, certificate, "key", "from before the erasure"),
        (published(backup), certificate, "key", "restored backup"),
        (after, certificate, "other", "another key"),
        (after, store.ledger_[0], "key", "no erased id"),
        (copy.deepcopy(after).fit(*blobs(60), PEOPLE), certificate, "key", "not signed"),
    ]:
        with pytest.raises(VerificationError, match=cause):
            model.verify_certificate(given, f"{key}.pub")


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.tensors.update(coef=c.tensors["coef"] + 1e-3),
        lambda c: c.tensors.update(marks=c.tensors["marks"][::-1]),
        lambda c: c.sections["config"]["classes"].reverse(),
        lambda c: c.sections["report"].update(epsilon=0.5),
        lambda c: c.sections["report"].update(unit="row"),
        lambda c: c.sections["provenance"].update(starts=[]),
    ],
)
def test_a_changed_file_fails(store, change):
    first = published(store)
    certificate = store.forget("c-1")
    with pytest.raises(VerificationError, match="does not match its signature"):
        published(store, change, start=first).verify_certificate(certificate, "key.pub")


def test_a_chain_of_starts_is_counted(store, blobs):
    first, _ = published(store), published(store)
    second = published(store, start=first)
    certificate = store.forget("c-1")
    last = published(store, start=published(store, start=second))
    found, mu = last.verify_certificate(certificate, "key.pub"), first.privacy_report_.mu
    assert not found.never_saw
    assert len(found.through) == 2
    assert found.epsilon == pytest.approx(gaussian_epsilon(math.sqrt(2) * mu, 1e-5))
    assert published(store).verify_certificate(certificate, "key.pub").never_saw
    seen = store.lookup("c-1")
    starts = [(model.number, model.start) for model in seen.private_models]
    assert starts == [(1, None), (2, None), (3, 1), (5, 3), (6, 5)]
    assert seen.private_epsilon == certificate.private_epsilon
    ledger, unknown = store.ledger_, PrivateClassifier(classes=range(3)).fit(*blobs(60), PEOPLE)
    with pytest.raises(ValueError, match="not a private model of this store"):
        published(store, start=unknown)
    assert store.ledger_ == ledger


def test_a_person_who_came_back_was_seen(store, blobs):
    certificate = store.forget(["c-1", "c-2"])
    store.add(*blobs(1), ["c-1"], returning="c-1")
    model = published(store)
    found = model.verify_certificate(certificate, "key.pub")
    assert (found.never_saw, found.came_back) == (False, ("c-1",))
    assert found.epsilon == pytest.approx(gaussian_epsilon(2 * model.privacy_report_.mu, 1e-5))
    assert model.verify_certificate(certificate.only("c-2"), "key.pub").never_saw


def test_the_file_is_alike_whatever_the_ledger_holds(store, blobs):
    files = []
    for requests in (["c-1"], ["c-2", "c-3", "c-4"]):
        for name in requests:
            store.forget(name)
        published(store)
        files.append(container.read("model"))
    one, other = (file.sections["provenance"] for file in files)
    assert {name for name in one if one[name] != other[name]} == {"nonce", "signature"}
    assert one.keys() == {"public_key", "starts", "nonce", "signature"}
    marks = np.concatenate([file.tensors["marks"] for file in files])
    assert marks.shape == (2 * 4096, 8)
    assert len(np.unique(marks, axis=0)) == len(marks)
    text = str([file.sections for file in files])
    for entry in store.ledger_:
        assert not any(part in text for part in (entry.sha256, entry.store, entry.time))


def test_the_samples_of_a_table_with_groups_and_a_start_still_verify():
    store, model = (
        refimpl.load(SAMPLES / f"removable_table_{name}_v3.safetensors")
        for name in ("store", "private")
    )
    erasure = store.lookup(group="c-1").certificate
    found = model.verify_certificate(erasure, SAMPLES / "removable_table_v3.pub")
    assert found.epsilon == pytest.approx(1)
    assert store.verify()
