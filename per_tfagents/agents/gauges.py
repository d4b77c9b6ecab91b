"""Averages what an agent's gradient steps see, for a run's metrics."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent

from per_tfagents._compat import graphs, stock_agents
from per_tfagents.agents import rewards

_NAMES = ("mean_value", "td_error", "gradient_norm")
_noted: contextvars.ContextVar[dict[str, tf.Tensor] | None] = contextvars.ContextVar(
    "noted", default=None
)


def note(**tensors: tf.Tensor) -> None:
    """Offers a batch's `mean_value`, `td_error` or `gradient_norm` to whoever is recording."""
    if (noted := _noted.get()) is not None:
        noted.update(tensors)


class Gauges:
    """The means of those three over the gradient steps since the last report."""

    def __init__(self, agent: TFAgent) -> None:
        self._agent = agent
        with tf.device(agent.train_step_counter.device):
            self._sums = graphs.variable(np.zeros((len(_NAMES), 2)), tf.float64, "gauges")

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Returns a block in which to trace one gradient step."""
        noted: dict[str, tf.Tensor] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(_noted.reset, _noted.set(noted))
            if (optimizer := stock_agents.value_optimizer(self._agent)) is not None:
                stack.enter_context(stock_agents.overridden(optimizer, "apply_gradients", _noting))
            yield
        unit, graph = rewards.unit_of(self._agent), tf.compat.v1.get_default_graph()
        rows = []
        for name in _NAMES:  # What was noted inside a branch cannot be read here.
            is_known = getattr(noted.get(name), "graph", None) is graph
            values = tf.cast(noted[name], tf.float32) if is_known else tf.zeros([])
            mean = tf.reduce_mean(tf.abs(values) if name == "td_error" else values)
            rows.append(
                [mean * (unit() if unit and name != "gradient_norm" else 1), 1.0 * is_known]
            )
        self._sums.assign_add(tf.cast(tf.convert_to_tensor(rows), tf.float64))

    def report(self) -> dict[str, float | None]:
        """Returns the means and the present chance of a random action, and starts anew."""
        sums = graphs.read(self._sums).tolist()
        self._sums.assign(np.zeros(self._sums.shape))
        means = {k: total / n if n else None for k, (total, n) in zip(_NAMES, sums, strict=True)}
        return means | {"exploration_rate": stock_agents.epsilon(self._agent)}


def _noting(apply_gradients: Callable[..., Any]) -> Callable[..., Any]:
    def apply(grads_and_vars: Iterable[tuple[Any, tf.Variable]], *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        note(gradient_norm=tf.linalg.global_norm([g for g, _ in pairs if g is not None]))
        return apply_gradients(pairs, *args, **kwargs)

    return apply
