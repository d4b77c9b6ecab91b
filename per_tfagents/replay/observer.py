"""The observer that a driver calls with each step."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory

from per_tfagents.replay.datasets import as_written
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.steps import Leaves
from per_tfagents.replay.recorder import Recorder
from per_tfagents.replay.store import Store


class ReusedArrayCheck:
    """Warns once if an observation arrives in the same memory as the one before, changed.

    A driver calls its observers after the next step has been taken. An environment that writes each
    observation over the last has by then replaced the one that belongs to the action.
    """

    def __init__(self, fields: Fields) -> None:
        names = enumerate(field.name for field in fields.all)
        self._names = {index: name for index, name in names if name.startswith("observation")}
        self._last: Leaves | None = None
        self._contents: dict[int, bytes] = {}

    def __call__(self, leaves: Leaves) -> None:
        """Compares a step's arrays with those of the step before."""
        last, self._last = self._last, leaves
        for index, name in self._names.items():
            if last is None or not _same_memory(last[index], leaves[index]):
                continue
            contents = leaves[index].tobytes()
            if self._contents.setdefault(index, contents) != contents:
                self._names = {}
                warnings.warn(
                    f"Field '{name}' arrived in the same array as in the step before, with new "
                    "values. A driver's environment must return a copy of its observation, or "
                    "every stored observation is that of the step after its action.",
                    RuntimeWarning,
                    stacklevel=3,
                )
                return


def _same_memory(first: np.ndarray, second: np.ndarray) -> bool:
    if first is second:
        return True
    overlap = second.base is not None and np.may_share_memory(first, second)
    return overlap and first.ctypes.data == second.ctypes.data


class Observer:
    """Writes a driver's steps into a buffer. Get one from `replay.observer()`.

    It works with `PyDriver` and `train.Actor`, and with the dynamic drivers inside and outside
    `tf.function`. Give each driver its own.
    """

    def __init__(
        self,
        fields: Fields,
        store: Store,
        open_recorder: Callable[[Observer], Recorder],
        batch_size: int | None,
    ) -> None:
        self._fields = fields
        self._store = store
        self._open_recorder = open_recorder
        self._recorder = open_recorder(self)
        self._outer = () if batch_size is None else (batch_size,)
        self._check_reuse = ReusedArrayCheck(fields)

    def __call__(self, trajectory: Trajectory) -> tuple[()] | None:
        """Takes one step, or one step of each environment if the observer has a `batch_size`.

        Args:
            trajectory: The step, which must fit the buffer's spec exactly.

        Returns:
            Nothing. In a graph that is an empty tuple, which the dynamic drivers need.

        Raises:
            ValueError: If the step does not fit the spec, or breaks a frame stack. It is not
                stored, and the observer stays usable.
            RuntimeError: If the observer or its buffer is closed.
            ReplayTimeoutError: If a Reverb server holds the write up for too long.
        """
        if not tf.executing_eagerly():
            self._trace(trajectory)
            return ()
        leaves = self._fields.arrays(trajectory, self._outer)
        self._check_reuse(leaves)
        self._recorder.record(leaves)
        return None

    @as_written
    def _trace(self, trajectory: Trajectory) -> None:
        tensors = self._fields.tensors(trajectory, self._outer)
        self._store.call_python(lambda *leaves: self._recorder.record(leaves), tensors)

    def batching(self) -> AbstractContextManager[None]:
        """Returns a block that holds finished items back, and writes them together at its end."""
        return self._recorder.holding()

    def flush(self) -> None:
        """Returns once every finished item can be sampled. Unfinished windows keep waiting."""
        self._recorder.flush()

    def reset(self, write_cached_steps: bool = True) -> None:
        """Ends the open episodes, and stays usable.

        Args:
            write_cached_steps: Whether the waiting windows are written, ending at the last known
                observation, or are dropped.
        """
        if write_cached_steps:
            self._recorder.end_episodes()
        else:
            self._recorder.drop_episodes()

    def open(self) -> None:
        """Makes a closed observer usable again."""
        if self._recorder.closed:
            self._recorder = self._open_recorder(self)

    def close(self) -> None:
        """Writes the waiting windows and ends the observer. It may be called twice."""
        self._recorder.close()
