import csv
import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refimpl
from refimpl.cli import main
from refimpl.dispatch import BACKEND_NAMES
from refimpl.io.predictions import cell
from tests.workers.launch import torchrun

TRAIN = "train data.csv --label kind --classes from_labels --epsilon 8 -o m"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, blobs):
    """Runs a command in a folder that holds data.csv and data.npz."""
    monkeypatch.chdir(tmp_path)
    x, y = blobs()
    np.savez("data.npz", X=x, y=y)
    write_csv(
        "data.csv", [*"abcdefgh", "kind"], [[*r, "xyz"[k]] for r, k in zip(x, y, strict=True)]
    )

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, run.err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out

    return run


def write_csv(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.mark.thorough(backend=["torch", "jax"])
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_demo(run, backend):
    pytest.importorskip(backend)
    facts = run(f"demo --backend {backend} --seed 0 --json")
    assert facts["accuracy"] > 0.85
    assert (facts["epsilon"], facts["backend"]) == (pytest.approx(1), backend)


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_the_command_trains_the_librarys_model(run, blobs, backend):
    pytest.importorskip(backend)
    run(f"train data.npz --epsilon 2 --classes 0,1,2 --seed 0 --backend {backend} -o m")
    expected = refimpl.PrivateClassifier(2, classes=range(3), random_state=0, backend=backend)
    np.testing.assert_array_equal(refimpl.load("m").coef_, expected.fit(*blobs()).coef_)
    assert run(f"evaluate m data.npz --backend {backend} --json")["accuracy"] == expected.score(
        *blobs()
    )


@pytest.mark.parametrize("classes", ["w,x,y,z", "z y x w", "classes.txt"])
def test_the_class_list_is_given_inline_or_in_a_file(run, classes):
    Path("classes.txt").write_text("w\r\nx\r\ny\r\nz\r\n\r\n")
    assert run(f"{TRAIN} --classes {classes} --json")["classes_public"]
    assert run.err == ""
    assert run("inspect m --json")["classes"] == ["w", "x", "y", "z"]


def test_training_needs_classes_and_prints_no_row_count(run):
    assert "600" not in run(TRAIN) + run.err
    assert not run(f"{TRAIN} --json")["classes_public"]
    run("train data.csv --label kind --epsilon 8 -o other", status=1)
    assert "--classes" in run.err


def test_predict_matches_columns_by_name_and_needs_no_labels(run, blobs):
    run(TRAIN)
    x, y = blobs()
    write_csv("new.csv", ["id", *"HGFEDCBA"], [[i, *row[::-1]] for i, row in enumerate(x)])
    labels = run("predict m new.csv").splitlines()
    assert run.err == ""
    assert (
        np.mean(np.array(list("xyz"))[y] == labels) == run("evaluate m data.csv --json")["accuracy"]
    )
    assert run("predict m data.npz --json") == {"predictions": labels}
    run("predict m new.csv --proba -o out.csv")
    header, first, *_ = csv.reader(Path("out.csv").read_text().splitlines())
    assert (header, first[0]) == (["prediction", "x", "y", "z"], labels[0])
    assert sum(map(float, first[1:])) == pytest.approx(1, abs=1e-5)


def test_numeric_labels_match_between_formats(run, blobs):
    x, y = blobs()
    write_csv("numbers.csv", [*"abcdefgh", "y"], [[*r, k] for r, k in zip(x, y, strict=True)])
    for trained, tested in itertools.permutations(["numbers.csv", "data.npz"]):
        run(f"train {trained} --label y --classes from_labels --epsilon 8 -o m")
        assert run(f"evaluate m {tested} --json")["accuracy"] > 0.9


def write_shards(x, y, count):
    Path("shards").mkdir()
    for i, rows in enumerate(np.array_split(np.arange(len(x)), count)):
        table = pa.table({"id": rows, "embedding": list(x[rows]), "y": y[rows]})
        pq.write_table(table, f"shards/part-{i}.parquet")


SEEDED = "--classes 0,1,2 --epsilon 2 --seed 0 -o m"


def seeded_model(*data):
    return refimpl.PrivateClassifier(2, classes=range(3), random_state=0).fit(*data)


@pytest.mark.parametrize(
    "data",
    [
        "shards --label y --ignore id",
        "'shards/*.parquet' --label y --features embedding --ignore id",
        "x.npy --labels y.npy",
        "x.npy --labels y.txt",
        "shards --labels sheet.csv --label y --ignore id",
    ],
)
def test_every_layout_trains_one_model_that_reads_them_all(run, blobs, data):
    x, y = blobs()
    write_shards(x, y, 11)
    np.save("x.npy", x), np.save("y.npy", y), np.savetxt("y.txt", y, "%d")
    write_csv("sheet.csv", ["ID", "Y"], enumerate(y))
    expected = seeded_model(x, y)
    resumed = ("--checkpoint c", "--checkpoint c --device cpu") if data.endswith("npy") else ()
    for flag in ("", "--no-scratch", *resumed):
        run(f"train {data} {SEEDED} {flag}")
        assert run.err == ""
        np.testing.assert_array_equal(refimpl.load("m").coef_, expected.coef_)
    for test in (data, "data.npz", "shards"):
        assert run(f"evaluate m {test} --json")["accuracy"] == expected.score(x, y)
    facts = run("predict m shards --proba --json")
    np.testing.assert_allclose(facts["probabilities"], expected.predict_proba(x), atol=1e-6)
    run(f"train {data} --removable --loss squared --l2-reg 0.1 -o store")
    assert run("forget store 599 --json")["ids"] == [599]


@pytest.mark.thorough(shards=[1])
@pytest.mark.parametrize("shards", [1, 3])
def test_torchrun_shares_out_the_files_or_their_rows(run, blobs, shards):
    write_shards(*blobs(), shards)
    command = f"train {Path.cwd()}/shards --label y --ignore id {SEEDED} -o {Path.cwd()}/m"
    assert torchrun(2, "refimpl", *shlex.split(command)) == 0
    np.testing.assert_allclose(refimpl.load("m").coef_, seeded_model(*blobs()).coef_, atol=1e-3)


def test_labels_that_would_be_formulas_are_written_as_text(run, blobs):
    x, y = blobs()
    labels = np.array(["007", "=1+1", "@a,b"])
    np.savez("odd.npz", X=x, y=labels[y])
    run("train odd.npz --classes from_labels --epsilon 8 -o m")
    header = next(csv.reader(run("predict m odd.npz --proba").splitlines()))
    assert header == ["prediction", "007", "'=1+1", "'@a,b"]
    run("predict m odd.npz -o out.csv")
    assert {row[0] for row in csv.reader(Path("out.csv").read_text().splitlines())} == {*header[1:]}
    assert set(run("predict m odd.npz").splitlines()) == set(labels)
    assert '"\'007"' in run("predict m odd.npz --spreadsheet")


@pytest.mark.parametrize(
    ("value", "usual", "strict"),
    [
        ("card", "card", "card"),
        (-1, "-1", "-1"),
        ("-1", '"-1"', '"\'-1"'),
        ("1e3", '"1e3"', '"\'1e3"'),
        ("-a", "'-a", "'-a"),
        (" +a", "' +a", "' +a"),
        ("a;=b", '"a;=b"', '"a;=b"'),
        ('\t"', '"\'\t"""', '"\'\t"""'),
    ],
)
def test_a_cell_for_a_spreadsheet(value, usual, strict):
    assert (cell(value, strict=False), cell(value, strict=True)) == (usual, strict)


def test_inspect_lists_every_release(run, blobs):
    rows = ([row // 2, *x, y] for row, (x, y) in enumerate(zip(*blobs(width=7), strict=True)))
    write_csv("data.csv", [*"abcdefgh", "kind"], rows)
    run(f"{TRAIN} --group a --method newton")
    facts = run("inspect m --json")
    assert (facts["unit"], facts["method"], facts["width"]) == ("group", "newton", 7)
    assert sum(release["share"] for release in facts["releases"]) == pytest.approx(1)
    assert "class Hessians" in run("inspect m")


def test_text_is_embedded_and_the_model_remembers_how(run):
    pytest.importorskip("sentence_transformers")
    topics = {
        "pets": ["my dog", "the kitten", "a puppy", "our cat"],
        "money": ["my loan", "the invoice", "a payment", "our mortgage"],
    }
    rows = [[f"{ask} {t}", k] for k in topics for t in topics[k] for ask in ("Help with", "About")]
    write_csv("text.csv", ["body", "topic"], rows * 10)
    write_csv("new.csv", ["topic", "body"], [["pets", "A hamster, sick"], ["money", "Bank fees"]])
    run("train text.csv --text body --label topic --classes from_labels --epsilon 20 --seed 0 -o m")
    assert run("evaluate m new.csv --json")["accuracy"] == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TRAIN} --epsilon 0", "epsilon must be positive"),
        (f"{TRAIN} --delta 2", "delta must lie"),
        (f"{TRAIN} --classes x,y", "data.csv, line 2: the label 'z' is not in the classes"),
        (f"{TRAIN} --classes missing.txt", "neither a file nor a list"),
        (TRAIN.replace("kind", "nope"), "no column 'nope'"),
        (f"{TRAIN} --ignore nope", "no column 'nope'"),
        (f"{TRAIN} --embedder some/model", "needs --text"),
        (f"{TRAIN} -o missing/m", "folder is missing"),
        (f"{TRAIN} -o data.csv", "one of the inputs"),
        ("train data.csv --epsilon 1 -o m", "--label"),
        ("train missing.npz --epsilon 1 -o m", "missing.npz: No such file"),
        ("train data.npz --epsilon 1 -o m --classes x,y", "numeric labels"),
        ("evaluate m data.npz --label y", "the label 2 is not in the classes"),
        ("predict m narrow.npz", "width 2, but the model takes width 8"),
        ("predict m late.csv --proba", "late.csv, line 9002: column 'h' holds '1/2/2024'"),
        ("predict m late.csv -o m2", "late.csv, line 9002"),
        ("train empty.csv --label kind --epsilon 1 -o m", "empty.csv has no rows"),
        (f"{TRAIN.replace('data', 'ids')} --text t --ignore id", "column 't' holds no text"),
        (f"{TRAIN.replace('csv', 'npz')} --labels ids.csv --ignore id", "row 2 has no label"),
        (f"{TRAIN.replace('data.csv', 'narrow.npz')} --labels data.csv", "line 4 has no row"),
        (f"{TRAIN.replace('data', 'keyed')} --labels ids.csv --ignore id", "'7' in column 'id'"),
        (f"{TRAIN} --scratch missing", "scratch folder missing is missing"),
        (f"{TRAIN} --checkpoint data.npz", "not a checkpoint"),
        (f"{TRAIN} --device cuda", "needs the torch or jax backend"),
        ("inspect data.csv", "not a safetensors file"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, command, cause):
    run(f"{TRAIN} --method adam --steps 1")
    np.savez("narrow.npz", X=np.eye(2))
    write_csv(
        "late.csv", "abcdefgh", [[1] * 8] * 9000 * ("late" in command) + [[1] * 7 + ["1/2/2024"]]
    )
    write_csv("empty.csv", ["a", "kind"], [])
    write_csv("ids.csv", ["id", "t", "kind"], [["007", "", "x"], ["8", "", "y"]])
    write_csv("keyed.csv", ["id", "v"], [["7", "[1, 2]"], ["8", "[3, 4]"]])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(command, status=1) == ""
    assert cause in run.err
    assert run.err.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
