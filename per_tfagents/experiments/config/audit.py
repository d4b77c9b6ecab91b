"""Makes sure that each gin binding takes effect, and refuses by name those that do not.

Gin ignores a binding in two ways: the caller passes that argument itself, or nothing calls the
configurable. Once a run is built, gin's record of its calls shows both.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import gin
from absl import logging
from tf_agents.networks.network import Network

from per_tfagents._compat import gin_config
from per_tfagents._compat.gin_config import Key
from per_tfagents.experiments.config.bindings import Binding, Config, Source

# Advice only: the setting that supplies an argument of another name.
_SUPPLIED_BY = {
    "sequence_length": "Experiment.n_step or Experiment.sequence_length",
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


def _applies(key: Key, scope: str, selector: str) -> bool:
    """Returns whether a binding applies to a call of `selector` in `scope`."""
    return key.selector == selector and (not key.scope or f"{scope}/".startswith(f"{key.scope}/"))


class Audit:
    """Sorts the bindings by what the calls so far have done with them.

    Args:
        config: The run's config, which must be active.
        used_elsewhere: Configurables, or single parameters, that only another of the
            commands uses, such as "make_train_step" for `serve`.
    """

    def __init__(self, config: Config, used_elsewhere: Collection[str] = ()) -> None:
        self._config = config
        self._bound = gin_config.bindings()
        self._calls = gin_config.calls()
        self._used = {key for key in self._bound if self._was_received(key)}
        self._elsewhere = {
            key
            for key in self._bound.keys() - self._used
            if any(f".{name}." in f".{key.selector}.{key.parameter}." for name in used_elsewhere)
        }
        self._pending = self._find_pending()

    def _calls_of(self, key: Key) -> list[dict[str, Any]]:
        """Returns the arguments of each call that the binding applies to."""
        return [received for call, received in self._calls.items() if _applies(key, *call)]

    def _was_received(self, key: Key) -> bool:
        name, value = key.parameter, self._bound[key]
        return any(name in received and received[name] is value for received in self._calls_of(key))

    def _find_pending(self) -> set[Key]:
        """Finds the bindings of what may still be called, such as a loss function."""
        uncalled = {key for key in self._bound if not self._calls_of(key)} - self._elsewhere
        pending = {key for key in uncalled if not key.is_from_library}  # It may call any time.
        unvisited = [*self._used, *self._elsewhere, *pending]
        while unvisited:
            for reference in gin.config.iterate_references(self._bound[unvisited.pop()]):
                found = {key for key in uncalled - pending if _applies(key, *reference.config_key)}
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
        refused, unused = [], []
        for binding in self._written(self._bound.keys() - self._used - self._pending):
            key, was_called = binding.key, bool(self._calls_of(binding.key))
            if not was_called and (binding.source is Source.PROGRAM or not all_built):
                continue  # It may be meant for another part of the program.
            if binding.source is Source.PROGRAM or self._is_overruled(binding):
                unused.append(str(key))
            elif was_called:
                refused.append(f"The binding {key} would have no effect. {self._advice(key)}")
            else:
                name = str(key).removesuffix(f".{key.parameter}")
                refused.append(f"The binding {key} would have no effect: nothing here uses {name}.")
        if refused:
            raise ValueError(" ".join(refused))
        if unused:
            logging.warning("This run has no use for %s.", ", ".join(unused))

    def warn_of_pending(self) -> None:
        """Names the bindings that still await a call. It is for when training is under way."""
        waiting = [b for b in self._written(self._pending) if b.source is not Source.PROGRAM]
        if waiting:
            logging.warning("Nothing has used %s so far.", ", ".join(str(b.key) for b in waiting))

    def _written(self, keys: set[Key]) -> list[Binding]:
        """Returns those of the bindings with which the user asked this command for something."""
        found = (self._config.in_force.get(key) for key in sorted(keys - self._elsewhere))
        return [
            binding
            for binding in found
            if binding and binding.is_chosen and binding.source is not Source.WRITTEN_DOWN
            if not (binding.value is None and binding.key.has_default(None))
        ]

    def _is_overruled(self, binding: Binding) -> bool:
        """Returns whether a later file or flag sets the same, or has replaced what this is for."""
        key, bindings = binding.key, self._config.bindings
        after = bindings[max(i for i, each in enumerate(bindings) if each is binding) :]
        later = {b.key for b in after if b[2:] != binding[2:] and b.source is not Source.RUN}
        if any(other.parameter == key.parameter for other in later & self._used):
            return True
        is_idle = not self._calls_of(key) or key.has_default(binding.value)
        return is_idle and (_is_feature_network(key) or any(map(self._config.is_switch, later)))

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
