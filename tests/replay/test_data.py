"""Data in and out: arrays, copies, other capacities, strings, and a schedule for alpha."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents._compat import graphs
from per_tfagents.replay import transitions
from tests.episodes import (
    ITEM_SPEC,
    SPEC,
    add_ids,
    contents,
    draw,
    episode,
    ids_of,
    priorities,
    stack,
)

N_STEP = {"sequence_length": 4, "gamma": 0.5}


def log(**changes):
    """Episodes of 3, 2, 1 and 2 actions: terminated, truncated, unmarked, and cut short."""
    starts = np.float32([0, 1, 2, 10, 11, 20, 30, 31])[:, None]
    arrays = {
        "observations": starts,
        "actions": np.int64([0, 1, 0, 0, 1, 0, 0, 1]),
        "rewards": np.float32([1, 2, 3, 1, 2, 1, 1, 2]),
        "next_observations": starts + 1,
        "terminated": np.arange(8) == 2,
        "truncated": np.arange(8) == 4,
    }
    return arrays | changes


def real(sample):
    """What an agent reads. The action of a boundary step means nothing."""
    experience, info = sample
    return experience._replace(action=experience.action * (experience.step_type != 2)), info.mask


def test_arrays_as_people_save_them_give_the_items_of_their_episodes(
    any_buffer, monkeypatch, tmp_path
):
    replay = any_buffer(**N_STEP)
    for arguments in ((3, 0), (2, 10, "truncated"), (1, 20, "truncated"), (2, 30, "truncated")):
        replay.add_episode(stack(episode(*arguments)))
    expected = real(contents(replay))
    clean = log()
    np.save(tmp_path / "observations.npy", clean["observations"].astype(np.float64))
    saved = {
        "observations": np.load(tmp_path / "observations.npy", mmap_mode="r"),
        "actions": clean["actions"].astype(np.float32)[:, None],
        "rewards": clean["rewards"].astype(np.float64)[:, None],
        "next_observations": clean["next_observations"].tolist(),
        "terminated": clean["terminated"].astype(np.float32),
        "truncated": clean["truncated"].astype(int)[:, None],
    }
    for arrays, chunk in ((clean, 100), (saved, 3), (clean, 1)):
        monkeypatch.setattr(transitions, "_MOST_IN_A_CHUNK", chunk)
        replay.clear()
        replay.add_transitions(*arrays.values())
        tf.nest.map_structure(np.testing.assert_array_equal, real(contents(replay)), expected)
        assert replay.stats()["dropped_actions"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_length": 1},
        {"sequence_length": 4, "frame_stack": 3, "capacity": 700},
        {"sequence_length": 7, "stride": 2, "burn_in": 3, "capacity": 30},
        {"sequence_length": 3, "frame_stack": 3, "capacity": 2},
    ],
    ids=["steps", "frames", "sequences that overflow", "a capacity below one call"],
)
def test_a_long_log_is_written_in_bulk_as_its_episodes_are(in_graph_buffer, monkeypatch, options):
    monkeypatch.setattr(transitions, "_MOST_IN_A_CHUNK", 45)
    spec = SPEC._replace(observation=tf.TensorSpec([3]))
    bulk, single = (in_graph_buffer(spec, gamma=0.5, **options) for _ in range(2))
    parts = []
    for number, actions in enumerate(np.random.default_rng(0).integers(1, 14, 80)):
        steps = stack(episode(actions, 20 * number, ("terminated", "truncated")[number % 2]))
        seen = steps.observation + np.float32([0, 1, 2])
        single.add_episode(steps._replace(observation=seen))
        ends = steps.discount[:-1] == 0, steps.next_step_type[:-1] == 2
        parts.append((seen[:-1], steps.action[:-1], steps.reward[:-1], seen[1:], *ends))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only the last")
        bulk.add_transitions(*map(np.concatenate, zip(*parts, strict=True)))
    assert bulk.counts() == single.counts()
    found = (real(contents(x, num_steps=options["sequence_length"])) for x in (bulk, single))
    tf.nest.map_structure(np.testing.assert_array_equal, *found)


def test_a_tiny_capacity_does_not_split_a_log_into_tiny_calls(in_graph_buffer, monkeypatch):
    replay, seen, calls = in_graph_buffer(capacity=2), np.arange(3000), []
    flat, no = graphs.Direct.flat, np.zeros(3000, int)
    monkeypatch.setattr(graphs.Direct, "flat", lambda *a, **k: calls.append(1) or flat(*a, **k))
    with pytest.warns(RuntimeWarning, match="Only the last 2 of") as caught:
        replay.add_transitions(seen, no, no, seen + 1, no, no)
    assert [warning.filename for warning in caught if "items" in str(warning.message)] == [__file__]
    assert len(calls) < 5
    assert ids_of(replay.gather_all()).tolist() == [2998, 2999]


def test_bad_arrays_are_refused_before_anything_is_written(in_graph_buffer, monkeypatch):
    monkeypatch.setattr(transitions, "_MOST_IN_A_CHUNK", 2)
    replay, last = in_graph_buffer(capacity=5), np.arange(8) == 7
    for changes, message in [
        ({"rewards": np.ones(7)}, "same length, but observations has 8.*rewards has 7"),
        ({"rewards": np.ones((8, 2))}, r"rewards has shape \(8, 2\), but the spec needs \[N\]"),
        ({"rewards": np.where(last, np.nan, 1)}, r"rewards\[7\] has nan, not finite"),
        ({"observations": last * 1e300}, r"observations\[7\] has 1e\+300"),
        ({"observations": np.where(last, np.nan, 1)}, r"observations\[7\] has nan, not finite"),
        ({"actions": last * 0.5}, r"actions\[7\] has 0.5"),
        ({"actions": last * 2}, r"actions\[7\] has 2, outside the spec's range"),
        ({"terminated": last * 2}, r"terminated\[7\] has 2, which is not 0 or 1"),
        ({"truncated": ["False"] * 8}, "must hold numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.add_transitions(**log(**changes))
    assert replay.num_frames() == 0
    with pytest.warns(RuntimeWarning, match="Only the last 5 of these 8 items"):
        replay.add_transitions(**log())

    stacked = in_graph_buffer(SPEC._replace(observation=tf.TensorSpec([2])), frame_stack=2)
    frames = log()["observations"] + [0, 1]
    with pytest.raises(ValueError, match="not a stack of 2 frames"):
        stacked.add_transitions(
            **log(observations=frames, next_observations=frames + 1 + last[:, None])
        )
    assert stacked.num_frames() == 0


@pytest.mark.parametrize("traced", [False, True])
def test_copied_items_keep_their_masks(any_buffer, in_graph_buffer, traced):
    source, target = in_graph_buffer(**N_STEP), any_buffer(**N_STEP)
    observer = source.observer()
    for index, end in enumerate(["terminated", "truncated", "stopped", "stopped_at_terminal"]):
        for step in episode(4, 10 * index, end):
            observer(step)
    observer.close()
    items, info = contents(source)
    (tf.function(target.add_items) if traced else target.add_items)(items, info.priority)
    copied, copied_info = contents(target)
    assert not info.mask.all()
    tf.nest.map_structure(
        np.testing.assert_array_equal, (copied, copied_info.mask), (items, info.mask)
    )


@pytest.mark.parametrize("capacity", [4, 30])
def test_a_save_opens_in_another_capacity(any_buffer, tmp_path, capacity):
    options = {"prioritization": per.RankBased(1.0), "uniform_view": True, **N_STEP}
    saved, replay = any_buffer(capacity=10, **options), any_buffer(capacity=capacity, **options)
    for first in range(0, 120, 3):  # The rings go round.
        saved.add_episode(stack(episode(3, first)))
    before = contents(saved)
    saved.update_from_td_errors(before[1].key, np.arange(10.0))
    saved.rerank()
    before = tf.nest.map_structure(lambda x: x[-capacity:], contents(saved))
    saved.save(tmp_path)
    with pytest.raises(ValueError, match=r"capacity was 10.*resize=True"):
        replay.restore(tmp_path)

    replay.restore(tmp_path, resize=True)
    items, info = contents(replay)
    tf.nest.map_structure(np.testing.assert_array_equal, items, before[0])
    for name in ("key", "priority", "mask"):
        np.testing.assert_array_equal(getattr(info, name), getattr(before[1], name))
    np.testing.assert_allclose(info.probability, info.priority / info.priority.sum())
    assert sorted(ids_of(next(iter(replay.snapshot(99, 99)))[0])) == ids_of(items).tolist()
    replay.update_from_td_errors(info.key[-2:-1], [99.0])
    replay.rerank()
    assert (1 / priorities(replay))[-3:].round().tolist() == [3, 1, 2]
    replay.add_episode(stack(episode(25, 120)))
    assert ids_of(contents(replay)[0]).tolist() == list(range(145 - capacity, 145))


def test_resizing_allows_no_other_change(in_graph_buffer, tmp_path):
    in_graph_buffer(capacity=10).save(tmp_path)
    with pytest.raises(ValueError, match=r"settings: alpha was 0\.6 and is now 1\.0\. "):
        in_graph_buffer(prioritization=per.Proportional(1.0)).restore(tmp_path, resize=True)


def test_strings_come_back_byte_for_byte(any_buffer, tmp_path):
    spec = {"id": tf.TensorSpec([], tf.int64), "text": tf.TensorSpec([2], tf.string)}
    replay = any_buffer(spec, max_string_bytes=6, uniform_view=True)
    texts = [[b"", "grün".encode()], [b"\x00\xff\x00", b"sixsix"], [b"a", b"b"]]
    replay.add_items({"id": np.int64([0]), "text": [["", "grün"]]})
    replay.add_items({"id": np.int64([1]), "text": tf.constant(texts[1:2])})
    traced = tf.function(replay.add_items)
    traced({"id": np.int64([2]), "text": tf.constant(texts[2:])})
    for add, error in ((replay.add_items, ValueError), (traced, tf.errors.InvalidArgumentError)):
        with pytest.raises(error, match=r"more than 6 bytes.*max_string_bytes"):
            add({"id": np.int64([3]), "text": tf.constant([["", "grüüün"]])})
    replay.save(tmp_path)
    replay.restore(tmp_path)
    assert contents(replay)[0]["text"].tolist() == texts
    readers = replay.snapshot(9), replay.as_dataset().take(9), replay.as_uniform_dataset().take(2)
    for items, _ in (element for reader in readers for element in reader):
        assert items["text"].numpy().tolist() == texts[items["id"]]


def test_alpha_follows_its_schedule_also_after_a_restore(in_graph_buffer, tmp_path):
    def make(**options):
        scheme = per.Proportional(per.LinearSchedule(1.0, 0.0, 4))
        return in_graph_buffer(ITEM_SPEC, prioritization=scheme, **options)

    def check(replay, alpha):
        items, info = draw(replay)
        masses = np.array([1.0, 16.0]) ** alpha
        np.testing.assert_allclose(info.probability, (masses / masses.sum())[items["id"]])

    replay, larger = make(), make(capacity=200)
    add_ids(replay, [0, 1], [1, 16])
    check(replay, 1)
    check(replay, 0.75)
    replay.save(tmp_path)
    larger.restore(tmp_path, resize=True)
    assert larger.stats()["alpha"] == 0.5
    for alpha in (0.5, 0.25, 0, 0):
        check(larger, alpha)


def test_reverb_refuses_a_schedule_for_alpha_with_the_reason(reverb_buffer):
    scheme = per.RankBased(per.LinearSchedule(0.5, 0.0, 100))
    for options in ({}, {"server_address": reverb_buffer().server_address}):
        with pytest.raises(ValueError, match="exponent is fixed"):
            reverb_buffer(prioritization=scheme, **options)
