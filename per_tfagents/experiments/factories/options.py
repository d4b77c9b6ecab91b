"""Turns the settings that all factories share into arguments for an agent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.typing import types

from per_tfagents._compat import gin_config
from per_tfagents._util import checks, limits, names
from per_tfagents.prioritization.schedules import LinearSchedule

# The arguments that a run passes to a factory, and that therefore cannot be bound.
FROM_EXPERIMENT = [
    "time_step_spec",
    "action_spec",
    "gamma",
    "n_step",
    "train_step_counter",
    "normalize_observations",
]
SPLITTER = "observation_and_action_constraint_splitter"
ADAM_EPSILON = 1e-7

Rate: TypeAlias = float | LinearSchedule
Optimizer: TypeAlias = "str | Callable[..., types.Optimizer] | types.Optimizer"

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}


def over_train_steps(
    name: str, value: Rate, counter: tf.Variable
) -> float | Callable[[], tf.Tensor]:
    """Returns a fraction, or a function that gives a schedule's value at the present train step."""
    if not isinstance(value, LinearSchedule):
        return checks.fraction(name, value)
    checks.fraction(f"{name}'s start", value.start)
    checks.fraction(f"{name}'s end", value.end)
    schedule = dataclasses.replace(value, step_counter=counter)
    return lambda: tf.cast(schedule(), tf.float32)


def make_optimizer(
    optimizer: Optimizer, learning_rate: Rate, adam_epsilon: float = ADAM_EPSILON
) -> types.Optimizer:
    """Returns a new optimizer. One that is already made is copied, with its own learning rate."""
    if hasattr(optimizer, "apply_gradients") and not isinstance(optimizer, type):
        made: Any = optimizer
        return made.from_config(made.get_config())
    if isinstance(learning_rate, LinearSchedule):
        rate = tf.keras.optimizers.schedules.PolynomialDecay(
            learning_rate.start, learning_rate.steps, learning_rate.end
        )
    else:
        rate = checks.positive("learning_rate", learning_rate)
    name = str(optimizer).lower()
    if name.startswith("adam") and name in _OPTIMIZERS:
        epsilon = checks.number("adam_epsilon", adam_epsilon)
        return getattr(tf.keras.optimizers, _OPTIMIZERS[name])(rate, epsilon=epsilon)
    if callable(optimizer):
        return optimizer(learning_rate=rate)
    if name not in _OPTIMIZERS:
        raise ValueError(f"Unknown optimizer {optimizer!r}. {names.suggestion(name, _OPTIMIZERS)}")
    return getattr(tf.keras.optimizers, _OPTIMIZERS[name])(rate)


def layer_sizes(sizes: Sequence[int] | None) -> tuple[int, ...] | None:
    """Checks `fc_layer_params`."""
    if sizes is None:
        return None
    if not isinstance(sizes, list | tuple):
        raise ValueError(f"fc_layer_params must be a tuple, like (128,), got {sizes!r}.")
    return tuple(checks.integer("fc_layer_params", n, 1, limits.LAYER_UNITS) for n in sizes)


def target_updates(period: int | None, tau: float | None) -> dict[str, Any]:
    """Returns the agent's arguments for those of the two that are given."""
    given: dict[str, Any] = {}
    if period is not None:
        given["target_update_period"] = checks.integer("target_update_period", period)
    if tau is not None:
        given["target_update_tau"] = checks.number("target_update_tau", tau, 0, 1, above=True)
    return given


def unless_bound(agent_class: type[TFAgent], **defaults: Any) -> dict[str, Any]:
    """Returns those of our defaults for an agent that no binding on its class replaces."""
    bound = gin.get_bindings(agent_class, resolve_references=False)
    return {name: value for name, value in defaults.items() if name not in bound}


def find_splitter(given: types.Splitter | None, *classes: type[TFAgent]) -> types.Splitter | None:
    """Returns the splitter that was given, or else the first that is bound on one of `classes`."""
    for agent_class in () if given else classes:
        bound = gin.get_bindings(agent_class, resolve_references=False)
        if bound.get(SPLITTER) is not None:
            return gin_config.borrow_bindings(agent_class, bound.keys() - {SPLITTER})[SPLITTER]
    return given
