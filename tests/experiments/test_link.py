"""A server, actors and learners in this process, over real connections."""

import contextlib
import functools
import time

import gin
import numpy as np
import portpicker
import pytest

from per_tfagents import LinearSchedule, bdqn_agent, value_agent
from per_tfagents.experiments import building
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.distributed import lease, server
from per_tfagents.experiments.distributed.learner import RemoteExperience
from per_tfagents.experiments.distributed.link import Link
from per_tfagents.experiments.experience import make_collector

pytestmark = pytest.mark.reverb


def test_weights_posterior_and_insert_priority_reach_an_actor():
    experiment = Experiment(agent=bdqn_agent, actor_lead=500)
    env = building.make_env(experiment)
    learner, actor = (
        building.make_agent(experiment, env),
        building.make_agent(Experiment(agent=bdqn_agent, seed=1), env),
    )
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(server.host(experiment, learner))
        sending, receiving = (
            Link(experiment, a, [host.server_address], stack) for a in (learner, actor)
        )
        make_collector(experiment, actor, receiving.replay, building.make_env(experiment)).collect(
            200
        )
        receiving.replay.flush()
        learner.fit_posterior(sending.replay.snapshot(200))
        sending.replay.update_priorities(np.uint64([1]), [7.0])

        observation = env.reset().observation
        wanted = learner.action_statistics(observation)
        assert not np.allclose(actor.action_statistics(observation).std, wanted.std)
        sending.push(inserts=200, backlog=50)
        assert receiving.pull() == 650
        np.testing.assert_array_equal(actor.action_statistics(observation), wanted)
        assert receiving.replay.stats()["insert_priority"] == 7
        sending.push_end()
        assert receiving.pull() is None


def test_an_actor_explores_at_the_learners_rate_whatever_its_own_schedule():
    schedules = LinearSchedule(0.0, 0.0, 1), LinearSchedule(1.0, 1.0, 1)
    experiments = [Experiment(agent=functools.partial(value_agent, epsilon=x)) for x in schedules]
    env = building.make_eval_env(experiments[0], 50)
    learner, actor = agents = [building.make_agent(each, env) for each in experiments]
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(server.host(experiments[0], learner)).server_address
        sending, receiving = (Link(experiments[0], each, [address], stack) for each in agents)
        sending.push(inserts=0, backlog=0)
        receiving.pull()
    step = env.reset()
    np.testing.assert_array_equal(
        actor.collect_policy.action(step).action, learner.policy.action(step).action
    )


@pytest.fixture
def hosted():
    """An experiment, its agent, the address of a server for it, and a stack for its clients."""
    experiment = Experiment(agent=value_agent, capacity=100)
    agent = building.make_agent(experiment, building.make_env(experiment))
    with server.host(experiment, agent) as host, contextlib.ExitStack() as stack:
        yield experiment, agent, host.server_address, stack


def test_a_client_on_another_environment_is_refused(hosted):
    experiment, agent, address, stack = hosted
    with pytest.raises(ValueError, match="env is 'CartPole-v1' there and 'CartPole-v0' here"):
        Link(Experiment(capacity=100, env="CartPole-v0"), agent, [address], stack)
    gin.bind_parameter("suite_gymnasium.load.gym_kwargs", {"sutton_barto_reward": True})
    with pytest.raises(ValueError, match=r"gym_kwargs is None there and .*sutton_barto_reward"):
        Link(experiment, agent, [address], stack)


def test_a_second_learner_is_refused_until_the_first_has_ended(hosted, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 3600)  # Only a release can let the next one in.
    experiment, agent, address, stack = hosted
    with contextlib.ExitStack() as first_stack:
        first = RemoteExperience(experiment, agent, [address], first_stack)
        with pytest.raises(RuntimeError, match=f"Another learner is training from .*{address}"):
            RemoteExperience(experiment, agent, [address], stack)
        first.advance(1, 0)
    RemoteExperience(experiment, agent, [address], stack).advance(1, 0)


def test_a_silent_learner_is_replaced_and_finds_that_out(hosted, monkeypatch):
    _, _, address, stack = hosted
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)  # As if the first had been killed or paused.
    first, second = (
        stack.enter_context(contextlib.closing(lease.Lease(address, 20))) for _ in "12"
    )
    with pytest.raises(RuntimeError, match="Another learner"):
        while True:  # If a heartbeat crosses the takeover, the second one's next heartbeat wins.
            first.check()
            time.sleep(0.05)
    second.check()


def test_a_server_outlives_a_full_disk_and_refuses_to_resume_on_another_task(
    full_disk, tmp_path, caplog
):
    experiment = Experiment(capacity=100, server_checkpoint_seconds=0.01)
    port, saves = portpicker.pick_unused_port(), []

    def script():
        while not list(tmp_path.glob("replay/*")):
            yield False
        with full_disk():
            before = sorted(tmp_path.glob("replay/*"))
            while caplog.text.count("Saving failed") < 2:
                yield False
        saves.extend([before, sorted(tmp_path.glob("replay/*"))])
        yield True

    with contextlib.closing(script()) as steps:
        server.serve(experiment, tmp_path, port, until=lambda: next(steps))
    assert saves[0] == saves[1] != sorted(tmp_path.glob("replay/*"))
    with pytest.raises(ValueError, match="env was 'CartPole-v1' and is now 'CartPole-v0'"):
        server.serve(Experiment(capacity=100, env="CartPole-v0"), tmp_path, port)
