"""Sequences with a burn-in and a stored state, and pieces of items."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils

import per_tfagents as per
from per_tfagents.replay.draws import Axes
from tests.episodes import LAST, SPEC, contents, episode, stack
from tests.training import agent_zoo as zoo

BURN_IN, TRAINED, STRIDE, ETA = 2, 4, 2, 0.9
OPTIONS = {"sequence_length": BURN_IN + TRAINED + 1, "burn_in": BURN_IN, "stride": STRIDE}


def with_states(steps, size):
    return [x._replace(policy_info={"item_state": x.observation.repeat(size)}) for x in steps]


def spec_with_state(size, **fields):
    return SPEC._replace(policy_info={"item_state": tf.TensorSpec([size])}, **fields)


def trained_steps(actions):
    """Each item's start, and the actions that carry its loss."""
    for start in range(0, actions, STRIDE):
        first = start and start + BURN_IN
        if trained := [*range(first, min(start + BURN_IN + TRAINED, actions))]:
            yield start, trained


@pytest.mark.parametrize("writer", ["observer", "add_batch", "add_episode", "without a state"])
def test_every_action_carries_a_loss_after_a_burn_in_from_its_own_state(any_buffer, writer):
    has_state = writer != "without a state"
    replay = any_buffer(spec_with_state(3) if has_state else SPEC, gamma=0.9, **OPTIONS)
    ends = ["terminated", "truncated", "terminated", "stopped_at_terminal", "truncated"]
    lengths, expected = [1, 3, BURN_IN + TRAINED, 7, 12], {}
    write = replay.observer() if writer == "observer" else lambda x: replay.add_batch(stack([x]))
    for index, (actions, end) in enumerate(zip(lengths, ends, strict=True)):
        steps = episode(actions, 100 * index, end)
        steps = with_states(steps, 3) if has_state else steps
        for step in [stack(steps)] if writer == "add_episode" else steps:
            (replay.add_episode if writer == "add_episode" else write)(step)
        expected |= {100 * index + start: own for start, own in trained_steps(actions)}
        assert {t for _, own in trained_steps(actions) for t in own} == {*range(actions)}
    items, info = contents(replay)
    seen = items.observation[:, :, 0].astype(int)
    carries_loss = items.step_type[:, :-1] != LAST
    found = {row[0]: [*row[:-1][own] % 100] for row, own in zip(seen, carries_loss, strict=True)}
    assert found == expected
    np.testing.assert_array_equal(info.mask[:, 1:], carries_loss)
    if has_state:
        assert (items.policy_info["item_state"] == seen[:, :1, None]).all()

    errors = np.random.default_rng(0).normal(size=carries_loss.shape)
    replay.update_from_td_errors(info.key, errors, info.mask)
    sizes = [np.abs(row[own]) for row, own in zip(errors, carries_loss, strict=True)]
    mixes = tf.constant([ETA * each.max() + (1 - ETA) * each.mean() for each in sizes])
    np.testing.assert_allclose(contents(replay)[1].priority, per.Proportional().priorities(mixes))


def test_large_items_keep_one_state_each_through_a_save_and_a_resize(any_buffer, tmp_path):
    spec = spec_with_state(1024, observation=tf.TensorSpec([100]))
    replay = any_buffer(spec, gamma=0.9, capacity=40, **OPTIONS)
    steps = with_states(episode(82), 1024)
    steps = [x._replace(observation=x.observation.repeat(100)) for x in steps]
    replay.add_episode(stack(steps))
    replay.save(tmp_path)
    smaller = any_buffer(spec, gamma=0.9, capacity=30, **OPTIONS)
    smaller.restore(tmp_path, resize=True)
    items, _ = contents(smaller)
    assert items.policy_info["item_state"][:, 0, -1].tolist() == [*range(20, 80, 2)]
    if isinstance(replay, per.PrioritizedTFReplayBuffer):
        held = sum(variable.numpy().nbytes for variable in replay.variables if variable.shape.rank)
        assert held < 1.5 * 40 * (4 * 1024 + STRIDE * 424)


def test_a_burn_in_that_would_leave_steps_untrained_is_refused_with_a_length_that_works(
    in_graph_buffer,
):
    with pytest.raises(ValueError, match="sequence_length of at least 7"):
        in_graph_buffer(sequence_length=6, burn_in=2, stride=4, gamma=0.9)
    in_graph_buffer(sequence_length=7, burn_in=2, stride=4, gamma=0.9)


def test_the_pieces_of_an_item_share_its_key_and_their_errors_make_its_priority(any_buffer):
    replay = any_buffer(sequence_length=6, stride=6, gamma=0.9)
    replay.add_episode(stack(episode(14)))  # The last item has three real steps.
    with pytest.raises(ValueError, match="not a multiple of num_steps"):
        replay.as_dataset(4, num_steps=4)
    dataset = replay.as_dataset(
        200, 2, sequence_preprocess_fn=lambda x: x._replace(reward=tf.cumsum(x.reward))
    )
    pieces, info = tf.nest.map_structure(np.asarray, next(iter(dataset)))
    firsts = pieces.observation[:, 0, 0]
    assert {*firsts} == {0, 2, 4, 6, 8, 10, 12}
    assert (pieces.observation[:, 1, 0] == firsts + 1).all()
    assert (pieces.reward[firsts == 2] == [6, 10]).all()
    assert len({*zip(info.key, firsts // 6, strict=True)}) == len({*info.key}) == 3
    replay.update_from_td_errors(info.key, -firsts, info.mask)
    errors = [np.float64(firsts[firsts // 6 == item]) for item in range(3)]
    mixes = tf.constant([ETA * each.max() + (1 - ETA) * each.mean() for each in errors])
    np.testing.assert_allclose(contents(replay)[1].priority, per.Proportional().priorities(mixes))


def test_a_seeded_buffers_pieces_repeat_and_differ_from_call_to_call(in_graph_buffer):
    def firsts():
        replay = in_graph_buffer(sequence_length=8, stride=8, gamma=0.9)
        replay.add_episode(stack(episode(7)))
        return [(*replay.get_next(8, 2)[0].observation.numpy()[:, 0, 0],) for _ in range(4)]

    tf.random.set_seed(0)
    drawn = firsts()
    assert drawn == firsts()
    assert len({*drawn}) == 4


@pytest.mark.reverb
def test_a_stock_table_of_whole_episodes_gives_episodes_and_pieces_and_trains():
    import reverb

    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    table = reverb.Table("episodes", selectors.Prioritized(1), selectors.Fifo(), 10, limiter)
    server = reverb.Server([table])
    stock = reverb_replay_buffer.ReverbReplayBuffer(SPEC, "episodes", None, local_server=server)
    observer = reverb_utils.ReverbAddEpisodeObserver(stock.py_client, "episodes", 20)
    for step in episode(2) + episode(6, 100):
        observer(step)
    observer.close()
    with per.PrioritizedReverbReplayBuffer.wrap(stock, timeout=20) as replay:
        assert {len(x.reward) for x, _ in replay.as_dataset().take(40)} == {3, 7}
        whole, info = next(iter(replay.as_dataset(40)))
        assert {*np.sum(info.mask, 1)} == {3, 7}
        assert {*np.sum(whole.reward, 1)} == {3, 21}

        pieces, info = next(iter(replay.as_dataset(64, num_steps=2)))
        assert {*pieces.observation.numpy()[:, 0, 0]} == {0, 100, 102, 104}
        replay.update_from_td_errors(info.key, np.where(pieces.observation[:, 0, 0] == 102, 1e4, 0))
        assert np.mean(np.sum(next(iter(replay.as_dataset(200)))[1].mask, 1) == 7) > 0.97

        trained = replay.draws(200, uniform=False, training=True).draw_now(Axes())[0]
        assert {*trained.observation.numpy()[:, 0, 0]} >= {*range(100, 106)}
        with pytest.raises(RuntimeError, match="remote server"):
            next(replay.store.survey())
        loss = per.make_train_step(zoo.make("dqn"), replay, 64, steps_per_call=3)().loss
        assert np.isfinite(loss)
        assert np.max(next(iter(replay.as_dataset(40)))[1].priority) < 1e3
    server.stop()
