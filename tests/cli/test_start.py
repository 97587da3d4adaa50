"""A command imports only what it uses."""

import json
import subprocess
import sys

import numpy as np

from tests.cli.test_cli import TRAIN, run  # noqa: F401

# ruff: noqa: F811

PROGRAM = """
import contextlib, json, sys
from refimpl.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        assert main(command.split()) == 0
    print(json.dumps(list(sys.modules)))
"""
NEVER = {"sklearn", "numba", "torch", "jax"}
# One process runs them in this order, so each may have what the earlier ones needed.
WITHOUT = {
    "--version": {"numpy", "scipy", "pyarrow", "cryptography"},
    "--help": {"numpy", "scipy", "pyarrow", "cryptography"},
    "predict vectors one.npy --proba": {"scipy", "pyarrow", "cryptography"},
    "keygen -o key": {"scipy", "pyarrow"},
    "predict store one.npy": {"scipy", "pyarrow"},
    "evaluate vectors data.npz": {"scipy", "pyarrow"},
    "inspect m": {"scipy", "pyarrow"},
    "inspect store": {"pyarrow"},
    "lookup store 0": {"pyarrow"},
    "export store -o export": {"pyarrow"},
    "verify store": {"pyarrow"},
    "budget create budget --epsilon 1": {"pyarrow"},
    "budget show budget": {"pyarrow"},
    "predict m data.csv": {"pyarrow.parquet"},
}


def test_no_command_imports_a_library_that_it_does_not_use(run):
    run(TRAIN)
    run("train data.npz --classes 0,1,2 --epsilon 1 -o vectors")
    run("train data.npz --removable --loss squared -o store")
    np.save("one.npy", np.ones((1, 8), np.float32))
    words = [sys.executable, "-c", PROGRAM, *WITHOUT]
    lines = subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    for (command, unused), line in zip(WITHOUT.items(), lines, strict=True):
        assert not (NEVER | unused) & {*json.loads(line)}, command
