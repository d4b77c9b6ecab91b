import contextlib
import functools
import json
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.utils import common

import per_tfagents as per
from per_tfagents._util import archive, formats
from tests.episodes import ITEM_SPEC, add_ids, contents, episode, priorities, stack

THING = formats.Format("thing")


def test_a_new_buffer_takes_on_items_priorities_ranks_and_beta(any_buffer, tmp_path):
    options = {"prioritization": per.RankBased(), "beta": per.LinearSchedule(0, 1, 100)}
    replay = any_buffer(ITEM_SPEC, **options)
    add_ids(replay, range(4), [1, 1, 1, 6])
    keys = contents(replay)[1].key
    replay.update_from_td_errors(keys[:3], [1.0, 3.0, 2.0])
    replay.rerank()
    (tmp_path / "notes.txt").write_text("mine")
    replay.save(tmp_path)
    restored = any_buffer(ITEM_SPEC, **options)
    restored.restore(tmp_path)
    assert restored.stats() == replay.stats()
    np.testing.assert_allclose(priorities(restored), [1 / 3, 1, 1 / 2, 6])
    restored.update_from_td_errors(keys[3:], [2.5])
    assert priorities(restored)[3] == 1 / 2
    restored.rerank()
    np.testing.assert_allclose(1 / priorities(restored), [4, 1, 3, 2])
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_datasets_observers_and_traced_functions_outlive_a_restore(any_buffer, tmp_path):
    replay = any_buffer()
    replay.add_episode(stack(episode(2)))
    replay.save(tmp_path)
    observer, update = replay.observer(), tf.function(replay.update_priorities)
    for step in episode(30, 100, "stopped"):
        observer(step)
    batches = iter(replay.as_dataset(16, 2))
    update(next(batches)[1].key, tf.fill([16], 2.0))
    replay.restore(tmp_path)
    experience, info = next(batches)
    assert np.max(experience.observation) <= 2
    update(info.key, tf.fill([16], 3.0))
    for step in episode(1, 10):
        observer(step)
    experience, info = contents(replay)
    assert experience.observation[:, 0, 0].tolist() == [0, 1, 10]
    assert info.priority[2] == 3


def test_a_restore_discards_the_steps_that_wait_in_an_observer(any_buffer, tmp_path):
    replay, steps = any_buffer(), episode(4)
    replay.save(tmp_path)
    observer = replay.observer()
    for step in steps[:2]:
        observer(step)
    replay.restore(tmp_path)
    for step in steps[2:]:
        observer(step)
    assert contents(replay)[0].observation[..., 0].tolist() == [[2, 3], [3, 4]]


def test_a_key_from_before_a_restore_names_its_own_item_or_none(any_buffer, tmp_path):
    replay = any_buffer(ITEM_SPEC)
    add_ids(replay, [0])
    checkpoint = tf.train.Checkpoint(replay=replay)
    restores = [lambda: replay.restore(tmp_path)] * 2
    if isinstance(replay, per.PrioritizedTFReplayBuffer):
        restores.append(functools.partial(checkpoint.read, checkpoint.write(str(tmp_path / "tf"))))
    replay.save(tmp_path)
    add_ids(replay, [1])
    for restore in restores:
        keys = contents(replay)[1].key
        restore()
        add_ids(replay, [2])
        replay.update_priorities(keys, [3.0, 9.0])
        assert priorities(replay).tolist() == [3, 1]


def test_other_settings_are_reported_and_nothing_is_lost(any_buffer, tmp_path):
    any_buffer(ITEM_SPEC).save(tmp_path)
    other = any_buffer(
        {"id": tf.TensorSpec([], tf.int32)}, capacity=50, prioritization=per.Proportional(0.5)
    )
    other.add_items({"id": np.int32([1])})
    with pytest.raises(ValueError, match=r"alpha was 0.6.*capacity was 100.*field id was 'int64"):
        other.restore(tmp_path)
    with pytest.raises(FileNotFoundError, match="no saved replay"):
        other.restore(tmp_path / "nothing")
    assert other.num_frames() == 1


def test_a_damaged_save_falls_back_to_the_one_before(any_buffer, tmp_path, caplog):
    replay = any_buffer(ITEM_SPEC)
    for index in range(3):
        add_ids(replay, [index])
        replay.save(tmp_path)
    older, newer = sorted(tmp_path.iterdir())
    largest = max(
        (p for p in newer.rglob("*") if p.name != "manifest.json"),
        key=lambda p: p.is_file() * p.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:-1])
    replay.restore(tmp_path)
    assert replay.num_frames() == 2
    assert f"{newer} is damaged" in caplog.text
    (older / "manifest.json").write_text("{")
    with pytest.raises(ValueError, match="Every saved replay"):
        replay.restore(tmp_path)
    assert replay.num_frames() == 2


@pytest.mark.parametrize("name", ["run[1]", "any*thing?", "back\\slash", "ü 100%", "\udcff"])
def test_any_path_that_the_system_allows(any_buffer, tmp_path, name):
    replay = any_buffer(ITEM_SPEC)
    add_ids(replay, [1, 2])
    replay.save(tmp_path / name)
    add_ids(replay, [3])
    replay.restore(tmp_path / name)
    assert replay.num_frames() == 2


@contextlib.contextmanager
def files_limited_to(size):
    """A write past `size` fails, as it would on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_disk_that_fills_at_any_point_fails_the_save_and_keeps_the_others(any_buffer, tmp_path):
    replay = any_buffer(tf.TensorSpec([1000], tf.uint8), capacity=500)
    replay.add_items(np.random.default_rng(0).integers(0, 256, (500, 1000), np.uint8))
    replay.save(tmp_path)
    replay.save(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    largest = max(path.stat().st_size for path in before)
    for limit in (largest // 2, largest - 3000):  # The second fails only in the last write.
        with pytest.raises(OSError), files_limited_to(limit):
            replay.save(tmp_path)
        assert sorted(tmp_path.rglob("*")) == before
    replay.restore(tmp_path)
    assert replay.num_frames() == 500


def test_an_incomplete_reverb_save_of_version_1_is_refused_with_nothing_lost(
    reverb_buffer, tmp_path
):
    replay = reverb_buffer(ITEM_SPEC)
    add_ids(replay, [1])
    saves = archive.Archive(tmp_path, formats.Format("replay"))
    with saves.write(replay.settings()) as folder:
        replay.write_state(folder)
        (folder / "tables/items.tfrecord").write_bytes(b"")
    with pytest.raises(ValueError, match=r"items\.tfrecord is cut short"):
        replay.restore(tmp_path)
    assert replay.num_frames() == 1


def test_stored_padding_is_served_for_the_readers_gamma(reverb_buffer, tmp_path):
    options = {"sequence_length": 4, "layout": "columns"}
    replay = reverb_buffer(gamma=0.25, **options)
    replay.add_episode(stack(episode(3, end="truncated")))
    replay.save(tmp_path)
    restored = reverb_buffer(gamma=0.5, **options)
    restored.restore(tmp_path)
    remote = reverb_buffer(gamma=0.5, server_address=replay.server_address, **options)
    for reader in (restored, remote):
        assert contents(reader)[0].discount.tolist() == [[1, 1, 1, 1], [1, 1, 2, 2], [1, 2, 2, 2]]


def test_a_stock_checkpointer_keeps_a_reverb_buffers_items(reverb_buffer, tmp_path):
    replay, restored = reverb_buffer(), reverb_buffer()
    replay.add_episode(stack(episode(3)))
    replay.update_from_td_errors(contents(replay)[1].key, [1.0, 3.0, 2.0])
    common.Checkpointer(str(tmp_path), replay=replay).save(1)
    common.Checkpointer(str(tmp_path), replay=restored).initialize_or_restore().assert_consumed()
    np.testing.assert_allclose(contents(restored)[1].priority, [1.01, 3.01, 2.01], rtol=1e-6)

    remote = reverb_buffer(server_address=replay.server_address)
    saved = tf.train.Checkpoint(replay=remote).write(str(tmp_path / "remote"))
    assert replay.save_requested()
    tf.train.Checkpoint(replay=remote).read(saved).assert_consumed()


def test_a_released_tf_checkpoint_of_a_reverb_buffer_has_no_items_and_loads(reverb_buffer):
    replay = reverb_buffer()
    saved = Path(__file__).parents[1] / "fixtures/version_2/tf_checkpoint_reverb/saved"
    tf.train.Checkpoint(replay=replay).read(str(saved)).assert_consumed()
    assert (replay.stats()["insert_priority"], replay.num_frames()) == (7, 0)


def write(saves, text):
    with saves.write({"text": text}) as path:
        (path / "data").write_text(text)


def test_a_failed_write_keeps_the_last_save_and_pruning_keeps_foreign_files(tmp_path):
    saves = archive.Archive(tmp_path, THING)
    write(saves, "first")
    (saves.newest().path / "mine.txt").write_text("mine")
    with pytest.raises(OSError, match="No space"), saves.write({}) as path:
        (path / "data").symlink_to("/dev/full")
        (path / "data").write_text("second")
    assert saves.newest().meta == {"text": "first"}
    assert len(list(tmp_path.iterdir())) == 1
    write(saves, "second")
    write(saves, "third")
    assert [path.name for path in (tmp_path / "thing-00000001").iterdir()] == ["mine.txt"]


def test_pruning_never_counts_a_damaged_save_as_the_fallback(tmp_path):
    saves = archive.Archive(tmp_path, THING)
    write(saves, "good")
    write(saves, "bad")
    (tmp_path / "thing-00000002/data").write_text("bug")
    assert saves.newest().meta == {"text": "good"}
    write(archive.Archive(tmp_path, THING), "new")  # As another process would, which read nothing.
    assert (tmp_path / "thing-00000001/data").exists()
    write(saves, "newer")
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["3", "4"]


def test_an_old_save_passes_through_each_later_migration(tmp_path):
    def append(suffix):
        return lambda save: formats.Save(save.path, {"text": save.meta["text"] + suffix}, 0)

    later = formats.Format("thing", (append(" to 2"), append(" to 3")))
    for version, text in ((1, "saved to 2 to 3"), (2, "saved to 3"), (3, "saved")):
        write(
            archive.Archive(tmp_path, formats.Format("thing", later.migrations[: version - 1])),
            "saved",
        )
        save = archive.Archive(tmp_path, later).newest()
        assert (save.meta, save.version) == ({"text": text}, version)


def test_a_later_format_is_refused(tmp_path):
    write(archive.Archive(tmp_path, formats.Format("thing", (lambda save: save,))), "future")
    assert json.loads((tmp_path / "thing-00000001/manifest.json").read_text())["version"] == 2
    with pytest.raises(RuntimeError, match="Upgrade"):
        archive.Archive(tmp_path, THING).newest()
