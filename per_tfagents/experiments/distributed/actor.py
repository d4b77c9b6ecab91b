"""The loop of `collect`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence

from tf_agents.agents import TFAgent

from per_tfagents._util import console
from per_tfagents.experiments import acting, building, experience
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.config.audit import Audit
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.distributed.link import (
    LEARNER_SETTINGS,
    SERVER_SETTINGS,
    Link,
    earlier_defaults,
)
from per_tfagents.experiments.stopping import Stop

_PAUSE_SECONDS = 0.05


def collect(experiment: Experiment, servers: Sequence[str]) -> Stop:
    """Acts with the learner's newest weights, until the learner finishes or a signal comes.

    Args:
        experiment: The run's settings, with this actor's own seed.
        servers: The address of each shard.

    Returns:
        Whether a signal ended it.

    Raises:
        ValueError: If a server is for another environment, buffer or network.
        ReplayTimeoutError: If a server or the learner is gone for longer than the time-out.
    """
    stop = Stop()
    resolved = resolving.resolve(
        experiment, remote=True, defaults=earlier_defaults(experiment, servers[0])
    )
    experiment = resolved.experiment
    with resolved.active(), contextlib.ExitStack() as stack:
        with building.make_eval_env(experiment, 1) as env:
            agent = building.make_agent(experiment, env)
        env = stack.enter_context(building.make_env(experiment))
        link = Link(experiment, agent, servers, stack)
        collector = experience.make_collector(experiment, agent, link.replay, env)
        Audit(resolved.config, (*SERVER_SETTINGS, *LEARNER_SETTINGS)).refuse_ignored()
        console.say(f"Collecting for {', '.join(servers)} with seed {experiment.seed}.")
        with stop.listening():
            with stop.interruptible(link):
                _follow_learner(experiment, agent, link, collector, stop)
            console.say(f"Collected {collector.env_steps:,} steps.")
            with stop.interruptible(link):
                link.replay.close()  # It sends the last items, which a signal must not wait for.
    return stop


def _follow_learner(
    experiment: Experiment, agent: TFAgent, link: Link, collector: acting.Collector, stop: Stop
) -> None:
    replay = link.replay
    moved_at, last_allowance = time.monotonic(), None
    while not stop.requested():
        allowance = link.pull()
        if allowance is None and last_allowance is not None:
            return  # An end that was there from the start is an earlier learner's.
        if allowance != last_allowance:
            moved_at, last_allowance = time.monotonic(), allowance
        room = 0 if allowance is None else allowance - replay.counts().inserts
        if room > 0:
            if experiment.actor_priorities:
                agent.initialize()  # Copies the new weights into the target networks.
            until = collector.env_steps + max(
                int(min(room / link.items_per_step, experiment.sync_every)), 1
            )
            while collector.env_steps < until and not stop.requested():
                collector.collect(min(experiment.steps_per_round, until - collector.env_steps))
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > (replay.timeout or math.inf):
            raise replay.timeout_error("pausing for", "no learner is training on it")
        else:
            time.sleep(_PAUSE_SECONDS)
