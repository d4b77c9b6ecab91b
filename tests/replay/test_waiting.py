"""The in-graph buffer holds back an update and the writes from Python, and nobody can tell."""

import concurrent.futures
import gc
import re

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents._compat import graphs
from per_tfagents.replay.items.item_format import ItemFormat
from tests.episodes import ITEM_SPEC, add_ids, episode, stack

pytestmark = pytest.mark.filterwarnings("ignore:.*that is its step_capacity")

STEPS = [step for first in range(0, 400, 10) for step in episode(first % 7 + 1, first)]


def play(replay, rounds=14):
    """The README's loop. Returns every batch."""
    steps, batches, seen = iter(STEPS), iter(replay.as_dataset(8, 2)), []
    write = replay.observer()
    for _ in range(rounds):
        for _ in range(4):
            write(next(steps))
        experience, info = next(batches)
        replay.update_from_td_errors(info.key, experience.observation[:, 0, 0] % 5)
        seen.append(tf.nest.map_structure(np.asarray, (experience, info)))
    return seen


@pytest.fixture
def calls(monkeypatch):
    """The list of compiled programs that have been called."""
    made, flat = [], graphs.Direct.flat
    monkeypatch.setattr(graphs.Direct, "flat", lambda *a, **k: made.append(a[0]) or flat(*a, **k))
    return made


@pytest.mark.parametrize(
    "options",
    [
        {"prioritization": per.RankBased(rerank_period=6), "step_capacity": 30},
        {"insert_priority_decay": 0.9},
    ],
)
def test_a_loop_draws_the_same_batches_as_if_nothing_waited(in_graph_buffer, options):
    waiting, plain = (in_graph_buffer(capacity=24, **options) for _ in range(2))
    assert plain.variables  # Whoever holds these can read them at any time, so nothing waits.
    tf.nest.map_structure(np.testing.assert_allclose, play(waiting), play(plain))
    assert waiting.stats()["insert_priority"] == pytest.approx(plain.stats()["insert_priority"])


@pytest.mark.parametrize(
    "options",
    [{}, {"normalize": "buffer", "prioritization": per.RankBased(per.LinearSchedule(1, 0, 99))}],
)
def test_a_round_is_one_call_that_copies_no_storage(in_graph_buffer, calls, options):
    replay = in_graph_buffer(capacity=100_000, **options)
    play(replay, 2)
    if replay.prioritization.rerank_period:  # A sort with no new items ends the early ones.
        replay.rerank()
        replay.rerank()
        play(replay, 2)
    calls.clear()
    play(replay, 10)
    assert len(calls) == 10

    concrete, captures = calls[-1]._concrete, calls[-1]._captured
    tensors = [tf.zeros(x.shape, x.dtype) for x in concrete.structured_input_signature[0]]
    again = tf.function(lambda *x: concrete._call_flat([*x], captures), jit_compile=True)
    program = again.experimental_get_compiler_ir(*tensors)("optimized_hlo")
    assert re.search(r"\[\d{6,}", program)
    assert not re.findall(r"\[\d{6,}\S* copy\(", program)


def test_every_reader_sees_what_came_before_it(in_graph_buffer, calls, tmp_path):
    """Each reader returns the largest id and the largest priority, or None for one of them."""

    def of(sample):
        return int(np.max(sample[0]["id"])), float(np.max(sample[1].priority))

    def from_copy(save, restore):
        save()
        restore()
        return of(copy.get_next(64))

    replay, copy = (in_graph_buffer(ITEM_SPEC, prioritization=per.Uniform()) for _ in range(2))
    batches, piped = iter(replay.as_dataset(64)), iter(replay.as_dataset(64))
    checkpoint, path = tf.train.Checkpoint(replay=replay), str(tmp_path / "checkpoint")
    read_checkpoint = tf.train.Checkpoint(replay=copy).read
    in_graph = tf.function(lambda: next(piped))
    readers = [
        lambda: of(next(batches)),
        lambda: of(replay.get_next(64)),
        lambda: of(next(iter(replay.snapshot(64, 64)))),
        lambda: of(concurrent.futures.ThreadPoolExecutor().submit(next, batches).result()),
        lambda: (int(replay.num_frames()) - 1, replay.stats()["insert_priority"]),
        lambda: (int(replay.gather_all()["id"][-1]), replay.stats()["insert_priority"]),
        lambda: from_copy(lambda: replay.save(tmp_path), lambda: copy.restore(tmp_path)),
        lambda: from_copy(lambda: checkpoint.write(path), lambda: read_checkpoint(path)),
        lambda: of(in_graph()),
        lambda: of(in_graph()),  # Now it has been traced before the write.
    ]
    add_ids(replay, [0])
    replay.update_priorities(np.uint64([0]), [1.0])
    for index, read in enumerate(readers, 1):
        gc.collect()
        calls.clear()
        keys, priorities = np.uint64([0]), np.array([index + 1.0])
        replay.update_priorities(keys, priorities)
        priorities[:] = 0  # The buffer must not depend on the caller's memory.
        add_ids(replay, [index])
        assert (not calls) == (index < len(readers))
        assert read() == (index, index + 1), index


@pytest.mark.parametrize(
    "make_reader",
    [
        lambda replay: tf.function(replay.num_frames),
        lambda replay: tf.function(lambda: replay.get_next()[1].table_size, jit_compile=True),
        lambda replay: iter(replay.as_dataset().map(lambda _, info: info.table_size)).get_next,
        lambda replay: tf.function(
            lambda: replay.as_dataset(single_deterministic_pass=True).reduce(0, lambda n, _: n + 1)
        ),
    ],
    ids=["count", "compiled draw", "pipeline", "single pass"],
)
def test_a_graph_sees_writes_from_before_and_after_its_tracing(in_graph_buffer, make_reader):
    replay = in_graph_buffer(ITEM_SPEC)
    add_ids(replay, [0])
    read = make_reader(replay)
    assert read() == 1
    gc.collect()
    add_ids(replay, [1])
    assert read() == 2


def test_a_restore_replaces_waiting_writes_too(in_graph_buffer, tmp_path):
    replay = in_graph_buffer(ITEM_SPEC)
    checkpoint = tf.train.Checkpoint(replay=replay)
    empty = checkpoint.save(tmp_path / "empty")
    add_ids(replay, range(8))
    replay.get_next()
    add_ids(replay, [8])
    checkpoint.restore(empty)
    with pytest.raises(ValueError, match="empty"):
        replay.get_next()


def test_a_scheme_that_reads_a_variable_gets_its_value_at_the_update(in_graph_buffer):
    level = tf.Variable(1.0, dtype=tf.float64)

    class Level(per.Scheme):
        alpha = 1.0

        def priorities(self, errors):
            return errors + level

    replay = in_graph_buffer(ITEM_SPEC, prioritization=Level())
    add_ids(replay, [0])
    for _ in range(3):
        replay.update_from_td_errors(np.uint64([0]), [0.0])
        level.assign_add(1)
    assert replay.get_next()[1].priority == 3


def test_items_stay_whole_after_a_write_is_lost_to_an_interruption(in_graph_buffer, monkeypatch):
    replay = in_graph_buffer()
    observer, other, steps = replay.observer(), replay.observer(), episode(4)
    observer(steps[0]), observer(steps[1])

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(graphs.Direct, "flat", interrupt)
        replay.flush()
    for step in episode(1, 50):
        other(step)
    observer(steps[2])
    assert replay.gather_all().observation[..., 0].numpy().tolist() == [[50, 51], [1, 2]]


def test_items_stay_whole_after_an_interruption_within_a_window(in_graph_buffer, monkeypatch):
    replay = in_graph_buffer()
    observer, other, steps = replay.observer(), replay.observer(), episode(4)
    observer(steps[0]), observer(steps[1])

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ItemFormat, "padded", interrupt)
        observer(steps[2])
    for step in episode(1, 50):
        other(step)
    observer(steps[3])
    assert replay.gather_all().observation[..., 0].numpy().tolist() == [[0, 1], [50, 51], [2, 3]]


def test_a_stream_that_pauses_within_one_chunk_loses_no_item(in_graph_buffer):
    replay = in_graph_buffer(capacity=10, step_capacity=8)
    paused, steps = replay.observer(), episode(3, 100)
    paused(steps[0]), paused(steps[1])
    for index in range(9):
        replay.add_episode(stack(episode(1, 2 * index)))
    paused(steps[2])
    held = replay.gather_all().observation[..., 0].numpy().tolist()
    assert held == [[12, 13], [14, 15], [16, 17], [101, 102]]
