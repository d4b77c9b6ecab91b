"""All that a report knows of configuration: the text of a run's settings, and of their defaults."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from per_tfagents.experiments import best_policy, gin_text

# Gin must know `Experiment` and the factories, for their defaults.
from per_tfagents.experiments import settings as _registers_with_gin  # noqa: F401
from per_tfagents.experiments.factories import observations

_AGENT = "Experiment.agent"
# What a run uses when these are None.
_FALLBACKS = {_AGENT: "@dqn_agent", "Experiment.prioritization": "@Proportional()"}
_look_up = functools.cache(gin_text.look_up)


def read(config: Path, root: Path, stamp: dict[str, Any]) -> dict[str, str]:
    """Returns the settings that can change a run's results. Equal values have equal text.

    Args:
        config: The run's `config.gin`, or an earlier one.
        root: The run's folder.
        stamp: That folder's stamp.

    Raises:
        OSError: If the config cannot be read.
        ValueError: If it is not gin's syntax.
    """
    settings = {
        name: _FALLBACKS.get(name, "None") if value is None else gin_text.spell(value)
        for written, value in gin_text.read(config).items()
        if (name := _look_up(written)[0]) not in gin_text.OPERATIONAL_SETTINGS
    }
    if "raw_observations" in stamp and _would_be_encoded(root):
        factory = settings.get(_AGENT, _FALLBACKS[_AGENT]).removeprefix("@")
        settings.setdefault(f"{factory}.encode_observations", "False")
    return settings | {name: str(text) for name, text in stamp.get("python_settings", {}).items()}


def default(setting: str) -> str | None:
    """Returns the text of a setting's default, or None if that is not known."""
    return _FALLBACKS.get(setting) or _look_up(setting)[1]


def _would_be_encoded(root: Path) -> bool:
    """Returns whether a new run would encode the observations that this old one took as numbers."""
    try:
        return observations.needs_encoding(best_policy.observation_spec(root))
    except (OSError, ValueError):
        return False
