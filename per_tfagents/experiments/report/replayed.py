"""Draws what a run's buffer replays."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import tensorflow as tf
from tf_agents.trajectories import Trajectory

from per_tfagents._util import checks
from per_tfagents.agents.factories.observations import channels_last, image_shape
from per_tfagents.experiments.report import figure
from per_tfagents.prioritization import schedules
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TOP, _BINS = 8, 40
_HEADING = "The highest priorities of drawn items, and each one's sum of rewards"
_AXES = {"age": "Age (items inserted since)", "episode_step": "Step in the episode"}
_VALUES = {"priority": "Priority of drawn items", "times_sampled": "Draws so far"}


def survey(replay: PrioritizedReplayBuffer) -> tuple[pd.DataFrame, Trajectory]:
    """Returns a row for each item, highest priority first, and the first rows' items.

    Items that were never drawn come last, since their priority says nothing about them.
    On Reverb this uses up the buffer's priorities, so give it one that was loaded for the purpose.
    """
    tables, top, ranks = [], None, np.zeros(0)
    for items, columns in replay.store.survey():
        rank = np.where(columns["times_sampled"], -columns["priority"], 1 / columns["priority"])
        tables.append(pd.DataFrame(columns).set_index(rank))
        top = items if top is None else tf.nest.map_structure(_joined, top, items)
        ranks = np.concatenate([ranks, rank])
        best = np.argsort(ranks, kind="stable")[:_TOP]
        top, ranks = tf.nest.map_structure(lambda x, at=best: x[at], top), ranks[best]
    if top is None:
        raise ValueError("The run's buffer is empty.")
    table = pd.concat(tables).sort_index(kind="stable")
    alpha = schedules.value_at(replay.prioritization.alpha, replay.priority_state.batches)
    mass = table.priority ** float(alpha)
    return table.assign(probability=mass / mass.sum()).reset_index(drop=True), top


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def make(replay: PrioritizedReplayBuffer, output: Path | None) -> str:
    """Draws a buffer that was loaded for the purpose into `output`, and returns a summary."""
    if output:
        checks.one_of(f"The suffix of {output}", output.suffix.lower(), tuple(figure.FORMATS))
    (table, top), specs = survey(replay), tf.nest.flatten(replay.data_spec.observation)
    effective = 1 / np.sum(table.probability**2)
    summary = (
        f"{len(table):,} items. The effective sample size is {effective:,.0f} "
        f"({effective / len(table):.0%}), and {np.mean(table.times_sampled == 0):.0%} of the items "
        "were never drawn by priority."
    )
    first = table.head(_TOP).assign(reward=top.reward[:, :-1].reshape(len(top.reward), -1).sum(1))
    if output:
        leaves = zip(specs, tf.nest.flatten(top.observation), strict=True)
        images = (channels_last(s, x[:, 0]) for s, x in leaves if image_shape(s))
        _draw(table, first, next(images, None), summary, output)
    return f"{summary}\n\n{_HEADING}:\n{_as_text(first)}"


def _as_text(first: pd.DataFrame) -> str:
    return str(first.to_string(index=False, float_format="{:.4g}".format, na_rep=""))


def _draw(
    table: pd.DataFrame, first: pd.DataFrame, images: tf.Tensor | None, title: str, path: Path
) -> None:
    with figure.saved(path, (8, 6.5), 150) as page:
        page.suptitle(title, fontsize=9)
        curves, below = page.subfigures(2, height_ratios=[3, 1.2])
        for row, value in zip(curves.subplots(2, 2, sharex="col"), _VALUES, strict=True):
            for axes, place in zip(row, _AXES, strict=True):
                _draw_spread(axes, table, place, value)
        curves.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        below.suptitle(_HEADING, fontsize=9)
        if images is None:
            below.text(
                0.5, 0.45, _as_text(first), ha="center", va="center", family="monospace", size=7
            )
            return
        for axes in below.subplots(1, _TOP):
            axes.set_axis_off()
        for axes, image, item in zip(below.axes, np.asarray(images, float), first.itertuples()):  # noqa: B905
            axes.imshow(_picture(image), cmap="viridis", interpolation="nearest")
            axes.set_title(f"priority {item.priority:.3g}\nreward {item.reward:.3g}", fontsize=7)


def _draw_spread(axes: Axes, table: pd.DataFrame, place: str, value: str) -> None:
    axes.set(xlabel=_AXES[place], ylabel=_VALUES[value])
    if value == "priority":  # The insert priority of the others would look like a finding.
        table = table[table.times_sampled > 0]
    if len(known := table.dropna(subset=place)):
        groups = known.groupby(known[place] // np.ceil((known[place].max() + 1) / _BINS))
        x, values = groups[place].mean(), groups[value]
        axes.plot(x, values.mean(), ".-", label="Mean")
        band = values.quantile(0.1), values.quantile(0.9)
        axes.fill_between(x, *band, alpha=0.2, linewidth=0, label="10th to 90th percentile")


def _picture(image: np.ndarray) -> np.ndarray:
    """Shows three channels as colours, and any others as one, with the last the brightest."""
    image = (image - image.min()) / (np.ptp(image) or 1)
    channels = image.shape[-1]
    return image if channels == 3 else (image * np.arange(1, channels + 1)).max(-1)
