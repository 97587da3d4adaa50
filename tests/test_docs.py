import re
from pathlib import Path

import pytest

import refimpl
from refimpl.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "text.md":  # its example needs the file that its first command writes
        (command,) = re.findall(r"^refimpl (encoder train .*)", page.read_text("utf-8"), re.M)
        Path("public.csv").write_text("text\nWhere is my card?\nI was charged twice.\n")
        assert main([*command.split(), "--steps", "2"]) == 0
    exec("\n".join(examples(page)), {})


def test_the_kernel_table_is_current(capsys):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    refimpl.show_backends()
    assert capsys.readouterr().out in (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r".*bin/pytest.*", PAGES[0].read_text(encoding="utf-8"))
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
