"""What a user gets without a setting: agents that learn, in any units."""

import functools

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tf_agents.policies import PolicySaver

import per_tfagents as per
from per_tfagents.agents.factories import normalizer
from tests.support.factories import ACTOR_CRITICS, FACTORIES, make_agent

BY_NAME = {"ids": lambda factory: factory.__name__}


class Aim(gymnasium.Env):
    """Shows three numbers in [-1, 1], of which each counts, and pays for acting on them.

    `units` gives a scale and a shift for each number and each action. The best return is 0.
    """

    def __init__(self, is_continuous, units):
        (self.scale, self.reach), (self.shift, self.middle) = (np.split(x, [3]) for x in units)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        low, high = np.float32([self.middle - self.reach, self.middle + self.reach])
        self.action_space = spaces.Box(low, high) if is_continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 3)
        return np.float32(self.state * self.scale + self.shift), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Discrete):
            miss = self.state.max() - self.state[action]
        else:
            wanted = (self.state[:2] - self.state[2]) / 3
            miss = np.abs((action - self.middle) / self.reach - wanted).sum()
        return self.reset()[0], -10 * miss, True, False, {}


@pytest.mark.parametrize("factory", FACTORIES, **BY_NAME)
def test_scaling_and_shifting_observations_and_actions_leaves_learning_about_the_same(
    factory, tmp_path
):
    """Random actions score about -5 if they are discrete, and -11 if they are continuous."""
    random = np.random.default_rng(FACTORIES.index(factory))
    scales = 10 ** random.permutation([-6, -2, 0.5, 3, 6]) * random.uniform(1, 3, 5)
    returns = []
    for units in ((np.ones(5), np.zeros(5)), (scales, scales * random.uniform(-100, 100, 5))):
        env = functools.partial(Aim, factory in ACTOR_CRITICS, units)
        settings = {"steps": 3000, "eval_every": 3000, "eval_episodes": 50}
        experiment = per.Experiment(env, agent=factory, **settings)
        with per.train(experiment, tmp_path / str(len(returns))) as run:
            returns.append(run.metrics[-1]["eval_return"])
    assert min(returns) > -1.5, returns
    assert returns[1] == pytest.approx(returns[0], abs=0.5)


def test_the_default_for_continuous_actions_ignores_the_units_of_reward(tmp_path):
    def returned(factor):
        aim = functools.partial(Aim, True, (np.ones(5), np.zeros(5)))
        experiment = per.Experiment(
            lambda: gymnasium.wrappers.TransformReward(aim(), lambda reward: reward * factor),
            steps=1000,
            initial_steps=100,
            batch_size=32,
            eval_episodes=50,
        )
        with per.train(experiment, tmp_path / str(factor)) as run:
            return run.metrics[-1]["eval_return"] / factor

    assert -2 < returned(1e-6) == pytest.approx(returned(1e6), abs=0.3)


def test_the_default_experiment_learns_acrobot_while_beta_rises_over_the_run(tmp_path):
    experiment = per.Experiment(
        env="Acrobot-v1", eval_every=2500, eval_episodes=3, target_return=-300
    )
    with per.train(experiment, tmp_path) as run:
        assert isinstance(run.replay, per.PrioritizedTFReplayBuffer)
    last = run.metrics[-1]
    assert last["eval_return"] >= -300  # Without a lagging target it stays at -500.
    progress = (last["env_steps"] - 1000) / 99_000
    assert last["replay"]["beta"] == pytest.approx(0.4 + 0.6 * progress, abs=0.005)


def test_the_config_of_make_train_reaches_its_target(tmp_path):
    with per.train(per.load_config("cartpole_per", steps=50_000), tmp_path) as run:
        assert run.metrics[-1]["eval_return"] >= 475


def start_of(agent, batch_size):
    zeros = lambda spec: tf.zeros([batch_size, *spec.shape], spec.dtype)  # noqa: E731
    return tf.nest.map_structure(zeros, agent.time_step_spec)


@pytest.mark.parametrize("factory", ACTOR_CRITICS, **BY_NAME)
@pytest.mark.parametrize(
    "box",
    [
        spaces.Box(-3, 5, ()),
        spaces.Box(0, 5000, (2, 3), np.float64),
        spaces.Box(np.float32([-1, 7]), np.float32([1, 7])),
    ],
    ids=["scalar", "matrix", "fixed entry"],
)
def test_any_box_trains_and_each_environment_explores_on_its_own(factory, box):
    agent = make_agent(factory, spaces.Box(-1, 1, (2,)), box, fc_layer_params=(4,))
    policy = agent.collect_policy
    actions = policy.action(start_of(agent, 8), policy.get_initial_state(8)).action.numpy()
    assert all(box.contains(np.asarray(action)) for action in actions)
    assert len(np.unique(actions, axis=0)) == 8
    greedy = per.adapter_for(agent).greedy_policy(agent).action(start_of(agent, 1)).action
    assert box.contains(np.asarray(greedy[0]))
    ones = lambda spec: tf.ones((4, 2, *spec.shape), spec.dtype)  # noqa: E731
    assert np.isfinite(agent.train(tf.nest.map_structure(ones, agent.collect_data_spec)).loss)


@pytest.mark.parametrize("factory", [per.sac_agent, per.td3_agent], **BY_NAME)
def test_the_stock_saver_exports_a_policy_in_the_environments_units(factory, tmp_path):
    agent = make_agent(factory, spaces.Box(-1, 1, (2,)), spaces.Box(10, 20, (2,)))
    PolicySaver(agent.policy).save(str(tmp_path))
    saved = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(
        saved.distribution(start_of(agent, 1)).action.mode(), [[15, 15]], atol=0.01
    )


@pytest.mark.parametrize(
    ("factory", "options", "bindings", "expected"),
    [
        (per.dqn_agent, {}, [], (100, 1)),
        (per.c51_agent, {}, [], (100, 1)),
        (per.dqn_agent, {"target_update_tau": 0.5}, [], (1, 0.5)),
        (
            per.dqn_agent,
            {"double": False},
            ["DdqnAgent.{}tau = 0.5", "DqnAgent.{}tau = 1"],
            (1, 0.5),
        ),
        (per.sac_agent, {"target_update_period": 1}, [], (1, 0.005)),
        (per.td3_agent, {}, ["Td3Agent.{}tau = 0.5"], (2, 0.5)),
    ],
)
def test_the_target_updates(factory, options, bindings, expected):
    gin.parse_config([binding.format("target_update_") for binding in bindings])
    box = spaces.Box(-1, 1, (2,))
    agent = make_agent(factory, box, box if factory in ACTOR_CRITICS else None, **options)
    target, source = (
        getattr(
            agent, f"{part}_critic_network_1" if factory in ACTOR_CRITICS else f"{part}_q_network"
        )
        for part in ("_target", "")
    )
    source, target = source.variables[0], target.variables[0]
    source.assign(target + 1)
    for calls in range(1, 101):  # noqa: B007
        agent._update_target()
        if (gap := float(tf.reduce_mean(source - target))) < 0.9999:
            break
    assert (calls, 1 - gap) == pytest.approx(expected, abs=1e-4)


def test_an_entry_that_never_varied_counts_as_0():
    statistics = normalizer.Normalizer(tf.TensorSpec([3]), None, [0], {}, rescale=True)
    statistics.update(np.float32([[0, 9.81, 1e-9], [0, 9.81, 3e-9]]))
    scaled = statistics.normalize(0, tf.constant([[1e-9, 9.8101, 4e-9]]))
    np.testing.assert_allclose(scaled, [[0, 0, 2]], rtol=1e-4)


@pytest.mark.parametrize("factory", ACTOR_CRITICS, **BY_NAME)
def test_unbounded_actions_are_refused(factory):
    with pytest.raises(ValueError, match="needs actions with finite bounds"):
        make_agent(factory, spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (1,)))


class Codes(gymnasium.Env):
    """An image that is declared up to 255, as MiniGrid's is, and has a 1 or a 2 in one place."""

    observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, pay=(0, 1)):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = np.ones((7, 7, 3), np.uint8)
        self.image[3, 3, 0] += self.np_random.integers(2, dtype=np.uint8)
        return self.image, {}

    def step(self, action):
        reward = self.pay[int(action == self.image[3, 3, 0] - 1)]
        return self.reset()[0], reward, True, False, {}


def test_c51_learns_from_small_codes_in_an_image_with_returns_far_outside_the_usual(tmp_path):
    """On a support of [-10, 10], both returns would count as 10."""
    env = functools.partial(Codes, pay=(300, 400))
    settings = {"steps": 1600, "initial_steps": 200, "batch_size": 16, "eval_episodes": 20}
    with per.train(per.Experiment(env, agent=per.c51_agent, **settings), tmp_path) as run:
        assert run.metrics[-1]["eval_return"] == 400
    with per.load_run(tmp_path, run.experiment) as loaded:
        np.testing.assert_array_equal(loaded.agent._support, run.agent._support)


class NoisyCodes(Codes):
    def reset(self, **options):
        image, info = super().reset(**options)
        self.image = self.np_random.integers(0, 2, image.shape, np.uint8)
        self.image[3, 3, 0] = 2 * self.np_random.integers(2)
        return self.image, info

    def step(self, action):
        reward = float(2 * action == self.image[3, 3, 0])
        return self.reset()[0], reward, True, False, {}


def test_channels_of_noise_are_not_raised_to_the_size_of_an_images_signal(tmp_path):
    settings = {"steps": 250, "initial_steps": 32, "batch_size": 32, "eval_episodes": 200}
    with per.train(per.load_config("ddqn", env=NoisyCodes, **settings), tmp_path) as run:
        assert run.metrics[-1]["eval_return"] > 0.89
