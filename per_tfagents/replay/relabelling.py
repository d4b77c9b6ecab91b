"""Makes the windows of an episode that has ended again, with other goals."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from per_tfagents.replay.hindsight import GoalFunctions, Hindsight, Pairs
from per_tfagents.replay.items.item_format import FIRST, LAST, MID, ItemFormat
from per_tfagents.replay.items.windows import Leaves, Row, Window

_CHUNK_BYTES = 1 << 24
_MUTABLE = np.ndarray, list, dict, set


def goal_steps(
    strategy: str, starts: np.ndarray, last: int, random: np.random.Generator
) -> np.ndarray:
    """Returns, for each action in `starts`, the step whose state becomes its goal.

    Args:
        strategy: As for `Hindsight`.
        starts: `[N]` indices of actions. Action t leads from step t to step t + 1.
        last: The index of the episode's last step.
        random: The source of the choices.
    """
    first: dict[str, np.ndarray | int] = {"future": starts + 1, "final": last, "episode": 1}
    return random.integers(first[strategy], last + 1, len(starts))


def _copied(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(x) if isinstance(x, _MUTABLE) else x for key, x in info.items()}


class Relabeller:
    """Keeps the open episodes of `num_envs` environments, and relabels each when it ends."""

    def __init__(self, item_format: ItemFormat, hindsight: Hindsight, num_envs: int) -> None:
        self._format = item_format
        self._hindsight = hindsight
        self._functions = GoalFunctions(item_format, hindsight)
        seed = np.random.randint(2**31) if hindsight.seed is None else hindsight.seed
        self._random = np.random.default_rng(seed)
        self._reward = item_format.fields.index("reward")
        self._next_step_type = item_format.fields.index("next_step_type")
        # Each step is its fields, and then the `info` that its action gave.
        self._episodes: list[list[list[Any]]] = [[] for _ in range(num_envs)]
        self._refusal: ValueError | None = None
        self._usual_discount = 1.0

    def push(self, leaves: Leaves, axes: int) -> list[Window]:
        """Takes a step of each environment. Returns the windows of the episodes that it ends.

        Raises:
            ValueError: If the functions do not fit an episode, and at every step from then on.
        """
        if self._refusal is not None:
            raise self._refusal
        count, fields = len(self._episodes), self._format.fields.all
        copies = [x.reshape(count, *f.shape).copy() for x, f in zip(leaves, fields, strict=True)]
        step_types, windows = copies[self._format.step_type].tolist(), []
        any_acted = (copies[self._next_step_type] != FIRST).any()
        infos = self._infos() if any_acted else [{}] * count
        for env, (step_type, info) in enumerate(zip(step_types, infos, strict=True)):
            if step_type == FIRST:
                windows += self._end(env, axes)
            self._episodes[env].append([*(leaf[env] for leaf in copies), info])
            if step_type == LAST:
                windows += self._end(env, axes)
        return windows

    def _infos(self) -> list[dict[str, Any]]:
        count, get_info = len(self._episodes), self._hindsight.get_info
        given = get_info() if get_info else [{}] * count
        infos = [given] if isinstance(given, Mapping) else given
        if not (isinstance(infos, list | tuple) and len(infos) == count):
            raise ValueError(f"get_info must return a dict for each of {count} environments.")
        return [*map(_copied, infos)]

    def end_episodes(self, axes: int) -> list[Window]:
        """Ends the open episodes at their last known observation, and returns their windows."""
        return [window for env in range(len(self._episodes)) for window in self._end(env, axes)]

    def forget(self) -> None:
        """Drops the open episodes."""
        self._episodes = [[] for _ in self._episodes]

    def _end(self, env: int, axes: int) -> list[Window]:
        steps, self._episodes[env] = self._episodes[env], []
        if len(steps) < 2:
            return []
        item_format, last = self._format, len(steps) - 1
        *episode, infos = (np.array(column) for column in zip(*steps, strict=True))
        discounts = episode[item_format.discount][:last]
        self._usual_discount = discounts.max() or self._usual_discount
        try:
            fails = self._functions.check(episode, infos)
        except ValueError as error:
            self._refusal = error
            self.forget()
            raise
        starts = np.arange(0, last, item_format.stride).repeat(self._hindsight.goals)
        goals = goal_steps(self._hindsight.strategy, starts, last, self._random)
        size = max(_CHUNK_BYTES // (item_format.length * sum(x[0].nbytes for x in episode)), 1)
        windows = []
        for at in range(0, len(starts), size):
            part = slice(at, at + size)
            leaves, lengths = self._relabel(episode, infos, starts[part], goals[part], fails)
            windows += self._windows(leaves, lengths, starts[part], axes)
        return windows

    def _relabel(
        self, episode: Leaves, infos: np.ndarray, starts: np.ndarray, goals: np.ndarray, fails: bool
    ) -> tuple[Leaves, np.ndarray]:
        """Returns N windows as `[N, T, ...]` fields, and how many steps of each are real."""
        item_format, functions, last = self._format, self._functions, len(episode[0]) - 1
        at = np.minimum(starts[:, None] + np.arange(item_format.length), last)
        leaves = [leaf[at] for leaf in episode]
        for achieved, desired in zip(functions.achieved, functions.desired, strict=True):
            leaves[desired][...] = episode[achieved][goals][:, None]

        acts = at < last
        reached = [episode[index][at[acts] + 1] for index in functions.achieved]
        pairs = Pairs(reached, [leaves[i][acts] for i in functions.desired], infos[at[acts]])
        leaves[self._reward][acts] = functions.reward(pairs)
        terminal = (at == last - 1) & fails
        terminal[acts] |= functions.terminated(pairs) != 0
        leaves[item_format.discount][acts] = np.where(
            terminal[acts], 0, self._discounts(leaves)[acts]
        )
        leaves[self._next_step_type][...] = np.where(terminal | (at == last - 1), LAST, MID)

        is_over = ~acts | (np.cumsum(terminal, 1) - terminal > 0)
        boundary = {
            item_format.step_type: LAST,
            self._next_step_type: FIRST,
            self._reward: 0,
            item_format.discount: 1,
        }
        for index, value in boundary.items():
            leaves[index][is_over] = value
        return leaves, np.minimum((~is_over).sum(1) + 1, item_format.length)

    def _discounts(self, leaves: Leaves) -> np.ndarray:
        """Returns the discounts that the steps have unless they terminate."""
        discounts = leaves[self._format.discount]
        ended = (discounts == 0) & (leaves[self._next_step_type] == LAST)
        return np.where(ended, self._usual_discount, discounts)

    def _windows(
        self, leaves: Leaves, lengths: np.ndarray, starts: np.ndarray, axes: int
    ) -> list[Window]:
        item_format, count = self._format, len(starts)
        flat = [leaf.reshape(count * item_format.length, *leaf.shape[2:]) for leaf in leaves]
        rows = item_format.packer.pack(flat, len(flat[0]), 0, axes)
        firsts = [leaf[:, 0] for leaf in leaves]
        ages = range(item_format.history, 0, -1)
        earlier = [item_format.packer.pack(firsts, count, age, axes)[:, None] for age in ages]
        rows = np.concatenate([*earlier, rows.reshape(count, item_format.length, -1)], 1)
        sizes = (lengths + item_format.history).tolist()
        return [
            Window([*map(Row, item[:size])], start)
            for item, size, start in zip(rows, sizes, starts.tolist(), strict=True)
        ]
