import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tf_agents.environments import tf_py_environment, utils, wrappers
from tf_agents.trajectories import time_step

import per_tfagents as per
from tests import tasks

load = per.suite_gymnasium.load
EVERY_SPACE = spaces.Dict(
    box=spaces.Box(-np.inf, np.inf, (2,), np.float64),
    image=spaces.Box(0, 255, (2, 2), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(4)]),
    several=spaces.MultiDiscrete([2, 5], start=[1, 1]),
)


class Echo(gymnasium.Env):
    """Observes its own action, which has to be a member of the space."""

    def __init__(self, space=EVERY_SPACE):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}


gymnasium.register("Echo-v0", Echo, max_episode_steps=3, disable_env_checker=True)


def play(env, action=0):
    steps = [env.reset()]
    while not steps[-1].is_last():
        steps.append(env.step(action))
    return steps


def test_termination_gives_discount_0_and_truncation_keeps_1():
    assert play(load("CartPole-v1"))[-1].discount == 0
    env = load("CartPole-v1", max_episode_steps=3)
    assert [step.discount for step in play(env)] == [1] * 4
    assert env.step(0).is_first()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_every_space_goes_both_ways(batch_size):
    env = load("tests.test_environments:Echo-v0", batch_size=batch_size)
    action = env.reset().observation
    assert action["box"].dtype == np.float32
    tf.nest.map_structure(np.testing.assert_array_equal, env.step(action).observation, action)
    assert env.action_spec()["pair"][0].minimum == 0
    spec = env.observation_spec()
    assert spec["several"].maximum.tolist() == [1, 4]


def test_specs_hold_for_tf_agents():
    utils.validate_py_environment(load("Pendulum-v1", max_episode_steps=5), episodes=2)
    env = tf_py_environment.TFPyEnvironment(load("CartPole-v1", batch_size=3))
    env.reset()
    assert env.step(tf.zeros(3, tf.int64)).observation.shape == (3, 4)


def test_seeds_repeat_and_differ_between_episodes_and_environments():
    def starts(seed):
        env = load("CartPole-v1", seed=seed, batch_size=2)
        return np.concatenate([env.reset().observation[:, 0] for _ in range(2)]).tolist()

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 8


@pytest.mark.parametrize("env_wrappers", [(), (wrappers.RunStats,)])
def test_each_environment_of_a_batch_has_its_own_boundary_step(env_wrappers):
    env = load("CartPole-v1", seed=0, batch_size=2, env_wrappers=env_wrappers)
    env.reset()
    types = np.array([env.step(np.array([0, t % 2])).step_type for t in range(13)])
    end = types[:, 0].tolist().index(2)
    assert types[end + 1].tolist() == [0, 1]


def test_rendering():
    env = load("CartPole-v1", render_mode="rgb_array")
    env.reset()
    assert env.render().shape == (400, 600, 3)
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        load("CartPole-v1").render()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("MinAtar/Breakout-v1", (10, 10, 4)),
        ("bsuite/DeepSea-v0", (10, 10)),
        ("AdroitHandDoor-v1", (39,)),
    ],
)
def test_optional_families(name, shape):
    env = load(name, seed=0)
    assert play(env, np.zeros(env.action_spec().shape, int))[-1].observation.shape == shape


def test_bad_environments_are_named():
    for name in ("CartPol-v1", "no_such_module:Thing-v0"):
        with pytest.raises(ValueError, match=f"Unknown environment '{name}'"):
            load(name)
    with pytest.raises(ValueError, match="Text"):
        per.GymnasiumWrapper(Echo(spaces.Text(3)))


def test_a_time_limit_counts_the_agents_steps():
    repeat = [lambda env: gymnasium.wrappers.MaxAndSkipObservation(env, 4)]
    for limit, actions in ((20, 20), (60, 60), (None, 50)):  # The registered limit is 200 frames.
        env = load("Pendulum-v1", max_episode_steps=limit, gym_env_wrappers=repeat)
        steps = play(env, np.float32([0]))
        assert (len(steps) - 1, steps[-1].discount) == (actions, 1)


@pytest.mark.parametrize("game", ["Asterix", "Breakout"])
def test_a_seeded_minatar_episode_does_not_depend_on_the_one_before(game):
    def opening(env, seed):
        env.seed(seed)
        return [env.reset().observation, *(env.step(t % 3).observation for t in range(30))]

    used = load(f"MinAtar/{game}-v1", gym_kwargs={"sticky_action_prob": 0.5})
    for seed in range(8):
        new = load(f"MinAtar/{game}-v1", gym_kwargs={"sticky_action_prob": 0.5})
        np.testing.assert_array_equal(opening(used, seed), opening(new, seed))


def test_float32_actions_stay_inside_a_float64_space():
    box = spaces.Box(np.array([-0.1, 0.7, 0.3]), np.array([0.1, 0.9, 0.3]), dtype=np.float64)
    env = per.GymnasiumWrapper(Echo(spaces.Dict(push=box)))
    spec = env.action_spec()["push"]
    assert (spec.minimum >= box.low)[:2].all()
    assert (spec.maximum <= box.high)[:2].all()
    env.reset()
    for action in (spec.minimum, spec.maximum, np.float32(box.low), np.float32(box.high)):
        observation = env.step({"push": action}).observation["push"]
        assert env.observation_spec()["push"].check_array(observation)


class Shows(gymnasium.Env):
    """Returns a given observation and reward at each step."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observation, reward=0.0):
        self.observation_space, self._outcome = space, (observation, reward)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return *self._outcome, False, False, {}


def shown(*arguments):
    env = load(lambda: Shows(*arguments), batch_size=2)
    env.reset()
    return env.step([0, 0])


BYTES = spaces.Box(0, 9, (2,), np.uint8)
GOOD = EVERY_SPACE.sample()


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (EVERY_SPACE, GOOD | {"box": np.zeros(3)}, r"observation/box has shape \(3,\), not \(2,\)"),
        (EVERY_SPACE, {"box": GOOD["box"]}, "it has no 'image'"),
        (EVERY_SPACE, GOOD | {"box": [0, np.nan]}, "observation/box has nan"),
        (EVERY_SPACE, GOOD | {"box": [0, -np.inf]}, "observation/box has -inf"),
        (EVERY_SPACE, GOOD | {"several": [0, 1]}, r"observation/several is \[0 1\], outside"),
        (EVERY_SPACE, GOOD | {"pair": (2, [0] * 4)}, "observation/pair/0 is 2, outside -1 to 1"),
        (spaces.Discrete(4), 7, "observation is 7, outside 0 to 3"),
        (spaces.MultiBinary(2), [0, 2], r"observation is \[0 2\], outside 0 to 1"),
        (spaces.Discrete(4), 1.5, "observation has 1.5, which int64 cannot hold"),
        (BYTES, np.float32([1, 0.5]), "observation has 0.5, which uint8 cannot hold"),
        (BYTES, [1, 300], "observation has 300, which uint8 cannot hold"),
        (BYTES, [np.nan, 1], "observation has nan, which uint8 cannot hold"),
    ],
)
def test_an_observation_that_does_not_fit_its_space_is_named(space, observation, cause):
    with pytest.raises(ValueError, match=f"Shows returned a step that does not fit: .*{cause}"):
        shown(space, observation)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 1, (3,)), [-5, 2.0**100, 0]),
        (BYTES, [1.0, 255.0]),
        (spaces.Box(0, 9, (1,), np.uint32), [2**32 - 1]),
        (spaces.Discrete(4), np.float32(3)),
    ],
)
def test_an_observation_that_can_be_stored_as_it_is_passes(space, observation):
    step = shown(space, observation, np.float32([2]))
    assert (step.observation.tolist(), step.reward.tolist()) == ([observation] * 2, [2, 2])
    assert step.observation.dtype == space.dtype


@pytest.mark.parametrize("reward", [np.nan, -np.inf, None, [1, 2]])
def test_a_reward_must_be_one_finite_number(reward):
    with pytest.raises(ValueError, match="Shows returned a step that does not fit: reward has"):
        shown(spaces.Discrete(2), 0, reward)


class InPlace(gymnasium.Env):
    """Changes its action, and writes each observation over the last."""

    observation_space = action_space = spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(1, np.float32)
        return self.state, {}

    def step(self, action):
        action *= 2
        self.state += action
        return self.state, 0.0, False, False, {}


class PyInPlace(tasks.Walk):
    def action_spec(self):
        return self.observation_spec()

    def _reset(self):
        self._inner = InPlace()
        return time_step.restart(self._inner.reset()[0])

    def _step(self, action):
        return time_step.transition(self._inner.step(action)[0], 0.0)


@pytest.mark.parametrize("source", [InPlace, PyInPlace])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_no_array_is_shared_with_an_environment(source, batch_size):
    env, action = load(source, batch_size=batch_size), np.ones((1,) * (1 + bool(batch_size)), "f")
    steps = [env.reset(), env.step(action), env.step(action)]
    assert ([step.observation.item() for step in steps], action.item()) == ([0, 2, 4], 1)


def test_a_py_environment_is_checked_too():
    env = load(load(PyInPlace))  # What `load` returns can be copied.
    env.reset()
    with pytest.raises(ValueError, match=r"PyInPlace returned .* observation has nan"):
        env.step(np.float32([np.nan]))


def test_each_environment_of_a_batch_keeps_its_own_info():
    infos = iter([{"score": 0}, {"score": 0.9, "won": True}])

    def make():
        env, info = InPlace(), next(infos)
        env.reset = lambda seed: (np.zeros(1), info)
        return env

    env = load(make, batch_size=2)
    env.reset()
    assert env.get_info() == [{"score": 0}, {"score": 0.9, "won": True}]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("LunarLander-v3", lambda env: setattr(env, "gravity", -2.0)),
        ("Hopper-v5", lambda env: env.model.opt.gravity.fill(0)),
        ("ALE/Pong-v5", lambda env: setattr(env, "_frameskip", 1)),
    ],
    ids=["box2d", "mujoco", "atari"],
)
def test_an_instance_is_refused_if_a_copy_would_lose_its_changes(name, change):
    load(name).close()  # This registers it.
    with gymnasium.make(name) as env:
        load(env).close()
        change(env.unwrapped)
        with pytest.raises(ValueError, match=r"constructed anew.* Pass a function"):
            load(env)


def normalized():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (normalized, "use Experiment.normalize_observations"),
        (lambda: gymnasium.vector.SyncVectorEnv([normalized]), "running statistics"),
        (lambda: gymnasium.vector.AsyncVectorEnv([normalized]), "running statistics"),
        (
            lambda: gymnasium.wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1")),
            "with TransformReward",
        ),
        (lambda: Shows(spaces.Dict({1: BYTES}), {}), "keys that are text, and not 1"),
    ],
)
def test_a_run_refuses_what_no_saved_policy_could_play(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        per.train(per.Experiment(make, steps=8, num_envs=1, eval_episodes=1), tmp_path)


def test_odd_keys_and_dtypes_are_exported(tmp_path):
    space = spaces.Dict({"a b": spaces.Box(0, 9, (2,), np.uint32), "a_b": spaces.Discrete(2)})
    seen = space.sample()
    short = {"steps": 8, "eval_episodes": 1, "eval_max_steps": 2}
    per.train(per.Experiment(lambda: Shows(space, seen), **short), tmp_path).close()
    assert per.load_policy(tmp_path).act(seen) in (0, 1)


def test_a_limit_cannot_lift_the_one_that_a_function_built_in():
    with pytest.raises(ValueError, match="cannot lift the limit of 500"):
        per.suite_gymnasium.load(lambda: gymnasium.make("CartPole-v1"), max_episode_steps=1000)
