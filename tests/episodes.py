"""Small episodes whose observations number their steps, and ways to read a buffer."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import Trajectory

import per_tfagents as per

FIRST, MID, LAST = 0, 1, 2
SPEC = Trajectory(
    step_type=tf.TensorSpec((), tf.int32),
    observation=tf.TensorSpec((1,), tf.float32),
    action=BoundedTensorSpec((), tf.int64, 0, 1),
    policy_info=(),
    next_step_type=tf.TensorSpec((), tf.int32),
    reward=tf.TensorSpec((), tf.float32),
    discount=tf.TensorSpec((), tf.float32),
)
ITEM_SPEC = {"id": tf.TensorSpec((), tf.int64)}


def episode(actions, first=0, end="terminated"):
    """Steps with observations first, first + 1, ... and rewards 1, 2, ...

    `end` is "terminated" or "truncated", with a boundary step; or "stopped" in mid-episode or
    "stopped_at_terminal", without one.
    """
    steps = []
    for index in range(actions + 1):
        boundary, final = index == actions, index == actions - 1 and end != "stopped"
        steps.append(
            Trajectory(
                step_type=np.int32(LAST if boundary else MID if index else FIRST),
                observation=np.float32([first + index]),
                action=np.int64(index % 2),
                policy_info=(),
                next_step_type=np.int32(FIRST if boundary else LAST if final else MID),
                reward=np.float32(0 if boundary else index + 1),
                discount=np.float32(not (final and end != "truncated")),
            )
        )
    return steps[:-1] if end.startswith("stopped") else steps


def stack(steps):
    return tf.nest.map_structure(lambda *parts: np.stack(parts), *steps)


def add_ids(replay, ids, priorities=None):
    replay.add_items({"id": np.asarray(ids, np.int64)}, priorities)


def _join(batches):
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def ids_of(experience):
    if isinstance(experience, dict):
        return np.asarray(experience["id"])
    return np.asarray(experience.observation)[:, 0, 0].astype(int)


def fresh_draws(replay, *arguments):
    """An iterator that has drawn nothing ahead. In-graph it skips the tracing of a dataset."""
    if isinstance(replay, per.PrioritizedTFReplayBuffer):
        return (replay.get_next(*arguments) for _ in itertools.count())
    return iter(replay.as_dataset(*arguments))


def draw(replay, batches=1, batch_size=500):
    """`(experience, info)` of new prioritized draws, as arrays."""
    iterator = fresh_draws(replay, batch_size)
    return _join([next(iterator) for _ in range(batches)])


def contents(replay, ids=ids_of, num_steps=None):
    """Every item once, ordered by id, found by drawing until all keys are seen."""
    size, seen = int(replay.num_frames()), []
    iterator = fresh_draws(replay, 500, num_steps)
    for _ in range(200):
        seen.append(next(iterator))
        sample = _join(seen)
        _, first = np.unique(sample[1].key, return_index=True)
        if len(first) >= size:
            break
    assert len(first) == size
    first = first[np.argsort(ids(sample[0])[first], kind="stable")]
    return tf.nest.map_structure(lambda x: x[first], sample)


def priorities(replay, ids=ids_of):
    return contents(replay, ids)[1].priority


def assert_frequencies(ids, masses):
    """Chi-square at 1e-6: one false alarm in a million runs."""
    expected = np.asarray(masses, float) / np.sum(masses) * len(ids)
    assert stats.chisquare(np.bincount(ids, minlength=len(masses)), expected).pvalue > 1e-6


def assert_same_stats(found, saved):
    """The last digit of a power or a logarithm depends on the processor."""
    tf.nest.assert_same_structure(found, saved)
    assert tf.nest.flatten(found) == pytest.approx(tf.nest.flatten(saved), rel=1e-12)
