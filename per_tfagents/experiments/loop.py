"""The training loop of `train` and `learn`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from absl import logging
from typing_extensions import Self

from per_tfagents._util import console, memory
from per_tfagents.agents import registry
from per_tfagents.environments import interface
from per_tfagents.experiments import building, evaluation, folder
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import identity, recipe, resolving
from per_tfagents.experiments.config.audit import Audit
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.distributed import link
from per_tfagents.experiments.distributed.learner import RemoteExperience
from per_tfagents.experiments.experience import AdvanceBeside, ExperienceSource, LocalExperience
from per_tfagents.experiments.folder import best_policy
from per_tfagents.experiments.folder.checkpoints import Best, Checkpoints
from per_tfagents.experiments.folder.metrics_file import MetricsFile, Record
from per_tfagents.experiments.folder.tensorboard import TensorBoard
from per_tfagents.experiments.logged.in_runs import OfflineExperience, RunDataset
from per_tfagents.experiments.run import Callback, Run, call_back
from per_tfagents.experiments.stopping import Stop
from per_tfagents.experiments.updating import Updates
from per_tfagents.replay.errors import ReplayTimeoutError

_SECONDS_WORTH_SAVING = 60


def _next_multiple(period: int, after: int) -> int:
    return (after // period + 1) * period


class Trainer:
    """Trains one run in one folder, which it resumes. Use it in a `with` block, and call `train`.

    Args:
        experiment: Its settings.
        root: Its folder.
        servers: The addresses of `serve` processes. With them, remote actors do the collecting.

    Attributes:
        run: What callbacks and the caller of `per_tfagents.train` see.
        source: What fills the buffer.
        stop: Whether a signal has asked the run to stop.

    Raises:
        ValueError: If a binding would have no effect, or the folder holds another run.
    """

    def __init__(
        self, experiment: Experiment, root: str | os.PathLike[str], servers: Sequence[str] = ()
    ) -> None:
        root = folder.path_of(root)
        resumes = Checkpoints.exist(root)
        defaults = link.earlier_defaults(experiment, servers[0]) if servers and not resumes else ()
        self._resolved = resolving.resolve(
            experiment, root if resumes else None, remote=bool(servers), defaults=defaults
        )
        self.experiment = experiment = self._resolved.experiment
        self.stop = Stop()
        self._advance_beside: AdvanceBeside | None = None
        self._seconds_before = 0.0
        self._training_since: float | None = None
        self._used_elsewhere = link.SERVER_SETTINGS if servers else ()
        self._has_checked_late_bindings = False
        self._callbacks: list[Callback] = []
        self._ended_by_callback = False
        self._folder_resources = contextlib.ExitStack()
        with self._resolved.active(), contextlib.ExitStack() as stack:
            stack.push(self._folder_resources)
            self._build(stack, root, servers)
            audit = Audit(self._resolved.config, self._used_elsewhere)
            audit.refuse_ignored()
            best = None
            if resumes := Checkpoints.exist(root):  # Only now is the folder locked.
                best = self._resume()
            else:
                self._start_afresh()
            if self._dataset is not None:
                self._dataset.fill(self.replay, is_new_run=not resumes)
            identity.record_settings(self.folder, self._resolved, audit.config_text())
            if self._resolved.facts["recipe"]:
                console.say(recipe.summary(experiment))
            self._saved_at = self.source.env_steps
            self._metrics = MetricsFile(self.folder, self.source.env_steps)
            own_values = interface.of_env(self._evaluator.env.prototype)
            self._best = best_policy.BestPolicy(
                self.folder, self.agent, self._greedy, own_values, best
            )
            parts = self.agent, self.replay, self.metrics, self._evaluator
            self.run = Run(self._resolved, root, *parts, stack.pop_all())

    def _build(self, stack: contextlib.ExitStack, root: Path, servers: Sequence[str]) -> None:
        experiment = self.experiment
        building.seed_globally(experiment)  # An environment's constructor may draw from NumPy's.
        eval_env = stack.enter_context(building.make_eval_env(experiment))
        self.agent = agent = building.make_agent(experiment, eval_env)
        if experiment.warm_start and not Checkpoints.exist(root):
            building.warm_start(experiment, agent, eval_env)
        self._greedy = registry.adapter_for(agent).greedy_policy(agent)
        self._evaluator = evaluation.Evaluator.of(experiment, eval_env, self._greedy)
        if experiment.log_info:  # Some keys appear only when an episode ends.
            self._evaluator.returns()
            evaluation.check_info_keys(self._evaluator.last_infos, experiment.log_info)
        self._dataset = dataset = (
            RunDataset(experiment, agent, eval_env, bool(servers), Checkpoints.exist(root))
            if experiment.dataset
            else None
        )
        role = "learn" if servers else "train"
        self.folder = self._folder_resources.enter_context(folder.RunFolder(root, role))
        self.source: ExperienceSource
        if servers:
            self.source = RemoteExperience(experiment, agent, servers, stack)
        elif experiment.dataset_use == "offline":
            self.source = OfflineExperience(experiment, agent, eval_env, stack)
        else:
            self.source = LocalExperience(experiment, agent, stack)
        self.replay = self.source.replay
        protected = dataset.protected if dataset else None
        self._checkpoints = Checkpoints(root, experiment, agent, self.replay, protected)
        self._tensorboard = TensorBoard(root / folder.TENSORBOARD, agent.train_step_counter)
        self._folder_resources.callback(self._tensorboard.close)
        trained_on = dataset.mixed_with(self.replay) if dataset else self.replay
        self._updates = Updates(experiment, agent, trained_on, self.stop, self._tensorboard)
        self._folder_resources.callback(self._updates.close)
        self.source.offer(self._updates)

    def _resume(self) -> Best | None:
        identity.require_same_run(self.folder.root, self.folder.stamp, self.experiment)
        counters, best = self._checkpoints.restore()
        self._seconds_before = counters["seconds"]
        self._updates.owed = counters.get("updates_owed", 0.0)
        building.seed_globally(self.experiment, counters["env_steps"])
        self.source.resume(counters)
        console.say(f"Resumed {self.folder.root} at {self.source.env_steps:,} steps.")
        return best

    def _start_afresh(self) -> None:
        """Keeps a new run apart from whatever an earlier one has left without a checkpoint."""
        root = self.folder.root
        if best_policy.exists(root):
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
        return self.run.train_steps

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

    def train(self, until: Callable[[], bool] = bool, callbacks: Sequence[Callback] = ()) -> None:
        """Trains to the last step or the target, or until asked to stop. However it ends, it saves.

        Raises:
            FloatingPointError: If the model diverges. Only the best policy is saved then.
            OSError: If the last save fails. Those on the way are only logged.
            ReplayTimeoutError: If the buffer blocks for longer than its time-out.
        """
        self._callbacks, self._ended_by_callback = list(callbacks), False
        has_warned = self._warn_if_too_short()
        self._seconds_before, self._training_since = self._seconds(), time.monotonic()
        steps, source, stop = self.experiment.steps, self.source, self.stop
        with self._resolved.active(), stop.listening():
            try:
                with (
                    console.progress_bar(steps, source.env_steps) as bar,
                    stop.interruptible(source),
                ):
                    while not (self._is_ending() or until()):
                        self._round()
                        bar.update(min(source.env_steps, steps) - bar.n)
                if stop.requested():
                    console.say(f"Stopping: saving a checkpoint at {source.env_steps:,} steps.")
                self._end_episodes()
            except BaseException as error:
                if not (stop.requested() and isinstance(error, KeyboardInterrupt)):  # The second.
                    self._save_what_is_sound()
                raise
            else:
                self.save()
            finally:
                self._seconds_before, self._training_since = self._seconds(), None
            if self.finished() or self._ended_by_callback:
                with stop.interruptible(source):
                    source.finish()
        if self.finished() and not (self.train_steps or has_warned):
            logging.warning("The run has ended before its first gradient step.")

    def _end_episodes(self) -> None:
        with self.stop.interruptible(self.source):
            self.source.end_episodes()

    def _save_what_is_sound(self) -> None:
        """Keeps what it can after a failure. One at the very start leaves the settings free."""
        if self.train_steps or self.metrics or self._seconds() > _SECONDS_WORTH_SAVING:
            for step in (self._end_episodes, self.save):
                try:
                    step()
                except FloatingPointError:
                    pass  # The last checkpoint stays.
                except Exception as error:  # noqa: BLE001  The first error is the one to raise.
                    logging.error("After the run failed, so did saving it: %s", error)

    def _is_ending(self) -> bool:
        return self.finished() or self.stop.requested() or self._ended_by_callback

    def _warn_if_too_short(self) -> bool:
        experiment, first_update_at = self.experiment, settings.first_update_at(self.experiment)
        if self.train_steps or experiment.steps >= first_update_at:
            return False
        logging.warning(
            "This run will end without a gradient step: it has %s steps, and initial_steps=%s, "
            "updates_per_step=%g and steps_per_call=%s put the first at step %s.",
            f"{experiment.steps:,}",
            f"{experiment.initial_steps:,}",
            experiment.updates_per_step,
            f"{experiment.steps_per_call:,}",
            f"{first_update_at:,.0f}",
        )
        return True

    def _round(self) -> None:
        """Collects, trains, and then evaluates and saves if either is due."""
        experiment, source = self.experiment, self.source
        eval_at = min(_next_multiple(experiment.eval_every, self._evaluated_at()), experiment.steps)
        save_at = _next_multiple(experiment.checkpoint_every, self._saved_at)
        self._collect_and_train(min(eval_at, save_at) - source.env_steps, eval_at)
        if source.env_steps >= eval_at:
            self._record_evaluation()
        if source.env_steps >= save_at and not self._is_ending():
            try:
                self.save()
            except ReplayTimeoutError:
                raise
            except OSError as error:
                self._saved_at = source.env_steps
                logging.error(
                    "Saving failed; the last checkpoint stays, and so does the run: %s", error
                )

    def _collect_and_train(self, at_most: int, eval_at: int) -> None:
        """Collects a round of steps, and takes the updates that are owed.

        With overlap, a round's updates are taken while the next round is collected. The first ones
        and those before an evaluation are taken at once, as all are without it. So are those that
        follow a refit: where each round has one, a stale posterior would try old actions again.
        """
        experiment, source, updates = self.experiment, self.source, self._updates
        before = source.env_steps
        try:
            if self._advance_beside and (calls := source.calls_to_make(updates.owed)):
                self._advance_beside(at_most, updates.beside(calls))
            else:
                source.advance(at_most, updates.owed)
        finally:
            steps_after_warm_up = max(source.env_steps - max(before, source.initial_steps), 0)
            updates.owed += steps_after_warm_up * experiment.updates_per_step
        if not self._advance_beside or updates.had_other_work or source.env_steps >= eval_at:
            is_first = updates.loss is None
            updates.take(source.calls_to_make(updates.owed))
            if is_first and updates.loss is not None:
                self._advance_beside = source.overlap_with(updates.train_step.traced)

    def evaluate(self) -> float:
        """Returns the greedy policy's mean return now. Nothing is recorded."""
        return self.run.evaluate()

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
            "eval_cut_episodes": self._evaluator.cut_episodes,
            **evaluation.info_means("eval", self._evaluator.last_infos, self.experiment.log_info),
            **self.source.report(),
            "loss": None if self._updates.loss is None else float(np.mean(self._updates.loss)),
            **self._updates.gauges.report(),
            **registry.adapter_for(self.agent).metrics(self.agent),
            "replay": self.replay.stats(),
        }
        try:
            self._ended_by_callback = call_back(self._callbacks, self.run, record)
        finally:
            self._keep(record | {"ended_by_callback": True} if self._ended_by_callback else record)

    def _keep(self, record: Record) -> None:
        self._metrics.append(record)
        self._best.offer(record["eval_return"], record["env_steps"])
        self._tensorboard.write(record)
        console.say(
            f"step {record['env_steps']:>9,}   return {record['eval_return']:9.5g}   "
            f"updates {record['train_steps']:>9,}   {record['seconds']:6.0f} s"
        )
        if self._updates.loss is not None and not self._has_checked_late_bindings:
            self._has_checked_late_bindings = True
            Audit(self._resolved.config, self._used_elsewhere).warn_of_pending()

    def save(self) -> None:
        """Saves a checkpoint, and then exports the best policy if it is new.

        Raises:
            FloatingPointError: If the model has diverged.
            OSError: If either cannot be written. The earlier ones stay.
        """
        counters = {
            **self.source.counters(),
            "train_steps": self.train_steps,
            "updates_owed": self._updates.owed,
            "seconds": self._seconds(),
        }
        try:
            self._metrics.flush()  # A checkpoint must not be ahead of its metrics.
            self._checkpoints.save(counters, self._best.best)
        except FloatingPointError:
            self._best.export()  # It is from before the divergence.
            raise
        else:
            self._saved_at = self.source.env_steps
            self._best.export()
        finally:
            memory.release()

    def release_folder(self) -> None:
        """Unlocks the folder, and leaves `run` open. Nothing may be trained or saved after this."""
        self._folder_resources.close()

    def close(self) -> None:
        """Closes the environments and the buffer, and unlocks the folder."""
        self.run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
