"""`refimpl check`, `refimpl selftest` and `refimpl vectors`."""

import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import refimpl
from refimpl import container
from refimpl.cli import main
from refimpl.testing.subjects import SUBJECTS
from tests import SAMPLES
from tests.testing.correct import CORRECT

WITH_VECTORS = [name for name, subject in SUBJECTS.items() if subject.vectors]
MINE = """
from refimpl.testing import reference
print("loading")
class Mine:
    epsilon = staticmethod(reference.epsilon)
def low(*arguments):
    return 0.99 * reference.epsilon(*arguments)
def zeros(x, max_norm):
    return 0 * x
def hangs(*arguments):
    while True:
        pass
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)
    Path("broken.py").write_text("1 / 0")

    def run(command, status=0):
        try:
            assert main(shlex.split(command)) == status
        except SystemExit as stop:
            assert stop.code == status == 2  # noqa: PT017
        out, run.err = capfd.readouterr()
        return json.loads(out) if "--json" in command else out

    yield run
    sys.modules.pop("mine", None)


def test_check_passes_a_correct_function_and_keeps_its_prints_out_of_the_json(run):
    report = run("check epsilon mine:Mine.epsilon --strict --examples 5 --json")
    assert (report["ok"], report["passed"]) == (True, list(SUBJECTS["epsilon"].properties))
    assert "loading" in run.err


def test_check_fails_a_fault_with_code_that_imports_it(run):
    assert "from mine import low as implementation" in run("check epsilon mine:low", status=1)
    (failure,) = run("check epsilon mine:low --json", status=1)["failures"]
    assert failure["found"] == pytest.approx(0.99 * failure["expected"])


def test_check_can_gate_on_safety_alone(run):
    command = "check clip_rows mine:zeros --examples 0 --json"
    report = run(command, status=1)
    assert (report["ok"], report["safe"]) == (False, True)
    assert report["failures"][0]["breaks_privacy"] is False
    run(f"{command} --require safe")
    assert not run("check epsilon mine:low --examples 0 --require safe --json", status=1)["safe"]
    assert "within 0.1 s" in run("check epsilon mine:hangs --require safe --timeout 0.1", status=1)


def test_check_does_not_pass_what_it_could_not_run(run):
    assert "inconclusive" in run("check clip_rows refimpl:clip_rows --dtype bfloat16", status=3)
    assert run("check epsilon mine:low --seconds 1e-9 --json", 3)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("check clip mine:low", 2, "subject must be one of"),
        ("check epsilon mine.py", 2, "package.module:name"),
        ("check epsilon mine:low --only tight", 2, "is_tight"),
        ("check epsilon absent:f", 1, "No module named 'absent'"),
        ("check epsilon broken:f", 1, "cannot import broken: ZeroDivisionError"),
        ("check epsilon mine:high", 1, "mine has no high"),
        ("check epsilon mine:reference", 1, "must be a function or a class"),
        ("selftest --backend torch --device cuda:99", 1, "nothing was run"),
        pytest.param("selftest -k no_such_name", 1, "no test matches", marks=pytest.mark.thorough),
        ("vectors -o mine.py", 1, "not a folder"),
    ],
)
def test_a_bad_command_names_the_cause(run, command, status, message):
    run(command, status)
    assert message in run.err


@pytest.mark.thorough
def test_selftest_runs_the_chosen_backend_alone(run):
    facts = run("selftest --backend torch -k 'conforms and project_psd and not dtypes' --json")
    assert (facts["ok"], facts["passed"], facts["failed"], facts["not_run"]) == (True, 1, [], [])


def test_selftest_reports_a_broken_installation(run, monkeypatch):
    Path("sabotage.py").write_text(
        "from refimpl.testing import reference\nreference.project_psd = lambda x: x\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_PLUGINS", "sabotage")
    chosen = "refimpl_conforms and (project_psd or clip_rows) and not dtypes"
    facts = run(f"selftest -k '{chosen}' --json", status=1)
    assert (facts["ok"], facts["passed"], facts["not_run"]) == (False, 1, [])
    assert facts["failed"] == ["test_refimpl_conforms[numpy-cpu-project_psd]"]


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors") / "new"
    assert main(["vectors", "-o", str(folder)]) == 0
    return folder


def flattened(document):
    return {
        f"{i}/{part}/{name}": list(value.encode()) if isinstance(value, str) else value
        for i, case in enumerate(document["cases"])
        for part, values in case.items()
        for name, value in values.items()
    }


def test_each_subject_has_the_same_vectors_in_both_formats(vectors):
    documents = list(vectors.glob("*.json"))
    assert len(documents) == 3 * len(WITH_VECTORS)
    for path in documents:
        tensors = load_file(path.with_suffix(".safetensors"))
        assert {n: t.tolist() for n, t in tensors.items()} == flattened(
            json.loads(path.read_text())
        )


def within(found, case, name="result"):
    return np.all(abs(found - np.array(case["expected"][name])) <= case["tolerance"][name])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("subject", [s for s in WITH_VECTORS if s not in ("noise", "sanitizer")])
def test_the_json_alone_passes_correct_code_and_fails_an_error_of_one_percent(
    vectors, subject, dtype
):
    def array(value):
        if not isinstance(value, list):
            return value
        return np.array(value, dtype if np.array(value).dtype.kind == "f" and value else int)

    implementation, results = CORRECT[subject][0], []
    for case in json.loads((vectors / f"{subject}.{dtype}.json").read_text())["cases"]:
        inputs = {name: array(value) for name, value in case["inputs"].items()}
        if subject == "encoder":
            encoder = refimpl.PrivacyEncoder(**{n: v for n, v in inputs.items() if not np.ndim(v)})
            encoder.load_state_dict({n: v for n, v in inputs.items() if "." in n})
            found = encoder(inputs["input"])
        else:
            found = implementation(*inputs.values())
        results.append((within(found, case), within(found * 1.01, case)))
    assert np.all(results, axis=0).tolist() == [True, False]


def test_the_noise_vectors_tell_a_gaussian_from_a_uniform(vectors):
    rng = np.random.default_rng(0)
    for case in json.loads((vectors / "noise.float32.json").read_text())["cases"]:
        count, scale, thresholds = case["inputs"].values()
        for z, gaussian in ((rng.normal(size=count), True), (rng.uniform(-1, 1, count), False)):
            z = z * scale * (1 if gaussian else 3**0.5)
            assert within(z.mean(), case, "mean")
            assert within(np.sqrt(np.mean(z**2)), case, "root_mean_square")
            assert (
                within(np.sort(z).searchsorted(thresholds) / count, case, "share_below") == gaussian
            )


def test_the_sanitizer_vectors_are_those_of_an_independent_one(vectors):
    for case in json.loads((vectors / "sanitizer.float64.json").read_text())["cases"]:
        delta = case["inputs"].pop("delta")
        sanitizer = CORRECT["sanitizer"][0](**case["inputs"])
        assert within(sanitizer.compute_epsilon(delta), case, "epsilon")
        for scale, name in zip(sanitizer.scales(), ("hessian", "gradient"), strict=True):
            assert within(scale, case, f"{name}_scale")


def test_version_1_vectors_open_and_keep_their_layout(vectors):
    old = json.loads((SAMPLES / "vectors_v1.json").read_text())
    new = json.loads((vectors / "epsilon.float64.json").read_text())
    assert {**old, "cases": None} == {**new, "cases": None}
    assert flattened(old).keys() <= flattened(new).keys()
    tensors = container.read(SAMPLES / "vectors_v1.safetensors").tensors
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == flattened(old)
    with pytest.raises(ValueError, match="TestVectors"):
        refimpl.load(SAMPLES / "vectors_v1.safetensors")
