"""Checks the installed libraries before they are imported, and describes them.

Two stacks work. TensorFlow 2.15 has Keras 2 built in, needs NumPy 1, and is the only one that
Reverb is built for. Later TensorFlows get their Keras 2 from the `tf-keras` package.
"""

from __future__ import annotations

import importlib.util
import platform
import re
import warnings
from importlib import metadata

WITH_REVERB = (2, 15)
_OLDEST_CURRENT, _NEWEST_TESTED = (2, 19), (2, 22)
_INSTALL_TF_AGENTS = "pip install --no-deps tf-agents==0.19.0"
_TENSORFLOW_NAMES = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tf-nightly")
_DESCRIBED = (
    *_TENSORFLOW_NAMES,
    "tf-keras",
    "keras",
    "tensorflow-probability",
    "tf-agents",
    "dm-reverb",
    "numpy",
    "gymnasium",
    "gin-config",
    "absl-py",
)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _dotted(minor: tuple[int, ...]) -> str:
    return ".".join(map(str, minor))


def tensorflow() -> tuple[int, ...]:
    """Returns TensorFlow's major and minor version. One built from source counts as the newest."""
    version = next(filter(None, map(_installed, _TENSORFLOW_NAMES)), None)
    return _minor(version) if version else _NEWEST_TESTED


def check() -> None:
    """Raises an `ImportError` with the command to run, if the libraries cannot work together."""
    if importlib.util.find_spec("tf_agents") is None:
        raise ImportError(
            "per_tfagents needs TF-Agents, whose own pins are too old for Python 3.12 and later. "
            f"Run: {_INSTALL_TF_AGENTS}"
        )
    found = tensorflow()
    if found == WITH_REVERB:
        _require_old_companions()
    elif found < _OLDEST_CURRENT:
        raise ImportError(
            f"per_tfagents needs TensorFlow 2.15, or {_dotted(_OLDEST_CURRENT)} and later, but "
            f"found {_dotted(found)}. Install per_tfagents again, which brings one that works."
        )
    else:
        if found > _NEWEST_TESTED:
            warnings.warn(
                f"per_tfagents is tested up to TensorFlow {_dotted(_NEWEST_TESTED)}, and this is "
                f'{_dotted(found)}. If anything fails, run: pip install "tf-keras~='
                f'{_dotted(_NEWEST_TESTED)}.0"',
                RuntimeWarning,
                stacklevel=2,
            )
        _require_current_companions(found)


def _require_old_companions() -> None:
    wrong = [
        f"{name} {version}"
        for name, prefix in (("keras", "2."), ("numpy", "1."))
        if (version := _installed(name)) and not version.startswith(prefix)
    ]
    if wrong:
        raise ImportError(
            f"TensorFlow 2.15 needs Keras 2.15 and NumPy 1, but found {' and '.join(wrong)}. "
            'Run: pip install "keras~=2.15.0" "numpy<2"'
        )


def _require_current_companions(found: tuple[int, ...]) -> None:
    probability = _installed("tensorflow-probability")
    if importlib.util.find_spec("tf_keras") is None or _minor(probability or "1.0") < (0, 25):
        raise ImportError(
            f"On TensorFlow {_dotted(found)}, TF-Agents needs tf-keras and TensorFlow Probability "
            f'0.25. Run: pip install "tf-keras~={_dotted(found)}.0" "tensorflow-probability>=0.25"'
        )


def describe(own_version: str) -> str:
    """Returns a line for each part of the stack, with its version."""
    versions = {"per_tfagents": own_version, "Python": platform.python_version()}
    for name in _DESCRIBED:
        version = _installed(name)
        if version or name not in _TENSORFLOW_NAMES:
            versions[name] = version or "not installed"
    versions["platform"] = f"{platform.system()} {platform.machine()}"
    return "\n".join(f"{name} {version}" for name, version in versions.items())


def xla_has_slow_kernels() -> bool:
    """Returns whether convolutions and large matrix products on a CPU are slower under XLA."""
    return tensorflow() <= WITH_REVERB
