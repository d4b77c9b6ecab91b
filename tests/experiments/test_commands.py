"""The commands and the package, in processes of their own."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import per_tfagents as per
from per_tfagents.experiments.folder import metrics_file
from tests.conftest import CAN_HAVE_REVERB
from tests.support.processes import ROOT, Process

BUFFER = "reverb" if CAN_HAVE_REVERB else "in_graph"


def test_a_wheel_trains_quietly_from_an_empty_folder_then_evaluates_and_reports(
    tmp_path, command, cli, small_flags
):
    source, site, empty = (tmp_path / name for name in ("source", "site", "empty"))
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "tests", "*.egg-info", "build", "site"),
        symlinks=True,
    )
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", site, source], check=True)
    assert (site / "per_tfagents/py.typed").exists()
    (site / "per_tfagents/configs/cartpole_per.gin").rename(
        site / "per_tfagents/configs/only_here.gin"
    )
    empty.mkdir()
    (empty / "mine.py").write_text(
        "import gymnasium\n"
        "for _ in range(2):\n"
        "    gymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
    )
    as_a_users = {"PYTHONPATH": str(site), "XLA_FLAGS": "", "LD_PRELOAD": ""}
    options = {"cwd": empty, "env": as_a_users}

    with Process(
        site / "bin/per-tfagents",
        "train",
        "--gin_file=only_here",
        "--steps=4e2",
        "--env=mine:Mine-v0",
        "--gin_param=import mine",
        *small_flags,
        **options,
    ) as train:
        assert train.wait() == 0, train.output
    warning, _, *lines = train.output.splitlines()
    assert "Overriding environment Mine-v0" in warning  # Gymnasium's warnings are not hidden.
    assert [line.split()[0] for line in lines] == ["Training", "step", "step"]
    root = empty / "runs/only_here/seed_0"
    assert (root / "policy/saved_model.pb").exists()
    assert "Experiment.steps = 400" in (root / "config.gin").read_text()

    best = max(record["eval_return"] for record in metrics_file.read(root))
    evaluate = command("eval", f"--root_dir={root}", "--seed=1000003", **options)
    assert evaluate.wait() == 0
    assert evaluate.output.splitlines()[-1].startswith(f"Mean return {best:.5g} ")
    code, output = cli("report", root, "--output=report.png")
    assert code == 0
    assert "only_here" in output
    assert (tmp_path / "report.png").exists()


def test_without_a_config_a_command_means_the_plain_experiment(cli):
    small = {"steps": 8, "eval_episodes": 1, "eval_max_steps": 5}
    flags = "--env=Acrobot-v1", *(f"--gin_param=Experiment.{k}={v}" for k, v in small.items())
    per.train(per.Experiment(env="Acrobot-v1", **small), "python", verbose=False).close()
    assert cli("train", *flags)[0] == 0
    root = Path("runs/Acrobot-v1/seed_0")
    assert (root / "config.gin").read_text() == Path("python/config.gin").read_text()

    assert cli("train", f"--root_dir={root}", "--steps=16")[1].startswith("Resumed")
    longer = per.Experiment(env="Acrobot-v1", **small | {"steps": 16})
    per.train(longer, "longer", verbose=False).close()
    assert (root / "config.gin").read_text() == Path("longer/config.gin").read_text()


def test_help_and_a_report_do_without_tensorflow(cli, command, tmp_path, small_flags):
    for n_step in (1, 2):
        flags = f"--root_dir={n_step}", "--steps=20", f"--gin_param=Experiment.n_step={n_step}"
        assert cli("train", *small_flags, *flags)[0] == 0
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    for words in (["train", "--help"], ["report", "1", "2"]):
        process = command(*words, cwd=tmp_path)
        assert process.wait() == 0, process.output
    assert "n_step=2" in process.output
    assert process.output == cli(*words)[1]


def test_the_command_groups_a_resumed_run_with_the_other_seeds(cli, command, tmp_path, small_flags):
    flags = *small_flags, "--steps=20", "--gin_param=DdqnAgent.td_errors_loss_fn=@pal_loss"
    for seed in (1, 2, 2):
        assert cli("train", *flags, f"--root_dir={seed}", f"--seed={seed}")[0] == 0
    assert ["pal_loss." in Path(f"{seed}/config.gin").read_text() for seed in (1, 2)] == [0, 1]
    process = command("report", "1", "2", cwd=tmp_path)
    assert process.wait() == 0, process.output
    assert process.output.splitlines()[1].split()[:2] == ["CartPole-v1", "2"]


def test_an_error_is_one_line(command):
    train = command("train", "--gin_file=cartpole")
    assert train.wait() == 1
    assert train.output.startswith("per-tfagents train: Unknown config 'cartpole'")
    assert train.output.count("\n") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_leaves_nothing_behind(
    tmp_path, command, small_flags, number
):
    scratch, root = tmp_path / "tmp", tmp_path / "run"
    scratch.mkdir()
    flags = [f"--root_dir={root}", f"--buffer={BUFFER}", "--steps=10000000", *small_flags]
    train = command("train", *flags, env={"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"})
    train.expect(r"step +4\d\d")
    assert not psutil.Process(train.popen.pid).children()
    train.popen.send_signal(number)
    assert train.wait() == 128 + number
    assert "Stopping: saving a checkpoint" in train.output
    assert [path.name for path in root.glob("checkpoints/*")] == ["checkpoint-00000001"]
    assert not list(scratch.iterdir())


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from per_tfagents._compat import graphs
import tensorflow as tf
def size(x):
    return tf.cond(x > 0, lambda: x, lambda: -x)
for function in (
    lambda x: tf.cond(x < 0, lambda: tf.map_fn(size, x[None])[0], lambda: x),
    lambda x: tf.cond(x < 0, lambda: tf.function(size)(x), lambda: x),
    lambda x: tf.py_function(size, [x], tf.float32),
    tf.function(size, jit_compile=True),
):
    assert graphs.direct(function, tf.TensorSpec([]), inline=True)(tf.constant(-2.0)) == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It sets the process's cores.")
def test_a_policy_or_an_environment_may_call_other_functions_on_one_core():
    with Process("-c", ON_ONE_CORE) as python:
        assert python.wait() == 0, python.output


WITHOUT_EXTRAS = """
import os, sys, threading
os.environ["TF_USE_LEGACY_KERAS"] = str(sys.version_info >= (3, 12))
sys.modules.update(dict.fromkeys(["reverb", "minatar", "ale_py", "bsuite", "Box2D"]))
import numpy as np, tensorflow as tf, tf_agents
from absl import flags
before = set(flags.FLAGS), threading.active_count()
import per_tfagents as per
assert (set(flags.FLAGS), threading.active_count()) == before
replay = per.PrioritizedTFReplayBuffer(tf.TensorSpec([]), capacity=2)
replay.add_items(np.float32([7]))
print("drew", replay.get_next()[0].numpy())
attempts = [lambda: per.PrioritizedReverbReplayBuffer(tf.TensorSpec([]), capacity=2)]
for name in ["MinAtar/Breakout-v1", "ALE/Pong-v5", "bsuite/DeepSea-v0", "LunarLander-v3"]:
    attempts.append(lambda name=name: per.suite_gymnasium.load(name))
for attempt in attempts:
    try:
        attempt()
    except ImportError as error:
        print(error)
"""


def test_without_reverb_or_extras_the_rest_works_and_errors_say_what_to_do():
    with Process("-c", WITHOUT_EXTRAS) as python:
        assert python.wait() == 0, python.output
    wanted = [
        "drew 7.0",
        "Python 3.10 and 3.11",
        "use PrioritizedTFReplayBuffer",
        *(f"pip install {p}" for p in ("minatar", "ale-py", "bsuite", "box2d")),
    ]
    assert [text for text in wanted if text not in python.output] == []
