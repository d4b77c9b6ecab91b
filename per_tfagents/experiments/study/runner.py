"""Keeps a number of a study's runs going until all have ended, and shows their progress."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from per_tfagents._util import checks
from per_tfagents.experiments import console, folder
from per_tfagents.experiments.study import child, plan, state

_POLL_SECONDS = 0.1
# A wrapper such as `timeout` sends one request twice: to the process, and to its group.
_REPEAT_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Failure:
    """A run that failed.

    Attributes:
        name: Its folder's path within the study's.
        error: Its last error line.
        log: The file with all of its output.
    """

    name: str
    error: str
    log: Path


@dataclasses.dataclass
class Outcome:
    """How a study ended.

    Attributes:
        runs: How many runs the study has.
        finished: The names of those that are finished, now or from before.
        failures: Those that failed.
        signal: The number of the signal that stopped the study, if one did.
    """

    runs: int
    finished: list[str]
    failures: list[Failure] = dataclasses.field(default_factory=list)
    signal: int | None = None

    @property
    def exit_code(self) -> int:
        """The command's exit code: 128 plus the signal, or else 1 after a failure, or else 0."""
        return 128 + self.signal if self.signal else int(bool(self.failures))

    def summary(self) -> str:
        """Returns lines that count the finished runs, and name each failed one."""
        lines = [f"{len(self.finished)} of {self.runs} runs are finished."]
        if self.signal:
            lines.append("The study was stopped. The same command goes on with it.")
        for failure in self.failures:
            lines += [f"{failure.name} failed: {failure.error}", f"  Its log is {failure.log}"]
        return "\n".join(lines)


def run(study: plan.Study, jobs: int = 1) -> Outcome:
    """Trains those of a study's runs that are not finished. One that fails does not end the rest.

    After Ctrl-C or SIGTERM the runs in progress save, and no more start. A second signal ends
    them at once.

    Args:
        study: Its settings.
        jobs: How many runs train at a time.

    Returns:
        Which runs are finished, and which failed.

    Raises:
        ValueError: If a setting cannot be varied as asked, or the folder holds another study.
            No run has started then.
    """
    jobs = checks.integer("jobs", jobs)
    with state.own_configs(folder.path_of(study.root_dir)):
        planned = plan.make(study)
        state.claim_folder(planned)
        return _Runner(planned, jobs).run()


class _Runner:
    """The runs that wait, those in progress, and the outcome so far."""

    def __init__(self, planned: plan.Plan, jobs: int) -> None:
        finished = [each for each in planned.runs if state.is_finished(each)]
        self._root = planned.root
        self._outcome = Outcome(len(planned.runs), [each.name for each in finished])
        self._waiting = collections.deque(each for each in planned.runs if each not in finished)
        self._children: list[child.Child] = []
        self._jobs = min(jobs, len(self._waiting))
        self._total_steps = sum(each.steps for each in planned.runs)
        self._steps_of_ended = sum(each.steps for each in finished)
        self._signal_times: list[float] = []

    def run(self) -> Outcome:
        outcome = self._outcome
        if not self._waiting:
            return outcome
        console.say(
            f"Training {len(self._waiting)} of {outcome.runs} runs in {self._root}, "
            f"{self._jobs} at a time."
        )
        bar = tqdm(total=self._total_steps, initial=self._steps_of_ended, unit="step", disable=None)
        with self._listening(), bar:
            try:
                while (self._waiting or self._children) and not outcome.signal:
                    if self._waiting and len(self._children) < self._jobs:
                        self._start(self._waiting.popleft())
                        continue
                    time.sleep(_POLL_SECONDS)
                    self._collect_ended()
                    steps = self._steps_of_ended + sum(each.steps() for each in self._children)
                    bar.set_description(f"{len(outcome.finished)}/{outcome.runs} runs", False)
                    bar.update(max(steps - bar.n, 0))
            finally:
                self._stop_children()
        return outcome

    def _start(self, planned: plan.PlannedRun) -> None:
        try:
            self._children.append(child.Child(planned, child.environment(self._jobs)))
        except OSError as error:
            self._note_end(planned, f"It could not be started: {error}")
        else:
            console.say(f"Started {planned.name}.")

    def _collect_ended(self) -> None:
        for each in list(self._children):
            if (code := each.exit_code()) is not None:
                self._children.remove(each)
                # A run that was asked to stop exits with 1 only on an error, such as a failed save.
                if code in (0, 1) or not self._outcome.signal:
                    self._note_end(each.run, each.error() if code else None)

    def _note_end(self, planned: plan.PlannedRun, error: str | None) -> None:
        outcome = self._outcome
        if error is None:
            outcome.finished.append(planned.name)
        else:
            outcome.failures.append(Failure(planned.name, error, planned.log))
        self._steps_of_ended += planned.steps
        count = f"{len(outcome.finished) + len(outcome.failures)} of {outcome.runs}"
        console.say(f"{'Finished' if error is None else 'Failed'} {planned.name} ({count}).")

    def _stop_children(self) -> None:
        for each in self._children:
            each.ask_to_stop()
        if self._children:
            console.say("Stopping: the runs in progress are saving. Another signal ends them now.")
        while self._children:
            time.sleep(_POLL_SECONDS)
            self._collect_ended()
            times = self._signal_times
            if times and times[-1] - times[0] > _REPEAT_SECONDS:
                while self._children:
                    self._children.pop().kill()

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Inside the block, signals are only noted. They reach only the main thread."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        # A terminal that closes does not reach the children. `nohup` asks for it to be ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []

        def handle(number: int, _: object) -> None:
            self._outcome.signal = self._outcome.signal or number
            self._signal_times.append(time.monotonic())

        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
