"""Kills a training process, and checks that the next one resumes with what was saved."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from per_tfagents.experiments.folder import metrics_file
from tests.support.processes import Process


def is_saving(root: Path) -> bool:
    return any(root.glob("checkpoints/*.partial"))


def kill_and_resume(
    root: Path,
    buffer: str,
    kills: int,
    pause: Callable[[Process], object],
    bindings: Sequence[str] = (),
) -> int:
    """Kills after each `pause`. Raises if a resume differs. Returns the kills that hit a save."""
    saved: list[str] = []
    during_saves = 0
    for kill in range(kills + 1):
        arguments = "-m", "tests.support.kill_victim", root / "run", buffer, *bindings
        with Process(*arguments, env={"TMPDIR": str(root)}) as victim:
            state = victim.expect(r"starting (.*)\n")[1]
            # Only the last save that began can be missing.
            if kill and state not in saved[-2:]:
                raise AssertionError(f"Resumed with {state}, after saves of {saved[-2:]}.")
            victim.expect(r"(?s)saving.*saving")
            if kill < kills:
                pause(victim)
        during_saves += kill < kills and is_saving(root / "run")
        saved = re.findall(r"saving (.*)\n", victim.output)
    steps = [record["env_steps"] for record in metrics_file.read(root / "run")]
    if steps != sorted(set(steps)):
        raise AssertionError(f"metrics.jsonl repeats steps: {steps}.")
    return during_saves
