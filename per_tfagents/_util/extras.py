"""Optional dependencies, named with their install command when they are missing."""

from __future__ import annotations

import importlib
from typing import Any

from per_tfagents._compat import versions

_PACKAGES = {
    "atari": "ale-py opencv-python-headless",
    "box2d": "box2d",
    "bsuite": "bsuite",
    "minari": '"minari[hdf5]"',
    "minatar": "minatar",
    "minigrid": "minigrid",
    "mujoco": '"mujoco~=3.3.0" imageio',
    "plot": "matplotlib",
    "robotics": 'gymnasium-robotics "mujoco~=3.3.0"',
    "video": 'matplotlib "imageio[ffmpeg]"',
}


def require(module: str, extra: str, purpose: str) -> Any:
    """Returns `module`, or raises an `ImportError` that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Without the pin, pip would upgrade NumPy beyond what that TensorFlow can load.
        pin = ' "numpy<2"' if versions.tensorflow() == versions.WITH_REVERB else ""
        if extra == "minigrid" and pin:  # It would put pygame-ce on top of TF-Agents' pygame.
            pin = " --no-deps"
        raise ImportError(
            f"{purpose} needs the '{extra}' extra ({error}). Run: "
            f"pip install {_PACKAGES[extra]}{pin}"
        ) from error
