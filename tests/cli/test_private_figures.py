"""`evaluate --epsilon`."""

import json

import numpy as np
import pytest

import refimpl
from tests.cli.test_cli import TRAIN, run, write_csv  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def people(run, blobs):
    """people.csv is data.csv with a column of people, and `grouped` was trained on it."""
    x, y = blobs()
    ids, labels = [f"p{row % 150}" for row in range(len(x))], np.array([*"xyz"])[y]
    rows = [[*row, kind, who] for row, kind, who in zip(x, labels, ids, strict=True)]
    write_csv("people.csv", [*"abcdefgh", "kind", "who"], rows)
    run("train people.csv --label kind --group who --classes x,y,z --epsilon 8 -o grouped")
    return x, labels, ids


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_figures_are_the_librarys_with_the_models_groups(run, people):
    facts = run("evaluate grouped people.csv --epsilon 2 --thresholds 0.8 --seed 3 --json")
    score = refimpl.load("grouped").private_score(
        *people, epsilon=2, thresholds=[0.8], random_state=3
    )
    assert (facts["accuracy"], facts["accuracy_low"]) == (score.accuracy.value, score.accuracy.low)
    assert facts["recall"] == [{"class": k, **vars(e)} for k, e in score.recall.items()]
    assert facts["precision"] == [{"threshold": 0.8, **vars(score.precision[0.8])}]
    assert facts["coverage"] == [{"threshold": 0.8, **vars(score.coverage[0.8])}]
    assert (facts["unit"], facts["seeded"], facts["accuracy_private"]) == ("group", True, True)
    assert (facts["epsilon"], facts["model"]["epsilon"]) == pytest.approx((2, 8))

    text = run("evaluate grouped people.csv --epsilon 2 --thresholds 0.8 --seed 3")
    for estimate in (score.accuracy, score.recall["z"], score.precision[0.8]):
        assert str(estimate) in text


def test_the_unit_falls_to_rows_only_when_asked(run, people):
    assert run("evaluate grouped data.csv --epsilon 1", status=1) == ""
    assert "--no-group" in run.err
    assert run("evaluate grouped data.csv --epsilon 1 --no-group --json")["unit"] == "row"
    assert run.err == ""
    run(f"{TRAIN} --classes x,y,z")
    assert run("evaluate m people.csv --epsilon 1 --group who --json")["unit"] == "group"


def test_a_class_with_no_rows_is_null_in_json(run):
    run(f"{TRAIN} --classes {','.join('xyzabcdefghijklmnopqrstuvw')} --steps 1")
    facts = run("evaluate m data.csv --epsilon 1 --thresholds none --seed 0 --json")
    assert None in [entry["value"] for entry in facts["recall"]]
    assert facts["coverage"] == []


def test_one_record_cannot_reorder_the_features_of_the_others(run, blobs):
    """A model of vectors knows no names, so it reads the keys in the file's order."""
    run("train data.npz --classes 0,1,2 --epsilon 8 -o m")
    x, y = blobs()

    def evaluate(odd, flags, status=0):
        """The first `odd` records are one person's, and list their keys backwards."""
        with open("rows.jsonl", "w") as file:
            for i, (row, label) in enumerate(zip(x.tolist(), y.tolist(), strict=True)):
                cells = [*zip("abcdefgh", row, strict=True), ("y", label)]
                record = dict(cells[::-1], who=0) if i < odd else dict(cells, who=i)
                print(json.dumps(record), file=file)
        return run(f"evaluate m rows.jsonl --epsilon 8 --seed 0 {flags}", status=status)

    by_row, by_person = "--ignore who", "--group who"
    # Rows outvote one row, and no row can turn one majority into another: a tie lies between.
    assert evaluate(1, by_row) == evaluate(0, by_row) != evaluate(len(x), by_row)
    evaluate(0, by_person)
    # A person may have most of the rows, or all but one.
    for odd, flags in (len(x) // 2, by_row), (1, by_person), (len(x) - 1, by_person):
        assert evaluate(odd, flags, status=1) == ""
        assert "write them in one order" in run.err


@pytest.mark.parametrize("flags", ["--group who", "--seed 1", "--epsilon 1 --thresholds half"])
def test_bad_usage(run, flags):
    with pytest.raises(SystemExit, match="2"):
        run(f"evaluate m data.csv {flags}")


def test_models_that_cannot_be_served_are_named(run, blobs):
    run("train data.npz --removable --loss squared -o store")
    run("evaluate store data.npz --epsilon 1", status=1)
    assert "is a removable model" in run.err
    x, y = blobs()
    refimpl.PrivateClassifier(classes=[*"xyz"], steps=2).fit(x, np.eye(3, dtype=int)[y]).save("m")
    np.savez("several.npz", X=x, y=np.eye(3, dtype=int)[y])
    assert run("evaluate m several.npz --json")["accuracy"] > 0.5
    assert run("inspect m --json")["multilabel"]


def test_figures_that_cannot_be_printed_cost_nothing(run, monkeypatch):
    run(TRAIN)
    budget = refimpl.Budget.create("budget", 2, 1e-5)
    with open("data.csv") as read_only, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", read_only)
        run("evaluate m data.csv --epsilon 1 --budget budget", status=1)
    assert "standard output" in run.err
    assert budget.spent == 0
