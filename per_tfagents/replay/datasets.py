"""How users draw from a buffer or a mixture, and report their errors back.

A dataset draws only when it is asked, so that its priorities are as fresh as they can be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat.datasets import WithEagerIterator
from per_tfagents._util import checks, limits, memory
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay import pieces, updates
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.sample_info import Sample, SampleInfo

# Marks a function that tf.data or a user traces. Autograph would spend seconds rewriting it.
as_written = tf.autograph.experimental.do_not_convert

Preprocess = Callable[[types.NestedTensor], types.NestedTensor]

_SURELY_FITS_BYTES = 1 << 26


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's rewrites, one of which adds a prefetch of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _shaper(axes: Axes, preprocess: Preprocess | None) -> Callable[..., Sample]:
    """Returns a function that preprocesses each item of a `[B, T, ...]` batch, and shapes it."""
    each = preprocess and tf.function(lambda x: tf.vectorized_map(preprocess, x, warn=False))

    def shape(experience: types.NestedTensor, info: SampleInfo) -> Sample:
        return axes.shape(each(experience) if each else experience, info)

    return shape


class Sampled:
    """What buffers and mixtures have in common. A subclass gives the rest."""

    item_format: ItemFormat
    priority_state: Any  # It has `needs` and `eta`.
    _has_pieces = False  # Whether a batch's rows may be parts of one item.

    def draws(self, batch_size: int, uniform: bool, training: bool = False) -> Draws:
        """Does what `Store.draws` does."""
        raise NotImplementedError

    def require_uniform_view(self, purpose: str) -> None:
        """Raises `ValueError`, naming `purpose`, if items cannot be drawn uniformly."""
        raise NotImplementedError

    def _read(self, size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        raise NotImplementedError

    def _update(self, tensors: list[tf.Tensor], raw: bool, signals: Signals) -> None:
        raise NotImplementedError

    @property
    def sequence_length(self) -> int:
        """The number of steps in an item."""
        return self.item_format.length

    @property
    def item_bytes(self) -> int:
        """The size of one item as it is drawn, with each frame counted once."""
        return self.item_format.rows * self.item_format.packer.width

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Preprocess | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Returns an endless dataset of prioritized `(experience, info)`.

        Args:
            sample_batch_size: The number of items in an element. None gives no batch axis.
            num_steps: With None, one-step items have no time axis. A divisor of `sequence_length`
                gives pieces of items, whose errors are combined into their item's priority.
            num_parallel_calls: Ignored. One reader is faster, and its priorities are fresher.
            sequence_preprocess_fn: Is applied to each item's `[T, ...]` experience.
            single_deterministic_pass: Gives each item once, oldest first. It is only for the
                in-graph buffer.

        Raises:
            ValueError: If an argument does not fit the buffer, or a mixture's share would be no
                row of such a batch.
        """
        del num_parallel_calls
        prepare = _shaper(Axes(), sequence_preprocess_fn)
        if single_deterministic_pass:
            checks.one_of("A single pass's num_steps", num_steps, (None, self.sequence_length))
            size, axes = self._size_and_axes(sample_batch_size, num_steps)
            return self._read(size, None, 1).map(as_written(_shaper(axes, sequence_preprocess_fn)))
        draws, axes = self._asked_for(sample_batch_size, num_steps, False, prepare)
        is_prepared = isinstance(draws, pieces.PieceDraws)
        return self._endless(draws, axes, None if is_prepared else sequence_preprocess_fn)

    def as_uniform_dataset(
        self, sample_batch_size: int | None = None, num_steps: int | None = None
    ) -> tf.data.Dataset:
        """Returns an endless dataset of uniform draws, with weights of 1. They do not move beta.

        Args:
            sample_batch_size: As for `as_dataset`.
            num_steps: As for `as_dataset`.

        Raises:
            ValueError: If a Reverb buffer was made without `uniform_view`.
        """
        self.require_uniform_view("as_uniform_dataset")
        return self._endless(*self._asked_for(sample_batch_size, num_steps, uniform=True))

    @as_written
    def update_from_td_errors(
        self,
        keys: types.Tensor,
        td_errors: types.Tensor,
        mask: types.Tensor | None = None,
        *,
        info: SampleInfo | None = None,
        signals: Signals | None = None,
    ) -> None:
        """Turns signed errors into priorities. Non-finite ones are skipped and counted.

        Args:
            keys: `info.key`, `[B]` or `[B, T]`. An evicted item's key changes nothing, and of
                repeated keys the last wins, unless the buffer has given out pieces of items.
            td_errors: `[B]`, or `[B, steps]` for the last transitions of sequences.
            mask: Which errors are real: `info.mask`, or one of the shape of `td_errors`.
            info: That of the draw, for a scheme that `needs` its signals.
            signals: Any others that it needs, by name: `[B]` numbers, or the "experience".

        Raises:
            TypeError: If the keys are not uint64.
            ValueError: If the shapes do not match, or the scheme lacks a signal.
        """
        tensors = updates.as_tensors(keys, "td_errors", td_errors, mask)
        needs = self.priority_state.needs
        needed = updates.signals_for(needs, tensors[1], mask, info, signals or {}) if needs else {}
        if self._has_pieces:
            keys, eta = updates.flat_keys(tensors[0]), self.priority_state.eta
            tensors = [keys, *updates.over_pieces(keys, tensors[1], mask, eta)]
        self._update(tensors, False, needed)

    @as_written
    def update_priorities(self, keys: types.Tensor, priorities: types.Tensor) -> None:
        """Sets raw priorities.

        Args:
            keys: As for `update_from_td_errors`.
            priorities: `[B]`, before alpha is applied.

        Raises:
            TypeError: If the keys are not uint64.
            ValueError: If a priority is NaN, infinite or negative. None is then applied.
        """
        keys, priorities = updates.as_tensors(keys, "priorities", priorities)
        self._update([keys, updates.raw_priorities(keys, priorities)], True, {})

    def checked_batch_size(self, name: str, batch_size: int) -> int:
        """Returns the number of items to draw, which must fit into memory."""
        item_format, size = self.item_format, checks.integer(name, batch_size, 1, limits.BATCH_SIZE)
        needed = size * item_format.length * (item_format.history + 1) * item_format.packer.width
        if needed > _SURELY_FITS_BYTES and needed > (available := memory.available_bytes()):
            raise ValueError(
                f"{name}={size:,} needs {needed / 1e9:,.1f} GB for each batch, and "
                f"{available / 1e9:,.1f} GB is available."
            )
        return size

    def _size_and_axes(self, batch_size: int | None, num_steps: int | None) -> tuple[int, Axes]:
        """Returns what the stock buffers' two arguments ask for."""
        size = 1 if batch_size is None else self.checked_batch_size("sample_batch_size", batch_size)
        return size, Axes(batch_size is not None, num_steps is not None or self.sequence_length > 1)

    def _asked_for(
        self, batch_size: int | None, num_steps: int | None, uniform: bool, *prepare: Any
    ) -> tuple[Draws, Axes]:
        """Returns draws of items, or of their pieces."""
        (size, axes), length = self._size_and_axes(batch_size, num_steps), self.sequence_length
        if num_steps in (None, length):
            return self.draws(size, uniform), axes
        steps = checks.integer("num_steps", num_steps)
        if length % steps:
            raise ValueError(
                f"sequence_length={length} is not a multiple of num_steps={steps}, so an item "
                "cannot be cut into such pieces. Nor can it if num_steps > sequence_length."
            )
        if self.item_format.burn_in or self.item_format.state_bytes:
            raise ValueError("A piece would lack its burn-in or its state. Leave num_steps out.")
        items = functools.partial(self.draws, pieces.items_for(size, length // steps), uniform)
        return self._pieces(items, uniform, size, steps, steps, min(steps, 2), *prepare), axes

    def _pieces(self, items: Callable[[], Draws], *cut: Any) -> Draws:
        """Returns `PieceDraws`, of which `get_next` needs the same ones at each call."""
        self._has_pieces, known = True, vars(self).setdefault("_piece_draws", {})
        if cut not in known:
            known[cut] = pieces.PieceDraws(items(), self.priority_state.eta, *cut[1:])
        return cast(Draws, known[cut])

    def _endless(
        self, draws: Draws, axes: Axes, preprocess: Preprocess | None = None
    ) -> tf.data.Dataset:
        """Returns a dataset of draws. If one raises, the next can still succeed.

        Its own iterator, used eagerly, skips the pipeline. That is faster, hears Ctrl-C, and keeps
        the types of our exceptions.
        """
        shape, decode = _shaper(axes, preprocess), self.item_format.fields.decode_strings
        ticks = tf.data.Dataset.from_tensors(0).repeat()
        pipeline = plain(ticks.map(as_written(lambda _: shape(*decode(draws.draw())))))

        def next_eagerly() -> Sample:
            if preprocess:
                return shape(*decode(draws.draw_now(Axes())))
            return decode(draws.draw_now(axes))

        return WithEagerIterator(pipeline, next_eagerly, draws.announce)
