"""The commands on folders and lists of images."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import refimpl
from tests.cli.test_cli import run, write_csv  # noqa: F401
from tests.io.reading import embedding_with

# ruff: noqa: F811

NAMES = [f"{kind}/{i}.png" for kind in ("blue", "red") for i in range(12)]
PRIVATE = "--images --classes blue,red --epsilon 50 --seed 0 --steps 3"


def embed(paths):
    """Each file holds its colour."""
    return np.float32([[*Path(path).read_bytes(), *[0] * 128] for path in paths])


@pytest.fixture(autouse=True)
def _photos(run):
    for i, name in enumerate(NAMES):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(bytes([200, i, 0] if "red" in name else [0, i, 200]))
    with embedding_with(embed):
        yield


def answers(text):
    return dict(list(csv.reader(io.StringIO(text)))[1:])


def test_a_folder_trains_and_each_answer_names_its_file(run):
    run(f"train photos {PRIVATE} -o m")
    found = answers(run("predict m photos"))
    assert list(found.items()) == [(name, name.partition("/")[0]) for name in NAMES]
    assert answers(run("predict m photos/red/3.png")) == {"photos/red/3.png": "red"}
    assert run("evaluate m photos --json")["accuracy"] == 1
    np.save("x.npy", embed(["photos/red/3.png"]))
    assert run("predict m x.npy") == "red\n"


@pytest.mark.parametrize("name", ["phone.HEIC", "camera.dng"])
def test_an_image_that_cannot_be_read_is_refused_and_not_left_out(run, name):
    Path("photos", "red", name).write_bytes(b"abc")
    run(f"train photos {PRIVATE} -o m", 1)
    assert f"{name} as an image; save it as PNG or JPEG" in run.err
    assert not Path("m").exists()


def test_stray_files_and_the_case_of_a_suffix_change_nothing(run):
    run(f"train photos {PRIVATE} -o clean")
    for name in [".DS_Store", "README", "red/Thumbs.db", "red/._1.png", "red/notes.txt"]:
        Path("photos", name).write_text("stray")
    shutil.copytree("photos/red", "photos/.ipynb_checkpoints")
    os.rename("photos/red/2.png", "photos/red/2.PNG")
    run(f"train photos {PRIVATE} -o m")
    assert not run.err
    np.testing.assert_array_equal(refimpl.load("m").coef_, refimpl.load("clean").coef_)
    Path("photos/red/.1.png").touch()
    Path("photos/red/clip.mov").touch()
    run("predict m photos")
    assert "'red/.1.png', 'red/clip.mov'" in run.err


def test_a_list_gives_the_folders_model_and_may_name_people(run):
    run(f"train photos {PRIVATE} -o clean")
    rows = [
        [name.replace("/", "\\"), name.partition("/")[0], i // 2] for i, name in enumerate(NAMES)
    ]
    write_csv("photos/list.csv", ["File Name", "kind", "who"], rows)
    run(f"train photos/list.csv --label kind {PRIVATE} -o m")
    np.testing.assert_array_equal(refimpl.load("m").coef_, refimpl.load("clean").coef_)
    assert list(answers(run("predict clean photos/list.csv"))) == NAMES
    facts = run(f"train photos/list.csv --label kind --group who {PRIVATE} -o m --json")
    assert facts["unit"] == "group"
    os.remove("photos/red/0.png")
    run("evaluate m photos/list.csv", 1)
    assert "line 14: there is no image" in run.err


def test_public_examples_may_be_a_folder_too(run):
    for kind, colour in ("red", [250, 90, 1]), ("blue", [1, 90, 250]):
        Path("public", kind).mkdir(parents=True)
        Path("public", kind, "1.png").write_bytes(bytes(colour))
    facts = run(f"train photos {PRIVATE} --epsilon 0.5 --public public -o m --json")
    assert facts["public_examples"] == 2


def test_a_store_forgets_and_adds_images_by_their_paths(run):
    run("train photos --images --removable -o store")
    assert run("forget store red/3.png --json")["ids"] == ["red/3.png"]
    Path("more/red").mkdir(parents=True)
    Path("more/red/new.jpg").write_bytes(bytes([180, 0, 9]))
    run("add store more")
    assert set(refimpl.load("store").ids_) == {*NAMES, "red/new.jpg"} - {"red/3.png"}


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda: None, "--images --epsilon 1", "needs --classes"),
        (lambda: None, f"{PRIVATE} --group who", "has no columns"),
        (lambda: Path("photos/loose.png").touch(), PRIVATE, "loose.png has no class"),
        (lambda: shutil.copytree("photos/red", "photos/rose"), PRIVATE, "'rose' is not in"),
        (lambda: os.symlink("..", "photos/red/up"), PRIVATE, "are the same folder"),
        (lambda: os.renames("photos", "x/train") or os.rename("x", "photos"), PRIVATE, "splits"),
    ],
)
def test_a_folder_that_would_mislead_is_refused(run, change, flags, cause):
    change()
    run(f"train photos {flags} -o m", 1)
    assert cause in run.err
    assert not os.path.exists("m")
