"""Launches each example, and runs the Python in the README and the docs."""

import json
import re
import runpy
import tempfile

import pytest
from absl import app, flags
from absl.testing import flagsaver

from tests.support.processes import ROOT, Process


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(path.name, marks=[pytest.mark.reverb] * ("ReverbReplayBuffer" in path.read_text()))
    for path in sorted(ROOT.glob("examples/*.py"))
    if path.name != "tune_with_optuna.py"
]
PAGES = [
    pytest.param(path, id=path.name)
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
    elif sizes := re.findall(r"effective sample size ([\d.]+)", output):  # Ranks have weights.
        assert float(sizes[0]) < 0.99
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
    """A page's blocks run in order, with nothing from another page."""
    code = [re.sub(r"range\([\d_]{5,}\)", "range(20)", block) for block in blocks(page)]
    replay = execute(code)["replay"]
    assert replay.stats()["inserts"] > 0
    replay.close()


def test_the_five_lines_of_the_readme_are_those_of_its_script():
    readme = ROOT / "README.md"
    (short,) = re.findall(r"```py\n(.*?)```", readme.read_text(), re.DOTALL)
    on_reverb, *lines = short.splitlines()
    for line in [on_reverb.replace("ReverbReplay", "TFReplay"), *lines]:
        assert line.partition("  #")[0].strip() in blocks(readme)[0]


def test_the_page_on_runs(execute):
    scope = execute(blocks(ROOT / "docs/runs.md"))
    assert scope["run"].metrics[-1]["items"] > 2400
    assert [action in (0, 1) for action in scope["actions"]] == [True, True]


def test_the_tutorial_solves_its_maze_compares_tunes_and_serves(execute, tmp_path, capsys):
    shorter = {
        "[per.Uniform, per.RankBased]": "[per.RankBased]",
        "range(3)": "range(1)",
        "scheme(), seed=seed": "scheme(), steps=400",
        'warm_start="runs/maze"': 'warm_start="runs/maze", steps=400',
    }
    code = "\n".join(blocks(ROOT / "docs/tutorial.md"))
    for long, short in shorter.items():
        assert long in code
        code = code.replace(long, short)
    scope = execute([code])
    assert scope["env"].steps == 7
    assert list(scope["moves"]) == [1, 2]
    assert scope["first_move"] == scope["lite_move"] == 1
    output = capsys.readouterr().out
    assert re.search(r"^RankBased ", output, re.MULTILINE)
    assert re.search(r"Before: -?\d.*\nAfter: -?\d", output, re.DOTALL)
    assert scope["tuned"].metrics[-1]["env_steps"] >= 400
    for figure in ("replay.png", "compare.png"):
        assert (tmp_path / figure).read_bytes().startswith(b"\x89PNG")


def test_the_notebook_is_the_tutorial():
    """`make notebook` writes it."""
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]
    parts = [
        "".join(cell["source"]).join(["```python\n", "\n```"] if "outputs" in cell else ["", ""])
        for cell in cells
    ]
    assert "\n\n".join(parts) + "\n" == (ROOT / "docs/tutorial.md").read_text()
