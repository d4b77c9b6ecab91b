"""The `Store` that keeps items in `tf.Variable`s."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import ranks, schemes
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay import saving, updates
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.in_graph.gate import Gate
from per_tfagents.replay.in_graph.programs import Programs, pad_first_axis
from per_tfagents.replay.in_graph.reading import KeyReader
from per_tfagents.replay.in_graph.storage import Storage, require_fit, serial_of
from per_tfagents.replay.in_graph.writers import InGraphWriter
from per_tfagents.replay.items.item_format import FIRST
from per_tfagents.replay.sample_info import Sample
from per_tfagents.replay.sharing import Runner
from per_tfagents.replay.store import Counts, Store, Surveyed

_SMALLEST_UPDATE = 32
_NO_KEY = 2**64 - 1

_Result = TypeVar("_Result")


class InGraphDraws(Draws):
    """Draws and updates with the buffer's own XLA programs. `Draws` describes the methods."""

    def __init__(self, store: InGraphStore, size: int, uniform: bool, training: bool) -> None:
        if not uniform:
            store.programs.sampler.check_batch_size(size)
        super().__init__(uniform, [store.priority_state.batches], store.device)
        self._programs, self._run, self._gate = store.programs, store.run, store.gate
        self._size = size
        self._training = training

    def draw_now(self, axes: Axes) -> Sample:
        """Draws in one call with whatever waits at the gate."""
        return self._gate.draw(self._size, self.uniform, axes)

    def draw(self) -> Sample:
        """Traces a draw. Outside `run`, the graph itself keeps saves out and checks the size."""

        def draw() -> Sample:
            with tf.control_dependencies([] if self._training else self._programs.require_items()):
                return self._run(Programs.draw, size=self._size, uniform=self.uniform, axes=Axes())

        return draw() if self._training else self._gate.run_unannounced(draw)

    def update(
        self, keys: tf.Tensor, errors: tf.Tensor, has_error: tf.Tensor, signals: Signals
    ) -> None:
        """Leaves a sort that falls due to `run`, since it would be slow inside a compiled loop."""
        needed = self._programs.flat_signals(signals)
        self._run(Programs.update_items, keys, errors, has_error, *needed, raw=False)

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Makes the call, during which no other thread can clear or restore the buffer."""
        result = self._gate.train(call)
        if self._programs.sort_is_due():
            self._gate.run(lambda: self._run(Programs.rerank))
        return result

    def announce(self) -> None:
        """Opens the gate."""
        self._gate.open()


class InGraphStore(Store):
    """Runs the buffer's programs, through its `Gate`. `Store` describes each method.

    Attributes:
        device: Where the variables live.
        run: Runs the `programs`.
        gate: The way to the variables.
        variables: A module with all variables, under their stored names.
    """

    keys_are_small = True

    def __init__(self, programs: Programs, may_grow: bool) -> None:
        self.programs = programs
        self.capacity = programs.storage.capacity
        self.priority_state = programs.state
        self.device = programs.storage.size.device
        self.variables = programs.variables(programs.storage, programs.ranks)
        self._format = programs.item_format
        self._may_grow = may_grow
        self._traced_functions: list[Callable[..., object]] = []
        self.run = run = Runner(programs, self.device)
        self.gate = Gate(programs, run, may_grow)
        self.graph_writer: InGraphWriter = InGraphWriter(programs, run, self.gate, self.call_python)
        self.reader = KeyReader(programs, run, self.gate)
        self._kinds_of_update: set[Hashable] = set()

    # Writing.

    def writer(self, num_envs: int) -> InGraphWriter:
        """Returns the one writer that serves all streams."""
        return self.graph_writer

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

    def flush(self, wait: bool = True) -> None:
        """Runs whatever waits at the gate."""
        self.gate.apply()

    # Drawing.

    def draws(self, batch_size: int, uniform: bool, training: bool) -> Draws:
        """Returns draws that raise `ValueError` if the buffer is empty."""
        return InGraphDraws(self, batch_size, uniform, training)

    def read(self, batch_size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        """Chooses among all keys, so the coverage is always complete."""
        if max_items is None:
            return self.reader.ordered_dataset(batch_size)
        return self.reader.snapshot(max_items, batch_size)

    # Priorities.

    def update(self, tensors: Sequence[tf.Tensor], raw: bool, signals: Signals) -> None:
        """Lets an update wait, unless it could then fail later, or give other priorities."""
        if signals or not tf.executing_eagerly():
            self.gate.run(lambda: self._update_at_once(tensors, raw, signals))
            return
        signature = graphs.signature(tensors)
        tensors, kind = _padded(tensors, signature[0][1][0]), (raw, signature)
        may_wait = kind in self._kinds_of_update and (raw or self._scheme_is_pure)
        self.gate.update(tensors, raw, may_wait)
        self._kinds_of_update.add(kind)

    def _update_at_once(self, tensors: Sequence[tf.Tensor], raw: bool, signals: Signals) -> None:
        items = updates.by_item(*tensors, raw=raw, eta=self.priority_state.eta)
        inputs = [*items, *(() if raw else self.programs.flat_signals(signals))]
        self.run(Programs.update_items, *pad_first_axis(inputs, _SMALLEST_UPDATE), raw=raw)
        if not raw and (is_due := self.programs.sort_is_due()) is not False:
            tf.cond(is_due, lambda: self.run(Programs.rerank), lambda: None)

    @functools.cached_property
    def _scheme_is_pure(self) -> bool:
        return schemes.is_pure(self.priority_state.scheme)

    def rerank(self) -> None:
        """Runs or traces the sort."""
        self.gate.run(lambda: self.run(Programs.rerank))

    # Counting.

    def survey(self) -> Iterator[Surveyed]:
        """Finds an item's place in its episode from the item before it, if that is still held."""
        storage, item_format = self.programs.storage, self._format
        steps = item_format.history + np.array([0, min(item_format.stride, item_format.length - 1)])
        places: dict[int, float] = {}  # By the row at which an item would start.
        for items, info in self.reader.ordered_dataset(256).as_numpy_iterator():
            serials, found = serial_of(info.key.view(np.int64)), []
            rows = storage.rows_of(storage.slots(serials)).numpy()[:, steps].tolist()
            for (first, later), is_first in zip(rows, items.step_type[:, 0] == FIRST, strict=True):
                found.append(0 if is_first else places.pop(first, np.nan))
                places[later] = found[-1] + item_format.stride
            age = (storage.item_head - 1 - serials).numpy()
            columns = {"age": age, "episode_step": np.array(found, float)}
            yield items, {"priority": info.priority, "times_sampled": info.times_sampled, **columns}

    def counts(self) -> Counts:
        """Reads the counts."""
        storage = self.programs.storage
        self.gate.apply()
        inserts = graphs.read(storage.item_head) - graphs.read(storage.cleared_at)
        return Counts(int(graphs.read(storage.size)), int(inserts))

    def settle(self) -> None:
        """Makes the variables hold all that came before, for a read now or in a graph."""
        if tf.executing_eagerly():
            self.gate.apply()
        else:
            self.gate.open()

    # Life cycle.

    def settings(self) -> dict[str, Any]:
        """Returns the settings that decide which variables there are, and their shapes."""
        return {
            "buffer": "in-graph",
            "batch_size": self.programs.num_envs,
            "step_capacity": self.programs.storage.first_ring,
            "normalize by buffer": self.priority_state.normalize == "buffer",
        } | ({"episode_step": True} if "episode_step" in self.priority_state.needs else {})

    def save(self, folder: Path) -> None:
        """Writes a TensorFlow checkpoint."""
        with self.gate.exclusive():
            saving.write(folder, in_graph=self.variables)

    def restore(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Reads the checkpoint. If the disk fails on the way, the buffer is left empty."""
        saving.check_scheme_variables(folder, version, self.priority_state)
        if other_size is not None:
            require_fit(self._format, other_size["capacity"], other_size["step_capacity"])
        storage = self.programs.storage
        with self.gate.exclusive():
            self.before_restore()
            try:
                if other_size is None:
                    storage.free()  # TensorFlow reads all arrays before it replaces any.
                    saving.read(folder, version, in_graph=self.variables)
                else:
                    self._restore_resized(folder, version, other_size)
            except BaseException:
                storage.allocate()
                self._clear()
                raise
            self._forget_open_episodes()

    def before_restore(self) -> None:
        """Makes sure that nothing from before a restore has an effect after it."""
        self.gate.discard()
        self.programs.change_key_tag()

    def _restore_resized(self, folder: Path, version: int, saved: dict[str, Any]) -> None:
        """Reads the save into storage of its own size, and takes the newest items from that."""
        programs, state, capacity = self.programs, self.priority_state, saved["capacity"]
        options = saved["step_capacity"], state.scheme.alpha, state.normalize == "buffer"
        with tf.device(self.device):
            old = Storage(self._format, capacity, *options, "episode_step" in state.needs)
            old_ranks = ranks.for_slots(state.scheme, capacity)
            old.free()
            saving.read(folder, version, in_graph=programs.variables(old, old_ranks))
            ring = programs.storage.first_ring
            if self._may_grow:
                ring = max(ring, int(old.row_head - old.oldest_row(self.capacity)))
            old_slots = programs.storage.take_from(old, ring)
            if programs.ranks is not None and old_ranks is not None:
                programs.ranks.take_from(old_ranks, old_slots)

    def clear(self) -> None:
        """Empties the buffer. Keys are not used again."""
        with self.gate.exclusive():
            self._clear()

    def _clear(self) -> None:
        self.programs.storage.clear()
        if self.programs.ranks is not None:
            self.programs.ranks.reset()
        self.priority_state.reset()
        self._forget_open_episodes()

    def _forget_open_episodes(self) -> None:
        if self.programs.windower is not None:
            self.programs.windower.forget()

    def close(self) -> None:
        """Ends the open episodes of `add_batch`. The items stay readable."""
        self.gate.apply()
        self.graph_writer.end_episodes()


def _padded(tensors: Sequence[tf.Tensor], count: int) -> Sequence[tf.Tensor]:
    """Fills an update up with keys of no item, since XLA compiles once for each length."""
    size = max(1 << (count - 1).bit_length(), _SMALLEST_UPDATE)
    if size == count:
        return tensors
    padded = []
    for index, array in enumerate(tensor.numpy() for tensor in tensors):
        filler = np.full((size - count, *array.shape[1:]), 0 if index else _NO_KEY, array.dtype)
        padded.append(graphs.tensor(np.concatenate([array, filler])))
    return padded
