import errno
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import refimpl
from refimpl import Budget, PrivateClassifier, container
from tests import SAMPLES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def model(blobs, path):
    model = PrivateClassifier(classes=range(3), random_state=987654321, budget=Budget(2, 1e-5))
    model.fit(*blobs()).save(path)
    return model


@pytest.mark.parametrize(
    "classes", [[3, 5, 2**40], ["007", "NA", "né"], [0.5, 1.0, 2.0], [False, True]]
)
def test_a_model_from_any_library_comes_back_whole(library, blobs, path, classes):
    values, y = blobs(classes=len(classes))
    x = library.array(values, library.floats[-1])
    model = PrivateClassifier(np.float32(2), classes=classes, method="adam", steps=np.int64(3))
    model.fit(x, np.array(classes)[y]).save(path)
    for loaded in (refimpl.load(path), PrivateClassifier.load(path)):
        assert loaded.get_params() == model.get_params()
        assert loaded.privacy_report_ == model.privacy_report_
        np.testing.assert_array_equal(loaded.classes_, model.classes_, strict=True)
        np.testing.assert_array_equal(
            library.host(loaded.predict_proba(x)), library.host(model.predict_proba(x))
        )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_sample_of_each_format_version_opens(version):
    model = refimpl.load(sample := SAMPLES / f"private_classifier_v{version}.safetensors")
    expected = json.loads(sample.with_suffix(".json").read_text())
    assert container.read(sample).version == version
    assert model.classes_.tolist() == expected["classes"]
    assert model.feature_names_in_.tolist() == expected["feature_names"]
    assert model.privacy_report_.epsilon == expected["epsilon"]
    assert len(model.privacy_report_.releases) == expected["releases"]
    with pytest.warns(UserWarning, match="feature names"):
        probabilities = model.predict_proba(expected["rows"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-6)


def test_the_sample_of_version_2_vectors_opens():
    contents = container.read(SAMPLES / "vectors_v2.safetensors")
    document = json.loads((SAMPLES / "vectors_v1.json").read_text())
    assert (contents.version, contents.kind) == (2, document["kind"])
    assert contents.tensors["0/expected/result"] == document["cases"][0]["expected"]["result"]


def test_saving_a_loaded_model_loses_nothing(path):
    sample = SAMPLES / "private_classifier_v1.safetensors"
    refimpl.load(sample).save(path)
    expected = container.read(sample).sections
    expected["config"] |= {"unit": None, "class_weight": None, "multilabel": False}  # version 2's
    expected["report"] |= {"public_examples": 0, "backend": None}
    expected["report"] |= dict.fromkeys(["start_sha256", "total_mu", "handover"])  # of a start
    assert container.read(path).sections == expected


def test_the_file_holds_no_seed(model, path):
    assert b"987654321" not in path.read_bytes()
    assert refimpl.load(path).random_state is None
    assert refimpl.load(path).privacy_report_.seeded


def test_weights_in_fortran_order_are_not_scrambled(model, path):
    model.coef_ = np.asfortranarray(model.coef_)
    model.save(path)
    np.testing.assert_array_equal(refimpl.load(path).coef_, model.coef_)


def test_changing_settings_after_a_fit_does_not_change_what_the_file_claims(model, path):
    model.set_params(epsilon=0.01, method="newton").save(path)
    loaded = refimpl.load(path)
    assert loaded.privacy_report_.epsilon == pytest.approx(1)
    assert loaded.privacy_report_.method == "auto"


def test_a_changed_byte_or_a_short_file_is_refused(model, path):
    whole = path.read_bytes()
    for at in range(0, len(whole), 23):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                refimpl.load(path)


def test_foreign_and_future_files_are_refused(model, path):
    contents = container.read(path)
    container.write(path, replace(contents, kind="Encoder"))
    with pytest.raises(ValueError, match="'Encoder', not a PrivateClassifier"):
        refimpl.load(path)
    container.write(path, replace(contents, tensors={}))
    with pytest.raises(ValueError, match="not a valid PrivateClassifier"):
        refimpl.load(path)
    safetensors.numpy.save_file(contents.tensors, path)
    with pytest.raises(ValueError, match="not saved by refimpl"):
        refimpl.load(path)
    safetensors.numpy.save_file(contents.tensors, path, {"format_version": "99", "kind": "new"})
    with pytest.raises(ValueError, match="upgrade refimpl"):
        refimpl.load(path)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    model.coef_ = model.coef_ + 1
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        model.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_saving_over_a_file_keeps_its_permissions(model, path):
    path.chmod(0o600)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
