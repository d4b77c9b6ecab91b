"""Refits the heads to a dataset, chunk by chunk."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf
from tf_agents.trajectories import trajectory

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn import evidence, posterior, q_function, targets

_CHUNK_ITEMS = 1024
# Sweeps reuse the features of a dataset that fits in this much memory, and recompute any other's.
_SWEEP_CACHE_BYTES = 512 * 2**20
_SAME_ROWS_TOLERANCE = 1e-3  # Well above the rounding of a chunk's float32 sums.


class _SweepRows(NamedTuple):
    """The part of a chunk of transitions that stays the same from sweep to sweep."""

    features: tf.Tensor
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_features: tf.Tensor
    next_bonus: tf.Tensor
    next_mask: tf.Tensor | None


class Refit(tf.Module):
    """Fits the regression to Bellman targets, and hands the posterior to the online Q-function.

    The first sweep regresses on the targets that training uses. Each further one bootstraps from
    the sweep before it. The features stay the same, so all sweeps share one Cholesky factor.
    """

    def __init__(
        self,
        heads: posterior.Posterior,
        bellman: targets.BellmanTargets,
        window_spec: trajectory.Trajectory,
        window_length: int,
        sweeps: int,
    ) -> None:
        super().__init__(name="refit")
        self._heads = heads
        self._bellman = bellman
        self._sweeps = sweeps
        self._window_length = window_length

        # The number of rows is left open, so that no dataset or chunk causes a new trace.
        chunk = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, window_length, *spec.shape], spec.dtype),
            window_spec._replace(policy_info=()),
        )
        whitening = tf.TensorSpec(bellman.online.whitening.shape)
        traced = functools.partial(tf.function, autograph=False)  # It would add seconds.
        self._gather = traced(self._gather_chunk, input_signature=[chunk])
        self._prepare = traced(self._prepare_chunk, input_signature=[chunk, whitening])
        self._sweep = traced(self._sweep_rows, reduce_retracing=True)

    def __call__(self, dataset: tf.data.Dataset) -> trajectory.Trajectory:
        """Refits, changing nothing on an error. Returns the first chunk, as a sample."""
        chunks = self._chunk_reader(dataset)
        kept = total = self._heads.kept_evidence()
        sample, num_rows = None, 0
        for chunk in chunks():
            new, actions_known, rows = self._gather(chunk)
            graphs.require(actions_known, "The dataset holds an action outside the action spec.")
            total, num_rows = total.plus(new), num_rows + int(rows)
            sample = chunk if sample is None else sample
        if not num_rows:
            raise ValueError("The dataset holds no transitions to fit the posterior to.")
        graphs.require(
            total.is_finite(),
            "The evidence is not finite, so the posterior was left unchanged: an observation or "
            "reward is NaN or inf, or the feature network has diverged.",
        )

        factor = self._heads.factorize(total.gram)
        whitening = tf.cast(evidence.whitening(factor), tf.float32)
        if self._sweeps > 1:
            rows_of = self._row_reader(chunks, whitening, num_rows)
            self._check_same_rows(rows_of(), total.gram - kept.gram)
            for _ in range(self._sweeps - 1):
                mean = tf.cast(self._heads.solve(factor, total.moment), tf.float32)
                moment = sum((self._sweep(rows, mean) for rows in rows_of()), kept.moment)
                total = total._replace(moment=moment)
            graphs.require(
                total.is_finite(),
                "The Bellman sweeps diverged, so the posterior was left unchanged. Lower "
                "refit_sweeps or prior_variance.",
            )

        self._heads.assign(total, factor)
        online = self._bellman.online
        online.mean.assign(tf.cast(self._heads.mean, tf.float32))
        online.whitening.assign(whitening)
        if self._sweeps > 1:
            # Older targets would train the features to undo the sweeps.
            self._bellman.target.update_towards(online)
        return sample

    def _chunk_reader(
        self, dataset: tf.data.Dataset
    ) -> Callable[[], Iterator[trajectory.Trajectory]]:
        """Checks the dataset, and returns a function that reads it as chunks [b, T, ...]."""
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                "fit_posterior takes a tf.data.Dataset, such as replay.snapshot(n), but got "
                f"{type(dataset).__name__}."
            )
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The dataset never ends. Pass replay.snapshot(n), not as_dataset().")
        spec = _experience(dataset.element_spec)
        shape = spec.step_type.shape
        if shape.rank not in (1, 2) or shape[-1] not in (None, self._window_length):
            raise ValueError(
                f"The dataset needs windows of n_step_update + 1 = {self._window_length} steps, "
                f"shaped [T, ...] or [B, T, ...], but its step_type has shape {shape}."
            )
        if shape.rank == 1:
            dataset = dataset.batch(_CHUNK_ITEMS)
        return lambda: (_experience(item)._replace(policy_info=()) for item in dataset)

    def _row_reader(
        self,
        chunks: Callable[[], Iterator[trajectory.Trajectory]],
        whitening: tf.Tensor,
        num_rows: int,
    ) -> Callable[[], Iterable[_SweepRows]]:
        def compute() -> Iterator[_SweepRows]:
            return (self._prepare(chunk, whitening) for chunk in chunks())

        row_bytes = 2 * self._bellman.online.num_weights * tf.float32.size
        if num_rows * row_bytes > _SWEEP_CACHE_BYTES:
            return compute
        cached = list(compute())
        return lambda: cached

    def _check_same_rows(self, chunks: Iterable[_SweepRows], gram: tf.Tensor) -> None:
        """New targets fit the factor only if their rows are the ones that it was made from."""
        expected = tf.linalg.diag_part(gram)
        seen = sum(self._squares(rows.features, rows.action) for rows in chunks)
        graphs.require(
            tf.norm(seen - expected) <= _SAME_ROWS_TOLERANCE * tf.norm(expected),
            "The dataset gave other items when it was read again. With refit_sweeps above 1, pass "
            "replay.snapshot(n), or add .cache().",
        )

    def _squares(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        squares = tf.math.unsorted_segment_sum(
            tf.square(features), action, self._bellman.online.num_actions
        )
        return tf.cast(squares, tf.float64)

    def _transitions(self, chunk: trajectory.Trajectory) -> targets.Transitions:
        """Leaves out windows that start on an episode's boundary step, as stock buffers hold."""
        batch = self._bellman.transitions(chunk)
        real = tf.where(~batch.start.is_last())[:, 0]
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, real), batch)

    def _gather_chunk(
        self, chunk: trajectory.Trajectory
    ) -> tuple[evidence.Evidence, tf.Tensor, tf.Tensor]:
        online = self._bellman.online
        batch = self._transitions(chunk)
        features, _ = online.encode(batch.start.observation, batch.start.step_type)
        new = evidence.gather(features, batch.action, self._bellman(batch), online.num_actions)
        actions_known = tf.reduce_all((batch.action >= 0) & (batch.action < online.num_actions))
        return new, actions_known, tf.size(batch.action)

    def _prepare_chunk(self, chunk: trajectory.Trajectory, whitening: tf.Tensor) -> _SweepRows:
        online = self._bellman.online
        batch = self._transitions(chunk)
        features, _ = online.encode(batch.start.observation, batch.start.step_type)
        next_features, mask = online.encode(batch.end.observation, batch.end.step_type)
        bonus = self._bellman.bonus(next_features, whitening)
        return _SweepRows(
            features, batch.action, batch.reward, batch.discount, next_features, bonus, mask
        )

    def _sweep_rows(self, rows: _SweepRows, mean: tf.Tensor) -> tf.Tensor:
        values = tf.matmul(rows.next_features, mean, transpose_b=True) + rows.next_bonus
        value = q_function.select(values, q_function.best_action(values, rows.next_mask))
        target = rows.reward + rows.discount * value
        return evidence.moment(rows.features, rows.action, target, mean.shape[0])


def _experience(element: object) -> trajectory.Trajectory:
    """Returns the trajectory in a dataset's element, which is one or is `(trajectory, info)`."""
    if isinstance(element, trajectory.Trajectory):
        return element
    if isinstance(element, tuple) and element and isinstance(element[0], trajectory.Trajectory):
        return element[0]
    raise TypeError(
        f"The dataset must yield Trajectory or (Trajectory, info), but yields {element!r}."
    )
