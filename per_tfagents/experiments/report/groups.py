"""Groups the runs that differ only in their seeds."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from absl import logging

from per_tfagents.experiments.report import labels, runs


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs with the same settings.

    Attributes:
        label: What sets it apart from the other groups of its report.
        runs: Its runs.
    """

    label: str
    runs: list[runs.Run]


def load(roots: Sequence[Path]) -> list[Group]:
    """Returns the groups of the runs in `roots`.

    Names keep the order in which they are found, and the groups of one name are sorted by label.

    Args:
        roots: Run folders, or any folders above them.

    Raises:
        ValueError: If a folder has no runs, or is a server's.
    """
    by_settings = collections.defaultdict(list)
    for run in runs.find(roots):
        by_settings[frozenset(runs.without_defaults(run.settings).items())].append(run)
    members = list(by_settings.values())
    settings = [{k: v for run in group for k, v in run.settings.items()} for group in members]
    groups = [Group(*pair) for pair in zip(labels.make(settings), members, strict=True)]
    for group in groups:
        _warn_of_shared_seeds(group)
    names = [each[runs.NAME] for each in settings]
    return sorted(
        groups, key=lambda g: (names.index(g.runs[0].settings[runs.NAME]), _by_value(g.label))
    )


def _by_value(label: str) -> list[str | float]:
    """Returns a sort key that puts "n_step=3" before "n_step=10"."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _warn_of_shared_seeds(group: Group) -> None:
    by_seed = collections.defaultdict(list)
    for run in group.runs:
        by_seed[run.seed].append(str(run.root))
    for seed, roots in by_seed.items():
        if seed is not None and len(roots) > 1:
            logging.warning(
                "%s share seed %s, so they are not independent, and the intervals of %r may be "
                "too narrow.",
                " and ".join(roots),
                seed,
                group.label,
            )
