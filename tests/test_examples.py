"""Launches each example, and runs the Python in the README and the docs."""

import json
import re
import runpy
import tempfile

import pytest
from absl import app, flags
from absl.testing import flagsaver

from tests.conftest import CAN_HAVE_REVERB
from tests.support.processes import ROOT, Process


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


def case(value, needs_reverb):
    name = getattr(value, "name", value)
    return pytest.param(value, id=name, marks=[pytest.mark.reverb] * needs_reverb)


EXAMPLES = [
    case(path.name, "ReverbReplayBuffer" in path.read_text())
    for path in sorted(ROOT.glob("examples/*.py"))
    if path.name != "tune_with_optuna.py"
]
PAGES = [
    case(path, path.name == "migration.md")  # It uses the stock Reverb buffer.
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if blocks(path) and path.stem not in ("extending", "runs", "tutorial")  # Tested on their own.
]


@pytest.fixture
def launch(capsys, monkeypatch, tmp_path):
    """Runs an example as the main module of this process, which saves importing TensorFlow."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Another test may have imported the commands, which define a flag of this name too.
    monkeypatch.delitem(flags.FLAGS._flags(), "root_dir", raising=False)

    def run(script, *arguments):
        # `app.run` would also install handlers for the whole process, and exit.
        monkeypatch.setattr(app, "run", lambda main: main(flags.FLAGS([script, *arguments])))
        with flagsaver.flagsaver():
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("script", EXAMPLES)
def test_example(script, launch):
    output = launch(script, f"--iterations={200 if script == 'dynamics_model.py' else 10}")
    if errors := re.search(r"error ([\d.]+) before, ([\d.]+) after", output):
        assert float(errors[2]) < float(errors[1]) / 2
    else:  # Errors have come back as priorities.
        assert float(re.findall(r"insert priority ([\d.]+)", output)[0]) > 1


def test_the_dynamic_driver_on_the_in_graph_buffer(launch):
    output = launch("dynamic_step_driver.py", "--iterations=10", "--in_graph")
    assert float(re.findall(r"insert priority ([\d.]+)", output)[0]) > 1


def test_the_optuna_example_in_a_process_of_its_own():
    with Process("examples/tune_with_optuna.py", "--trials=2", "--steps=64") as example:
        assert example.wait() == 0, example.output
    assert "Trial 1 finished with value" in example.output
    assert re.search(r"best return [\d.]+ with {'learning_rate'", example.output)


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs blocks of code in order, in an empty folder, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(code):
        scope = {"__name__": "__main__"}
        for block in code:
            exec(block, scope)
        return scope

    return run


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page, execute):
    """A page's blocks run in order, most after the set-up that docs/migration.md opens with."""
    stands_alone = page.name in ("README.md", "migration.md")
    code = ([] if stands_alone else blocks(ROOT / "docs/migration.md")[:1]) + blocks(page)
    code = [re.sub(r"range\([\d_]{5,}\)", "range(20)", block) for block in code]
    if not CAN_HAVE_REVERB:
        code = [re.sub(r"Reverb(?=Replay)|, uniform_view=True", in_graph, block) for block in code]
    replay = execute(code)["replay"]
    assert replay.stats()["inserts"] > 0
    replay.close()


def in_graph(match):
    return "TF" if match[0] == "Reverb" else ""


def test_the_page_on_runs(execute):
    scope = execute(blocks(ROOT / "docs/runs.md"))
    assert scope["run"].metrics[-1]["items"] > 2400
    assert scope["action"] in (0, 1)


def test_the_tutorial_solves_its_maze_compares_and_deploys(execute, tmp_path, capsys):
    code = blocks(ROOT / "docs/tutorial.md")
    code = [block.replace("SEEDS = 3", "SEEDS = 1") for block in code]
    scope = execute(
        block.replace("seed=seed)\n        per", "steps=400)\n        per") for block in code
    )
    assert scope["env"].steps == 7
    assert scope["first_move"] == scope["lite_move"] == 1
    assert re.search(r"n_step=1 .*\nn_step=3 ", capsys.readouterr().out)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_the_notebook_is_the_tutorial():
    """`make notebook` writes it."""
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]
    parts = [
        "".join(cell["source"]).join(["```python\n", "\n```"] if "outputs" in cell else ["", ""])
        for cell in cells
    ]
    assert "\n\n".join(parts) + "\n" == (ROOT / "docs/tutorial.md").read_text()
