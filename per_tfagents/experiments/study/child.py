"""One run of a study, as a `train` process of its own."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys

from per_tfagents.experiments import folder, metrics_file
from per_tfagents.experiments.study.plan import PlannedRun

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


def environment(jobs: int) -> dict[str, str]:
    """Returns the variables for one of `jobs` children that share the machine. The user's win."""
    shares = {}
    if jobs > 1:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        shares = dict.fromkeys(_THREAD_COUNTS, str(max(cores // jobs, 1)))
        shares["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # Or else the first takes all of the memory.
    return {**shares, "PYTHONUNBUFFERED": "1", **os.environ}


class Child:
    """Starts a run, with its output added to the run's log.

    Args:
        run: The run.
        variables: The process's environment variables.

    Raises:
        OSError: If the log cannot be written, or the process cannot be started.
    """

    def __init__(self, run: PlannedRun, variables: dict[str, str]) -> None:
        self.run = run
        self._metrics_size = self._steps = 0
        run.log.parent.mkdir(parents=True, exist_ok=True)
        with run.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [*TRAIN_COMMAND, *run.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=variables,
                # Otherwise the terminal's Ctrl-C and ours would make two, and it would not save.
                start_new_session=True,
            )

    def exit_code(self) -> int | None:
        """Returns the process's exit code, or None while it runs."""
        return self._process.poll()

    def steps(self) -> int:
        """Returns the environment steps at the run's latest evaluation."""
        try:
            size = (self.run.root / folder.METRICS).stat().st_size
            if size != self._metrics_size:
                self._metrics_size, records = size, metrics_file.read(self.run.root)
                self._steps = records[-1]["env_steps"] if records else 0
        except OSError:
            pass  # The run has not made the file yet.
        return min(self._steps, self.run.steps)

    def ask_to_stop(self) -> None:
        """Asks the run to save and exit. It must be asked only once."""
        # On Windows a signal would kill it, and the console has already sent it the Ctrl-C.
        if sys.platform != "win32":
            # Unlike a KeyboardInterrupt, this cannot be swallowed by an import that is under way.
            self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Ends the run at once, without a checkpoint."""
        self._process.kill()
        self._process.wait()

    def error(self) -> str:
        """Returns one line that says why the process failed."""
        code = self._process.returncode
        if code < 0:
            return f"It was ended by signal {-code} ({signal.strsignal(-code)})."
        try:
            output = self.run.log.read_bytes()[self._log_start :].decode(errors="replace")
        except OSError:
            output = ""
        if errors := _ERROR_LINE.findall(output):
            return "".join(errors[-1]).strip()
        last_line = output.strip().splitlines()[-1:]
        return " ".join([f"It exited with {code}.", *last_line])
