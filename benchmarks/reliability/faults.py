"""Kills training at random moments, and checks that each resume holds what was saved."""

from __future__ import annotations

import os
import random
import tempfile
import time
from pathlib import Path

from absl import app, flags

import per_tfagents as per
from benchmarks import results
from benchmarks.reliability import shard_kills
from tests.support.kills import kill_and_resume

_CASES = flags.DEFINE_list("cases", ["reverb", "in_graph", "mixture", "shards"], "What to kill.")
_KILLS = flags.DEFINE_integer("kills", 25, "Kills in each case.")


def _record_dataset(root: Path) -> str:
    """Returns the id of a new dataset of CartPole episodes, which is kept under `root`."""
    os.environ["MINARI_DATASETS_PATH"] = str(root / "datasets")
    experiment = per.load_config("cartpole_in_graph", steps=2500)
    per.train(experiment, root / "teacher", verbose=False).close()
    return str(per.record_minari_dataset(root / "teacher", "cartpole/teacher-v0", episodes=3).id)


def _kill(case: str, root: Path, kills: int) -> int:
    """Returns the number of kills that hit a save."""
    moments = random.Random(0)
    if case == "shards":
        return shard_kills.kill_and_restart(root, kills, moments)
    buffer, bindings = case, []
    if case == "mixture":  # The dataset is in-graph, so this mixes both kinds of buffer.
        buffer, bindings = "reverb", [f"Experiment.dataset = {_record_dataset(root)!r}"]
    return kill_and_resume(
        root, buffer, kills, lambda _: time.sleep(moments.uniform(0, 2)), bindings
    )


def main(_: list[str]) -> None:
    for case in _CASES.value:
        with tempfile.TemporaryDirectory() as root:
            hits = _kill(case, Path(root), _KILLS.value)
        outcome = {"exact_resumes": _KILLS.value, "kills_during_a_save": hits}
        results.record("faults", {"case": case}, outcome)


if __name__ == "__main__":
    app.run(main)
