"""Every feature, from files to files, beside the few lines that a user would write instead.

`python -m benchmarks.features train predict` runs the features whose names start so.
"""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.datasets import Setup, fashion_images, synthetic
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from refimpl.cli import main

SIZES = {"small": (1000, 64), "large": (20_000, 256)}
"""Rows and width. A table has as many rows, and eight columns."""


class Feature(NamedTuple):
    """Its three programs run in a folder that `_write_inputs` and `_MODELS` have filled."""

    command: str
    python: str
    peer: str | None
    sizes: Sequence[str] = tuple(SIZES)


_READ = "d = np.load('rows.npz'); X, y = d['X'], d['y']; "
_TABLE = "import pandas as pd; X = pd.read_csv('table.csv'); y = X.pop('y'); "
_TEXTS = "texts = open('texts.txt').read().splitlines(); "
_FIT = "import joblib; from sklearn.linear_model import LogisticRegression as Fit; "
_REFIT = "joblib.dump(Fit().fit(X, y), 'out'); np.savez('out.npz', X=X, y=y)"
_ENCODE = (
    "from sklearn.compose import make_column_transformer as columns; "
    "from sklearn.impute import SimpleImputer; from sklearn.pipeline import make_pipeline as pipe; "
    "from sklearn.preprocessing import OneHotEncoder, StandardScaler; "
    "encode = columns((OneHotEncoder(), ['plan', 'country']), "
    "remainder=pipe(SimpleImputer(), StandardScaler())); "
)
_EMBED = (
    "from sentence_transformers import SentenceTransformer as Model; "
    "X = Model('sentence-transformers/all-MiniLM-L6-v2').encode(texts); "
)
_SAVE = "open('out', 'w').write('\\n'.join(map(str, found.tolist())))"
_EDIT = "with refimpl.RemovableClassifier.editing('store') as model: "
_WORDS = "my card fee was is lost where the new rate transfer why cash late top up"
_CLASSES = "--classes 0,1,2,3,4,5,6,7,8,9"

FEATURES = {
    "train": Feature(
        f"train rows.npz {_CLASSES} --epsilon 1 -o out",
        _READ + "refimpl.PrivateClassifier(1, classes=range(10)).fit(X, y).save('out')",
        _FIT + _READ + "joblib.dump(Fit().fit(X, y), 'out')",
    ),
    "train, table": Feature(
        "train table.csv --label y --classes 0,1 --epsilon 1 -o out",
        _TABLE + "refimpl.PrivateClassifier(1, classes=[0, 1]).fit(X, y).save('out')",
        _FIT + _TABLE + _ENCODE + "joblib.dump(pipe(encode, Fit()).fit(X, y), 'out')",
    ),
    "train, target": Feature(
        "train table.csv --target y --epsilon 1 -o out",
        _TABLE + "refimpl.PrivateRegressor(1).fit(X, y).save('out')",
        _FIT.replace("LogisticRegression", "Ridge")
        + (_TABLE + _ENCODE + "joblib.dump(pipe(encode, Fit()).fit(X, y), 'out')"),
    ),
    "predict": Feature(
        "predict model rows.npy -o out",
        "found = refimpl.load('model').predict(np.load('rows.npy')); " + _SAVE,
        "import joblib; found = joblib.load('peer').predict(np.load('rows.npy')); " + _SAVE,
    ),
    "predict, table": Feature(
        "predict table-model table.csv -o out",
        _TABLE + "found = refimpl.load('table-model').predict(X); " + _SAVE,
        _TABLE + "import joblib; found = joblib.load('table-peer').predict(X); " + _SAVE,
    ),
    "evaluate": Feature(
        "evaluate model rows.npz",
        _READ + "refimpl.load('model').score(X, y)",
        _READ + "import joblib; joblib.load('peer').score(X, y)",
    ),
    "inspect": Feature(
        "inspect model",
        "refimpl.load('model').privacy_report_",
        "import joblib; joblib.load('peer').get_params()",
        ["small"],
    ),
    "store": Feature(
        "train rows.npz --removable -o out",
        _READ + "refimpl.RemovableClassifier().fit(X, y).create_store('out')",
        _FIT + _READ + _REFIT,
    ),
    "store add": Feature(
        "add store new.npz",
        f"d = np.load('new.npz')\n{_EDIT}model.add(d['X'], d['y'])",
        _FIT
        + _READ
        + "d = np.load('new.npz'); X, y = np.r_[X, d['X']], np.r_[y, d['y']]; "
        + _REFIT,
    ),
    "store forget": Feature(
        "forget store 7",
        f"\n{_EDIT}model.forget([7])",
        _FIT + _READ + "X, y = np.delete(X, 7, 0), np.delete(y, 7); " + _REFIT,
    ),
    "store lookup": Feature(
        "lookup store 7",
        "refimpl.load('store').lookup(7)",
        None,
    ),
    "store verify": Feature(
        "verify store",
        "refimpl.load('store').verify()",
        _FIT + _READ + "np.allclose(Fit().fit(X, y).coef_, joblib.load('peer').coef_)",
    ),
    "store export": Feature(
        "export store -o out",
        "refimpl.load('store').export('out')",
        "import joblib; joblib.dump(joblib.load('peer'), 'out')",
    ),
    "budget": Feature(
        "budget show budget",
        "refimpl.Budget.open('budget').remaining",
        "import dp_accounting as dp; dp.get_epsilon_gaussian(4.0, 1e-5)",
        ["small"],
    ),
    "codebook": Feature(
        "encoder codebook --text texts.txt --epsilon 8 -o out",
        _TEXTS + "refimpl.TextCodebook(8).fit(texts).save('out')",
        _TEXTS + _EMBED + "from sklearn.cluster import KMeans; KMeans(64).fit(X)",
        ["small"],
    ),
    "codebook send": Feature(
        "encoder send codebook --text texts.txt --epsilon 8 -o out",
        _TEXTS + "refimpl.write_sent('out', refimpl.TextCodebook.load('codebook', 8), texts)",
        _TEXTS + _EMBED + "found = (X @ X[:64].T).argmax(1); " + _SAVE,
        ["small"],
    ),
    "check": Feature(
        "check clip_rows refimpl:clip_rows",
        "from refimpl import testing; testing.check('clip_rows', refimpl.clip_rows)",
        None,
        ["small"],
    ),
}
_MODELS = {
    "model": FEATURES["train"].python,
    "peer": FEATURES["train"].peer,
    "table-model": FEATURES["train, table"].python,
    "table-peer": FEATURES["train, table"].peer,
    "store": FEATURES["store"].python,
    "budget": "refimpl.Budget.create('out', 8, 1e-5).spend(0.25, 'a count')",
    "codebook": FEATURES["codebook"].python,
}
"""The programs whose output others read."""


def run(setup: Setup | None = None, names: Sequence[str] = ("",)) -> None:
    chosen = {name: f for name, f in FEATURES.items() if name.startswith(tuple(names))}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if "start".startswith(tuple(names)):
            _start_up()
        if not chosen:
            return
        ways = [f"{way}, {state}" for state in ("warm", "cold") for way in ("Python", "command")]
        heading("Milliseconds, and how many times faster than the peer", ["", "input", *ways])
        for size in SIZES:
            own = {name: feature for name, feature in chosen.items() if size in feature.sizes}
            _prepare(size, list(own.values()))
            for name, feature in own.items():
                # Starting costs the same at any size, so only the main jobs start cold twice.
                cold_too = size == "small" or name.startswith(("train", "predict"))
                row([name, size, *_figures(feature, cold_too)])


def _start_up() -> None:
    _prepare("small", [FEATURES["predict"]])
    np.save("one.npy", np.load("rows.npy")[:1])
    pairs = {
        "-m refimpl --version": "import numpy",
        "-m refimpl --help": "import numpy",
        "from refimpl import clip_rows, noisy": "import numpy",
        "-m refimpl keygen -o out": "import numpy",
        "-m refimpl predict model one.npy": "import sklearn.linear_model",
    }
    heading("Starting", ["python", "ms", "beside", "ms", "of its time"])
    for ours, peer in pairs.items():
        words = ours.split() if ours[0] == "-" else ["-c", ours]
        entrants = {ours: partial(_cold, *words), peer: partial(_cold, "-c", peer)}
        own, theirs = race(entrants, 3).values()
        row([f"`{ours}`", milliseconds(own), f"`{peer}`", milliseconds(theirs), ratio(own, theirs)])


def _figures(feature: Feature, cold_too: bool) -> list[str]:
    python, words = f"import numpy as np, refimpl\n{feature.python}", feature.command.split()
    peer = feature.peer and f"import numpy as np\n{feature.peer}"
    warm = partial(exec, python, {}), partial(_command, *words), partial(exec, peer, {})
    cold = [partial(_cold, *w) for w in (["-c", python], ["-m", "refimpl", *words], ["-c", peer])]
    cells = []
    for (*ours, theirs), timed in [(warm, _fastest), (cold, _once)][: 1 + cold_too]:
        beside = peer and timed(theirs)
        for own in map(timed, ours):
            cells.append(f"{1000 * own:,.0f}" + (f" ({beside / own:.1f}×)" if beside else ""))
    return cells + [""] * (4 - len(cells))


def _fastest(work: Callable[[], object]) -> float:
    """Of two runs, or of up to six that are quick."""
    times = [_once(work), _once(work)]
    while len(times) < 6 and sum(times) < 0.3:
        times.append(_once(work))
    return min(times)


def _once(work: Callable[[], object]) -> float:
    _remove("store")
    if Path("first-store").exists():
        shutil.copytree("first-store", "store")
    took = seconds(work)
    _remove("out")
    return took


def _prepare(size: str, features: list[Feature]) -> None:
    _remove("*")
    _write_inputs(*SIZES[size])
    for name, program in _MODELS.items():
        if any(f"'{name}'" in f"{feature.python} {feature.peer}" for feature in features):
            exec(f"import numpy as np, refimpl\n{program}", {})
            Path("out").rename("first-store" if name == "store" else name)


def _write_inputs(rows: int, width: int) -> None:
    x, y = synthetic(rows + 10, width, 10, seed=0)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    np.savez("rows.npz", X=x[:rows], y=y[:rows])
    np.savez("new.npz", X=x[rows:], y=y[rows:])
    np.save("rows.npy", x[:rows])
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(range(6), size=(rows, 6)).round(2)).add_prefix("amount")
    table["plan"] = rng.choice(["free", "paid", "team"], rows)
    table["country"] = rng.choice([f"c{i}" for i in range(40)], rows)
    table["y"] = np.int8(table.amount1 * rng.lognormal(size=rows) > 3 + 3 * (table.plan == "free"))
    table.assign(amount2=table.amount2.mask(rng.random(rows) < 0.1)).to_csv(
        "table.csv", index=False
    )
    words = _WORDS.split()
    Path("texts.txt").write_text("\n".join(map(" ".join, rng.choice(words, (rows // 4, 10)))))


def _remove(pattern: str) -> None:
    for path in Path().glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _command(*words: str) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        assert main(words) == 0, said.getvalue()
    return out.getvalue()


def _cold(*words: str) -> str:
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    if "keygen" in words:
        _remove("out*")
    return done.stdout


def images(setup: Setup, count: int = 6000) -> None:
    """Fashion-MNIST as PNG files, through the commands, each in a new process."""
    from PIL import Image

    (x, y), (x_test, y_test) = (fashion_images(setup.images, split) for split in ("train", "t10k"))
    splits = {"train": (x[:count], y), "test": (x_test[: count // 6], y_test)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for split, (pictures, labels) in splits.items():
            for i, pixels in enumerate(pictures):
                Path(split, str(labels[i])).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(f"{split}/{labels[i]}/{i}.png")
        commands = {
            f"train train --images {_CLASSES} --epsilon 1 -o one": "one",
            "train train --images --removable -o store": "store",
            f"forget store {y[0]}/0.png": "store",
        }
        heading(f"{count:,} Fashion-MNIST images", ["refimpl", "seconds", "test accuracy, %"])
        for command, model in commands.items():
            start = time.perf_counter()
            _cold("-m", "refimpl", *command.split())
            took = time.perf_counter() - start
            accuracy = json.loads(_command("evaluate", model, "test", "--json"))["accuracy"]
            row([f"`{command}`", f"{took:.1f}", f"{100 * accuracy:.1f}"])


if __name__ == "__main__":
    run(names=sys.argv[1:] or [""])
