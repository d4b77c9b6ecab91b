"""The loop of `serve`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

import gin
from absl import logging
from tf_agents.agents import TFAgent

from per_tfagents._util import archive, console, formats
from per_tfagents.experiments import building, folder
from per_tfagents.experiments.config import identity, resolving
from per_tfagents.experiments.config.audit import Audit
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.distributed import lease, link
from per_tfagents.experiments.stopping import Stop
from per_tfagents.replay.reverb.buffer import PrioritizedReverbReplayBuffer

_POLL_SECONDS = 0.1


def host(
    experiment: Experiment,
    agent: TFAgent,
    port: int | None = None,
    saves: Path | None = None,
    interface: str | None = None,
) -> PrioritizedReverbReplayBuffer:
    """Starts a server with the tables that actors and a learner need.

    Args:
        experiment: The run's settings.
        agent: An agent like the learner's, for the shapes of its weights and its steps.
        port: The port to listen on. The default is a free one.
        saves: A folder whose newest intact save the server starts from.
        interface: The network interface to answer on, or "all". The default is loopback.

    Returns:
        The buffer that owns the server.
    """
    tables = [link.make_weights_table(agent)]
    # A save must be opened with the tables that it has, and the first release had no lease.
    if not saves or lease.TABLE in archive.Archive(saves, formats.REPLAY).newest().meta["tables"]:
        tables.append(lease.make_table(link.label(experiment)))
    named = {} if interface is None else {"interface": interface}  # Or else a binding may name it.
    return building.make_reverb_replay(
        experiment, agent, port=port, extra_tables=tables, restore_from=saves, **named
    )


def serve(
    experiment: Experiment,
    root: str | os.PathLike[str],
    port: int,
    until: Callable[[], bool] = bool,
    interface: str | None = None,
) -> Stop:
    """Hosts the replay and the weights. It saves them now and then and at the end, and resumes.

    Args:
        experiment: The run's settings.
        root: The server's folder.
        port: The port to listen on.
        until: Ends it, as a signal does, by returning true.
        interface: As for `host`.

    Returns:
        Whether a signal ended it.

    Raises:
        ValueError: If the port is taken, or the folder was saved with other settings.
        OSError: If the last save fails. Those on the way are only logged.
    """
    stop = Stop()
    root = folder.path_of(root)
    saves = root / "replay"
    resumes = not archive.Archive(saves, formats.REPLAY).is_empty()
    resolved = resolving.resolve(experiment, root if resumes else None, remote=True)
    experiment = resolved.experiment
    with resolved.active(), folder.RunFolder(root, "serve") as run_folder:
        with building.make_eval_env(experiment, 1) as env:
            agent = building.make_agent(experiment, env)
        if resumes:
            identity.require_same_run(root, run_folder.stamp, experiment)
        replay = host(experiment, agent, port, saves if resumes else None, interface)
        with replay, stop.listening():
            audit = Audit(resolved.config, link.LEARNER_SETTINGS)
            audit.refuse_ignored()
            identity.record_settings(run_folder, resolved, audit.config_text())
            where = interface or gin.get_bindings(type(replay)).get("interface")
            console.say(
                f"Serving {replay.num_frames():,} items on port {port}, "
                + (f"interface {where}." if where else "to this machine only; see --interface.")
            )
            saved_at = time.monotonic()
            while not (stop.requested() or until()):
                time.sleep(_POLL_SECONDS)
                due = time.monotonic() - saved_at > experiment.server_checkpoint_seconds
                if due or replay.save_requested():
                    try:
                        replay.save(saves)
                    except OSError as error:
                        logging.error("Saving failed; the last save stays: %s", error)
                    saved_at = time.monotonic()
            console.say("Stopping: saving a checkpoint.")
            replay.save(saves)
    return stop
