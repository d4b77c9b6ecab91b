"""What only the Reverb buffer does, on servers in this process."""

import os
import time

import numpy as np
import portpicker
import pytest
import tensorflow as tf
from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils

import per_tfagents as per
from tests.conftest import CAN_HAVE_REVERB
from tests.episodes import (
    ITEM_SPEC,
    SPEC,
    add_ids,
    assert_frequencies,
    contents,
    draw,
    episode,
    priorities,
    stack,
)

if CAN_HAVE_REVERB:
    import reverb

pytestmark = pytest.mark.reverb


def stock_buffer(tmp_path, sampler=None, actions=3):
    sampler = sampler or reverb.selectors.Prioritized(0.5)
    table = reverb.Table(
        "old", sampler, reverb.selectors.Fifo(), 50, reverb.rate_limiters.MinSize(1)
    )
    server = reverb.Server(
        [table], checkpointer=reverb.checkpointers.DefaultCheckpointer(str(tmp_path))
    )
    stock = reverb_replay_buffer.ReverbReplayBuffer(SPEC, "old", 2, local_server=server)
    observer = reverb_utils.ReverbAddTrajectoryObserver(stock.py_client, "old", 2, priority=4)
    for step in episode(actions):
        observer(step)
    observer.close()
    return stock


def test_wrap_adopts_a_stock_table_and_its_observers_items(tmp_path):
    stock = stock_buffer(tmp_path)
    with per.PrioritizedReverbReplayBuffer.wrap(stock, beta=1.0) as replay:
        assert isinstance(replay, reverb_replay_buffer.ReverbReplayBuffer)
        assert (replay.prioritization.alpha, replay.capacity) == (0.5, 50)
        replay.update_priorities(contents(replay)[1].key[:1], [16.0])
        replay.add_episode(stack(episode(1, 10)))
        info = contents(replay)[1]
        assert (info.priority.tolist(), info.weight.tolist()) == ([16, 4, 4, 16], [0.5, 1, 1, 0.5])
    assert stock.num_frames() == 4  # The server is the user's, and goes on.


def test_wrap_refuses_tables_that_do_not_fit(tmp_path):
    wrap = per.PrioritizedReverbReplayBuffer.wrap
    with pytest.raises(ValueError, match="not prioritized"):
        wrap(stock_buffer(tmp_path, reverb.selectors.Uniform()))
    with pytest.raises(ValueError, match=r"alpha=0\.5, which conflicts"):
        wrap(stock_buffer(tmp_path), prioritization=per.Proportional(0.6))


def test_with_importance_weights(tmp_path):
    stock = stock_buffer(tmp_path)
    replay = per.PrioritizedReverbReplayBuffer.wrap(stock)
    replay.update_priorities(contents(replay)[1].key, [1.0, 4.0, 9.0])
    dataset = per.with_importance_weights(stock.as_dataset(8, 2), per.LinearSchedule(0.5, 1, 1))
    for beta, (experience, info) in zip((0.5, 1), dataset, strict=False):
        mass = experience.observation[:, 0, 0].numpy() + 1
        np.testing.assert_allclose(info.weight, (mass / mass.min()) ** -beta, rtol=1e-5)
        assert (info.key.shape, info.mask.shape) == ((8,), (8, 2))
    with pytest.raises(ValueError, match="sample_batch_size"):
        per.with_importance_weights(stock.as_dataset(), 0.5)


def test_stock_observers_can_write_to_our_column_layout(reverb_buffer):
    replay = reverb_buffer(layout="columns")
    observer = reverb_utils.ReverbAddTrajectoryObserver(replay.py_client, replay.table_name, 2)
    for step in episode(2):
        observer(step)
    observer.close()
    assert contents(replay)[0].observation[..., 0].tolist() == [[0, 1], [1, 2]]


def test_items_become_visible_without_a_flush(reverb_buffer):
    replay = reverb_buffer()
    observer = replay.observer()
    for step in episode(3, end="stopped"):
        observer(step)
    while replay.py_client.server_info(5)[replay.table_name].current_size < 2:
        time.sleep(0.01)  # The test's time-out is the failure.
    assert replay.num_frames() == 2


def test_two_buffers_in_one_process_stay_apart(reverb_buffer):
    first, second = reverb_buffer(ITEM_SPEC), reverb_buffer(ITEM_SPEC)
    for replay, priority in ((first, 2.0), (second, 3.0)):
        add_ids(replay, [0])
        tf.function(replay.update_priorities)(tf.constant(contents(replay)[1].key), [priority])
    tf.random.set_seed(0)  # Drops cached kernels, and with them any client that has no name.
    second.update_priorities(np.uint64([1]), [1.0])
    assert (priorities(first), priorities(second)) == (2, 3)
    first.close()
    first.close()
    with pytest.raises(RuntimeError, match="closed"):
        first.num_frames()
    assert priorities(second) == 3


def test_a_client_checks_the_remote_table(reverb_buffer, tmp_path):
    host = reverb_buffer(prioritization=per.Proportional(0.3))
    remote = {"server_address": host.server_address}
    client = reverb_buffer(**remote)
    client.add_episode(stack(episode(2)))
    assert client.num_frames() == host.num_frames() == 2
    assert client.prioritization.alpha == 0.3
    for options, message in [
        ({"capacity": 7}, "capacity 100, not 7"),
        ({"sequence_length": 3, "gamma": 0.9}, "sequence_length was 2"),
        ({"spec": SPEC._replace(observation=tf.TensorSpec([1], tf.int32))}, "field observation"),
        ({"table_name": "other"}, "no table 'other'"),
        ({"uniform_view": True}, "no uniform view"),
        ({"min_size": 5}, "embedded server"),
    ]:
        with pytest.raises(ValueError, match=message):
            reverb_buffer(**remote, **options)
    with pytest.raises(RuntimeError, match="per-tfagents serve"):
        client.restore(tmp_path)
    with pytest.raises(ValueError, match="uniform_view=True"):
        host.snapshot(1)
    with pytest.raises(ValueError, match="Cannot serve on port"):
        reverb_buffer(port=host.local_server.port)


def test_no_server():
    address = f"localhost:{portpicker.pick_unused_port()}"
    with pytest.raises(
        per.ReplayTimeoutError, match=f"'experience' at {address}: no server answers"
    ):
        per.PrioritizedReverbReplayBuffer(SPEC, server_address=address, timeout=0.5)


def test_too_few_items_time_out_and_the_same_iterators_work_afterwards(reverb_buffer):
    replay = reverb_buffer(ITEM_SPEC, capacity=2000, min_size=1000, timeout=1)
    batches, piped = iter(replay.as_dataset(4)), iter(replay.as_dataset(4).map(lambda x, _: x))
    message = f"'experience' at {replay.server_address}: the table holds 0 items, needs 1,000"
    with pytest.raises(per.ReplayTimeoutError, match=message):
        next(batches)
    with pytest.raises(tf.errors.OpError, match=message):
        tf.function(lambda: next(piped))()
    add_ids(replay, range(1000))
    assert next(batches)[0]["id"].shape == next(piped)["id"].shape == (4,)

    replay.py_client.reset(replay.table_name)  # Behind the buffer's back, so a read blocks.
    with pytest.raises(per.ReplayTimeoutError, match=message):
        for _ in range(10):
            next(batches)
    add_ids(replay, np.full(1000, -1))
    assert set(next(batches)[0]["id"].numpy()) == {-1}


def test_the_limiter_is_named_and_pending_writes_are_bounded_but_not_lost(reverb_buffer):
    replay = reverb_buffer(capacity=1000, samples_per_insert=16, timeout=1)
    observer, accepted = replay.observer(), 0
    with pytest.raises(per.ReplayTimeoutError, match="waiting for more samples"):
        for step in episode(2000):
            observer(step)
            accepted += 1
    assert accepted < 1000
    draw(reverb_buffer(server_address=replay.server_address), 8)
    assert replay.num_frames() == accepted - 1


def test_a_stopped_embedded_server_is_named(reverb_buffer):
    replay = reverb_buffer(ITEM_SPEC, timeout=0.5)
    add_ids(replay, [0])
    batches = iter(replay.as_dataset(4))
    keys = next(batches)[1].key
    replay.local_server.stop()
    for call in (lambda: replay.update_priorities(keys, [1.0] * 4), lambda: next(batches)):
        with pytest.raises(per.ReplayTimeoutError, match="the server stopped answering"):
            call()


def test_more_prefetching_datasets_than_threads_do_not_block_each_other(reverb_buffer):
    replay = reverb_buffer(ITEM_SPEC, timeout=10)
    add_ids(replay, [5])
    iterators = [iter(replay.as_dataset(4).prefetch(20)) for _ in range(4)]
    assert {int(next(it)[0]["id"][0]) for _ in range(50) for it in iterators} == {5}


def test_a_forked_child_is_refused(reverb_buffer):
    replay = reverb_buffer()
    observer = replay.observer()
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for use in (replay.num_frames, lambda: observer(episode(1)[0])):
                try:
                    use()
                except RuntimeError as error:
                    refused += "forked" in str(error)
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_unequal_shards_give_true_chances_and_an_unbiased_mean(reverb_buffer):
    scheme = per.Proportional(alpha=1.0)
    hosts = [reverb_buffer(ITEM_SPEC, prioritization=scheme) for _ in range(3)]
    masses = np.append(np.arange(1.0, 6.0) * 8, np.arange(1.0, 21.0) / 5)
    add_ids(hosts[0], range(5), masses[:5])
    add_ids(hosts[1], range(5, 25), masses[5:])  # The third shard stays empty.
    assert [host.num_frames() for host in hosts] == [5, 20, 0]
    addresses = [host.server_address for host in hosts]
    replay = reverb_buffer(ITEM_SPEC, server_address=addresses, beta=1.0, normalize=None)
    experience, info = draw(replay, 60)
    ids = experience["id"]
    np.testing.assert_allclose(info.probability, masses[ids] / masses.sum())
    assert set(info.table_size) == {25}
    assert_frequencies(ids, masses)
    terms = info.weight * ids
    assert abs(terms.mean() - 12) < 5 * terms.std() / np.sqrt(len(terms))
    assert abs(ids.mean() - 12) > 3

    replay.update_priorities(contents(replay)[1].key, np.ones(25))
    assert set(priorities(hosts[0])) == set(priorities(hosts[1])) == {1}
    batches = iter(replay.as_dataset(64))
    next(batches)
    add_ids(replay, range(30))
    assert replay.num_frames() == 55
    assert [host.num_frames() for host in hosts] == [15, 30, 10]
    # An open iterator takes in a shard that has got its first items.
    deadline = time.monotonic() + 20
    while next(batches)[1].table_size[0] != 55:
        assert time.monotonic() < deadline


def test_a_shard_that_another_client_clears_is_left_out(reverb_buffer):
    hosts = [reverb_buffer(ITEM_SPEC) for _ in range(2)]
    for host, ids in zip(hosts, (range(5), range(5, 25)), strict=True):
        add_ids(host, ids)
        host.flush()
    addresses = [host.server_address for host in hosts]
    impatient = reverb_buffer(ITEM_SPEC, server_address=addresses, timeout=1)
    batches = iter(reverb_buffer(ITEM_SPEC, server_address=addresses).as_dataset(32))
    assert next(batches)[1].table_size[0] == 25
    hosts[1].clear()
    experience, info = [next(batches) for _ in range(100)][-1]  # Some were already drawn.
    assert info.table_size[0] == 5 and np.max(experience["id"]) < 5

    hosts[0].clear()
    with pytest.raises(per.ReplayTimeoutError, match="holds 0 items"):
        next(iter(impatient.as_dataset(8)))


def test_rank_state_stays_proportional_to_capacity(reverb_buffer):
    replay = reverb_buffer(
        ITEM_SPEC, capacity=200, prioritization=per.RankBased(rerank_period=10**9)
    )
    batches = iter(replay.as_dataset(200))
    for start in range(0, 6000, 200):
        add_ids(replay, range(start, start + 200))
        experience, info = next(batches)
        replay.update_from_td_errors(info.key, tf.cast(experience["id"], tf.float32))
    assert len(replay.store.priorities.ranks._log) <= 1024
    experience, info = contents(replay)
    replay.update_from_td_errors(info.key, experience["id"])
    replay.rerank()
    np.testing.assert_allclose(1 / priorities(replay), np.arange(200, 0, -1))
