"""The training loop of `train` and `learn`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from absl import logging
from tqdm import tqdm
from typing_extensions import Self

from per_tfagents._compat import graphs
from per_tfagents._util import memory
from per_tfagents.agents import registry
from per_tfagents.experiments import acting, best_policy, bindings, comparison, console, folder
from per_tfagents.experiments.checkpoints import Checkpoints
from per_tfagents.experiments.distributed import link
from per_tfagents.experiments.distributed.learner import RemoteExperience
from per_tfagents.experiments.experience import ExperienceSource, LocalExperience
from per_tfagents.experiments.metrics_file import MetricsFile, Record
from per_tfagents.experiments.settings import Experiment
from per_tfagents.experiments.stopping import Stop
from per_tfagents.experiments.tensorboard import TensorBoard
from per_tfagents.replay.errors import ReplayTimeoutError
from per_tfagents.training import train_step


def _next_multiple(period: int, after: int) -> int:
    return (after // period + 1) * period


class Run:
    """One run in one folder, which it resumes. Use it in a `with` block, and call `train`.

    Args:
        experiment: Its settings.
        root: Its folder.
        servers: The addresses of `serve` processes. With them, remote actors do the collecting.

    Attributes:
        agent: The agent.
        replay: Its buffer.
        source: What fills the buffer.
        stop: Whether a signal has asked the run to stop.

    Raises:
        ValueError: If a binding would have no effect, or the folder holds another run.
    """

    def __init__(
        self, experiment: Experiment, root: str | os.PathLike[str], servers: Sequence[str] = ()
    ) -> None:
        self.experiment = experiment
        self.stop = Stop()
        self._loss: tf.Tensor | None = None
        self._updates_owed = 0.0
        self._seconds_before = 0.0
        self._training_since: float | None = None
        self._used_elsewhere = link.SERVER_SETTINGS if servers else ()
        self._has_checked_late_bindings = False
        with contextlib.ExitStack() as stack:
            self._build(stack, root, servers)
            audit = bindings.Audit(self._used_elsewhere)
            audit.refuse_ignored()
            if self._checkpoints.exist():
                self._resume()
            else:
                self._start_afresh()
            comparison.record_settings(self.folder, experiment, audit.config_text())
            self._saved_at = self.source.env_steps
            self._metrics = MetricsFile(self.folder, self.source.env_steps)
            self._best = best_policy.BestPolicy(self.folder, self.agent, self._greedy_policy)
            self._resources = stack.pop_all()

    def _build(
        self, stack: contextlib.ExitStack, root: str | os.PathLike[str], servers: Sequence[str]
    ) -> None:
        experiment = self.experiment
        eval_env = stack.enter_context(experiment.make_eval_env())
        self.agent = agent = experiment.make_agent(eval_env)
        self.folder = stack.enter_context(folder.RunFolder(root, "learn" if servers else "train"))
        self.source: ExperienceSource = (
            RemoteExperience(experiment, agent, servers, stack)
            if servers
            else LocalExperience(experiment, agent, stack)
        )
        self.replay = self.source.replay
        self._train_step = train_step.make_train_step(
            agent, self.replay, experiment.batch_size, experiment.steps_per_call
        )
        self._train_step.around_between_steps = self.stop.at_once
        self._greedy_policy = registry.adapter_for(agent).greedy_policy(agent)
        self._evaluator = acting.Evaluator(
            eval_env, self._greedy_policy, experiment.eval_seed, experiment.eval_max_steps
        )
        self._checkpoints = Checkpoints(
            self.folder.root, agent, self.replay, experiment.env, experiment.keep_checkpoints
        )
        self._tensorboard = TensorBoard(
            self.folder.root / folder.TENSORBOARD, agent.train_step_counter
        )
        stack.callback(self._tensorboard.close)

    def _resume(self) -> None:
        comparison.require_same_run(self.folder, self.experiment)
        counters = self._checkpoints.restore()
        self._seconds_before = counters["seconds"]
        self._updates_owed = counters.get("updates_owed", 0.0)
        self.source.resume(counters)
        console.say(f"Resumed {self.folder.root} at {self.source.env_steps:,} steps.")

    def _start_afresh(self) -> None:
        """Keeps a new run apart from whatever an earlier one has left without a checkpoint."""
        root = self.folder.root
        if best_policy.exists(root):  # A policy is exported only after a checkpoint.
            raise ValueError(
                f"{root} has a trained policy but no checkpoints, so its run cannot go on. Put "
                "checkpoints/ back, or start in a new folder. eval and report still work on it."
            )
        metrics = root / folder.METRICS
        if metrics.exists() and metrics.stat().st_size:
            kept = self.folder.set_aside(folder.METRICS, folder.TENSORBOARD)
            if (root / folder.CONFIG).exists():
                self.folder.keep_copy(folder.CONFIG)
            logging.warning("%s has no checkpoint. Its run starts again; see %s.", root, kept)

    @property
    def train_steps(self) -> int:
        """The gradient steps taken so far."""
        return int(graphs.read(self.agent.train_step_counter))

    @property
    def metrics(self) -> list[Record]:
        """The record of each evaluation so far."""
        return self._metrics.records

    def _seconds(self) -> float:
        since = self._training_since
        return self._seconds_before + (0.0 if since is None else time.monotonic() - since)

    def _evaluated_at(self) -> int:
        return self.metrics[-1]["env_steps"] if self.metrics else 0

    def reached_target(self) -> bool:
        """Returns whether the last evaluation reached `target_return`."""
        target = self.experiment.target_return
        return (
            target is not None and bool(self.metrics) and self.metrics[-1]["eval_return"] >= target
        )

    def finished(self) -> bool:
        """Returns whether the run has reached its target, or has evaluated its last step."""
        return self.reached_target() or self._evaluated_at() >= self.experiment.steps

    def train(self, until: Callable[[], bool] = bool) -> None:
        """Trains to the last step, the target return, `until()` or a signal, and then saves.

        Raises:
            FloatingPointError: If the model diverges. Nothing is saved then.
            OSError: If the last save fails. Those on the way are only logged.
            ReplayTimeoutError: If the buffer blocks for longer than its time-out.
        """
        has_warned = self._warn_if_too_short()
        self._seconds_before, self._training_since = self._seconds(), time.monotonic()
        steps, source, stop = self.experiment.steps, self.source, self.stop
        with stop.listening():
            bar = tqdm(total=steps, initial=source.env_steps, unit="step", disable=None)
            with bar, stop.interruptible(source):
                while not (self.finished() or stop.requested() or until()):
                    self._round()
                    bar.update(min(source.env_steps, steps) - bar.n)
            if stop.requested():
                console.say(f"Stopping: saving a checkpoint at {source.env_steps:,} steps.")
            try:
                self.save()
            finally:
                self._seconds_before, self._training_since = self._seconds(), None
            if self.finished():
                with stop.interruptible(source):
                    source.finish()
        if self.finished() and not (self.train_steps or has_warned):
            logging.warning("The run has ended before its first gradient step.")

    def _warn_if_too_short(self) -> bool:
        experiment = self.experiment
        if self.train_steps or experiment.steps >= experiment.first_update_at:
            return False
        logging.warning(
            "This run will end without a gradient step: it has %s steps, and initial_steps=%s, "
            "updates_per_step=%g and steps_per_call=%s put the first update at step %s.",
            f"{experiment.steps:,}",
            f"{experiment.initial_steps:,}",
            experiment.updates_per_step,
            f"{experiment.steps_per_call:,}",
            f"{experiment.first_update_at:,.0f}",
        )
        return True

    def _round(self) -> None:
        """Collects, trains, and then evaluates and saves if either is due."""
        experiment, source = self.experiment, self.source
        before = source.env_steps
        eval_at = min(_next_multiple(experiment.eval_every, self._evaluated_at()), experiment.steps)
        save_at = _next_multiple(experiment.checkpoint_every, self._saved_at)
        source.advance(min(eval_at, save_at) - before, self._updates_owed)
        steps_after_warm_up = max(source.env_steps - max(before, experiment.initial_steps), 0)
        self._updates_owed += steps_after_warm_up * experiment.updates_per_step
        if calls := source.calls_to_make(self._updates_owed):
            with self._tensorboard.recording():
                self._take_updates(calls)
        if source.env_steps >= eval_at:
            self._record_evaluation()
        if source.env_steps >= save_at and not (self.finished() or self.stop.requested()):
            try:
                self.save()
            except ReplayTimeoutError:
                raise
            except OSError as error:
                self._saved_at = source.env_steps
                logging.error(
                    "Saving failed; the last checkpoint stays, and so does the run: %s", error
                )

    def _take_updates(self, calls: int) -> None:
        if self._loss is None:
            with self.stop.at_once():
                self.replay.flush()
                self._train_step.prepare()
        for _ in range(calls):
            if self.stop.requested():
                return
            before, taken = self.train_steps, None
            try:
                self._loss = self._train_step().loss
                taken = self.experiment.steps_per_call
            finally:  # A call that a signal cuts short may have taken any number of its steps.
                taken = taken or self.train_steps - before
                self._updates_owed = max(self._updates_owed - taken, 0.0)

    def evaluate(self) -> float:
        """Returns the greedy policy's mean return now. Nothing is recorded."""
        return float(self._evaluator.returns().mean())

    def _record_evaluation(self) -> None:
        returns = self._evaluator.returns(self.stop.requested)
        if self.stop.requested():
            return
        record = {
            "env_steps": self.source.env_steps,
            "train_steps": self.train_steps,
            "seconds": round(self._seconds(), 3),
            "eval_return": float(returns.mean()),
            "eval_return_std": float(returns.std()),
            **self.source.report(),
            "loss": None if self._loss is None else float(np.mean(self._loss)),
            "replay": self.replay.stats(),
        }
        self._metrics.append(record)
        self._best.offer(record["eval_return"], record["env_steps"])
        self._tensorboard.write(record)
        console.say(
            f"step {record['env_steps']:>9,}   return {record['eval_return']:8.1f}   "
            f"updates {record['train_steps']:>9,}   {record['seconds']:6.0f} s"
        )
        if self._loss is not None and not self._has_checked_late_bindings:
            self._has_checked_late_bindings = True
            bindings.Audit(self._used_elsewhere).warn_of_pending()

    def save(self) -> None:
        """Saves a checkpoint, and then exports the best policy if it is new.

        Raises:
            FloatingPointError: If the model has diverged.
            OSError: If either cannot be written. The earlier ones stay.
        """
        counters = {
            **self.source.counters(),
            "train_steps": self.train_steps,
            "updates_owed": self._updates_owed,
            "seconds": self._seconds(),
        }
        try:
            self._metrics.flush()  # A checkpoint must not be ahead of its metrics.
            self._checkpoints.save(counters)
            self._saved_at = self.source.env_steps
            self._best.export()
        finally:
            memory.release()

    def close(self) -> None:
        """Closes the environments and the buffer, and unlocks the folder."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
