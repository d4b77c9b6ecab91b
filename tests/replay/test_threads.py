"""Several threads on one buffer, and the threads that a buffer owns."""

import collections
import concurrent.futures
import gc
import itertools
import multiprocessing
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.replay.errors import WaitCancelledError
from tests.episodes import ITEM_SPEC, SPEC, add_ids, draw, episode, stack

WIDE = SPEC._replace(observation=tf.TensorSpec([300]))


def wide_episode(first):
    """Three actions whose observations count up from `first`, a multiple of 10."""
    return [s._replace(observation=np.repeat(s.observation, 300)) for s in episode(3, first)]


def assert_whole(experience, info):
    """An item's steps follow each other, and its priority is 1 or the one made for it."""
    observation = np.asarray(experience.observation)
    ids = observation[:, 0, 0]
    assert (observation == ids[:, None, None] + np.arange(2)[:, None]).all()
    np.testing.assert_array_equal(np.asarray(experience.reward)[:, 0], ids % 10 + 1)
    priority = np.asarray(info.priority)
    assert ((priority == 1) | (priority == 1 / (2 + ids.astype(float) % 97))).all()
    assert np.isfinite(info.weight).all()


def test_writers_samplers_saves_clears_and_restores_on_separate_threads(any_buffer, tmp_path):
    options = {"capacity": 200, "prioritization": per.Proportional(1.0)}
    replay, copy = any_buffer(WIDE, **options), any_buffer(WIDE, **options)
    firsts, stop, done = itertools.count(0, 10), threading.Event(), collections.Counter()
    observer, traced_add = replay.observer(), tf.function(replay.add_batch)
    batches, piped = iter(replay.as_dataset(32, 2)), iter(replay.as_dataset(32, 2).prefetch(1))

    def own_priorities(ids):
        return 1 / (2 + np.asarray(ids, float) % 97)

    def observe():
        for step in wide_episode(next(firsts)):
            observer(step)

    def add_in_a_graph():
        for step in wide_episode(next(firsts)):
            traced_add(stack([step]))

    def add_episode():
        first = next(firsts)
        replay.add_episode(stack(wide_episode(first)), own_priorities(first + np.arange(3)))

    def sample(iterator):
        try:
            experience, info = next(iterator)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            assert "empty" in str(error)
        else:
            assert_whole(experience, info)
            done["batches"] += 1

    def repeat(work):
        while not stop.is_set():
            work()
            done[work] += 1
            time.sleep(0.001)

    workers = [observe, add_in_a_graph, add_episode, lambda: sample(batches), lambda: sample(piped)]

    def let_all_work():
        before = done.copy()
        while not all(done[work] > before[work] + 1 for work in [*workers, "batches"]):
            assert not [future.result() for future in futures if future.done()]
            time.sleep(0.01)

    with concurrent.futures.ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(repeat, work) for work in workers]
        try:
            for _ in range(4):
                let_all_work()
                replay.save(tmp_path)
                copy.restore(tmp_path)
                experience, info = draw(copy, 2)
                assert_whole(experience, info)
                totals = info.priority / info.probability  # The sum tree's total, from each draw.
                np.testing.assert_allclose(totals, totals[0], rtol=1e-9)
                assert set(info.table_size) == {int(copy.num_frames())}
                replay.clear()
                let_all_work()
                replay.restore(tmp_path)
            let_all_work()
        finally:
            stop.set()
    assert [future.result() for future in futures] == [None] * len(workers)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_any_save_is_one_moment_even_beside_a_traced_writer(in_graph_buffer, tmp_path, jit_compile):
    replay, copy = (in_graph_buffer(ITEM_SPEC, capacity=64) for _ in range(2))
    stop, next_id = threading.Event(), tf.Variable(0, dtype=tf.int64)

    @tf.function(jit_compile=jit_compile)
    def write():
        for _ in tf.range(20):
            ids = next_id.assign_add(8) - 8 + tf.range(8, dtype=tf.int64)
            replay.add_items({"id": ids}, ids % 89 + 1)

    write()
    thread = threading.Thread(target=lambda: [write() for _ in iter(stop.is_set, True)])
    thread.start()
    try:
        for way in ["save", "checkpoint", "asynchronous"] * 2:
            if way == "save":
                replay.save(tmp_path)
                copy.restore(tmp_path)
            else:
                checkpoint, path = tf.train.Checkpoint(replay=replay), str(tmp_path / way)
                checkpoint.write(path, tf.train.CheckpointOptions(None, way == "asynchronous"))
                checkpoint.sync()
                tf.train.Checkpoint(replay=copy).read(path)
            items, info = draw(copy)
            np.testing.assert_array_equal(items["id"], info.key)
            np.testing.assert_array_equal(items["id"] % 89 + 1, info.priority)
    finally:
        stop.set()
        thread.join()


def open_sockets():
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


def growth_over_four_buffers(updated):
    """Returns how many more threads and descriptors there are after four more closed buffers."""
    make, process, kept, usage = per.PrioritizedReverbReplayBuffer, psutil.Process(), [], []
    for _ in range(6):
        with make(ITEM_SPEC, capacity=100, uniform_view=True) as replay:
            add_ids(replay, range(3))
            kept.append(iter(replay.as_dataset(4)))  # A reference must not keep anything running.
            _, info = next(kept[-1])
            if updated:
                replay.update_from_td_errors(info.key, info.weight)
            replay.snapshot(3)
        gc.collect()
        time.sleep(0.2)
        # gRPC closes the socket that carried updates only when it next polls, seconds later.
        usage.append((process.num_threads(), process.num_fds() - updated * open_sockets()))
    return np.subtract(usage[-1], usage[1])


@pytest.mark.reverb
def test_closed_buffers_leave_no_threads_or_descriptors():
    # In this process, the clients that earlier tests left behind open sockets at any moment.
    with multiprocessing.get_context("spawn").Pool(1) as new_process:
        growth = new_process.map(growth_over_four_buffers, [False, True], chunksize=2)
    for threads, descriptors in growth:
        assert threads <= 8  # Each buffer had about 40. gRPC's own pool varies by a few.
        assert descriptors <= 2


def test_a_blocked_wait_is_cancelled_on_request_and_the_time_out_stays(reverb_buffer):
    replay = reverb_buffer(ITEM_SPEC, timeout=100)
    batches = iter(replay.as_dataset(2))
    with replay.cancel_waits_when(lambda: True), pytest.raises(WaitCancelledError):
        next(batches)
    add_ids(replay, [4])
    assert (replay.timeout, next(batches)[0]["id"][0]) == (100, 4)


def test_an_error_in_the_background_reaches_the_writer(reverb_buffer):
    replay = reverb_buffer(ITEM_SPEC)
    replay.priority_state.insert_priority.assign(np.nan)  # Reverb will refuse the timed send.
    add_ids(replay, [0])
    with pytest.raises(ValueError, match=r"(?i)nan"):
        for _ in range(400):
            time.sleep(0.05)
            replay.counts()
    with pytest.raises(ValueError, match=r"(?i)nan"):
        replay.close()
