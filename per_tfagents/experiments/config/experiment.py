"""The settings of a run, and how they are read from gin files."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import gin
from tf_agents.agents import TFAgent

from per_tfagents._compat.gin_config import Key
from per_tfagents._util import checks, limits
from per_tfagents.agents import factories
from per_tfagents.environments import suite_gymnasium
from per_tfagents.experiments import folder
from per_tfagents.experiments.config import bindings as binding_lists
from per_tfagents.experiments.config import objects
from per_tfagents.experiments.config.bindings import Binding, Config, Source
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay.hindsight import Hindsight

_Class = TypeVar("_Class", bound=type)
_EVALUATION_SEED_OFFSET = 1_000_003
_INT64_MAX = 2**63 - 1
# The least and the greatest value of each whole number.
_RANGES = {
    "steps": (1, _INT64_MAX),
    "seed": (0, _INT64_MAX),
    "n_step": (1, limits.SEQUENCE_LENGTH - 1),
    "burn_in": (0, limits.SEQUENCE_LENGTH - 2),
    "capacity": (1, _INT64_MAX),
    "frame_stack": (1, limits.FRAME_STACK),
    "num_envs": (1, limits.NUM_ENVS),
    "steps_per_round": (1, _INT64_MAX),
    "initial_steps": (1, _INT64_MAX),
    "batch_size": (1, limits.BATCH_SIZE),
    "steps_per_call": (1, limits.STEPS_PER_CALL),
    "eval_every": (1, math.inf),
    "eval_episodes": (1, limits.NUM_ENVS),
    "eval_max_steps": (1, math.inf),
    "checkpoint_every": (1, math.inf),
    "keep_checkpoints": (2, math.inf),
    "sync_every": (1, math.inf),
    "env_workers": (0, limits.NUM_ENVS),
}


class _OpenInt(int):
    """A default that a recipe may replace, unlike the same number if the user sets it."""


class _OpenFloat(float):
    """Likewise."""


_OPEN: dict[type, type] = {int: _OpenInt, float: _OpenFloat}
_FOR_THE_RECIPE = {
    *("n_step", "capacity", "num_envs", "steps_per_round", "updates_per_step", "batch_size"),
    *("eval_every", "checkpoint_every", "burn_in", "initial_steps"),
}


def factory_of(experiment: Experiment) -> Any:
    """Returns the experiment's agent factory, without any arguments that it was given."""
    factory: Any = experiment.agent
    while isinstance(factory, functools.partial):
        factory = factory.func
    return factory


def may_have_recipe(experiment: Experiment) -> bool:
    """Returns whether the default recipe is for the experiment's agent, or for a mode of it."""
    return factory_of(experiment) in (None, factories.value_agent, factories.bdqn_agent)


def _filled_from_its_config(cls: _Class) -> _Class:
    """Makes the fields of `Experiment` a view of a list of bindings, which it keeps as `_origin`.

    The constructor appends its arguments to that list, and has gin fill in the fields from there.
    `dataclasses.replace` hands the list on, and only what it has changed is appended.
    """
    fill = gin.configurable(denylist=["bindings", "_origin"])(cls).__init__
    fields = [field.name for field in dataclasses.fields(cls)]

    @functools.wraps(fill)
    def construct(self: Any, *args: Any, _origin: Any = None, **given: Any) -> None:
        for name in given.keys() - set(fields):
            raise TypeError(
                f"Experiment has no setting {name!r}. {checks.suggestion(name, fields)}"
            )
        config, before = (Config.of_program(), {}) if _origin is None else _origin
        given = dict(**dict(zip(fields, args, strict=False)), **given)
        statements = tuple(_as_list(given.pop("bindings", ())))
        if statements != before.get("bindings", ()):
            config = config.without(lambda binding: binding.source is Source.STATEMENT)
            config += binding_lists.statements(statements, Source.STATEMENT)
        if isinstance(given.get("warm_start"), os.PathLike):
            given["warm_start"] = os.fspath(given["warm_start"])
        changed = (n for n, v in given.items() if n not in before or not _is_same(v, before[n]))
        selector = f"{__name__}.{cls.__name__}"
        config += Config(
            tuple(Binding(Key("", selector, n), given[n], Source.OBJECT) for n in changed)
        )
        with config.active():
            fill(self, **config.objects(), bindings=statements, _origin=None)
        bound = {key.parameter for key in config.in_force if key.selector == selector}
        for name in _FOR_THE_RECIPE - bound if may_have_recipe(self) else ():
            if kind := _OPEN.get(type(value := getattr(self, name))):
                setattr(self, name, kind(value))
        vars(self)["_origin"] = config, {name: getattr(self, name) for name in fields}

    cls.__init__ = construct  # type: ignore[misc]
    return cls


def _is_same(value: Any, other: Any) -> bool:
    is_plain = isinstance(value, int | float | str | tuple) and type(other) not in _OPEN.values()
    return value is other or (is_plain and value == other)


@_filled_from_its_config
@dataclasses.dataclass
class Experiment:
    """The settings of one run, to be given to `train`. `load_config` makes one from gin files.

    One that is made directly takes a copy of the program's gin bindings as they stand. Use
    `dataclasses.replace` for a variant. Steps are actions, summed over the environments.

    Args:
        env: An id for `gymnasium.make`, or a function that returns a new Gymnasium environment,
            `PyEnvironment` or `TFEnvironment`. An environment itself is copied as often as needed.
        steps: The length of the run.
        seed: Seeds the environments, the networks and the in-graph buffer.
        name: Labels the run in reports. The default is the config's name, or the environment's.
        agent: A factory, such as `functools.partial(dqn_agent, learning_rate=3e-4)`. The default is
            chosen from the spaces. With it, with `value_agent`, or with a BDQN that finds its own
            scale, a run also chooses the settings that you leave open, from the spaces and `steps`.
        gamma: The discount factor, for both the agent and the buffer.
        n_step: The length of the targets, likewise.
        sequence_length: For a recurrent agent, the steps of an item that carry the loss. An item
            starts after every half of that.
        burn_in: The steps before those, which only warm the agent's state.
        buffer: "in_graph", "reverb", or "auto". That is the in-graph buffer, unless the run is on
            many machines or binds an option of the Reverb buffer.
        capacity: The most items in the buffer.
        prioritization: The scheme. The default is the recipe's, or else `Proportional()`.
        beta: The exponent of the importance weights, or a `LinearSchedule` over gradient steps. By
            default it rises from 0.4 to 1 over the run.
        frame_stack: The number of frames in an observation, each of which is stored once.
        num_envs: The number of environments that are stepped as a batch.
        steps_per_round: The steps between two bouts of training.
        initial_steps: The steps before training starts.
        updates_per_step: The gradient steps for each environment step.
        batch_size: The items in a gradient step.
        steps_per_call: The gradient steps in one compiled call.
        eval_every: The steps between evaluations.
        eval_episodes: The greedy episodes in an evaluation.
        eval_max_steps: The step at which an evaluation's episode is cut off.
        target_return: An evaluation that reaches this ends the run.
        checkpoint_every: The steps between checkpoints.
        keep_checkpoints: The number of intact checkpoints that are kept.
        actor_priorities: Whether first priorities come from the collector's own TD errors.
        actor_lead: How many steps remote actors may be ahead of the learner, or None. It is
            raised to `sync_every`, and to the steps that earn two calls of the train step.
        sync_every: The steps after which a remote actor fetches the weights.
        server_checkpoint_seconds: The time between a server's saves.
        action_mask: The key of a Dict observation whose entry is nonzero for each legal action.
        log_info: Keys of the environment's `info`. Their means at the ends of episodes are logged.
        normalize_observations: Whether the networks scale observations by running statistics,
            which are saved with them. By default they do, unless the factory's `features` are your
            own or scale their input themselves.
        overlap: Whether a round's updates are taken while the next round is collected. The
            collecting policy then lacks that one round's updates.
        env_workers: The number of processes that step the environments. 0 steps them in this one.
        hindsight: Stores each episode again with other goals. Its functions default to the
            environment's.
        dataset: The id or the folder of a local Minari dataset.
        dataset_use: "share" keeps the dataset in a buffer of its own, which gives a share of each
            batch. "prefill" writes it into the run's buffer first. "offline" does that and
            collects nothing, though steps pass and earn updates as usual.
        dataset_share: That share, or a `LinearSchedule` over gradient steps.
        warm_start: The folder of a run whose newest networks a new run starts from. Unless you name
            an agent, it also has that run's settings, but for its task and its length.
        bindings: Gin statements for anything else, such as "value_agent.dueling = True".

    Raises:
        ValueError: If a setting has the wrong type or is out of range. It names the setting.
        TypeError: If there is no setting of that name. It suggests the nearest.
    """

    env: suite_gymnasium.EnvironmentSource = "CartPole-v1"
    steps: int = 100_000
    seed: int = 0
    name: str | None = None
    agent: Callable[..., TFAgent] | None = None
    gamma: float = 0.99
    n_step: int = 1

    buffer: str = "auto"
    capacity: int = 100_000
    prioritization: schemes.Scheme | None = None
    beta: schedules.Beta | None = None
    frame_stack: int = 1

    num_envs: int = 8
    steps_per_round: int = 32
    initial_steps: int = 1000
    updates_per_step: float = 0.25
    batch_size: int = 64
    steps_per_call: int = 8

    eval_every: int = 5000
    eval_episodes: int = 10
    eval_max_steps: int = 27_000
    target_return: float | None = None
    checkpoint_every: int = 50_000
    keep_checkpoints: int = 2

    actor_priorities: bool = False
    actor_lead: int | None = 1000
    sync_every: int = 256
    server_checkpoint_seconds: float = 300.0

    action_mask: str | None = None
    log_info: Sequence[str] = ()
    normalize_observations: bool | None = None

    overlap: bool = True
    env_workers: int = 0

    hindsight: Hindsight | None = None
    dataset: str | None = None
    dataset_use: str = "share"
    dataset_share: schedules.Scheduled = 0.25

    bindings: Sequence[str] = ()

    sequence_length: int | None = None
    burn_in: int = 0
    warm_start: str | os.PathLike[str] | None = None
    _origin: dataclasses.InitVar[Any] = None

    def __post_init__(self, _origin: None) -> None:
        self._check_types()
        self._check_numbers()
        if self.actor_lead is not None:
            two_calls = min(2 * self.steps_per_call / self.updates_per_step, _INT64_MAX)
            self.actor_lead = max(self.actor_lead, self.sync_every, int(two_calls))
        self.initial_steps = initial_steps(self, self.num_envs)

    def _check_types(self) -> None:
        expectations = {
            "env": (
                suite_gymnasium.is_source(self.env),
                "an id in quotes, like 'CartPole-v1', or a function that makes an environment",
            ),
            "action_mask": (isinstance(self.action_mask, str | None), "a key in quotes"),
            "log_info": (
                isinstance(self.log_info, list | tuple)
                and all(isinstance(key, str) for key in self.log_info),
                "a list of keys, like ['is_success']",
            ),
            "hindsight": (isinstance(self.hindsight, Hindsight | None), "like @Hindsight()"),
            "dataset": (isinstance(self.dataset, str | None), "a Minari id or folder in quotes"),
            "warm_start": (isinstance(self.warm_start, str | None), "a run's folder"),
            "name": (isinstance(self.name, str | None), "text in quotes"),
            "agent": (self.agent is None or callable(self.agent), "a factory, like @dqn_agent"),
            "prioritization": (
                self.prioritization is None or isinstance(self.prioritization, schemes.Scheme),
                "a scheme, like @Proportional()",
            ),
        }
        for name, (is_met, expected) in expectations.items():
            if not is_met:
                value = getattr(self, name)
                raise ValueError(f"Experiment.{name} must be {expected}, got {value!r}.")
        checks.one_of("Experiment.buffer", self.buffer, ("auto", "reverb", "in_graph"))
        checks.one_of("Experiment.dataset_use", self.dataset_use, ("share", "prefill", "offline"))
        if self.dataset is None and self.dataset_use != "share":
            raise ValueError(
                f"Experiment.dataset_use={self.dataset_use!r} needs Experiment.dataset."
            )
        for name in ("actor_priorities", "normalize_observations", "overlap"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.boolean(f"Experiment.{name}", getattr(self, name)))

    def _check_numbers(self) -> None:
        for name, bounds in _RANGES.items():
            setattr(self, name, checks.integer(f"Experiment.{name}", getattr(self, name), *bounds))
        self.gamma = checks.number("Experiment.gamma", self.gamma, 0, 1, above=True)
        checks.number(
            "Experiment.updates_per_step",
            self.updates_per_step,
            high=limits.UPDATES_PER_STEP,
            above=True,
        )
        checks.positive("Experiment.server_checkpoint_seconds", self.server_checkpoint_seconds)
        schedules.checked("Experiment.dataset_share", self.dataset_share, 1)
        if self.beta is not None:
            schedules.checked("Experiment.beta", self.beta, 1)
        if self.target_return is not None:
            checks.number("Experiment.target_return", self.target_return, -math.inf)
        if self.actor_lead is not None:
            self.actor_lead = checks.integer("Experiment.actor_lead", self.actor_lead)
        if (length := self.sequence_length) is not None:
            longest = limits.SEQUENCE_LENGTH - 1 - self.burn_in
            self.sequence_length = checks.integer("Experiment.sequence_length", length, 1, longest)


def item_length(experiment: Experiment) -> int:
    """Returns the steps in an item, the last of which only gives an observation."""
    length = experiment.sequence_length
    return 1 + (experiment.n_step if length is None else experiment.burn_in + length)


def stride(experiment: Experiment) -> int:
    """Returns the steps from one item's start to the next one's."""
    return max((experiment.sequence_length or 1) // 2, 1)


def initial_steps(experiment: Experiment, num_envs: int) -> int:
    """Returns the steps before training, which must give each environment's first item."""
    return max(experiment.initial_steps, item_length(experiment) * num_envs)


def first_update_at(experiment: Experiment) -> float:
    """Returns the environment step by which the first call of the train step is owed."""
    return experiment.initial_steps + experiment.steps_per_call / experiment.updates_per_step


def eval_seed(experiment: Experiment, *, after_training: bool = False) -> int:
    """Returns the seed of training's evaluations, or of episodes that had no part in those."""
    return experiment.seed + _EVALUATION_SEED_OFFSET * (1 + after_training)


def env_name(experiment: Experiment) -> str:
    """Returns the environment's id, or the name of what makes it."""
    return objects.short_name(experiment.env)


def config_of(experiment: Experiment) -> Config:
    """Returns the bindings that an experiment was made from."""
    config: Config = vars(experiment)["_origin"][0]
    return config


def from_config(config: Config, **settings: Any) -> Experiment:
    """Returns the experiment that some bindings describe, with `settings` on top."""
    return Experiment(**settings, _origin=(config, {}))


def _as_list(values: Any) -> list[str]:
    is_one = isinstance(values, str | os.PathLike)
    return [os.fspath(value) for value in ([values] if is_one else values)]


def load_config(
    config: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    bindings: Sequence[str] = (),
    **settings: Any,
) -> Experiment:
    """Reads an experiment from gin files. The program's own gin config is neither used nor changed.

    Args:
        config: The name of a bundled config, such as "cartpole_per", or a gin file, or several.
        bindings: Gin statements, which win over the files.
        **settings: Arguments of `Experiment`, which win over both.

    Returns:
        The experiment, which keeps the bindings for its runs.

    Raises:
        ValueError: If a file is missing, or a statement or a setting is wrong.
        TypeError: If `Experiment` has no such argument.
    """
    return read(_as_list(config), _as_list(bindings), settings)


def read(
    files: Sequence[str],
    bindings: Sequence[str],
    settings: Mapping[str, Any],
    needed: Collection[str] | None = None,
) -> Experiment:
    """Does what `load_config` does. A run's config may lack objects that are not `needed`."""
    config = binding_lists.read(files, bindings)
    given = {*config.chosen(), *(f"Experiment.{name}" for name in settings)}
    for file in files:
        folder.require_objects(folder.path_of(file), given, needed)
    name = f"Experiment.name = {'+'.join(Path(file).stem for file in files) or None!r}"
    return from_config(binding_lists.statements([name], Source.BUNDLED) + config, **settings)
