import csv
import errno
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import refimpl
from refimpl import RemovableClassifier, container, disk
from refimpl.cli import main
from tests import SAMPLES

HERE = Path(__file__).parent
TRAIN = "train data.csv --removable --label kind --id who"
FILE = Path("store/model.safetensors")
LOCK = "store/.model.safetensors.lock"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, blobs):
    """Runs a command in a folder with data.csv and its store. Row i belongs to f"{i // 2:03}"."""
    monkeypatch.chdir(tmp_path)
    with open("data.csv", "w", newline="") as file:
        rows = enumerate(zip(*blobs(), strict=True))
        csv.writer(file).writerow(["who", *"abcdefgh", "kind"])
        csv.writer(file).writerows([f"{i // 2:03}", *x, "xyz"[k]] for i, (x, k) in rows)

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, run.err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out

    run(f"{TRAIN} -o store")
    return run


def snapshot():
    files = (path for path in Path().rglob("*") if path.suffix != ".lock")
    return {path: path.is_file() and path.read_bytes() for path in files}


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_from_training_to_an_export(run, loss):
    run(f"{TRAIN} --loss {loss} --l2-reg 1e-3 --radius 1e-4 --epsilon 2 -o s")
    Path("ids.txt").write_text("008\r\n\r\n 009 \r\n", encoding="utf-16")
    certificate = run("forget s 007 --ids ids.txt --json")
    assert certificate["ids"] == ["007", "008", "009"]
    assert [certificate[key] for key in ("loss", "l2_reg", "radius", "epsilon")] == [
        *(loss, 1e-3, 1e-4, 2)
    ]
    assert len(refimpl.load("s").ids_) == 594
    Path("receipt.json").write_text(json.dumps(certificate, indent=2))
    assert run("verify s --certificate receipt.json --json")["verified"]
    assert "not in the ledger" in run("verify store --certificate receipt.json", 1) + run.err
    assert run("inspect s --json")["ledger"][-1] == certificate
    assert "'007', '008', '009'" in run("inspect s")

    run("export s -o public")
    facts = run("inspect public --json")
    assert facts["weights_sha256"] == certificate["weights_sha256"]
    assert (facts["holds_rows"], facts["ledger"]) == (False, [])
    assert run("predict public data.csv") == run("predict s data.csv")
    assert run("evaluate s data.csv --json")["accuracy"] > 0.95
    assert container.read("public").tensors.keys() == {"coef", "intercept"}
    assert b'\\"007' not in Path("public").read_bytes()


def test_integer_ids_and_row_numbers(run, blobs):
    x, y = blobs()
    np.savez("data.npz", X=x, y=y, person=np.arange(600) + 2**40)
    run("train data.npz --removable --id person -o people")
    assert run(f"forget people {2**40} --seed 0 --json")["ids"] == [2**40]
    assert [entry.seeded for entry in refimpl.load("people").ledger_] == [False, True]
    run("train data.npz --removable --ignore person -o numbered")
    run("forget numbered 007 --exact", status=1)
    assert run("forget numbered 7 --json")["ids"] == [7]


def test_no_file_holds_a_forgotten_row_even_after_a_killed_write(run, blobs, monkeypatch):
    x, _ = blobs()
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        run("forget store 000")
    assert len(disk.leftovers(FILE)) == 1
    run("forget store 005")
    held = b"".join(path.read_bytes() for path in Path("store").iterdir())
    assert [x[row].tobytes() in held for row in (9, 10, 11, 12)] == [True, False, False, True]
    assert FILE.stat().st_mode & 0o077 == FILE.parent.stat().st_mode & 0o077 == 0


def test_only_weights_and_hashes_depend_on_what_was_forgotten(blobs, tmp_path):
    x, y = blobs()
    saved = []
    for name, rows in (("short", 1), ("a much longer label", 3)):
        ids = ["gone"] * rows + [str(i) for i in range(600)]
        model = RemovableClassifier(classes=["0", "1", "2", "short", "a much longer label"])
        extra = np.full((rows, 8), rows, "f4")
        model.fit(np.vstack([extra, x]), [name] * rows + [*map(str, y)], ids)
        model.forget("gone")
        model.save(tmp_path / "model", overwrite=True)
        contents = container.read(tmp_path / "model")
        del contents.sections["report"]["certificate_sha256"], contents.sections["report"]["salt"]
        ledger = contents.tensors.pop("ledger").tobytes().splitlines()
        varies = re.compile("sha256|store|time|id_salts").search
        terms = [{k: v for k, v in json.loads(c).items() if not varies(k)} for c in ledger]
        random = ("coef", "intercept", "secret")
        tensors = {k: v.tobytes() for k, v in contents.tensors.items() if k not in random}
        saved.append((contents.sections, terms, tensors))
    assert saved[0] == saved[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("forget store 002 nobody", "id 'nobody' is unknown"),
        ("forget store 001 002", "already forgotten, by certificate 1"),
        ("forget store --ids everyone", "cannot forget every row"),
        ("forget store --ids blank", "blank holds no ids"),
        ("forget store --ids missing", "missing: No such file"),
        ("forget missing 002", "missing: No such file"),
        ("forget . 002", "not a store"),
        ("forget public 002", "was exported"),
        ("verify public", "was exported"),
        ("verify private", "checked with --public-key"),
        ("verify store --certificate blank", "blank: not a certificate"),
        (f"{TRAIN} -o store", "it exists"),
        (f"{TRAIN} -o data.csv", "it exists"),
        (f"{TRAIN} -o missing/store", "folder is missing"),
        (f"{TRAIN} --id nope -o new", "no column 'nope'"),
        (f"{TRAIN} --radius 1e-30 -o new", "could not reach the radius"),
        (f"export store -o {FILE}", "inside the store"),
        (f"export {FILE} -o {FILE}", "one of the inputs"),
        (f"predict store data.csv -o {FILE}", "inside the store"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, command, cause):
    run("forget store 001")
    run("export store -o public")
    shutil.copy(SAMPLES / "private_classifier_v2.safetensors", "private")
    Path("everyone").write_text("\n".join(refimpl.load("store").ids_))
    Path("blank").write_text("\n")
    before = snapshot()
    assert run(command, status=1) == ""
    assert cause in run.err
    assert run.err.count("\n") == 1
    assert snapshot() == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("forget store", "name the ids"),
        (f"{TRAIN} --method adam -o new", "--method does not go with --removable"),
        ("train data.csv --label kind --epsilon 1 --id who -o new", "--id needs --removable"),
        ("train data.csv --label kind -o new", "required: --epsilon"),
    ],
)
def test_bad_usage_exits_with_2(run, capsys, command, cause):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", ["forget store 002", f"{TRAIN} -o new"])
def test_a_full_disk_changes_nothing(run, monkeypatch, command):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot()
    monkeypatch.setattr(os, "fsync", full)
    assert run(command, status=1) == ""
    assert "No space left" in run.err
    assert snapshot() == before


@pytest.mark.parametrize("part", ["coef", "intercept", "rows", "labels", "ids", "ledger", "secret"])
def test_one_changed_byte_fails_verify_and_stops_forget(run, part):
    run("forget store 001")
    whole, contents = FILE.read_bytes(), container.read(FILE)
    values = contents.tensors[part]
    for offset in np.random.default_rng(0).integers(values.nbytes, size=3):
        at = whole.index(values.tobytes()) + offset
        FILE.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        run("verify store", status=1)
        assert "damaged" in run.err

        # The same change, by someone who also repairs the file's checksum.
        changed = values.copy()
        changed.reshape(-1).view(np.uint8)[offset] ^= 1
        container.write(FILE, replace(contents, tensors={**contents.tensors, part: changed}))
        before = snapshot()
        run("verify store", status=1)
        run("forget store 002", status=1)
        assert snapshot() == before


def test_a_second_editor_waits_and_loses_no_removal(run, recwarn):
    def forget(name):
        with RemovableClassifier.editing("store") as model:
            model.forget(name)

    with ThreadPoolExecutor() as pool, RemovableClassifier.editing("store") as model:
        other = pool.submit(forget, "001")
        while not recwarn:
            assert not wait([other], timeout=0.01).done
        model.forget(["002", "003"])
    assert (other.exception(), "waiting for another" in str(recwarn[0].message)) == (None, True)
    assert len(refimpl.load("store").ids_) == 594
    assert run("verify store --json")["certificates"] == 3


def test_an_edit_that_fails_is_not_saved(run):
    before = snapshot()
    with suppress(KeyError), RemovableClassifier.editing("store") as model:
        model.forget("001")
        raise KeyError
    assert snapshot() == before


def test_an_edit_saves_its_erasure_though_a_private_model_could_not_be_saved(run):
    with RemovableClassifier.editing("store") as model:
        model.forget("001")
        with mock.patch("os.replace", side_effect=OSError), suppress(OSError):
            model.train_private(refimpl.PrivateClassifier(steps=1, classes="from_labels"))
    assert "001" not in refimpl.load("store").ids_


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.thorough(kills=[200])
@pytest.mark.parametrize("kills", [16, 200])
def test_kills_each_leave_the_old_store_or_the_new(run, blobs, kills):
    np.savez("data.npz", **dict(zip("Xy", blobs(600, 4), strict=True)))
    run("train data.npz --removable --loss squared -o victim")
    command = [sys.executable, HERE / "kill_forget.py", "victim", str(kills)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["old"] + outcomes.get("new", 0) == kills


def test_a_saved_model_from_any_library_goes_on_forgetting(library, blobs, tmp_path):
    values, y = blobs()
    x = library.array(values, library.floats[-1])
    model = RemovableClassifier("squared", l2_reg=np.float32(0.5), random_state=987654321)
    model.fit(x, y).forget(3)
    model.save(path := tmp_path / "model")
    assert b"987654321" not in path.read_bytes()
    loaded = refimpl.load(path)
    assert loaded.get_params() == {**model.get_params(), "random_state": None}
    assert (loaded.ledger_, loaded.ids_) == (model.ledger_, model.ids_)
    assert loaded.verify()
    assert main(["forget", str(path), "4"]) == main(["verify", str(path)]) == 0


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", ["store", "export"])
def test_the_samples_of_each_format_version_open_whole(kind, version, tmp_path):
    sample = SAMPLES / f"removable_{kind}_v{version}.safetensors"
    expected = json.loads((SAMPLES / f"removable_v{version}.json").read_text())
    model = refimpl.load(sample)
    np.testing.assert_allclose(model.predict_proba(expected["rows"]), expected["probabilities"])
    model.save(tmp_path / "again")
    again, original = container.read(tmp_path / "again"), container.read(sample)
    assert again.sections == original.sections
    np.testing.assert_equal(again.tensors, original.tensors)
    if kind == "store":
        assert model.certificate_ == refimpl.Certificate.from_json(
            json.dumps(expected["certificate"])
        )
        model.forget(expected["ids"][0])
        assert model.ids_ == expected["ids"][1:]
        assert model.verify()


def test_a_store_of_version_1_goes_on_with_a_mixed_ledger(run):
    shutil.copy(SAMPLES / "removable_store_v1.safetensors", "old")
    receipt = json.loads((SAMPLES / "removable_v1.json").read_text())["certificate"]
    Path("receipt").write_text(json.dumps(receipt))
    facts = run("inspect old --json")
    assert (facts["format_version"], facts["weights_sha256"]) == (1, receipt["weights_sha256"])
    assert run("verify old --certificate receipt --json")["verified"]
    again = run("forget old 001 --json", status=1)
    assert (again["ids"], again["extract_of"]) == (["001"], receipt["sha256"])

    certificate = run("forget old 000 --json")
    assert certificate["previous_sha256"] == receipt["sha256"]
    assert "every later model" in certificate["scope"]
    assert run("verify old --certificate receipt --json")["verified"]
    facts = run("inspect old --json")
    assert [entry["format_version"] for entry in facts["ledger"][-2:]] == [1, 3]
    assert (facts["format_version"], facts["weights_sha256"]) == (3, certificate["weights_sha256"])


@pytest.mark.parametrize(
    "command",
    [
        "export other -o",
        "predict other data.csv -o",
        "train data.csv --label kind --ignore who --classes x,y,z --epsilon 1 -o",
        "encoder train --model none --text data.csv --sigma 1 -o",
    ],
)
def test_no_command_writes_over_a_store_or_starts_the_work(run, monkeypatch, command):
    shutil.copytree("store", "other")
    Path("link").symlink_to(FILE)
    monkeypatch.delattr(refimpl.PrivateClassifier, "fit")
    before = snapshot()
    for target, cause in ((FILE, "the rows"), ("link", "the rows"), (LOCK, "the lock")):
        assert run(f"{command} {target}", status=1) == ""
        assert cause in run.err
    assert snapshot() == before


class Unwritable(io.StringIO):
    def __init__(self, error, descriptor):
        super().__init__()
        self.error, self.fileno = error, lambda: descriptor

    def flush(self):
        if self.tell():
            self.seek(0)
            raise self.error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1),
        (BrokenPipeError(), 141),
        (KeyboardInterrupt(), 130),
        (None, 1),
    ],
)
def test_a_certificate_that_could_not_be_printed_is_not_lost(
    run, monkeypatch, capsys, error, status
):
    with monkeypatch.context() as patch, open(os.devnull, "w") as sink:
        patch.setattr(sys, "stdout", error and Unwritable(error, sink.fileno()))
        run("forget store 001 002", status)
        assert "store holds the new certificate 1" in run.err
        run("export store -o public", status)
        assert "public was written" in run.err
    issued = refimpl.load("store").certificate_
    run("forget store 003")
    before = snapshot()
    assert run("forget store 001 002 --json", status=1) == json.loads(issued.to_json())
    assert "already forgotten, by certificate 1" in run.err
    assert run("forget store 003 001", status=1).count("weights sha256") == 2
    assert "(and 1 more not held)" in run.err
    assert snapshot() == before
    first, second = refimpl.load("store").ledger_[1:]
    lines = [first.only("001").to_json(), second.to_json()]
    assert main(["forget", "store", "003", "001", "--json"]) == 1
    assert capsys.readouterr().out.splitlines() == lines
    Path("receipts").write_text("\n".join(lines))
    assert run("verify store --certificate receipts --json")["verified"]


@pytest.mark.parametrize("committed", [False, True])
def test_an_interrupted_forget_is_safe_to_repeat(run, monkeypatch, committed):
    def interrupted(*names, rename=os.replace):
        if committed:
            rename(*names)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupted)
        assert run("forget store 001", status=130) == ""
    assert run("forget store 001 --json", status=int(committed))["ids"] == ["001"]
    assert len(refimpl.load("store").ledger_) == 2


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_an_id_means_the_same_in_every_format(run, blobs, suffix, dtype):
    pd = pytest.importorskip("pandas")
    (x, y), who = blobs(20, 2), np.arange(20, dtype=dtype) + 5
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y, "who": who})
    frame.to_csv("people.csv", index=False)
    frame.to_json("people.jsonl", orient="records", lines=True)
    frame.to_parquet("people.parquet")
    np.savez("people.npz", X=x, y=y, who=who)
    run(f"train people.{suffix} --removable --loss squared --label y --id who -o s")
    run("forget s 007", status=1)
    run("forget s 7 8.0")
    np.testing.assert_allclose(
        container.read("s/model.safetensors").tensors["rows"], np.delete(x, [2, 3], 0), 1e-5
    )
    run("forget s +7.00", status=1)
    assert "already forgotten" in run.err
    run("forget s 7.0", status=1)
    assert "already forgotten" in run.err


def test_an_id_with_accents(tmp_path, blobs, monkeypatch):
    x, y = blobs(rows=30)
    model = RemovableClassifier("squared", l2_reg=0.1).fit(
        x, y, [f"Jos\xe9 {i}" for i in range(30)]
    )
    with pytest.raises(ValueError, match=r"'Jose\\u0301 3' is unknown, but .* 'Jos\\xe9 3'"):
        model.forget("Jose\u0301 3")
    model.save(tmp_path / "m")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["forget", str(tmp_path / "m"), "Jos\xe9 3"]) == 0
    assert rb"Jos\xe9 3" in printed.getvalue()
