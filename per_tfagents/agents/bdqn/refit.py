"""Refits the heads to a dataset, chunk by chunk."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf
from tf_agents.trajectories import trajectory

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn import chunks, evidence, health, noise, posterior, q_function, targets

# Sweeps reuse the features of a dataset that fits in this much memory, and recompute any other's.
_SWEEP_CACHE_BYTES = 512 * 2**20
_SAME_ROWS_TOLERANCE = 1e-3  # Well above the rounding of a chunk's float32 sums.
_LEAST_VALUE_SQUARE = 1e-6  # Of the prior variance. It keeps the noise above 0 if all targets are.


class _Sums(NamedTuple):
    """The number of rows, the sum of their squared targets, and the range of their rewards."""

    rows: int = 0
    squares: float = 0.0
    least_reward: float = math.inf
    most_reward: float = -math.inf

    def plus(self, rows: float, squares: float, least: float, most: float) -> "_Sums":
        """Returns the sums with those of further rows."""
        rewards = min(self.least_reward, least), max(self.most_reward, most)
        return _Sums(self.rows + int(rows), self.squares + squares, *rewards)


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

        # The number of rows is left open, so that no dataset or chunk causes a new trace.
        chunk = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, window_length, *spec.shape], spec.dtype),
            window_spec._replace(policy_info=()),
        )
        whitening = tf.TensorSpec(bellman.online.whitening.shape)
        traced = functools.partial(tf.function, autograph=False)  # It would add seconds.
        self._gather = traced(self._gather_chunk, input_signature=[chunk])
        self._prepare = traced(self._prepare_chunk, input_signature=[chunk, whitening])
        self._measure = traced(self._measure_chunk, input_signature=[chunk])
        self._sweep = traced(self._sweep_rows, reduce_retracing=True)

    @property
    def noise_variance(self) -> float | tf.Variable:
        """The variance of a target, which is a variable if refits estimate it."""
        return self._heads.noise_variance

    def __call__(self, read: chunks.Reader) -> health.Fit:
        """Refits, changing nothing on an error."""
        noise_variance = self._heads.noise_variance
        if not isinstance(noise_variance, tf.Variable):
            return self._refit(read)
        before = noise_variance.numpy()
        try:
            return self._refit(read)
        except BaseException:
            noise_variance.assign(before)
            raise

    def _gather_all(
        self, read: chunks.Reader
    ) -> tuple[evidence.Evidence, _Sums, trajectory.Trajectory]:
        """Returns the evidence of all chunks, their sums, and the first chunk with any rows."""
        total, sums, sample = self._heads.kept_evidence().times(0), _Sums(), None
        for chunk in read():
            new, actions_known, more = self._gather(chunk)
            graphs.require(actions_known, chunks.UNKNOWN_ACTION)
            total, sums = total.plus(new), sums.plus(*more.numpy())
            sample = chunk if sample is None and sums.rows else sample
        if not sums.rows:
            raise ValueError(chunks.EMPTY)
        graphs.require(total.is_finite(), chunks.NOT_FINITE)
        return total, sums, sample

    def _refit(self, read: chunks.Reader) -> health.Fit:
        new, sums, sample = self._gather_all(read)
        if isinstance(self._heads.noise_variance, tf.Variable):
            self._estimate_noise(new, sums)
        kept = self._heads.kept_evidence()
        total = kept.plus(new)
        factor = self._heads.factorize(total.gram)
        exact_whitening = evidence.whitening(factor)
        whitening = tf.cast(exact_whitening, tf.float32)
        if self._sweeps > 1:
            rows_of = self._row_reader(read, whitening, sums.rows)
            self._check_same_rows(rows_of(), new.gram)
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
        return self._describe(sample, exact_whitening, sums)

    def _estimate_noise(self, new: evidence.Evidence, sums: _Sums) -> None:
        """Sets the noise variance from the residuals of the first sweep's targets."""
        heads, variable = self._heads, self._heads.noise_variance
        assert isinstance(variable, tf.Variable)
        value_square = max(sums.squares / sums.rows, _LEAST_VALUE_SQUARE * heads.prior_variance)
        for _ in range(noise.MOST_ROUNDS):
            factor = heads.factorize(new.gram)
            mean = heads.solve(factor, new.moment)
            explained = tf.reduce_sum(mean * (2 * new.moment - tf.linalg.matvec(new.gram, mean)))
            squares, whitening = sums.squares - float(explained), evidence.whitening(factor).numpy()
            estimate = noise.estimate(
                squares, sums.rows, whitening, heads.prior_variance, value_square
            )
            if noise.is_close(estimate, noise.read(variable)):
                return
            variable.assign(estimate)

    def _describe(
        self, sample: trajectory.Trajectory, whitening: tf.Tensor, sums: _Sums
    ) -> health.Fit:
        features, actions, values, bonuses = (x.numpy() for x in self._measure(sample))
        return health.Fit(
            features,
            actions,
            values,
            bonuses,
            whitening.numpy(),
            self._heads.prior_variance,
            noise.read(self._heads.noise_variance),
            sums.most_reward - sums.least_reward,
        )

    def _measure_chunk(self, chunk: trajectory.Trajectory) -> tuple[tf.Tensor, ...]:
        online = self._bellman.online
        batch = tf.nest.map_structure(lambda x: x[: health.SAMPLE_SIZE], self._transitions(chunk))
        features, _ = online.encode(batch.start.observation, batch.start.step_type)
        values = online.values(features)
        bonuses = tf.zeros_like(values) + self._bellman.bonus(features, online.whitening)
        taken = (q_function.select(each, batch.action) for each in (values, bonuses))
        return features, batch.action, *taken

    def _row_reader(
        self,
        read: chunks.Reader,
        whitening: tf.Tensor,
        num_rows: int,
    ) -> Callable[[], Iterable[_SweepRows]]:
        def compute() -> Iterator[_SweepRows]:
            return (self._prepare(chunk, whitening) for chunk in read())

        row_bytes = 2 * self._bellman.online.num_weights * tf.float32.size
        if num_rows * row_bytes > _SWEEP_CACHE_BYTES:
            return compute
        cached = list(compute())
        return lambda: cached

    def _check_same_rows(self, parts: Iterable[_SweepRows], gram: tf.Tensor) -> None:
        """New targets fit the factor only if their rows are the ones that it was made from."""
        expected = tf.linalg.diag_part(gram)
        seen = sum(self._squares(rows.features, rows.action) for rows in parts)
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
        target, reward = (tf.cast(x, tf.float64) for x in (self._bellman(batch), batch.reward))
        new = evidence.gather(features, batch.action, target, online.num_actions)
        actions_known = tf.reduce_all((batch.action >= 0) & (batch.action < online.num_actions))
        rows, squares = tf.cast(tf.size(target), tf.float64), tf.reduce_sum(target**2)
        sums = tf.stack([rows, squares, tf.reduce_min(reward), tf.reduce_max(reward)])
        return new, actions_known, sums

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
