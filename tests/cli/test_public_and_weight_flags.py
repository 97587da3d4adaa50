"""`train` with class names, `--public` and `--class-weight`."""

import json
import os
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import refimpl
from refimpl.io.class_lists import weight_pairs
from tests.cli.test_cli import TRAIN, run, write_csv  # noqa: F401
from tests.io.reading import embedding_with

# ruff: noqa: F811

CLASSES = ["lost_card", "new_pin", "top_up"]
TEXTS = [f"{CLASSES[i % 3].replace('_', ' ')} word{i % 17}" for i in range(300)]
LABELS = [CLASSES[i % 3] for i in range(300)]
TEXT = (
    "train text.csv --text text --features text --label kind --epsilon 0.2 --seed 0 --steps 3 -o m"
)
NAMED = f"{TEXT} --classes {','.join(CLASSES)}"


def embed(texts):
    """A bag of words."""

    def vector(word):
        return np.random.default_rng(zlib.crc32(word.encode())).normal(size=16)

    return np.array([sum(map(vector, text.split())) for text in texts], np.float32)


@pytest.fixture(autouse=True)
def text(run):
    rows = [
        [text, label, i // 2] for i, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True))
    ]
    write_csv("text.csv", ["text", "kind", "who"], rows)
    with embedding_with(embed):
        yield


def assert_trained_with(texts, labels):
    expected = refimpl.PrivateClassifier(0.2, classes=CLASSES, random_state=0, steps=3)
    expected.set_params(embedder=refimpl.Embedder(), class_names=False)
    expected.fit(TEXTS, LABELS, public=(texts, labels) if texts else None)
    np.testing.assert_array_equal(refimpl.load("m").coef_, expected.coef_)


def test_class_names_are_embedded_by_default(run):
    assert run(f"{NAMED} --json")["public_examples"] == 3
    assert_trained_with(["lost card", "new pin", "top up"], CLASSES)
    assert run("inspect m --json")["public_examples"] == 3
    assert run(f"{NAMED} --no-class-names --json")["public_examples"] == 0
    assert_trained_with([], [])


def test_private_labels_numbers_and_other_methods_bring_no_names(run):
    assert run(f"{TEXT} --classes from_labels --json")["public_examples"] == 0
    assert run(f"{NAMED} --method adam --json")["public_examples"] == 0
    write_csv("text.csv", ["text", "kind"], [[text, i % 2] for i, text in enumerate(TEXTS)])
    assert run(f"{TEXT} --classes 0,1 --json")["public_examples"] == 0


@pytest.mark.parametrize("column", ["text", "Description"])
def test_descriptions_of_some_classes_join_the_names(run, column):
    write_csv("public.csv", ["kind", column], [["top_up", "add money"], ["new_pin", ""]])
    run(f"{NAMED} --public public.csv")
    assert_trained_with(["lost card", "new pin", "top up", "add money"], [*CLASSES, "top_up"])
    assert run(f"{NAMED} --public public.csv --group who --json")["public_examples"] == 4


@pytest.mark.parametrize("public", ["public.csv", "public.npz"])
def test_example_rows_are_matched_to_the_datas_columns(run, blobs, public):
    x, y = blobs()
    labels = np.array([*"xyz"])[y]
    near = x[:9] + np.float32(0.5)
    write_csv("public.csv", ["kind", *"hgfedcba"], [[labels[i], *near[i, ::-1]] for i in range(9)])
    np.savez("public.npz", X=near, y=labels[:9])
    run(f"{TRAIN} --classes x,y,z --public {public}")
    assert f"{public} was not used" in run.err
    facts = run(f"{TRAIN} --epsilon 0.05 --classes x,y,z --seed 0 --public {public} --json")
    assert facts["public_examples"] == 9
    expected = refimpl.PrivateClassifier(0.05, classes=[*"xyz"], random_state=0)
    expected.fit(x, labels, public=(near, labels[:9]))
    np.testing.assert_array_equal(refimpl.load("m").coef_, expected.coef_)


@pytest.mark.parametrize("flag", ["", "--no-class-names"])
def test_a_checkpoint_goes_on_as_it_began(run, flag):
    def interrupted(source, target, replace=os.replace):
        if Path(target).name == "000002.safetensors":
            raise KeyboardInterrupt
        replace(source, target)

    with mock.patch("os.replace", interrupted):
        run(f"{NAMED} --checkpoint saved {flag}", status=130)
    run(f"{NAMED} --checkpoint saved")
    assert_trained_with([] if flag else ["lost card", "new pin", "top up"], CLASSES)


@pytest.mark.parametrize(
    ("header", "rows", "flags", "cause"),
    [
        (["kind", "text"], [["other", "a"]], "", "public.csv, line 2: the label 'other' is not in"),
        (["kind", "note"], [["top_up", "a"]], "", "Call its text 'text' or 'description'"),
        (["name", "text"], [["top_up", "a"]], "", "public.csv has no column 'kind'"),
        (["kind", "text"], [], "", "public.csv holds no examples"),
        (["kind", "vector"], [["top_up", "[1, 2, 3]"]], "", "width 3, but the embedder"),
        (["kind", "text"], [["top_up", "a"]], "-o public.csv", "one of the inputs"),
    ],
)
def test_a_bad_public_file_is_named(run, header, rows, flags, cause):
    write_csv("public.csv", header, rows)
    run(f"{NAMED} --public public.csv {flags}", status=1)
    assert cause in run.err
    assert not Path("m").exists()


def test_public_examples_need_a_fit_that_takes_them(run):
    write_csv("public.csv", ["kind", "text"], [["top_up", "add money"]])
    run(f"{NAMED} --public public.csv --method newton", status=1)
    assert "auto" in run.err
    with pytest.raises(SystemExit, match="2"):
        run(f"{NAMED} --public public.csv --removable")


@pytest.mark.parametrize(
    ("words", "classes", "pairs"),
    [
        (["a=2,b=.5", "c=1e1"], (), [("a", 2), ("b", 0.5), ("c", 10)]),
        (["a=2,", "b = 3"], ("a", "b"), [("a", 2), ("b", 3)]),
        (
            [">=50K=3,<=50K=1", "x, y=2", "é\n=4"],
            (),
            [(">=50K", 3), ("<=50K", 1), ("x, y", 2), ("é\n", 4)],
        ),
        (["a=1,b=2"], ("a=1,b", "c"), [("a=1,b", 2)]),
        (["balanced=2"], (), [("balanced", 2)]),
    ],
)
def test_a_label_may_hold_any_character(words, classes, pairs):
    assert weight_pairs(words, classes) == [(label.strip(), weight) for label, weight in pairs]


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ("--classes 0,1,2 --class-weight balanced", "balanced"),
        ("--classes 0,1,2 --class-weight 2.0=4 --class-weight 0=0.5", {2: 4, 0: 0.5}),
        ("--classes from_labels --class-weight 2=4,0=0.5", {2: 4, 0: 0.5}),
    ],
)
def test_the_weights_reach_the_private_fit(run, blobs, flags, weights):
    run(f"train data.npz --epsilon 2 --seed 0 -o m {flags}")
    expected = refimpl.PrivateClassifier(2, classes=range(3), random_state=0, class_weight=weights)
    np.testing.assert_array_equal(refimpl.load("m").intercept_, expected.fit(*blobs()).intercept_)
    assert ("balanced" if weights == "balanced" else "2=4, 0=0.5") in run("inspect m")


def test_a_stores_class_names_are_embedded_as_its_rows_were(run):
    classes = ",".join(CLASSES)
    run(f"train text.csv --text text --label kind --id who --classes {classes} --removable -o s")
    assert run("train s --epsilon 0.2 --steps 3 -o m --json")["public_examples"] == 3


def test_a_store_keeps_its_weights(run):
    facts = run("train data.csv --label kind --removable --class-weight z=4 -o store --json")
    assert facts["class_weight"] == {"z": 4}
    Path("certificate").write_text(json.dumps(certificate := run("forget store 3 --json")))
    assert certificate["class_weight"] == [["z", 4]]
    assert run("verify store --certificate certificate --json")["verified"]
    assert "z=4" in run("forget store 4")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--class-weight x", "takes balanced, or pairs"),
        ("--class-weight balanced x=2", "takes balanced, or pairs"),
        ("--class-weight x=2,5", "must be a number such as 2.5"),
        ("--class-weight x=0", "must be positive"),
        ("--class-weight x=2 x=3", "more than once"),
        ("--class-weight x=2 X=3", "pair 2: the label 'X' is not in the classes"),
        ("--class-weight balanced --removable", "computed from the rows"),
    ],
)
def test_bad_weights_are_named(run, flags, cause):
    run(f"{TRAIN} --classes x,y,z {flags}", status=1)
    assert cause in run.err


def test_the_data_cannot_be_its_own_public_examples(run):
    run(f"{NAMED} --public text.csv", status=1)
    assert "holds the private rows" in run.err
