"""Runs with hindsight and with Minari datasets."""

import dataclasses
import threading
import time

import gymnasium
import minari
import numpy as np
import portpicker
import pytest
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.policies.random_py_policy import RandomPyPolicy

import per_tfagents as per
from per_tfagents.agents.factories import normalizer
from per_tfagents.experiments.distributed import actor, server
from per_tfagents.experiments.logged import reading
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


class Corridor(gymnasium.Env):
    """Six steps among the cells 3 to 6. A miss costs the goal's number, and a bump 10 more."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), gymnasium.spaces.Discrete(4, start=3))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = dict(
            zip(self.observation_space, self.np_random.integers(3, 7, 2), strict=True)
        )
        self._cost, self._steps, self._info = 10, 0, {}
        return self._seen, self._info

    def step(self, action):
        wanted = self._seen["achieved_goal"] + 2 * action - 1
        self._seen["achieved_goal"], self._steps = np.clip(wanted, 3, 6), self._steps + 1
        self._info["bumped"] = not 3 <= wanted <= 6
        reward = self.compute_reward(*self._seen.values(), self._info)
        return self._seen, reward, False, self._steps == 6, self._info

    def compute_reward(self, achieved, desired, info):
        return -desired * (achieved != desired) - self._cost * info["bumped"]

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError  # As that of Gymnasium-Robotics' GoalEnv does.


def assert_corridor_rewards(replay):
    items = replay.gather_all()
    cells, goals = (items.observation[key].numpy() + 3 for key in Corridor.observation_space)
    bumped, missed = cells[:, 0] == cells[:, 1], cells[:, 1] != goals[:, 0]
    np.testing.assert_array_equal(items.reward[:, 0], -goals[:, 0] * missed - 10 * bumped)
    assert (len(cells), bumped.any()) == (5 * 24, True)
    return items


def test_hindsight_gets_what_the_environment_gave_in_a_loop_of_ones_own(in_graph_buffer):
    env = per.suite_gymnasium.load(Corridor, seed=0)
    policy = RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=0)
    replay = in_graph_buffer(policy.collect_data_spec, capacity=200)
    observer = replay.observer(hindsight=per.hindsight_for(env))
    PyDriver(env, policy, [observer], max_episodes=4).run(env.reset())
    assert_corridor_rewards(replay)


def test_hindsight_gets_what_the_environment_gave_from_workers_and_datasets(tmp_path):
    settings = SHORT | {"env": Corridor, "hindsight": per.Hindsight(), "steps": 24, "num_envs": 1}
    experiment = per.load_config("ddqn", PLAIN, **settings, env_workers=1)
    with per.train(experiment, tmp_path / "run", verbose=False) as run:
        assert_corridor_rewards(run.replay)
    per.record_minari_dataset(tmp_path / "run", "corridor-v0", 4, experiment=experiment)
    settings |= {"dataset": "corridor-v0", "dataset_use": "offline"}
    experiment = per.load_config(
        "ddqn", [*PLAIN, "suite_gymnasium.load.discount = 0.5"], **settings
    )
    with per.train(experiment, tmp_path / "offline", verbose=False) as run:
        assert set(assert_corridor_rewards(run.replay).discount[:, 0].numpy()) == {0.5}


class OneGoal(Corridor):
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), gymnasium.spaces.Box(3, 6, ()))
    )

    def reset(self, **options):
        super().reset(**options)
        self._seen["desired_goal"] = 6
        return self._seen, self._info


def test_normalization_keeps_relabelled_goals_apart_when_the_real_one_is_fixed(tmp_path):
    experiment = per.Experiment(OneGoal, 48, hindsight=per.Hindsight(), eval_episodes=1)
    per.train(experiment, tmp_path, verbose=False).close()
    seen = [{"achieved_goal": 4, "desired_goal": goal} for goal in (3, 4, 5)]
    values = per.load_policy(tmp_path).q_values
    assert len({tuple(values(each)) for each in seen}) == 3


class Pixels(tasks.Everything):
    observation_space = gymnasium.spaces.Dict(
        frames=gymnasium.spaces.Box(0, 255, (36, 36, 4), np.uint8),
        grid=gymnasium.spaces.Box(0, 255, (7, 7, 3), np.uint8),
        bits=gymnasium.spaces.Box(0, 1, (5,), np.uint8),
    )


def test_recorded_pixels_are_exact(tmp_path):
    experiment = per.load_config("ddqn", PLAIN, **SHORT | {"env": Pixels, "steps": 1})
    per.train(experiment, tmp_path / "run", verbose=False).close()
    per.record_minari_dataset(tmp_path / "run", "pixels-v0", 1, seed=3, experiment=experiment)
    env = Pixels()
    seen = [env.reset(seed=3)[0], *(env.step(0)[0] for _ in range(3))]
    for key, frames in minari.load_dataset("pixels-v0")[0].observations.items():
        np.testing.assert_array_equal(frames, [each[key] for each in seen], strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_says_whether_it_is_of_the_same_task():
    make, clip = gymnasium.make, gymnasium.wrappers.ClipReward
    dataset = minari.create_dataset_from_buffers("swing-v0", [], env=make("Pendulum-v1", g=10))
    same = make("Pendulum-v1", max_episode_steps=5, render_mode="rgb_array")
    reading.require_same_task(dataset, gymnasium.wrappers.RecordEpisodeStatistics(same))
    for env, message in [
        (make("Acrobot-v1"), "it is of Pendulum-v1, not Acrobot-v1"),
        (make("Pendulum-v1", g=2), "it has g = 10, not 2"),
        (clip(same, -1, 1), r"reward wrappers = \[\], not .*ClipReward"),
    ]:
        with pytest.raises(ValueError, match=message):
            reading.require_same_task(dataset, env)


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
    assert len(goals) == 5 * 100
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
    with per.load_run("share") as loaded:
        assert loaded.replay.num_frames() == 20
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
    with pytest.raises(ValueError, match="another task: it has sutton_barto_reward = False"):
        run("refused", env=lambda: gymnasium.make("CartPole-v1", sutton_barto_reward=True))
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
