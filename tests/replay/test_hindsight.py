"""Relabelled items, against values worked out by hand.

The task is a walk along a line. The achieved goal is the position, and reaching the goal pays 1.
"""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories import trajectory

import per_tfagents as per
from tests.episodes import FIRST, LAST, MID, SPEC, assert_frequencies, contents, episode, stack

KEYS = ("achieved_goal", "desired_goal", "observation")
GOAL_SPEC = SPEC._replace(observation=dict.fromkeys(KEYS, tf.TensorSpec([1])))
GAMMA, FAR = 0.5, 99


def reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def walk(positions, goal=FAR, end="truncated"):
    steps = episode(len(positions) - 1, end=end)
    rewards = [position == goal for position in positions[1:]] + [0]
    return [
        step._replace(
            observation=dict(zip(KEYS, np.float32([[at], [goal], [t]]), strict=True)),
            reward=np.float32(reward),
        )
        for t, (step, at, reward) in enumerate(zip(steps, positions, rewards, strict=False))
    ]


def ids(experience):
    return experience.observation["observation"][:, 0, 0]


def relabelled(replay, own_goal=FAR):
    """Returns the items with another goal than the episode's own, by the time of their action."""
    sample = contents(replay, ids)
    chosen = sample[0].observation["desired_goal"][:, 0, 0] != own_goal
    return tf.nest.map_structure(lambda x: x[chosen], sample)


def observe(replay, steps, compute_reward=reached, **options):
    observer = replay.observer(hindsight=per.Hindsight(compute_reward, seed=0, **options))
    for step in steps:
        observer(step)
    observer.close()


def targets(experience, value):
    """The stock n-step target, if every state is worth `value`."""
    _, _, end = trajectory.to_n_step_transition(
        tf.nest.map_structure(tf.constant, experience), GAMMA
    )
    return (end.reward + GAMMA * end.discount * value).numpy().tolist()


def test_rewards_discounts_and_three_step_targets(any_buffer):
    options = {"sequence_length": 4, "gamma": GAMMA, "capacity": 10}
    replay = any_buffer(GOAL_SPEC, **options)
    # The final position, 2, is first reached by the second action.
    steps = walk([0, 1, 2, 3, 2])
    observe(replay, steps, strategy="final", goals=1, compute_terminated=reached)
    items, info = relabelled(replay)
    assert (items.observation["desired_goal"] == 2).all()
    assert items.observation["achieved_goal"][..., 0].tolist() == [
        [0, 1, 2, 2],
        [1, 2, 2, 2],
        [2, 3, 2, 2],
        [3, 2, 2, 2],
    ]
    assert info.mask.sum(1).tolist() == [3, 2, 3, 2]
    assert items.reward[0].tolist() == [0, 1, 0, 0]
    assert items.discount[0].tolist() == [1, 0, 2, 2]
    assert items.step_type[0].tolist() == [FIRST, MID, LAST, LAST]
    assert items.next_step_type[0].tolist() == [MID, LAST, FIRST, FIRST]
    assert targets(items, 16) == [0.5, 1, 0.5, 1]

    # If no goal ends an episode, it goes on, and the truncation at its end bootstraps.
    replay.clear()
    observe(replay, steps, strategy="final", goals=1)
    assert targets(relabelled(replay)[0], 16) == [0.5 + 2, 1 + 0.25 + 2, 0.5 + 4, 1 + 8]


def test_an_end_stays_terminal_only_if_its_own_goal_was_not_the_cause(any_buffer):
    replay = any_buffer(GOAL_SPEC)

    def last_discounts(goal, end, **options):
        replay.clear()
        observe(replay, walk([0, 1, 2], goal, end), strategy="episode", goals=20, **options)
        items, _ = relabelled(replay, goal)
        misses = (ids(items) == 1) & (items.observation["desired_goal"][:, 0, 0] == 1)
        return set(items.discount[misses, 0])

    assert last_discounts(2, "terminated", compute_terminated=reached) == {1}
    assert last_discounts(FAR, "terminated", compute_terminated=reached) == {0}
    assert last_discounts(FAR, "truncated", compute_terminated=reached) == {1}
    assert last_discounts(FAR, "terminated") == {0}
    one_at_a_time = lambda *goals: bool(np.all(reached(*goals)))  # noqa: E731
    assert last_discounts(2, "terminated", compute_terminated=one_at_a_time) == {1}
    items, _ = relabelled(replay, 2)
    assert set(items.discount[ids(items) == 0, 0]) == {0}


@pytest.mark.parametrize(
    ("strategy", "first_goal"), [("future", [1, 2, 3]), ("episode", [1, 1, 1]), ("final", [3] * 3)]
)
def test_each_strategy_chooses_its_goals_uniformly(in_graph_buffer, strategy, first_goal):
    replay = in_graph_buffer(GOAL_SPEC, capacity=2000)
    observe(replay, walk([0, 1, 2, 3]), strategy=strategy, goals=500)
    items = tf.nest.map_structure(np.asarray, replay.gather_all())
    goals = items.observation["desired_goal"][:, 0, 0].astype(int)
    for action, first in enumerate(first_goal):
        own = goals[(ids(items) == action) & (goals != FAR)]
        assert (len(own), own.min(), own.max()) == (500, first, 3)
        assert first == 3 or assert_frequencies(own - first, np.ones(4 - first)) is None


def test_batched_environments_broken_episodes_and_priorities_of_their_own(any_buffer):
    replay = any_buffer(GOAL_SPEC)
    observer = replay.observer(
        2,
        hindsight=per.Hindsight(reached, strategy="final", goals=1),
        td_error_fn=lambda items: items.reward[:, 0] * 7,
    )
    first = walk([0, 1, 2]) + walk([10, 11, 12], end="stopped")
    second = walk([20, 21, 22, 23], end="stopped") + walk([30, 31])
    for pair in zip(first, second, strict=True):
        observer(stack(pair))
    observer.close()
    items, info = relabelled(replay)
    found = items.observation["achieved_goal"][:, 0, 0], items.observation["desired_goal"][:, 0, 0]
    assert sorted(zip(*found, info.priority.round(2), strict=True)) == [
        (0, 2, 0.01),
        (1, 2, 7.01),
        (10, 11, 7.01),
        (20, 22, 0.01),
        (21, 22, 7.01),
        (30, 31, 7.01),
    ]


def test_frame_stacks_and_a_stride(in_graph_buffer):
    frames = np.arange(-1, 6, dtype="f")[:, None, None] * np.ones((3, 3), "f")
    steps = [
        step._replace(observation=step.observation | {"camera": frames[t : t + 2]})
        for t, step in enumerate(walk([0, 1, 2, 3, 4]))
    ]
    spec = GOAL_SPEC.observation | {"camera": tf.TensorSpec([2, 3, 3])}
    options = {"frame_stack": 2, "stride": 2, "sequence_length": 3, "gamma": GAMMA}
    replay = in_graph_buffer(SPEC._replace(observation=spec), **options)
    observe(replay, steps, strategy="final", goals=1)
    cameras = relabelled(replay)[0].observation["camera"][..., 0, 0]
    assert cameras.tolist() == [[[-1, 0], [0, 1], [1, 2]], [[1, 2], [2, 3], [3, 4]]]


def test_mistakes_are_refused_or_named(in_graph_buffer):
    replay = in_graph_buffer(GOAL_SPEC)
    for buffer, function, message in [
        (in_graph_buffer(), reached, "keys 'achieved_goal' and 'desired_goal'"),
        (replay, None, "needs compute_reward"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.observer(hindsight=per.Hindsight(function))
    with pytest.raises(ValueError, match="strategy must be one of"):
        per.Hindsight(strategy="random")


def test_relabelled_items_fill_the_capacity(in_graph_buffer):
    replay = in_graph_buffer(GOAL_SPEC, capacity=400, sequence_length=4, gamma=GAMMA)
    for _ in range(10):
        observe(replay, walk(range(11)))
    assert replay.num_frames() == 400


def paid(steps, pay):
    """Returns the steps with what `pay` gives for each action's distance to its goal."""
    gaps = [abs(x.observation["achieved_goal"] - x.observation["desired_goal"]) for x in steps[1:]]
    rewards = [np.float32(pay(gap.item())) for gap in gaps] + [np.float32(0)]
    return [step._replace(reward=reward) for step, reward in zip(steps, rewards, strict=True)]


def nearness(achieved, desired, info):
    return -np.abs(achieved - desired).sum(-1)


def test_functions_that_do_not_give_the_real_steps_are_refused(in_graph_buffer):
    replay = in_graph_buffer(GOAL_SPEC)
    one_differs = walk(range(30))
    one_differs[7] = one_differs[7]._replace(reward=np.float32(0.1))
    for steps, options, message in [
        (one_differs, {}, "gives 0 for a real step whose reward was 0.1. If a wrapper"),
        (walk([0, 1, 2], 2, "terminated"), {}, "no compute_terminated says so"),
        (walk([0, 1, 2], 1), {"compute_terminated": reached}, "did not terminate"),
        (walk([0, 1]), {"compute_reward": lambda a, d, _: [a, d]}, "must return one number"),
        (walk([0, 1]), {"compute_reward": lambda a, d, info: info["x"]}, "KeyError.*no info"),
    ]:
        replay.clear()
        observer = replay.observer(hindsight=per.Hindsight(**{"compute_reward": reached} | options))
        for attempt in (steps, walk([0, 1])):  # An episode that would fit does not lift it.
            with pytest.raises(ValueError, match=message):
                list(map(observer, attempt))
        observer.close()
        assert replay.num_frames() == len(steps) - 1


def test_an_end_at_the_goal_is_told_from_other_ends_under_a_dense_reward(in_graph_buffer):
    replay = in_graph_buffer(GOAL_SPEC)
    arrives = paid(walk([0, 1, 2], 2.5, "terminated"), lambda gap: -gap)
    passes = paid(walk([0, 2, 4], 2.5), lambda gap: -gap)
    observe(replay, passes + arrives * 5, nearness)
    with pytest.raises(ValueError, match="no compute_terminated says so"):
        observe(replay, arrives * 5, nearness)


def test_rounding_at_a_threshold_and_a_goal_that_moves_are_no_mismatch(in_graph_buffer):
    def within(achieved, desired, info):
        return np.abs(achieved - desired).sum(-1) < 0.25

    replay = in_graph_buffer(GOAL_SPEC)
    steps = walk([0, 1, 1.25 - 1e-9], 1.5 - 1e-8, "terminated")  # As float32, it is 0.25 away.
    observe(replay, paid(steps, lambda gap: gap <= 0.25), within, compute_terminated=within)
    moved = walk([0, 1], 5)[:1] + walk([0, 1, 2], 1)[1:]  # It pays for the goal that is shown next.
    observe(replay, [moved[0]._replace(reward=np.float32(1)), *moved[1:]])
    assert replay.num_frames() == 20


@pytest.mark.parametrize(
    "function",
    [
        lambda a, d, _: reached(a, d, _) * (1 + (a.ndim > 1)),  # No real step shows this.
        lambda a, d, _: bool(a[0] == d[0]),
        lambda a, d, _: (a == d).all(axis=1),
    ],
    ids=["wrong on batches", "only rows", "only batches"],
)
def test_a_function_is_called_in_the_way_that_works(in_graph_buffer, function):
    replay = in_graph_buffer(GOAL_SPEC, capacity=2000)
    # The last episode comes after the rows for which both ways are compared.
    observe(replay, walk(range(51)) + walk(range(5)), function, goals=100)
    items = tf.nest.map_structure(np.asarray, replay.gather_all())
    goals = items.observation["achieved_goal"][:, 1], items.observation["desired_goal"][:, 0]
    assert items.reward[:, 0].tolist() == reached(*goals, {}).tolist()


def test_batches_are_trusted_until_a_real_step_differs(in_graph_buffer):
    ranks = []

    def function(achieved, desired, info):
        ranks.append(achieved.ndim)
        return reached(achieved, desired, info) + (achieved.ndim > 1) * (achieved[..., 0] > 50)

    replay = in_graph_buffer(GOAL_SPEC, capacity=10)
    observer = replay.observer(hindsight=per.Hindsight(function, goals=1000))
    for positions, expected in [(range(7), {1, 2}), ([0, 1], {2}), ([60, 61, 62], {1, 2})]:
        ranks.clear()
        list(map(observer, walk(positions)))
        assert set(ranks) == expected
    assert np.max(replay.gather_all().reward) == 1


@pytest.mark.parametrize("how", ["clear", "restore"])
def test_no_step_from_before_a_clear_or_a_restore_is_relabelled(any_buffer, tmp_path, how):
    replay = any_buffer(GOAL_SPEC)
    replay.save(tmp_path)
    observer = replay.observer(hindsight=per.Hindsight(reached, strategy="final", goals=1))
    steps = walk([0, 1, 2, 3, 4])
    for step in steps[:3]:
        observer(step)
    replay.clear() if how == "clear" else replay.restore(tmp_path)
    for step in steps[3:]:
        observer(step)
    assert ids(contents(replay, ids)[0]).tolist() == [3, 3]
