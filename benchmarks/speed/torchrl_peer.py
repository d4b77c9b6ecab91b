"""TorchRL's side of `peers`, in its own Python. Each input line is a batch size and a count."""

import sys

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

size = int(sys.argv[1])
widths = {"obs": 4, "act": 1, "rew": 1, "next_obs": 4, "done": 1}
replay = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, eps=0.01, storage=LazyTensorStorage(size))
indices = replay.extend(TensorDict({k: torch.rand(size, n) for k, n in widths.items()}, [size]))
replay.update_priority(indices, torch.empty(size).exponential_())

for line in sys.stdin:
    batch_size, rounds = map(int, line.split())
    for _ in range(rounds):
        _, info = replay.sample(batch_size, return_info=True)
        replay.update_priority(info["index"], info.get("priority_weight", info.get("_weight")))
    print("done", flush=True)
