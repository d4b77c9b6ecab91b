"""Child processes whose output can be waited for."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from typing_extensions import Self

ROOT = Path(__file__).parents[2]
# A user's shell has not chosen a Keras, as this process has.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT), "TF_USE_LEGACY_KERAS": ""}


class Process:
    """`python ARGUMENTS...`, with its two output streams read as one."""

    def __init__(
        self, *arguments: object, env: dict[str, str] | None = None, cwd: Path = ROOT
    ) -> None:
        self.popen = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
            env={**os.environ, **_ENVIRONMENT, **(env or {})},
        )
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.popen.stdout or ():
            self.output += line

    def until(
        self, condition: Callable[[], Any], seconds: float = 180, period: float = 0.03
    ) -> Any:
        """Polls `condition` while the process lives, and returns its first true value."""
        deadline = time.monotonic() + seconds
        while True:
            ended = not self._reader.is_alive()
            if value := condition():
                return value
            if ended or time.monotonic() > deadline:
                raise RuntimeError(f"{self.popen.args!r} did not get that far:\n{self.output}")
            time.sleep(period)

    def expect(self, pattern: str, seconds: float = 180) -> re.Match[str]:
        return self.until(lambda: re.search(pattern, self.output), seconds)

    def wait(self, seconds: float = 180) -> int:
        self.popen.wait(seconds)
        self._reader.join(5)
        return self.popen.returncode

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.popen.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.popen.kill()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def command(*arguments: object, **options: Any) -> Process:
    return Process("-m", "per_tfagents", *arguments, **options)
