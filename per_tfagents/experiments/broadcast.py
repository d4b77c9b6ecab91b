"""What a learner tells its actors: the weights, the insert priority, and how far to run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import tensorflow as tf
from tf_agents.agents import TFAgent

from per_tfagents._compat import graphs
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.replay.reverb_backend import weights_table
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer

PUSH_SECONDS = 0.1
_END = -1.0


def variables(
    agent: TFAgent, insert_priority: tf.Variable, allowance: tf.Variable
) -> list[tf.Variable]:
    """The policy's variables hold a BDQN's posterior; critics are there for actors' priorities."""
    shared = [
        *agent.collect_policy.variables(),
        *agent.trainable_variables,
        agent.train_step_counter,
    ]
    return [*{id(variable): variable for variable in shared}.values(), insert_priority, allowance]


def make_table(agent: TFAgent) -> object:
    scalar = graphs.variable(0, tf.float64, "scalar")
    return weights_table.make_table(variables(agent, scalar, scalar))


class Link:
    """An actor's or the learner's connection to the servers. The first carries the weights."""

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        servers: Sequence[str],
        stack: contextlib.ExitStack,
    ) -> None:
        server_side = {"port": None, "min_size": 1, "samples_per_insert": None}
        replay = experiment.make_replay(agent, server_address=list(servers), **server_side)
        assert isinstance(replay, PrioritizedReverbReplayBuffer)
        self.replay = stack.enter_context(replay)
        self._lead = math.inf if experiment.actor_lead is None else experiment.actor_lead
        # The count of inserts at which actors pause.
        self._allowance = graphs.variable(
            experiment.initial_steps + self._lead, tf.float64, "allowance"
        )
        shared = variables(agent, replay._ledger.insert_priority, self._allowance)
        self._channel = weights_table.WeightsChannel(servers[0], shared, replay._connection.timeout)
        self.connections = [replay._connection, self._channel.connection]

    def push(self, inserts: int, backlog: float) -> None:
        """`backlog` is the number of steps that the learner has yet to train for."""
        self._allowance.assign(max(inserts + self._lead - backlog, 0))
        self._channel.push()

    def push_end(self) -> None:
        self._allowance.assign(_END)
        self._channel.push()

    def pull(self) -> float | None:
        """Takes on the learner's variables. Returns the allowance, or None if the run is over."""
        self._channel.pull()
        allowance = float(graphs.read(self._allowance))
        return None if allowance == _END else allowance
