"""The commands on tables of mixed columns, numeric targets, and several labels a row."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import refimpl
from tests.cli.test_cli import run  # noqa: F401
from tests.io.reading import embedding_with

# ruff: noqa: F811

ROWS = 600
FIT = "--epsilon 8 --seed 0 -o m"
LABELLED = f"--label y --classes no,yes --steps 4 {FIT}"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "amount": np.where(rng.random(ROWS) < 0.1, np.nan, rng.lognormal(8, 1, ROWS).round(2)),
            "plan": rng.choice(["free", "paid", "a, b", None], ROWS),
            "active": rng.random(ROWS) < 0.5,
            "since": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(999, size=ROWS), "D"),
        }
    )
    return table.assign(y=np.where((table.plan == "paid") | (table.amount > 6000), "yes", "no"))


def in_python(x, y, **settings):
    fixed = {"classes": ["no", "yes"], "steps": 4, "random_state": 0}
    return refimpl.PrivateClassifier(8, **fixed, **settings).fit(x, y)


def assert_saved(model):
    saved = refimpl.load("m")
    assert saved.encoding_ == model.encoding_
    np.testing.assert_array_equal(saved.coef_, model.coef_)


def write_shards(frame, name):
    Path(name).mkdir()
    frame[:100].to_csv(f"{name}/0.csv", index=False)
    frame[100:].iloc[:, ::-1].to_csv(f"{name}/1.csv", index=False)


WRITERS = {
    "t.csv": lambda frame, name: frame.to_csv(name),
    "commas.csv": lambda frame, name: frame.to_csv(name, sep=";", decimal=",", index=False),
    "grouped.csv": lambda frame, name: frame.to_csv(name, float_format="{:,}".format),
    "t.parquet": pd.DataFrame.to_parquet,
    "t.jsonl": lambda f, name: f.to_json(name, orient="records", lines=True, date_format="iso"),
    "shards": write_shards,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_model_and_the_answers_of_its_frame(run, frame, name):
    WRITERS[name](frame, name)
    facts = run(f"train {name} {LABELLED} --json")
    assert_saved(model := in_python(x := frame.drop(columns="y"), frame.y))
    assert 0 < facts["encoding_share"] < 1
    assert facts["features"] == list(x)
    assert run(f"predict m {name}").split() == model.predict(x).tolist()
    assert run(f"evaluate m {name} --json")["accuracy"] == model.score(x, frame.y) > 0.85


def test_two_classes_get_private_curves_and_a_plot(run, frame):
    pytest.importorskip("matplotlib")
    frame.to_csv("t.csv")
    run(f"train t.csv {LABELLED}")
    run("evaluate m t.csv --epsilon 8 --plot score.txt", 1)
    facts = run("evaluate m t.csv --epsilon 8 --seed 0 --thresholds 0.3 --plot score.svg --json")
    assert facts["auc_low"] < facts["auc"] > 0.9
    assert 0.3 in [point["threshold"] for point in facts["positive_recall"]]
    assert facts["calibration"][0]["span"][0] == 0
    assert "<svg" in Path("score.svg").read_text()
    assert "share of positives" in run("evaluate m t.csv --epsilon 8")


def test_texts_and_a_vector_go_beside_the_columns_but_names_do_not(run, frame):
    def embed(texts):
        return np.float32([[len(text), text.count("y"), 1] for text in texts])

    x = frame.drop(columns="y").assign(title=frame.y, body="hello", v=[[1.0, 2.0]] * ROWS)
    x.assign(y=frame.y, id=range(ROWS), name="Ann", y_text=frame.y).to_csv("t.csv", index=False)
    with embedding_with(embed):
        run(f"train t.csv --text body --text TITLE {LABELLED}")
        assert "'id', 'name', 'y_text'" in run.err
        assert_saved(model := in_python(x, frame.y, text=["title", "body"]))
        assert run("predict m t.csv").split() == model.predict(x).tolist()
        run(f"train t.csv --text body --features body {LABELLED}")
        assert refimpl.load("m").encoding_ is None
        for flags in "", "--text body":  # its start says which columns to read
            run(f"train t.csv --start m {flags} {LABELLED} -o more")
            assert refimpl.load("more").encoding_ is None


def test_the_labels_twin_is_no_feature_and_days_are_read_in_any_clear_form(run, frame):
    frame.assign(y_code=frame.y == "yes", since=frame.since.dt.strftime("%d %b %Y")).to_csv("t.csv")
    run(f"train t.csv {LABELLED}")
    assert "'y_code'" in run.err
    assert_saved(in_python(frame.drop(columns="y"), frame.y))


@pytest.mark.parametrize("kept", [["amount"], ["amount", "plan"]])
def test_a_column_that_counts_the_rows_needs_a_flag(run, frame, kept):
    frame[[*kept, "y"]].assign(line=range(7, 7 + ROWS)).to_csv("t.csv", index=False)
    run(f"train t.csv {LABELLED}", 1)
    assert "counts the rows, so it is no feature; leave it out with --ignore 'line'" in run.err
    assert run(f"train t.csv --ignore line {LABELLED} --json")["features"] == kept


def test_declarations_come_from_the_line_or_a_file(run, frame):
    frame.to_csv("t.csv")
    Path("public.txt").write_text("# ours\nPlan = free|paid|a, b\nsince=2020-01-01..2023-01-01\n")
    run(f"train t.csv --columns public.txt amount=0..1e4 {LABELLED}")
    columns = {"plan": ["free", "paid", "a, b"], "since": ("2020-01-01", "2023-01-01")}
    assert_saved(
        in_python(frame.drop(columns="y"), frame.y, columns=columns | {"amount": (0, 1e4)})
    )
    for words, cause in (
        ("amount=0,9", "ambiguous"),
        ("age=1..2", "no feature 'age'"),
        ("x", "file"),
    ):
        run(f"train t.csv --columns {words} {LABELLED}", 1)
        assert cause in run.err


def test_declared_fractions_are_found_in_a_column_of_float32(run, frame):
    doses = pd.DataFrame({"dose": np.where(frame.y == "yes", 0.1, 0.2), "y": frame.y})
    doses.astype({"dose": "float32"}).to_parquet("t.parquet")
    doses.to_csv("t.csv")
    run(f"train t.parquet --columns 'dose=0.1|0.2' {LABELLED}")
    assert run("evaluate m t.csv --json")["accuracy"] == 1


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1,234", "--decimal-comma"),
        ("1.234,50", "thousands separator"),
        ("01/02/2024", "write it as 2024-01-31"),
        ("4-Mar-21", "write it as 2024-01-31"),
        ("3.25-", "write it as -1234.5"),
        ("[0.1, 0.2]", "the first row does not"),
    ],
)
def test_a_cell_that_would_be_misread_is_refused_by_its_line(run, cell, cause):
    Path("t.csv").write_text(f"a;b;y\n1;x;no\n{cell};x;yes\n")
    run(f"train t.csv {LABELLED}", 1)
    assert f"line 3: column 'a' holds {cell!r}" in run.err
    assert cause in run.err
    run(f"train t.csv --columns 'a=1|{cell}' {LABELLED}")


def test_sentences_alone_are_not_taken_for_categories(run):
    Path("t.csv").write_text("note,y\n" + "".join(f"where is my card {i},no\n" for i in range(9)))
    run(f"train t.csv {LABELLED}", 1)
    assert "--text 'note'" in run.err


def test_a_target_trains_a_regressor_that_every_command_serves(run, frame):
    x, y = frame.drop(columns="y"), 1.7e9 + 1000.25 * frame.active + 300 * (frame.plan == "paid")
    x.assign(price=y).to_csv("t.csv", index=False)
    run(f"train t.csv --target price {FIT}")
    assert_saved(model := refimpl.PrivateRegressor(8, random_state=0).fit(x, y))
    assert [*map(float, run("predict m t.csv").split())] == pytest.approx(model.predict(x), abs=0.1)
    run("predict m t.csv -o out.parquet")
    assert pd.read_parquet("out.parquet").prediction.dtype == float
    assert run("evaluate m t.csv --json")["r2"] == pytest.approx(model.score(x, y))
    assert run("evaluate m t.csv --epsilon 8 --seed 0 --json")["r2"] > 0.5
    assert run("inspect m --json")["target"] == "price"
    assert "columns" in run("inspect m --explain")
    x.assign(price=y.mask(y.index == 5)).to_csv("t.csv", index=False)
    run(f"train t.csv --target price {FIT}", 1)
    assert "line 7: column 'price'" in run.err


@pytest.mark.parametrize("form", ["columns.csv", "text.csv", "lists.csv", "t.jsonl", "t.parquet"])
def test_several_labels_a_row_in_each_form(run, frame, form):
    x = frame[["plan", "active"]]
    y = pd.DataFrame({"on": x.active, "bät": x.plan == "paid"}).astype(int)
    lists = [[*y.columns[row == 1]] for row in y.to_numpy()]
    tags = x.assign(tags=[*map("; ".join, lists)] if form == "text.csv" else lists)
    table, flags = tags, "--label tags --multilabel --classes on,bät"
    if form == "columns.csv":
        table, flags = x.join(y), "--label on --label bät"
    WRITERS[f"t{Path(form).suffix}"](table, form)
    run(f"train {form} {flags} {FIT}")
    assert_saved(refimpl.PrivateClassifier(8, classes=[*y], random_state=0).fit(x, y))
    assert run(f"predict m {form} --json")["predictions"] == lists
    assert run(f"predict m {form}").splitlines() == [*map(";".join, lists)]
    assert run(f"evaluate m {form} --json")["micro_f1"] == 1
    run(f"predict m {form} --proba --threshold 0 -o out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().split("\n")[0])["prediction"] == [*y]
    assert len(run(f"evaluate m {form} --epsilon 8 --json")["label_precision"]) == 2
