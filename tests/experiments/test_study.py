"""`study`. Two tests train; in the others a small script stands in for `train`."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import per_tfagents as per
from per_tfagents._util import archive, formats
from per_tfagents.experiments import gin_files, gin_text, metrics_file, report, study
from per_tfagents.experiments.study import child, plan, state, variations
from tests.support import processes

STUDY = "study", "--gin_file=cartpole_in_graph", "--root_dir=runs"
STAND_IN = """
import json, os, pathlib, signal, sys, time
root = pathlib.Path(sys.argv[-1].removeprefix("--root_dir="))
root.mkdir(exist_ok=True)
(root / "config.gin").touch()
began = time.time()
"""
RECORD = """
time.sleep(0.2)
seen = {"flags": sys.argv[1:], "env": dict(os.environ), "span": [began, time.time()]}
(root / "seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture
def stand_in(monkeypatch):
    """Has each run execute a script in place of `train`."""

    def use(script=""):
        monkeypatch.setattr(child, "TRAIN_COMMAND", (sys.executable, "-c", STAND_IN + script))

    use()
    return use


def test_a_study_trains_names_its_failure_and_knows_what_is_left(cli, small_flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    shared = *STUDY, *small_flags, "--steps=64", "--seeds=1", "--seed=7", "--jobs=2"
    code, output = cli(*shared, "--vary=Experiment.n_step=[0, 2]")
    assert code == 1
    assert "1 of 2 runs are finished." in output
    assert "n_step=0/seed_7 failed: Experiment.n_step must be an integer" in output
    assert f"Its log is {Path('runs/n_step=0/seed_7.log')}" in output
    root = Path("runs/n_step=2/seed_7")
    ((run,),) = (group.runs for group in report.load([Path("runs")]))
    assert (run.root, run.seed, run.settings["Experiment.n_step"]) == (root, 7, "2")

    monkeypatch.setattr(child, "TRAIN_COMMAND", (sys.executable, "-c", ""))
    again = *shared, "--vary=Experiment.n_step=[2]"
    assert cli(*again) == (0, "1 of 1 runs are finished.\n")
    assert "Started n_step=2/seed_7" in cli(*again, "--steps=128")[1]
    # This is what a kill between the last evaluation and its checkpoint leaves.
    (last,) = metrics_file.read(root)
    (root / "metrics.jsonl").write_text(json.dumps({**last, "env_steps": 99}) + "\n")
    assert "Started n_step=2/seed_7" in cli(*again)[1]


def test_a_run_at_its_target_is_finished_once_that_is_saved(tmp_path):
    run = plan.PlannedRun("run", tmp_path, (), steps=1000)
    (tmp_path / "config.gin").write_text("Experiment.steps = 1e3\nExperiment.target_return = 9")
    (tmp_path / "metrics.jsonl").write_text('{"env_steps": 200, "eval_return": 9, "seconds": 1}\n')
    assert not state.is_finished(run)
    checkpoints = archive.Archive(tmp_path / "checkpoints", formats.CHECKPOINT)
    with checkpoints.write({"counters": {"env_steps": 200}}) as path:
        (path / "agent").touch()
    assert state.is_finished(run)
    assert not state.is_finished(plan.PlannedRun("run", tmp_path, (), steps=2000))


def test_every_combination_runs_with_the_shared_flags_and_a_share_of_the_cores(
    cli, stand_in, monkeypatch
):
    stand_in(RECORD)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    vary = "--vary=RATE=[0.5, 1e-5]", "--vary=Experiment.prioritization=[@Uniform(), @RankBased()]"
    shared = "--gin_param=dqn_agent.learning_rate=%RATE", "--env=Acrobot-v1", "--steps=10"
    assert cli(*STUDY, *vary, *shared, "--seeds=2", "--seed=3", "--jobs=3")[0] == 0
    seen = [json.loads(path.read_text()) for path in Path("runs").glob("*/*/seen.json")]
    assert sorted(each["flags"][:-1] for each in seen) == [
        [
            "--gin_file=cartpole_in_graph",
            *shared,
            f"--gin_param=RATE={rate}",
            f"--gin_param=Experiment.prioritization=@{scheme}()",
            f"--seed={seed}",
        ]
        for rate in ("0.5", "1e-05")
        for scheme in ("RankBased", "Uniform")
        for seed in (3, 4)
    ]
    variables = seen[0]["env"]
    assert (variables["TF_NUM_INTRAOP_THREADS"], variables["OMP_NUM_THREADS"]) == ("4", "5")
    spans = [each["span"] for each in seen]
    assert 1 < max(sum(start <= now < end for start, end in spans) for now, _ in spans) <= 3


def test_values_keep_their_types_and_get_folders_that_every_system_takes():
    text = """[(8,), (8, 8), 'a,b', 'a b', 'ab', 'AB', 'none', None, '1', 1, -1e999, '../x', '',
        {'k': [1.0]}, @a/Uniform(), @a/Uniform, %X, '%s']""".replace("%s", "x" * 300)
    _, values = variations.parse(f"scope/f.x={text}")
    assert repr([gin_text.parse(f"x = {gin_text.source(v)}")["x"] for v in values]) == repr(values)
    folders = [variations.folder_name({"scope/f.x": value}) for value in values]
    assert len({name.lower() for name in folders}) == len(values)
    for name in folders:
        assert len(name) <= 100
        assert not set(name) & set("<>:\"/\\|?*' ")
        assert not name.endswith(".")
    combination = {"Experiment.n_step": 3.0, "Experiment.buffer": "reverb", "f.x": (8, 8)}
    assert variations.folder_name(combination) == "buffer=reverb,n_step=3,f.x=8_8-e68ce0f3"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary=Experiment.n_stp=[1]"], "n_stp"),
        (["--vary=Experimnt.n_step=[1]"], "Experimnt"),
        (["--vary=n_step=[1]"], "Did you mean 'Experiment.n_step'?"),
        (["--vary=Experiment.n_step=[]"], "no values"),
        (["--vary=Experiment.n_step=1"], "a setting and a list"),
        (["--vary=Experiment.buffer=[reverb]"], "Cannot parse --vary"),
        (["--vary=Experiment.capacity=[1e5, 100000]"], "100000 more than once"),
        (["--vary=Experiment.seed=[1, 2]"], "Use --seeds"),
        (["--vary=Experiment.gamma=[1]", "--vary=experiment.Experiment.gamma=[0.9]"], "twice"),
        (["--vary=Experiment.steps=[1, 2]", "--steps=5"], "--steps would override"),
    ],
)
def test_a_bad_variation_is_refused_before_anything_starts(cli, stand_in, flags, message):
    code, output = cli(*STUDY, *flags)
    assert code == 1
    assert message in output
    assert not Path("runs").exists()


def test_a_study_keeps_the_bundled_config_that_it_began_with(
    cli, small_flags, monkeypatch, tmp_path, caplog
):
    earlier = shutil.copytree(gin_files.BUNDLED, tmp_path / "earlier_release")
    with (earlier / "cartpole_per.gin").open("a") as file:
        file.write("Experiment.gamma = 0.875\n")
    shared = *STUDY, *small_flags, "--steps=8", "--seeds=1", "--env=Acrobot-v1"
    with monkeypatch.context() as patch:
        patch.setattr(gin_files, "BUNDLED", earlier)
        patch.setattr(child, "TRAIN_COMMAND", (sys.executable, "-c", STAND_IN))
        assert cli(*shared)[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    assert cli(*shared, "--seed=1")[0] == 0
    settings = gin_text.read(Path("runs/base/seed_1/config.gin"))
    assert settings["Experiment.gamma"] == 0.875
    assert settings["Experiment.target_return"] is None  # The copy still counts as bundled.
    assert "have changed since the study began: cartpole_per." in caplog.text
    assert per.load_config("cartpole_in_graph").gamma == 0.995


def test_a_folder_holds_one_study_which_may_grow(cli, stand_in):
    def run(rate, *flags):
        Path("mine.gin").write_text(f"dqn_agent.learning_rate = {rate}")
        return cli("study", "--gin_file=mine.gin", "--root_dir=runs", "--seeds=1", *flags)

    stand_in("(root / 'config.gin').unlink(); raise KeyError('typo')")
    code, output = run(0.3)
    assert code == 1
    assert "base/seed_0 failed: KeyError: 'typo'" in output
    stand_in()
    assert run(0.1, "--vary=Experiment.n_step=[1]")[0] == 0  # No run had begun.
    more = "--vary=Experiment.n_step=[2, 1]"
    assert run("1e-1", more, "--steps=9", "--gin_param=Experiment.gamma=0.99")[0] == 0
    code, output = run(0.2, more)
    assert code == 1
    assert "dqn_agent.learning_rate was 0.1 and is now 0.2" in output
    assert "--vary was Experiment.n_step and is now nothing" in run(0.1)[1]
    Path("runs/study.json").write_text('{"version": 99}')
    assert "Upgrade per_tfagents" in run(0.1, more)[1]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such signals.")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_forwarded_once_and_the_save_is_awaited(cli, stand_in, number):
    stand_in(f"""
received = []
signal.signal(signal.SIGINT, lambda *_: received.append(1))
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
assert os.getpgrp() != os.getpgid(os.getppid()), "A terminal's Ctrl-C would reach the run too."
os.kill({os.getpid()}, {int(number)})
while not received:
    time.sleep(0.01)
time.sleep(0.3)
(root / "saved").write_text(str(len(received)))
sys.exit(143)
""")
    code, output = cli(*STUDY, "--seeds=2")
    assert code == 128 + number
    assert "failed" not in output
    assert Path("runs/base/seed_0/saved").read_text() == "1"
    assert not Path("runs/base/seed_1").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such signals.")
def test_a_second_signal_ends_the_runs_at_once(stand_in, tmp_path):
    stand_in(f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for seconds in (0.7, 10):
    os.kill({os.getpid()}, signal.SIGINT)
    time.sleep(seconds)
""")
    outcome = study.run(study.Study(tmp_path, ["cartpole_in_graph"], seeds=1))
    assert (outcome.exit_code, outcome.finished, outcome.failures) == (130, [], [])
