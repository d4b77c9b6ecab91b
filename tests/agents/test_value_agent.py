"""`ValueAgent` against NumPy, one item and one atom at a time."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special
from tf_agents.trajectories import Trajectory, time_step

import per_tfagents as per
from per_tfagents.agents.joint_actions import JointActions
from per_tfagents.agents.value.network import Linear, Noise
from per_tfagents.environments.spaces import Converter
from tests.support.factories import make_agent

B, N, ACTIONS, GAMMA, TAU = 12, 3, 4, 0.9, 0.03
SEEN = spaces.Dict({"x": spaces.Box(-1, 1, (3,)), "mask": spaces.MultiBinary(ACTIONS)})


def build(action_space=None, **options):
    specs = (
        Converter(SEEN, "observation").spec,
        Converter(action_space or spaces.Discrete(ACTIONS), "action").spec,
    )
    splitter = None if action_space else lambda seen: (seen["x"], seen["mask"])
    torso = per.MlpFeatures(tf.TensorSpec([3]) if splitter else specs[0], (8,), seed=0)
    options = {"n_step_update": N, "gamma": GAMMA, "seed": 0} | options
    return per.ValueAgent(
        time_step.time_step_spec(specs[0]),
        specs[1],
        torso,
        tf.keras.optimizers.Adam(0.01),
        observation_and_action_constraint_splitter=splitter,
        **options,
    )


def batch(scale=1.0):
    """Has items that terminate, are padded after a time limit, or start on a boundary."""
    random = np.random.default_rng(0)
    mask = (random.random((B, N + 1, ACTIONS)) < 0.6).astype(np.int32)
    action = random.integers(ACTIONS, size=(B, N + 1))
    np.put_along_axis(mask, action[..., None], 1, 2)
    reward, discount = random.normal(size=(B, N + 1)) * scale, np.ones((B, N + 1))
    discount[0, 0] = discount[1, 1] = mask[1, -1] = 0
    reward[2, 1:], discount[2, 1:] = 0, 1 / GAMMA
    step_type = np.ones((B, N + 1), np.int32)
    step_type[3, 0] = 2
    seen = {"x": np.float32(random.uniform(-1, 1, (B, N + 1, 3))), "mask": mask}
    fields = step_type, seen, action, (), step_type, np.float32(reward), np.float32(discount)
    return tf.nest.map_structure(tf.constant, Trajectory(*fields))


def oracle(agent, items, head, munchausen, double):
    """Returns each item's loss and error."""
    items = tf.nest.map_structure(np.asarray, items)
    sizes = np.abs(items.reward[:, :N])
    unit, support = (sizes**2).sum() / sizes.sum(), np.linspace(-2, 2, 5)

    def distributions(network, item, step):
        outputs = np.float64(network(network.features(items.observation["x"][item, step][None]))[0])
        if head == "categorical":
            return np.tile(support, (ACTIONS, 1)), special.softmax(outputs, 1)
        return outputs, np.full(outputs.shape, 1 / outputs.shape[1])

    def log_policy(network, item, step):
        values = np.prod(distributions(network, item, step), 0).sum(1)
        allowed = items.observation["mask"][item, step]
        values = np.where(allowed, values, -np.inf) if allowed.any() else values
        return special.log_softmax(values / TAU)

    for item in range(B):
        total, factor, action = 0.0, 1.0, items.action[item, 0]
        for step in range(N):
            total += factor * items.reward[item, step] / unit
            factor *= GAMMA * items.discount[item, step]
        logs = log_policy(agent._network if double else agent._target, item, N)
        policy, entropy = np.eye(ACTIONS)[logs.argmax()], 0
        if munchausen:
            policy, entropy = np.exp(logs), special.entr(np.exp(logs)).sum()
            total += 0.9 * np.clip(TAU * log_policy(agent._target, item, 0)[action], -1, 0)
        atoms, masses = (policy @ each for each in distributions(agent._target, item, N))
        returns = total + factor * (atoms + TAU * entropy)
        own, chances = (each[action] for each in distributions(agent._network, item, 0))
        error = returns @ masses - own @ chances
        if head == "scalar":
            loss = error**2 / 2
        elif head == "quantile":
            pairs = itertools.product(enumerate(own), returns)
            loss = sum(
                abs((i + 0.5) / len(own) - (y < x)) * special.huber(1, y - x) for (i, x), y in pairs
            ) / len(returns)
        else:
            target = np.zeros(6)
            for place, mass in zip(np.clip(returns, -2, 2) + 2, masses, strict=True):
                target[int(place) : int(place) + 2] += mass * np.array([1 - place % 1, place % 1])
            loss = error = special.rel_entr(target[:5], chances).sum()
        yield (0, 0) if items.step_type[item, 0] == 2 else (loss, error)


@pytest.mark.parametrize("head", ["scalar", "quantile", "categorical"])
@pytest.mark.parametrize(("munchausen", "double"), [*itertools.product([False, True], repeat=2)])
def test_losses_and_errors_match_the_oracle(head, munchausen, double):
    options = {} if head == "scalar" else {"atoms": 5, "support": (-2, 2), "fit_support": False}
    agent = build(head=head, munchausen=munchausen, double=double, dueling=True, **options)
    random = np.random.default_rng(1)
    for variable in agent._target.weights():  # The gaps between actions must be near tau.
        variable.assign(variable * 0.5 + random.normal(0, 0.05, variable.shape))
    items, weights = batch(scale=7), np.float32(random.random(B))
    losses, errors = np.transpose([*oracle(agent, items, head, munchausen, double)])
    forward = per.adapter_for(agent).td_errors(agent, items)
    result = agent.train(items, weights=tf.constant(weights))
    for found in (forward, result.extra.td_error):
        np.testing.assert_allclose(found, errors, atol=2e-5)
    np.testing.assert_allclose(result.extra.td_loss, losses, atol=2e-5)
    assert float(result.loss) == pytest.approx(np.mean(weights * losses), rel=1e-4)


@pytest.mark.parametrize("head", ["scalar", "quantile", "categorical"])
def test_the_rewards_units_change_nothing_but_those_of_the_values(head):
    values = []
    for scale in (1, 1e-6, 1e6):
        agent, items = build(head=head, target_update_period=2), batch(scale)
        for _ in range(5):
            agent.train(items)
        values.append(agent.q_values(tf.nest.map_structure(lambda x: x[:, 0], items.observation)))
        np.testing.assert_allclose(values[-1] / scale, values[0], atol=1e-3)


@pytest.mark.parametrize(("period", "tau"), [(3, 1.0), (2, 0.25)])
def test_the_target_network_follows_at_its_period(period, tau):
    agent = build(target_update_period=period, target_update_tau=tau)
    source, target = agent._network.weights()[0], agent._target.weights()[0]
    expected = source.numpy()
    for step in range(1, 7):
        agent.train(batch())
        expected = expected + (step % period == 0) * tau * (source.numpy() - expected)
        np.testing.assert_allclose(target, expected, atol=1e-6)


def test_entropy_never_makes_it_pay_to_avoid_a_goal():
    """With all values at 0 and no reward, the error is what one more step of life pays."""
    agent = build(spaces.Discrete(64), gamma=0.999, n_step_update=1)
    items = tf.nest.map_structure(lambda x: tf.ones_like(x[:1, :2]), batch())
    items = items._replace(reward=0 * items.reward)
    for variable in (*agent._network.weights(), *agent._target.weights()):
        variable.assign(0 * variable)
    bonus = float(agent.loss(items).extra.td_error[0])
    assert 0 < bonus / (1 - 0.999) < 0.31


def test_a_support_widens_to_hold_the_returns():
    agent, items = build(head="categorical", scale_rewards=False), batch(scale=100)
    for _ in range(20):
        agent.train(items)
    assert np.ptp(agent._head._atoms) > 200


def first_steps(agent, count, mask=(1, 1, 0, 1)):
    step = tf.nest.map_structure(
        lambda s: tf.ones([count, *s.shape], s.dtype), agent.time_step_spec
    )
    return step._replace(observation=step.observation | {"mask": tf.constant([mask] * count)})


def test_noise_follows_the_seed_and_the_step_under_xla_and_is_off_in_the_greedy_policy():
    agent, twin = (build(noisy=True, epsilon_greedy=0.0) for _ in range(2))
    loss = tf.function(lambda agent: agent.loss(batch()).loss, jit_compile=True, autograph=False)
    first = float(loss(agent))
    assert first == float(loss(agent)) == float(loss(twin))
    twin._seed += 1
    assert float(loss.python_function(twin)) != float(loss.python_function(agent))
    agent.train_step_counter.assign_add(1)
    assert float(loss(agent)) != first
    step = first_steps(agent, 500)
    best = np.argmax(agent.q_values(step.observation)[0] - [0, 0, np.inf, 0])
    assert set(agent.policy.action(step).action.numpy()) == {best}
    assert {best} < set(agent.collect_policy.action(step).action.numpy()) <= {0, 1, 3}


def test_a_noisy_layer_has_the_variance_of_factorized_noise():
    layer, inputs = Linear(4, 1, True, True, np.random.default_rng(0)), tf.fill([50_000, 4], 2.0)
    noisy = layer(inputs, Noise(tf.constant([0, 0], tf.int64), for_each_row=True))
    square = np.sqrt(2 / np.pi)  # The mean of |z|.
    expected = 0.25**2 * (4 * 2.0**2 * square + 1) * square
    assert np.mean((noisy - layer(inputs, None)) ** 2) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("longest", [1, 20])
def test_epsilon_is_the_share_of_random_actions_however_long_they_are_held(longest):
    tf.random.set_seed(0)
    agent = build(epsilon_greedy=0.3, longest_repeat=longest)
    step, state = first_steps(agent, 2000), agent.collect_policy.get_initial_state(2000)
    act, actions = tf.function(agent.collect_policy.action), []
    for _ in range(60):
        action, state, _ = act(step, state)
        actions.append(action)
    actions, best = np.array(actions[30:]), int(agent.policy.action(step).action[0])
    assert not (actions == 2).any()
    assert np.mean(actions != best) == pytest.approx(0.3 * 2 / 3, abs=0.02)
    stays = np.mean(actions[1:][actions[:-1] != best] == actions[:-1][actions[:-1] != best])
    assert stays == pytest.approx(0.1 if longest == 1 else 0.73, abs=0.04)
    if longest > 1:  # Neither a new episode nor a mask lets an action be held.
        held = tf.constant([[3, 9]] * 2000, tf.int64)
        assert 3 not in act(first_steps(agent, 2000, (1, 1, 1, 0)), held).action
        anew = act(
            step._replace(step_type=step.step_type * 0), tf.constant([[2, 9]] * 2000, tf.int64)
        )
        assert np.mean(anew.state[:, 1] == 8) < 0.05


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [1, 4]]),
        spaces.MultiBinary(3),
        spaces.Dict({"a": spaces.Discrete(3), "b": spaces.MultiBinary(2)}),
    ],
)
def test_each_combination_of_actions_has_one_index(space):
    joint = JointActions(build(space).action_spec)
    actions = joint.actions(tf.range(joint.count, dtype=tf.int64))
    rows = np.hstack([np.reshape(x, (joint.count, -1)) for x in tf.nest.flatten(actions)])
    sizes = np.hstack(
        [np.broadcast_to(s.maximum + 1, s.shape).ravel() for s in tf.nest.flatten(joint._spec)]
    )
    assert rows.tolist() == [list(each) for each in np.ndindex(*sizes)]
    assert joint.index(actions).numpy().tolist() == list(range(joint.count))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_space": spaces.MultiBinary(200)}, "more than 4,096 combinations"),
        ({"action_space": spaces.Box(0, 1, (1,))}, "needs discrete actions"),
        ({"head": "c51"}, "head must be one of"),
        ({"atoms": 5}, "scalar head has no atoms"),
        ({"head": "categorical", "support": (1, 1)}, "support must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


@pytest.mark.parametrize("factory", [per.sac_agent, per.td3_agent, per.ddpg_agent])
def test_an_actor_critic_has_n_step_targets_in_the_rewards_own_unit(factory):
    box = spaces.Box(-1, 1, (3,))
    make = functools.partial(factory, fc_layer_params=(4,), scale_rewards=True)
    agent = make_agent(make, box, spaces.Box(0, 4, (1,)), gamma=GAMMA, n_step=N)
    items = batch(scale=50)
    items = items._replace(observation=items.observation["x"], action=tf.fill([B, N + 1, 1], 3.0))
    agent.train(items)
    start, step, end = agent._as_transition(items)
    rewards, discounts = items.reward.numpy()[:, :N], GAMMA * items.discount.numpy()[:, :N]
    before = np.hstack([np.ones((B, 1)), np.cumprod(discounts, 1)])
    unit = (rewards**2).sum() / np.abs(rewards).sum()
    assert float(agent.reward_unit()) == pytest.approx(unit)
    np.testing.assert_allclose(end.reward, (rewards * before[:, :N]).sum(1) / unit, atol=1e-5)
    np.testing.assert_allclose(GAMMA * end.discount, before[:, N], rtol=1e-5)
    np.testing.assert_array_equal(start.observation, items.observation[:, 0])
    np.testing.assert_array_equal(end.observation, items.observation[:, N])
    np.testing.assert_allclose(step.action, 0.5)
