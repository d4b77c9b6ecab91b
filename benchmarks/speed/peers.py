"""Sample and update alone, against cpprb and TorchRL, on CartPole-sized transitions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import per_tfagents as per
from benchmarks.speed import peer_process
from benchmarks.speed.harness import Side, compare, race

_ROUNDS = 64
_SHAPES = {"obs": (4,), "act": (1,), "rew": (1,), "next_obs": (4,), "done": (1,)}


def _data(size: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    random = np.random.default_rng(0)
    items = {name: random.random((size, *shape), np.float32) for name, shape in _SHAPES.items()}
    return items, random.exponential(size=size) + 0.01


def filled(buffer_class: Any, size: int, **options: Any) -> Any:
    spec = {name: tf.TensorSpec(shape) for name, shape in _SHAPES.items()}
    replay = buffer_class(spec, capacity=size, **options)
    replay.add_items(*_data(size))
    replay.flush()
    return replay


def _round(replay: Any, batch_size: int) -> tf.Tensor:
    """Errors depend on all that was drawn, so that XLA cannot leave any of it out."""
    items, info = replay.get_next(batch_size)
    errors = info.weight * sum(tf.reduce_sum(column, 1) for column in items.values())
    replay.update_from_td_errors(info.key, errors)
    return errors


def _compiled(replay: Any, batch_size: int) -> Side:
    @tf.function(jit_compile=True)
    def rounds() -> None:
        for _ in tf.range(_ROUNDS):
            _round(replay, batch_size)

    return Side(rounds, _ROUNDS)


def _from_python(replay: Any, batch_size: int) -> Side:
    batches = iter(replay.as_dataset(batch_size))

    def one() -> None:
        _, info = next(batches)
        replay.update_from_td_errors(info.key, info.weight)

    for _ in range(3):  # Each compiles a program.
        one()
    return Side(one)


def _cpprb(size: int) -> Callable[[int], Side]:
    import cpprb

    fields = {name: {"shape": shape} for name, shape in _SHAPES.items()}
    replay = cpprb.PrioritizedReplayBuffer(size, fields, alpha=0.6, eps=0.01)
    items, priorities = _data(size)
    replay.add(**items, priorities=priorities)

    def one(batch_size: int) -> None:
        sample = replay.sample(batch_size, beta=0.4)
        replay.update_priorities(sample["indexes"], sample["weights"])

    return lambda batch_size: Side(lambda: one(batch_size))


@contextlib.contextmanager
def _torchrl(size: int) -> Iterator[Callable[[int], Side]]:
    with peer_process.started("torchrl_peer.py", size) as request:
        yield lambda batch_size: Side(lambda: request(batch_size, _ROUNDS), _ROUNDS)


def against_peers() -> None:
    size = 2**20
    # A buffer stops holding updates back once a `tf.function` has been traced on it, so each side
    # has its own.
    traced, untraced = (filled(per.PrioritizedTFReplayBuffer, size) for _ in range(2))
    with contextlib.ExitStack() as stack:
        peers = {"cpprb": _cpprb(size)}
        if peer_process.PYTHON.value:
            peers["TorchRL"] = stack.enter_context(_torchrl(size))
        for batch_size in (64, 512):
            ours = {
                "in-graph, compiled": _compiled(traced, batch_size),
                "in-graph, from Python": _from_python(untraced, batch_size),
            }
            times = race(ours | {name: side(batch_size) for name, side in peers.items()})
            for peer in peers:
                for own in ours:
                    compare(f"2^20 items: sample and update {batch_size}", times, peer, own)


def scaling() -> None:
    for name, buffer_class, side in (
        ("in-graph", per.PrioritizedTFReplayBuffer, _compiled),
        ("Reverb", per.PrioritizedReverbReplayBuffer, _from_python),
    ):
        with filled(buffer_class, 10**6) as large, filled(buffer_class, 10**5) as small:
            times = race({"1,000,000 items": side(large, 64), "100,000 items": side(small, 64)})
            compare(f"Sample and update, {name}", times, "1,000,000 items", "100,000 items")
