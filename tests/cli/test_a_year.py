"""Plays docs/a-year.md in bash."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import refimpl
from refimpl.accounting import calibrate_mu, gaussian_epsilon
from refimpl.cli import main

HERE = Path(__file__).parent
GUIDE = (HERE.parents[1] / "docs/a-year.md").read_text(encoding="utf-8")


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL))


@pytest.mark.thorough(start=["afresh"])
@pytest.mark.parametrize("start", ["warm", "afresh"])
def test_twelve_months(start, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python"), {})
    command = [sys.executable, HERE / "warm_shell.py"] if start == "warm" else ["bash", "-ec"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*command, blocks("bash")], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    skipped, refused = done.stderr.splitlines()
    assert skipped == "refimpl: skipped 'c-9999': unknown"
    assert "the model is from before the erasure" in refused

    store, erased = refimpl.load("store"), {7, 12, 310, 40}
    kept = [row for row in range(2400) if row * 2 // 3 not in erased and row != 2000]
    assert store.ids_ == [f"t-{row}" for row in kept]
    actions = [entry.action for entry in store.ledger_]
    assert [actions.count(a) for a in ("fit", "add", "forget", "publish")] == [1, 11, 4, 12]
    test, private = pd.read_csv("month-test.csv"), refimpl.load("private-12.safetensors")
    assert refimpl.load("own.safetensors").score(test, test.team) > 0.8
    assert (private.privacy_report_.unit, private.score(test, test.team) > 0.7) == ("group", True)
    assert Path("a-year.png").exists()

    erasures = [json.loads(line) for line in Path("certificates.jsonl").read_text().splitlines()]
    assert [len(each.get("private_models", ())) for each in erasures] == [0, 3, 8, 12]
    mu = calibrate_mu(0.25, 1e-5)
    expected = [0] + [gaussian_epsilon(n**0.5 * mu, 1e-5) for n in (3, 8, 48, 12)]
    # One of a person's rows is hidden at twice the person's μ.
    np.testing.assert_allclose([each["private_epsilon"] for each in erasures], expected[:-1])
    assert refimpl.Budget.open("budget.db").spent == pytest.approx(expected[-1])

    for file in Path("audit").iterdir():
        named = set(re.findall(rb'"(c-\d+)\\?"', file.read_bytes()))
        assert named == ({file.stem.encode()} if file.suffix == ".json" else set())
    monkeypatch.chdir("audit")
    audit = "verify private-12.safetensors --certificate c-7.json --certificate c-12.json --json"
    assert main([*audit.split(), "--public-key", "desk.key.pub"]) == 0
    early, late = json.loads(capsys.readouterr().out)["erasures"]
    assert (early["never_saw"], late["never_saw"]) == (True, False)
    assert late["epsilon"] == pytest.approx(expected[1])
    assert f"ε = {late['epsilon']:.2f}" in GUIDE
