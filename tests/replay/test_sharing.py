"""Equal in-graph buffers run the same programs, each on its own variables."""

import gc
import weakref

import numpy as np
import tensorflow as tf

import per_tfagents as per
from tests.episodes import ITEM_SPEC, SPEC, add_ids, episode, priorities, stack


def use(replay, first):
    """Writes, draws and updates in every way that compiles a program, but for a traced one."""
    observer = replay.observer()
    for step in episode(2, first):
        replay.add_batch(stack([step]))
    for step in episode(3, first + 10):
        observer(step)
        experience, info = replay.get_next(4)
        replay.update_from_td_errors(info.key, experience.reward[:, 0])
    replay.rerank()
    return replay.gather_all().observation[:, 0, 0].numpy().tolist()


def test_an_equal_buffer_traces_nothing_and_keeps_its_own_state(in_graph_buffer, monkeypatch):
    def make(seed):
        counter = tf.Variable(seed, dtype=tf.int64)
        beta = per.LinearSchedule(0, 1, 4, counter)
        return in_graph_buffer(prioritization=per.RankBased(), beta=beta, seed=seed)

    first = make(1)
    assert use(first, 0) == [0, 1, 10, 11, 12]
    before, traced, function = first.stats(), [], tf.function

    def counting(body, **options):
        traced.append(options.get("jit_compile"))
        return function(body, **options)

    monkeypatch.setattr(tf, "function", counting)
    second = make(4)
    assert use(second, 50) == [50, 51, 60, 61, 62]
    assert not any(traced)
    assert first.stats() == before
    for replay, beta in ((first, 0.25), (second, 1)):
        info = replay.get_next(4)[1]
        expected = (info.probability / np.min(info.probability)) ** -beta
        np.testing.assert_allclose(info.weight, expected, rtol=1e-5)


def test_buffers_that_differ_in_a_setting_share_no_result(in_graph_buffer):
    class Plus(per.Proportional):
        """Its attributes do not show what it does."""

        def priorities(self, errors):
            return errors + offset

    for offset, scheme in [(1, per.Proportional), (2, per.Proportional), (3, Plus), (4, Plus)]:
        epsilon = offset if scheme is per.Proportional else 0
        replay = in_graph_buffer(ITEM_SPEC, prioritization=scheme(epsilon=epsilon))
        add_ids(replay, [0])
        replay.update_from_td_errors(np.uint64([0]), [1.0])
        assert priorities(replay).tolist() == [1 + offset]
    for gamma in (0.5, 0.25):
        replay = in_graph_buffer(sequence_length=3, gamma=gamma)
        replay.add_episode(stack(episode(1)))
        assert replay.get_next()[0].discount[-1] == 1 / gamma


def test_shared_programs_do_not_keep_the_buffer_that_traced_them():
    replay = per.PrioritizedTFReplayBuffer(SPEC, capacity=17)
    replay.add_episode(stack(episode(2)))
    replay.get_next(4)
    handles = [weakref.ref(variable.handle) for variable in replay.variables]
    del replay
    gc.collect()
    assert not any(handle() is not None for handle in handles)
