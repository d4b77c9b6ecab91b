"""Kills training at random moments, and checks that each resume holds what was saved."""

from __future__ import annotations

import random
import tempfile
import time
from pathlib import Path

from absl import app, flags

from benchmarks import results
from tests.support.kills import kill_and_resume

_KILLS = flags.DEFINE_integer("kills", 20, "Kills in all, shared between the two buffers.")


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
