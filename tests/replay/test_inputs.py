"""Steps as users and stock code really hand them over: each is stored exactly, or refused."""

import collections
import os

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories import trajectory

import per_tfagents as per
from tests.episodes import ITEM_SPEC, SPEC, add_ids, contents, episode, ids_of, stack
from tests.support.processes import Process


def test_named_tuples_are_matched_by_name(any_buffer):
    pair = collections.namedtuple("Pair", "left right")
    replay = any_buffer({"id": ITEM_SPEC["id"], "pair": pair(*[tf.TensorSpec([])] * 2)})
    swapped = collections.namedtuple("Pair", "right left")(left=[1.0], right=[2.0])
    replay.add_items({"id": [0], "pair": swapped})
    replay.add_items({"id": [1], "pair": ([3.0], [4.0])})
    other = collections.namedtuple("Other", "left up")([1.0], [2.0])
    with pytest.raises(ValueError, match=r"'pair' has the fields \['left', 'up'\]"):
        replay.add_items({"id": [2], "pair": other})
    stored = contents(replay)[0]["pair"]
    assert (stored.left.tolist(), stored.right.tolist()) == ([1, 3], [2, 4])


def test_a_python_number_is_stored_exactly_or_refused(in_graph_buffer):
    dtypes = {"small": tf.int8, "byte": tf.uint8, "id": tf.int32, "half": tf.float16}
    replay = in_graph_buffer({name: tf.TensorSpec([], dtype) for name, dtype in dtypes.items()})
    good = {"small": [-128], "byte": [255], "id": [2**31 - 1], "half": [np.inf]}
    for name, value in (("small", 128), ("byte", -1), ("id", 2**31), ("half", 1e5)):
        for add in (replay.add_items, tf.function(replay.add_items)):
            with pytest.raises(ValueError, match=f"'{name}' has the value {value}"):
                add(good | {name: [value]})
    replay.add_items(good)
    assert {name: x.numpy().tolist() for name, x in replay.gather_all().items()} == good


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("writer", ["observer", "add_batch"])
def test_an_observation_array_that_is_reused_is_refused(any_buffer, writer, view):
    replay, shared = any_buffer(), np.zeros((1, 1), np.float32)
    write = replay.observer(1) if writer == "observer" else replay.add_batch

    def play(change):
        for step in episode(5):
            shared[:] += change
            write(stack([step])._replace(observation=shared[:] if view else shared))

    play(change=0)  # A constant observation may well be the same array.
    shared = shared.copy()
    for change in (1, 0):
        with pytest.raises(ValueError, match=r"'observation'.*Return a copy"):
            play(change)
    assert contents(replay)[0].observation.tolist() == [[[0], [0]]] * 5


def test_an_episode_without_its_boundary_step(any_buffer):
    def from_episode(first, last_discount):
        observations = np.arange(first, first + 3, dtype="f")[:, None]
        discounts = np.float32([1, 1, last_discount])
        return trajectory.from_episode(
            observations, np.zeros(3, "i8"), (), discounts + 1, discounts
        )

    replay = any_buffer()
    replay.add_episode(from_episode(0, 0), [1, 2, 3])
    tf.function(replay.add_episode)(from_episode(10, 1), tf.constant([4.0, 5, 6]))
    experience, info = contents(replay)
    assert ids_of(experience).tolist() == [0, 1, 2, 10, 11]
    assert experience.discount[:, 0].tolist() == [1, 1, 0, 1, 1]
    assert info.priority.tolist() == [1, 2, 3, 4, 5]
    assert replay.stats()["dropped_actions"] == 1


def test_single_steps_of_a_plain_spec_make_sliding_windows(any_buffer):
    replay = any_buffer(ITEM_SPEC, sequence_length=2, batch_size=2)
    traced = tf.function(replay.add_batch)
    for step, add in enumerate([replay.add_batch, traced, traced]):
        add({"id": tf.constant([step, 10 + step], tf.int64)})
    replay.add_batch({"id": [[20, 30]]})  # A whole item.
    experience, _ = contents(replay, lambda x: x["id"][:, 0])
    assert experience["id"].tolist() == [[0, 1], [1, 2], [10, 11], [11, 12], [20, 30]]


def test_add_batch_names_the_observer_when_steps_are_not_batched(any_buffer):
    with pytest.raises(ValueError, match=r"give the driver replay\.observer\(\)"):
        any_buffer().add_batch(episode(1)[0])


def test_the_members_that_stock_code_uses(any_buffer):
    replay = any_buffer(sequence_length=3, gamma=0.5)
    observer = replay.observer()
    for first, write_cached_steps in ((0, False), (10, True)):
        for step in episode(4, first, "stopped"):
            observer(step)
        observer.reset(write_cached_steps=write_cached_steps)
    observer.close()
    observer.open()
    for step in episode(1, 20):
        observer(step)
    experience, info = contents(replay)
    assert ids_of(experience).tolist() == [0, 1, 10, 11, 12, 20]
    np.testing.assert_array_equal(info.ids, info.key)
    np.testing.assert_allclose(info.probabilities, np.full(6, 1 / 6, "f"))
    tf.function(replay.clear)()
    assert replay.num_frames() == 0


def test_variables_is_both_a_property_and_a_method(in_graph_buffer):
    replay = in_graph_buffer()
    assert [*map(id, replay.variables())] == [*map(id, replay.variables)] != []
    assert replay.device == replay.variables[0].device


def test_a_traced_write_through_python_comes_before_a_later_draw(in_graph_buffer):
    replay = in_graph_buffer()

    @tf.function
    def write_and_read():
        replay.clear()
        replay.add_episode(stack(episode(1, 7)))
        return replay.get_next(1, 2)[0], replay.num_frames()

    for _ in range(20):
        experience, size = write_and_read()
        assert (ids_of(experience), size) == (7, 1)


@pytest.mark.parametrize(
    "options",
    [{"capacity": 1e30}, {"sequence_length": 1e6}, {"frame_stack": 1e6}, {"frame_axis": 1}],
    ids=lambda options: next(iter(options)),
)
def test_absurd_settings_are_refused_by_name(any_buffer, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        any_buffer(gamma=0.9, **options)


def test_absurd_batches_are_refused_by_name(any_buffer):
    replay = any_buffer(SPEC._replace(observation=tf.TensorSpec([1000, 1000])), capacity=1)
    with pytest.raises(ValueError, match="sample_batch_size must be at most 1,000,000"):
        replay.as_dataset(1e9)
    with pytest.raises(ValueError, match="sample_batch_size=1,000,000 needs 8,000"):
        replay.as_dataset(1e6)
    with pytest.raises(ValueError, match="batch_size must be at most 65,536"):
        replay.observer(1e9)


def test_a_forked_child_is_refused_by_the_in_graph_buffer(in_graph_buffer):
    replay = in_graph_buffer(ITEM_SPEC)
    add_ids(replay, [0])
    batches, keys = iter(replay.as_dataset(1)), contents(replay)[1].key
    uses = [
        lambda: add_ids(replay, [1]),
        lambda: next(batches),
        lambda: replay.update_priorities(keys, [1.0]),
        replay.get_next,
        replay.stats,
        replay.clear,
        lambda: per.PrioritizedTFReplayBuffer(ITEM_SPEC, capacity=1),
    ]
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for use in uses:
                try:
                    use()
                except RuntimeError as error:
                    refused += "forked" in str(error)
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(uses)


COMPILING = """
import numpy as np, tensorflow as tf, per_tfagents as per
replay = per.PrioritizedTFReplayBuffer(tf.TensorSpec([]), capacity=1000)
traced_add = tf.function(replay.add_items, input_signature=[tf.TensorSpec([None])])
for count in range(1, 31):
    replay.add_items(np.zeros(count, "f"), np.ones(count))
    traced_add(tf.zeros(count))
    replay.update_priorities(np.arange(count, dtype="u8"), np.full(count, 2.0))
    replay.update_from_td_errors(np.arange(count, dtype="u8"), np.full(count, 2.0))
    assert len(replay.gather_all()) == count * (count + 1)
"""


def test_many_lengths_of_writes_updates_and_reads_take_few_compilations(tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path}"
    with Process("-c", COMPILING, env={"XLA_FLAGS": flags}) as python:
        assert python.wait() == 0, python.output
    assert 4 <= len(list(tmp_path.glob("*before_optimizations.txt"))) <= 15  # Of 150 calls.
