"""A run's folder keeps finished work, whatever happens to the disk or to the folder."""

import json
import os
import shutil
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from per_tfagents._util import formats
from per_tfagents.experiments import folder
from per_tfagents.experiments.folder import best_policy, metrics_file

# These runs never reach a gradient step, which would take seconds to compile.
UNTRAINED = "Experiment.initial_steps = 10000"
CONFIG = "cartpole_in_graph"


def train(open_run, root, *bindings):
    with open_run(root, CONFIG, UNTRAINED, *bindings) as run:
        run.train()
    return run


def tensorboard_steps(root):
    steps = []
    for path in sorted((root / "tensorboard").iterdir()):
        events = tf.compat.v1.train.summary_iterator(str(path)) if path.stat().st_size else ()
        steps += [e.step for e in events for v in e.summary.value if v.tag == "Run/eval_return"]
    return steps


@pytest.mark.parametrize("buffer", ["in_graph", pytest.param("reverb", marks=pytest.mark.reverb)])
def test_a_run_trains_through_a_full_disk_and_catches_up(
    open_run, full_disk, tmp_path, caplog, buffer
):
    # Outside XLA the agent writes summaries of its own, from inside the train step.
    settings = "Experiment.checkpoint_every = 200", "make_train_step.jit_compile = False"
    settings += "Experiment.steps = 800", f"Experiment.buffer = {buffer!r}"
    with open_run(tmp_path, "cartpole_per", *settings) as run:
        run.train(until=lambda: run.source.env_steps > 150)
        before = sorted(tmp_path.glob("checkpoints/*"))
        with full_disk(), pytest.raises(OSError, match="File too large"):
            run.train(until=lambda: len(run.metrics) == 3)
        assert len(run.metrics) == 3
        assert caplog.text.count("Saving failed") >= 2
        assert sorted(tmp_path.glob("checkpoints/*")) == before
        run.train()
    assert metrics_file.read(tmp_path) == run.metrics
    assert best_policy.load(tmp_path).meta["eval_return"] == max(
        r["eval_return"] for r in run.metrics
    )
    assert tensorboard_steps(tmp_path)[-1] == run.metrics[-1]["env_steps"]


def test_neither_a_failed_save_nor_a_diverged_model_replaces_a_checkpoint(
    open_run, full_disk, tmp_path
):
    with open_run(tmp_path, CONFIG, UNTRAINED) as run:
        run.train()
        before = sorted(tmp_path.glob("*/*-0*"))
        run._best.offer(1000.0, 600)
        with full_disk():
            for write in (run.save, run._best.export):
                with pytest.raises(OSError, match="File too large"):
                    write()
        weights = run.agent.trainable_variables[0]
        weights.assign(weights * np.nan)
        with pytest.raises(FloatingPointError, match="diverged"):
            run.save()
        assert sorted(tmp_path.glob("checkpoints/*")) == before[:1]
    assert best_policy.load(tmp_path).meta["eval_return"] == 1000


def test_any_path_trains_resumes_evaluates_and_reports(cli, small_flags, tmp_path):
    name = "run[1] *?$\\x$ \u00e9" + os.fsdecode(b"\xff")
    root = tmp_path / name
    flags = f"--root_dir={root}", f"--gin_param=Experiment.name={name!r}"
    new = f"--gin_file={CONFIG}", *small_flags, f"--gin_param={UNTRAINED}"
    sys.stdout.reconfigure(errors="backslashreplace")
    assert cli("train", *new, *flags, "--steps=2e2")[0] == 0
    code, output = cli("train", *flags, "--steps=4e2")
    assert (code, output[:7]) == (0, "Resumed")
    best = max(record["eval_return"] for record in metrics_file.read(root))
    code, output = cli("eval", flags[0], "--seed=1000003", f"--video={root}/a?b.gif")
    assert output.startswith(f"Mean return {best:.5g} ")
    assert cli("report", root, f"--output={root}/report.png")[0] == 0
    assert {"a?b.gif", "report.png"} <= {path.name for path in root.iterdir()}
    assert len(list((root / "tensorboard").iterdir())) == 2


def test_finished_work_without_its_checkpoints_is_never_overwritten(open_run, tmp_path):
    train(open_run, tmp_path)
    metrics = (tmp_path / folder.METRICS).read_text()
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="a trained policy but no checkpoints"):
        open_run(tmp_path, CONFIG)
    assert (tmp_path / folder.METRICS).read_text() == metrics

    shutil.rmtree(tmp_path / "policies")  # Now it looks like a run killed before its first save.
    train(open_run, tmp_path, "Experiment.steps = 200", "Experiment.seed = 1")
    assert (tmp_path / "superseded/1" / folder.METRICS).read_text() == metrics
    assert "Experiment.seed = 0" in (tmp_path / "superseded/1" / folder.CONFIG).read_text()
    assert len(metrics_file.read(tmp_path)) == len(tensorboard_steps(tmp_path)) == 1


def test_the_policy_link_is_mended_after_a_zip_or_a_copy(open_run, tmp_path):
    train(open_run, tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "followed")
    (shutil.copytree(tmp_path / "run", tmp_path / "added") / "policy/mine.txt").write_text("mine")
    zipfile.ZipFile(shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")).extractall(
        tmp_path / "zipped"
    )
    for name in ("followed", "added", "zipped"):
        with open_run(tmp_path / name, CONFIG, UNTRAINED) as run:
            if name == "zipped":
                run._best.offer(1000.0, 600)
                run.save()
        newest = max((tmp_path / name / "policies").iterdir())
        assert (tmp_path / name / "policy").resolve() == newest
    assert newest.name == "policy-00000002"
    assert (tmp_path / "added/superseded/1/policy/mine.txt").read_text() == "mine"


def test_where_links_are_not_allowed_the_policy_is_a_copy(open_run, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("As on Windows.")

    monkeypatch.setattr(type(tmp_path), "symlink_to", refuse)
    with open_run(tmp_path, CONFIG, UNTRAINED) as run:
        run.train()
        run._best.offer(1000.0, 600)
        run.save()
    copied, newest = tmp_path / "policy", tmp_path / "policies/policy-00000002"
    assert not copied.is_symlink()
    assert (copied / "manifest.json").read_text() == (newest / "manifest.json").read_text()


def test_settings_that_would_mix_two_runs_are_refused_and_others_are_named(
    open_run, tmp_path, caplog
):
    options = "suite_gymnasium.load.gym_kwargs = {'sutton_barto_reward': False}"
    train(open_run, tmp_path, options)
    for change, message in {
        "Experiment.seed = 1": "seed was 0 and is now 1",
        "Experiment.gamma = 0.5": "gamma was 0.995 and is now 0.5",
        "Experiment.n_step = 1": "sequence_length was 6 and is now 2",
        "DdqnAgent.reward_scale_factor = 0.1": "reward_scale_factor was '1' and is now '0.1'",
        "suite_gymnasium.load.max_episode_steps = 9": "max_episode_steps was None",
        options.replace("False", "True"): "gym_kwargs was .*False.* and is now .*True",
    }.items():
        with pytest.raises(ValueError, match=message):
            open_run(tmp_path, CONFIG, UNTRAINED, options, change)
    open_run(tmp_path, str(tmp_path / folder.CONFIG)).close()
    assert "changed settings: Experiment.initial_steps = 100 (was 10000)\n" in caplog.text
    assert "initial_steps = 10000" in (tmp_path / "superseded/1" / folder.CONFIG).read_text()


def test_damaged_lines_of_metrics_are_named_left_out_and_kept(open_run, tmp_path, caplog):
    records = train(open_run, tmp_path).metrics
    path = tmp_path / folder.METRICS
    good = path.read_bytes()
    for damage, fault in {
        b'{"eval_return": 1}': "has no number for env_steps",
        b"\xff\x80": "is not JSON",
        b"[]": "is not a JSON object",
    }.items():
        path.write_bytes(good + damage + b"\n")
        assert metrics_file.read(tmp_path) == records
        assert f"Line 4 of {path} {fault}," in caplog.text
    open_run(tmp_path, CONFIG, UNTRAINED).close()
    assert path.read_bytes() == good
    assert (tmp_path / "superseded/1" / folder.METRICS).read_bytes() == good + b"[]\n"


def test_a_stamp_is_checked_and_migrated(tmp_path, monkeypatch):
    stamp = tmp_path / "run.json"
    for text in ("{}", "[]", '{"version": 1}', '{"version": 1, "role": "train"}'):
        stamp.write_text(text)
        with pytest.raises(ValueError, match=r"run\.json is damaged"):
            folder.read_stamp(tmp_path)
    stamp.write_text(json.dumps({"version": 99}))
    with pytest.raises(formats.NewerFormatError):
        folder.read_stamp(tmp_path)

    def rename(save):
        return formats.Save(save.path, {"role": save.meta["command"]}, save.version)

    monkeypatch.setattr(formats, "RUN_FOLDER", formats.Format("run", (rename,)))
    stamp.write_text(json.dumps({"version": 1, "command": "serve"}))
    assert folder.read_stamp(tmp_path) == {"role": "serve", "defaults": []}


def test_a_folder_with_someone_elses_files_is_refused(open_run, tmp_path):
    (tmp_path / "config.gin").write_text("mine")
    with pytest.raises(ValueError, match="would overwrite"):
        open_run(tmp_path, "cartpole_per")
    assert (tmp_path / "config.gin").read_text() == "mine"
