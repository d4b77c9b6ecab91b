"""Refuses library versions that TF-Agents 0.19 cannot run on, before they are imported."""

from __future__ import annotations

from importlib import metadata

_TENSORFLOW_NAMES = ("tensorflow", "tensorflow-cpu", "tensorflow-macos")


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check() -> None:
    wanted = {**dict.fromkeys(_TENSORFLOW_NAMES, "2.15."), "keras": "2.", "numpy": "1."}
    wrong = [
        f"{name} {version}"
        for name, prefix in wanted.items()
        if (version := _installed(name)) and not version.startswith(prefix)
    ]
    if wrong:
        raise ImportError(
            f"per_tfagents needs TensorFlow 2.15, Keras 2.15 and NumPy 1, but found "
            f"{' and '.join(wrong)}. TF-Agents 0.19 and Reverb 0.14 work with nothing newer. "
            'Run: pip install "tensorflow~=2.15.0" "keras~=2.15.0" "numpy<2"'
        )
