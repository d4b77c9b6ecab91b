"""Reads `--vary`, and names the folder of each combination of values."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from per_tfagents._util import checks
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.study import configs
from per_tfagents.experiments.study.configs import Value

_LONGEST_VALUE = 30
_LONGEST_FOLDER = 100
_NUMBER_OR_CONSTANT = re.compile(r"-?([\d.]+(e[-+]\d+)?|inf)|True|False|None")
_WORD = re.compile(r"'(?!(true|false|none|inf)')[a-z][a-z0-9_]*'")


def parse(
    texts: Sequence[str], shared: Mapping[str, Value], flagged: Collection[str]
) -> dict[str, list[Value]]:
    """Returns the values of each setting in texts such as "Experiment.n_step=[1, 3]".

    Args:
        texts: The values of `--vary`.
        shared: The settings that all runs share.
        flagged: The names of the settings that flags such as `--steps` give.

    Raises:
        ValueError: If a setting cannot be varied as asked.
    """
    varied: dict[str, list[Value]] = {}
    for text in texts:
        try:
            written, values = configs.parse_list(text)
        except ValueError as error:
            raise ValueError(
                f"Cannot parse --vary={text!r}: {error}. Write a setting and a list, as in "
                "--vary=\"Experiment.buffer=['reverb', 'in_graph']\"."
            ) from error
        (name,) = configs.resolve([], [f"{written} = None"]).values
        plain = [value.plain for value in values]
        if not values:
            raise ValueError(f"--vary gives no values for {name}.")
        if repeated := [each for each in plain if plain.count(each) > 1]:
            raise ValueError(f"--vary gives {name} the value {repeated[0]} more than once.")
        if name == "Experiment.seed":
            raise ValueError(f"{name} cannot be varied. Use --seeds, and --seed for the first.")
        if name in varied:
            raise ValueError(f"{name} is varied twice. Give all of its values in one --vary.")
        if name in flagged:
            flag = name.removeprefix("Experiment.")
            raise ValueError(f"--{flag} would override each value of {name}. Leave one out.")
        varied[name] = values
    in_effect = {name: [value] for name, value in shared.items() if name not in flagged} | varied
    _require_used_macros(varied, in_effect)
    return varied


def _require_used_macros(varied: Collection[str], bound: Mapping[str, list[Value]]) -> None:
    """Refuses a name such as "n_step", which gin would accept as a new macro that nothing uses."""
    macros = re.findall(r"%([\w/]+)", " ".join(v.plain for each in bound.values() for v in each))
    fields = (f"Experiment.{field.name}" for field in dataclasses.fields(Experiment))
    valid = {*macros, *fields, *(name for name in bound if "." in name)}
    for name in set(varied) - valid:
        # A bare parameter is too far from its full name for that to count as near.
        full_names = sorted(each for each in valid if each.endswith(f".{name}"))
        raise ValueError(
            f"Cannot vary {name!r}: it is not a setting, nor a macro that the config uses. "
            + checks.suggestion(next(iter(full_names), name), full_names or valid)
        )


def folder_name(combination: Mapping[str, Value]) -> str:
    """Returns a name such as "n_step=3" that every file system takes.

    It depends on nothing but the combination, so it stays the same when a study grows. It is part
    of the stored format.
    """
    name = ",".join(
        f"{_safe(setting.removeprefix('Experiment.'))}={_value_name(value.plain)}"
        for setting, value in sorted(combination.items())
    )
    if len(name) > _LONGEST_FOLDER:
        return f"{name[: _LONGEST_FOLDER - 9]}-{_digest(name)}"
    return name or "base"


def _value_name(text: str) -> str:
    """Names a value. Unless the name alone identifies it, even ignoring case, a digest is added."""
    if _NUMBER_OR_CONSTANT.fullmatch(text) or _WORD.fullmatch(text):
        return text.strip("'")
    return f"{_safe(text)[:_LONGEST_VALUE]}-{_digest(text)}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
