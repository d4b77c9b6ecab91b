"""A run that saves all the time, and prints what it holds when it starts and when it saves.

usage: python -m tests.support.kill_victim ROOT BUFFER [BINDING...]
"""

from __future__ import annotations

import hashlib
import sys

from per_tfagents.experiments import loop
from per_tfagents.experiments.config.experiment import load_config
from per_tfagents.replay.reverb import library
from tests.support import contents


class Victim(loop.Trainer):
    def announce(self, event: str) -> None:
        optimizer = self.agent._optimizer.variables if self.train_steps else []
        weights = b"".join(v.numpy().tobytes() for v in (*self.agent.variables, *optimizer))
        buffers = [self.replay, *([self._dataset.protected] if self._dataset else [])]
        state = *map(contents.digest, buffers), hashlib.sha256(weights).hexdigest()[:16]
        print(event, self.source.env_steps, *state, self.replay.stats()["beta"], flush=True)

    def save(self) -> None:
        self.announce("saving")
        super().save()


if __name__ == "__main__":
    view = ["PrioritizedReverbReplayBuffer.uniform_view = True"]
    is_reverb = sys.argv[2] != "in_graph" and library.is_available()
    experiment = load_config(
        "cartpole_rank",
        [*(view if is_reverb else []), *sys.argv[3:]],
        buffer=sys.argv[2],
        capacity=1000,
        initial_steps=200,
        checkpoint_every=256,
        eval_every=512,
        eval_max_steps=20,
        target_return=None,
    )
    with Victim(experiment, sys.argv[1]) as run:
        run.announce("starting")
        run.train()
