"""Reads the dataset of a refit as a table of its distinct states, so that each is encoded once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import PolicyStep, StepType, Trajectory, from_transition
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn.settings import Settings

_CHUNK_ITEMS = 1024


class States(NamedTuple):
    """S distinct states.

    Attributes:
        features: The features that training has reached, [S, D].
        mask: The allowed actions, [S, A], or None if all are.
        values: The K values of each action before the refit, [S, K, A], if the backup needs them.
    """

    features: types.Array
    mask: types.Array | None
    values: types.Array = None

    def best(self, values: np.ndarray) -> np.ndarray:
        """Returns each state's greatest allowed value: [S, A] to [S]. With none it is -inf."""
        return (values if self.mask is None else np.where(self.mask, values, -np.inf)).max(1)


class Windows(NamedTuple):
    """N windows of n actions each.

    Attributes:
        states: Rows of the table of states, [N, n + 1].
        actions: [N, n].
        rewards: In the units of the values, [N, n].
        discounts: With gamma, [N, n].
        acts: False where a step is not an action of the window's episode, [N, n].
        targets: What a gradient step would fit, [N], if the backup needs that.
    """

    states: types.Array
    actions: types.Array
    rewards: types.Array
    discounts: types.Array
    acts: types.Array
    targets: types.Array = None


class Reader:
    """Reads datasets. It traces its three functions once, for chunks [b, T, ...] of any size.

    Args:
        settings: The agent's.
        inputs: Picks from a chunk what tells its states apart, as a nest of [b, n + 1, ...].
        encode: Makes the `States` of a batch of such inputs.
        windows: Makes the `Windows` of a chunk, given their `states`.
    """

    def __init__(
        self,
        settings: Settings,
        inputs: Callable[[Trajectory], types.NestedTensor],
        encode: Callable[[types.NestedTensor], States],
        windows: Callable[[Trajectory, tf.Tensor], Windows],
    ) -> None:
        self._length = settings.n_step + 1
        time_step = settings.time_step_spec
        step = from_transition(time_step, PolicyStep(settings.action_spec), time_step)
        self._spec = tensor_spec.add_outer_dims_nest(step, [None, self._length])
        self._inputs, self._encode, self._windows = inputs, encode, windows

    def __call__(self, dataset: tf.data.Dataset) -> tuple[States, Windows, Trajectory]:
        """Reads the dataset once, and returns its states, its windows and its first chunk."""
        rows: dict[int, int] = {}  # By the state's 64-bit hash.
        states, windows, first_chunk = [], [], None
        for chunk in _chunks(dataset, self._length):
            if first_chunk is None:
                first_chunk = self._checked(chunk)
            (inputs, part), known = self._split(*tf.nest.flatten(chunk)), len(rows)
            keys = part.states.numpy()
            found = np.array([rows.setdefault(key, len(rows)) for key in keys.ravel().tolist()])
            windows.append(part._replace(states=found.reshape(keys.shape)))
            if len(rows) > known:
                distinct, first = np.unique(found, return_index=True)
                new = graphs.tensor(first[distinct >= known])
                states.append(self._encode_at(*tf.nest.flatten(inputs), new))
        if first_chunk is None:
            raise ValueError("The dataset holds no transitions to fit the posterior to.")
        return States(*_joined(states)), Windows(*_joined(windows)), first_chunk

    def _checked(self, chunk: Trajectory) -> Trajectory:
        fits = tf.nest.map_structure(tf.TensorSpec.is_compatible_with, self._spec, chunk)
        if wrong := [name for name, x in fits._asdict().items() if not all(tf.nest.flatten(x))]:
            raise ValueError(f"The dataset's {wrong[0]} does not fit the agent's spec for it.")
        return chunk

    @functools.cached_property
    def _split(self) -> graphs.Direct:
        """Maps a chunk to a batch of inputs, and to windows whose states are hashes of those."""

        def split(chunk: Trajectory) -> tuple[types.NestedTensor, Windows]:
            inputs = tf.nest.map_structure(_join_first_axes, self._inputs(chunk))
            parts = [tf.fingerprint(leaf) for leaf in tf.nest.flatten(inputs)]
            keys = tf.bitcast(tf.fingerprint(tf.concat(parts, 1)), tf.int64)
            return inputs, self._windows(chunk, tf.reshape(keys, [tf.shape(chunk.action)[0], -1]))

        return graphs.direct(split, self._spec)

    @functools.cached_property
    def _encode_at(self) -> graphs.Direct:
        """Maps a batch of inputs, and some positions in it, to their states."""

        def encode_at(inputs: types.NestedTensor, at: tf.Tensor) -> States:
            return self._encode(tf.nest.map_structure(lambda x: tf.gather(x, at), inputs))

        inputs = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._split.structure[0])
        return graphs.direct(encode_at, inputs, tf.TensorSpec([None], tf.int64))


def _chunks(dataset: tf.data.Dataset, length: int) -> Iterator[Trajectory]:
    """Yields the windows that start with an action. Stock buffers also hold others."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            "fit_posterior takes a tf.data.Dataset, such as replay.snapshot(n), but got "
            f"{type(dataset).__name__}."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends. Pass replay.snapshot(n), not as_dataset().")
    shape = _experience(dataset.element_spec).step_type.shape
    if shape.rank not in (1, 2) or shape[-1] not in (None, length):
        raise ValueError(
            f"The dataset needs windows of n_step_update + 1 = {length} steps, "
            f"shaped [T, ...] or [B, T, ...], but its step_type has shape {shape}."
        )
    for element in dataset.batch(_CHUNK_ITEMS) if shape.rank == 1 else dataset:
        chunk = _experience(element)._replace(policy_info=())
        acts = chunk.step_type.numpy()[:, 0] != StepType.LAST
        if not acts.all():
            chunk = tf.nest.map_structure(lambda x, acts=acts: x[acts], chunk)
        if acts.any():
            yield chunk


def _experience(element: object) -> Trajectory:
    """Returns the trajectory in a dataset's element, which is one or is `(trajectory, info)`."""
    if isinstance(element, Trajectory):
        return element
    if isinstance(element, tuple) and element and isinstance(element[0], Trajectory):
        return element[0]
    raise TypeError(
        f"The dataset must yield Trajectory or (Trajectory, info), but yields {element!r}."
    )


def _join_first_axes(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [tf.shape(tensor)[0] * tensor.shape[1], *tensor.shape[2:]])


def _joined(parts: list[Any]) -> list[Any]:
    return [None if x[0] is None else np.concatenate(x) for x in zip(*parts, strict=True)]
