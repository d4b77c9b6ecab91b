"""Kills training at random moments, and checks that each resume holds what was saved."""

from __future__ import annotations

import random
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from absl import app, flags

from benchmarks import results
from benchmarks.processes import Process
from per_tfagents.experiments import folder

_KILLS = flags.DEFINE_integer("kills", 20, "Kills in all, shared between the two buffers.")


def is_saving(root: Path) -> bool:
    return any(root.glob("checkpoints/*.partial"))


def kill_and_resume(root: Path, buffer: str, kills: int, pause: Callable[[Process], object]) -> int:
    """Kills after each `pause`. Raises if a resume differs. Returns the kills that hit a save."""
    saved: list[str] = []
    during_saves = 0
    for kill in range(kills + 1):
        with Process(
            "-m", "benchmarks.fault_victim", root / "run", buffer, env={"TMPDIR": str(root)}
        ) as victim:
            state = victim.expect(r"starting (.*)\n")[1]
            # Only the last save that began can be missing.
            if kill and state not in saved[-2:]:
                raise AssertionError(f"Resumed with {state}, after saves of {saved[-2:]}.")
            victim.expect(r"(?s)saving.*saving")
            if kill < kills:
                pause(victim)
        during_saves += kill < kills and is_saving(root / "run")
        saved = re.findall(r"saving (.*)\n", victim.output)
    steps = [record["env_steps"] for record in folder.read_metrics(root / "run")]
    if steps != sorted(set(steps)):
        raise AssertionError(f"metrics.jsonl repeats steps: {steps}.")
    return during_saves


def main(_: list[str]) -> None:
    moments, kills = random.Random(0), _KILLS.value // 2
    for buffer in ("reverb", "in_graph"):
        with tempfile.TemporaryDirectory() as root:
            hits = kill_and_resume(
                Path(root), buffer, kills, lambda _: time.sleep(moments.uniform(0, 2))
            )
        results.record(
            "faults", {"buffer": buffer}, {"exact_resumes": kills, "kills_during_a_save": hits}
        )


if __name__ == "__main__":
    app.run(main)
