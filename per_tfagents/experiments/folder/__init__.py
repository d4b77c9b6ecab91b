"""What a run keeps in its folder: its stamp, checkpoints, best policy and metrics."""

from per_tfagents.experiments.folder.stamp import (
    CONFIG,
    METRICS,
    SUPERSEDED,
    TENSORBOARD,
    RunFolder,
    is_saved_config,
    path_of,
    read_stamp,
    require_objects,
    stamp_if_any,
)

__all__ = [
    "CONFIG",
    "METRICS",
    "SUPERSEDED",
    "TENSORBOARD",
    "RunFolder",
    "is_saved_config",
    "path_of",
    "read_stamp",
    "require_objects",
    "stamp_if_any",
]
