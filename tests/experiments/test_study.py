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
from per_tfagents.experiments import report
from per_tfagents.experiments.config import bindings as gin_files
from per_tfagents.experiments.folder import metrics_file
from per_tfagents.experiments.study import configs, plan, runner, variations
from tests import test_version_2_formats as released
from tests.support import processes

STUDY = "study", "--gin_file=cartpole_in_graph", "--root_dir=runs"
MINE = "study", "--gin_file=mine.gin", "--root_dir=runs", "--seeds=1"
# It leaves a config, as a run that has begun does.
STAND_IN = """
import json, os, pathlib, signal, sys, time
root = pathlib.Path(sys.argv[-1].removeprefix("--root_dir="))
root.mkdir(exist_ok=True)
(root / "config.gin").write_text(root.with_name("defaults.gin").read_text())
began = time.time()
"""


@pytest.fixture
def stand_in(monkeypatch):
    """Has each run execute a script in place of `train`."""

    def use(script=""):
        monkeypatch.setattr(runner, "TRAIN_COMMAND", (sys.executable, "-c", STAND_IN + script))

    use()
    return use


@pytest.fixture
def retune(monkeypatch, tmp_path):
    """Adds lines to a bundled config, as a later release may."""

    def add(text):
        later = shutil.copytree(gin_files.BUNDLED, tmp_path / "later_release")
        with (later / "cartpole_per.gin").open("a") as file:
            file.write(text)
        monkeypatch.setattr(gin_files, "BUNDLED", later)

    return add


def planned(name):
    return per.load_config(f"runs/{name}.gin")


def test_a_study_trains_names_its_failure_and_knows_what_is_left(cli, small_flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    # A binding that a later choice leaves idle is allowed. One that is varied must take effect.
    Path("mine.gin").write_text("include 'cartpole_in_graph.gin'\nProportional.alpha = 0.5")
    uniform = "--gin_param=Experiment.prioritization=@Uniform()"
    shared = *MINE, *small_flags, uniform, "--steps=64", "--seed=7", "--jobs=2"
    code, output = cli(*shared, "--vary=RankBased.alpha=[0.1]", "--root_dir=idle")
    assert code == 1
    assert "0 of 1 runs are finished." in output
    assert "alpha=0.1/seed_7 failed: The binding RankBased.alpha would have no effect" in output
    assert f"Its log is {Path('idle/RankBased.alpha=0.1/seed_7.log')}" in output

    again = *shared, "--vary=Experiment.n_step=[2]"
    assert cli(*again)[0] == 0
    root = Path("runs/n_step=2/seed_7")
    ((run,),) = report.load([Path("runs")]).groups.values()
    assert (run.root, run.seed, run.settings["Experiment.n_step"]) == (root, 7, "2")
    assert run.settings["Experiment.name"] == "mine"

    monkeypatch.setattr(runner, "TRAIN_COMMAND", (sys.executable, "-c", ""))
    assert cli(*again) == (0, "1 of 1 runs are finished.\n")
    assert "Started n_step=2/seed_7" in cli(*again, "--steps=128")[1]
    # This is what a kill between the last evaluation and its checkpoint leaves.
    (last,) = metrics_file.read(root)
    (root / "metrics.jsonl").write_text(json.dumps({**last, "env_steps": 99}) + "\n")
    assert "Started n_step=2/seed_7" in cli(*again)[1]


def test_a_released_study_goes_on_and_grows_after_a_retune(cli, retune):
    shutil.copytree(released.FIXTURES / "study", "runs")
    retune("Experiment.n_step = 1\nExperiment.gamma = 0.9\nDdqnAgent.target_update_tau = 0.5\n")
    flags = *STUDY, *(f"--gin_param={binding}" for binding in released.STUDY["bindings"])
    assert cli(*flags, "--steps=200", "--seeds=1") == (0, "1 of 1 runs are finished.\n")
    changed = "--gin_param=dqn_agent.learning_rate=0.5"
    assert "learning_rate was 0.001 and is now 0.5" in cli(*flags, changed)[1]

    longer = released.STUDY | {"seeds": 2, "overrides": {"steps": 216}}
    runs = plan.make(plan.Study("runs", **longer))  # This process trains them sooner than new ones.
    outputs = [cli("train", *run.write_config()) for run in runs]
    assert [(code, output[:7]) for code, output in outputs] == [(0, "Resumed"), (0, "Trainin")]
    assert cli(*flags, "--steps=216", "--seeds=2") == (0, "2 of 2 runs are finished.\n")
    ((old, new),) = report.load([Path("runs")]).groups.values()
    assert (old.seed, new.seed, len(old.records)) == (0, 1, 2)
    for run in (old, new):
        assert (run.settings["Experiment.gamma"], run.settings["Experiment.n_step"]) == (
            "0.99",
            "3",
        )
        assert "DdqnAgent.target_update_tau" not in run.settings


def test_a_new_combination_is_like_the_earlier_ones_after_a_retune(cli, stand_in, retune):
    def run(*envs):
        assert cli(*STUDY, "--seeds=1", f"--vary=Experiment.env={list(envs)}")[0] == 0
        return [per.load_config(path) for path in sorted(Path("runs").glob("*/seed_0.gin"))]

    (first,) = run("CartPole-v1")
    retune("Experiment.gamma = 0.5\nExperiment.sync_every = 7\nExperiment.frame_stack = 2\n")
    assert [
        (each.env, each.gamma, each.sync_every, each.frame_stack)
        for each in run("Acrobot-v1", "CartPole-v1")
    ] == [(env, first.gamma, first.sync_every, 1) for env in ("Acrobot-v1", "CartPole-v1")]


def test_an_edit_during_a_study_changes_nothing(cli, stand_in):
    Path("mine.gin").write_text("include 'inner.gin'")
    Path("inner.gin").write_text("Experiment.gamma = 0.75")
    stand_in("""
pathlib.Path("inner.gin").write_text("Experiment.gamma = 0.5")
(root / "flags.json").write_text(json.dumps(sys.argv[1:]))
""")
    assert cli(*MINE, "--seeds=2")[0] == 0
    config, *_ = json.loads(Path("runs/base/seed_1/flags.json").read_text())
    experiment = per.load_config(config.removeprefix("--gin_file="))
    assert (experiment.gamma, experiment.seed) == (0.75, 1)


def test_without_a_config_a_study_uses_the_plain_defaults(cli, stand_in):
    flags = "study", "--env=Acrobot-v1", "--root_dir=runs", "--seeds=1"
    assert cli(*flags)[0] == 0
    plain = per.Experiment(env="Acrobot-v1")
    assert repr(planned("base/seed_0")) == repr(plain)

    root, steps = Path("runs/base/seed_0"), {"env_steps": plain.steps}
    (root / "config.gin").write_text(f"Experiment.steps = {plain.steps}")
    (root / "metrics.jsonl").write_text(
        json.dumps({**steps, "eval_return": 9, "seconds": 1}) + "\n"
    )
    with archive.Archive(root / "checkpoints", formats.CHECKPOINT).write(
        {"counters": steps}
    ) as new:
        (new / "agent").touch()
    assert cli(*flags) == (0, "1 of 1 runs are finished.\n")


def test_only_the_users_own_target_ends_runs_early(cli, stand_in):
    assert per.load_config("cartpole_in_graph").target_return
    for seed in (0, 1):
        cli(*STUDY, "--seeds=1", f"--seed={seed}")
        assert planned(f"base/seed_{seed}").target_return is None

    shutil.rmtree("runs")
    flags = *STUDY, "--seeds=1", "--gin_param=Experiment.target_return=9"
    cli(*flags)
    assert planned("base/seed_0").target_return == 9
    root = Path("runs/base/seed_0")
    (root / "metrics.jsonl").write_text('{"env_steps": 200, "eval_return": 9, "seconds": 1}\n')
    assert "Started" in cli(*flags)[1]
    checkpoints = archive.Archive(root / "checkpoints", formats.CHECKPOINT)
    with checkpoints.write({"counters": {"env_steps": 200}}) as path:
        (path / "agent").touch()
    assert "Started" not in cli(*flags)[1]
    assert "Started" in cli(*flags, "--steps=1e9")[1]


def test_every_combination_runs_with_the_shared_settings_and_a_share_of_the_cores(
    cli, stand_in, monkeypatch
):
    stand_in("""
time.sleep(0.2)
(root / "seen.json").write_text(json.dumps([dict(os.environ), began, time.time()]))
""")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    vary = "--vary=G=[0.5, 1e-5]", "--vary=Experiment.prioritization=[@Uniform(), @RankBased()]"
    shared = "--gin_param=Experiment.gamma=%G", "--env=Acrobot-v1", "--steps=10"
    assert cli(*STUDY, *vary, *shared, "--seeds=2", "--seed=3", "--jobs=3")[0] == 0
    runs = map(per.load_config, Path("runs").glob("*/seed_*.gin"))
    assert sorted(
        (r.env, r.steps, r.gamma, type(r.prioritization).__name__, r.seed) for r in runs
    ) == [
        ("Acrobot-v1", 10, gamma, scheme, seed)
        for gamma in (1e-5, 0.5)
        for scheme in ("RankBased", "Uniform")
        for seed in (3, 4)
    ]
    seen = [json.loads(path.read_text()) for path in Path("runs").glob("*/*/seen.json")]
    variables = seen[0][0]
    assert (variables["TF_NUM_INTRAOP_THREADS"], variables["OMP_NUM_THREADS"]) == ("4", "5")
    assert 1 < max(sum(start <= now < end for _, start, end in seen) for _, now, _ in seen) <= 3


@pytest.mark.parametrize(
    "text",
    [
        "import {module}\nExperiment.prioritization = @{module}.Mine()",
        "from __gin__ import dynamic_registration\nimport {module} as own\n"
        "import per_tfagents as per\nper.Experiment.prioritization = @own.Mine()",
    ],
    ids=["registered", "dynamic"],
)
def test_a_runs_config_keeps_the_users_imports(cli, stand_in, monkeypatch, tmp_path, text):
    is_dynamic = "dynamic" in text
    module = f"scheme_of_a_study_{is_dynamic}"
    code = "import gin, per_tfagents as per\n{}\nclass Mine(per.Uniform): pass\n"
    Path(f"{module}.py").write_text(code.format("" if is_dynamic else "@gin.configurable"))
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.gin").write_text(text.format(module=module))
    assert cli(*MINE)[0] == 0
    assert f"import {module}" in Path("runs/base/defaults.gin").read_text()
    assert type(planned("base/seed_0").prioritization).__name__ == "Mine"


def test_values_keep_their_types_and_get_folders_that_every_system_takes():
    text = """[(8,), (8, 8), 'a,b', 'a b', 'ab', 'AB', 'none', None, '1', 1, -1e999, '../x', '',
        {'k': [1.0]}, @a/Uniform(), @a/Uniform, %X, '%s']""".replace("%s", "x" * 300)
    _, values = configs.parse_list(f"scope/f.x={text}")
    assert f"[{', '.join(value.source for value in values)}]" == " ".join(text.split())
    folders = [variations.folder_name({"scope/f.x": value}) for value in values]
    assert len({name.lower() for name in folders}) == len(values)
    for name in folders:
        assert len(name) <= 100
        assert not set(name) & set("<>:\"/\\|?*' ")
        assert not name.endswith(".")
    _, values = configs.parse_list("x = [3.0, 'reverb', (8, 8), 1e-5, True]")
    names = "Experiment.n_step", "Experiment.buffer", "f.x", "f.y", "f.z"
    released_name = "buffer=reverb,n_step=3,f.x=8_8-e68ce0f3,f.y=1e-05,f.z=True"
    assert variations.folder_name(dict(zip(names, values, strict=True))) == released_name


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
        (["--vary=Experiment.gamma=[1]", "--vary=Experiment.gamma=[0.9]"], "twice"),
        (["--vary=Experiment.steps=[1, 2]", "--steps=5"], "--steps would override"),
        (["--seeds=1e9"], "runs must be at most 10,000"),
    ],
)
def test_a_bad_study_is_refused_before_anything_starts(cli, stand_in, flags, message):
    code, output = cli(*STUDY, *flags)
    assert code == 1
    assert message in output
    assert not Path("runs").exists()


def test_a_folder_holds_one_study_which_may_grow(cli, stand_in):
    def run(text, *flags, base="cartpole_per"):
        Path("mine.gin").write_text(f"include '{base}.gin'\n{text}")
        return cli(*MINE, *flags)

    stand_in("(root / 'config.gin').unlink(); raise KeyError('typo')")
    code, output = run("Hindsight.goals = 3")
    assert code == 1
    assert "base/seed_0 failed: KeyError: 'typo'" in output
    stand_in()
    same, more = "Hindsight.goals = 1", "--vary=Experiment.n_step=[2, 1]"
    assert run(same, "--vary=Experiment.n_step=[1]")[0] == 0  # No run had begun.
    gamma = f"--gin_param=Experiment.gamma={per.load_config('cartpole_per').gamma}"
    assert run("Hindsight.goals = 1.0", more, "--steps=9", gamma)[0] == 0
    code, output = run("Hindsight.goals = 2", more)
    assert code == 1
    assert "Hindsight.goals was 1 and is now 2" in output
    assert "Hindsight.goals was 1 and is now its default" in run("", more)[1]
    assert "--vary was Experiment.n_step and is now nothing" in run(same)[1]
    assert "is now ['acrobot_per']" in run(same, more, base="acrobot_per")[1]
    Path("runs/study.json").write_text('{"version": 99}')
    assert "Upgrade per_tfagents" in run(same, more)[1]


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
def test_a_second_signal_ends_the_runs_at_once(cli, stand_in):
    stand_in(f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for seconds in (1, 60):
    os.kill({os.getpid()}, signal.SIGINT)
    time.sleep(seconds)
""")
    code, output = cli(*STUDY, "--seeds=1")
    assert (code, "0 of 1 runs" in output, "failed" in output) == (130, True, False)


def test_each_arm_gets_every_combination_and_more_can_be_added(cli, stand_in):
    Path("base.gin").write_text("Experiment.gamma = 0.5\nExperiment.n_step = 2")
    for name, n_step in (("a", 4), ("b", 5)):
        Path(f"{name}.gin").write_text(f"Experiment.n_step = {n_step}")
    flags = "study", "--gin_file=base.gin", "--vary=Experiment.batch_size=[8, 16]", "--seeds=1"
    assert cli(*flags, "--arms=a.gin", "--root_dir=runs")[0] == 0
    assert "4 runs in runs" in cli(*flags, "--arms=a.gin,b.gin", "--root_dir=runs")[1]
    found = [planned(f"{arm}/batch_size={size}/seed_0") for arm, size in (("a", 8), ("b", 16))]
    settings = [(x.name, x.gamma, x.n_step, x.batch_size) for x in found]
    assert settings == [("a", 0.5, 4, 8), ("b", 0.5, 5, 16)]

    Path("b.gin").write_text("Experiment.n_step = 6")
    for arms, root, message in (
        ("a.gin,b.gin", "runs", "n_step was 5 and is now 6"),
        ("a.gin,other/A.gin", "new", "a file name of its own"),
        ("a.gin,missing.gin", "new", "Unknown config 'missing.gin'"),
        ("b.gin", "runs/a", "a study without arms"),
    ):
        code, output = cli(*flags, f"--arms={arms}", f"--root_dir={root}")
        assert (code, message in output) == (1, True), output
    assert not Path("new").exists()
