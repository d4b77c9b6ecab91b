"""The training loop of `train` and `learn`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import gin
import numpy as np
import tensorflow as tf
from absl import logging
from tqdm import tqdm

from per_tfagents._util import memory
from per_tfagents.experiments import acting, board, factories, supplies
from per_tfagents.experiments.best_policy import BestPolicy
from per_tfagents.experiments.checkpoints import Checkpoints
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.experiments.folder import RunFolder
from per_tfagents.experiments.stopping import Stop
from per_tfagents.training import train_step

_AGENT_SUMMARY_PERIOD = 1000  # Train steps; only an agent outside XLA writes its own summaries.


def _next_multiple(period: int, after: int) -> int:
    return (after // period + 1) * period


class Run:
    """One run in one folder, which it resumes. With `servers`, remote actors collect."""

    def __init__(
        self, experiment: Experiment, root: str | os.PathLike[str], servers: Sequence[str] = ()
    ) -> None:
        self.experiment = experiment
        self.stop = Stop()
        self.train_steps = 0
        self._loss: Any = None
        with contextlib.ExitStack() as stack:
            self._build(stack, root, servers)
            self._resume()
            self._resources = stack.pop_all()

    def _build(self, stack: contextlib.ExitStack, root: Any, servers: Sequence[str]) -> None:
        experiment = self.experiment
        eval_env = stack.enter_context(experiment.make_eval_env())
        self.agent = agent = experiment.make_agent(eval_env)
        self.folder = stack.enter_context(RunFolder(root, "learn" if servers else "train"))
        self.supply: supplies.Supply = (
            supplies.RemoteSupply(experiment, agent, servers, stack)
            if servers
            else supplies.LocalSupply(experiment, agent, stack)
        )
        self.replay = self.supply.replay
        factories.refuse_bindings(train_step.make_train_step, ["batch_size", "steps_per_call"])
        self._train_step = train_step.make_train_step(
            agent, self.replay, experiment.batch_size, experiment.steps_per_call
        )
        self._train_step.around_between_steps = self.stop.at_once
        self._evaluator = acting.Evaluator(
            eval_env, agent.policy, experiment.eval_seed, experiment.eval_max_steps
        )
        self._checkpoints = Checkpoints(
            self.folder.root, agent, self.replay, experiment.env, experiment.keep_checkpoints
        )

    def _resume(self) -> None:
        experiment = self.experiment
        counters = self._checkpoints.restore() or {"train_steps": 0, "seconds": 0.0}
        self.train_steps = counters["train_steps"]
        self._seconds_before = counters["seconds"]
        self._owed = counters.get("updates_owed", 0.0)
        self.supply.resume(counters)
        self._saved_at = self.supply.env_steps
        name = experiment.name or experiment.env
        self.folder.describe(
            gin.operative_config_str(), name=name, env=experiment.env, seed=experiment.seed
        )
        self.metrics = self.folder.rewind_metrics(self.supply.env_steps)
        self._best = BestPolicy(self.folder.root, self.agent)
        if self.supply.env_steps:
            print(f"Resumed {self.folder.root} at {self.supply.env_steps:,} steps.", flush=True)

    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._started

    def _evaluated_at(self) -> int:
        return self.metrics[-1]["env_steps"] if self.metrics else 0

    def reached_target(self) -> bool:
        target = self.experiment.target_return
        return (
            target is not None and bool(self.metrics) and self.metrics[-1]["eval_return"] >= target
        )

    def finished(self) -> bool:
        return self.reached_target() or self._evaluated_at() >= self.experiment.steps

    def train(self, until: Callable[[], bool] = bool) -> None:
        """Trains to the last step, the target return, `until()` or a signal; then saves."""
        self._started = time.monotonic()
        counter = self.agent.train_step_counter
        writer = tf.summary.create_file_writer(str(self.folder.root / "tensorboard"))
        bar = tqdm(
            total=self.experiment.steps, initial=self.supply.env_steps, unit="step", disable=None
        )
        with (
            contextlib.closing(writer),
            writer.as_default(),
            tf.summary.record_if(
                lambda: tf.executing_eagerly() or tf.equal(counter % _AGENT_SUMMARY_PERIOD, 0)
            ),
            bar,
            self.stop.listening(self.supply.connections),
        ):
            while not (self.finished() or self.stop.requested() or until()):
                self._round()
                bar.update(min(self.supply.env_steps, self.experiment.steps) - bar.n)
        if self.stop.requested():
            print(f"Stopping: saving a checkpoint at {self.supply.env_steps:,} steps.", flush=True)
            self.save()
        else:
            with self.stop.listening():  # A first signal must not cut the last save short.
                self.save()
        if self.finished():
            self.supply.finish()

    def _round(self) -> None:
        experiment, supply = self.experiment, self.supply
        before = supply.env_steps
        eval_at = min(_next_multiple(experiment.eval_every, self._evaluated_at()), experiment.steps)
        save_at = _next_multiple(experiment.checkpoint_every, self._saved_at)
        supply.advance(min(eval_at, save_at) - before, self._owed)
        warm = max(before, experiment.initial_steps)
        self._owed += max(supply.env_steps - warm, 0) * experiment.updates_per_step
        self._take_updates()
        if supply.env_steps >= eval_at:
            self._record_evaluation()
        if supply.env_steps >= save_at and not (self.finished() or self.stop.requested()):
            try:
                self.save()
            except (OSError, tf.errors.OpError, RuntimeError) as error:
                if isinstance(error, TimeoutError):
                    raise
                self._saved_at = supply.env_steps
                logging.error(
                    "Saving failed; the last checkpoint stays, and so does the run: %s", error
                )

    def _take_updates(self) -> None:
        steps = self.experiment.steps_per_call
        for _ in range(self.supply.calls_to_make(self._owed)):
            if self.stop.requested():
                return
            if self._loss is None:
                with self.stop.at_once():
                    self.replay.flush()
                    self._train_step.prepare()
            self._loss = self._train_step().loss
            self.train_steps += steps
            self._owed = max(self._owed - steps, 0.0)

    def evaluate(self) -> float:
        """The greedy policy's mean return now. Nothing is recorded."""
        return float(np.mean(self._evaluator.returns()))  # type: ignore[arg-type]

    def _record_evaluation(self) -> None:
        returns = self._evaluator.returns(self.stop.requested)
        if returns is None:
            return
        record = {
            "env_steps": self.supply.env_steps,
            "train_steps": int(self.agent.train_step_counter),
            "seconds": round(self._seconds(), 3),
            "eval_return": float(returns.mean()),
            "eval_return_std": float(returns.std()),
            **self.supply.report(),
            "loss": None if self._loss is None else float(np.mean(self._loss)),
            "replay": self.replay.stats(),
        }
        self.folder.append_metrics(record)
        self.metrics.append(record)
        self._best.offer(record["eval_return"], record["env_steps"])
        board.write(record)
        tqdm.write(
            f"step {record['env_steps']:>9,}   return {record['eval_return']:8.1f}   "
            f"updates {record['train_steps']:>9,}   {record['seconds']:6.0f} s"
        )

    def save(self) -> None:
        counters = {
            **self.supply.counters(),
            "train_steps": int(self.agent.train_step_counter),
            "updates_owed": self._owed,
            "seconds": self._seconds(),
        }
        self._checkpoints.save(counters)
        self._saved_at = self.supply.env_steps
        self._best.export()
        memory.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()
