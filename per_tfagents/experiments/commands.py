"""What the commands that need TensorFlow do with their flags."""

from __future__ import annotations

import secrets
from argparse import Namespace
from typing import Any

import numpy as np

from per_tfagents._util import console
from per_tfagents.experiments import api, folder, stopping
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.distributed import actor, server
from per_tfagents.experiments.logged import recording
from per_tfagents.experiments.study import plan, runner


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _experiment(args: Namespace, root_dir: str | None, *first: str) -> settings.Experiment:
    """Reads the config. Without --gin_file, a run goes on with the one in its folder."""
    saved = folder.path_of(root_dir or "") / folder.CONFIG
    files = args.gin_file or ([str(saved)] if root_dir and saved.exists() else [])
    return settings.load_config(files, [*first, *args.gin_bindings], **_given(args, *args.settings))


def train(args: Namespace) -> None:
    """Trains or resumes a run. With servers, it is their learner."""
    servers = getattr(args, "server_address", ())
    api.train(_experiment(args, args.root_dir), args.root_dir, server_address=servers).close()


def evaluate(args: Namespace) -> None:
    """Plays a run's best policy."""
    root = folder.path_of(args.root_dir)
    folder.read_stamp(root)
    files = [str(root / folder.CONFIG), *args.gin_file]
    experiment = settings.read(files, args.gin_bindings, _given(args, "env"), ["Experiment.env"])
    returns = api.evaluate(experiment, root, args.episodes, args.seed, args.video)
    print(
        f"Mean return {returns.mean():.5g} (std {returns.std():.3g}) over {len(returns)} episodes."
    )


def record(args: Namespace) -> None:
    """Saves that policy's episodes as a dataset."""
    options = _given(args, "episodes", "seed")
    dataset = recording.record_minari_dataset(args.root_dir, args.dataset, **options)
    mean = np.mean([episode.rewards.sum() for episode in dataset.iterate_episodes()])
    print(f"Recorded {dataset.id}: {dataset.total_episodes} episodes, with mean return {mean:.5g}.")


def study(args: Namespace) -> int:
    """Trains each combination on several seeds."""
    shared = _given(args, *args.settings)
    seeds = args.seeds, shared.pop("seed", 0)
    config = args.gin_file, args.gin_bindings
    planned = plan.Study(args.root_dir, *config, args.vary, *seeds, shared, args.arms)
    outcome = runner.run(planned, args.jobs)
    console.say(outcome.summary())
    return outcome.exit_code


def inspect(args: Namespace) -> None:
    """Shows what a run's buffer replays."""
    print(api.inspect_run(args.folder, args.output))


def serve(args: Namespace) -> int:
    """Hosts a replay."""
    experiment = _experiment(args, args.root_dir)
    return _code(server.serve(experiment, args.root_dir, args.port, interface=args.interface))


def collect(args: Namespace) -> int:
    """Acts, and writes to that replay."""
    experiment = _experiment(args, None, f"Experiment.seed = {secrets.randbits(31)}")
    return _code(actor.collect(experiment, args.server_address))


def _code(stop: stopping.Stop) -> int:
    return 128 + stop.signal if stop.signal else 0
