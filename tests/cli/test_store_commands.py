import base64
import csv
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refimpl
from refimpl import container
from refimpl.cli import main
from tests import SAMPLES

FILE = Path("store/model.safetensors")
TRAIN = "train data.csv --removable --loss squared --label kind --classes x,y,z"


def write(name, ids, seed, header=("who", *"abcd", "kind"), **dialect):
    rng = np.random.default_rng(seed)
    with open(name, "w", newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(header)
        for row, who in enumerate(ids):
            x = np.eye(4)[row % 3] + rng.normal(0, 0.2, 4)
            cells = {"who": who, **dict(zip("abcd", x, strict=True)), "kind": "xyz"[row % 3]}
            writer.writerow([cells[column.lower()] for column in header])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside data.csv and its store, whose ids are "0" to "29" and "ann"."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, run.err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out

    write("data.csv", [*np.arange(60) // 2, "ann"], seed=0)
    run(f"{TRAIN} --id who -o store")
    return run


def test_a_days_file_is_read_as_the_first_was_however_it_is_saved(run):
    write("plain.csv", ["7", "bo"], seed=1)
    write("other.csv", ["7.0", "bo"], 1, ("KIND", *"dcba", "Who"), delimiter=";")
    shutil.copytree("store", "second")
    assert run("add store plain.csv --json")["action"] == "add"
    run("add second other.csv")
    first, second = (container.read(f"{s}/model.safetensors").tensors for s in ("store", "second"))
    assert all(np.array_equal(first[name], second[name]) for name in ("rows", "labels", "ids"))
    assert run("lookup store 7 --json")["rows"] == 3
    assert run("verify store --json")["rows_checked"]


def test_an_erased_customer_is_refused_in_any_spelling_until_they_return(run):
    Path("erasure.json").write_text(json.dumps(run("forget store 7 ann --json")))
    before = FILE.read_bytes()
    pq.write_table(pa.table({"who": [7], **{c: [0.5] for c in "abcd"}, "kind": ["x"]}), "7.parquet")
    write("ann.csv", ["Ann"], seed=1)
    for name in ("7.parquet", "ann.csv"):
        run(f"add store {name}", 1)
        assert ("was forgotten, by certificate 1" in run.err, FILE.read_bytes()) == (True, before)
    assert run("add store 7.parquet --returning 7 --json")["returned_ids"] == ["7"]
    facts = run("lookup store 7 --json")
    assert (facts["rows"], facts["forgotten_by"], facts["came_back_with"]) == (1, 1, 2)
    run("verify store --certificate erasure.json")
    assert run.err == "refimpl: '7' was forgotten, and came back with certificate 2\n"


def test_a_file_is_not_added_twice_by_accident(run):
    write("day.csv", ["bo", "cy"], seed=1)
    run("add store day.csv")
    write("grown.csv", ["bo", "cy", "di", *map(str, range(40, 50))], seed=1)
    write("next.csv", ["bo", "cy", "di"], seed=1)
    run("add store next.csv --again")
    for name, count in (("day.csv", 2), ("data.csv", 61), ("grown.csv", 3)):
        run(f"add store {name}", 1)
        assert f"already holds {count} of" in run.err
    assert refimpl.load("store").ids_.count("bo") == 2


def test_row_numbers_go_on_and_are_never_used_again(run):
    run(f"{TRAIN} --ignore who -o numbered")
    run("forget numbered 60")
    write("day.csv", ["bo", "cy"], seed=1)
    run("add numbered day.csv --id who", 1)
    assert "each new row needs an integer" in run.err
    run("add numbered data.csv", 1)  # which would bring row 60 back
    assert "already holds 60 of the 61" in run.err
    run("add numbered day.csv")
    assert "the ids 61 to 62" in run.err
    assert refimpl.load("numbered").ids_[-3:] == [59, 61, 62]
    assert run("train numbered --epsilon 1 -o private --json")["unit"] == "row"


def test_a_file_without_the_stores_ids_is_refused(run):
    write("day.csv", ["bo"], 1, (*"abcd", "kind"))
    run("add store day.csv", 1)
    assert "no column 'who'" in run.err


def test_skip_unknown_lists_what_it_skips(run):
    first = run("forget store 1 --json")
    run("forget store 1 2 zed ANN --skip-unknown", 1)
    assert "one is spelled 'ann'" in run.err
    assert run("forget store 1 2 zed --skip-unknown --json")["ids"] == ["2"]
    assert run.err.splitlines() == [
        "refimpl: skipped '1': already forgotten, by certificate 1",
        "refimpl: skipped 'zed': unknown",
    ]
    before = FILE.stat().st_ino
    assert run("forget store 1 zed --skip-unknown --json") == first
    assert run("forget store zed --skip-unknown") == ""
    assert FILE.stat().st_ino == before


def test_a_request_removes_the_rows_of_a_killed_add(run):
    left = FILE.with_name(".refimpl-0123456789ab-0.tmp")
    left.write_text("zed's rows")
    run("forget store zed", 1)
    assert not left.exists()


def test_lookup_tells_what_was_published_about_a_person(run):
    run("budget create budget --epsilon 2")
    first = run("train store --epsilon 1 --budget budget -o first --json")
    run("forget store 1 2")
    run("train store --epsilon 1 --budget budget -o second")
    gone, kept = run("lookup store 1 --json"), run("lookup store ann --json")
    assert (gone["rows"], gone["forgotten_by"], gone["private_epsilon"]) == (0, 2, pytest.approx(1))
    assert [model["weights_sha256"] for model in gone["private_models"]] == [
        first["weights_sha256"]
    ]
    assert kept["private_epsilon"] == pytest.approx(refimpl.Budget.open("budget").spent)
    assert "from before certificate 2 is not private" in run("lookup store 1")
    assert len(run("predict second data.csv").split()) == 61
    for words, cause in (
        ("Ann", "one is spelled 'ann'"),
        ("ann -o mine", "is kept"),
    ):
        run(f"lookup store {words}", 1)
        assert cause in run.err
    run("lookup store 1 -o mine")
    assert json.loads(Path("mine").read_text())["ids"] == ["1"]


def test_python_looks_up_what_the_command_does(run):
    run("train store --epsilon 1 -o private")
    run("forget store 1 2")
    facts, found = run("lookup store 1 -o mine --json"), refimpl.load("store").lookup(1)
    assert facts.pop("private_models") == [vars(model) for model in found.private_models]
    assert facts == {name: getattr(found, name) for name in facts}
    assert found.certificate == refimpl.Certificate.from_json(Path("mine").read_text())
    write("twin.csv", ["Ann"], seed=1)
    run("add store twin.csv --exact")
    model = refimpl.load("store")
    assert (model.lookup("ann").look_alikes, model.lookup("ann").certificate) == (("Ann",), None)
    for name, cause in (("zed", "never held"), (["1", "2"], "one id"), ([], "one id")):
        with pytest.raises(ValueError, match=cause):
            model.lookup(name)
    model.coef_ = -model.coef_
    with pytest.raises(refimpl.VerificationError, match="not those last certified"):
        model.lookup("ann")


def test_python_checks_an_unsigned_certificate_against_the_ledger(run):
    model, backup = refimpl.load("store"), refimpl.load("store")
    own = model.forget(["1", "2"]).only("1")
    assert model.verify_certificate(own)
    backup.forget(["1", "2"])
    with pytest.raises(refimpl.VerificationError, match="not in the ledger"):
        backup.verify_certificate(own)
    model.export("export")
    with pytest.raises(ValueError, match="give public_key"):
        refimpl.load("export").verify_certificate(own)


def test_a_refused_private_model_changes_nothing(run):
    run("budget create budget --epsilon 1")
    before = FILE.read_bytes()
    for flags, cause in (
        ("--epsilon 2 -o m", "of the budget remains"),
        ("--epsilon 1 -o store/m", "inside the store"),
        ("--epsilon 1 -o missing/m", "folder is missing"),
        ("--epsilon 1 -o m.onnx", "ONNX"),
        ("--epsilon 1 -o m --sign missing", "no such file"),
        ("--epsilon 1 -o m --classes x,y", "not in classes"),
    ):
        run(f"train store --budget budget {flags}", 1)
        assert cause in run.err
    for flag in ("--checkpoint c", "--group who", "--features a"):
        with pytest.raises(SystemExit):
            run(f"train store --budget budget --epsilon 1 -o m {flag}")
    assert (FILE.read_bytes(), refimpl.Budget.open("budget").spent) == (before, 0)
    assert not Path("m").exists()


def test_a_store_takes_public_examples_and_class_weights(run):
    write("public.csv", ["nobody"] * 3, seed=1)
    facts = run("train store --epsilon 0.1 --public public.csv --class-weight x=2 -o m --json")
    assert (facts["public_examples"], facts["class_weight"]) == (3, {"x": 2})


def test_keygen_replaces_nothing_and_nothing_replaces_its_key(run):
    run("keygen -o key")
    key = Path("key").read_bytes()
    assert Path("key").stat().st_mode & 0o077 == 0
    Path("taken.pub").touch()
    for command in (
        "keygen -o key",
        "keygen -o taken",
        "keygen -o store/key",
        "export store -o key",
    ):
        run(command, 1)
    assert Path("key").read_bytes() == key
    assert not any(Path(name).exists() for name in ("taken", "store/key"))


def test_a_keys_text_is_never_printed(run):
    run("keygen -o key")
    text = Path("key").read_text()
    body = text.splitlines()[1]
    for secret in (text, body):
        for command in ("forget store 1 --sign", "forget store", "inspect"):
            assert body not in run(f"{command} {shlex.quote(secret)}", 1) + run.err
    assert body not in run("inspect key", 1) + run.err
    encoded = base64.b64encode(text.encode()).decode()
    for flag in (f"--sign {encoded}", f"--sign={encoded}", f"--sign {encoded[:76]} {encoded[76:]}"):
        assert encoded[80:100] not in run(f"forget store 1 {flag}", 1) + run.err
    model = refimpl.load("store")
    for secret in (text, body, text.encode(), text.splitlines(), encoded, "ab" * 32):
        assert "signing_key=<no such file>" in repr(model.set_params(signing_key=secret))
    for call in (refimpl.load, model.forget):
        with pytest.raises(ValueError, match=r"^an argument is the text of a key"):
            call(text)


def test_a_store_with_no_class_list_needs_one_for_a_private_model(run):
    run("train data.csv --removable --label kind --id who -o read")
    run("train read --epsilon 1 -o m", 1)
    assert "from_labels" in run.err
    for store in ("read", "store"):
        facts = run(f"train {store} --epsilon 1 --classes from_labels -o m --json")
        assert not facts["classes_public"]


def test_verify_says_what_it_checked(run):
    run("keygen -o key")
    run("verify store --public-key key.pub", 1)
    assert "is not signed" in run.err
    run("forget store 1 2 --sign key")
    run("lookup store 1 -o mine.json")
    run("export store -o model")
    facts = run("verify model --certificate mine.json --public-key key.pub --json")
    assert (facts["rows_checked"], facts["forgot"], facts["follows"]) == (False, ["1"], [1])
    assert run("verify --certificate mine.json store --json")["rows_checked"]
    run("verify model --certificate mine.json", 1)
    assert "--public-key" in run.err


def test_a_file_of_the_first_release_takes_rows(run):
    shutil.copy(SAMPLES / "removable_store_v1.safetensors", "old")
    old = refimpl.load("old")
    np.savez("day.npz", X=np.eye(1, old.n_features_in_), y=old.classes_[:1], who=old.ids_[:1])
    run("keygen -o key")
    run("add old day.npz --sign key", 1)
    assert "name the column of ids" in run.err
    run("add old day.npz --id who --sign key")
    assert run("verify old --public-key key.pub --json")["certificates"] == len(old.ledger_) + 1


@pytest.mark.thorough(kills=[200])
@pytest.mark.parametrize("kills", [12, 200])
def test_kills_among_eight_processes_lose_nothing_and_overspend_nothing(kills, tmp_path):
    script = Path(__file__).parents[1] / "io/kill_adds_and_fits.py"
    tally = json.loads(subprocess.check_output([sys.executable, script, str(kills)], cwd=tmp_path))
    assert tally["killed"] >= kills
    assert tally["paid for"] == tally["shares"]


def write_tickets(name, first, count):
    rng = np.random.default_rng(first)
    debt, plan = rng.lognormal(9, 1, count), rng.choice(["free", "paid", ""], count)
    columns = {
        "ticket": [f"t-{n}" for n in range(first, first + count)],
        "customer": [f"c-{n // 2}" for n in range(first, first + count)],
        "debt": debt,
        "plan": plan,
        "left": np.where((debt > 8000) & (plan == "free"), "yes", "no"),
    }
    frame = pd.DataFrame(columns)
    if name.endswith("jsonl"):
        frame.to_json(name, orient="records", lines=True)
    else:
        getattr(frame, f"to_{name.split('.')[1]}")(name, index=False)
    return columns["left"]


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
def test_a_table_of_rows_and_people_from_the_first_file_to_the_audit(run, form):
    write_tickets(f"first.{form}", 0, 1000)
    labels = write_tickets(f"more.{form}", 1000, 100)
    Path("leaving.csv").write_text("customer,why\nc-7,asked\n")
    run("keygen -o key")
    flags = "--label left --classes no,yes --id ticket --group customer --seed 0 --sign key"
    assert run(f"train first.{form} --removable {flags} -o shop --json")["encoding_share"] > 0
    run(f"add shop more.{form} --sign key")
    run("train shop --epsilon 3 --sign key -o before")
    run("forget shop c-7 --skip-unknown --sign key", 1)
    assert "--group" in run.err
    assert run("forget shop t-1001 --sign key --json")["private_epsilon"] > 6
    assert run("forget shop --group --ids leaving.csv --sign key --json")["unit"] == "group"
    assert run("lookup shop --group c-500 --json")["rows"] == 1
    run("lookup shop --group c-7 -o c-7.json")
    run("train shop --epsilon 3 --columns plan=free,paid --seed 0 --sign key -o after")
    run("train shop --epsilon 3 --start before --sign key -o heir")
    check = "--certificate c-7.json --public-key key.pub"
    assert "never saw them" in run(f"verify after {check}")
    assert "hides them at epsilon 3 " in run(f"verify heir {check}")
    run(f"verify before {check}", 1)
    assert "from before the erasure" in run.err
    assert run(f"verify shop {check} --json")["erasure_epsilon"] == [1]
    for model in ("shop", "after"):
        assert np.mean(np.array(run(f"predict {model} more.{form}").split()) == labels) > 0.8


def test_a_store_whose_ids_are_people_takes_rows_with_ids_of_their_own(run):
    np.savez("day.npz", X=np.eye(2, 4), y=["x", "y"], who=["ann", "bo"], ticket=["t-1", "t-2"])
    run("add store day.npz --id who --group ticket", 1)
    assert "no groups yet" in run.err
    run("add store day.npz --id ticket --group who")
    np.savez("day.npz", X=np.eye(1, 4, 2), y=["z"], who=["ann"], ticket=["t-3"])
    run("add store day.npz")
    assert run("lookup store --group ann --json")["rows"] == 3
    run("forget store --group ann")
    assert refimpl.load("store").ids_[-2:] == ["29", "t-2"]
