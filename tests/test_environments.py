import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tf_agents.environments import tf_py_environment, utils, wrappers

import per_tfagents as per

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
    ("name", "shape"), [("MinAtar/Breakout-v1", (10, 10, 4)), ("bsuite/DeepSea-v0", (10, 10))]
)
def test_optional_families(name, shape):
    assert play(load(name, seed=0))[-1].observation.shape == shape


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


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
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


def test_an_observation_that_does_not_fit_its_space_is_named():
    env = per.GymnasiumWrapper(Echo())
    good = EVERY_SPACE.sample()
    for observation, cause in (
        (good | {"box": np.zeros(3)}, r"observation/box has shape \(3,\), not \(2,\)"),
        ({"box": good["box"]}, "it has no 'image'"),
    ):
        env.gym.reset = lambda seed, observation=observation: (observation, {})
        with pytest.raises(ValueError, match=f"Echo returned an observation .*{cause}"):
            env.reset()


def test_a_limit_cannot_lift_the_one_that_a_function_built_in():
    with pytest.raises(ValueError, match="cannot lift the limit of 500"):
        per.suite_gymnasium.load(lambda: gymnasium.make("CartPole-v1"), max_episode_steps=1000)
