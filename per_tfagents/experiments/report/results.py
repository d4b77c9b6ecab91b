"""Groups the runs that differ only in their seeds, and lays all their numbers out in one table."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import logging

from per_tfagents.experiments.config import text as gin_text
from per_tfagents.experiments.report import runs
from per_tfagents.experiments.report.runs import ENV, NAME, Run


@dataclasses.dataclass(frozen=True)
class Results:
    """What a report is made from.

    Attributes:
        groups: The runs of each setting, one for each seed, by a label that sets it apart.
        values: A row for each number that a run has logged. The columns are `setting`, which is
            that label, `run`, which is its folder, `step`, `metric` and `value`.
    """

    groups: dict[str, list[Run]]
    values: pd.DataFrame

    def of(self, setting: str, metric: str) -> pd.DataFrame:
        """Returns the rows of one setting and one metric. Each run's are in the order of steps."""
        rows = self.values[(self.values.setting == setting) & (self.values.metric == metric)]
        return rows.sort_values("step", kind="stable")


def load(roots: Sequence[Path]) -> Results:
    """Reads the runs in or below `roots`. Names keep the order in which they are found.

    Raises:
        ValueError: If a folder has no runs, or is a server's.
    """
    alike = collections.defaultdict(list)
    for run in runs.find(roots):
        alike[runs.distinctive(run.settings)].append(run)
    members = [_one_for_each_seed(group) for group in alike.values()]
    names = [group[0].settings[NAME] for group in members]
    labelled = zip(names, labels(members), members, strict=True)
    ordered = sorted(labelled, key=lambda each: (names.index(each[0]), _by_value(each[1])))
    groups = {label: group for _, label, group in ordered}
    rows = [
        (label, str(run.root), record["env_steps"], metric, value)
        for label, group in groups.items()
        for run in group
        for record in run.records
        for metric, value in (record.get("replay", {}) | record).items()
        if isinstance(value, int | float)
    ]
    values = pd.DataFrame(rows, columns=["setting", "run", "step", "metric", "value"])
    types = {"setting": "category", "step": int, "metric": "category", "value": float}
    return Results(groups, values.astype(types))


def printable(text: str) -> str:
    """Spells out control characters and the like, which would spoil a table or an SVG."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _one_for_each_seed(group: list[Run]) -> list[Run]:
    """Runs of one seed are not independent, so only the longest of them counts."""
    kept: dict[int | Path, Run] = {}
    for run in sorted(group, key=lambda run: -run.steps):
        counted = kept.setdefault(run.root if run.seed is None else run.seed, run)
        if counted is not run:
            logging.warning(
                "%s is left out: %s also has seed %s.", run.root, counted.root, run.seed
            )
    return [run for run in group if run in kept.values()]


def labels(groups: list[list[Run]]) -> list[str]:
    """Labels each group with its name, and with the settings in which it differs from namesakes."""
    written = [{k: v for run in group for k, v in run.settings.items()} for group in groups]
    known = sorted(set().union(*written), key=lambda s: (not s.startswith("Experiment."), s))
    table = pd.DataFrame([_with_defaults(each, known) for each in written], columns=known)
    names = table.pop(NAME)
    # A setting that only some groups have follows from a choice, such as that of the agent.
    is_shown = table.groupby(names).transform("nunique") > 1
    is_shown[ENV] = table[ENV].nunique() > 1  # Returns from two tasks cannot be compared.

    def label(index: int) -> str:
        shown = table.loc[index, is_shown.loc[index]].dropna()
        parts = [f"{name.removeprefix('Experiment.')}={text}" for name, text in shown.items()]
        has_name = names.nunique() > 1 or not parts
        return printable(", ".join([names[index]] * has_name + parts))

    # Where that leaves groups alike, the settings that only some of them have are shown too.
    is_shown |= table.fillna("").groupby(table.index.map(label)).transform("nunique") > 1
    texts = pd.Series(table.index.map(label))
    repeats = texts.groupby(texts).cumcount()  # A name may happen to read like a setting.
    return [f"{text} #{n + 1}" if n else text for text, n in zip(texts, repeats, strict=True)]


def _with_defaults(settings: dict[str, str], known: list[str]) -> dict[str, str | None]:
    """Adds the defaults of the `known` settings of those configurables that a group uses."""
    used = {name.rpartition(".")[0] for name in settings}
    missing = (name for name in known if name.rpartition(".")[0] in used)
    return {**{name: gin_text.default(name) for name in missing}, **settings}


def _by_value(label: str) -> list[str | float]:
    """Returns a sort key that puts "n_step=3" before "n_step=10"."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
