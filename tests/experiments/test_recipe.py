"""What a run chooses when it is given only an environment."""

import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import per_tfagents as per
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.study import plan
from tests import tasks

SHORT = {"initial_steps": 100, "eval_episodes": 20, "capacity": 1000}


def resolved(experiment):
    return resolving.resolve(experiment).experiment


def test_the_choice_follows_the_spaces_and_the_steps_and_whatever_the_user_sets_wins():
    short, long = (resolved(per.Experiment(steps=steps)) for steps in (50_000, 1_000_000))
    assert (short.agent.__name__, short.n_step) == ("value_agent", 3)
    assert short.updates_per_step > long.updates_per_step
    assert resolved(per.Experiment(env="Pendulum-v1")).agent.__name__ == "sac_agent"
    quantile = functools.partial(per.value_agent, head="quantile")
    assert resolved(per.Experiment(agent=quantile)).n_step == 3

    large = resolved(per.Experiment(steps=1_000_000, capacity=1_000_000))
    assert (long.checkpoint_every, large.checkpoint_every) == (50_000, 250_000)

    table, network = (
        resolved(per.Experiment(env="Taxi-v4", bindings=bindings))
        for bindings in ([], ["MlpFeatures.fc_layer_params = (64,)"])
    )
    assert (table.n_step, network.n_step) == (1, 3)

    assigned = per.Experiment()
    assigned.n_step = 1  # That is also the field's own default.
    for experiment in (
        assigned,
        per.Experiment(n_step=1),
        dataclasses.replace(per.Experiment(), n_step=1),
        per.Experiment(bindings=["Experiment.n_step = 1"]),
        per.Experiment(agent=per.c51_agent),
    ):
        assert resolved(experiment).n_step == 1
    assert resolved(dataclasses.replace(per.Experiment(), seed=1)).n_step == 3
    stock = resolved(per.Experiment(bindings=["DdqnAgent.gradient_clipping = 10"]))
    assert (stock.agent.__name__, stock.n_step) == ("dqn_agent", 1)


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        ({}, per.RankBased()),
        ({"env": "Pendulum-v1", "prioritization": None}, per.RankBased()),
        ({"capacity": 1_000_000}, per.RankBased(rerank_period=10_000)),
        ({"bindings": ["RankBased.rerank_period = 5"]}, per.RankBased(rerank_period=5)),
        ({"prioritization": per.Uniform()}, per.Uniform()),
        ({"bindings": ["Proportional.alpha = 0.5"]}, None),
        ({"actor_priorities": True}, None),
        ({"agent": per.dqn_agent}, None),
    ],
)
def test_the_scheme_is_ranks_unless_the_settings_ask_for_another(settings, scheme):
    assert resolved(per.Experiment(**settings)).prioritization == scheme


@pytest.mark.parametrize(("env", "agent"), [("CartPole-v1", "value"), ("Pendulum-v1", "sac")])
def test_a_run_says_and_saves_its_choice_and_stretches_it_when_it_gets_more_steps(
    cli, tmp_path, env, agent
):
    short = [f"--gin_param=Experiment.{name}={value}" for name, value in SHORT.items()]
    code, output = cli("train", f"--env={env}", "--steps=200", "--root_dir=run", *short)
    assert code == 0, output
    assert f"Chose {agent}_agent, with RankBased replay" in output
    before = (tmp_path / "run/config.gin").read_text()
    assert f"Experiment.agent = @{agent}_agent" in before
    assert "Experiment.prioritization = @RankBased()" in before
    with per.train(per.Experiment(env=env, steps=300, **SHORT), tmp_path / "run") as run:
        assert run.metrics[-1]["train_steps"] > run.metrics[0]["train_steps"] > 0
    after = (tmp_path / "run/config.gin").read_text()
    changed = set(after.splitlines()) - set(before.splitlines())
    updates = int(200 * run.experiment.updates_per_step)
    assert changed - {"epsilon/LinearSchedule.steps = 15"} == {
        "Experiment.steps = 300",
        f"learning_rate/LinearSchedule.steps = {updates}",
    }


def test_each_combination_of_a_study_gets_its_own_recipe_whatever_has_begun(tmp_path):
    varied = ["Experiment.env=['CartPole-v1', 'Pendulum-v1', 'FrozenLake-v1']"]
    study = plan.Study(tmp_path, [], [], varied, 1, 0, {"steps": 200})

    def choices():
        runs = plan.make(study)
        for index, run in enumerate(runs):
            (tmp_path / f"{index}.gin").write_text(run.config.defaults)
        chosen = [resolved(per.load_config(tmp_path / f"{i}.gin")) for i in range(len(runs))]
        return runs, [(x.agent.__name__, x.n_step, x.batch_size) for x in chosen]

    runs, first = choices()
    per.train(per.Experiment(steps=200), runs[0].root).close()
    assert choices()[1] == first
    assert len(set(first)) == 3


class Switches(gymnasium.Env):
    """Pays `pay` for each entry of the action that copies what it shows. It also has a text."""

    def __init__(self, space, pay):
        self.action_space, self.pay = space, pay
        self.observation_space = spaces.Dict({"shown": space, "mission": spaces.Text(9)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.observation_space["shown"].sample()
        return {"shown": self.shown, "mission": "copy"}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.pay * np.sum(action == self.shown)
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize(
    ("space", "pay", "options"),
    [
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), 1e-5, {}),
        (spaces.MultiBinary(2), 1e5, {"head": "quantile", "dueling": True}),
        (spaces.MultiBinary(2), 1.0, {"head": "categorical", "noisy": True}),
    ],
)
def test_joint_actions_are_learned_in_any_units_of_reward_and_text_is_left_out(
    space, pay, options, tmp_path
):
    make, agent = functools.partial(Switches, space, pay), None
    if options:
        agent = functools.partial(per.value_agent, **options)
    experiment = per.Experiment(make, 1500, agent=agent, eval_every=500, **SHORT)
    with per.train(experiment, tmp_path) as run:
        first, *_, last = run.metrics
    assert last["eval_return"] == pytest.approx(2 * pay)
    assert last["td_error"] < first["td_error"] < 2 * pay
    assert 0.5 * pay < last["mean_value"] < 2 * pay
    assert 0 < last["gradient_norm"] < first["gradient_norm"]
    assert first["exploration_rate"] > last["exploration_rate"] == pytest.approx(0.02)
    seen, _ = make().reset(seed=0)
    np.testing.assert_array_equal(per.load_policy(tmp_path).act(seen), seen["shown"], strict=True)


@pytest.mark.parametrize("factory", [per.dqn_agent, per.c51_agent, per.bdqn_agent, per.td3_agent])
def test_the_metrics_of_other_agents_are_those_of_their_values(factory, tmp_path):
    """Each episode is one step that pays 3."""

    class Three(gymnasium.Env):
        observation_space = spaces.Box(0, 1, (1,))
        action_space = observation_space if factory is per.td3_agent else spaces.Discrete(2)

        def reset(self, **_):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 3.0, True, False, {}

    experiment = per.Experiment(Three, 1000, agent=factory, eval_every=200, **SHORT)
    with per.train(experiment, tmp_path) as run:
        first, *_, last = run.metrics
    assert first["td_error"] >= abs(3 - first["mean_value"]) - 1e-4
    assert last["td_error"] < first["td_error"]
    assert last["mean_value"] == pytest.approx(3, abs=0.5)
    assert first["gradient_norm"] > 0
    assert first["exploration_rate"] == (0.1 if factory in (per.dqn_agent, per.c51_agent) else None)


def test_a_factory_takes_the_array_specs_of_a_python_environment():
    env, counter = per.suite_gymnasium.load("Pendulum-v1"), tf.Variable(0, dtype=tf.int64)
    specs = env.time_step_spec(), env.action_spec()
    agent = per.sac_agent(*specs, gamma=0.9, n_step=1, train_step_counter=counter)
    now = tf.nest.map_structure(lambda x: tf.constant(x)[None], env.reset())
    assert agent.collect_policy.action(now).action.shape == (1, 1)


@pytest.mark.parametrize(
    ("bindings", "first_kernel"),
    [([], (4, 4, 3, 16)), (["value_agent.features = @NatureDqnFeatures"], (8, 8, 3, 32))],
)
def test_a_large_image_gets_the_light_network_unless_one_is_named(bindings, first_kernel, tmp_path):
    def in_pixels():
        space = spaces.Box(0, 255, (36, 40, 3), np.uint8)
        draw = lambda state: np.full(space.shape, 255 * (state[2] > 0), np.uint8)  # noqa: E731
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), draw, space)

    for steps in (32, 64):  # The second run resumes the first.
        experiment = per.Experiment(env=in_pixels, steps=steps, bindings=bindings, **SHORT)
        with per.train(experiment, tmp_path) as run:
            assert first_kernel in [v.shape for v in run.agent.trainable_variables]


def test_a_small_discrete_task_is_learned_as_a_table(tmp_path):
    experiment = per.Experiment("CliffWalking-v1", 20_000, eval_episodes=1, eval_max_steps=50)
    with per.train(experiment, tmp_path) as run:
        assert [variable.shape for variable in run.agent.policy.trainable_variables] == [(48, 4)]
        assert run.metrics[-1]["eval_return"] == -13
        value = np.max(run.agent.q_values(np.array([35])))  # This is one step from the goal.
    assert value == pytest.approx(-1, abs=1)


def test_the_default_takes_masks_on_reverb(reverb_buffer, tmp_path):
    settings = {"action_mask": "action_mask", "buffer": "reverb", "actor_priorities": True}
    settings["n_step"] = 1  # Longer returns depend on the cards left, which no input shows.
    with per.train(per.Experiment(tasks.Cards, 2500, **settings, **SHORT), tmp_path) as run:
        assert run.metrics[-1]["eval_return"] == 4


def test_minigrid_trains_as_it_comes_with_one_line_about_its_text(command, tmp_path):
    pytest.importorskip("minigrid")
    flags = "--env=MiniGrid-Empty-5x5-v0", "--steps=1200", f"--root_dir={tmp_path}"
    process = command("train", *flags)
    assert process.wait() == 0, process.output
    assert process.output.count("'mission' is text") == 1
    env = gymnasium.make("minigrid:MiniGrid-Empty-5x5-v0")
    assert env.action_space.contains(per.load_policy(tmp_path).act(env.reset()[0]))
