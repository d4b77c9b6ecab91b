"""How an error becomes a priority p. Item i is drawn with chance p_i^alpha / sum_k p_k^alpha."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, ClassVar

import gin
import tensorflow as tf

from per_tfagents._util import checks
from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schedules import Scheduled

# Reverb's sum tree is updated by differences, so it stays exact only while the masses p^alpha
# span a bounded range. Twelve decades leave four digits of float64 for the smallest.
_MASS_DECADES = 6.0
_MAX_PRIORITY_DECADES = 30.0  # Keeps priorities finite in float32 when alpha is near 0.


class Scheme:
    """The rule that turns errors into priorities. Subclass it to write your own.

    A subclass sets `alpha` and defines `priorities`. The `tf.Variable`s among its attributes are
    saved and restored with the buffer. Make them in `__init__`.

    Attributes:
        alpha: Item i is drawn with chance p_i^alpha / sum_k p_k^alpha.
        weighted: Whether draws come with importance weights. If not, every weight is 1.
        rerank_period: If set, `priorities` is given each error's rank in place of the error, with
            1 for the largest. An updated item takes the rank that its error has in the last sort,
            and all items are sorted again after this many updates.
        needs: The signals that `priorities` takes by keyword. Each is float64 `[B]`, but for
            "experience", which is the batch. The buffer gives "priority", "age", "times_sampled"
            and "episode_step", and "signed_error" comes with the errors. Any other name, such as
            "target_error" or "uncertainty", comes from the agent's adapter.
    """

    alpha: Scheduled
    weighted: ClassVar[bool] = True
    rerank_period: int | None = None
    needs: ClassVar[tuple[str, ...]] = ()

    def priorities(self, errors: tf.Tensor, *args: Any, **signals: Any) -> tf.Tensor:
        """Returns a priority for each error. It is traced, and usually compiled with XLA.

        Args:
            errors: `[B]` float64 absolute errors, all finite.
            *args: Never given. They let a type checker accept a subclass's own arguments.
            **signals: Those that `needs` names.

        Returns:
            `[B]` priorities, before alpha is applied. They are clipped like any priority, and one
            that is NaN, infinite or negative is skipped and counted.
        """
        raise NotImplementedError

    def reset(self) -> None:
        """Is called when the buffer is cleared. Override it to reset your variables."""


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Proportional(Scheme):
    """Gives an item the priority |td| + epsilon (Schaul et al. 2015).

    Args:
        alpha: How strongly priorities shape the draws; 0 is uniform. On the in-graph buffer it may
            be a `LinearSchedule`.
        epsilon: Keeps an item with no error from never being drawn again.

    Raises:
        ValueError: If an argument is negative or not finite.
    """

    alpha: Scheduled = 0.6
    epsilon: float = 0.01

    def __post_init__(self) -> None:
        schedules.checked("alpha", self.alpha)
        checks.number("epsilon", self.epsilon)

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        """Returns `errors + epsilon`."""
        return errors + self.epsilon


@gin.configurable
@dataclasses.dataclass(frozen=True)
class RankBased(Scheme):
    """Gives an item the priority 1 / rank of |td|, rank 1 the largest (Schaul et al. 2015).

    Args:
        alpha: How strongly priorities shape the draws; 0 is uniform. On the in-graph buffer it may
            be a `LinearSchedule`.
        rerank_period: All items are sorted after this many gradient steps, and sooner at first,
            while few have an error. In between, an error takes the rank that it has in the last
            sort.

    Raises:
        ValueError: If `alpha` is negative, or `rerank_period` is not a positive integer.
    """

    alpha: Scheduled = 0.7
    rerank_period: int = 1000

    def __post_init__(self) -> None:
        schedules.checked("alpha", self.alpha)
        object.__setattr__(
            self, "rerank_period", checks.integer("rerank_period", self.rerank_period)
        )

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        """Returns 1 / rank. Since `rerank_period` is set, `errors` holds ranks."""
        return 1 / errors


@gin.configurable
@dataclasses.dataclass(frozen=True)
class LossAdjusted(Scheme):
    """Gives an item the priority max(|td|, threshold), with weights of 1 (Fujimoto et al. 2020).

    This is loss-adjusted prioritized replay (LAP).

    Args:
        alpha: How strongly priorities shape the draws; 0 is uniform. On the in-graph buffer it may
            be a `LinearSchedule`.
        threshold: The smallest priority. Use a Huber loss whose kink is here.

    Raises:
        ValueError: If `alpha` is negative, or `threshold` is not positive.
    """

    alpha: Scheduled = 0.4
    threshold: float = 1.0
    weighted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        schedules.checked("alpha", self.alpha)
        checks.positive("threshold", self.threshold)

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        """Returns the errors, raised to `threshold`."""
        return tf.maximum(errors, self.threshold)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Uniform(Scheme):
    """Gives every item the priority 1, which is ordinary uniform replay through the same code."""

    alpha: Scheduled = dataclasses.field(default=0.0, init=False, repr=False)
    weighted: ClassVar[bool] = False

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        """Returns ones."""
        return tf.ones_like(errors)


def checked(scheme: Scheme) -> Scheme:
    """Returns `scheme`, or raises an error that says what it lacks."""
    if not isinstance(scheme, Scheme):
        raise TypeError(
            f"prioritization must be an instance of a Scheme, like Proportional(), got {scheme!r}."
        )
    name = type(scheme).__name__
    schedules.checked(f"{name}.alpha", getattr(scheme, "alpha", None))  # type: ignore[arg-type]
    if scheme.rerank_period is not None:
        checks.integer(f"{name}.rerank_period", scheme.rerank_period)
    if type(scheme).priorities is Scheme.priorities:
        raise TypeError(f"{name} must define priorities(self, errors).")
    if isinstance(scheme.needs, str) or not all(isinstance(x, str) for x in scheme.needs):
        raise TypeError(f"{name}.needs must be a tuple of names, got {scheme.needs!r}.")
    try:
        inspect.signature(scheme.priorities).bind("errors", **dict.fromkeys(scheme.needs))
    except TypeError as error:
        raise TypeError(f"{name}.priorities must take what {name}.needs names: {error}.") from None
    if scheme.needs and scheme.rerank_period is not None:
        raise ValueError(f"{name} cannot have both needs and ranks, since a sort has no signals.")
    return scheme


def variables_of(scheme: Scheme) -> dict[str, tf.Variable]:
    """Finds the variables in a scheme's attributes, also inside lists, dicts and modules."""
    owners = (*reversed(type(scheme).__mro__[:-1]), scheme)
    attributes = {name: value for owner in owners for name, value in vars(owner).items()}
    found: dict[str, tf.Variable] = {}
    for name, value in attributes.items():
        leaves = [] if name.startswith("__") else tf.nest.flatten(value)
        parts = [leaf.variables if isinstance(leaf, tf.Module) else leaf for leaf in leaves]
        variables = [leaf for leaf in tf.nest.flatten(parts) if isinstance(leaf, tf.Variable)]
        found |= {f"{name}_{index}": variable for index, variable in enumerate(variables)}
    return found


def is_pure(scheme: Scheme) -> bool:
    """Returns whether a scheme's priorities follow from the errors alone, whenever it is asked."""
    traced = tf.function(scheme.priorities, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.float64)
    )
    return not (traced.captured_inputs or variables_of(scheme))


def priority_bounds(alpha: float) -> tuple[float, float]:
    """Returns the floor and the cap on priorities, which keep p^alpha within [1e-6, 1e6]."""
    decades = _MASS_DECADES / max(alpha, _MASS_DECADES / _MAX_PRIORITY_DECADES)
    return 10.0**-decades, 10.0**decades


def sequence_error(errors: tf.Tensor, mask: tf.Tensor, eta: float) -> tf.Tensor:
    """Returns eta * max + (1 - eta) * mean of |errors| over real steps (Kapturowski et al. 2019).

    Args:
      errors: `[B, steps]`, signed.
      mask: `[B, steps]`, true on real steps.
      eta: The share of the maximum.

    Returns:
      `[B]`; non-finite where a real step's error is, and 0 where there is no real step.
    """
    sizes = tf.where(mask, tf.abs(errors), tf.zeros_like(errors))
    count = tf.maximum(tf.reduce_sum(tf.cast(mask, errors.dtype), 1), 1)
    return eta * tf.reduce_max(sizes, 1) + (1 - eta) * tf.reduce_sum(sizes, 1) / count
