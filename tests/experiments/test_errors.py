"""A mistake gets one line, and a fault in the user's own code keeps its traceback."""

import re
import shlex

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from per_tfagents.cli import parse
from tests.support.processes import ROOT


class Faulty(CartPoleEnv):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "constructor":
            raise ValueError("mine")

    def step(self, action):
        if self.fault == "bare":
            raise ValueError
        observation, reward, *rest = super().step(action)
        if self.fault == "shape":
            return observation[:3], reward, *rest
        return observation, np.ones(2), *rest


gymnasium.register("Faulty-v0", Faulty, disable_env_checker=True)


def faulty(fault):
    options = f"--gin_param=suite_gymnasium.load.gym_kwargs={{'fault': '{fault}'}}"
    return "--gin_file=cartpole_in_graph", "--env=Faulty-v0", options


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gin_param=Experiment.env=5"], "Experiment.env must be an id"),
        (["--gin_param=Experiment.stepz=5"], "'stepz'"),
        (["--gin_param=Experiment.agent=@dqn_agent()"], "dqn_agent"),
        (["--gin_file=ddqn", "--gin_param=beta/LinearSchedule.steps=0"], "0. (In LinearSchedule.)"),
        (["--gin_param=import no_such_module"], "no_such_module"),
        (["--gin_param=include 'no_such.gin'"], "no_such.gin"),
        (["--env=Nothing-v0"], "Unknown environment 'Nothing-v0'"),
        (faulty("shape"), "Faulty-v0 returned a step that does not fit: observation has shape"),
        (faulty("reward"), "Faulty-v0 returned a step that does not fit: reward has shape"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, arguments, message):
    code, output = cli("train", *arguments)
    (line,) = [line for line in output.splitlines() if not line.startswith("Training on")]
    assert code == 1
    assert line.startswith("per-tfagents train: ")
    assert message in line


@pytest.mark.parametrize(("fault", "function"), [("bare", "step"), ("constructor", "__init__")])
def test_an_error_in_the_users_code_keeps_its_traceback(cli, fault, function):
    with pytest.raises(ValueError) as caught:
        cli("train", *faulty(fault))
    assert (caught.traceback[-1].name, caught.traceback[-1].path.name) == (
        function,
        "test_errors.py",
    )


def test_a_count_on_the_command_line_may_have_an_exponent(cli):
    counts = [parse(["", "train", f"--steps={text}"]).steps for text in ("1e3", "2.5E3", "1_000")]
    assert counts == [1000, 2500, 1000]
    for text in ("0", "1.5", "nan", "inf", "1e999999", "many"):
        assert "no whole number from 1 on" in cli("train", f"--steps={text}")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --seeds=5", "unrecognized arguments: --seeds=5"),
        ("train --step=5", "unrecognized arguments: --step=5"),
        ("eval --root_dir=run --steps=5", "unrecognized arguments: --steps=5"),
        ("learn", "required: --server_address"),
        ("study --root_dir=", "--root_dir: it is empty"),
        ("", "required: COMMAND"),
    ],
)
def test_a_command_takes_only_its_own_flags(cli, line, message):
    code, output = cli(*line.split())
    assert (code, message in output) == (2, True)


def test_every_documented_command_line_is_understood():
    pages = "".join(
        path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    lines = re.findall(
        r"^[\w./]*per-tfagents \w(?:'[^']*'|[^#\n])*", pages.replace("\\\n", ""), re.M
    )
    commands = {parse(shlex.split(line)).command for line in lines}
    assert len(commands) == 9
