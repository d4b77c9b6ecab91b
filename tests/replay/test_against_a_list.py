"""Drives both buffers with random operations, and compares them with a naive list."""

import contextlib
import copy
import dataclasses
import shutil
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import per_tfagents as per
from tests.episodes import FIRST, LAST, SPEC, contents, episode, stack

GAMMA, CAPACITY = 0.5, 12
ENDS = ["terminated", "truncated", "stopped", "stopped_at_terminal"]


@dataclasses.dataclass
class Item:
    steps: object
    mask: list
    priority: float
    error: float | None = None


def naive_windows(steps, length, stride):
    """Each window of an episode, with its mask and the index of its first action."""
    ends_early = steps[-1].step_type != LAST and steps[-1].discount == 0
    if length == 1:
        return [(stack([s]), [True], i) for i, s in enumerate(steps) if s.step_type != LAST]
    known = [*steps, None] if ends_early else steps  # None is a boundary that needs no observation.
    padding = steps[-1]._replace(
        step_type=np.int32(LAST),
        next_step_type=np.int32(FIRST),
        reward=np.float32(0),
        discount=np.float32(1 / GAMMA),
    )
    windows = []
    for start in range(0, len(known) - 1, stride):
        real = known[start : start + length]
        whole = len(real) == length and real[-1] is not None
        rows = real if whole else real[:-1] + [padding] * (length - len(real) + 1)
        windows.append((stack(rows), [t < len(real) for t in range(length)], start))
    return windows


class Machine(RuleBasedStateMachine):
    """The list holds the items oldest first, and an item's first observation identifies it."""

    def __init__(self, replay, stride, frames, totals):
        super().__init__()
        self.replay, self.stride, self.frames, self.totals = replay, stride, frames, totals
        self.length = replay.sequence_length
        self.ranked = isinstance(replay.prioritization, per.RankBased)
        replay.clear()
        self.observer = replay.observer()
        self.folder = tempfile.mkdtemp()
        self.items, self.insert_priority, self.sorted_errors = [], 1.0, []
        self.saved, self.keys, self.next_id, self.until_sort = None, {}, 0, 1

    def teardown(self):
        if self.ranked and self.items:  # Hypothesis may have left these rules out.
            self.update_from_td_errors([(0, 0.5), (1, 3), (2, -2)])
            self.rerank()
            self.the_buffer_equals_the_list()
        self.observer.close()
        shutil.rmtree(self.folder)

    def new_episode(self, actions, end):
        self.next_id += 20
        frames = self.next_id + np.arange(1 - self.frames, 20, dtype="f")[:, None] + [0, 0.5, 0.25]
        return [
            step._replace(observation=frames[t : t + self.frames].astype("f"))
            for t, step in enumerate(episode(actions, 0, end))
        ]

    @staticmethod
    def id_of(steps):
        return np.asarray(steps.observation)[..., 0, -1, 0]

    def append(self, windows, priorities=None):
        given = [] if priorities is None else [priorities[start] for _, _, start in windows]
        self.insert_priority = max([self.insert_priority, *given])
        for (steps, mask, _), priority in zip(
            windows, given or [self.insert_priority] * len(windows), strict=True
        ):
            self.items.append(Item(steps, mask, priority))
        self.totals["evicted"] += max(len(self.items) - CAPACITY, 0)
        self.items = self.items[-CAPACITY:]

    @rule(actions=st.integers(1, 7), end=st.sampled_from(ENDS), batching=st.booleans())
    def observe(self, actions, end, batching):
        steps = self.new_episode(actions, end)
        with self.observer.batching() if batching else contextlib.nullcontext():
            for step in steps:
                self.observer(step)
        self.observer.reset()
        self.append(naive_windows(steps, self.length, self.stride))

    @rule(actions=st.integers(1, 7), end=st.sampled_from(ENDS))
    def add_batch(self, actions, end):
        steps, after = self.new_episode(actions, end), self.new_episode(1, "truncated")
        for step in steps + after:  # The second episode ends the first if that broke off.
            self.replay.add_batch(stack([step]))
        for each in (steps, after):
            self.append(naive_windows(each, self.length, self.stride))

    @rule(actions=st.integers(1, 7), end=st.sampled_from(ENDS[:2] + ENDS[3:]), given=st.booleans())
    def add_episode(self, actions, end, given):
        steps = self.new_episode(actions, end)
        priorities = 0.5 + np.arange(actions) % 3 if given else None
        self.replay.add_episode(stack(steps), priorities)
        self.append(naive_windows(steps, self.length, self.stride), priorities)

    @precondition(lambda self: self.frames == 1)
    @rule(count=st.integers(1, CAPACITY + 2))
    def add_items(self, count):
        items = [stack(self.new_episode(9, "truncated")[: self.length]) for _ in range(count)]
        batch = stack(items)
        if self.length == 1:
            batch = tf.nest.map_structure(lambda x: x[:, 0], batch)
        priorities = np.linspace(0.25, 4, count)
        self.replay.add_items(batch, priorities)
        self.append([(item, [True] * self.length, i) for i, item in enumerate(items)], priorities)

    def update(self, method, picks, to_priority):
        """Picks among all keys ever seen, so that some are repeated and some are evicted."""
        ids = list(self.keys)[-2 * CAPACITY :]
        picks = [(ids[-1 - index % len(ids)], value) for index, value in picks]
        method(np.array([self.keys[i] for i, _ in picks], np.uint64), [v for _, v in picks])
        held = {float(self.id_of(item.steps)): item for item in self.items}
        on_reverb = isinstance(self.replay, per.PrioritizedReverbReplayBuffer)
        for item_id, value in picks:
            item = held.get(item_id) or Item(None, [], 0)
            if np.isfinite(value):
                item.priority = to_priority(item, value)
                if item_id in held or on_reverb:  # Reverb does not say which keys are gone.
                    self.insert_priority = max(self.insert_priority, item.priority)

    @precondition(lambda self: self.keys)
    @rule(
        picks=st.lists(
            st.tuples(st.integers(0, 99), st.sampled_from([-7, -2, 0.5, 2, 3, np.nan])),
            min_size=1,
            max_size=8,
        )
    )
    def update_from_td_errors(self, picks):
        def to_priority(item, error):
            item.error = abs(error)
            rank = 1 + sum(other > item.error for other in self.sorted_errors)
            return 1 / rank if self.ranked else item.error + 0.01

        self.update(self.replay.update_from_td_errors, picks, to_priority)
        self.until_sort -= 1
        if self.ranked and not self.until_sort:
            self.sort()

    @precondition(lambda self: self.keys)
    @rule(picks=st.lists(st.tuples(st.integers(0, 99), st.floats(0.2, 9)), min_size=1, max_size=8))
    def update_priorities(self, picks):
        self.update(self.replay.update_priorities, picks, lambda _, priority: priority)

    @precondition(lambda self: self.ranked and any(item.error for item in self.items))
    @rule()
    def rerank(self):
        self.replay.rerank()
        self.sort()

    def sort(self):
        known = sorted((item for item in self.items if item.error), key=lambda item: -item.error)
        for rank, item in enumerate(known, 1):
            item.priority = 1 / rank
        self.until_sort = len(known) if len(known) > 1.5 * len(self.sorted_errors) else np.inf
        self.sorted_errors = [item.error for item in known]
        self.totals["reranked"] += 1

    @precondition(lambda self: len(self.items) == CAPACITY)
    @rule()
    def clear(self):
        self.replay.clear()
        self.items, self.insert_priority, self.sorted_errors, self.keys = [], 1.0, [], {}
        self.until_sort = 1

    def state(self):
        return copy.deepcopy((self.items, self.insert_priority, self.sorted_errors, self.keys))

    @precondition(lambda self: self.items and self.saved is None)
    @rule()
    def save(self):
        self.replay.save(self.folder)
        self.saved = self.state(), self.until_sort

    @precondition(lambda self: self.saved is not None)
    @rule()
    def restore(self):
        self.replay.restore(self.folder)
        state, self.until_sort = self.saved
        self.items, self.insert_priority, self.sorted_errors, self.keys = state
        self.saved = None
        self.totals["restored"] += 1

    @invariant()
    def the_buffer_equals_the_list(self):
        stats = self.replay.stats()
        assert stats["size"] == len(self.items)
        assert stats["insert_priority"] == pytest.approx(self.insert_priority)
        if not self.items:
            return
        experience, info = contents(self.replay, self.id_of, self.length)
        expected = stack([item.steps for item in self.items])
        tf.nest.map_structure(np.testing.assert_array_equal, experience, expected)
        assert info.mask.tolist() == [item.mask for item in self.items]
        priorities = np.array([item.priority for item in self.items])
        np.testing.assert_allclose(info.priority, priorities)
        masses = priorities**self.replay.prioritization.alpha
        np.testing.assert_allclose(info.probability, masses / masses.sum())
        self.keys |= dict(zip(self.id_of(experience).tolist(), info.key, strict=True))


@pytest.mark.parametrize("case", range(3))
def test_random_operations(any_buffer, case):
    """XLA compiles for each format, so a case draws one format and runs many operations on it."""
    random = np.random.default_rng(case + 10)
    length = int(random.integers(1, 6))
    stride = int(random.integers(1, length + 1))
    frames = 1 if case == 0 else int(random.choice([2, 4, 5]))
    replay = any_buffer(
        SPEC._replace(observation=tf.TensorSpec([frames, 3])),
        capacity=CAPACITY,
        sequence_length=length,
        stride=stride,
        frame_stack=frames,
        gamma=GAMMA,
        prioritization=per.RankBased(rerank_period=10**6) if case % 2 else per.Proportional(),
    )
    totals = dict.fromkeys(["evicted", "restored", "reranked"], 0)
    run_state_machine_as_test(
        seed(case)(lambda: Machine(replay, stride, frames, totals)),
        settings=settings(
            max_examples=3,
            stateful_step_count=25,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert totals["evicted"] and totals["restored"] and (totals["reranked"] or not case % 2), totals
