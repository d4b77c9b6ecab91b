"""Frame stacks along either axis, and observations that only look like stacks."""

import numpy as np
import pytest
import tensorflow as tf

from tests.episodes import SPEC, contents, episode, stack


def stacked_episode(actions, first, frame_shape, join, alike=0):
    """Steps whose reward numbers them. The first `alike` stacks are all zeros, on any axis."""
    frames = np.random.default_rng(first).integers(1, 99, (actions + 4, *frame_shape)).astype("f")
    frames[: alike + 3 * bool(alike)] = 0
    return [
        step._replace(observation=join(frames[t : t + 4]), reward=np.float32(first + t))
        for t, step in enumerate(episode(actions))
    ]


def on_first_axis(frames):
    return np.stack(frames)


def on_last_axis(frames):
    return np.concatenate(frames, -1)


def by_observer(replay, steps):
    observer = replay.observer()
    for step in steps:
        observer(step)


def by_add_batch(replay, steps):
    add = tf.function(replay.add_batch)
    for step in steps:
        add(stack([step]))


def by_add_episode(replay, steps):
    replay.add_episode(stack(steps))


def make(buffer, steps, **options):
    spec = SPEC._replace(observation=tf.TensorSpec(steps[0].observation.shape))
    return buffer(spec, frame_stack=4, sequence_length=3, gamma=0.5, **options)


def assert_holds(replay, *episodes):
    experience, _ = contents(replay, lambda x: x.reward[:, 0])
    windows = [
        stack([steps[min(start + t, len(steps) - 1)] for t in range(3)])
        for steps in episodes
        for start in range(len(steps) - 1)
    ]
    np.testing.assert_array_equal(experience.observation, [w.observation for w in windows])
    np.testing.assert_array_equal(experience.step_type, [w.step_type for w in windows])


@pytest.mark.parametrize(
    ("frame_shape", "join"),
    [((4,), on_first_axis), ((4, 1), on_last_axis), ((4, 2), on_last_axis)],
    ids=["square, first axis", "square, last axis", "4x8, last axis"],
)
def test_a_shape_that_fits_both_axes_is_read_back_exactly(any_buffer, tmp_path, frame_shape, join):
    writers = (by_observer, by_add_batch, by_add_episode, by_observer)
    episodes = [stacked_episode(6, 10 * i, frame_shape, join, alike=i) for i in (0, 1, 2, 5)]
    replay = make(any_buffer, episodes[0])
    for write, steps in zip(writers, episodes, strict=True):
        write(replay, steps)
    replay.save(tmp_path)
    replay.restore(tmp_path)
    assert_holds(replay, *episodes)


def test_the_axis_can_be_named(any_buffer):
    steps = stacked_episode(3, 0, (4,), on_first_axis)
    replay = make(any_buffer, steps, frame_axis=0)
    by_add_batch(replay, steps)
    assert_holds(replay, steps)
    with pytest.raises(ValueError, match="not a stack of 4 frames along axis 1"):
        by_observer(make(any_buffer, steps, frame_axis=-1), steps)
    with pytest.raises(ValueError, match="frame_axis=-1 does not fit"):
        make(any_buffer, stacked_episode(1, 0, (3,), on_first_axis), frame_axis=-1)


def test_every_writer_checks_every_step_and_a_refused_one_changes_nothing(any_buffer):
    steps = stacked_episode(5, 0, (3,), on_first_axis)
    broken = steps[4].observation.copy()
    broken[1, 2] += 1
    broken = steps[4]._replace(observation=broken)
    replay = make(any_buffer, steps)
    observer, traced = replay.observer(1), tf.function(replay.add_batch)
    for write in (observer, replay.add_batch, traced):
        for step in steps[:4]:
            write(stack([step]))
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="not a stack of 4"):
            write(stack([broken]))
        for step in steps[4:]:
            write(stack([step]))
        assert_holds(replay, steps)
        replay.clear()
    with pytest.raises(ValueError, match="not a stack of 4"):
        by_add_episode(replay, [*steps[:4], broken, steps[5]])
    assert replay.num_frames() == 0


def test_under_xla_a_broken_stack_starts_a_new_episode(in_graph_buffer):
    first, second = (stacked_episode(4, start, (3,), on_first_axis) for start in (0, 10))
    replay = make(in_graph_buffer, first)
    add = tf.function(replay.add_batch, jit_compile=True)
    for step in first[:2] + second[3:]:
        add(stack([step]))
    expected = [[first[0], first[1], first[1]], [second[3], second[4], second[4]]]
    np.testing.assert_array_equal(
        replay.gather_all().observation, [stack(window).observation for window in expected]
    )
    assert replay.stats()["dropped_actions"] == 1
