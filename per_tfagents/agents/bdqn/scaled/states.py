"""Reads windows as a table of their distinct states, so that each is encoded once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import StepType, Trajectory
from tf_agents.typing import types

from per_tfagents.agents.bdqn.q_function import QFunction
from per_tfagents.agents.bdqn.scaled.backups import Windows
from per_tfagents.agents.bdqn.scaled.q_function import FittedQFunction


class States(NamedTuple):
    """S distinct states.

    Attributes:
        features: The features that training has reached, [S, D].
        means: The greedy and the optimistic means of the last refit, [S, 2, A].
        allowed: The action masks, [S, A].
    """

    features: np.ndarray
    means: np.ndarray
    allowed: np.ndarray


class StateReader:
    """Turns chunks of windows into `States` and `Windows`."""

    def __init__(
        self,
        online: QFunction,
        fitted: FittedQFunction,
        observation_spec: types.NestedTensorSpec,
        gamma: float,
        reward_scale: float,
    ) -> None:
        self._gamma = gamma
        self._reward_scale = reward_scale
        batch = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), observation_spec
        )

        @tf.function(input_signature=[batch], autograph=False)
        def encode(observation: types.NestedTensor) -> tuple[tf.Tensor, ...]:
            features, mask = online.encode(observation)
            before, _ = fitted.encode(observation)
            means = tf.stack([fitted.values(before), fitted.exploring_values(before)], 1)
            return features, means, tf.ones_like(means[:, 0], tf.bool) if mask is None else mask

        self._encode = encode

    def __call__(self, chunks: Iterable[Trajectory]) -> tuple[States, Windows] | None:
        """Reads the chunks once. Returns None if no window starts with an action."""
        rows: dict[int, int] = {}
        states, windows = [], []
        for chunk in chunks:
            count, length = chunk.step_type.shape
            if not count:
                continue
            flat = tf.nest.map_structure(_join_first_axes, chunk.observation)
            known = len(rows)
            found = np.array([rows.setdefault(key, len(rows)) for key in _fingerprints(flat)])
            distinct, first = np.unique(found, return_index=True)
            if len(new := first[distinct >= known]):
                observations = tf.nest.map_structure(lambda x, at=new: tf.gather(x, at), flat)
                states.append([part.numpy() for part in self._encode(observations)])
            windows.append(self._windows(chunk, found.reshape(count, length)))
        if not any(len(part.states) for part in windows):
            return None
        return States(*_joined(states)), Windows(*_joined(windows))

    def _windows(self, chunk: Trajectory, states: np.ndarray) -> Windows:
        """Leaves out windows that start on an episode's boundary step, as stock buffers hold."""
        step_type, action, reward, discount = (
            x.numpy()[:, :-1] for x in (chunk.step_type, chunk.action, chunk.reward, chunk.discount)
        )
        acts = np.logical_and.accumulate(step_type != StepType.LAST, 1)
        fields = states, action * acts, reward * self._reward_scale, discount * self._gamma, acts
        return Windows(*(field[acts[:, 0]] for field in fields))


def _join_first_axes(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [tensor.shape[0] * tensor.shape[1], *tensor.shape[2:]])


def _fingerprints(observations: types.NestedTensor) -> list[int]:
    """Returns a 64-bit hash of each observation of a batch."""
    parts = [tf.fingerprint(leaf) for leaf in tf.nest.flatten(observations)]
    return tf.fingerprint(tf.concat(parts, 1)).numpy().view(np.uint64)[:, 0].tolist()


def _joined(parts: Iterable[Iterable[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
