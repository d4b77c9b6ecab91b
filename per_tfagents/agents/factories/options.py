"""The settings that all factories share, and how they become arguments for an agent."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents._compat import gin_config
from per_tfagents._util import checks
from per_tfagents.agents.factories.networks import Features
from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schedules import LinearSchedule

SPLITTER = "observation_and_action_constraint_splitter"

Rate: TypeAlias = float | LinearSchedule
Optimizer: TypeAlias = "str | Callable[..., types.Optimizer] | types.Optimizer"

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}
# A run decides these, so they cannot be bound.
_FROM_EXPERIMENT = [
    "time_step_spec",
    "action_spec",
    "gamma",
    "n_step",
    "train_step_counter",
    "normalize_observations",
]


@dataclasses.dataclass
class Shared:
    """The arguments of every factory.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        features: Makes the feature network from the observation spec. The default suits the
            observation. Any `fc_layer_params` of the factory come after it.
        learning_rate: A number, or a `LinearSchedule`, for all the agent's optimizers.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        adam_epsilon: The epsilon of Adam and AdamW.
        target_update_period: The gradient steps between updates of the target networks. A value
            agent copies its network every 100 steps, unless this or tau is set.
        target_update_tau: The share of the way that each such update goes. An actor-critic's
            default is 0.005.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether observations are scaled by statistics that a run keeps
            updating. By default they are in a run, unless `features` scales them or is your own.
        rescale: Whether the agent ignores the environment's units: it learns on actions scaled to
            [-1, 1], and normalizes images and even the smallest numbers. With False, actions stay
            as they are, and images are divided by their space's maximum.
    """

    time_step_spec: TimeStep
    action_spec: types.NestedTensorSpec
    _: dataclasses.KW_ONLY
    gamma: float
    n_step: int
    train_step_counter: tf.Variable
    features: Features | None = None
    learning_rate: Rate = 1e-3
    optimizer: Optimizer = "adam"
    adam_epsilon: float = 1e-7
    target_update_period: int | None = None
    target_update_tau: float | None = None
    encode_observations: bool | None = None
    normalize_observations: bool | None = None
    rescale: bool = True

    def __post_init__(self) -> None:
        specs = self.time_step_spec, self.action_spec  # A `PyEnvironment` has array specs.
        self.time_step_spec, self.action_spec = tensor_spec.from_spec(specs)

    def new_optimizer(self) -> types.Optimizer:
        """Returns an optimizer. One that is already made is copied, with its own learning rate."""
        optimizer: Any = self.optimizer
        if hasattr(optimizer, "apply_gradients") and not isinstance(optimizer, type):
            return optimizer.from_config(optimizer.get_config())
        if isinstance(rate := self.learning_rate, LinearSchedule):
            rate = tf.keras.optimizers.schedules.PolynomialDecay(rate.start, rate.steps, rate.end)
        else:
            rate = checks.positive("learning_rate", rate)
        if callable(optimizer):
            return optimizer(learning_rate=rate)
        if (name := str(optimizer).lower()) not in _OPTIMIZERS:
            advice = checks.suggestion(name, _OPTIMIZERS)
            raise ValueError(f"Unknown optimizer {optimizer!r}. {advice}")
        epsilon = {"epsilon": checks.number("adam_epsilon", self.adam_epsilon)}
        return getattr(tf.keras.optimizers, _OPTIMIZERS[name])(
            rate, **epsilon if "adam" in name else {}
        )

    def scheduled(self, name: str, value: Rate) -> float | Callable[[], tf.Tensor]:
        """Returns a fraction, or a function that gives a schedule's value at the present step."""
        if not isinstance(value := schedules.checked(name, value, 1), LinearSchedule):
            return value
        schedule = dataclasses.replace(value, step_counter=self.train_step_counter)
        return lambda: tf.cast(schedule(), tf.float32)

    def arguments(
        self, *classes: type[TFAgent], period: int = 100, tau: float = 1.0
    ) -> dict[str, Any]:
        """Returns what every agent's constructor takes.

        Args:
            *classes: Those on which the agent's other arguments can be bound.
            period: The default period of the target updates.
            tau: Their default size. Where that is a whole copy, a soft update that the user sets
                is its alternative, and comes at every step.
        """
        every, share = (
            bound_on(name, *classes) if (own := getattr(self, name)) is None else own
            for name in ("target_update_period", "target_update_tau")
        )
        if every is None:
            every = 1 if share is not None and tau == 1 else period
        share = tau if share is None else share
        targets = {
            "target_update_period": checks.integer("target_update_period", every),
            "target_update_tau": checks.number("target_update_tau", share, 0, 1, above=True),
        }
        always = ("time_step_spec", "action_spec", "gamma", "train_step_counter")
        return {name: getattr(self, name) for name in always} | targets


def factory(make: Callable[..., TFAgent]) -> Callable[..., TFAgent]:
    """Turns `make(shared, *, ...)` into a configurable that takes the fields of `Shared` too."""
    shared = inspect.signature(Shared).parameters
    _, *own = inspect.signature(make).parameters.values()

    def whole(*specs: Any, **settings: Any) -> TFAgent:
        theirs = {name: settings.pop(name) for name in shared if name in settings}
        return make(Shared(*specs, **theirs), **settings)

    whole.__name__ = whole.__qualname__ = make.__name__
    whole.__module__ = make.__module__
    described = str(Shared.__doc__).partition("Args:\n")[2].strip()
    whole.__doc__ = re.sub("shared: .*", lambda _: described, str(make.__doc__))
    vars(whole)["__signature__"] = inspect.Signature([*shared.values(), *own])
    return gin.configurable(module=__package__, denylist=_FROM_EXPERIMENT)(whole)


def bound_on(name: str, *classes: type[TFAgent]) -> Any:
    """Returns an argument from the first of `classes` that binds it, for a factory to pass on.

    A binding at the stock default of 1, which a saved config can have on any of them, comes last.
    """
    values = {each: gin.get_bindings(each, resolve_references=False).get(name) for each in classes}
    if not (found := [each for each in classes if values[each] is not None]):
        return None
    first = min(found, key=lambda each: values[each] == 1)
    return gin_config.borrow_bindings(first, gin.get_bindings(first, False).keys() - {name})[name]


def unless_bound(configurable: type, **defaults: Any) -> dict[str, Any]:
    """Returns those of our defaults for a class that no binding on it replaces."""
    bound = gin.get_bindings(configurable, resolve_references=False)
    return {name: value for name, value in defaults.items() if name not in bound}
