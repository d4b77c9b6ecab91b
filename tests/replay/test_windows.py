"""One table of cases, through every way of writing to each buffer."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories import trajectory

from tests.episodes import LAST, SPEC, contents, episode, stack

GAMMA = 0.5
# For 3-step windows: start -> (return, factor of the bootstrap value, its observation, real steps).
CASES = {
    "terminated": (
        episode(4, 0),
        {0: (2.75, 0.125, 3, 4), 1: (4.5, 0, 4, 4), 2: (5, 0, 4, 3), 3: (4, 0, 4, 2)},
    ),
    "truncated": (
        episode(4, 10, "truncated"),
        {
            10: (2.75, 0.125, 13, 4),
            11: (4.5, 0.125, 14, 4),
            12: (5, 0.25, 14, 3),
            13: (4, 0.5, 14, 2),
        },
    ),
    "shorter than n, terminated": (episode(1, 20), {20: (1, 0, 21, 2)}),
    "shorter than n, truncated": (
        episode(2, 30, "truncated"),
        {30: (2, 0.25, 32, 3), 31: (2, 0.5, 32, 2)},
    ),
    "stopped": (episode(3, 40, "stopped"), {40: (2, 0.25, 42, 3), 41: (2, 0.5, 42, 2)}),
    "stopped after one action": (episode(1, 50, "stopped"), {}),
    "stopped at the terminal step": (
        episode(3, 60, "stopped_at_terminal"),
        {60: (2.75, 0, 62, 4), 61: (3.5, 0, 62, 3), 62: (3, 0, 62, 2)},
    ),
    "whole again": (episode(1, 70, "truncated"), {70: (1, 0.5, 71, 2)}),
}
STEPS = [step for steps, _ in CASES.values() for step in steps]
EXPECTED = {start: row for _, rows in CASES.values() for start, row in rows.items()}


def targets(replay):
    """What a stock agent makes of each item."""
    experience, info = contents(replay)
    start, _, end = trajectory.to_n_step_transition(
        tf.nest.map_structure(tf.constant, experience), GAMMA
    )
    assert not np.any(start.is_last())
    columns = end.reward, GAMMA * end.discount, end.observation[:, 0], info.mask.sum(1)
    rows = zip(*(np.asarray(column).tolist() for column in columns), strict=True)
    return dict(zip(start.observation[:, 0].numpy().tolist(), rows, strict=True))


def by_observer(replay, lanes):
    observers = [replay.observer() for _ in lanes]
    for steps in zip(*lanes, strict=True):
        for observer, step in zip(observers, steps, strict=True):
            observer(step)


def by_batched_observer(replay, lanes):
    observer = replay.observer(len(lanes))
    with observer.batching():
        for steps in zip(*lanes, strict=True):
            observer(stack(steps))


def by_add_batch(replay, lanes):
    add = tf.function(replay.add_batch)
    for steps in zip(*lanes, strict=True):
        add(tf.nest.map_structure(tf.constant, stack(steps)))


WRITERS = [by_observer, by_batched_observer, by_add_batch]


def two_lanes():
    """The cases, and beside them the same in another order with observations 100 higher."""
    order = [*list(CASES)[3:], *list(CASES)[:3]]
    other = [s._replace(observation=s.observation + 100) for name in order for s in CASES[name][0]]
    shifted = {start + 100: (r, d, o + 100, n) for start, (r, d, o, n) in EXPECTED.items()}
    return [STEPS, other], EXPECTED | shifted


@pytest.mark.parametrize("write", WRITERS)
def test_n_step_targets_are_exact_and_lanes_never_mix(any_buffer, write):
    replay = any_buffer(sequence_length=4, gamma=GAMMA, batch_size=2)
    lanes, expected = two_lanes()
    write(replay, lanes)
    assert targets(replay) == expected
    assert replay.stats()["dropped_actions"] == 4


def test_the_column_layout_holds_the_same_targets(reverb_buffer):
    replay = reverb_buffer(sequence_length=4, gamma=GAMMA, layout="columns")
    lanes, expected = two_lanes()
    by_batched_observer(replay, lanes)
    assert targets(replay) == expected


def test_large_steps_are_shared_between_items_with_the_same_targets(any_buffer):
    spec = SPEC._replace(observation=tf.TensorSpec([600]))
    replay = any_buffer(spec, sequence_length=4, gamma=GAMMA)
    lanes, expected = two_lanes()
    wide = [[s._replace(observation=np.repeat(s.observation, 600)) for s in lane] for lane in lanes]
    by_batched_observer(replay, wide)
    assert targets(replay) == expected


def test_add_episode(any_buffer):
    replay = any_buffer(sequence_length=4, gamma=GAMMA)
    whole = [case for case in CASES.values() if case[0][-1].step_type == LAST]
    for steps, _ in whole:
        replay.add_episode(stack(steps))
    assert targets(replay) == {start: row for _, rows in whole for start, row in rows.items()}


@pytest.mark.parametrize("write", [by_observer, by_add_batch])
@pytest.mark.parametrize(("length", "count"), [(1, 19), (2, 17)])
def test_each_action_starts_one_item(any_buffer, write, length, count):
    replay = any_buffer(sequence_length=length)
    write(replay, [STEPS])
    assert replay.num_frames() == count  # With one step, a stopped driver drops no action.


@pytest.mark.parametrize("case", ["stopped", "stopped at the terminal step"])
def test_close_writes_the_waiting_windows(any_buffer, case):
    replay = any_buffer(sequence_length=4, gamma=GAMMA)
    steps, expected = CASES[case]
    observer = replay.observer()
    for step in steps:
        observer(step)
    observer.flush()
    assert replay.num_frames() == 0
    observer.close()
    observer.close()
    assert targets(replay) == expected
    with pytest.raises(RuntimeError, match="closed"):
        observer(steps[0])


@pytest.mark.parametrize("write", [by_observer, by_add_batch])
def test_stride_and_padding_of_sequences(any_buffer, write):
    replay = any_buffer(sequence_length=4, stride=3, gamma=GAMMA)
    write(replay, [episode(7) + episode(2, 10)])
    experience, info = contents(replay)
    assert experience.observation[..., 0].tolist() == [
        [0, 1, 2, 3],
        [3, 4, 5, 6],
        [6, 7, 7, 7],
        [10, 11, 12, 12],
    ]
    assert info.mask.sum(1).tolist() == [4, 4, 2, 3]
    assert (experience.step_type[~info.mask] == LAST).all()


def stacked(steps, axis, zero_start):
    """Gives the steps stacks of four 12x12 frames, started in either of the usual ways."""
    frames = [np.full((12, 12), step.observation[0] + 1, np.uint8) for step in steps]
    frames = [frames[0] * (not zero_start)] * 3 + frames
    return [s._replace(observation=np.stack(frames[i : i + 4], axis)) for i, s in enumerate(steps)]


@pytest.mark.parametrize(("write", "axis", "length"), [(by_observer, -1, 6), (by_add_batch, 0, 2)])
def test_frame_stacks_are_rebuilt_at_episode_starts_and_ends(any_buffer, write, axis, length):
    runs = [stacked(episode(6), axis, False), stacked(episode(2, 20), axis, True)]
    spec = SPEC._replace(observation=tf.TensorSpec(runs[0][0].observation.shape, tf.uint8))
    replay = any_buffer(spec, frame_stack=4, sequence_length=length, gamma=GAMMA)
    write(replay, [runs[0] + runs[1]])
    expected = [
        [run[min(start + t, len(run) - 1)].observation for t in range(length)]
        for run in runs
        for start in range(len(run) - 1)
    ]
    experience, _ = contents(replay, lambda x: x.observation[:, 0, -1, -1, -1])
    np.testing.assert_array_equal(experience.observation, expected)


def test_observations_that_are_not_stacks_are_refused(any_buffer):
    steps = stacked(episode(3), -1, True)
    spec = SPEC._replace(observation=tf.TensorSpec([12, 12, 4], tf.uint8))
    observer = any_buffer(spec, frame_stack=4).observer()
    observer(steps[0])
    with pytest.raises(ValueError, match="not a stack of 4 frames"):
        observer(steps[2])


@pytest.mark.parametrize("write", [by_observer, by_add_batch])
def test_nested_observations_of_every_dtype_come_back_unchanged(any_buffer, write):
    dtypes = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
    dtypes += ["float16", "float32", "float64", "complex64"]
    random = np.random.default_rng(0)

    def observation():
        leaves = {
            d: (random.integers(0, 2**62, (2, 3)) % 1999 % (2 if d == "bool" else 1999)).astype(d)
            for d in dtypes
        }
        return {"leaves": leaves, "pair": (np.float64(random.normal()), np.int64(-(2**60) - 1))}

    steps = [step._replace(observation=observation()) for step in episode(1)]
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), steps[0].observation)
    replay = any_buffer(SPEC._replace(observation=spec))
    write(replay, [steps])
    experience, _ = next(iter(replay.as_dataset(1, 2)))
    for found, wanted in zip(*map(tf.nest.flatten, (experience, stack(steps))), strict=True):
        np.testing.assert_array_equal(found[0].numpy(), wanted, strict=True)
