"""Trains, loads and evaluates runs. The commands are calls to these functions."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from per_tfagents._util import checks, console, limits
from per_tfagents.agents import registry
from per_tfagents.experiments import acting, building, folder, video
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import identity, resolving
from per_tfagents.experiments.config.audit import Audit
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.evaluation import Evaluator
from per_tfagents.experiments.folder import best_policy, metrics_file
from per_tfagents.experiments.folder.checkpoints import Checkpoints
from per_tfagents.experiments.loop import Trainer
from per_tfagents.experiments.run import Callback, Run, checked_callbacks
from per_tfagents.replay.reverb import library


def train(
    experiment: Experiment,
    root_dir: str | os.PathLike[str] | None = None,
    callbacks: Iterable[Callback] = (),
    *,
    server_address: Sequence[str] = (),
    verbose: bool = True,
) -> Run:
    """Trains an experiment in a folder, or goes on with the run that is there.

    It seeds the global random generators of TensorFlow, NumPy and Python. A failure first saves
    what is sound. On the main thread, so do Ctrl-C and SIGTERM.

    Args:
        experiment: The settings.
        root_dir: The run's folder. The default is `runs/NAME/seed_N`.
        callbacks: Functions `callback(run, record)`, called after each evaluation. Keys that they
            add to the record are logged. One that returns True ends the run, with a checkpoint.
            If one raises, its error follows a checkpoint.
        server_address: The "host:port" of each `serve`. Remote actors then do the collecting.
        verbose: Whether to print a line for each evaluation, and a progress bar on a terminal.

    Returns:
        The run, which is still open. Its folder is free for another call.

    Raises:
        ValueError: If a setting is wrong or would have no effect, or the folder holds another run.
        RuntimeError: If the folder is in use.
        FloatingPointError: If the model diverges. The last checkpoint and the best policy stay.
        OSError: If the last checkpoint cannot be written.
    """
    listed = checked_callbacks(callbacks)
    servers = [server_address] if isinstance(server_address, str) else list(server_address)
    root = default_root(experiment) if root_dir is None else root_dir
    with console.speaking(verbose), contextlib.ExitStack() as on_error:
        trainer = on_error.enter_context(Trainer(experiment, root, servers))
        console.say(f"Training on {settings.env_name(trainer.experiment)} in {root}.")
        trainer.train(callbacks=listed)
        _say_whether_target_was_reached(trainer)
        if trainer.stop.signal is not None:
            signal.raise_signal(trainer.stop.signal)  # The program's own handler is back.
        trainer.release_folder()
        on_error.pop_all()
    return trainer.run


def _say_whether_target_was_reached(trainer: Trainer) -> None:
    if trainer.experiment.target_return is None or not trainer.finished():
        return
    steps = trainer.metrics[-1]["env_steps"]
    if trainer.reached_target():
        console.say(f"Reached the target return at {steps:,} steps.")
    else:
        best = max(record["eval_return"] for record in trainer.metrics)
        console.say(
            f"Ended at {steps:,} steps without reaching the target return of "
            f"{trainer.experiment.target_return:g}. The best evaluation was {best:g}."
        )


def default_root(experiment: Experiment) -> Path:
    """Returns `runs/NAME/seed_N`. The environment joins the name if another one has that folder."""
    env = settings.env_name(experiment)
    if (path := Path(experiment.name or env)).anchor or ".." in path.parts:
        raise ValueError(f"The name {str(path)!r} leads out of runs/. Give another, or a root_dir.")
    names = [experiment.name or env, f"{experiment.name}-{env}".replace("/", "-").replace(":", "-")]
    usual, other = (Path("runs", name, f"seed_{experiment.seed}") for name in names)
    return other if other.exists() or folder.stamp_if_any(usual).get("env", env) != env else usual


def load_run(root_dir: str | os.PathLike[str], experiment: Experiment | None = None) -> Run:
    """Loads the newest checkpoint of a run, for analysis. It changes nothing on disk.

    Args:
        root_dir: The folder of a run, which may still be training.
        experiment: The run's experiment. It is needed only if that has Python objects which gin
            could not write down, such as a function that makes the environment.

    Returns:
        The run. A learner's has no buffer, and nor has a Reverb run where there is no Reverb.

    Raises:
        ValueError: If the folder is no run, has no intact checkpoint, or lacks its experiment.
    """
    root = folder.path_of(root_dir)
    stamp = folder.read_stamp(root)
    if stamp["role"] == "serve":
        raise ValueError(f"{root} is a server's folder. The agent is in the learner's.")
    if not Checkpoints.exist(root):
        raise ValueError(f"{root} has no checkpoint yet.")
    resolved = resolving.resolve(experiment or settings.load_config(root / folder.CONFIG), root)
    experiment = resolved.experiment
    with resolved.active(), contextlib.ExitStack() as stack:
        env = stack.enter_context(building.make_eval_env(experiment))
        agent = building.make_agent(experiment, env, seeded=False)
        acting.Actor(agent.collect_policy, env)  # DDPG makes its noise variable when it first acts.
        identity.require_same_run(root, stamp, experiment)
        why_not = _why_no_buffer(stamp["role"], experiment)
        replay = (
            None if why_not else stack.enter_context(building.make_replay(experiment, agent, env))
        )
        Checkpoints(root, experiment, agent, replay).restore()
        policy = registry.adapter_for(agent).greedy_policy(agent)
        evaluator = Evaluator.of(experiment, env, policy)
        metrics, resources = metrics_file.read(root), stack.pop_all()
    return Run(resolved, root, agent, replay or why_not, metrics, evaluator, resources)


def inspect_run(
    root_dir: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    experiment: Experiment | None = None,
) -> str:
    """Shows what the buffer of a run's newest checkpoint replays. It changes nothing in the run.

    Args:
        root_dir: The folder of a run.
        output: A .png, .svg or .pdf to draw into.
        experiment: As for `load_run`.

    Returns:
        A summary, with the items of the highest priority.

    Raises:
        ValueError: As `load_run` does, or if the buffer is empty or the file has another suffix.
        RuntimeError: If the run's buffer cannot be loaded here.
    """
    from per_tfagents.experiments.report import replayed  # Training does without its imports.

    with load_run(root_dir, experiment) as run:
        return replayed.make(run.replay, None if output is None else folder.path_of(output))


def _why_no_buffer(role: str, experiment: Experiment) -> str:
    if role == "learn":
        return "a learner's items are on its servers."
    if experiment.buffer == "reverb" and not library.is_available():
        return "it needs Reverb, which exists for Python 3.10 and 3.11 on x86-64 Linux."
    return ""


def evaluate(
    experiment: Experiment,
    root: Path,
    episodes: int | None = None,
    seed: int | None = None,
    video_file: Path | None = None,
) -> np.ndarray:
    """Plays a run's best policy. The episodes are new, and not those on which it was selected.

    Args:
        experiment: The run's settings.
        root: The run's folder.
        episodes: Replaces `Experiment.eval_episodes`.
        seed: Replaces the seed of the evaluation.
        video_file: An .mp4 or a .gif to film the first episode into.

    Returns:
        Each episode's return.

    Raises:
        ValueError: If the run has no policy, or an argument or a binding is wrong.
    """
    if episodes is not None:
        episodes = checks.integer("episodes", episodes, 1, limits.NUM_ENVS)
    if video_file is not None:
        video.check(video_file)
    policy, resolved = best_policy.load(root).policy, resolving.resolve(experiment)
    experiment = resolved.experiment
    seed = settings.eval_seed(experiment, after_training=True) if seed is None else seed
    episodes, limit = episodes or experiment.eval_episodes, experiment.eval_max_steps
    with resolved.active():
        building.seed_globally(experiment)
        with building.make_eval_env(experiment, episodes) as env:
            Audit(resolved.config).refuse_ignored(all_built=False)
            returns = Evaluator(env, policy, seed, limit, episodes).returns_for_a_user()
        if video_file is not None:
            with building.make_eval_env(experiment, 1, render_mode="rgb_array") as env:
                evaluator = Evaluator(env, policy, seed, limit, 1)
                video.record(evaluator, getattr(policy, "action_statistics", None), video_file)
    return returns
