import copy
import json
import pickle
import re
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import refimpl
from refimpl import (
    Certificate,
    PrivateClassifier,
    RemovableClassifier,
    VerificationError,
    container,
)
from refimpl.removal.certificate import own_hash
from tests import SAMPLES
from tests.removal.forging import sealed, with_ledger

PEM = serialization.Encoding.PEM


@pytest.fixture
def model(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("key", "other"):
        refimpl.keygen(name)
    model = RemovableClassifier("squared", classes=range(3), class_weight={0: 2}, signing_key="key")
    return model.fit(*blobs(60), ids=[f"person-{row // 2}" for row in range(60)])


def exported(model, change=lambda contents: None):
    model.export("export")
    contents = container.read("export")
    change(contents)
    container.write("export", contents)
    return RemovableClassifier.load("export")


def changed(value):
    if isinstance(value, str):
        return value[:-1] + "01"[value[-1] == "0"]
    if isinstance(value, list):
        return value[:-1]
    return not value if isinstance(value, bool) else value - 1


def test_an_export_follows_its_own_certificate_and_every_earlier_one(model, blobs):
    model.forget("person-1")
    model.add(*blobs(4), ["new"] * 4)
    export = exported(model)
    model.train_private(PrivateClassifier(steps=1))  # a later certificate of the same weights
    assert all(export.verify_certificate(entry, "key.pub") for entry in model.ledger_)
    export.export("again")
    assert RemovableClassifier.load("again").verify_certificate(model.ledger_[1], "key.pub")


def test_any_changed_field_is_refused(model):
    model.train_private(PrivateClassifier(steps=1))
    certificate = model.forget(["person-1", "person-2"]).only("person-1")
    export, values = exported(model), json.loads(certificate.to_json())
    absent = {"returned_ids", "extract_of", "unit", "joined", "encoding_share"}
    assert {field.name for field in fields(Certificate)} - values.keys() == absent
    forgeries = [values | {name: changed(value)} for name, value in values.items()]
    forgeries += [{n: v for n, v in values.items() if n != name} for name in values]
    (listed,) = values["private_models"]
    forgeries += [
        values | {"private_models": [listed | {n: changed(v)}]} for n, v in listed.items()
    ]
    forgeries += [
        values | {"ids": ["person-3"]},
        values | {"ids": [], "returned_ids": ["person-1"]},
        values | {"signature": values["signature"].upper()},
        values | {"note": "approved"},
    ]
    for forged in forgeries:
        with pytest.raises(VerificationError, match=r"has been changed|not a certificate"):
            Certificate.from_json(json.dumps(forged))
    with pytest.raises(VerificationError, match="repeated"):
        Certificate.from_json('{"ids": ["person-3"], ' + certificate.to_json()[1:])

    forged = replace(certificate, ids=("person-3",))
    with pytest.raises(VerificationError, match="its own hash"):
        export.verify_certificate(forged, "key.pub")
    with pytest.raises(VerificationError, match="its signature"):
        export.verify_certificate(sealed(forged), "key.pub")
    forged = replace(forged, public_key=None, signature=None)
    with pytest.raises(VerificationError, match="is not signed"):
        export.verify_certificate(sealed(forged), "key.pub")


def test_a_wrong_key_another_store_an_earlier_model_and_a_backup_are_refused(model, blobs):
    before, backup = exported(model), copy.deepcopy(model)
    certificate = model.forget("person-1")
    with pytest.raises(VerificationError, match="signed with another key"):
        exported(model).verify_certificate(certificate, "other.pub")
    with pytest.raises(VerificationError, match="from before the erasure"):
        before.verify_certificate(certificate, "key.pub")
    for name in ("person-2", "person-3"):  # at the erasure's place, and past it
        backup.forget(name, signing_key="key")
        with pytest.raises(VerificationError, match="never made this request"):
            exported(backup).verify_certificate(certificate, "key.pub")
    for key, cause in (
        ("key", "from another store"),
        ("other", "model's own"),
        (None, "not signed"),
    ):
        other = RemovableClassifier("squared").fit(*blobs(60), signing_key=key)
        with pytest.raises(VerificationError, match=cause):
            exported(other).verify_certificate(certificate, "key.pub")


def test_an_old_model_cannot_borrow_a_new_ones_records(model):
    old, backup = model.coef_.copy(), copy.deepcopy(model)
    certificate = model.forget("person-1")
    export = exported(model, lambda contents: contents.tensors.update(coef=old))
    with pytest.raises(VerificationError, match="weights or the classes are not those"):
        export.verify_certificate(certificate, "key.pub")

    def claim_the_erasure(contents):
        contents.tensors["history"] = history = contents.tensors["history"].copy()
        history[1] = np.frombuffer(bytes.fromhex(certificate.sha256), np.uint8)

    for name in ("person-2", "person-3"):
        backup.forget(name, signing_key="key")
    with pytest.raises(VerificationError, match="list of earlier certificates"):
        exported(backup, claim_the_erasure).verify_certificate(certificate, "key.pub")


def test_no_other_id_can_be_read_or_confirmed(model, tmp_path):
    whole = model.forget(["person-1", "person-2"])
    own, export = Certificate.from_json(whole.only("person-2").to_json()), exported(model)
    assert export.verify_certificate(own, "key.pub")
    assert (own.ids, own.sha256) == (("person-2",), whole.sha256)
    public = (tmp_path / "export").read_bytes()
    for name, salt in zip(whole.ids, whole.id_salts, strict=True):
        assert (name in own.to_json()) == (salt in own.to_json()) == (name == "person-2")
        assert name.encode() not in public
        assert salt.encode() not in public
    with pytest.raises(ValueError, match="does not name the id 'person-1'"):
        own.only("person-1")
    with pytest.raises(VerificationError, match="hides ids"):
        with_ledger(model, "forged", model.ledger_[0], own).check_records()


def test_an_unsigned_certificate_hides_the_other_ids_too(blobs):
    x, y = blobs(60)
    model = RemovableClassifier("squared").fit(x, y, ids=[f"person-{row}" for row in range(60)])
    pair = ["person-1", "person-2"]
    for whole in (model.forget(pair), model.add(x[1:3], y[1:3], pair, returning=pair)):
        own = Certificate.from_json(whole.only("person-1").to_json())
        assert (own.ids + own.returned_ids, own.sha256) == (("person-1",), whole.sha256)
        assert "person-2" not in own.to_json()
        assert whole.id_salts[1] not in own.to_json()
        assert model.verify_certificate(own)
        with pytest.raises(VerificationError, match="has been changed"):
            Certificate.from_json(own.to_json().replace("person-1", "person-3"))


def test_an_earlier_releases_unsigned_certificate_gives_an_extract(tmp_path):
    model = RemovableClassifier.load(SAMPLES / "removable_store_v1.safetensors")
    whole = model.certificate_
    own = Certificate.from_json(whole.only("001").to_json())
    assert (whole.ids, own.ids, own.extract_of) == (("001", "010"), ("001",), whole.sha256)
    assert whole.rows_sha256 not in own.to_json()  # without it, the whole's hash confirms no guess
    assert not own.covers_later_models
    assert model.verify_certificate(own)
    for change in ({"ids": ("002",)}, {"epsilon": 0.1}):
        with pytest.raises(VerificationError, match="not in the ledger"):
            model.verify_certificate(sealed(own, **change))
    with pytest.raises(VerificationError, match="hides ids"):
        with_ledger(model, tmp_path / "forged", *model.ledger_[:-1], own).check_records()


def test_an_export_confirms_no_guess_at_an_unsigned_erasure(model, blobs):
    model = RemovableClassifier("squared", classes=range(3)).fit(*blobs(60))
    erasure = model.forget(17)
    model.train_private(PrivateClassifier(steps=1), signing_key="key")
    proof = exported(model).removal_report_.proof
    assert proof.history[-1] == own_hash(erasure)
    assert proof.history[-1] != own_hash(
        replace(erasure, rows_sha256=proof.certificate.rows_sha256)
    )
    assert model.verify()


def test_a_certificate_survives_a_trip_through_javascript(model):
    certificate = model.forget("person-1")
    whole = re.sub(r"\.0\b", "", certificate.to_json())
    assert whole != certificate.to_json()
    assert Certificate.from_json(whole).to_json() == certificate.to_json()


def test_a_signed_store_takes_no_other_entry(model, blobs):
    model.save("store")
    loaded = RemovableClassifier.load("store")
    requests = [
        lambda **key: loaded.forget("person-1", **key),
        lambda **key: loaded.add(*blobs(2), ["a", "b"], **key),
        lambda **key: loaded.train_private(PrivateClassifier(steps=1), **key),
    ]
    for request in requests:
        with pytest.raises(ValueError, match="takes no unsigned entry"):
            request()
        with pytest.raises(ValueError, match="is signed with the key"):
            request(signing_key="other")
    assert (loaded.ledger_, loaded.ids_) == (model.ledger_, model.ids_)
    first = model.certificate_
    unsigned = sealed(
        first, number=1, previous_sha256=first.sha256, public_key=None, signature=None
    )
    with pytest.raises(VerificationError, match="not signed with the key of those before"):
        with_ledger(copy.copy(model), "forged", first, unsigned).check_records()
    with pytest.raises(ValueError, match="signatures that this model lacks"):
        loaded.fit(*blobs(60), ids=model.ids_).save("store")


def test_no_file_or_pickle_holds_the_key(model, tmp_path):
    model.signing_key = key = serialization.load_pem_private_key(
        (tmp_path / "key").read_bytes(), None
    )
    model.forget("person-1")
    model.save("store")
    model.export("export")
    secret, pem = key.private_bytes_raw(), (tmp_path / "key").read_bytes().splitlines()[1]
    saved = [pickle.dumps(model), *((tmp_path / name).read_bytes() for name in ("store", "export"))]
    assert not any(form in data for data in saved for form in (secret, secret.hex().encode(), pem))
    assert pickle.loads(saved[0]).signing_key is None
    for name in ("key", "key.pub"):
        with pytest.raises(ValueError, match="holds a key"):
            model.export(name)


def test_a_bad_key_is_refused_with_the_cause(model, tmp_path):
    def written(key, lock=serialization.NoEncryption()):  # noqa: B008
        (tmp_path / "bad").write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock)
        )
        return "bad"

    with pytest.raises(ValueError, match="not an Ed25519 private key"):
        model.forget("person-1", signing_key="key.pub")
    with pytest.raises(ValueError, match="not an Ed25519 public key"):
        model.verify_certificate(model.certificate_, "key")
    with pytest.raises(ValueError, match="not an Ed25519 private key"):
        model.forget("person-1", signing_key=written(ec.generate_private_key(ec.SECP256R1())))
    lock = serialization.BestAvailableEncryption(b"word")
    with pytest.raises(ValueError, match="passphrase"):
        model.forget("person-1", signing_key=written(ed25519.Ed25519PrivateKey.generate(), lock))
    text = (tmp_path / "key").read_text()
    for secret in (text, text.encode(), text.splitlines()):
        with pytest.raises((OSError, TypeError), match="path of a PEM file") as error:
            model.forget("person-1", signing_key=secret)
        assert text.splitlines()[1] not in str(error.value)
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert model.forget("person-1", signing_key="windows").number == 1


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("first", ["add", "forget", "train_private"])
def test_a_store_of_the_first_release_takes_rows_and_is_signed_from_then_on(first):
    shutil.copy(SAMPLES / "removable_store_v1.safetensors", "old")
    model = RemovableClassifier.load("old", signing_key="key")
    old, (name, *_) = model.ledger_, model.ids_
    requests = {
        "add": (np.ones((1, model.n_features_in_)), model.classes_[:1], [model.ids_[-1]]),
        "forget": (name,),
        "train_private": (PrivateClassifier(steps=1, classes=model.classes_),),
    }
    for request in sorted(requests, key=lambda request: request != first):
        getattr(model, request)(*requests[request])
        assert exported(model).verify_certificate(model.certificate_, "key.pub")
    model.save("old")
    model = RemovableClassifier.load("old")
    assert (model.verify(), model.ledger_[: len(old)]) == (True, old)
    assert [entry.number for entry in model.ledger_[len(old) :]] == [len(old) + n for n in range(3)]
    with pytest.raises(VerificationError, match="the certificate is not signed"):
        model.verify_certificate(old[-1], "key.pub")


def test_the_signed_samples_verify():
    key = SAMPLES / "removable_signed_v2.pub"
    store = RemovableClassifier.load(SAMPLES / "removable_signed_store_v2.safetensors")
    export = RemovableClassifier.load(SAMPLES / "removable_signed_export_v2.safetensors")
    own = Certificate.from_json((SAMPLES / "removable_signed_v2.json").read_text())
    assert [entry.action for entry in store.ledger_] == ["fit", "publish", "forget", "add"]
    assert (own.ids, own.private_epsilon) == (("row1",), pytest.approx(1))
    assert store.verify()
    assert all(export.verify_certificate(each, key) for each in (own, *store.ledger_))
