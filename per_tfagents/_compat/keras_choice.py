"""Makes `tf.keras` mean Keras 2, which TF-Agents needs, on a TensorFlow whose default is Keras 3.

TensorFlow reads `TF_USE_LEGACY_KERAS` when each of its Keras aliases is first used. So the choice
is still open after `import tensorflow`, and only its lazy loaders know whether it has been made.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

_SWITCH = "TF_USE_LEGACY_KERAS"
_ON = ("1", "true", "True")
_HOLDERS = ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")
_ALIASES = ("keras", "losses", "metrics", "optimizers", "initializers")


def choose_keras_2() -> None:
    """Chooses Keras 2 for this process and its children, or raises `ImportError` if too late."""
    if os.environ.get(_SWITCH, "") not in ("", *_ON) or _keras_3_is_active():
        raise ImportError(
            "TF-Agents needs Keras 2, but TensorFlow has been set to Keras 3. Set the environment "
            f"variable {_SWITCH}=1 before Python starts, or import per_tfagents before anything "
            "that uses tf.keras, TF-Agents included. In a notebook, restart the kernel first."
        )
    os.environ[_SWITCH] = "1"
    if "tensorflow" in sys.modules:
        _redirect_import_statements()


def _keras_3_is_active() -> bool:
    holders = [vars(sys.modules[name]) for name in _HOLDERS if name in sys.modules]
    aliases = [holder[name] for holder in holders for name in _ALIASES if name in holder]
    aliases += filter(None, [sys.modules.get("tensorflow.keras")])
    return any(_is_keras_3(vars(alias)) for alias in aliases)


def _is_keras_3(members: dict[str, object]) -> bool:
    """Takes the members of a lazy loader, or of the module that has replaced it."""
    if "_tfll_initialized" in members:
        return members.get("_tfll_keras_version") == "keras_3"
    return "_tf_keras" in Path(str(members.get("__file__"))).parts  # Keras 3's folder for them.


def _redirect_import_statements() -> None:
    """Does for `import tensorflow.keras` what TensorFlow would have done with the switch on."""
    spec = importlib.util.find_spec("tf_keras")
    assert spec is not None and spec.origin is not None
    for name in _HOLDERS:
        if name in sys.modules:
            folder = Path(spec.origin).parent / "api" / ("_v1" if name.endswith("v1") else "_v2")
            sys.modules[name].__path__ = [str(folder), *sys.modules[name].__path__]
