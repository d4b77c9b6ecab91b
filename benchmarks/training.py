"""Trains a run for a benchmark that watches it from inside the process."""

from __future__ import annotations

from collections.abc import Callable

from per_tfagents._util import console
from per_tfagents.experiments import loop


def train_quietly(run: loop.Trainer, until: Callable[[], bool]) -> None:
    """Exits if a signal ends the run, which would otherwise pass for a whole one."""
    with console.speaking(False):
        run.train(until=until)
    if run.stop.requested():
        raise SystemExit("A signal cut this run short, so it is not recorded.")
