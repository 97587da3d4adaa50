"""What the command line makes of a data file: the rows that it hands to the estimator."""

import io
import json
import shlex
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

from refimpl import PrivateClassifier, PrivateRegressor, RemovableClassifier
from refimpl.cli import main
from refimpl.embedding import Embedder
from refimpl.inputs import tables
from refimpl.linear.head import Head

LABELLED = "--label label"
STORE = "--label label --removable"


class Refused(ValueError):
    """The command ended with status 1 and this message."""


def command(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as said:
        status = main(list(map(str, words)))
    if status == 1:
        raise Refused(said.getvalue())
    return out.getvalue(), said.getvalue()


@contextmanager
def embedding_with(function):
    """Every `Embedder` loads no model, and runs this on its items."""

    def fit(embedder, X=None):
        kind = "images" if embedder.images else "texts"
        record = {"name": "stand-in", "revision": None, "sha256": "0", "precision": "float32"}
        return embedder.set_params(record={**record, "input": kind})

    def transform(embedder, X):
        return function(list(X))

    with mock.patch.multiple(Embedder, fit=fit, transform=transform, __call__=transform):
        yield


def read_path(path, flags=LABELLED):
    """Through `train`. A table's `x` has its vectors and then its numbers, with NaN for others."""
    batches, texts, columns = [], [], []

    def embed(batch):
        texts.extend(batch)
        return np.ones((len(batch), 2), np.float32)

    def matrix(x, model):
        if not isinstance(x, dict | tables.Table):
            return embed(x) if isinstance(x, list) else x
        schema = tables.schema_of(x, model.text or ()) if isinstance(x, dict) else None
        table = tables.read(x, schema, embed)
        columns[:] = table.schema.names
        with np.errstate(over="ignore"):
            return np.hstack([*table.vectors.values(), table.numbers], dtype=np.float32)

    def fit(model, source, *rest, **_):
        for x, y, groups in source() if callable(source) else [(source, *rest)]:
            batches.append((matrix(x, model), y, groups))
        raise KeyboardInterrupt

    model = next(p for p in path.parents if "*" not in str(p)) / "_model"
    with (
        mock.patch.object(PrivateClassifier, "fit", fit),
        mock.patch.object(PrivateRegressor, "fit", fit),
        mock.patch.object(RemovableClassifier, "fit", fit),
    ):
        usual = ["--classes", "from_labels"] * ("--target" not in flags) + ["--epsilon", "1", "-o"]
        _, said = command("train", path, *usual, model, *shlex.split(flags))
    x, y, groups = zip(*batches, strict=True)
    return SimpleNamespace(
        x=scipy.sparse.vstack(x) if scipy.sparse.issparse(x[0]) else np.concatenate(x),
        labels=np.concatenate(y),
        groups=None if groups[0] is None else np.concatenate(groups),
        texts=texts,
        sizes=[part.shape[0] for part in x],
        feature_names=tuple(columns),
        said=said.replace("refimpl: interrupted\n", ""),
    )


def read(tmp_path, content, flags=LABELLED, name="data.csv"):
    return read_path(write(tmp_path / name, content), flags)


def read_all(tmp_path, suffix, *contents, flags=LABELLED):
    folder = tmp_path / f"shards{len(list(tmp_path.iterdir()))}"
    for i, content in enumerate(contents):
        write(folder / f"{i}.{suffix}", content)
    return read_path(folder, flags)


def read_unlabelled(tmp_path, content, width, flags="", name="data.csv"):
    """The rows that `predict` finds, for a model that remembers no columns."""
    RemovableClassifier().fit(np.eye(2, width, dtype=np.float32), [0, 1]).export(
        tmp_path / "_model"
    )
    rows = []

    def predict(model, x):
        rows.append(x)
        return np.zeros(len(x), int)

    with mock.patch.object(Head, "predict", predict):
        command("predict", tmp_path / "_model", write(tmp_path / name, content), *flags.split())
    return np.concatenate(rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def saved(save, *args, **kwargs):
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


def npz(**arrays):
    return saved(np.savez, **arrays)


def parquet(**columns):
    return saved(lambda file: pq.write_table(pa.table(columns), file))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
