"""Maps a `train` process over a study's runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent import futures

from tqdm import tqdm

from per_tfagents._util import checks, console
from per_tfagents.experiments.study import plan

TRAIN_COMMAND = (sys.executable, "-m", "per_tfagents", "train")
# TensorFlow's threads between operations are left alone, because an operation may block on another.
_THREAD_COUNTS = (
    "TF_NUM_INTRAOP_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)
# The command's own one-line message, or the line of a traceback that names the exception.
_ERROR_LINE = re.compile(r"^(?:per-tfagents train: (.+)|([\w.]*(?:Error|Exception)\b.*))$", re.M)
# A wrapper such as `timeout` sends one request twice: to the process, and to its group.
_REPEAT_SECONDS = 0.5


@dataclasses.dataclass
class Outcome:
    """How a study ended.

    Attributes:
        runs: How many runs the study has.
        finished: The names of those that are finished, now or from before.
        failures: What went wrong with each one that failed, by its name.
        signal: The number of the signal that stopped the study, if one did.
    """

    runs: int
    finished: list[str]
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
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
        return "\n".join(lines + [f"{name} failed: {why}" for name, why in self.failures.items()])


def run(study: plan.Study, jobs: int = 1) -> Outcome:
    """Trains those of a study's runs that are not finished. One that fails does not end the rest.

    After Ctrl-C or SIGTERM the runs in progress save, and no more start. A second signal ends
    them at once.

    Args:
        study: Its settings.
        jobs: How many runs train at a time.

    Raises:
        ValueError: If a setting cannot be varied as asked, or the folder holds another study.
            No run has started then.
    """
    jobs = checks.integer("jobs", jobs)
    runs = plan.make(study)
    flags = {each.name: each.write_config() for each in runs if not each.is_finished()}
    outcome = Outcome(len(runs), [each.name for each in runs if each.name not in flags])
    if not flags:
        return outcome
    jobs = min(jobs, len(flags))
    console.say(f"Training {len(flags)} of {len(runs)} runs in {study.root_dir}, {jobs} at a time.")
    processes = _Processes(outcome, _variables(jobs))
    with processes.listening(), futures.ThreadPoolExecutor(jobs) as pool:
        ends = [pool.submit(processes.train, r, flags[r.name]) for r in runs if r.name in flags]
        for end in tqdm(futures.as_completed(ends), total=len(ends), unit="run", disable=None):
            end.result()
    return outcome


def _variables(jobs: int) -> dict[str, str]:
    """Returns the variables for one of `jobs` processes that share the machine. The user's win."""
    shares = {}
    if jobs > 1:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        shares = dict.fromkeys(_THREAD_COUNTS, str(max(cores // jobs, 1)))
        shares["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # Or else the first takes all of the memory.
    return {**shares, "PYTHONUNBUFFERED": "1", **os.environ}


class _Processes:
    """Runs `train` processes, notes how they end in `outcome`, and passes signals on to them."""

    def __init__(self, outcome: Outcome, variables: dict[str, str]) -> None:
        self._outcome, self._variables = outcome, variables
        self._started: list[subprocess.Popen[bytes]] = []
        self._lock = threading.RLock()  # No process starts while a signal is being passed on.
        self._signalled_at = 0.0

    def train(self, run: plan.PlannedRun, flags: list[str]) -> None:
        try:
            with self._lock:
                if self._outcome.signal:
                    return
                with run.log.open("ab") as log:
                    start = log.tell()
                    process = subprocess.Popen(
                        [*TRAIN_COMMAND, *flags],
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        env=self._variables,
                        # Otherwise a terminal's Ctrl-C and ours make two, and it would not save.
                        start_new_session=True,
                    )
                self._started.append(process)
            console.say(f"Started {run.name}.")
            code = process.wait()
            if code not in (0, 1) and self._outcome.signal:  # 1 is an error, such as a failed save.
                return
            error = _error(code, run.log.read_bytes()[start:]) if code else None
        except OSError as failure:
            error = str(failure)
        if error:
            self._outcome.failures[run.name] = f"{error}\n  Its log is {run.log}"
        else:
            self._outcome.finished.append(run.name)
        console.say(f"{'Failed' if error else 'Finished'} {run.name}.")

    def _stop(self, number: int, _: object) -> None:
        with self._lock:
            if not self._outcome.signal:
                self._outcome.signal, self._signalled_at = number, time.monotonic()
                # On Windows this would kill them, and the console has sent them the Ctrl-C.
                for process in self._started if sys.platform != "win32" else ():
                    process.terminate()
                with contextlib.suppress(OSError):  # A handler must not use buffered output.
                    os.write(2, b"Stopping: the runs are saving. Another signal ends them now.\n")
            elif time.monotonic() - self._signalled_at > _REPEAT_SECONDS:
                for process in self._started:
                    process.kill()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        # A terminal that closes does not reach the runs. `nohup` asks for it to be ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as stack:
            for number in numbers:
                before = signal.signal(number, self._stop)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
            yield


def _error(code: int, output: bytes) -> str:
    """Returns one line that says why a process failed."""
    if code < 0:
        return f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    text = output.decode(errors="replace")
    if errors := _ERROR_LINE.findall(text):
        return "".join(errors[-1]).strip()
    return " ".join([f"It exited with {code}.", *text.strip().splitlines()[-1:]])
