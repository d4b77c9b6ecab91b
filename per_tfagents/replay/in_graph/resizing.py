"""Opens a save of one capacity in an in-graph buffer of another."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow as tf

from per_tfagents.prioritization import slot_ranks
from per_tfagents.replay import stored_names
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.in_graph.storage import Storage
from per_tfagents.replay.items.item_format import ItemFormat


def read_resized(
    item_format: ItemFormat, programs: Programs, folder: Path, version: int, saved: dict[str, Any]
) -> None:
    """Reads the save into storage of its own size, and moves the newest items to `programs`."""
    state, capacity, ring = programs.state, saved["capacity"], saved["step_capacity"]
    with tf.device(programs.storage.size.device):
        old = Storage(item_format, capacity, ring, state.scheme.alpha, state.normalize == "buffer")
        old_scores = slot_ranks.scores_for(state.scheme, capacity)
        old.free()
        variables = programs.variables(old, old_scores)
        stored_names.read(folder, version, in_graph=variables)
        programs.scores.take_from(old_scores, programs.storage.take_from(old))
