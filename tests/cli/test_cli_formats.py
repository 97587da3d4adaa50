"""Labels and ids mean the same in every format, and predictions are written as a name says."""

import csv
import datetime
import gzip
import io
import json
import shlex
import uuid
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refimpl
from refimpl.cli import main
from refimpl.inputs.ids import person

X = np.float32([[1, 0], [0, 1]] * 4)
FIT = "--classes from_labels --label y --epsilon 1000 --method adam --steps 3 --seed 0 -o m"
DAY = datetime.date(2024, 1, 2)
UUID = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        code = main(shlex.split(command))
        out, run.err = capsys.readouterr()
        assert code == status, run.err
        return json.loads(out) if "--json" in command and out else out

    return run


def save(name, **columns):
    """Eight rows, over which each column's values are repeated."""
    Path(name).parent.mkdir(exist_ok=True)
    columns = {"y": [0, 1]} | columns
    order = {key: np.arange(8) % len(values) for key, values in columns.items()}
    if name.endswith(".npz"):
        return np.savez(name, X=X, **{k: np.asarray(v)[order[k]] for k, v in columns.items()})
    if name.endswith(".parquet"):
        arrays = {key: pa.array(values).take(order[key]) for key, values in columns.items()}
        return pq.write_table(pa.table({"v": X.tolist(), **arrays}), name)
    records = [
        {"v": x} | {key: values[order[key][i]] for key, values in columns.items()}
        for i, x in enumerate(X.tolist())
    ]
    with open(name, "w", newline="", encoding="utf-8") as file:
        if name.endswith(".jsonl"):
            return file.writelines(json.dumps(record) + "\n" for record in records)
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])


def save_shards(suffix, role, *shards):
    for i, values in enumerate(shards):
        save(f"shards/{i}.{suffix}", **{role: values})


def python_model(classes):
    labels = np.array(classes)[np.arange(8) % len(classes)]
    model = refimpl.PrivateClassifier(1000, classes=classes, method="adam", steps=3, random_state=0)
    model.fit(X, labels).save("m")


MIDNIGHT = datetime.datetime(2024, 1, 2)
SAME_LABELS = {
    "booleans": [
        ("parquet", [False, True]),
        ("jsonl", [False, True]),
        ("csv", ["FALSE", "TRUE"]),
        ("npz", [0, 1]),
    ],
    "signs": [
        ("csv", ["-1", "+1"]),
        ("jsonl", [-1.0, 1.0]),
        ("npz", np.float32([-1, 1])),
        ("parquet", [Decimal("-1.00"), Decimal("1.00")]),
    ],
    "dates": [
        ("parquet", pa.array([MIDNIGHT, MIDNIGHT.replace(hour=9)], pa.timestamp("ns"))),
        ("csv", ["2024-01-02", "2024-01-02 09:00:00"]),
        ("npz", np.array(["2024-01-02", "2024-01-02T09"], "M8[s]")),
    ],
    "large": [("parquet", [Decimal(2**64), Decimal(2**64 + 1)]), ("jsonl", [2**64, 2**64 + 1])],
}


@pytest.mark.parametrize("family", SAME_LABELS)
def test_a_model_from_one_format_evaluates_on_any_other(run, family):
    names = [f"{i}.{suffix}" for i, (suffix, _) in enumerate(SAME_LABELS[family])]
    for name, (_, labels) in zip(names, SAME_LABELS[family], strict=True):
        save(name, y=labels)
    for trained in names:
        run(f"train {trained} {FIT}")
        assert [run(f"evaluate m {name} --json")["accuracy"] for name in names] == [1] * len(names)


@pytest.mark.parametrize(
    ("classes", "labels"), [([False, True], ["false", "true"]), ([0, 1], ["0.0", "1.0e+00"])]
)
def test_a_model_from_python_evaluates_on_a_file(run, classes, labels):
    python_model(classes)
    save("a.csv", y=labels)
    assert run("evaluate m a.csv --label y --json")["accuracy"] == 1


@pytest.mark.parametrize(
    ("classes", "label"), [("7,8", "007"), ("1000,8", "1e3"), ("1.1,8", "1.10"), ("1,8", "true")]
)
def test_a_label_that_a_person_chose_is_no_other(run, classes, label):
    save("a.csv", y=[label, "8"])
    run(f"train a.csv {FIT} --classes {classes}", status=1)
    assert f"the label {label!r} is not in the classes" in run.err


@pytest.mark.parametrize(
    ("suffix", "labels", "classes"),
    [
        ("csv", ["-1", "1"], "-1,1"),
        ("csv", ["-1", "1"], "-1 1"),
        ("csv", ["-1", "1"], "-1, +1"),
        ("csv", ["-ve", "+ve"], "-ve,+ve"),
        ("csv", ["1", "1.0"], "1,1.0"),
        ("npz", np.float32([-0.1, 0.1]), "-0.1,0.1"),
        ("npz", [-0.001, 1], "-1e-3 1"),
    ],
)
def test_a_class_list_may_start_with_a_minus(run, suffix, labels, classes):
    save(f"a.{suffix}", y=labels)
    run(f"train a.{suffix} {FIT} --classes {classes}")
    assert run(f"evaluate m a.{suffix} --json")["accuracy"] == 1


@pytest.mark.parametrize("first", [[0.0, 1.0], [False, True]])
def test_the_class_list_alone_gives_the_classes_their_type(run, first):
    save_shards("parquet", "y", first, [0, 1])
    run(f"train shards {FIT} --classes 0,1")
    np.testing.assert_array_equal(refimpl.load("m").classes_, [0, 1], strict=True)


def test_two_spellings_of_a_label_need_a_class_list(run):
    save_shards("csv", "y", ["0", "1"], ["0.0", "1.0"])
    run(f"train shards {FIT}", status=1)
    assert "1.csv, line 2: the label '0.0' is '0' in an earlier row" in run.err
    run(f"train shards {FIT} --classes 0,1")


def people(run):
    """How many the fit is handed."""
    ids = set()

    def fit(model, batches, **_):
        ids.update(person(name) for batch in batches() for name in batch.groups.tolist())
        raise KeyboardInterrupt

    with mock.patch.object(refimpl.PrivateClassifier, "fit", fit):
        run(f"train shards {FIT} --group who", status=130)
    return len(ids)


@pytest.mark.parametrize(
    ("suffix", "shards", "count"),
    [
        ("csv", [["7", "100000"], ["7.0", "+7", "7,0", "7.000e+00", "1e+05"]], 2),
        ("csv", [["True", str(UUID)], ["true", "TRUE", str(UUID).upper()]], 2),
        ("csv", [["2024-01-02"], ["2024-01-02 00:00:00", "2024-01-02T00:00:00.000Z"]], 1),
        ("jsonl", [[7, 2**64, 2**64 + 1], [7.0, "7", 2**64]], 3),
        ("parquet", [[2**62 + 1, 2**62], np.uint64([2**62 + 1]), [Decimal(f"{2**62}.00")]], 2),
        ("parquet", [[7], np.float32([7, 8]), [8.0], pa.array([7]).dictionary_encode()], 2),
        ("parquet", [[DAY], pa.array([MIDNIGHT], pa.timestamp("ns")), [MIDNIGHT]], 1),
        ("parquet", [pa.array([UUID.bytes], pa.binary(16)), [str(UUID)], [b"a", b"a\0"]], 3),
        ("npz", [[b"\xff\x01", b"\xff\x02"], [b"\xff\x01"]], 2),
    ],
)
def test_every_spelling_of_an_id_is_one_person(run, suffix, shards, count):
    save_shards(suffix, "who", *shards)
    assert people(run) == count
    assert run.err == "refimpl: interrupted\n"


@pytest.mark.parametrize(
    "ids", [["007", "7"], ["15.00", "15"], ["1,234", "1234"], [UUID.hex, UUID], ["JosÃ©", "José"]]
)
def test_ids_that_may_be_one_person_are_one_group(run, ids):
    save_shards("csv", "who", ids[:1], ids[1:])
    assert people(run) == 1


@pytest.mark.parametrize(
    ("ids", "flags"), [("1.5", f"{FIT} --group"), ("True", "--removable -o s --id")]
)
def test_a_fraction_or_a_boolean_is_no_id_in_a_text_file_either(run, ids, flags):
    save("a.csv", who=[ids])
    run(f"train a.csv {flags} who --label y", status=1)
    assert "is a fraction or a boolean" in run.err


@pytest.mark.parametrize(
    ("suffix", "ids"),
    [
        ("csv", ["1.23457E+11"]),
        ("csv", [f"{2**53}.0"]),
        ("jsonl", [float(2**60)]),
        ("parquet", [float(2**53)]),
        ("npz", np.float32([2**24])),
    ],
)
def test_an_id_that_a_float_may_have_rounded_is_refused(run, suffix, ids):
    save(f"a.{suffix}", who=ids)
    run(f"train a.{suffix} {FIT} --group who", status=1)
    assert f"a.{suffix}, " in run.err
    assert "may have lost its last digits" in run.err or "may have been rounded" in run.err


def test_an_erasure_leaves_no_other_spelling_of_an_id(run):
    train = "--removable --id who --label y --classes 0,1 --loss squared --l2-reg 1 -o store"
    save("a.csv", who=["7", "8", "7.0", "08", "9"])
    run(f"train a.csv {train}0")
    run("forget store0 7", status=1)
    assert "'7' looks like '7.0', which would be kept" in run.err
    assert run("forget store0 7 7.0 --json")["ids"] == ["7", "7.0"]
    assert run("forget store0 8 --exact --json")["ids"] == ["8"]
    run("forget store0 8 --skip-unknown", status=1)
    save("b.csv", who=["007"])
    run("add store0 b.csv", status=1)
    run("add store0 b.csv --exact")
    save("a.parquet", who=[7.0, 8.0, 9.0])
    run(f"train a.parquet {train}")
    assert run("forget store 7 --json")["ids"] == [7]


def test_a_first_row_with_one_of_the_classes_is_no_header(run):
    Path("a.csv").write_text("3,5,cat\n1,2,dog\n")
    run("train a.csv --label cat --classes cat,dog --epsilon 1 -o m", status=1)
    assert "add a header" in run.err


def test_a_stray_quote_swallows_no_rows(run):
    train = "train a.csv --label y --ignore note --classes x,z --epsilon 1 -o m"
    Path("a.csv").write_text('a,note,y\n1,"one, two\nthree",x\n2,nails of 5",z\n')
    run(train)
    Path("a.csv").write_text('a,note,y\n1,"one,x\n2,nails of 5",z\n')
    run(train, status=1)
    assert "line 2: a quote stays open over 2 lines" in run.err


@pytest.mark.parametrize(
    ("labels", "classes", "end"),
    [(["False", "True"], "0,1", ""), ("01", "false,true", ""), ("ab", "a,b", "\t"), ("ab", "", "")],
)
def test_a_stray_quote_is_refused_however_the_rows_are_written(run, labels, classes, end):
    def write(*notes):
        rows = (f"{note}\t{i % 3}.5\t{labels[i % 2]}" for i, note in enumerate(notes))
        Path("a.tsv").write_text("".join(f"{row}{end}\n" for row in ("note\tf\ty", *rows)))

    train = f"train a.tsv --ignore note {FIT}" + f" --classes {classes}" * bool(classes)
    write("best", "fine", 'screen 5"')
    run(train)
    write('"best', "fine", 'screen 5"')
    for command in (train, "predict m a.tsv", "evaluate m a.tsv"):
        run(command, status=1)
        assert "line 2: a quote stays open over 3 lines" in run.err


def test_a_cell_of_several_lines_may_name_a_class(run):
    Path("a.csv").write_text('y,f,note\nno,1,ok\nyes,2,"Again?\nno, thanks"\n')
    run("train a.csv --ignore note --label y --classes yes,no --removable -o m")
    assert len(run("predict m a.csv").split()) == 2


def test_a_label_in_another_unicode_form_is_told_from_its_class(run):
    save("a.csv", y=["cafe\u0301", "tea"])
    run(f"train a.csv {FIT} --classes café,tea", status=1)
    assert r"it is spelled 'cafe\u0301', and the class 'caf\xe9'" in run.err


@pytest.mark.parametrize("marker", ["NaN", "n/a", "#DIV/0!", "<NA>", "NULL"])
def test_an_id_that_looks_missing_is_refused(run, marker):
    save("a.csv", who=["ann", marker])
    for flags in (f"--group who {FIT}", f"--id who {STORE}"):
        run(f"train a.csv {flags}", status=1)
        assert f"line 3: the id {marker!r} marks a missing id" in run.err


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_a_column_that_says_whose_each_row_is_needs_a_role(run, suffix):
    save(name := f"a.{suffix}", user_id=["ann", "bo"])
    run(f"train {name} {STORE}", status=1)
    assert "--id 'user_id'" in run.err
    run(f"train {name} {FIT} --classes 0,1 --ignore user_id")
    for command in (f"train {name} {FIT} --classes 0,1", f"evaluate m {name} --epsilon 1"):
        run(command, status=1)
        assert "--group 'user_id'" in run.err
    assert run(f"evaluate m {name} --json")["accuracy"] == 1


def test_the_file_of_labels_may_say_whose_each_row_is(run):
    save("rows.csv")
    Path("labels.csv").write_text("customer,y\n" + "ann,0\nbo,1\n" * 4)
    for flags in (f"{FIT} --classes 0,1", STORE):
        run(f"train rows.csv --labels labels.csv {flags}", status=1)
        assert "'customer'" in run.err
        run(f"train rows.csv --labels labels.csv {flags} --ignore customer")


@pytest.mark.parametrize(("suffix", "pay"), [("csv", "1.25"), ("csv", "1,25"), ("parquet", 1.25)])
def test_a_continuous_label_is_refused_and_not_printed(run, suffix, pay):
    save(f"a.{suffix}", y=[pay * 2 if suffix == "parquet" else "3", pay])
    for flags in (FIT, "--removable --label y -o store"):
        run(f"train a.{suffix} {flags}", status=1)
        assert "continuous" in run.err
        assert "25" not in run.err


@pytest.mark.parametrize(("suffix", "label"), [("csv", "2"), ("parquet", 2)])
def test_a_new_class_joins_a_store_once_it_is_named(run, suffix, label):
    save(f"a.{suffix}")
    save(f"b.{suffix}", y=[label])
    run(f"train a.{suffix} --removable --label y --loss squared --l2-reg 1 -o store")
    run(f"add store b.{suffix}", status=1)
    assert "--new-class" in run.err
    run(f"add store b.{suffix} --new-class 2")
    assert refimpl.load("store").classes_[2] == label


@pytest.fixture
def customers(run):
    save("a.csv", who=["c-1", "c-2", "Lee, Ann", "c-4"])
    run(f"train a.csv --id who {STORE}")


@pytest.mark.usefixtures("customers")
@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("c-1\nLee, Ann\nauth0|5\n", ""),
        ('id\r\n"c-1",\r\n,\r\n"Lee, Ann",\r\n', ""),
        ('Requests, March\n\nWho\nc-1\nwho\n"Lee, Ann"\n', ""),
        ('note;who\n"asked\nc-2";c-1\nc-4;Lee, Ann\n', ""),
        ('"","x"\n"1","c-1"\n"2","Lee, Ann"\n', "--id x"),
        ('{"who": "c-1"}\n{"who": "Lee, Ann"}\n', ""),
    ],
)
def test_a_list_of_ids_is_read_as_people_save_it(run, content, flags):
    Path("ids").write_bytes(content.encode())
    found = run(f"forget store --ids ids --skip-unknown --json {flags}")
    assert found["ids"] == ["c-1", "Lee, Ann"]


@pytest.mark.usefixtures("customers")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("c-1,2026-03-01\n", "line 1 has several columns"),
        ("c-1 c-2\n", "'c-1' is held"),
        ("'c-1'\n", "one is spelled 'c-1'"),
        ("order_id\nc-1\n", "pass --id 'order_id'"),
        ("c-2\nwho,day\nc-1,3\n", "line 1 holds an id, but stands above the header"),
        ("who,day\n,3\n", "column 'who' is empty"),
    ],
)
def test_a_list_of_ids_that_is_in_doubt_erases_nobody(run, content, cause):
    Path("ids").write_text(content)
    run("forget store --ids ids --skip-unknown", status=1)
    assert cause in run.err


def test_the_header_of_a_pandas_series_is_not_taken_for_row_0(run):
    save("a.csv")
    run(f"train a.csv {STORE}")
    Path("ids.csv").write_text("0\n5\n")
    run("forget store --ids ids.csv", status=1)
    assert run("forget store --ids ids.csv --id 0 --json")["ids"] == [5]


@pytest.mark.usefixtures("customers")
@pytest.mark.parametrize("encode", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))])
def test_a_secret_key_is_no_list_and_no_data(run, encode):
    run("keygen -o made.key")
    Path("key").write_bytes(encode(secret := Path("made.key").read_text()))
    for command in (
        "forget store --skip-unknown --ids key",
        f"train a.csv {FIT} --classes key",
        f"train a.csv {FIT} --labels key",
        "add store key",
        "predict store key",
        "verify store --certificate key",
    ):
        assert secret.splitlines()[1][22:38] not in run(command, status=1) + run.err
        assert "holds a secret key" in run.err


def test_a_checkpoint_that_hashed_the_ids_as_typed_resumes(run):
    save("a.csv", who=["7.0", "8.0"])
    model = refimpl.PrivateClassifier(1000, classes=["0", "1"], method="adam", steps=3)
    batch = X, np.array(["0", "1"] * 4), np.array(["7.0", "8.0"] * 4)
    model.set_params(random_state=0).fit([batch], checkpoint="c")
    run(f"train a.csv --group who {FIT} --classes 0,1 --checkpoint c")
    np.testing.assert_array_equal(refimpl.load("m").coef_, model.coef_)


def test_a_checkpoint_in_the_models_place_is_refused_before_the_fit(run):
    save("a.csv")
    run(f"train a.csv {FIT} --checkpoint m", status=1)
    assert "--checkpoint makes it a folder" in run.err
    assert not Path("m").exists()


STORE = "--removable --label y --classes 0,1 --loss squared --l2-reg 1 -o store"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (b"\xc8\x01", "0xc801"),
        (b"\x01\x02", "\x01\x02"),
        (MIDNIGHT.replace(hour=5), "2024-01-02 05:00:00"),
        ("20240101123456789.1", "20240101123456789.1"),
    ],
)
def test_a_stores_id_from_parquet_is_spelled_as_elsewhere(run, given, kept):
    save("a.parquet", who=[given])
    run(f"train a.parquet --id who {STORE}")
    assert set(refimpl.load("store").ids_) == {kept}


@pytest.mark.parametrize("index", [[3, 7, 0, 1, 2, 4, 5, 6], range(7, -1, -1), range(8)], ids=str)
@pytest.mark.parametrize(("suffix", "name"), [("csv", ""), ("parquet", "__index_level_0__")])
def test_a_frames_index_is_not_taken_for_the_row_numbers_in_silence(run, suffix, name, index):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": [0, 1] * 4}, index)
    getattr(frame, f"to_{suffix}")(f"a.{suffix}")
    run(f"train a.{suffix} {STORE}", status=int(index != range(8)))
    if index != range(8):
        assert f"pass --id {name!r}" in run.err
        run(f"train a.{suffix} {STORE}2 --id {name!r}")
        assert list(map(int, refimpl.load("store2").ids_)) == list(index)
        run(f"train a.{suffix} {STORE}3 --ignore {name!r}")
        assert run.err == ""


AWKWARD = ["a,\tb;", "c\nd"]


@pytest.fixture
def predict(run):
    python_model(AWKWARD)
    np.save("x.npy", X)

    def predict(name, flags=""):
        run(f"predict m x.npy -o {name} {flags}")
        content = Path(name).read_bytes()
        return gzip.decompress(content) if name.lower().endswith(".gz") else content

    return predict


@pytest.mark.parametrize("name", ["o.csv", "o.tsv", "o.csv.gz", "O.TSV.GZ"])
def test_a_table_has_the_separator_of_its_name(predict, name):
    text = io.StringIO(predict(name, "--proba").decode(), newline="")
    header, *rows = csv.reader(text, delimiter="\t" if "tsv" in name.lower() else ",")
    assert header == ["prediction", *AWKWARD]
    assert [(row[0], len(row)) for row in rows] == [(label, 3) for label in AWKWARD * 4]


def test_json_and_parquet_are_written_by_their_names(predict):
    whole = json.loads(predict("o.json", "--proba"))
    assert whole["predictions"] == AWKWARD * 4
    expected = [
        {"prediction": label, "probabilities": dict(zip(AWKWARD, row, strict=True))}
        for label, row in zip(whole["predictions"], whole["probabilities"], strict=True)
    ]
    assert list(map(json.loads, predict("o.jsonl.gz", "--proba").splitlines())) == expected
    assert pq.read_table(io.BytesIO(predict("o.parquet", "--proba"))).to_pylist() == expected


@pytest.mark.parametrize("label", ["c\nd", "c\r", "c\u2028d", ""])
def test_a_label_never_shifts_later_lines(run, predict, label):
    python_model(["a", label])
    lines = run("predict m x.npy").splitlines()
    assert lines == ["a", json.dumps(label)] * 4 == predict("o.txt.gz").decode().splitlines()
    assert len(list(filter(None, csv.reader(io.StringIO(predict("o.csv").decode(), ""))))) == 8


@pytest.mark.parametrize(
    "flags", ["o.npy", "o.xlsx", "o.csv.bz2", "o.csv --json", "o.json --spreadsheet"]
)
def test_a_name_that_would_mislead_is_refused(run, predict, flags):
    run(f"predict m x.npy -o {flags}", status=1)
    assert "cannot write o." in run.err
    assert not list(Path().glob("o.*"))


def test_evaluate_says_that_its_accuracy_is_not_private(run):
    python_model([0, 1])
    save("a.npz")
    assert "exact, and not private" in run("evaluate m a.npz")
    facts = run("evaluate m a.npz --json")
    assert (facts["accuracy"], facts["accuracy_private"], facts["unit"]) == (1, False, "row")


def test_the_first_rows_of_two_headerless_files_are_not_saved_as_names(run):
    Path("rows.csv").write_text("34,52000\n51,61000\n29,40000\n")
    Path("labels.csv").write_text("yes\nno\nyes\n")
    run(
        "train rows.csv --labels labels.csv --label yes --classes yes,no --epsilon 1 -o m", status=1
    )
    assert "add a header" in run.err


def test_an_index_of_row_numbers_can_be_named_as_the_id(run):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": [0, 1] * 4}).rename_axis("customer")
    frame.to_parquet("rows.parquet")
    run("train rows.parquet --label y --removable --id customer -o store")
    assert list(map(int, refimpl.load("store").ids_)) == list(range(8))
