"""Gin files and bindings: each takes effect and is saved, or is refused by name."""

import gin
import pytest

import per_tfagents as per
from per_tfagents.experiments import building, loop
from per_tfagents.experiments.config import bindings as gin_files
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.config.audit import Audit


@pytest.mark.parametrize("config", gin_files.bundled_names().split(", "))
def test_every_bundled_config_builds_its_agent(config):
    resolved = resolving.resolve(per.load_config(config, capacity=100, num_envs=1))
    with resolved.active():
        env = building.make_env(resolved.experiment)
        agent = building.make_agent(resolved.experiment, env)
        with building.make_replay(resolved.experiment, agent, env) as replay:
            assert agent.train_sequence_length in (None, replay.sequence_length)
        Audit(resolved.config).refuse_ignored()
    assert resolved.experiment.eval_max_steps > 2500  # No episode is cut, not even Freeway's.


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Experiment.env = 'Pendulum-v1'"], "DQN needs a Discrete action space.*continuous"),
        (["Experiment.stepz = 3"], r"(?s)\A(?!.*_origin).*stepz"),
        (["Nothing.here = 3"], "Nothing"),
        (["Experiment.steps = ("], "Cannot parse"),
        (["Experiment.buffer = 'disk'"], "Experiment.buffer"),
        (["Proportional.alpha = -1"], "alpha"),
        pytest.param(
            ["PrioritizedReverbReplayBuffer.capacity = 5"],
            "Set Experiment.capacity instead",
            marks=pytest.mark.reverb,
        ),
        (["DdqnAgent.gamma = 0.5"], "Set Experiment.gamma instead"),
        (["Experiment.env = 5"], "Experiment.env must be an id"),
        (["Experiment.agent = 'dqn'"], "Experiment.agent must be a factory"),
        (["Experiment.prioritization = @Uniform"], "Experiment.prioritization must be a scheme"),
        (["Experiment.actor_priorities = 'False'"], "Experiment.actor_priorities must be True or"),
        (["DqnAgent.debug_summaries = 'False'"], "DqnAgent.debug_summaries must be True or"),
        (["DdqnAgent.gradient_clipping = '1'"], "DdqnAgent.gradient_clipping must be a number"),
        (["dqn_agent.features = 'mlp'"], "features must name a network"),
        (["suite_gymnasium.load.gym_env_wrappers = @atari_preprocessing"], "must be a list"),
        (["Experiment.steps_per_call = 1e9"], "steps_per_call must be at most 100,000"),
        (["Experiment.batch_size = 1e9"], "batch_size must be at most 1,000,000"),
        (["Experiment.n_step = 1e6"], "n_step must be at most 9,999"),
        (["Experiment.num_envs = 1e9"], "num_envs must be at most 65,536"),
        (["Experiment.eval_episodes = 1e9"], "eval_episodes must be at most 65,536"),
        (["Experiment.updates_per_step = 1e9"], "updates_per_step .* at most 10000"),
    ],
)
def test_bad_settings_are_named(open_run, tmp_path, bindings, message):
    with pytest.raises(ValueError, match=message):
        open_run(tmp_path, "cartpole_per", *bindings)


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        (
            "cartpole_in_graph",
            [
                "DqnAgent.gamma = 0.5",
                "DqnAgent.target_update_period = 5",
                "DdqnAgent.q_network = 5",
                "BdqnAgent.refit_period = 5",
                "RankBased.alpha = 0.5",
                "pal_loss.alpha = 0.9",
                "PrioritizedReverbReplayBuffer.timeout = 5",
                "PrioritizedTFReplayBuffer.seed = 5",
                "make_train_step.batch_size = 5",
                "suite_gymnasium.load.seed = 5",
                "betta/LinearSchedule.end = 0.5",
                "LinearSchedule.steps = 5",
                "n_step = 5",
            ],
        ),
        ("cartpole_bdqn_ts", ["dqn_agent.epsilon = 0.5", "epsilon/LinearSchedule.end = 0.5"]),
        ("pendulum_sac_per", ["SacAgent.actor_optimizer = 5", "SacAgent.critic_network = 5"]),
    ],
)
def test_every_ignored_binding_is_refused_by_name(open_run, tmp_path, config, ignored):
    with pytest.raises(ValueError, match="no effect") as refusal:
        open_run(tmp_path, config, *ignored)
    names = [binding.split()[0] for binding in ignored]
    assert [name for name in names if f"binding {name} would" not in str(refusal.value)] == []
    assert str(refusal.value).count("no effect") == len(ignored)
    assert not (tmp_path / "config.gin").exists()


def test_a_later_choice_may_leave_a_files_bindings_unused(tmp_path, caplog):
    mine = tmp_path / "mine.gin"
    mine.write_text("include 'cartpole_in_graph.gin'\ndqn_agent.adam_epsilon = 0.1\n")
    with loop.Trainer(
        per.load_config([str(mine)], ["Experiment.agent = @bdqn_agent"]), tmp_path / "a"
    ):
        assert "no use for dqn_agent.adam_epsilon." in caplog.text
    with loop.Trainer(per.load_config([str(tmp_path / "a/config.gin")]), tmp_path / "b") as run:
        assert type(run.agent).__name__ == "BdqnAgent"
    mine.write_text(mine.read_text() + "Experiment.agent = @bdqn_agent\n")
    with pytest.raises(ValueError, match="nothing here uses dqn_agent"):
        loop.Trainer(per.load_config([str(mine)]), tmp_path / "c")


def test_plain_dqn_keeps_the_configs_other_settings_also_on_resuming(open_run, tmp_path, caplog):
    own = "dqn_agent.double = False", "DqnAgent.gradient_clipping = 3.0"
    open_run(tmp_path, "cartpole_in_graph", *own).close()
    with open_run(tmp_path, str(tmp_path / "config.gin")) as run:
        assert (type(run.agent).__name__, run.agent._gradient_clipping) == ("DqnAgent", 3)
        assert run.agent._update_target._period == 25
    assert "changed settings" not in caplog.text


def test_bindings_of_what_is_called_later_are_saved(open_run, tmp_path):
    late = "DdqnAgent.td_errors_loss_fn = @pal_loss", "ALPHA = 0.9", "pal_loss.alpha = %ALPHA"
    open_run(tmp_path, "cartpole_in_graph", *late).close()
    with resolving.resolve(per.load_config(tmp_path / "config.gin")).active():
        assert gin.get_bindings("pal_loss") == {"alpha": 0.9}


def test_dynamic_registration_goes_on_after_an_include_and_its_run_reopens(
    open_run, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "dynamic_module.py").write_text(
        "def loss(a, b, scale=1):\n    return (a - b) * scale\n"
    )
    (tmp_path / "mine.gin").write_text(
        "from __gin__ import dynamic_registration\n"
        "import dynamic_module as mine\n"
        "from per_tfagents.experiments.config import experiment\n"
        "from tf_agents.agents.dqn import dqn_agent\n"
        "include 'cartpole_in_graph.gin'\n"
        "dqn_agent.DdqnAgent.td_errors_loss_fn = @mine.loss\n"
        "mine.loss.scale = 2\n"
        "experiment.Experiment:\n  n_step = 2\n"
    )
    open_run(tmp_path / "run", str(tmp_path / "mine.gin")).close()
    with open_run(tmp_path / "run", str(tmp_path / "run/config.gin")) as run:
        assert run.experiment.n_step == 2
        with resolving.resolve(run.experiment).active():
            assert run.agent._td_errors_loss_fn(5, 1) == 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Experiment.env = \u2018Taxi-v3\u2019", "line 2 has a left single quotation mark"),
        ("Experiment.steps\u00a0= 5", "line 2 has a no-break space"),
        ("include 'mine.gin'", "includes itself"),
    ],
)
def test_a_mistake_in_a_gin_file_is_located(tmp_path, line, message):
    (tmp_path / "mine.gin").write_text(f"# It\u2019s mine.\n{line}\n", "utf-8")
    with pytest.raises(ValueError, match=rf"mine.gin:? {message}"):
        per.load_config(tmp_path / "mine.gin")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_gin_files_from_other_editors_read_like_clean_ones(tmp_path, encoding, newline):
    (tmp_path / "base.gin").write_text(
        "Experiment.steps = \\\n  7  # é\nExperiment.seed = 1", encoding, newline=newline
    )
    text = "include 'cartpole_rank'\ninclude 'base.gin'\nExperiment.seed = 2\n"
    (tmp_path / "mine.gin").write_text(text, encoding, newline=newline)
    mine = per.load_config(tmp_path / "mine.gin")
    assert (mine.steps, mine.seed, mine.prioritization.rerank_period) == (7, 2, 250)


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "is empty"), ("a = 1".encode("utf-16"), "Save it as UTF-8")]
)
def test_a_gin_file_that_cannot_be_read_is_refused(tmp_path, data, message):
    (tmp_path / "mine.gin").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        per.load_config(tmp_path / "mine.gin")
