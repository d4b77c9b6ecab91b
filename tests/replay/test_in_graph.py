"""What only the in-graph buffer does."""

import mmap
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents._util import memory
from tests.episodes import (
    ITEM_SPEC,
    SPEC,
    add_ids,
    assert_frequencies,
    contents,
    draw,
    episode,
    ids_of,
    priorities,
    stack,
)


def test_sampling_an_empty_buffer_is_an_error_until_it_has_items(in_graph_buffer):
    replay = in_graph_buffer(ITEM_SPEC)
    batches = iter(replay.as_dataset(2))
    for sample in (lambda: next(batches), lambda: replay.get_next(2), lambda: replay.snapshot(2)):
        with pytest.raises(ValueError, match="empty"):
            sample()
    with pytest.raises(tf.errors.InvalidArgumentError, match="empty"):
        tf.function(lambda: next(batches))()
    add_ids(replay, [7])
    assert next(batches)[0]["id"].numpy().tolist() == [7, 7]


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
def test_a_new_buffer_is_refused_when_memory_mappings_are_about_to_run_out(in_graph_buffer):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 300_000:
        pytest.skip("This system's limit is too high to approach.")
    in_graph_buffer()
    used = len(Path("/proc/self/maps").read_bytes().splitlines())
    taken = [mmap.mmap(-1, 1) for _ in range(int(0.975 * limit) - used)]
    try:
        with pytest.raises(RuntimeError, match=f"of the {limit:,} memory mappings"):
            in_graph_buffer()
    finally:
        taken.clear()


def test_a_capacity_that_cannot_fit_is_refused_with_its_size(in_graph_buffer):
    spec = SPEC._replace(observation=tf.TensorSpec([84, 84, 4], tf.uint8))
    with pytest.raises(ValueError, match=r"needs 29,4\d\d\.\d GB"):
        in_graph_buffer(spec, capacity=10**9)


def test_an_atari_step_is_stored_once(in_graph_buffer):
    spec = SPEC._replace(observation=tf.TensorSpec([84, 84, 4], tf.uint8))
    replay = in_graph_buffer(spec, capacity=2000, frame_stack=4, sequence_length=4, gamma=0.99)
    assert sum(v.shape.num_elements() * v.dtype.size for v in replay.variables) / 2000 <= 7500


def test_strata(in_graph_buffer):
    def ids(batches, **options):
        replay = in_graph_buffer(ITEM_SPEC, **options)
        add_ids(replay, range(8))
        return draw(replay, batches, 8)[0]["id"].reshape(batches, 8)

    assert (ids(20) == np.arange(8)).all()
    pairs = ids(100, draws_per_stratum=2)
    assert (pairs // 2 == np.arange(8) // 2).all()
    assert (pairs[:, 0] == pairs[:, 1]).any()
    independent = ids(300, stratified=False)
    assert_frequencies(independent[:, 0], np.ones(8))
    with pytest.raises(ValueError, match="not a multiple"):
        ids(1, draws_per_stratum=3)


def test_weights_can_be_normalized_by_the_whole_buffer(in_graph_buffer):
    replay = in_graph_buffer(
        ITEM_SPEC, normalize="buffer", beta=0.5, prioritization=per.Proportional(1.0), capacity=2
    )
    add_ids(replay, [0, 1], [1e-4, 100])
    assert replay.get_next(1)[1].weight.numpy() == pytest.approx(1e-3)
    add_ids(replay, [2], [25])  # Evicts the smallest.
    np.testing.assert_allclose(contents(replay)[1].weight, [0.5, 1])


def test_a_seed_repeats_the_draws(in_graph_buffer):
    def ids(seed):
        replay = in_graph_buffer(ITEM_SPEC, seed=seed)
        add_ids(replay, range(100))
        return draw(replay, 2, 8)[0]["id"].tolist()

    assert ids(1) == ids(1) != ids(2)


def test_get_next_gather_all_and_a_single_pass(in_graph_buffer):
    replay = in_graph_buffer(capacity=5)
    replay.add_episode(stack(episode(8)))
    assert ids_of(replay.gather_all()).tolist() == [3, 4, 5, 6, 7]
    once = replay.as_dataset(2, 2, single_deterministic_pass=True)
    assert [ids_of(experience).tolist() for experience, _ in once] == [[3, 4], [5, 6], [7]]
    (first, second), _ = replay.get_next(3, 2, time_stacked=False)
    np.testing.assert_array_equal(first.observation + 1, second.observation)


def test_items_go_when_their_steps_are_overwritten(in_graph_buffer):
    replay = in_graph_buffer(capacity=10, step_capacity=8)
    paused, steps = replay.observer(), episode(3, 100)
    paused(steps[0])
    paused(steps[1])
    for index in range(9):
        replay.add_episode(stack(episode(1, 2 * index)))
    with pytest.warns(RuntimeWarning, match="fewer than 10 items.*8 steps.*step_capacity"):
        assert ids_of(contents(replay)[0]).tolist() == [10, 12, 14, 16]
    uniform = next(iter(replay.as_uniform_dataset(2000)))[0]
    assert_frequencies((ids_of(uniform) - 10) // 2, np.ones(4))
    paused(steps[2])
    assert replay.gather_all().observation[-2:, :, 0].numpy().tolist() == [[16, 17], [101, 102]]


LARGE = SPEC._replace(observation=tf.TensorSpec([2000]))


def short_episodes(firsts):
    steps = (step for first in firsts for step in episode(1, first))
    return [step._replace(observation=np.repeat(step.observation, 2000)) for step in steps]


@pytest.mark.parametrize(
    "way", ["observer", "add_batch", "traced", "compiled", "add_items", "traced items"]
)
def test_short_episodes_of_large_steps_fill_the_capacity(in_graph_buffer, tmp_path, way):
    replay = in_graph_buffer(LARGE)
    draw_in_a_graph = tf.function(lambda: replay.get_next(4)[0].observation)
    steps = short_episodes(range(0, 300, 2))
    if "items" in way:
        items = stack([stack(steps[at : at + 2]) for at in range(0, len(steps), 2)])
        (tf.function(replay.add_items) if "traced" in way else replay.add_items)(items)
    else:
        observer = replay.observer(1)
        write = {"observer": observer, "traced": tf.function(replay.add_batch)}
        write["compiled"] = tf.function(replay.add_batch, jit_compile=True)
        for index, step in enumerate(steps):
            write.get(way, replay.add_batch)(stack([step]))
            if index == 1:
                draw_in_a_graph()  # This is traced before the ring grows.
    expected = np.arange(100, 300).reshape(100, 2, 1).repeat(2000, 2)
    np.testing.assert_array_equal(replay.gather_all().observation, expected)
    assert np.isin(draw_in_a_graph(), expected).all()
    if way == "observer":
        replay.save(tmp_path)
        for capacity in (100, 90):
            restored = in_graph_buffer(LARGE, capacity=capacity)
            restored.restore(tmp_path, resize=True)
            restored.add_episode(stack(short_episodes([300])))
            assert ids_of(restored.gather_all()).tolist() == [*range(302 - 2 * capacity, 302, 2)]


def test_a_compiled_write_is_refused_without_memory_for_short_episodes(
    in_graph_buffer, monkeypatch
):
    replay = in_graph_buffer(LARGE)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    with pytest.raises(ValueError, match="set its step_capacity"):
        tf.function(replay.add_batch, jit_compile=True)(stack(short_episodes([0])[:1]))


def test_close_ends_the_episodes_of_add_batch(in_graph_buffer):
    replay = in_graph_buffer()
    for step in episode(2, end="stopped_at_terminal"):
        replay.add_batch(stack([step]))
    with pytest.raises(ValueError, match="batch_size=1"):
        replay.add_batch(stack(episode(1)))
    assert replay.num_frames() == 1
    replay.close()
    assert replay.num_frames() == 2


def test_tf_checkpoints(in_graph_buffer, tmp_path):
    replay = in_graph_buffer(ITEM_SPEC)
    add_ids(replay, range(3), [1, 2, 3])
    path = tf.train.Checkpoint(replay=replay).save(tmp_path / "checkpoint")
    restored = in_graph_buffer(ITEM_SPEC, seed=9)
    tf.train.Checkpoint(replay=restored).restore(path).assert_consumed()
    np.testing.assert_array_equal(draw(restored)[1].key, draw(replay)[1].key)
    assert priorities(restored).tolist() == [1, 2, 3]
    other = in_graph_buffer(ITEM_SPEC, prioritization=per.Proportional(0.1))
    with pytest.raises(ValueError, match=r"alpha was 0\.6"):
        tf.train.Checkpoint(replay=other).restore(path)


def test_an_asynchronous_checkpoint_holds_every_write_before_it(in_graph_buffer, tmp_path):
    replay = in_graph_buffer(ITEM_SPEC)
    checkpoint = tf.train.Checkpoint(replay=replay)
    options = tf.train.CheckpointOptions(experimental_enable_async_checkpoint=True)
    for index in range(3):
        add_ids(replay, [index])
        checkpoint.write(str(tmp_path / str(index)), options=options)
        add_ids(replay, [10])
        checkpoint.sync()
    tf.train.Checkpoint(replay=replay).read(str(tmp_path / "2")).expect_partial()
    assert replay.gather_all()["id"].numpy().tolist() == [0, 10, 1, 10, 2]


def test_under_xla_bad_priorities_are_skipped_and_counted(in_graph_buffer):
    replay = in_graph_buffer(ITEM_SPEC)
    add_ids(replay, [0, 1])
    update = tf.function(replay.update_priorities, jit_compile=True)
    update(tf.constant(contents(replay)[1].key), tf.constant([5.0, -1.0]))
    assert priorities(replay).tolist() == [1, 1]
    assert replay.stats()["skipped_updates"] == 2


class Late(per.Scheme):
    alpha, needs = 1.0, ("episode_step", "age")

    def priorities(self, errors, episode_step, age):
        return errors + episode_step / (age + 1)


@pytest.mark.parametrize("scheme", [per.Proportional(), per.Uniform(), per.RankBased(), Late()])
def test_xla_copies_no_storage(in_graph_buffer, scheme):
    replay = in_graph_buffer(capacity=100_000, prioritization=scheme)
    step, draws = stack(episode(1)[:1]), replay.draws(8, uniform=False, training=True)

    @tf.function(jit_compile=True)
    def rounds():
        total = 0.0
        for _ in tf.range(3):
            experience, info = draws.draw()
            errors = tf.cast(experience.reward[:, 0], tf.float64)
            draws.update(info.key, errors, tf.ones(8, tf.bool), info._asdict())
            total += tf.reduce_sum(info.weight)
        return total

    for function in (rounds, tf.function(lambda: replay.add_batch(step), jit_compile=True)):
        program = function.experimental_get_compiler_ir()("optimized_hlo")
        assert re.search(r"\[\d{6,}", program)
        assert not re.findall(r"\[\d{6,}\S* copy\(", program)
        assert "PyFunc" not in str(function.get_concrete_function().graph.as_graph_def())
