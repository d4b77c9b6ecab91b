"""Optional dependencies, named with their install command when they are missing."""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES = {
    "atari": "ale-py opencv-python-headless",
    "bsuite": "bsuite",
    "minatar": "minatar",
    "plot": "matplotlib",
    "video": 'matplotlib "imageio[ffmpeg]"',
}


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the '{extra}' extra ({error}). Run: "
            f'pip install {_PACKAGES[extra]} "numpy<2"'
        ) from error
