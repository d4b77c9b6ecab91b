import contextlib

import numpy as np

from per_tfagents.experiments import broadcast, gin_files
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.experiments.supplies import make_collector


def test_weights_posterior_and_insert_priority_reach_an_actor():
    gin_files.parse(["cartpole_bdqn_ts"])
    experiment = Experiment(actor_lead=500)
    env = experiment.make_env()
    learner, actor = experiment.make_agent(env), Experiment(seed=1).make_agent(env)
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(
            experiment.make_replay(learner, extra_tables=[broadcast.make_table(learner)])
        )
        sending, receiving = (
            broadcast.Link(experiment, a, [host.server_address], stack) for a in (learner, actor)
        )
        make_collector(experiment, actor, receiving.replay, stack).collect(200)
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
