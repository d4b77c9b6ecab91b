"""Batches from several buffers."""

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from tests.episodes import ITEM_SPEC, SPEC, add_ids, assert_frequencies, priorities


def filled(make, first, values, **options):
    replay = make(ITEM_SPEC, prioritization=per.Proportional(1.0, 0.0), **options)
    add_ids(replay, first + np.arange(len(values)), values)
    return replay


def test_shares_weights_and_updates(any_buffer):
    demos, fresh = (
        filled(any_buffer, 0, [1, 3], beta=1),
        filled(any_buffer, 10, [1, 1, 6], beta=0.5),
    )
    mixture = per.ReplayMixture([demos, fresh], shares=[0.25, 0.75])
    batches = iter(mixture.as_dataset(200))
    items, info = tf.nest.map_structure(np.asarray, next(batches))
    assert (items["id"] < 10).tolist() == [True] * 50 + [False] * 150
    raw = {0: 2, 1: 2 / 3, 10: (8 / 3) ** 0.5, 11: (8 / 3) ** 0.5, 12: (8 / 18) ** 0.5}
    np.testing.assert_allclose(info.weight, [raw[i] / 2 for i in items["id"]], 1e-6)
    assert len(set(info.key)) == 5
    assert mixture.num_frames() == mixture.stats()["size"] == 5

    order = np.random.default_rng(0).permutation(200)
    errors = np.where(items["id"] < 10, 100.0, 0.5) + items["id"] / 8
    mixture.update_from_td_errors(info.key[order], errors[order])
    assert priorities(demos).tolist() == [100, 100.125]
    assert priorities(fresh).tolist() == [1.75, 1.875, 2]
    assert fresh.stats()["insert_priority"] == 6

    with pytest.raises(ValueError, match="None was applied"):
        mixture.update_priorities(info.key[[0, -1]], [5, np.nan])
    tf.function(mixture.update_priorities)(info.key[:50], tf.fill([50], 200.0))
    assert priorities(demos).tolist() == [200, 200]
    assert (priorities(fresh).max(), fresh.stats()["insert_priority"]) == (2, 6)


def test_a_scheduled_share_is_exact_and_leaves_the_draws_unbiased(in_graph_buffer):
    demos, fresh = filled(in_graph_buffer, 0, [1, 2, 5]), filled(in_graph_buffer, 10, [1])
    shares = [per.LinearSchedule(1, 0.25, 6), per.LinearSchedule(0, 0.75, 6)]
    batches = iter(per.ReplayMixture([demos, fresh], shares).as_dataset(8))
    ids = np.array([next(batches)[0]["id"] for _ in range(400)])
    assert (ids < 10).sum(1)[:8].tolist() == [8, 7, 6, 5, 4, 3, 2, 2]
    assert_frequencies(ids[6:, :2].ravel(), [1, 2, 5])


def test_uniform_draws_snapshots_and_graphs(any_buffer, in_graph_buffer):
    demos = filled(in_graph_buffer, 0, [1, 1e4])
    fresh = filled(any_buffer, 10, np.ones(20), uniform_view=True)
    mixture = per.ReplayMixture([demos, fresh])
    items, info = next(iter(mixture.as_uniform_dataset(1000)))
    assert_frequencies(items["id"][:500], [1, 1])
    assert set(info.weight.numpy()) == {1}
    for limit, expected in ((2, [1, 1]), (12, [2, 10]), (99, [2, 20])):
        ids = np.concatenate([items["id"] for items, _ in mixture.snapshot(limit, 8)])
        assert [len(set(ids[ids < 10])), len(set(ids[ids >= 10]))] == expected

    @tf.function(autograph=False)
    def round_():
        items, info = mixture.get_next(400)
        mixture.update_from_td_errors(info.key, tf.cast(items["id"], tf.float32))

    round_()
    assert priorities(fresh).tolist() == list(range(10, 30))
    assert priorities(demos).tolist()[1] == 1


def test_mistakes_are_refused(in_graph_buffer):
    first, second = in_graph_buffer(), in_graph_buffer()
    rising = per.LinearSchedule(0.5, 1, 10)
    wide = in_graph_buffer(SPEC._replace(observation=tf.TensorSpec([2])))
    for buffers, shares, message in [
        ([first, second], [0.5, 0.6], r"sum to 1, but they are \[0.5, 0.6\]"),
        ([first, second], [rising, 0.5], "sum to 1, but at step 10"),
        ([first, second], [1.5, -0.5], "A share must be"),
        ([first, second], [1], "2 buffers, but 1 shares"),
        ([first, first], None, "twice"),
        ([first, wide], None, r"observation is float32\[1\] and float32\[2\]"),
        ([first, in_graph_buffer(sequence_length=1)], None, "sequence_length is 2 and 1"),
        ([in_graph_buffer(gamma=0.5), in_graph_buffer(gamma=0.9)], None, "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            per.ReplayMixture(buffers, shares)
    with pytest.raises(ValueError, match="no row of a batch of 8"):
        per.ReplayMixture([first, second], [0.01, 0.99]).as_dataset(8)
