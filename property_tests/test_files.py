"""From neighbouring files, through `refimpl train --group`, to the sums before their noise.

The neighbour has one more person, whose rows may be spelled, encoded and typed unlike the rest.
Its fit is handed the first fit's noisy outputs, so that both see one history. Then each sum moves
by at most its sensitivity and the two saved models are the same, or the neighbour is refused.
"""

import csv
import gzip
import hashlib
import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import refimpl
from property_tests.releases import watching
from refimpl import container
from refimpl.cli import main

FLAGS = "--label y --group who --classes 0,1,2 --epsilon 50 --steps 2 --seed 0"
NAMES = ["é", "b", "a"]
WORDS = ["café", "naïve", "Zürich", "5 €", "plain", 'a "b"; c,\nd']


@dataclass
class Row:
    x: list
    text: str
    label: int
    person: int
    quirks: frozenset = frozenset()


def spelled(row, value):
    return f"{value}.0" if "float" in row.quirks else str(value)


def cells(row, shape, mark="."):
    """A text file's record."""
    x = [f"{v:.3f}".replace(".", "," if "comma" in row.quirks else mark) for v in row.x]
    gap = " " if "spaces" in row.quirks or "," in x[0] else ", "
    features = {
        "columns": dict(zip(NAMES, x, strict=True)),
        "vector": {"vé": f"[{gap.join(x)}]"},
        "text": {"text": row.text},
    }[shape]
    who = f"00{row.person}" if "zeros" in row.quirks else spelled(row, row.person)
    return features | {"y": spelled(row, row.label), "who": who}


def encoded(lines, rows, encoding):
    if encoding == "utf-16":
        return "".join(lines).encode(encoding)
    other = "utf-8" if encoding == "cp1252" else "cp1252"
    own = [other if "encoding" in row.quirks else encoding for row in rows]
    return b"".join(map(str.encode, lines, [encoding] * (len(lines) - len(rows)) + own))


def as_csv(rows, shape, style, shard):
    def line(values):
        text = io.StringIO()
        csv.writer(text, delimiter=style["separator"]).writerow(values)
        return text.getvalue()[:-2] + style["ending"]

    names = list(cells(Row([0, 0, 0], "", 0, 0), shape))[:: -1 if shard % 2 else 1]
    records = [cells(row, shape, style["mark"]) for row in rows]
    lines = [line(names), *(line(map(record.get, names)) for record in records)]
    return encoded(lines, rows, style["encoding"])


def as_jsonl(rows, shape, style, shard):
    lines = []
    for row in rows:
        record = cells(row, shape) | {
            "who": float(row.person) if "float" in row.quirks else row.person
        }
        if shape == "vector" and "spaces" not in row.quirks:
            record["vé"] = row.x
        keys = list(record)[:: -1 if "order" in row.quirks else 1]
        record = {key if "case" in row.quirks else key.upper(): record[key] for key in keys}
        lines.append(json.dumps(record, ensure_ascii=False) + style["ending"])
    return encoded(lines, rows, style["encoding"])


def typed(rows, name):
    """A shard takes the type of its oddest row, as in a data frame."""
    quirks = frozenset().union(*(row.quirks for row in rows))
    if name == "x":
        return np.array([row.x for row in rows], "f8" if "wide" in quirks else "f4").reshape(-1, 3)
    dtype = "f8" if "float" in quirks else "u8" if "unsigned" in quirks else "i8"
    return np.array([getattr(row, name) for row in rows], str if name == "text" else dtype)


def as_parquet(rows, shape, style, shard):
    x = typed(rows, "x")
    columns = {
        "columns": dict(zip(NAMES, x.T, strict=True)),
        "vector": {"vé": pa.FixedSizeListArray.from_arrays(x.ravel(), 3)},
        "text": {"text": typed(rows, "text")},
    }[shape] | {"y": typed(rows, "label"), "who": typed(rows, "person")}
    file = io.BytesIO()
    pq.write_table(pa.table(dict(list(columns.items())[:: -1 if shard % 2 else 1])), file)
    return file.getvalue()


def as_npz(rows, shape, style, shard):
    file = io.BytesIO()
    names = {"X": "x", "text": "text", "y": "label", "who": "person"}
    np.savez(file, **{array: typed(rows, name) for array, name in names.items()})
    return file.getvalue()


WRITERS = {"csv": as_csv, "jsonl": as_jsonl, "parquet": as_parquet, "npz": as_npz}
QUIRKS = {
    "csv": ["zeros", "float", "encoding", "spaces", "comma"],
    "jsonl": ["float", "encoding", "spaces", "order", "case"],
    "parquet": ["float", "unsigned", "wide"],
    "npz": ["float", "unsigned", "wide"],
}
NEVER_REFUSED = {"zeros", "spaces", "unsigned"}
STYLES = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t"),
        "ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "cp1252", "utf-8-sig", "utf-16"]),
        "mark": st.sampled_from(".,"),
        "gzip": st.booleans(),
    }
)


def hashed(texts):
    """Stands in for an embedder: any change to a text changes its vector."""
    return np.float32([list(hashlib.sha256(text.encode()).digest()[:3]) for text in texts]) - 128


def train(shards, kind, shape, style, replay=None):
    """The saved model and what was seen of each release, or None."""
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        for i, rows in enumerate(shards):
            content = WRITERS[kind](rows, shape, style, i)
            name = f"{i}.{kind}" + ".gz" * style["gzip"]
            (data / name).write_bytes(gzip.compress(content) if style["gzip"] else content)
        flags = (FLAGS + " --text text" * (shape == "text")).split()
        flags += ["--encoding", "cp1252"] * (style["encoding"] == "cp1252")
        with (
            watching(replay) as seen,
            mock.patch.multiple(
                refimpl.Embedder,
                record_="hash",
                __call__=staticmethod(hashed),
                get_feature_names_out=lambda _: NAMES,
            ),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            if main(["train", str(data), *flags, "-o", (model := f"{folder}/model")]):
                assert not seen, "a refusal came after a release"
                return None
        return container.read(model), refimpl.load(model).privacy_report_, seen


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=settings.default.max_examples // 2)
@given(
    data=st.data(),
    shape=st.sampled_from(["text", "columns", "vector"]),
    style=STYLES,
    first_id=st.sampled_from([7, 2**53 + 1, 2**62 + 1]),
)
def test_one_person_in_a_file_moves_each_sum_by_at_most_its_sensitivity(
    kind, data, shape, style, first_id
):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))

    def row(person, quirks=frozenset()):
        x = rng.uniform(-0.99, 0.99, 3).round(3).tolist()
        return Row(x, " ".join(rng.choice(WORDS, 2)), int(rng.integers(3)), person, quirks)

    # The first shard may hold the added person alone.
    counts = data.draw(st.sampled_from([[12], [0, 12], [5, 7], [0, 4, 8]]))
    shards = [[row(first_id + int(rng.integers(1, 6))) for _ in range(n)] for n in counts]
    neighbour = [list(rows) for rows in shards]
    quirks = data.draw(st.frozensets(st.sampled_from(QUIRKS[kind]), min_size=1, max_size=2))
    neighbour[0].insert(0, row(first_id, quirks))
    for _ in range(data.draw(st.sampled_from([3, 0, 20]))):
        rows = neighbour[rng.integers(len(shards))]
        rows.insert(
            rng.integers(len(rows) + 1), row(first_id, quirks if rng.integers(2) else frozenset())
        )
    if kind == "npz":  # an array's dtype is in its header, which is public and so must not change
        assume(any(typed(rows, "x").dtype == np.float32 for rows in neighbour if rows))

    model, report, first = train(shards, kind, shape, style)
    if (outcome := train(neighbour, kind, shape, style, first)) is None:
        assert quirks - NEVER_REFUSED
        return
    other, _, second = outcome
    for release, a, b in zip(report.releases, first, second, strict=True):
        allowed = Fraction(a.scale) * Fraction(release.sensitivity) / Fraction(release.scale)
        assert sum(int(entry) ** 2 for entry in np.ravel(a.exact - b.exact)) <= allowed**2, (
            release.name
        )
    assert other.sections == model.sections
    for name, tensor in model.tensors.items():
        np.testing.assert_array_equal(other.tensors[name], tensor, strict=True)
