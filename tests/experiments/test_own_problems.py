"""Ordinary environments with every factory, and the policies that come out."""

import functools

import gin
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import per_tfagents as per
from per_tfagents.agents.factories import normalizer
from tests import tasks
from tests.support.factories import ACTOR_CRITICS, FACTORIES, make_agent
from tests.support.processes import Process

SHORT = {
    "buffer": "in_graph",
    "capacity": 2000,
    "steps": 96,
    "initial_steps": 32,
    "eval_every": 1000,
    "eval_episodes": 2,
    "batch_size": 32,
}
SMALL = functools.partial(per.MlpFeatures, fc_layer_params=(32,))
CARD_PLAYERS = {
    "dqn": functools.partial(per.dqn_agent, features=SMALL, dueling=True, learning_rate=0.01),
    "c51": functools.partial(
        per.c51_agent, fc_layer_params=(32,), dueling=True, learning_rate=0.01
    ),
    "bdqn": functools.partial(per.bdqn_agent, features=SMALL, optimizer="rmsprop"),
}


@pytest.mark.parametrize("name", CARD_PLAYERS)
def test_a_masked_task_is_learned_without_one_illegal_action(name, tmp_path):
    """The environment raises at an illegal action. Random play scores 2.08, and perfect play 4."""
    experiment = per.Experiment(
        env=tasks.Cards,
        agent=CARD_PLAYERS[name],
        action_mask="action_mask",
        log_info=["is_success"],
        gamma=0.5,
        bindings=["BdqnAgent.refit_period = 64"] * (name == "bdqn"),
        **SHORT | {"steps": 2000, "eval_episodes": 20},
    )
    with per.train(experiment, tmp_path) as run:
        first, last = run.metrics
    assert (last["eval_return"], last["eval_is_success"]) == (4, 1)
    assert 0 < first["train_is_success"] < 1
    policy = per.load_policy(tmp_path)
    assert [tasks.play(tasks.Cards(), policy, seed) for seed in range(5)] == [4] * 5
    action = policy.act({"called": 12, "action_mask": np.int8([0, 1, 0, 0])})
    assert (type(action), action) == (int, 11)
    for observation, message in (
        ({"called": 12, "action_mask": [0] * 4}, "allows no action at step 5 since reset"),
        ({"called": 2, "action_mask": [1] * 4}, "called 2 is outside its space"),
        (
            {"called": [12], "action_mask": [1] * 4},
            r"called must have the shape \(\), but has \(1,\)",
        ),
        ({"called": 12}, "must be laid out as"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(observation)


@pytest.mark.parametrize("factory", FACTORIES, ids=lambda factory: factory.__name__)
def test_images_categories_and_normalized_numbers_train_resume_and_ship(factory, tmp_path):
    continuous = factory in ACTOR_CRITICS
    has_layers = factory not in (per.dqn_agent, per.bdqn_agent)
    experiment = per.Experiment(
        env=functools.partial(tasks.Everything, continuous),
        agent=functools.partial(factory, **{"fc_layer_params": (8,)} if has_layers else {}),
        normalize_observations=True,
        bindings=["make_train_step.jit_compile = False"],  # Compiling would take most of the time.
        **SHORT,
    )
    run = per.train(experiment, tmp_path)
    assert run.train_steps == 64 * run.experiment.updates_per_step
    assert any(variable.shape.rank == 4 for variable in run.agent.trainable_variables)
    # Loading takes seconds, and only TD3's optimizer needs care of its own there.
    is_reloaded = factory in (per.dqn_agent, per.td3_agent)
    with run, per.load_run(tmp_path, experiment) if is_reloaded else run as loaded:
        assert loaded.evaluate() == run.metrics[-1]["eval_return"]
        scaled = normalizer.find(loaded.agent).normalize(3, tf.constant([[1000.0, 1010.0]]))
        np.testing.assert_allclose(scaled, [[0, 3**0.5]], atol=0.6)
        env, policy = experiment.env(), per.load_policy(loaded)
        wrapped = per.GymnasiumWrapper(experiment.env(), seed=1)
        start = tf.nest.map_structure(lambda x: x[None], wrapped.reset())
        greedy = per.adapter_for(loaded.agent).greedy_policy(loaded.agent).action(start).action[0]
    np.testing.assert_allclose(policy.act(env.reset(seed=1)[0]), greedy, atol=1e-6)
    assert np.isfinite(tasks.play(env, policy, 0))  # The environment checks each action.


PLAIN_TENSORFLOW = """
import sys
sys.modules.update(dict.fromkeys(["per_tfagents", "tf_agents", "tensorflow_probability"]))
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
inputs = {"called": np.int64([10, 11]), "action_mask": np.int8([[0, 0, 1, 0], [0, 0, 0, 1]])}
print("served", model.signatures["serving_default"](**inputs)["action"].numpy().tolist())
lite = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1], ["serving_default"]).convert()
tf.lite.TFLiteConverter.from_saved_model(sys.argv[2], ["serving_default"]).convert()
print("lite", tf.lite.Interpreter(model_content=lite).get_signature_runner()(**inputs)["action"])
"""


def test_the_export_serves_in_plain_tensorflow_and_in_tflite(tmp_path):
    untrained = SHORT | {"initial_steps": 1000}
    roots = tmp_path / "cards", tmp_path / "normalized"
    per.train(per.Experiment(tasks.Cards, action_mask="action_mask", **untrained), roots[0]).close()
    per.train(per.Experiment("CartPole-v1", **untrained), roots[1]).close()
    with Process("-c", PLAIN_TENSORFLOW, *(root / "policy" for root in roots)) as python:
        assert python.wait() == 0, python.output
    assert "served [12, 13]" in python.output
    assert "lite [12 13]" in python.output


@pytest.mark.parametrize(
    ("space", "inputs"),
    [
        (spaces.Discrete(5, start=-2), 5),
        (spaces.MultiDiscrete([3, 3]), 6),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), 14),
        (spaces.Box(0, np.array([3, 5]), dtype=np.int64), 2),
        (spaces.Box(-5, 5, (3,), np.int8), 3),
        (spaces.MultiBinary(3), 3),
        (spaces.Tuple((spaces.Discrete(4), spaces.Box(0, 1, (2,)))), 6),
    ],
    ids=str,
)
def test_only_discrete_observations_are_one_hot(space, inputs):
    agent = make_agent(per.dqn_agent, space, features=SMALL)
    assert agent.trainable_variables[0].shape == (inputs, 32)


def test_a_feature_network_of_ones_own_gets_the_observation_as_it_is():
    seen = []

    def features(spec):
        seen.append((spec.dtype, tuple(spec.shape)))
        return SMALL(spec)

    for encode in (None, True):
        make_agent(per.dqn_agent, spaces.Discrete(5), features=features, encode_observations=encode)
    assert seen == [(tf.int64, ()), (tf.float32, (5,))]


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
def test_sac_trains_with_another_optimizer_on_a_schedule(optimizer):
    box, rate = spaces.Box(-2, 2, (1,)), per.LinearSchedule(1e-3, 1e-4, 100)
    agent = make_agent(per.sac_agent, box, box, optimizer=optimizer, learning_rate=rate)
    before = [variable.numpy() for variable in agent.trainable_variables]
    ones = lambda spec: tf.ones((4, 2, *spec.shape), spec.dtype)  # noqa: E731
    agent.train(tf.nest.map_structure(ones, agent.collect_data_spec))
    assert not all(map(np.array_equal, agent.trainable_variables, before))


def test_the_optimizer_and_the_target_updates_can_be_chosen():
    box, keras = spaces.Box(-2, 2, (1,)), tf.keras.optimizers
    for choice, kind in (("SGD", keras.SGD), (keras.Adagrad, keras.Adagrad)):
        agent = make_agent(per.dqn_agent, box, optimizer=choice, learning_rate=0.5)
        assert (type(agent._optimizer), agent._optimizer.learning_rate) == (kind, 0.5)
    gin.bind_parameter("Td3Agent.actor_update_period", 3)
    agent = make_agent(per.td3_agent, box, box, optimizer=keras.SGD(0.25), features=SMALL)
    assert agent._actor_optimizer is not agent._critic_optimizer
    assert (agent._target_update_tau, agent._actor_update_period) == (0.005, 3)
    assert agent._exploration_noise_std == pytest.approx(0.1)  # Of actions in [-1, 1].
    twins = (critic.variables[0] for critic in (agent._critic_network_1, agent._critic_network_2))
    assert not np.allclose(*twins)
    with pytest.raises(ValueError, match=r"Unknown optimizer 'adan'. Did you mean 'adam'"):
        make_agent(per.dqn_agent, box, optimizer="adan")


@pytest.mark.parametrize("env", [tasks.Walk, tasks.Walk()], ids=["class", "instance"])
def test_a_py_environment(env, tmp_path):
    agent = functools.partial(per.dqn_agent, features=SMALL, learning_rate=0.02, epsilon=0.5)
    experiment = per.Experiment(env, agent=agent, gamma=0.1, **SHORT | {"steps": 400})
    with per.train(experiment, tmp_path) as run:
        assert run.metrics[-1]["eval_return"] == 3
    assert per.load_policy(tmp_path).act([0.0]) == 1


@gin.configurable
def split_cards(observation):
    return observation["called"], observation["action_mask"]


def test_a_stock_splitter_works_and_an_empty_mask_names_the_step(tmp_path):
    binding = "DdqnAgent.observation_and_action_constraint_splitter = @split_cards"
    env = functools.partial(tasks.Cards, stuck_after=2)
    with pytest.raises(
        ValueError, match="allows no action at step 16 of the run, in environment 0"
    ):
        per.train(per.Experiment(env=env, bindings=[binding], **SHORT), tmp_path)


def plain_factory(time_step_spec, action_spec, gamma, n_step, train_step_counter):
    raise AssertionError("It would not know of the mask.")


ONE_DECK = tasks.Cards()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_mask": "actionmask"}, "no key of the observation. Did you mean 'action_mask'"),
        ({"action_mask": "called"}, "must have an entry for each of the 4 actions"),
        ({"env": "CartPole-v1"}, "needs a Dict observation"),
        ({"agent": plain_factory}, "action_mask needs an agent factory that takes observation_and"),
        ({"log_info": ["is_sucess"]}, "end of an episode. Did you mean 'is_success'"),
        ({"log_info": ["deck"]}, r"needs a number, but info\['deck'\] is 'red'"),
        ({"normalize_observations": True}, "has nothing to scale"),
        ({"env": lambda: ONE_DECK}, "must return a new environment at each call"),
        ({"env": lambda: "Cards"}, "must return a gymnasium.Env, .* returned 'Cards'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input_is_refused_before_a_folder_is_made(settings, message, tmp_path):
    settings = {"env": tasks.Cards, "action_mask": "action_mask", **SHORT, **settings}
    with pytest.raises(ValueError, match=message):
        per.train(per.Experiment(**settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
