"""Schemes that users write: with state, with ranks, and with mistakes."""

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from tests.episodes import ITEM_SPEC, add_ids, contents, episode, priorities


class Counting(per.Scheme):
    """Adds to each error the sum of all errors so far, and counts them."""

    alpha = 1.0

    def __init__(self):
        self.total = tf.Variable(0.0, dtype=tf.float64)
        self.nested = {"count": [tf.Variable(0)]}

    def priorities(self, errors):
        self.nested["count"][0].assign_add(tf.size(errors))
        return errors + self.total.assign_add(tf.reduce_sum(errors))

    def reset(self):
        self.total.assign(0)

    def state(self):
        return float(self.total), int(self.nested["count"][0])


def test_a_scheme_with_state_sees_only_real_errors_and_is_saved(any_buffer, tmp_path):
    replay = any_buffer(ITEM_SPEC, prioritization=Counting())
    add_ids(replay, range(4))
    keys = contents(replay)[1].key
    replay.update_from_td_errors(keys, [-1.0, np.nan, 2.0, 50.0], [True, True, True, False])
    replay.update_from_td_errors(keys[:1], [np.inf])
    assert replay.prioritization.state() == (3, 2)
    assert priorities(replay).tolist() == [4, 1, 5, 1]
    replay.save(tmp_path)
    replay.clear()
    assert replay.prioritization.state()[0] == 0

    restored = any_buffer(ITEM_SPEC, prioritization=Counting())
    restored.restore(tmp_path)
    assert restored.prioritization.state() == (3, 2)
    changed = Counting()
    changed.extra = tf.Variable(1.0)
    other = any_buffer(ITEM_SPEC, prioritization=changed)
    add_ids(other, [9])
    with pytest.raises(ValueError, match="scheme variables"):
        other.restore(tmp_path)
    assert other.num_frames() == 1


class Logarithm(per.Scheme):
    """Gives NaN for an error below 1, infinity for 1, and a negative number up to 2."""

    alpha = 1.0

    def priorities(self, errors):
        return tf.math.log(errors - 1) * (1 - 2 * tf.cast(errors == 1, tf.float64))


def test_what_a_scheme_returns_is_screened(any_buffer):
    errors = [0.5, 1.0, 1.5, 1 + np.e**2]
    replay = any_buffer(prioritization=Logarithm())
    observer = replay.observer(
        td_error_fn=lambda x: tf.gather(errors, tf.cast(x.observation[:, 0, 0], tf.int32))
    )
    for step in episode(4):
        observer(step)
    np.testing.assert_allclose(priorities(replay), [1, 1, 1, 2], rtol=1e-6)
    replay.update_from_td_errors(contents(replay)[1].key, errors[::-1])
    np.testing.assert_allclose(priorities(replay), [2, 1, 1, 2], rtol=1e-6)
    stats = replay.stats()
    assert (stats["skipped_updates"], stats["insert_priority"]) == (6, pytest.approx(2))


class SquaredRank(per.Scheme):
    alpha = 0.5
    rerank_period = 2

    def priorities(self, errors):
        return errors**-2


def test_any_scheme_can_ask_for_ranks(any_buffer):
    replay = any_buffer(ITEM_SPEC, prioritization=SquaredRank())
    add_ids(replay, range(3))
    keys = contents(replay)[1].key
    replay.update_from_td_errors(keys[:2], [5.0, 7.0])
    for _ in range(2):
        replay.update_from_td_errors(keys[2:], [6.0])
    np.testing.assert_allclose(priorities(replay), [1 / 9, 1, 1 / 4])


def test_an_incomplete_scheme_is_named(any_buffer):
    def scheme(**members):
        return type("Mine", (per.Scheme,), members)()

    with pytest.raises(ValueError, match=r"Mine\.alpha"):
        any_buffer(prioritization=scheme(priorities=lambda _, errors: errors))
    with pytest.raises(TypeError, match="Mine must define priorities"):
        any_buffer(prioritization=scheme(alpha=1))
    replay = any_buffer(prioritization=scheme(alpha=1, priorities=lambda _, e: tf.reduce_sum(e)))
    with pytest.raises(ValueError, match="one priority for each error"):
        replay.update_from_td_errors(np.uint64([1]), [1.0])


def test_periodic_sorts_do_not_run_the_scheme_eagerly(any_buffer):
    """Eager ops leak on Python 3.11, which adds up over the sorts of a long run."""
    eager = []

    class Watched(SquaredRank):
        def priorities(self, errors):
            eager.append(tf.executing_eagerly())
            return super().priorities(errors)

    replay = any_buffer(ITEM_SPEC, prioritization=Watched())
    add_ids(replay, range(3))
    keys = contents(replay)[1].key
    eager.clear()
    replay.update_from_td_errors(keys, [np.nan] * 3)  # Its sort finds no errors.
    for _ in range(3):
        replay.update_from_td_errors(keys, [5.0, 7.0, 6.0])
    np.testing.assert_allclose(priorities(replay), [1 / 9, 1, 1 / 4])
    assert not any(eager)
