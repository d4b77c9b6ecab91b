"""Films an episode, with a BDQN's value and uncertainty for each action beside it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._util import extras, paths
from per_tfagents.experiments.evaluation import Evaluator

if TYPE_CHECKING:
    from matplotlib.text import Annotation

StatisticsFn = Callable[[types.NestedTensor], dict[str, tf.Tensor]]

_HEIGHT, _PANEL_WIDTH, _DPI = 480, 400, 100
_PANELS = {"mean": "Mean value", "std": "Uncertainty (std)", "ids_score": "IDS score (low wins)"}


def check(path: Path) -> None:
    """Refuses a file that cannot be written as a video, and makes its folder."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ValueError(f"The video must be an .mp4 or a .gif, got {path}.")
    extras.require("imageio_ffmpeg", "video", "--video")
    path.parent.mkdir(parents=True, exist_ok=True)


def _scaled(frame: np.ndarray) -> np.ndarray:
    """Scales a frame to the video's height, in whole pixels so that small grids stay sharp."""
    frame = np.asarray(frame)
    if frame.dtype.kind == "f":
        frame = np.clip(frame * 255, 0, 255)
    width = 16 * max(round(frame.shape[1] * _HEIGHT / frame.shape[0] / 16), 1)
    rows = np.arange(_HEIGHT) * frame.shape[0] // _HEIGHT
    columns = np.arange(width) * frame.shape[1] // width
    return frame[rows][:, columns, :3].astype(np.uint8)


class _Bars:
    """Draws a bar for each action in each panel. The greedy action's bars are the dark ones."""

    def __init__(self, actions: int) -> None:
        figures = extras.require("matplotlib.figure", "video", "--video")
        agg = extras.require("matplotlib.backends.backend_agg", "video", "--video")
        figure = figures.Figure((_PANEL_WIDTH / _DPI, _HEIGHT / _DPI), _DPI)
        figure.subplots_adjust(left=0.18, right=0.96, top=0.94, bottom=0.1, hspace=0.45)
        self._canvas = agg.FigureCanvasAgg(figure)
        self._axes = figure.subplots(len(_PANELS), sharex=True)
        self._bars = [axes.bar(range(actions), np.zeros(actions)) for axes in self._axes]
        self._labels: list[Annotation] = []
        for axes, title in zip(self._axes, _PANELS.values(), strict=True):
            axes.set_title(title, fontsize=10, loc="left")
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_xticks(range(actions))
        self._axes[-1].set_xlabel("Action (dark: taken)")

    def draw(self, statistics: dict[str, np.ndarray]) -> np.ndarray:
        while self._labels:
            self._labels.pop().remove()
        best = statistics["mean"].argmax()
        for axes, bars, name in zip(self._axes, self._bars, _PANELS, strict=True):
            values = np.nan_to_num(statistics[name], posinf=0, neginf=0)
            for action, (bar, value) in enumerate(zip(bars, values, strict=True)):
                bar.set(height=value, color="#1b4f8a" if action == best else "#9dbfe0")
            margin = 0.3 * (np.abs(values).max() or 1.0)
            axes.set_ylim(
                min(values.min() - margin * (values.min() < 0), 0), max(values.max(), 0) + margin
            )
            if len(values) <= 6:
                self._labels += axes.bar_label(bars, [f"{v:.4g}" for v in values], fontsize=8)
        self._canvas.draw()
        return np.asarray(self._canvas.buffer_rgba())[..., :3]


def _frames(evaluator: Evaluator, statistics_fn: StatisticsFn | None) -> Iterator[np.ndarray]:
    bars = None
    for time_step, _ in evaluator.play():
        frame = _scaled(evaluator.env.render()[0])
        if statistics_fn is not None:
            batch = statistics_fn(tf.nest.map_structure(tf.constant, time_step.observation))
            statistics = {name: values[0].numpy() for name, values in batch.items()}
            bars = bars or _Bars(len(statistics["mean"]))
            frame = np.concatenate([frame, bars.draw(statistics)], 1)
        yield frame


def record(evaluator: Evaluator, statistics_fn: StatisticsFn | None, path: Path) -> None:
    """Writes the episode of an evaluator that has one environment to `path`."""
    imageio = extras.require("imageio.v2", "video", "--video")
    metadata = getattr(getattr(evaluator.env.prototype, "gym", None), "metadata", {})
    rate, suffix = metadata.get("render_fps", 15), path.suffix.lower()
    timing = {"duration": 1000 / rate, "loop": 0} if suffix == ".gif" else {"fps": rate}
    # Imageio and ffmpeg read a meaning into some characters of a path.
    with tempfile.TemporaryDirectory(dir=paths.plain_temporary_directory()) as scratch:
        plain = Path(scratch) / f"video{suffix}"
        with imageio.get_writer(plain, **timing) as writer:
            for frame in _frames(evaluator, statistics_fn):
                writer.append_data(frame)
        shutil.copyfile(plain, path)
