"""However a run ends, what it has achieved is kept, and its figures count every episode."""

import concurrent.futures
import dataclasses
import functools
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import per_tfagents as per
from per_tfagents._util import memory
from per_tfagents.experiments import api, report
from tests.conftest import CAN_HAVE_REVERB
from tests.support import kills

UNTRAINED = {"initial_steps": 10_000, "capacity": 1000, "eval_episodes": 2}


@pytest.mark.timeout(600)
def test_kills_and_failures_lose_no_item_weight_or_best_policy(tmp_path):
    aims = [("checkpoint", 60), ("export", 5), ("pruning", 5), ("environment", 30), ("worker", 30)]
    bindings = ["make_train_step.jit_compile = False", "MlpFeatures.fc_layer_params = (4,)"]
    kills.kill_and_resume(tmp_path, "reverb" if CAN_HAVE_REVERB else "in_graph", aims, bindings)


class Door(gymnasium.Env):
    """Opens at the second step of some episodes, which pays 1. The others never end."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, chance=0.3):
        self.chance = chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn, self.opens = 0, self.np_random.random() < self.chance
        return np.float32([0]), {}

    def step(self, action):
        self.turn += 1
        is_open = self.opens and self.turn == 2
        info = {"is_success": True} if is_open else {}
        return np.float32([self.turn / 100]), float(is_open), is_open, False, info


def test_every_episode_counts_and_eval_plays_new_ones(tmp_path, caplog):
    settings = UNTRAINED | {"eval_episodes": 60, "eval_max_steps": 5, "steps": 8}
    experiment = per.Experiment(Door, log_info=["is_success"], **settings)
    with per.train(experiment, tmp_path) as run:
        (record,) = run.metrics
        selected_on = run._evaluator.returns()
        assert run.evaluate() == selected_on.mean()
    assert f"{record['eval_cut_episodes']} episodes were cut off" in caplog.text
    caplog.clear()
    assert 0.1 < record["eval_is_success"] == record["eval_return"] < 0.5
    assert record["eval_cut_episodes"] == (selected_on == 0).sum()
    returns = api.evaluate(experiment, tmp_path)
    assert (returns != selected_on).sum() > 10
    assert f"{(returns == 0).sum()} episodes were cut off" in caplog.text


@pytest.mark.parametrize("chance", [0, 1])
def test_a_run_that_a_callback_ends_is_finished_and_has_an_item_for_each_action(tmp_path, chance):
    env = functools.partial(Door, chance)
    settings = UNTRAINED | {"eval_every": 32, "eval_max_steps": 3, "n_step": 3}
    with per.train(per.Experiment(env, **settings), tmp_path, [lambda *_: True]) as run:
        items = run.replay.gather_all()
    assert len(items.reward) == 32
    assert np.sum(items.reward[:, 0]) == 16 * chance
    assert np.sum(items.discount == 0) == 32 * chance  # An open episode is not made terminal.
    assert "1 run ended early by a callback" in report.table(report.load([tmp_path]))


def test_divergence_keeps_the_best_policy_and_no_checkpoint_of_itself(tmp_path):
    def spoil(run, record):
        if record["env_steps"] > 32:
            run.agent.trainable_variables[0].assign(run.agent.trainable_variables[0] * np.nan)

    experiment = per.Experiment(steps=96, eval_every=32, **UNTRAINED)
    with pytest.raises(FloatingPointError, match="diverged"):
        per.train(experiment, tmp_path, [spoil])
    assert per.load_policy(tmp_path).env_steps == 32
    assert not list(tmp_path.glob("checkpoints/*"))


def test_of_equally_good_policies_the_latest_is_exported(tmp_path):
    settings = {"env": "MountainCar-v0", "eval_every": 32, "checkpoint_every": 32, **UNTRAINED}
    for steps in (64, 96):
        with per.train(per.Experiment(steps=steps, **settings), tmp_path) as run:
            assert {record["eval_return"] for record in run.metrics} == {-200}
        assert per.load_policy(tmp_path).env_steps == run.metrics[-1]["env_steps"] >= steps


def test_a_run_loads_while_it_trains_and_prunes(tmp_path):
    experiment = per.Experiment(steps=10**7, eval_every=64, checkpoint_every=32, **UNTRAINED)
    experiment = dataclasses.replace(experiment, initial_steps=10**7)
    saved, loaded = threading.Event(), threading.Event()

    def follow(run, record):
        saved.set()
        return loaded.is_set()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        training = pool.submit(per.train, experiment, tmp_path, [follow], verbose=False)
        try:
            assert saved.wait(120)
            with per.load_run(tmp_path) as run:
                assert run.replay.num_frames() > 0
        finally:
            loaded.set()
        training.result(120).close()
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("name", ["../up", "{}/elsewhere"])
def test_a_name_cannot_lead_out_of_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="leads out of runs/"):
        per.train(per.Experiment(name=name.format(tmp_path), steps=8))


def test_the_memory_check_counts_what_a_container_has_left(tmp_path, monkeypatch):
    files = {"memory.max": 9000, "memory.current": 7000, "memory.stat": "inactive_file 500"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, *memory._CGROUPS[0][1:])])
    assert memory.available_bytes() == 2500
