"""Checks the settings of a BDQN's model, whose defaults depend on whether it has a value scale."""

from __future__ import annotations

from typing import NamedTuple

from per_tfagents._util import checks, limits
from per_tfagents.agents.bdqn import noise

_SCALED_SWEEPS = 4


class Model(NamedTuple):
    """The arguments of `BdqnAgent` of the same names. A `noise_variance` of None is estimated."""

    value_scale: float | None
    prior_variance: float
    noise_variance: float | None
    optimism: float
    advantage_learning: float
    thompson_targets: bool
    refit_sweeps: int
    forgetting_factor: float


def checked(
    *,
    value_scale: float | None,
    prior_variance: float,
    noise_variance: float | str | None,
    optimism: float | None,
    advantage_learning: float,
    thompson_targets: bool,
    refit_sweeps: int | None,
    forgetting_factor: float,
) -> Model:
    """Returns the settings with their defaults filled in.

    Raises:
        ValueError: If a number is out of range, or two settings do not go together.
    """
    is_scaled = value_scale is not None
    if noise_variance is None:
        noise_variance = "auto" if is_scaled else 1.0
    if refit_sweeps is None:
        refit_sweeps = _SCALED_SWEEPS if is_scaled else 1
    model = Model(
        value_scale=checks.positive("value_scale", value_scale) if is_scaled else None,
        prior_variance=checks.positive("prior_variance", prior_variance),
        noise_variance=noise.checked(noise_variance),
        optimism=checks.number("optimism", float(is_scaled) if optimism is None else optimism),
        advantage_learning=checks.fraction("advantage_learning", advantage_learning),
        thompson_targets=checks.boolean("thompson_targets", thompson_targets),
        refit_sweeps=checks.integer("refit_sweeps", refit_sweeps, 1, limits.REFIT_SWEEPS),
        forgetting_factor=forgetting_factor,
    )
    if is_scaled and (model.thompson_targets or forgetting_factor):
        raise ValueError("thompson_targets and forgetting_factor need value_scale=None.")
    if model.advantage_learning and not is_scaled:
        raise ValueError("advantage_learning needs value_scale.")
    return model
