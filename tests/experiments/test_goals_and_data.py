"""Runs with hindsight and with Minari datasets."""

import dataclasses
import threading
import time

import gymnasium
import minari
import numpy as np
import portpicker
import pytest

import per_tfagents as per
from per_tfagents.agents.factories import normalizer
from per_tfagents.experiments.distributed import actor, server
from tests import tasks
from tests.episodes import SPEC, contents

SHORT = {"steps": 192, "initial_steps": 64, "eval_every": 10**6, "eval_episodes": 2}
SHORT |= {"buffer": "in_graph", "capacity": 1000, "batch_size": 8, "n_step": 1}
PLAIN = ["make_train_step.jit_compile = False", "MlpFeatures.fc_layer_params = (8,)"]


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def bits(count):
    return f"suite_gymnasium.load.gym_kwargs = {{'bits': {count}}}"


def test_hindsight_learns_to_flip_bits_that_chance_would_not(tmp_path):
    experiment = per.load_config(
        "bit_flip_her", [bits(10)], steps=16_000, eval_every=4000, capacity=100_000
    )
    solved = [lambda _, record: record["eval_is_success"] >= 0.8]
    with per.train(experiment, tmp_path, solved, verbose=False) as run:
        record = run.metrics[-1]
    assert record["eval_is_success"] >= 0.8
    assert record["replay"]["size"] > 4.8 * record["env_steps"]


def test_fetch_reach_is_relabelled_with_its_own_reward(tmp_path):
    settings = SHORT | {"steps": 100, "initial_steps": 100, "num_envs": 1, "eval_max_steps": 50}
    with per.train(per.load_config("fetch_reach_her", **settings), tmp_path) as run:
        items = run.replay.gather_all()
    goals = items.observation["achieved_goal"][:, 1] - items.observation["desired_goal"][:, 0]
    np.testing.assert_array_equal(items.reward[:, 0], -1.0 * (np.linalg.norm(goals, axis=1) > 0.05))
    assert len(goals) == 99 + 50 * 4
    assert np.mean(items.reward[:, 0] == 0) > 0.05


@pytest.mark.reverb
def test_a_learner_counts_the_steps_of_remote_actors_with_hindsight(tmp_path):
    settings = SHORT | {"buffer": "reverb", "capacity": 10_000, "actor_lead": 64, "sync_every": 32}
    experiment = per.load_config("bit_flip_her", [*PLAIN, bits(4)], **settings)
    port, done = portpicker.pick_unused_port(), threading.Event()
    servers = [f"localhost:{port}"]
    threads = [
        threading.Thread(target=server.serve, args=(experiment, tmp_path / "s", port, done.is_set)),
        threading.Thread(target=actor.collect, args=(experiment, servers)),
    ]
    threads[0].start()
    try:
        while not (tmp_path / "s/config.gin").exists():
            assert threads[0].is_alive()
            time.sleep(0.1)
        threads[1].start()
        with per.train(experiment, tmp_path / "learner", server_address=servers) as run:
            threads[1].join(60)
            (record,) = run.metrics
            assert 5 * record["env_steps"] <= run.replay.counts().inserts < 5 * 600
    finally:
        done.set()
        threads[0].join(60)
    assert record["train_steps"] > 0


def test_a_recorded_policy_is_a_share_a_prefill_or_all_that_a_run_has(cli, tmp_path):
    first = per.load_config("cartpole_per", PLAIN, **SHORT | {"steps": 32})
    per.train(first, "first").close()
    record = "record", "--root_dir=first", "--dataset=pole/mine-v0", "--episodes=3", "--seed=7"
    code, output = cli(*record)
    assert (code, "3 episodes" in output) == (0, True), output
    assert "already exists" in cli(*record)[1]
    dataset = minari.load_dataset("pole/mine-v0")
    returns = [
        tasks.play(dataset.recover_environment(), per.load_policy("first"), 7 + i) for i in range(3)
    ]
    assert [episode.rewards.sum() for episode in dataset] == returns
    count = dataset.total_steps

    def run(name, **settings):
        experiment = dataclasses.replace(first, dataset="pole/mine-v0", **{"steps": 192} | settings)
        return per.train(experiment, name)

    with run("offline", dataset_use="offline", normalize_observations=True) as offline:
        assert (offline.train_steps, offline.replay.num_frames()) == (32, count)
        assert normalizer.find(offline.agent)._moments[0].variables[0].numpy()[0] > count - 1
    # It goes on online, in a larger buffer.
    more = {"steps": 256, "capacity": 2000, "normalize_observations": True}
    with run("offline", dataset_use="prefill", **more) as online:
        assert (online.train_steps, online.replay.capacity) == (48, 2000)
        assert count + 50 < online.replay.num_frames() <= count + 72

    settings = {"capacity": 20, "dataset_share": per.LinearSchedule(0.5, 0.25, 16)}
    run("share", **settings).close()
    experiment = dataclasses.replace(first, dataset="pole/mine-v0", **settings)
    with per.experiments.loop.Trainer(experiment, "share") as trainer:
        stats = trainer._dataset.protected.stats()
        assert (stats["size"], stats["batches"], trainer.replay.num_frames()) == (count, 32, 20)
    with pytest.raises(ValueError, match="dataset_use must stay 'share'"):
        run("share", capacity=20, dataset_use="prefill")

    for settings, message in [
        ({"env": "Acrobot-v1"}, "observation space Box.*differs from the environment's"),
        ({"dataset_use": "offline", "capacity": 5}, "Raise Experiment.capacity"),
    ]:
        with pytest.raises(ValueError, match=message):
            run("refused", **settings)
    with pytest.raises(ValueError, match="no Minari dataset 'none-v0'"):
        cli("train", "--dataset=none-v0", "--root_dir=refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_with_nested_float64_and_shifted_spaces(any_buffer):
    spaces = gymnasium.spaces
    observations = spaces.Dict(
        at=spaces.Box(0, 9, (1,), np.float64), card=spaces.Discrete(3, start=5)
    )
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"at": first + np.arange(3.0)[:, None], "card": np.array([5, 6, 7])},
            actions=np.array([-1, 0]),
            rewards=[1.0, 2.0],
            terminations=[False, first == 0],
            truncations=[False, False],
        )
        for first in (0, 4)
    ]
    actions = spaces.Discrete(2, start=-1)
    dataset = minari.create_dataset_from_buffers(
        "nested-v0", episodes, observation_space=observations, action_space=actions
    )
    spec = per.environments.spaces.Converter(observations, "observation").spec
    replay = any_buffer(SPEC._replace(observation=spec))
    per.add_minari_dataset(replay, "nested-v0")
    items, _ = contents(replay, lambda items: items.observation["at"][:, 0, 0])
    assert items.observation["at"][..., 0].tolist() == [[0, 1], [1, 2], [4, 5], [5, 6]]
    assert items.observation["card"].tolist() == [[0, 1], [1, 2]] * 2
    assert (items.action[:, 0].tolist(), items.discount[:, 0].tolist()) == (
        [0, 1] * 2,
        [1, 0, 1, 1],
    )
    with pytest.raises(ValueError, match="observation space"):
        per.add_minari_dataset(any_buffer(), dataset)
    episodes[1].observations["card"][1] = 8
    wrong = minari.create_dataset_from_buffers(
        "wrong-v0", episodes, observation_space=observations, action_space=actions
    )
    with pytest.raises(ValueError, match=r"episode 1 .* observation/card is \[5 8 7\], outside"):
        per.add_minari_dataset(replay, wrong)
