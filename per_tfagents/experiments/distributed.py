"""The loops of `serve` and `collect`."""

from __future__ import annotations

import contextlib
import os
import time

import gin
import tensorflow as tf
from absl import logging

from per_tfagents.experiments import acting, broadcast, supplies
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.experiments.folder import RunFolder
from per_tfagents.experiments.stopping import Stop
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer
from per_tfagents.replay.reverb_backend.connection import POLL_SECONDS


def serve(experiment: Experiment, root: str | os.PathLike[str], port: int) -> Stop:
    """Hosts the tables until a signal comes. It saves them now and then, and resumes."""
    stop = Stop()
    with experiment.make_eval_env(1) as env:
        agent = experiment.make_agent(env)
    with RunFolder(root, "serve") as folder:
        saves = folder.root / "replay"
        replay = experiment.make_replay(
            agent,
            port=port,
            extra_tables=[broadcast.make_table(agent)],
            restore_from=saves if any(saves.glob("replay-*[0-9]")) else None,
        )
        assert isinstance(replay, PrioritizedReverbReplayBuffer) and replay._embedded
        with replay:
            folder.describe(gin.operative_config_str())
            with stop.listening():
                print(f"Serving {replay.num_frames():,} items on port {port}.", flush=True)
                saved_at = time.monotonic()
                while not stop.requested():
                    time.sleep(POLL_SECONDS)
                    due = time.monotonic() - saved_at > experiment.server_checkpoint_seconds
                    if due or replay._embedded.has_checkpoint():  # Or a client has called `save`.
                        try:
                            replay.save(saves)
                        except (OSError, RuntimeError, tf.errors.OpError) as error:
                            logging.error("Saving failed; the last save stays: %s", error)
                        saved_at = time.monotonic()
            print("Stopping: saving a checkpoint.", flush=True)
            replay.save(saves)
    return stop


def collect(experiment: Experiment, servers: list[str]) -> Stop:
    """Acts with the learner's newest weights, until the learner finishes or a signal comes."""
    stop = Stop()
    with contextlib.ExitStack() as stack:
        with experiment.make_eval_env(1) as env:
            agent = experiment.make_agent(env)
        link = broadcast.Link(experiment, agent, servers, stack)
        collector = supplies.make_collector(experiment, agent, link.replay, stack)
        connection = link.replay._connection
        print(f"Collecting for {', '.join(servers)} with seed {experiment.seed}.", flush=True)
        with stop.listening(link.connections):
            moved_at, last = time.monotonic(), None
            while not stop.requested():
                allowance = link.pull()
                if allowance is None and last is not None:
                    break  # An end that was there from the start is an earlier learner's.
                if allowance != last:
                    moved_at, last = time.monotonic(), allowance
                room = 0 if allowance is None else allowance - connection.counts()[1]
                if room > 0:
                    if experiment.actor_priorities:
                        agent.initialize()  # Copies the new weights into the target networks.
                    _collect(collector, int(min(room, experiment.sync_every)), experiment, stop)
                    moved_at = time.monotonic()
                elif time.monotonic() - moved_at > (connection.timeout or float("inf")):
                    raise connection.give_up("pausing for", (0, "no learner is training on it"))
                else:
                    time.sleep(POLL_SECONDS / 2)
        print(f"Collected {collector.env_steps:,} steps.", flush=True)
        if stop.requested():
            connection.timeout = 1.0  # For the last flush.
    return stop


def _collect(collector: acting.Collector, steps: int, experiment: Experiment, stop: Stop) -> None:
    until = collector.env_steps + max(steps, 1)
    while collector.env_steps < until and not stop.requested():
        collector.collect(min(experiment.steps_per_round, until - collector.env_steps))
