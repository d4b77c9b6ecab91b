"""Several buffers that are read and updated as one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import archive, checks
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay import datasets, updates
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.draws import Draws
from per_tfagents.replay.mixture.draws import MOST_BUFFERS, KeyTag, MixtureDraws, MixtureState
from per_tfagents.replay.mixture.shares import Share, Shares
from per_tfagents.replay.sample_info import Sample, SampleInfo


def _items_of(buffer: PrioritizedReplayBuffer) -> dict[str, Any]:
    """Returns what has to be the same in buffers whose items share a batch."""
    return buffer.item_format.describe() | {"eta": buffer.priority_state.eta, "frame_stack": None}


def _require_alike(buffers: Sequence[PrioritizedReplayBuffer]) -> None:
    for index, buffer in enumerate(buffers):
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise TypeError(f"A mixture takes prioritized buffers, got {type(buffer).__name__}.")
        found = archive.differences(_items_of(buffers[0]), _items_of(buffer))
        if found:
            what = "; ".join(f"{name} is {first} and {other}" for name, first, other in found)
            raise ValueError(f"Buffers 0 and {index} differ in their specs or windows: {what}.")
    if len(gammas := {buffer.gamma for buffer in buffers} - {None}) > 1:
        raise ValueError(f"The buffers pad their windows for different values of gamma: {gammas}.")
    if len(set(map(id, buffers))) < len(buffers):
        raise ValueError("A buffer is in the mixture twice. Add its shares up instead.")


class ReplayMixture(datasets.Sampled):
    """Draws a share of each batch from each buffer, and sends each update to its item's buffer.

    It reads and updates as a buffer does, and the methods take the same arguments. Write to the
    buffers themselves, and save and close them. A weight corrects for the prioritization within its
    buffer, and not for the shares.

    Args:
        buffers: Prioritized buffers of either kind, with the same spec and windows.
        shares: A number or a `LinearSchedule` for each buffer, which always sum to 1. A schedule
            counts the mixture's batches, unless it has a `step_counter`. The default is equal ones.
        normalize: "batch" divides the weights by the largest in the whole batch; None leaves them.

    Attributes:
        buffers: The buffers, in the order of their rows in a batch.

    Raises:
        TypeError: If a buffer is not a prioritized one.
        ValueError: If the buffers differ, or the shares are not one for each that sum to 1.
    """

    def __init__(
        self,
        buffers: Sequence[PrioritizedReplayBuffer],
        shares: Sequence[Share] | None = None,
        *,
        normalize: str | None = "batch",
    ) -> None:
        self.buffers = tuple(buffers)
        count = checks.integer("The number of buffers", len(self.buffers), 1, MOST_BUFFERS)
        _require_alike(self.buffers)
        shares = [1 / count] * count if shares is None else list(shares)
        if len(shares) != count:
            raise ValueError(f"There are {count} buffers, but {len(shares)} shares.")
        self._shares = Shares(shares)
        self._normalize = checks.one_of("normalize", normalize, ("batch", None)) is not None
        self._tags = [KeyTag(n, b.store.keys_are_small) for n, b in enumerate(self.buffers)]
        self.priority_state = MixtureState(self.buffers)
        self.item_format = self.buffers[0].item_format
        self._kept_draws = functools.cache(self.draws)
        self._split_errors = tf.function(
            self._errors_by_buffer, autograph=False, reduce_retracing=True
        )

    @property
    def data_spec(self) -> types.NestedTensorSpec:
        """The spec of one step."""
        return self.buffers[0].data_spec

    @property
    def gamma(self) -> float | None:
        """The discount factor that short windows are padded for."""
        return next((buffer.gamma for buffer in self.buffers if buffer.gamma is not None), None)

    # Reading.

    @datasets.as_written
    def get_next(self, sample_batch_size: int, num_steps: int | None = None) -> Sample:
        """Draws one batch by priority. It also works inside `tf.function`.

        Args:
            sample_batch_size: As for `as_dataset`.
            num_steps: As for `as_dataset`.
        """
        size, axes = self._size_and_axes(sample_batch_size, num_steps)
        with tf.init_scope():
            draws = self._kept_draws(size, False)
        return self.item_format.fields.decode_strings(draws.once(axes))

    def _read(self, size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        raise ValueError("A mixture has no single deterministic pass. Use snapshot() instead.")

    def snapshot(
        self, max_items: int, batch_size: int | None = None, *, min_coverage: float = 1.0
    ) -> tf.data.Dataset:
        """Returns a finite dataset of distinct items, chosen uniformly within each buffer.

        Args:
            max_items: The most to choose. They follow the shares, as far as each buffer has enough.
            batch_size: If set, elements are batches from one buffer each, and some are shorter.
            min_coverage: As for a buffer.

        Raises:
            ValueError: If the buffers are empty, or one is on Reverb without `uniform_view`.
        """
        self.require_uniform_view("snapshot")
        sizes = [int(buffer.num_frames()) for buffer in self.buffers]
        step = int(graphs.read(self.priority_state.batches))
        counts = self._shares.split(checks.integer("max_items", max_items), sizes, step)
        parts = [
            buffer.snapshot(count, batch_size, min_coverage=min_coverage).map(_tagging(tag))
            for buffer, tag, count in zip(self.buffers, self._tags, counts, strict=True)
            if count
        ]
        if not parts:
            raise ValueError("Cannot take a snapshot: the mixture's buffers are empty.")
        return datasets.plain(functools.reduce(tf.data.Dataset.concatenate, parts))

    def num_frames(self) -> int | tf.Tensor:
        """Returns the number of items in all buffers."""
        return sum(buffer.num_frames() for buffer in self.buffers)

    def stats(self) -> dict[str, Any]:
        """Returns the total `size`, the `batches` drawn, the `shares` now, and `buffers`' stats."""
        each, step = [b.stats() for b in self.buffers], graphs.read(self.priority_state.batches)
        size, shares = sum(stats["size"] for stats in each), self._shares.at(step).numpy().tolist()
        return {"size": size, "batches": int(step), "shares": shares, "buffers": each}

    def flush(self) -> None:
        """Returns once every item finished so far can be sampled."""
        for buffer in self.buffers:
            buffer.flush()

    # Priorities.

    def _update(self, tensors: list[tf.Tensor], raw: bool, signals: Signals) -> None:
        """Sends each value to the buffer that its key came from."""
        if not raw:
            for buffer, part in zip(self.buffers, self._split_errors(*tensors), strict=True):
                buffer.update_from_td_errors(*part, signals=signals)
            return
        for buffer, tag in zip(self.buffers, self._tags, strict=True):
            own_keys, is_own = tag.remove(updates.flat_keys(tensors[0]))
            buffer.update_priorities(*(tf.boolean_mask(x, is_own) for x in (own_keys, tensors[1])))

    def _errors_by_buffer(
        self, keys: tf.Tensor, td_errors: tf.Tensor, mask: tf.Tensor | None = None
    ) -> list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
        keys, eta = updates.flat_keys(keys), self.buffers[0].priority_state.eta
        errors, has_error = updates.item_errors(keys, td_errors, mask, eta)
        owned = [tag.remove(keys) for tag in self._tags]
        return [(own_keys, errors, has_error & is_own) for own_keys, is_own in owned]

    # For this package's training. These may change between releases.

    def draws(self, batch_size: int, uniform: bool, training: bool = False) -> Draws:
        """Returns batches of this size, from all buffers together."""
        return MixtureDraws(
            [*zip(self.buffers, self._tags, strict=True)],
            self._shares,
            self.priority_state,
            batch_size,
            uniform=uniform,
            training=training,
            normalize=self._normalize,
        )

    def require_uniform_view(self, purpose: str) -> None:
        """Raises `ValueError`, naming `purpose`, if a buffer cannot be drawn from uniformly."""
        for buffer in self.buffers:
            buffer.require_uniform_view(purpose)

    def check_health(self) -> None:
        """Counts a train call, and now and then lets the diagnostics warn."""
        for buffer in self.buffers:
            buffer.check_health()


def _tagging(tag: KeyTag) -> Callable[[types.NestedTensor, SampleInfo], Sample]:
    return datasets.as_written(
        lambda experience, info: (experience, info._replace(key=tag.add(info.key, remember=False)))
    )


Replay = PrioritizedReplayBuffer | ReplayMixture  # What training draws from.
