"""What each shortcut in `_compat/graphs.py` saves, against the public call that it replaces."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

import per_tfagents as per
from benchmarks.speed.harness import Side, compare, race
from benchmarks.speed.workloads import CAPACITY, CARTPOLE
from per_tfagents._compat import graphs

_CALLS = 200  # For each entry into the patch, whose own cost then does not count.


def _call_concrete(call: graphs.Direct, *tensors: tf.Tensor, cancellation: object = None) -> Any:
    concrete = call._concrete
    concrete.set_external_captures(call._captured)  # A shared program has none of its own.
    arguments, _ = concrete.structured_input_signature
    values = iter(tensors)

    def fill(part: Any) -> Any:
        return next(values) if isinstance(part, tf.TensorSpec) else part

    filled = [tf.nest.map_structure(fill, part) for part in arguments]
    return [leaf for leaf in tf.nest.flatten(concrete(*filled)) if leaf is not None]


def _pack_with_nest(call: graphs.Direct, *tensors: tf.Tensor) -> Any:
    return tf.nest.pack_sequence_as(call.structure, call.flat(*tensors))


_PUBLIC: dict[str, tuple[Any, str, Callable[..., Any]]] = {
    "a concrete function's own call": (graphs.Direct, "flat", _call_concrete),
    "tf.nest.pack_sequence_as": (graphs.Direct, "__call__", _pack_with_nest),
    "tf.convert_to_tensor": (graphs, "tensor", tf.convert_to_tensor),
    "Variable.numpy": (graphs, "read", lambda variable: variable.numpy()),
}


@contextlib.contextmanager
def _using(public: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if public:
            stack.enter_context(mock.patch.object(*_PUBLIC[public]))
        yield


def _repeat(work: Callable[[], object], public: str | None) -> None:
    with _using(public):
        for _ in range(_CALLS):
            work()


def costs() -> None:
    replay = per.PrioritizedTFReplayBuffer(CARTPOLE.agent().collect_data_spec, capacity=CAPACITY)
    observer, steps = CARTPOLE.fill(replay.observer()), itertools.cycle(CARTPOLE.steps)
    batches = iter(replay.as_dataset(CARTPOLE.batch_size, 2))
    works = {"write a step": lambda: observer(next(steps)), "read a batch": lambda: next(batches)}
    for measure, work in works.items():
        sides = {
            public or "ours": Side(functools.partial(_repeat, work, public), _CALLS)
            for public in (None, *_PUBLIC)
        }
        times = race(sides, 0.5)
        for public in _PUBLIC:
            compare(f"CartPole, in-graph: {measure}", times, public, "ours")
