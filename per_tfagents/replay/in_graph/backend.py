"""The `Backend` that keeps items in `tf.Variable`s."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import schemes
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import stored_names
from per_tfagents.replay.backend import Axes, Counts, Draws, Update
from per_tfagents.replay.in_graph import resizing, sizing
from per_tfagents.replay.in_graph.batch_source import InGraphBatchSource
from per_tfagents.replay.in_graph.programs import Programs, pad_first_axis
from per_tfagents.replay.in_graph.reading import KeyReader
from per_tfagents.replay.in_graph.sampler import Sampler
from per_tfagents.replay.in_graph.staging import Call, Staging
from per_tfagents.replay.in_graph.storage import Storage
from per_tfagents.replay.in_graph.windower import BatchedWindower
from per_tfagents.replay.in_graph.writers import InGraphItemWriter, InGraphTensorWriter
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.sample_info import Sample

_SMALLEST_UPDATE = 64


class InGraphBackend:
    """Runs the buffer's programs, through its `Staging`. `Backend` describes each method.

    Attributes:
        device: Where the variables live.
        staging: The way to the variables, with the writes and updates that are waiting.
        variables: A module with all variables, under their stored names.
    """

    keys_are_small = True

    def __init__(
        self,
        item_format: ItemFormat,
        storage: Storage,
        sampler: Sampler,
        state: PriorityState,
        num_envs: int,
    ) -> None:
        windower = BatchedWindower(item_format, num_envs) if item_format.episodic else None
        self.capacity = storage.capacity
        self.priority_state = state
        self.device = storage.size.device
        self.programs = programs = Programs(item_format, storage, sampler, state, windower)
        self.variables = programs.variables(storage, programs.scores)
        self._format = item_format
        self._num_envs = num_envs
        self._traced_functions: list[Callable[..., object]] = []
        self.staging = staging = Staging(programs)
        self._item_writer = InGraphItemWriter(item_format, programs, staging)
        self._reader = KeyReader(item_format, programs, staging)
        self.graph_writer = InGraphTensorWriter(item_format, programs, staging, num_envs)

    # Writing.

    def open_writer(self, num_envs: int) -> InGraphItemWriter:
        """Returns the one writer that serves all streams."""
        return self._item_writer

    def call_python(self, function: Callable[..., object], arguments: list[tf.Tensor]) -> None:
        """Puts the call between two writes that change nothing.

        A graph orders ops by the variables that they use, and cannot see which ones Python uses.
        """
        # TensorFlow keeps what it is given for ever, which must not keep the items in memory.
        self._traced_functions.append(function)
        size, weak = self.programs.storage.size, weakref.proxy(function)
        with tf.control_dependencies([size.assign_add(0, read_value=False)]):
            call = tf.numpy_function(lambda *arrays: weak(*arrays), arguments, [])
        with tf.control_dependencies([call]):
            size.assign_add(0, read_value=False)

    def send_waiting_items(self) -> None:
        """Applies the staged calls."""
        self.staging.apply()

    def flush(self) -> None:
        """Applies the staged calls."""
        self.staging.apply()

    # Drawing.

    def draws(self, batch_size: int, uniform: bool) -> Draws:
        """Returns functions that draw, and that raise `ValueError` if the buffer is empty."""
        programs = self.programs
        if not uniform:
            programs.sampler.check_batch_size(batch_size)
        program = programs.draw_uniformly if uniform else programs.draw

        def checked() -> Sample:
            with tf.control_dependencies(programs.require_items()):
                return program(batch_size)

        @functools.cache
        def call(axes: Axes) -> Call:
            return Call((batch_size, uniform, axes), lambda: axes.shape(*program(batch_size)))

        def eagerly(axes: Axes) -> Sample:
            return self.staging.draw(call(axes))

        return Draws(lambda: self.staging.run_unannounced(checked), eagerly, self.staging.stop)

    def batch_source(
        self, batch_size: int, uniform: bool, beside_others: bool
    ) -> InGraphBatchSource:
        """Returns a source whose whole round compiles under XLA."""
        return InGraphBatchSource(
            self.programs, self.staging, self._format.fields, batch_size, uniform
        )

    def everything(self) -> Sample:
        """Returns all items as one batch, oldest first."""
        return self._reader.everything()

    def ordered_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Returns every item once, oldest first."""
        return self._reader.ordered_dataset(batch_size)

    def snapshot(self, max_items: int, batch_size: int, min_coverage: float) -> tf.data.Dataset:
        """Chooses among all keys, so the coverage is always complete."""
        return self._reader.snapshot(max_items, batch_size)

    def require_uniform_view(self, purpose: str) -> None:
        """Does nothing, since items can always be drawn uniformly."""

    # Priorities.

    def update_from_errors(self, keys: tf.Tensor, errors: tf.Tensor, mask: tf.Tensor) -> None:
        """Traces the update, and the sort that it may make due."""
        with tf.device(self.device):
            self.programs.update_from_errors(*_padded(keys, errors, mask))
            self.programs.rerank_if_due()

    def set_priorities(self, keys: tf.Tensor, priorities: tf.Tensor, mask: tf.Tensor) -> None:
        """Traces the update."""
        with tf.device(self.device):
            self.programs.set_priorities(*_padded(keys, priorities, mask))

    def trace_update(self, update: Callable[[], object]) -> None:
        """Traces the update."""
        self.staging.run(update)

    def submit_update(self, update: Update) -> None:
        """Stages the update, unless it could then fail later, or give other priorities."""
        programs, staging = self.programs, self.staging

        def program(*arguments: tf.Tensor) -> None:
            apply = programs.update_from_errors if update.from_errors else programs.set_priorities
            apply(*update.prepare(*arguments))

        call = Call(update.kind, program, update.arguments, update.run)
        with staging.lock:
            can_wait = not update.is_first and (not update.from_errors or self._scheme_can_wait())
            staging.add(call, at_once=not can_wait)
            if update.from_errors and not can_wait:
                staging.known.updates = None

    def _scheme_can_wait(self) -> bool:
        """Returns whether one more update from errors can wait, and if so counts it."""
        period, staging = self.priority_state.scheme.rerank_period, self.staging
        if not (staging.is_on and self._scheme_is_pure):
            return False
        if period is None:
            return True
        updates = staging.current(staging.known.updates, self.programs.scores.updates) + 1
        staging.known.updates = updates
        return updates < period  # The sort is not part of a joined program.

    @functools.cached_property
    def _scheme_is_pure(self) -> bool:
        return schemes.is_pure(self.priority_state.scheme)

    def rerank(self) -> None:
        """Runs or traces the sort."""
        self.staging.run(self.programs.rerank)

    # Counting.

    def counts(self) -> Counts:
        """Reads the counts."""
        storage = self.programs.storage
        self.staging.apply()
        inserts = graphs.read(storage.item_head) - graphs.read(storage.cleared_at)
        return Counts(int(graphs.read(storage.size)), int(inserts))

    def num_frames(self) -> tf.Tensor:
        """Returns the size as a tensor, also in a graph."""
        self.settle()
        return self.programs.storage.size.read_value()

    def settle(self) -> None:
        """Makes the variables hold all that came before, for a read now or in a graph."""
        if tf.executing_eagerly():
            self.staging.apply()
        else:
            self.staging.stop()

    # Life cycle.

    def settings(self) -> dict[str, Any]:
        """Returns the settings that decide which variables there are, and their shapes."""
        return {
            "buffer": "in-graph",
            "batch_size": self._num_envs,
            "step_capacity": self.programs.storage.ring,
            "normalize by buffer": self.priority_state.normalize == "buffer",
        }

    def write_state(self, folder: Path) -> None:
        """Writes a TensorFlow checkpoint."""
        with self.staging.exclusive():
            stored_names.write(folder, in_graph=self.variables)

    def read_state(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Reads the checkpoint. If the disk fails on the way, the buffer is left empty."""
        stored_names.check_scheme_variables(folder, version, self.priority_state)
        if other_size is not None:
            sizing.require_fit(self._format, other_size["capacity"], other_size["step_capacity"])
        storage = self.programs.storage
        with self.staging.exclusive():
            try:
                if other_size is None:
                    storage.free()  # TensorFlow reads all arrays before it replaces any.
                    stored_names.read(folder, version, in_graph=self.variables)
                else:
                    resizing.read_resized(self._format, self.programs, folder, version, other_size)
            except BaseException:
                storage.allocate()
                self._clear()
                raise
            self._forget_open_episodes()

    def clear(self) -> None:
        """Empties the buffer. Keys are not used again."""
        with self.staging.exclusive():
            self._clear()

    def _clear(self) -> None:
        self.programs.storage.clear()
        self.programs.scores.reset()
        self.priority_state.reset()
        self._forget_open_episodes()

    def _forget_open_episodes(self) -> None:
        if self.programs.windower is not None:
            self.programs.windower.forget()

    def cancel_waits_when(self, requested: Callable[[], bool]) -> contextlib.nullcontext[None]:
        """Returns an empty block, since no call waits for anything outside this process."""
        return contextlib.nullcontext()

    def close(self) -> None:
        """Ends the open episodes of `add_batch`. The items stay readable."""
        self.graph_writer.end_episodes()


def _padded(keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor) -> list[tf.Tensor]:
    """Pads an update with entries that its mask leaves out."""
    return pad_first_axis([keys, values, mask], _SMALLEST_UPDATE)
