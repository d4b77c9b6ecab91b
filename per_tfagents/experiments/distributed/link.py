"""Connects actors and the learner to the servers, and carries the learner's weights to actors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent

from per_tfagents._compat import graphs
from per_tfagents._util import archive, formats
from per_tfagents.agents import registry
from per_tfagents.experiments import building
from per_tfagents.experiments.config import identity
from per_tfagents.experiments.config.experiment import Experiment, config_of
from per_tfagents.experiments.distributed import lease
from per_tfagents.replay.reverb import weights_table
from per_tfagents.replay.reverb.buffer import DEFAULT_TIMEOUT

# The buffer's settings that only `serve` uses, each with the value that a client must pass.
_CLIENT_OPTIONS = {"port": None, "interface": None, "min_size": 1, "samples_per_insert": None}
SERVER_SETTINGS = tuple(f"PrioritizedReverbReplayBuffer.{name}" for name in _CLIENT_OPTIONS)
# The configurables that only `learn` calls.
LEARNER_SETTINGS = ("make_train_step", "GreedyPolicy")
_END = -1.0


def _shared_variables(
    agent: TFAgent, insert_priority: tf.Variable, allowance: tf.Variable
) -> list[tf.Variable]:
    """The policy's variables hold a BDQN's posterior; critics are there for actors' priorities."""
    shared = [
        *agent.collect_policy.variables(),
        *registry.adapter_for(agent).error_variables(agent),
        agent.train_step_counter,
    ]
    return [*{id(variable): variable for variable in shared}.values(), insert_priority, allowance]


def make_weights_table(agent: TFAgent) -> weights_table.Table:
    """Returns the server's table for what `Link.push` sends."""
    scalar = graphs.variable(0, tf.float64, "scalar")
    return weights_table.make_table(_shared_variables(agent, scalar, scalar))


def label(experiment: Experiment) -> dict[str, Any]:
    """Returns what a new server tells its clients. A restored one keeps the label that it had."""
    return {**identity.task(experiment), "version": formats.RUN_FOLDER.version}


def earlier_defaults(experiment: Experiment, address: str) -> list[str]:
    """Returns the defaults that have changed since the release that first started a server."""
    timeout = config_of(experiment).value("PrioritizedReverbReplayBuffer.timeout", DEFAULT_TIMEOUT)
    theirs = weights_table.read_label(address, lease.TABLE, timeout)
    version = 1 if theirs is None else theirs.get("version", 2)
    return list(formats.RUN_FOLDER.migrate_settings({}, version, address).get("defaults", ()))


def _require_same_task(experiment: Experiment, address: str, timeout: float | None) -> bool:
    """Refuses a server that is for another environment. Returns false if it does not say."""
    theirs: dict[str, Any] | None = weights_table.read_label(address, lease.TABLE, timeout)
    if theirs is None:
        logging.warning(
            "The server at %s was first started by an earlier release, so it cannot refuse a "
            "second learner, or an actor on another environment.",
            address,
        )
        return False
    ours = identity.task(experiment)
    differences = [
        f"{name} is {there!r} there and {here!r} here"
        for name, there, here in archive.differences(theirs, ours)
        if name != "version"
    ]
    if differences:
        raise ValueError(
            f"The server at {address} is for another task: {'; '.join(differences)}. Give serve, "
            "collect and learn the same gin config."
        )
    return True


class Link:
    """An actor's or the learner's connection to the servers, of which the first has the weights.

    The learner also sends the insert priority, and the allowance: the count of inserts at which
    actors pause.

    Args:
        experiment: The run's settings.
        agent: The agent whose variables are sent or replaced.
        servers: The address of each shard.
        stack: Closes the connections.

    Attributes:
        replay: The buffer on the servers.
        items_per_step: The inserts that an action makes, once its episode has ended. With a stride
            that is an estimate, since an episode need not be a whole number of strides.
        servers_with_lease: Those of `servers` that have a table for the learner's lease.

    Raises:
        ValueError: If a server was started with another environment, buffer or network.
    """

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        servers: Sequence[str],
        stack: contextlib.ExitStack,
    ) -> None:
        self.replay = stack.enter_context(
            building.make_reverb_replay(
                experiment, agent, server_address=list(servers), **_CLIENT_OPTIONS
            )
        )
        timeout = self.replay.timeout
        self.servers_with_lease = [s for s in servers if _require_same_task(experiment, s, timeout)]
        self._lead = math.inf if experiment.actor_lead is None else experiment.actor_lead
        self.items_per_step = Fraction(building.items_per_step(experiment), self.replay.stride)
        first = float((experiment.initial_steps + self._lead) * self.items_per_step)
        self._allowance = graphs.variable(first, tf.float64, "allowance")
        insert_priority = self.replay.priority_state.insert_priority
        shared = _shared_variables(agent, insert_priority, self._allowance)
        self._channel = weights_table.WeightsChannel(servers[0], shared, timeout)
        stack.callback(self._channel.close)

    @contextlib.contextmanager
    def cancel_waits_when(self, requested: Callable[[], bool]) -> Iterator[None]:
        """Inside the block, a blocked call raises `WaitCancelledError` once `requested()`."""
        with self.replay.cancel_waits_when(requested), self._channel.cancel_waits_when(requested):
            yield

    def push(self, inserts: int, backlog: float) -> None:
        """Sends the variables. `backlog` is the number of steps that are yet to be trained for."""
        self._allowance.assign(
            max(inserts + float((self._lead - backlog) * self.items_per_step), 0)
        )
        self._channel.push()

    def push_end(self) -> None:
        """Tells the actors that the run is over."""
        self._allowance.assign(_END)
        self._channel.push()

    def pull(self) -> float | None:
        """Takes on the learner's variables. Returns the allowance, or None if the run is over."""
        self._channel.pull()
        allowance = float(graphs.read(self._allowance))
        return None if allowance == _END else allowance
