"""Sampling, updates and life cycle, the same on both buffers."""

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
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


def filled(make, count=4, first=None, **options):
    """A buffer of items 0 to count - 1, and their keys."""
    replay = make(ITEM_SPEC, **options)
    add_ids(replay, range(count), first)
    return replay, contents(replay)[1].key


def test_frequencies_probabilities_and_weights_follow_the_formulas(any_buffer):
    raw = np.array([1.0, 4.0, 9.0, 0.25, 16.0])
    replay, _ = filled(any_buffer, 5, raw, prioritization=per.Proportional(alpha=0.5), beta=0.7)
    experience, info = draw(replay, 40)
    ids, chance = experience["id"], raw**0.5 / 10.5
    assert_frequencies(ids, chance)
    np.testing.assert_allclose(info.probability, chance[ids])
    np.testing.assert_array_equal(info.priority, raw[ids])
    np.testing.assert_allclose(info.weight, (chance[ids] / chance.min()) ** -0.7, rtol=1e-5)
    assert set(info.table_size) == {5}
    dtypes = ["uint64", "float64", "int64", "float64", "int32", "float32", "bool"]
    assert [field.dtype.name for field in info] == dtypes


def test_beta_counts_batches_and_weights_can_stay_undivided(any_buffer):
    replay = any_buffer(
        ITEM_SPEC,
        prioritization=per.Proportional(1.0),
        beta=per.LinearSchedule(0, 1, 2),
        normalize=None,
    )
    add_ids(replay, [0, 1], [1, 3])
    batches = iter(replay.as_dataset(8))
    for beta in (0, 0.5, 1, 1):
        assert replay.stats()["beta"] == beta
        _, info = next(batches)
        np.testing.assert_allclose(info.weight, (2 * info.probability) ** -beta, rtol=1e-5)


def test_an_update_in_a_tf_function_changes_those_items_and_no_others(any_buffer):
    replay, keys = filled(any_buffer, 5)
    repeated_over_time = np.stack([keys[[1, 3, 1]]] * 2, 1)
    tf.function(replay.update_from_td_errors)(
        tf.constant(repeated_over_time), tf.constant([9.0, -2, 0.5])
    )
    np.testing.assert_allclose(priorities(replay), [1, 0.51, 1, 2.01, 1])
    tf.function(replay.update_priorities)(tf.constant(keys[:1]), tf.constant([3.0]))
    np.testing.assert_allclose(priorities(replay), [3, 0.51, 1, 2.01, 1])


def test_new_items_enter_at_the_largest_priority_seen(any_buffer):
    replay = any_buffer()
    observer = replay.observer()
    for step in episode(2):
        observer(step)
    keys = contents(replay)[1].key
    replay.update_priorities(keys, [7.0, 2.0])
    replay.update_priorities(keys, [0.5, 2.0])
    for step in episode(1, 10):
        observer(step)
    replay.add_episode(stack(episode(2, 20)), priorities=[3, 9])
    replay.add_episode(stack(episode(1, 30)))
    assert priorities(replay).tolist() == [0.5, 2, 7, 3, 9, 9]


def test_a_given_priority_does_not_reach_items_that_were_written_before_it(any_buffer):
    replay = any_buffer(ITEM_SPEC)
    add_ids(replay, [0], [1.0])  # The first is slow, which would let a waiting item go by itself.
    add_ids(replay, [1])
    add_ids(replay, [2], [9.0])
    add_ids(replay, [3])
    assert priorities(replay).tolist() == [1, 1, 9, 9]


def test_the_insert_priority_can_forget_an_outlier(any_buffer):
    replay, keys = filled(any_buffer, insert_priority_decay=0.5)
    seen = []
    for value in (16.0, 3.0, 3.0, 3.0):
        replay.update_priorities(keys[:1], [value])
        seen.append(replay.stats()["insert_priority"])
    assert seen == [16, 8, 4, 3]


def test_non_finite_errors_are_skipped_and_counted(any_buffer):
    replay, keys = filled(any_buffer)
    replay.update_from_td_errors(keys, [np.nan, 2.0, np.inf, -np.inf])
    np.testing.assert_allclose(priorities(replay), [1, 2.01, 1, 1])
    assert replay.stats()["skipped_updates"] == 3
    assert replay.stats()["insert_priority"] == pytest.approx(2.01)


def test_a_sequence_mixes_max_and_mean_over_its_real_steps(any_buffer):
    replay, keys = filled(any_buffer, 3, prioritization=per.Proportional(epsilon=0.0))
    errors = np.float32([[1, -3, 2], [4, np.nan, 100], [5, 5, 5]])
    mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], bool)
    replay.update_from_td_errors(keys, errors, mask)
    np.testing.assert_allclose(priorities(replay), [0.9 * 3 + 0.1 * 2, 4, 1])
    by_step = np.pad(mask, [(0, 0), (1, 0)], constant_values=True)  # As `info.mask` is.
    replay.update_from_td_errors(keys, 2 * errors, by_step)
    np.testing.assert_allclose(priorities(replay), [5.8, 8, 1])


def test_bad_updates_are_refused_whole_and_the_buffer_goes_on(any_buffer):
    replay, keys = filled(any_buffer, 2)
    compiled = tf.function(replay.update_priorities)
    for bad in (np.nan, np.inf, -1.0):
        with pytest.raises(ValueError, match="finite and not negative"):
            replay.update_priorities(keys, [5.0, bad])
        with pytest.raises(tf.errors.InvalidArgumentError, match="finite and not negative"):
            compiled(tf.constant(keys), tf.constant([5.0, bad]))
        with pytest.raises(ValueError, match="finite and not negative"):
            add_ids(replay, [2, 3], [5.0, bad])
    for update in (replay.update_priorities, replay.update_from_td_errors):
        with pytest.raises(TypeError, match="uint64"):
            update(keys.astype(np.int64), [1.0, 2.0])
        with pytest.raises(ValueError, match="lengths must match"):
            update(keys, [1.0, 2.0, 3.0])
        update(keys[:0], [])
    assert priorities(replay).tolist() == [1, 1]
    assert replay.stats()["insert_priority"] == 1


def test_a_floor_and_a_cap_keep_the_tree_exact(any_buffer):
    replay, keys = filled(any_buffer, prioritization=per.Proportional(alpha=1.0))
    replay.update_priorities(keys, [1e308, 1e308, 0.0, 1e-300])
    assert set(draw(replay)[1].priority) == {1e6}
    replay.update_priorities(keys[:2], [0.0, 0.0])
    np.testing.assert_allclose(contents(replay)[1].probability, 0.25, rtol=1e-3)


def test_the_oldest_items_go_and_their_keys_change_nothing(any_buffer):
    replay, old_keys = filled(any_buffer, capacity=4)
    add_ids(replay, range(4, 11))
    replay.update_priorities(old_keys, [5.0] * 4)
    experience, info = contents(replay)
    assert experience["id"].tolist() == [7, 8, 9, 10]
    assert info.priority.tolist() == [1] * 4


def test_capacity_counts_items_even_in_one_action_episodes(any_buffer):
    replay = any_buffer(capacity=300)
    observer = replay.observer()
    with observer.batching():
        for index in range(700):
            for step in episode(1, 2 * index):
                observer(step)
    experience, _ = contents(replay)
    assert experience.observation[..., 0].tolist() == [[i, i + 1] for i in range(800, 1400, 2)]


def test_a_dominant_priority_fills_the_batch_within_four_batches(any_buffer):
    replay, keys = filled(any_buffer, 50)
    batches = iter(replay.as_dataset(64))
    next(batches)
    replay.num_frames()  # Gives any read-ahead time to fill.
    replay.update_priorities(keys[7:8], [1e10])
    fourth = [next(batches) for _ in range(4)][-1]
    assert np.mean(fourth[0]["id"] == 7) > 0.95


def test_loss_adjusted_and_uniform_schemes_have_unit_weights(any_buffer):
    errors = [0.1, -1.0, 32.0]
    for scheme, expected in ((per.LossAdjusted(), [1, 1, 32]), (per.Uniform(), [1, 1, 1])):
        replay, keys = filled(any_buffer, 3, prioritization=scheme, beta=1.0)
        replay.update_from_td_errors(keys, errors)
        experience, info = draw(replay, 10)
        np.testing.assert_array_equal(info.priority, np.take(expected, experience["id"]))
        assert_frequencies(experience["id"], np.power(expected, 0.4))
        assert set(info.weight) == {1}


def test_ranks_follow_the_law_after_evictions(any_buffer):
    replay, evicted = filled(any_buffer, 20, capacity=20, prioritization=per.RankBased())
    replay.update_from_td_errors(evicted, np.full(20, 1000.0))
    add_ids(replay, np.arange(20))
    ranks = np.random.default_rng(0).permutation(20) + 1
    replay.update_from_td_errors(contents(replay)[1].key, -100.0 / ranks)
    replay.update_from_td_errors(evicted, np.full(20, 2000.0))
    replay.rerank()
    np.testing.assert_allclose(priorities(replay), 1 / ranks)
    assert_frequencies(draw(replay, 40)[0]["id"], ranks**-0.7)


def test_ranks_by_search_between_sorts_and_ties_by_age(any_buffer):
    replay, keys = filled(any_buffer, 5, prioritization=per.RankBased(rerank_period=3))
    replay.update_from_td_errors(keys[:4], [2.0, 5.0, 2.0, 1.0])
    replay.rerank()
    np.testing.assert_allclose(1 / priorities(replay), [2, 1, 3, 4, 1])
    replay.update_from_td_errors(keys[3:4], [3.0])
    replay.update_from_td_errors(keys[1:2], [0.5])
    np.testing.assert_allclose(1 / priorities(replay), [2, 5, 3, 2, 1])
    tf.function(replay.update_from_td_errors)(
        tf.constant(keys[:1]), tf.constant([2.0])
    )  # The third.
    np.testing.assert_allclose(1 / priorities(replay), [2, 4, 3, 1, 1])


def test_ranks_act_from_the_first_update_and_sort_sooner_while_they_are_few(any_buffer):
    replay, keys = filled(any_buffer, 6, prioritization=per.RankBased())

    def ranks_after(chosen, errors):
        replay.update_from_td_errors(keys[chosen], errors)
        return np.round(1 / priorities(replay)).tolist()

    assert ranks_after([0, 1], [1.0, 2.0]) == [2, 1, 1, 1, 1, 1]
    assert ranks_after([2, 3], [3.0, 4.0]) == [2, 1, 1, 1, 1, 1]
    assert ranks_after([4], [5.0]) == [5, 4, 3, 2, 1, 1]  # Two were sorted, two updates ago.
    for _ in range(5):
        ranks = ranks_after([5], [6.0])
    assert ranks == [6, 5, 4, 3, 2, 1]
    for _ in range(10):  # Their number has stopped growing, so the whole period must pass.
        ranks = ranks_after([0], [7.0])
    assert ranks == [1, 5, 4, 3, 2, 1]


def test_a_snapshot_can_be_read_eagerly_and_then_in_a_graph(any_buffer):
    replay = any_buffer(ITEM_SPEC, uniform_view=True)
    add_ids(replay, range(8), np.ones(8))
    batches = iter(replay.snapshot(8, batch_size=2))
    parts = [next(batches), tf.function(lambda: next(batches), autograph=False)(), *batches]
    assert sorted(np.concatenate([items["id"] for items, _ in parts])) == list(range(8))


def test_uniform_draws_and_snapshots_ignore_priorities(any_buffer):
    replay = any_buffer(ITEM_SPEC, uniform_view=True, beta=per.LinearSchedule(0, 1, 1))
    add_ids(replay, range(30), np.arange(1, 31) ** 3)
    ids = [experience["id"] for experience, _ in replay.as_uniform_dataset(500).take(20)]
    assert_frequencies(np.concatenate(ids), np.ones(30))
    assert sorted(int(item["id"]) for item, _ in replay.snapshot(100)) == list(range(30))
    some = replay.snapshot(10, batch_size=4)
    passes = [np.concatenate([batch["id"] for batch, _ in some]).tolist() for _ in range(2)]
    assert passes[0] == passes[1]
    assert len(set(passes[0])) == len(passes[0]) == 10
    chosen = [next(iter(replay.snapshot(10, batch_size=10)))[0]["id"] for _ in range(45)]
    assert_frequencies(np.concatenate(chosen), np.ones(30))
    assert replay.stats()["beta"] == 0


def test_stock_dataset_arguments(any_buffer):
    replay = any_buffer()
    replay.add_episode(stack(episode(3)))
    experience, info = next(iter(replay.as_dataset()))
    assert (experience.observation.shape, info.key.shape, info.mask.shape) == ((2, 1), (), (2,))
    dataset = replay.as_dataset(
        4,
        2,
        num_parallel_calls=3,
        sequence_preprocess_fn=lambda x: x._replace(reward=x.reward[::-1]),
    )
    batches = iter(dataset.prefetch(3))
    experience, _ = tf.function(lambda: next(batches))()
    np.testing.assert_array_equal(experience.reward[:, 1], ids_of(experience) + 1)


def test_first_priorities_can_come_from_td_errors(any_buffer):
    replay = any_buffer()
    observer = replay.observer(td_error_fn=lambda experience: -2 * experience.reward[:, 0])
    for step in episode(3):
        observer(step)
    np.testing.assert_allclose(priorities(replay), [2.01, 4.01, 6.01])


def test_add_items_in_a_tf_function(any_buffer):
    replay = any_buffer(ITEM_SPEC, capacity=3)
    tf.function(replay.add_items)({"id": tf.range(5, dtype=tf.int64)}, tf.range(1.0, 6.0))
    tf.function(replay.add_batch)({"id": tf.constant([9], tf.int64)})
    experience, info = contents(replay)
    assert (experience["id"].tolist(), info.priority.tolist()) == ([3, 4, 9], [4, 5, 5])


def test_clear_resets_everything(any_buffer):
    replay = any_buffer(beta=per.LinearSchedule(0.4, 1, 2))
    observer = replay.observer()
    for step in episode(3, end="stopped_at_terminal"):
        observer(step)
    batches = iter(replay.as_dataset(8, 2))
    old_keys = next(batches)[1].key
    replay.update_priorities(old_keys, [5.0] * 8)
    replay.clear()
    stats = replay.stats()
    assert (stats["size"], stats["insert_priority"], stats["beta"]) == (0, 1, 0.4)
    for step in episode(2, 10):
        observer(step)
    replay.update_priorities(old_keys, [5.0] * 8)
    experience, info = next(batches)
    assert set(ids_of(experience)) <= {10, 11}
    assert set(info.priority.numpy()) == {1}


def test_diagnostics(any_buffer):
    replay = any_buffer(ITEM_SPEC, prioritization=per.Proportional(1.0), beta=1.0, capacity=200)
    add_ids(replay, range(200), [1] * 100 + [3] * 100)
    assert replay.stats()["effective_sample_size"] is None
    experience, info = draw(replay, 1, 1000)
    stats = replay.stats()
    assert stats["effective_sample_size"] == pytest.approx(
        info.weight.mean() ** 2 / np.mean(info.weight**2), 1e-4
    )
    assert stats["sample_age"] == pytest.approx(np.mean(199 - experience["id"]))
    assert stats["first_draw_share"] == np.mean(info.times_sampled == 1)
    assert (stats["replays_per_insert"], stats["top_share"]) == (5, 0)
    assert stats["priority_histogram"]["stored"][0] == pytest.approx(0.5, abs=0.1)
    assert stats["priority_histogram"]["drawn"][0] == np.mean(info.priority == 1)

    replay.update_priorities(info.key[:1], [1e5])
    draw(replay, 2, 1000)
    with pytest.warns(RuntimeWarning, match="Lower alpha") as caught:
        replay.stats()
        replay.stats()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:At most")
def test_new_items_that_take_most_draws_under_ranks_are_no_cause_for_a_warning():
    spec = {"id": tf.TensorSpec([], tf.int32)}
    replay = per.PrioritizedTFReplayBuffer(spec, capacity=9000, prioritization=per.RankBased())
    replay.add_items({"id": tf.range(8000)})
    _, info = next(iter(replay.snapshot(8000, 8000)))
    replay.update_from_td_errors(info.key, tf.range(8000.0))
    replay.rerank()
    replay.add_items({"id": tf.range(80)})
    replay.get_next(1024)
    assert replay.stats()["top_share"] > 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": np.zeros(3, np.float32)}, r"'observation' has shape \(3,\).*needs \(1,\)"),
        ({"reward": np.float64(1)}, "'reward' has dtype float64.*needs float32"),
        ({"policy_info": {"a": 1}}, "'policy_info' has keys"),
    ],
)
def test_a_step_that_breaks_the_spec_is_named_and_loses_nothing(any_buffer, change, message):
    replay = any_buffer()
    observer, steps = replay.observer(), episode(2)
    observer(steps[0])
    with pytest.raises(ValueError, match=message):
        observer(steps[1]._replace(**change))
    with pytest.raises(ValueError, match=message.partition(" ")[0]):
        replay.add_batch(stack([steps[1]._replace(**change)]))
    observer(steps[1])
    observer(steps[2])
    assert replay.num_frames() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": -1}, "capacity"),
        ({"sequence_length": 3}, "needs gamma"),
        ({"gamma": 0.0}, "gamma"),
        ({"beta": 1.5}, "beta"),
        ({"normalize": "mean"}, "normalize"),
        ({"stride": 3}, "stride"),
        ({"frame_stack": 4}, "already stacked.*FrameStackObservation"),
        ({"prioritization": per.Proportional}, "prioritization must be"),
        ({"spec": SPEC._replace(observation=tf.TensorSpec([], tf.variant))}, "'observation'"),
    ],
)
def test_bad_arguments(any_buffer, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        any_buffer(**options)


def test_bad_calls(any_buffer):
    replay = any_buffer()
    with pytest.raises(ValueError, match="not a multiple of num_steps=3"):
        replay.as_dataset(4, num_steps=3)
    with pytest.raises(ValueError, match="boundary step"):
        replay.add_episode(stack(episode(2, end="stopped")))
    with pytest.raises(ValueError, match="one for each action"):
        replay.add_episode(stack(episode(2)), [1, 1, 1])
    with pytest.raises(ValueError, match="batch_size"):
        replay.observer()(stack(episode(1)))
    with pytest.raises(ValueError, match="needs RankBased"):
        replay.rerank()
    assert replay.num_frames() == 0
