"""The source of experience of `learn`: remote actors, which it paces and sends weights to."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence

import tensorflow as tf
from tf_agents.agents import TFAgent

from per_tfagents.agents.factories import normalizer
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.distributed.lease import Lease
from per_tfagents.experiments.distributed.link import Link
from per_tfagents.experiments.experience import ExperienceSource
from per_tfagents.experiments.folder.checkpoints import Counters

_IDLE_SECONDS = 0.02
_PUSH_SECONDS = 0.1
_NORMALIZER_BATCH = 64
_MOST_CALLS_IN_A_ROUND = 4  # So that actors get new weights while a backlog is worked off.


class RemoteExperience(ExperienceSource):
    """Experience from actors on other machines, whose steps it counts by the servers' inserts.

    Args:
        experiment: The run's settings.
        agent: The agent whose weights the actors get.
        servers: The address of each shard.
        stack: Closes the connections.

    Raises:
        RuntimeError: If another learner is training from one of the servers.
    """

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        servers: Sequence[str],
        stack: contextlib.ExitStack,
    ) -> None:
        self._link = link = Link(experiment, agent, servers, stack)
        super().__init__(experiment, link.replay)
        self._leases = [
            stack.enter_context(contextlib.closing(Lease(address, link.replay.timeout)))
            for address in link.servers_with_lease
        ]
        self._normalizer = normalizer.find(agent)
        if self._normalizer is not None:
            self._uniform_draws = iter(self.replay.as_uniform_dataset(_NORMALIZER_BATCH))
        self._inserts = 0
        self._sent_at = 0.0
        self._waited = 0.0

    def advance(self, at_most: int, updates_owed: float) -> None:
        """Sends the weights if they are due, and counts the new inserts or waits for some."""
        for lease in self._leases:
            lease.check()
        experiment, replay = self._experiment, self._link.replay
        before, idle = self.env_steps, not self.calls_to_make(updates_owed)
        # Also while idle, since a restarted server has lost the last allowance.
        if time.monotonic() - self._sent_at > _PUSH_SECONDS or (idle and not self._waited):
            to_warm_up = max(experiment.initial_steps - self.env_steps, 0)
            self._link.push(self._inserts, updates_owed / experiment.updates_per_step - to_warm_up)
            self._sent_at = time.monotonic()
        size, inserts = replay.counts()
        # A restarted server counts from its last save, so only rises add.
        steps, left_over = divmod(max(inserts - self._inserts, 0), self._link.items_per_step)
        self.env_steps += steps
        self._inserts = inserts - int(left_over)
        self._update_normalizer(before)
        if not idle or self.env_steps > before:
            self._waited = 0.0
        elif self._waited > (replay.timeout or math.inf):
            cause = f"the table holds {size:,} items, and no actor is adding any"
            raise replay.timeout_error("waiting for actors on", cause)
        else:
            time.sleep(_IDLE_SECONDS)
            self._waited += _IDLE_SECONDS

    def _update_normalizer(self, steps_before: int) -> None:
        """Shows it a uniform draw from the buffer for each new step, or a few batches at most."""
        batches = self.env_steps // _NORMALIZER_BATCH - steps_before // _NORMALIZER_BATCH
        if self._normalizer is not None:
            for _ in range(min(batches, _MOST_CALLS_IN_A_ROUND)):
                windows = next(self._uniform_draws)[0].observation
                self._normalizer.update(tf.nest.map_structure(lambda x: x[:, 0], windows))

    def calls_to_make(self, updates_owed: float) -> int:
        """Returns a few of the calls that are owed, or always one if nothing paces the actors."""
        experiment = self._experiment
        if experiment.actor_lead is None:
            return int(self.env_steps >= experiment.initial_steps)
        return min(super().calls_to_make(updates_owed), _MOST_CALLS_IN_A_ROUND)

    def counters(self) -> Counters:
        """Returns the count of steps, and the servers' count of inserts that it includes."""
        return {"env_steps": self.env_steps, "inserts": self._inserts}

    def resume(self, counters: Counters) -> None:
        """Goes on from those counts."""
        self.env_steps, self._inserts = counters["env_steps"], counters["inserts"]

    def cancel_waits_when(
        self, requested: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[object]:
        """Cancels waits on the weights as well as on the buffer."""
        return self._link.cancel_waits_when(requested)

    def finish(self) -> None:
        """Tells the actors to end."""
        self._link.push_end()
