"""The worked examples, and what they find in the versions that docs/benchmarks.md names."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from refimpl.testing import check, replay

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, capsys):
    """The example's names, once it has run as a script and printed its reports."""
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return names, capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_opacus_keeps_the_bound_and_clips_a_little_short(capsys):
    names, printed = run("opacus_gradients", capsys)
    assert "safe, but departs from the definition; 1 passed, 1 failed" in printed
    assert "failed: matches_the_definition" in printed

    # Its divisor is the norm plus 1e-6, which scaling the problem up makes negligible.
    def scaled_up(w, x, y, max_norm):
        return names["clipped_gradient_sum"](w / 2**16, x * 2**16, y, max_norm * 2**16) / 2**16

    problem = {"w": [[0.0], [0.0]], "x": [[2e-3]], "y": [0], "max_norm": 1e-3}
    problem = {name: np.array(v) if isinstance(v, list) else v for name, v in problem.items()}
    case = "matches_the_definition", problem
    with pytest.raises(AssertionError, match="the sum is wrong"):
        replay("clipped_gradient_sum", names["clipped_gradient_sum"], *case, backend="torch")
    replay("clipped_gradient_sum", scaled_up, *case, backend="torch")


@pytest.mark.filterwarnings("ignore")
def test_class_weights_break_opacuss_bound_only_under_a_mean():
    search = runpy.run_path(str(EXAMPLES / "opacus_class_weights.py"))["search"]
    assert search("mean", examples=16).failures[0].found > 1.1
    sound = search("sum", examples=16)
    assert sound.ok
    assert not sound.notes


@pytest.mark.thorough
def test_optax_conforms(capsys):
    assert "safe; 2 passed" in run("optax_gradients", capsys)[1]


@pytest.mark.thorough
def test_the_accountants_are_safe(capsys):
    names, printed = run("accountants", capsys)
    assert printed.count("): safe;") == len(names["ACCOUNTANTS"])
    notes = {
        each.__name__: [note.property for note in check("epsilon", each, examples=0).notes]
        for each in names["ACCOUNTANTS"]
    }
    assert notes == {
        "opacus_rdp": ["is_not_negative", "is_tight"],
        "opacus_prv": ["is_not_negative", "is_tight"],
        "dp_accounting_rdp": ["is_tight"],
        "dp_accounting_pld": ["is_tight"],
        "dp_accounting_gaussian": ["rounds_to_the_safe_side"],
    }


@pytest.mark.filterwarnings("ignore")
def test_opacuss_central_limit_is_not_safe():
    _, gdp = runpy.run_path(str(EXAMPLES / "sampling.py"))["CHECKS"]["Opacus's GDP accountant"]
    run = {"noise_multiplier": 0.8, "sampling_rate": 0.005, "steps": 1000, "delta": 1e-5}
    with pytest.raises(AssertionError, match=r"(?s)found +1\.1[56].*expected +1\.59.*not safe"):
        replay("sampled_epsilon", gdp, "is_never_too_small", run)


@pytest.mark.thorough
def test_the_other_accountants_and_the_sampler_pass(capsys):
    names, printed = run("sampling", capsys)
    assert printed.count("): safe;") == len(names["CHECKS"]) - 1
