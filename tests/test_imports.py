"""Imports point down the layout, and form no cycle. Those inside functions count too."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# From the top down. The folders on one line may use each other, if they form no cycle.
LAYOUT = [
    {"cli"},
    {"testing"},
    {"explanation"},
    {"io"},
    {"dp_transfer"},
    {"training"},
    {"removal"},
    {"encoder"},
    {"refimpl_common"},
    {"algorithms"},
    {"linear"},
    {"inputs"},
    {"embedding"},
    {"mechanisms", "accounting"},
    {"sizes"},
    {"dispatch"},
]
FILES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top in (ROOT, ROOT / "backends")
    for path in top.glob("refimpl*/**/*.py")
}


def imports(module):
    """The project's modules that `module` names in an import."""
    found, stub = set(), FILES[module].with_suffix(".pyi")
    texts = [path.read_text(encoding="utf-8") for path in (FILES[module], stub) if path.exists()]
    for node in ast.walk(ast.parse("\n".join(texts))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            # A package's stub lists what it imports on first use, by relative names.
            assert node.level <= stub.exists(), f"{module} has a relative import"
            source = ".".join(filter(None, [node.level and module, node.module]))
            names = (f"{source}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else source for name in names}
    return found & FILES.keys()


IMPORTS = {module: imports(module) for module in FILES}
EDGES = sorted((module, other) for module in IMPORTS for other in IMPORTS[module])


def folder(module):
    """The folder of a module of the reference, or its name if it lies in none."""
    if module in ("refimpl_common.chunks", "refimpl_common.memory"):
        return "sizes"
    return module.split(".")[1] if module.startswith("refimpl.") else module.partition(".")[0]


def depth(module):
    """The package's exports lie just under the oracle, and loose files under everything."""
    name = folder(module)
    if name == "__main__":
        return -1
    if name == "refimpl":
        return 1.5
    return next((i for i, names in enumerate(LAYOUT) if name in names), len(LAYOUT))


def is_backend(module):
    """`refimpl_common` is tuned for no library, and has a place in the layout."""
    return module.startswith("refimpl_") and not module.startswith("refimpl_common")


def test_each_folder_has_a_place_in_the_layout():
    folders = {path.parent.name for path in ROOT.glob("refimpl/*/__init__.py")}
    assert folders <= set().union(*LAYOUT)


def test_no_import_in_the_reference_points_up():
    inside = [(a, b) for a, b in EDGES if not is_backend(a) and not is_backend(b)]
    # Loose files such as `container.py` may use the array helpers of `dispatch`, and it them.
    lowest = len(LAYOUT) - 1
    assert [(a, b) for a, b in inside if min(depth(a), lowest) > depth(b)] == []


def test_only_the_command_line_imports_a_backend():
    """The rest of the reference loads a backend by name, through `dispatch`."""
    crossing = [(a, b) for a, b in EDGES if is_backend(b) and folder(a) != folder(b)]
    assert [(a, b) for a, b in crossing if folder(a) != "cli"] == []


def test_an_algorithm_knows_no_backend_and_no_thread():
    for module in (name for name in FILES if folder(name) == "algorithms"):
        text = FILES[module].read_text(encoding="utf-8")
        assert not re.search(
            r"import .*(torch|jax|numba|thread)|backend_of|refimpl_\w+ import", text
        ), module


def test_only_dispatch_and_the_oracle_ask_which_backend_an_array_is_on():
    questions = {"backend_of", "choose_backend", "load_backend", "imported_backends"}
    questions |= {"is_torch_array", "is_jax_array", "is_numpy_array", "on_accelerator"}
    asked = [
        (module, name)
        for module, path in FILES.items()
        if module.startswith("refimpl.") and folder(module) not in ("dispatch", "testing")
        for name in questions & set(re.findall(r"\w+", path.read_text(encoding="utf-8")))
    ]
    assert asked == []


def test_no_backend_imports_the_command_line_or_the_oracle():
    assert [(a, b) for a, b in EDGES if is_backend(a) and folder(b) in ("cli", "testing")] == []


@pytest.mark.parametrize("unit", [str, folder], ids=["modules", "folders"])
def test_there_is_no_cycle(unit):
    graph = graphlib.TopologicalSorter()
    for module, other in EDGES:
        if unit(module) != unit(other):
            graph.add(unit(module), unit(other))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def private_attributes(module):
    """Those that the module gives its own classes, and those that it uses on other objects."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ClassDef):
            defined |= {part.name for part in node.body if isinstance(part, ast.FunctionDef)}
            defined |= {part.target.id for part in node.body if isinstance(part, ast.AnnAssign)}
    return [{n for n in names if n[0] == "_" and n[-1] != "_"} for names in (defined, used)]


def test_no_module_uses_the_private_attributes_of_another():
    found = {module: private_attributes(module) for module in FILES}
    ours = set().union(*(defined for defined, _ in found.values())) - {"_replace"}  # of tuples
    foreign = {module: (used - defined) & ours for module, (defined, used) in found.items()}
    assert {module: names for module, names in foreign.items() if names} == {}


LIGHT = """
import sys, numpy as np
heavy = {"cryptography", "numba", "pandas", "pyarrow", "scipy", "sklearn"}
loaded = lambda: print(*sorted(heavy & {*sys.modules}))
from refimpl import Budget, NoiseKey, Sanitizer, accounting, clip_rows, noisy, poisson_batches
x = clip_rows(np.ones((3, 2), np.float32))
loaded()
noisy(x, 1.0, NoiseKey())
loaded()
accounting.gaussian_epsilon(1.0, 1e-5)
loaded()
from refimpl import testing
assert testing.check_sensitivity(np.sum, (testing.Field((), 0, 1, "int64"),), 1, examples=5).passed
print({"pandas", "pyarrow", "sklearn"} & {*sys.modules})
"""


def test_the_mechanisms_the_accountants_and_the_oracle_load_only_what_they_use():
    printed = subprocess.check_output([sys.executable, "-c", LIGHT], text=True)
    assert printed.splitlines() == ["", "cryptography", "cryptography scipy", "set()"]
