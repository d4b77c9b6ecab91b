"""Labels groups of runs by the settings on which they differ."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from per_tfagents.experiments.report import runs

Settings = dict[str, str]

# If more settings than this differ, labels keep only those that tell the groups apart.
_MOST_SETTINGS = 4


def make(groups: Sequence[Settings]) -> list[str]:
    """Returns a short and unique label for the settings of each group."""
    candidates = sorted(
        {setting for group in groups for setting in group} - {runs.NAME},
        key=lambda setting: _priority(setting, groups),
    )
    differing = [setting for setting in candidates if _differs(setting, groups)]
    shown = list(differing) if len(differing) <= _MOST_SETTINGS else []
    for setting in (*differing, *candidates):
        if _count_distinct(groups, [*shown, setting]) > _count_distinct(groups, shown):
            shown.append(setting)
    shown.sort(key=candidates.index)
    shows_names = len(groups) == 1 or len({group[runs.NAME] for group in groups}) > 1
    labels = []
    for group in groups:
        parts = [group[runs.NAME]] if shows_names else []
        parts += [
            f"{_short_name(setting, shown, candidates)}={_short_value(text, setting, groups)}"
            for setting in shown
            if (text := _value(group, setting)) is not None
        ]
        hidden = [each for each in differing if each not in shown and _value(group, each)]
        label = ", ".join(parts or [group[runs.NAME]])
        labels.append(f"{label} and {len(hidden)} more" if hidden else label)
    return _numbered_if_equal(labels)


def _owner(setting: str) -> str:
    return setting.rpartition(".")[0]


def _value(group: Settings, setting: str) -> str | None:
    """Returns a setting's text, or None if it belongs to something that the group does not use."""
    if setting in group:
        return group[setting]
    is_used = any(_owner(other) == _owner(setting) for other in group)
    return runs.default_of(setting) if is_used else None


def _priority(setting: str, groups: Sequence[Settings]) -> tuple[bool, bool, str]:
    """Puts first the settings that others follow from, such as the choice of an agent."""
    is_choice = setting in (runs.ENV, runs.ROLE, "Experiment.buffer") or any(
        group.get(setting, "").startswith("@") for group in groups
    )
    return _owner(setting) not in ("", "Experiment"), not is_choice, setting


def _differs(setting: str, groups: Sequence[Settings]) -> bool:
    """Returns whether a setting differs in a way that does not follow from a name or a choice.

    Returns from two environments cannot be compared, so that difference always counts.
    """
    by_name = collections.defaultdict(set)
    for group in groups:
        if (text := _value(group, setting)) is not None:
            by_name[None if setting == runs.ENV else group[runs.NAME]].add(text)
    return any(len(texts) > 1 for texts in by_name.values())


def _count_distinct(groups: Sequence[Settings], settings: list[str]) -> int:
    return len({(group[runs.NAME], *(_value(group, s) for s in settings)) for group in groups})


def _short_name(setting: str, shown: list[str], known: list[str]) -> str:
    """Returns "n_step" for "Experiment.n_step", and "beta.end" for "beta/LinearSchedule.end"."""

    def shorten(name: str) -> str:
        scope, parameter = name.rpartition("/")[0], name.rpartition(".")[2]
        return f"{scope}.{parameter}" if scope else parameter

    # A bare "batch_size" is read as the experiment's, but a bare "epsilon" could be anyone's.
    rivals = shown if _owner(setting) == "Experiment" else known
    is_ambiguous = [shorten(other) for other in rivals].count(shorten(setting)) > 1
    return setting if is_ambiguous else shorten(setting)


def _short_value(text: str, setting: str, groups: Sequence[Settings]) -> str:
    """Drops quotes, and a reference's punctuation, unless two values would then look alike."""

    def shorten(full: str) -> str:
        return re.sub(r"@([\w./]+)(?:\(\))?", r"\1", re.sub(r"^'([^']+)'$", r"\1", full))

    others = {_value(group, setting) or "" for group in groups} - {text}
    return text if shorten(text) in map(shorten, others) else shorten(text)


def _numbered_if_equal(labels: list[str]) -> list[str]:
    """Separates labels that are equal by chance, as when a name reads like a setting."""
    unique: list[str] = []
    for label in labels:
        candidate, number = label, 1
        while candidate in unique:
            number += 1
            candidate = f"{label} #{number}"
        unique.append(candidate)
    return unique
