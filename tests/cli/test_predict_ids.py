"""`predict` carries ids as they are, and marks the rows on which it abstains."""

import csv
import io
import json
import shlex
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refimpl
from refimpl.cli import main

IDS = ["007", "7", "7.0", "1e3", str(2**70 + 1), "NaN", "", " a ", 'x,"y"\nz', "猫", "7", "=1+1"]
CLASSES = ["", "None", "abstained"]
FORMATS = ["csv", "tsv", "json", "jsonl", "parquet"]


@pytest.fixture(scope="module")
def rows(blobs):
    x, y = blobs(rows=200, noise=1.5)
    return x / np.linalg.norm(x, axis=1, keepdims=True), np.array(CLASSES)[y]


@pytest.fixture(scope="module")
def model(rows):
    return refimpl.RemovableClassifier(l2_reg=1e-2, classes=CLASSES, random_state=0).fit(*rows)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, model, rows):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("refimpl.io.predictions._PROBABILITIES_AT_A_TIME", 3 * 5)
    model.export("m")
    np.save("x.npy", rows[0])

    def run(command, status=0):
        assert main(["predict", *shlex.split(command)]) == status
        out, run.err = capsys.readouterr()
        return out

    return run


def write(name, x, ids, column="customer"):
    x = x[: len(ids)]
    if name.endswith("npz"):
        np.savez(name, X=x, **{column: ids})
    elif name.endswith("parquet"):
        pq.write_table(pa.table({column: ids, "v": list(x)}), name)
    elif name.endswith("jsonl"):
        records = ({"v": row, column: id_} for row, id_ in zip(x.tolist(), ids, strict=True))
        Path(name).write_text("\n".join(map(json.dumps, records)))
    else:
        with open(name, "w", newline="", encoding="utf-8") as file:
            lines = ([*row, id_] for row, id_ in zip(x, ids, strict=True))
            csv.writer(file).writerows([[*"abcdefgh", column], *lines])


def columns(name):
    """The output by column, as a program would read it."""
    if name.endswith("parquet"):
        return pq.read_table(name).to_pydict()
    text = Path(name).read_bytes().decode("utf-8-sig")
    if name.endswith("json"):
        found = json.loads(text)
        return found | {"customer": found.get("ids"), "prediction": found["predictions"]}
    if name.endswith("jsonl"):
        records = list(map(json.loads, text.splitlines()))
    else:
        dialect = "excel-tab" if name.endswith("tsv") else "excel"
        records = list(csv.DictReader(io.StringIO(text, newline=""), dialect=dialect))
    return {key: [record[key] for record in records] for key in records[0]}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("data", ["d.csv", "d.jsonl", "d.parquet", "d.npz"])
def test_an_id_comes_out_as_it_went_in(run, model, rows, data, ending):
    write(data, rows[0], IDS)
    run(f"m {data} --id customer -o out.{ending}")
    found, for_spreadsheets = columns(f"out.{ending}"), ending in ("csv", "tsv")
    assert found["customer"] == ([*IDS[:-1], "'=1+1"] if for_spreadsheets else IDS)
    assert ("apostrophe" in run.err) == for_spreadsheets
    assert found["prediction"] == model.predict(rows[0][: len(IDS)]).tolist()


def test_ids_among_plain_numbers_are_neither_rounded_nor_features(run, rows):
    ids = ["007", str(2**64 + 1), "1.10"]
    write("d.csv", rows[0], ids)
    assert json.loads(run("m d.csv --id customer --json"))["ids"] == ids
    assert run("m d.csv --id customer").splitlines()[1].startswith('"007",')
    assert run("m d.csv --id customer --spreadsheet").splitlines()[1].startswith('"\'007",')


@pytest.mark.parametrize(
    ("ids", "texts"),
    [
        (pa.array([2**63 - 1, None]), [str(2**63 - 1), None]),
        (pa.array([Decimal(10**30 + 1)]), [str(10**30 + 1)]),
        (pa.array([uuid.UUID(int=7).bytes], pa.uuid()), [str(uuid.UUID(int=7))]),
        (pa.array([0], pa.timestamp("ms", "UTC")), ["1970-01-01 00:00:00.000Z"]),
    ],
)
def test_a_typed_id_keeps_its_type_in_parquet_and_is_text_elsewhere(run, rows, ids, texts):
    write("d.parquet", rows[0], ids)
    run("m d.parquet --id customer -o out.parquet")
    assert pq.read_table("out.parquet")["customer"].equals(pq.read_table("d.parquet")["customer"])
    assert json.loads(run("m d.parquet --id customer --json"))["ids"] == texts


def test_shards_may_differ_in_the_ids_type_only_if_no_id_changes(run, rows):
    Path("shards").mkdir()
    write("shards/0.parquet", rows[0], pa.array([1], pa.int32()))
    write("shards/1.parquet", rows[0], pa.array([2], pa.int64()))
    run("m shards --id customer -o out.parquet")
    write("shards/2.parquet", rows[0], ["003"])
    run("m shards --id customer -o out.parquet", status=1)
    assert "int32 in one shard and string in another" in run.err
    assert columns("out.parquet")["customer"] == [1, 2]
    assert json.loads(run("m shards --id customer --json"))["ids"] == ["1", "2", "003"]


@pytest.mark.parametrize(
    ("column", "ids", "flag", "cause"),
    [
        ("customer", ["a"], "client", "no column 'client'"),
        ("prediction", ["a"], "prediction", "has a column 'prediction' of its own"),
        ("customer", [["a"]], "customer", "holds lists, not ids"),
    ],
)
def test_a_column_that_cannot_be_carried_is_named(run, rows, column, ids, flag, cause):
    write("d.jsonl", rows[0], ids, column)
    assert run(f"m d.jsonl --id {flag}", status=1) == ""
    assert cause in run.err


@pytest.mark.parametrize("ending", FORMATS)
def test_an_abstention_is_unlike_any_class(run, model, rows, ending):
    confidence = model.predict_proba(rows[0]).max(axis=1)
    sure, labels = confidence >= 0.7, model.predict(rows[0])
    assert set(labels[sure]) == set(CLASSES)
    assert not sure.all()
    run(f"m x.npy --threshold 0.7 --proba -o out.{ending}")
    found, is_text = columns(f"out.{ending}"), ending in ("csv", "tsv")
    marks = [json.loads(mark) if is_text else mark for mark in found["abstained"]]
    assert marks == (~sure).tolist()
    assert found["prediction"] == np.where(sure, labels, "" if is_text else None).tolist()
    np.testing.assert_allclose(np.array(found["confidence"], float), confidence, rtol=1e-5)


def test_a_confidence_that_equals_the_threshold_is_enough(run):
    first = json.loads(run("m x.npy --threshold 0 --json"))
    assert not any(first["abstained"])
    assert not any(
        json.loads(run(f"m x.npy --threshold {min(first['confidence'])} --json"))["abstained"]
    )
    assert run("m x.npy --threshold 1").startswith("prediction,abstained,confidence\n,true,")


@pytest.mark.parametrize("count", [2, 20])
def test_under_squared_loss_the_score_is_the_confidence(run, count):
    x = np.eye(count, dtype=np.float32)
    refimpl.RemovableClassifier("squared").fit(x, range(count)).export("m")
    np.save("x.npy", [x[1], 3 * x[1], (x[0] + x[1]) / 2])
    found = json.loads(run("m x.npy --threshold 0.9 --json"))
    assert found["predictions"] == [1, 1, None]
    np.testing.assert_allclose(found["confidence"], [1, 1, 0.5], atol=0.01)


@pytest.mark.parametrize("value", ["80", "-0.1", "nan", "high"])
def test_a_threshold_is_a_probability(run, capsys, value):
    with pytest.raises(SystemExit):
        run(f"m x.npy --threshold={value}")
    assert "not a probability from 0 to 1" in capsys.readouterr().err


def test_integer_ids_that_pandas_made_floats_come_out_whole(run, rows):
    ids = [40001234567.0, None, 0.5, 2.0**52]
    pq.write_table(pa.table({"x": list(rows[0][:4]), "who": ids}), "floats.parquet")
    assert main(["predict", "m", "floats.parquet", "--id", "who", "-o", "out.jsonl"]) == 0
    written = [json.loads(line)["who"] for line in Path("out.jsonl").read_text().splitlines()]
    assert written == ["40001234567", None, "0.5", str(2**52)]
    pq.write_table(pa.table({"x": list(rows[0][:1]), "who": [2.0**60]}), "floats.parquet")
    assert main(["predict", "m", "floats.parquet", "--id", "who", "-o", "rounded.jsonl"]) == 1
