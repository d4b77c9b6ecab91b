"""Prioritized replay with no server and no port."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import forks, trackables
from per_tfagents._util import archive, checks, formats, limits
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import datasets, saving
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.in_graph.sampler import Sampler
from per_tfagents.replay.in_graph.storage import Storage, default_ring, require_fit
from per_tfagents.replay.in_graph.store import InGraphStore
from per_tfagents.replay.items import strings
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.sample_info import Sample

_VERSION_KEY = "format version"


class _Stamp(trackables.SavedTogether):
    """Puts the format version and the settings into any `tf.train.Checkpoint` of the buffer."""

    def __init__(
        self, store: InGraphStore, buffer_settings: dict[str, Any], on_restore: Callable[[], None]
    ) -> None:
        super().__init__(store.programs.saved_variables(), store.gate.read_variables)
        self._settings = buffer_settings
        self._on_restore = on_restore

    def serialize(self) -> str:
        return json.dumps({_VERSION_KEY: formats.REPLAY.version, **self._settings})

    def deserialize(self, string_value: str) -> None:
        source, saved = "The checkpoint's replay buffer", json.loads(string_value)
        version = saved.pop(_VERSION_KEY)
        saved = formats.REPLAY.migrate_settings(saved, version, source)
        archive.require_same(saved, self._settings, source)
        self._on_restore()


class _Variables(tuple[tf.Variable, ...]):
    """A tuple that can be called, as `tf.Module` has a property and the stock buffer a method."""

    def __call__(self) -> list[tf.Variable]:
        return list(self)


@gin.configurable
class PrioritizedTFReplayBuffer(trackables.NoticesTraversals, PrioritizedReplayBuffer):
    """Prioritized replay in `tf.Variable`s, in place of `TFUniformReplayBuffer`.

    Its memory is allocated at once, and grows only if `capacity` items turn out to need more steps.

    Args:
        data_spec: The spec of one step, usually `agent.collect_data_spec`.
        capacity: The most items held, over all environments.
        sequence_length: Steps in an item: by default 2 for a `Trajectory`, and otherwise 1.
        prioritization: The scheme; `Proportional()` by default.
        beta: The exponent of the importance weights, a float or a `LinearSchedule`. By default it
            rises from 0.4 to 1 over 100,000 batches.
        gamma: The agent's discount factor. Needed if `sequence_length` is above 2.
        normalize: Divides weights by the largest in the "batch" or the "buffer", or None.
        batch_size: The number of environments that `add_batch` takes.
        seed: Makes the draws repeatable.
        stride: Every `stride`-th action of an episode starts an item.
        burn_in: The first steps of a sequence, which only warm a recurrent agent's state. They are
            drawn as boundary steps, and masked. An episode's first item has none.
        frame_stack: Observations are stacks of this many frames; each is stored once.
        frame_axis: 0 if frames are stacked on a new first axis, and -1 if on the last. By default
            it is found from the shape, and from the data if both fit.
        stratified: Draws from equal-mass segments, rather than independently.
        draws_per_stratum: The number of draws from each segment.
        insert_priority_decay: Multiplies the insert priority at each update.
        eta: The share of the maximum in a sequence's error; the mean has the rest.
        step_capacity: A limit on the steps held. An item goes when its first step is overwritten.
        device: Where the variables live.
        max_string_bytes: The longest string, in UTF-8. Each string takes this much room.

    Raises:
        ValueError: If an argument is out of range, or the buffer would not fit into memory.
        TypeError: If `data_spec` is not a nest of specs, or `prioritization` is not a scheme.
    """

    def __init__(
        self,
        data_spec: types.NestedSpec,
        *,
        capacity: int,
        sequence_length: int | None = None,
        prioritization: schemes.Scheme | None = None,
        beta: schedules.Beta = schedules.DEFAULT_BETA,
        gamma: float | None = None,
        normalize: str | None = "batch",
        batch_size: int = 1,
        seed: int | None = None,
        stride: int = 1,
        burn_in: int = 0,
        frame_stack: int = 1,
        frame_axis: int | None = None,
        stratified: bool = True,
        draws_per_stratum: int = 1,
        insert_priority_decay: float = 1.0,
        eta: float = 0.9,
        step_capacity: int | None = None,
        device: str = "CPU:0",
        max_string_bytes: int = strings.DEFAULT_MAX_BYTES,
    ) -> None:
        forks.refuse_forked_child()
        frames = frame_stack, frame_axis
        item_format = ItemFormat(
            data_spec, sequence_length, gamma, stride, *frames, max_string_bytes, burn_in
        )
        item_format.require_gamma()
        capacity = checks.integer("capacity", capacity, 1, limits.CAPACITY)
        num_envs = checks.integer("batch_size", batch_size, 1, limits.NUM_ENVS)
        checks.one_of("normalize", normalize, ("batch", "buffer", None))
        if may_grow := step_capacity is None:
            step_capacity = default_ring(item_format, capacity, num_envs)
        ring = checks.integer("step_capacity", step_capacity, item_format.rows)
        require_fit(item_format, capacity, ring)
        scheme = schemes.Proportional() if prioritization is None else prioritization
        with tf.init_scope(), tf.device(device):
            state = PriorityState(scheme, beta, normalize, insert_priority_decay, eta)
            sampler = Sampler(seed, stratified, draws_per_stratum)
            tracked = normalize == "buffer", "episode_step" in state.needs
            storage = Storage(item_format, capacity, ring, scheme.alpha, *tracked)
            programs = Programs(item_format, storage, sampler, state, num_envs)
            self._in_graph = InGraphStore(programs, may_grow)
        super().__init__(item_format, self._in_graph)
        stamp = _Stamp(self._in_graph, self.settings(), self._on_restore)
        saving.attach(self, stamp=stamp, in_graph=self._in_graph.variables)

    def _on_restore(self) -> None:
        self._forget_open_episodes()
        self._in_graph.before_restore()

    def _on_traversal(self) -> None:
        self._in_graph.settle()

    @property
    def device(self) -> str:
        """The device that holds the variables."""
        return self._in_graph.device

    @property
    def variables(self) -> _Variables:
        """All the buffer's variables. It can also be called, as on the stock buffer."""
        self._in_graph.gate.open()
        return _Variables(self._in_graph.variables.variables)

    def num_frames(self) -> tf.Tensor:
        """Returns the number of items held. It also works inside `tf.function`."""
        self._in_graph.settle()
        return self._in_graph.programs.storage.size.read_value()

    @datasets.as_written
    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> Sample:
        """Draws by priority once. It also works inside `tf.function`.

        Args:
            sample_batch_size: The number of items. None gives one, with no batch axis.
            num_steps: As for `as_dataset`.
            time_stacked: If false, the experience is a tuple with an entry for each step.

        Returns:
            The experience, and its `SampleInfo`.

        Raises:
            ValueError: If the buffer is empty, or `num_steps` does not divide its items.
        """
        draws, axes = self._asked_for(sample_batch_size, num_steps, uniform=False)
        sample = draws.once(axes)
        experience, info = self.item_format.fields.decode_strings(sample)
        if not time_stacked and (num_steps or self.sequence_length > 1):
            axis = int(sample_batch_size is not None)
            experience = tuple(
                tf.nest.map_structure(
                    functools.partial(tf.gather, indices=t, axis=axis), experience
                )
                for t in range(num_steps or self.sequence_length)
            )
        return experience, info

    def gather_all(self) -> types.NestedTensor:
        """Returns every item, oldest first, as `[N, sequence_length, ...]`."""
        experience, _ = self.item_format.fields.decode_strings(self._in_graph.reader.everything())
        return self.item_format.without_lone_time_axis(experience)
