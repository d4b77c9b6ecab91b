"""Makes sure that each gin binding takes effect, and refuses by name those that do not.

Gin ignores a binding in two ways: the caller passes that argument itself, or nothing calls the
configurable. Once a run is built, gin's record of its calls shows both.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import gin
from absl import logging
from tf_agents.networks.network import Network

from per_tfagents._compat import gin_config
from per_tfagents._compat.gin_config import Key
from per_tfagents._util import checks, gin_names
from per_tfagents.experiments import provenance
from per_tfagents.experiments.provenance import PROGRAM

_EXPERIMENT = f"{gin_names.EXPERIMENT}.Experiment"
# We know when these call their configurables. The user's own code may call one at any time.
_LIBRARIES = ("per_tfagents", "tf_agents", "gin", "tensorflow", "keras", "tf_keras")
# Advice only: the setting that supplies an argument of another name.
_SUPPLIED_BY = {
    "sequence_length": "Experiment.n_step",
    "n_step_update": "Experiment.n_step",
    "environment_name": "Experiment.env",
    "port": "--port",
    "epsilon_greedy": "the agent factory's epsilon",
    "q_network": "dqn_agent.features",
    "observation_and_action_constraint_splitter": "Experiment.action_mask or a splitter, not both,",
    **dict.fromkeys(
        ("optimizer", "actor_optimizer", "critic_optimizer", "alpha_optimizer"),
        "the agent factory's optimizer and learning_rate",
    ),
    **dict.fromkeys(("actor_network", "critic_network"), "the agent factory's fc_layer_params"),
}


def _references(value: Any) -> list[gin_config.Reference]:
    return list(gin.config.iterate_references(value))


def _is_from_library(key: Key) -> bool:
    return str(key.configurable.__module__).partition(".")[0] in _LIBRARIES


def check_type(key: Key, value: Any) -> None:
    """Refuses text for a flag or a number. Python would take 'False' as true."""
    parameter = key.signature_parameter
    if parameter is None or not isinstance(value, str) or not _is_from_library(key):
        return
    declared = {*re.findall(r"\w+", str(parameter.annotation)), type(parameter.default).__name__}
    if "ndarray" in declared:  # TF-Agents' type for a number includes every kind of scalar.
        declared.discard("str")
    if declared & {"str", "Text", "Literal", "Any", "Callable"}:
        return
    if declared & {"int", "float"}:
        raise ValueError(f"{key} must be a number, got the text {value!r}.")
    if "bool" in declared:
        checks.boolean(str(key), value)


def is_default(key: Key, value: Any) -> bool:
    """Returns whether a binding gives its parameter the value that it has anyway."""
    parameter = key.signature_parameter
    plain = isinstance(value, bool | int | float | str | tuple | None)
    return bool(parameter is not None and plain and parameter.default == value)


def _covers(scope: str, active: str) -> bool:
    """Returns whether a binding in `scope` applies to a call in the scope `active`."""
    return not scope or f"{active}/".startswith(f"{scope}/")


class Audit:
    """Sorts the bindings by what the calls so far have done with them.

    Args:
        used_elsewhere: Configurables, or single parameters, that only another of the
            commands uses, such as "make_train_step" for `serve`.
    """

    def __init__(self, used_elsewhere: Collection[str] = ()) -> None:
        self._bound = gin_config.bindings()
        self._calls = gin_config.calls()
        self._used = {key for key in self._bound if self._was_received(key)}
        self._elsewhere = {
            key
            for key in self._bound.keys() - self._used
            if any(f".{name}." in f".{key.selector}.{key.parameter}." for name in used_elsewhere)
        }
        self._pending = self._find_pending()

    def _calls_of(self, key: Key) -> Iterator[dict[str, Any]]:
        for (scope, selector), received in self._calls.items():
            if selector == key.selector and _covers(key.scope, scope):
                yield received

    def _was_called(self, key: Key) -> bool:
        return any(True for _ in self._calls_of(key))

    def _was_received(self, key: Key) -> bool:
        value = self._bound[key]
        return any(
            key.parameter in received and received[key.parameter] is value
            for received in self._calls_of(key)
        )

    def _find_pending(self) -> set[Key]:
        """Finds the bindings of what may still be called, such as a loss function."""
        uncalled = {key for key in self._bound if not self._was_called(key)} - self._elsewhere
        pending = {key for key in uncalled if not _is_from_library(key)}
        unvisited = [*self._used, *self._elsewhere, *pending]
        while unvisited:
            for reference in _references(self._bound[unvisited.pop()]):
                scope, selector = reference.config_key
                found = {
                    key
                    for key in uncalled - pending
                    if key.selector == selector and _covers(key.scope, scope)
                }
                pending |= found
                unvisited += found
        return pending

    def config_text(self) -> str:
        """Returns a gin file with every setting that is in effect or may yet be."""
        return gin_config.operative_text(self._pending | self._elsewhere)

    def refuse_ignored(self, *, all_built: bool = True) -> None:
        """Refuses the bindings that have no effect, apart from those that the user left behind.

        Args:
            all_built: False if the agent and the buffer were not built, so that a configurable
                that nothing has called proves nothing.

        Raises:
            ValueError: It names each such binding.
        """
        ignored = self._bound.keys() - self._used - self._pending - self._elsewhere
        refused, unused = [], []
        for key in sorted(ignored):
            source, later = provenance.of(key)
            value = self._bound[key]
            at_default = is_default(key, value)
            # An `Experiment` made in Python takes its arguments over the bindings, on purpose.
            if source.is_bundled or key.selector == _EXPERIMENT or (at_default and value is None):
                continue
            left_behind = source.is_saved or any(statement.is_choice for statement in later)
            if source == PROGRAM:  # It may be meant for another part of that program.
                unused += [str(key)] * self._was_called(key)
            elif self._was_called(key):
                rivals = {s.key for s in later if s.key.parameter == key.parameter}
                if not (rivals & self._used or (at_default and left_behind)):
                    refused.append(f"The binding {key} would have no effect. {self._advice(key)}")
            elif source.is_saved or not all_built:
                continue
            elif left_behind or _is_feature_network(key):
                unused.append(str(key))
            else:
                name = str(key).removesuffix(f".{key.parameter}")
                refused.append(f"The binding {key} would have no effect: nothing here uses {name}.")
        if refused:
            raise ValueError(" ".join(refused))
        if unused:
            logging.warning("This run has no use for %s.", ", ".join(unused))

    def warn_of_pending(self) -> None:
        """Names the bindings that still await a call. It is for when training is under way."""
        sources = {str(key): provenance.of(key)[0] for key in self._pending}
        waiting = [name for name, s in sources.items() if not (s.is_bundled or s == PROGRAM)]
        if waiting:
            logging.warning("Nothing has used %s so far.", ", ".join(sorted(waiting)))

    def _advice(self, key: Key) -> str:
        """Says which setting supplies the argument that `key` is for."""
        suppliers = [
            str(Key(scope, selector, key.parameter))
            for (scope, selector), received in self._calls.items()
            if key.parameter in received
        ]
        supplier = _SUPPLIED_BY.get(key.parameter) or next(iter(suppliers), None)
        return f"Set {supplier} instead." if supplier else "The run passes that argument itself."


def _is_feature_network(key: Key) -> bool:
    """One set of flags often sizes the network for several configs, of which some use another."""
    target = key.configurable
    return (
        inspect.isclass(target)
        and issubclass(target, Network)
        and key.selector.startswith("per_tfagents.")
    )
