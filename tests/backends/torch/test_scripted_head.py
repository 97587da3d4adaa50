"""`to_torch()` gives a module that leaves refimpl behind."""

import subprocess
import sys

import numpy as np
import pytest

import refimpl

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*is deprecated")

SERVE = """
import sys
sys.modules["refimpl"] = sys.modules["refimpl_torch"] = None
import torch
x, expected = torch.load("case.pt")
for module in (torch.jit.load("scripted.pt"), torch.export.load("exported.pt2").module()):
    torch.testing.assert_close(module(x), expected, atol=1e-4, rtol=1e-4)
"""


def rows_of_any_length(x):
    info = np.finfo(x.dtype)
    x = x[:10] / np.abs(x[:10]).max(axis=1, keepdims=True)
    return np.concatenate([x * s for s in (0, 4 * info.smallest_subnormal, 1, info.max)])


def private(x, y):
    return refimpl.PrivateClassifier(8, classes=range(3), steps=3, random_state=0).fit(x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scripted_module_gives_the_models_logits(blobs, dtype, tmp_path):
    x, y = blobs(rows=60)
    x = x.astype(dtype)
    removable = refimpl.RemovableClassifier("squared").fit(x, y)
    for model, rows in ((private(x, y), rows_of_any_length(x)), (removable, x)):
        torch.jit.script(model.to_torch()).save(tmp_path / "m.pt")
        logits = torch.jit.load(tmp_path / "m.pt")(torch.tensor(rows)).detach()
        np.testing.assert_allclose(logits, model.decision_function(rows), atol=1e-4)


@pytest.mark.thorough
def test_it_is_served_where_refimpl_cannot_be_imported(blobs, tmp_path):
    x, y = blobs(rows=60)
    model, rows = private(x, y), torch.tensor(rows_of_any_length(x))
    torch.save((rows, model.decision_function(rows)), tmp_path / "case.pt")
    torch.jit.script(model.to_torch()).save(tmp_path / "scripted.pt")
    any_batch = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(model.to_torch(), (rows[:5],), dynamic_shapes=any_batch)
    torch.export.save(program, tmp_path / "exported.pt2")
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
