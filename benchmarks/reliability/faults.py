"""Kills training at aimed moments, and checks that each resume holds what was saved."""

from __future__ import annotations

import collections
import os
import random
import tempfile
from pathlib import Path

from absl import app, flags

import per_tfagents as per
from benchmarks import results
from benchmarks.reliability import shard_kills
from tests.support.kills import Rising, kill_and_resume

_CASES = flags.DEFINE_list("cases", ["reverb", "in_graph", "mixture", "shards"], "What to kill.")
_KILLS = flags.DEFINE_integer("kills", 48, "Kills in each case.")
# Each kind of aim of `kill_and_resume`, with a bound on its number. A save has fewer lines.
_AIMS = [
    *[("checkpoint", 300), ("export", 300), ("pruning", 300)] * 3,
    *[("environment", 100), ("worker", 100), ("moment", 2000)],
]


def _record_dataset(root: Path) -> str:
    """Returns the id of a new dataset of CartPole episodes."""
    experiment = per.load_config("cartpole_per", env=Rising, steps=500)
    per.train(experiment, root / "teacher", verbose=False).close()
    name = "cartpole/teacher-v0"
    return str(per.record_minari_dataset(root / "teacher", name, 3, experiment=experiment).id)


def _kill(case: str, root: Path, kills: int) -> dict[str, int]:
    """Returns the number of kills of each kind."""
    moments = random.Random(case)
    if case == "shards":
        return {"during_a_save": shard_kills.kill_and_restart(root, kills, moments)}
    buffer, bindings = case, []
    if case == "mixture":  # The dataset is in-graph, so this mixes both kinds of buffer.
        buffer, bindings = "reverb", [f"Experiment.dataset = {_record_dataset(root)!r}"]
    aims = [(kind, moments.randrange(1, bound)) for kind, bound in (_AIMS * kills)[:kills]]
    kill_and_resume(root, buffer, aims, ["make_train_step.jit_compile = False", *bindings])
    return collections.Counter(kind for kind, _ in aims)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as datasets:
        os.environ["MINARI_DATASETS_PATH"] = datasets  # All victims get the first one's variables.
        for case in _CASES.value:
            with tempfile.TemporaryDirectory() as root:
                hits = _kill(case, Path(root), _KILLS.value)
            results.record("faults", {"case": case}, {"exact_resumes": _KILLS.value, **hits})


if __name__ == "__main__":
    app.run(main)
