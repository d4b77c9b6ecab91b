"""Launches each example, and runs the Python in the README and the docs."""

import re

import pytest

from tests.support.processes import ROOT, Process

EXAMPLES = sorted(path.name for path in ROOT.glob("examples/*.py"))
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text() and p.name != "extending.md"  # It has tests of its own.
]


@pytest.mark.parametrize("arguments", [*EXAMPLES, "dynamic_step_driver.py --in_graph"])
def test_example(arguments, tmp_path):
    script, *flags = arguments.split()
    iterations = 200 if script == "dynamics_model.py" else 30
    with Process(
        f"examples/{script}", f"--iterations={iterations}", *flags, env={"TMPDIR": str(tmp_path)}
    ) as example:
        assert example.wait() == 0, example.output
    if errors := re.search(r"error ([\d.]+) before, ([\d.]+) after", example.output):
        assert float(errors[2]) < float(errors[1]) / 2
    else:  # Errors have come back as priorities.
        assert float(re.findall(r"insert priority ([\d.]+)", example.output)[0]) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order, after the set-up that docs/migration.md opens with."""
    monkeypatch.chdir(tmp_path)

    def blocks(path):
        return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)

    scope = {}
    for block in blocks(ROOT / "docs/migration.md")[:1] + blocks(page):
        exec(re.sub(r"range\([\d_]{5,}\)", "range(20)", block), scope)
    assert scope["replay"].stats()["inserts"] > 0
    scope["replay"].close()
