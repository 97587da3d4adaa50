"""banking77 saved in many ways: whether each trains the clean file's model, and how fast."""

import contextlib
import gzip
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

import refimpl
from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row
from benchmarks.tables import adult
from refimpl.cli import main
from refimpl.inputs import tables
from refimpl.io.selection import Selection
from refimpl.io.source import Source


def run(setup: Setup) -> None:
    data, (census, _, rich, _) = setup.datasets[0], adult(setup)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.savez("clean.npz", X=data.x, y=data.y)
        # Named columns could be a table's, so their fit starts with a vote, and gets other noise.
        found = {name: _logits(name, data.x_test) for name in _variants(data.x, data.y)}
        clean = _logits("clean.npz", data.x_test), found["plain.csv"]
        outcomes = {
            name: any(np.array_equal(own, each) for each in clean) for name, own in found.items()
        }
        print(
            "Accuracy:", *(f"{np.mean(each.argmax(axis=1) == data.y_test):.3f}" for each in clean)
        )
        differing = [name for name, same in outcomes.items() if not same]
        print(f"\n{len(outcomes) - len(differing)} of {len(outcomes)} give the clean file's model")
        print(*outcomes, sep="; ")
        if differing:
            print("These do not:", *differing)

        heading("Reading", ["file", "ms", "pandas, ms", "faster than pandas"])
        narrow = pd.DataFrame(np.resize(data.x, (20 * len(data.x), 8))).add_prefix("x")
        narrow.assign(y=data.y.repeat(20)).to_csv("narrow.csv", index=False)
        census.assign(y=rich).to_csv("adult.csv", index=False)
        census.assign(y=rich).to_json("adult.jsonl", orient="records", lines=True)
        peers: dict[str, Callable[[str], object]] = {
            "plain.csv": _read_with_pandas,
            "narrow.csv": _read_with_pandas,
            "lists.parquet": lambda name: np.stack(pd.read_parquet(name).embedding),
            "lists.jsonl": lambda name: np.stack(pd.read_json(name, lines=True).embedding),
            "adult.csv": pd.read_csv,  # which leaves its categories as text
            "adult.jsonl": partial(pd.read_json, lines=True),
        }
        for name, peer in peers.items():
            ours, theirs = race(
                {"ours": partial(_read, name), "pandas": partial(peer, name)}, 5
            ).values()
            row([name, milliseconds(ours), milliseconds(theirs), ratio(theirs, ours)])


def _read(name: str) -> object:
    """As far as a private fit's numbers."""
    batches = Source([Path(name)], Selection("y", as_table=True)).batches()
    return [tables.read(x) if isinstance(x, dict) else x for x, _, _ in batches]


def _read_with_pandas(name: str) -> object:
    return pd.read_csv(name).drop(columns="y").to_numpy(np.float32)


def _logits(arguments: str, x: np.ndarray) -> np.ndarray:
    command = f"train {arguments} --label y --epsilon 1 --seed 0 -o model --classes"
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*command.split(), *map(str, range(77))]) == 0
    model = refimpl.load("model")
    order = np.argsort(model.classes_.astype(int))
    return x @ model.coef_[order].T + model.intercept_[order]


def _variants(x: np.ndarray, y: np.ndarray) -> Iterator[str]:
    """Writes each, and yields its arguments."""
    columns = pd.DataFrame(x).add_prefix("é").assign(y=y)
    lists = pd.DataFrame({"embedding": list(x), "y": y})
    as_text = lists.assign(embedding=x.tolist())
    plain = columns.to_csv(index=False)
    header, body = plain.split("\n", 1)
    contents = {
        "plain.csv": plain,
        "tabs.tsv": plain.replace(",", "\t"),
        "decimal-commas.csv": plain.replace(",", ";").replace(".", ","),
        "byte-order-mark.csv": plain.encode("utf-8-sig"),
        "utf-16.csv": plain.replace("\n", "\r\n").encode("utf-16"),
        "header-case.csv": f"{header.upper().replace(',', ' , ')}\n{body}",
        "empty-rows.csv": plain.replace("\n", "\n,,\n\n"),
        "title.csv": f"Support tickets, December\n\n{plain}",
        "index.csv": columns.to_csv(),
        "zipped.csv.gz": gzip.compress(plain.encode(), 1),
        "vector-as-text.csv": as_text.to_csv(index=False),
        "lists.jsonl": "\n".join(
            f'{{"embedding": {v}, "y": {k}}}' for v, k in zip(x.tolist(), y, strict=True)
        ),
        "lists.parquet": lists.to_parquet(),
        "columns.parquet": columns.to_parquet(),
        "tensors.safetensors": safetensors.numpy.save({"embeddings": x, "y": y}),
    }
    with np.printoptions(floatmode="unique"):
        contents["numpy-printed.csv"] = lists.to_csv(index=False)
    for name, content in contents.items():
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        yield name
    Path("windows.csv").write_bytes(plain.encode("cp1252"))
    yield "windows.csv --encoding cp1252"
    Path("shards").mkdir()
    for i, start in enumerate(range(0, len(x), 900)):
        lists[start : start + 900].to_parquet(f"shards/part-{i}.parquet")
    np.save("rows.npy", x)
    lists[["y"]].to_csv("labels.csv", sep=";")
    yield from ("shards", "shards/part-*.parquet", "rows.npy --labels labels.csv")
