"""The Bayesian DDQN agent."""

import gin
import numpy as np
import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.dqn import dqn_agent
from tf_agents.networks import network
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory
from tf_agents.typing import types
from tf_agents.utils import common, eager_utils, nest_utils

from per_tfagents._util import checks, gin_names, limits
from per_tfagents.agents import sample_losses
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn import policies, posterior, q_function, randomness, refit, targets

_HISTOGRAM_STATES = 256

# TF-Agents leaves its losses unregistered, so a config could not choose `td_errors_loss_fn`.
gin.external_configurable(common.element_wise_huber_loss)
gin.external_configurable(common.element_wise_squared_loss)


@gin.configurable(module=gin_names.BDQN_AGENT)
class BdqnAgent(tf_agent.TFAgent):
    """Double DQN whose last layer is a Bayesian linear regression for each action.

    `train` fits the features by gradient descent, under the posterior mean. `fit_posterior` fits
    the heads to the features, and must be called every `refit_period` train steps, as
    `make_train_step` does. `policy` is greedy on the mean, and `collect_policy` explores.

    With `optimism=0` and `refit_sweeps=1` the targets are those of BDQN as published. The arguments
    that are not listed mean what they do in `DqnAgent`.

    Args:
        time_step_spec: The environment's time step spec.
        action_spec: A scalar, bounded integer spec with minimum 0.
        feature_network: Any network without state that maps observations to [B, D].
        optimizer: Trains the feature network.
        exploration: The collect policy's rule, such as `ThompsonSampling()`.
        prior_variance: The variance of each head weight before any evidence.
        noise_variance: The variance of a target around the regression, in scaled reward units.
        use_bias: Appends a constant 1 to the features.
        optimism: This many posterior standard deviations are added to the next state's values in
            every target, so that distant uncertainty draws the agent to it.
        refit_period: The number of train steps between refits.
        refit_items: The largest number of replay items to refit on.
        refit_coverage: On Reverb, a refit stops searching once it has found this share of the
            buffer's items. Reverb can only draw at random, so finding all N items takes about
            N ln N draws, and finding 80% takes 1.6 N. An in-graph buffer always gives all.
        refit_sweeps: The number of Bellman backups in a refit. With more than one, a refit ends
            with a full update of the target network and heads.
        forgetting_factor: The share of earlier evidence that a refit keeps. 0 refits from the
            prior.
        include_noise: Adds `noise_variance` to the variance that `UpperConfidenceBound`,
            `InformationDirected` and the statistics see.
        emit_action_statistics: Makes `action_statistics` the collect policy's info, which is then
            stored with every step.
        target_feature_network: The target network, if `feature_network.copy()` will not do.
        seed: Seeds the initial heads and the exploration. None follows `tf.random.set_seed`.

    Raises:
        TypeError: If `exploration` is not a rule, or `feature_network` is not a `Network`.
        ValueError: If a number is out of range, the actions are not discrete and scalar, or the
            network is recurrent or gives no features [B, D].
    """

    def __init__(
        self,
        time_step_spec: ts.TimeStep,
        action_spec: types.TensorSpec,
        feature_network: network.Network,
        optimizer: types.Optimizer,
        *,
        exploration: rules.Exploration,
        prior_variance: float = 1.0,
        noise_variance: float = 1.0,
        use_bias: bool = True,
        optimism: float = 0.0,
        refit_period: int = 1000,
        refit_items: int = 20_000,
        refit_coverage: float = 1.0,
        refit_sweeps: int = 1,
        forgetting_factor: float = 0.0,
        include_noise: bool = False,
        emit_action_statistics: bool = False,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        n_step_update: int = 1,
        target_feature_network: network.Network | None = None,
        target_update_tau: float = 1.0,
        target_update_period: int = 1,
        td_errors_loss_fn: types.LossFn | None = None,
        gamma: float = 1.0,
        reward_scale_factor: float = 1.0,
        gradient_clipping: float | None = None,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        train_step_counter: tf.Variable | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        tf.Module.__init__(self, name=name)
        if not isinstance(exploration, rules.Exploration):
            raise TypeError(
                "exploration must be an instance of a rule, such as ThompsonSampling() "
                f"(in gin, @ThompsonSampling()), but is {exploration!r}."
            )
        self._optimizer = optimizer
        self._gamma = checks.fraction("gamma", gamma)
        self._n_step_update = n_step_update = checks.integer("n_step_update", n_step_update)
        self._refit_period = checks.integer("refit_period", refit_period)
        self._refit_items = checks.integer("refit_items", refit_items)
        self._refit_coverage = checks.number("refit_coverage", refit_coverage, 0, 1, above=True)
        self._td_errors_loss_fn = td_errors_loss_fn or common.element_wise_huber_loss
        self._gradient_clipping = gradient_clipping
        if gradient_clipping is not None:
            checks.positive("gradient_clipping", gradient_clipping)
        checks.number("optimism", optimism)
        refit_sweeps = checks.integer("refit_sweeps", refit_sweeps, 1, limits.REFIT_SWEEPS)
        checks.fraction("target_update_tau", target_update_tau)
        target_update_period = checks.integer("target_update_period", target_update_period)

        time_step_spec = tensor_spec.from_spec(time_step_spec)
        action_spec = tensor_spec.from_spec(action_spec)
        num_actions = _num_actions(action_spec)
        splitter = observation_and_action_constraint_splitter
        input_spec = _network_input_spec(time_step_spec.observation, splitter, num_actions)
        num_features = _num_features(feature_network, input_spec)
        target_feature_network = common.maybe_copy_target_network_with_checks(
            feature_network, target_feature_network, "TargetFeatures", input_spec
        )
        num_weights = num_features + bool(use_bias)
        heads = posterior.Posterior(
            num_weights, num_actions, prior_variance, noise_variance, forgetting_factor, seed=0
        )

        # Under the prior's mean, zero, the features would get no gradient until the first refit.
        initial_mean = tf.random.stateless_normal(
            [num_actions, num_weights], [randomness.resolve_seed(seed), 0], stddev=num_weights**-0.5
        )
        self._online, self._target = online, target = [
            q_function.QFunction(net, splitter, use_bias, initial_mean, prior_variance)
            for net in (feature_network, target_feature_network)
        ]

        def update_target() -> tf.Operation:
            target.update_towards(online, target_update_tau, uncertainty=optimism > 0)
            return tf.no_op()

        self._update_target = common.Periodically(update_target, target_update_period)
        super().__init__(
            time_step_spec,
            action_spec,
            policy=policies.PosteriorMeanPolicy(time_step_spec, action_spec, online),
            collect_policy=policies.ExploringPolicy(
                time_step_spec,
                action_spec,
                online,
                exploration,
                added_variance=noise_variance if include_noise else 0.0,
                emit_statistics=emit_action_statistics,
                seed=seed,
            ),
            train_sequence_length=n_step_update + 1,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        exploration.follow(self.train_step_counter)
        self.policy.share_checkpoints_with(self.collect_policy)
        self._bellman = targets.BellmanTargets(
            online,
            target,
            time_step_spec,
            action_spec,
            gamma=self._gamma,
            n_step_update=n_step_update,
            reward_scale_factor=reward_scale_factor,
            optimism=optimism,
        )
        self._refit = refit.Refit(
            heads, self._bellman, self.collect_data_spec, n_step_update + 1, refit_sweeps
        )

    @property
    def refit_period(self) -> int:
        """The number of train steps between calls of `fit_posterior`."""
        return self._refit_period

    @property
    def refit_items(self) -> int:
        """The largest number of replay items to pass to `fit_posterior`."""
        return self._refit_items

    @property
    def refit_coverage(self) -> float:
        """The `min_coverage` of the snapshot to pass to `fit_posterior`."""
        return self._refit_coverage

    def fit_posterior(self, dataset: tf.data.Dataset) -> None:
        """Refits the heads to the present features, and writes the statistics' histograms.

        Args:
            dataset: A finite dataset such as `replay.snapshot(n)`, the same at each reading. It
                yields `Trajectory` or `(Trajectory, info)`, as windows [T, ...] or chunks
                [b, T, ...]. Items should be distinct and uniformly chosen: each counts as new
                evidence.

        Raises:
            ValueError: If the dataset is empty or endless, or the evidence is not finite. The
                posterior is then unchanged.
            TypeError: If it is not a dataset of trajectories.
            RuntimeError: If this is called inside a `tf.function`.
        """
        if not tf.executing_eagerly():
            raise RuntimeError("Call fit_posterior eagerly, outside tf.function.")
        sample = self._refit(dataset)
        if self.summaries_enabled and tf.summary.should_record_summaries():
            self._write_histograms(sample)

    def action_statistics(self, observation: types.NestedTensor) -> rules.ActionStatistics:
        """Returns `mean`, `std`, `regret`, `information_gain` and `ids_score`, each [B, A].

        The last three follow the agent's rule if that is `InformationDirected`, and otherwise
        `InformationDirected()` with its defaults.

        Args:
            observation: A batch of observations, with their masks if there is a splitter.

        Raises:
            ValueError: If the observations do not have exactly one batch axis.
        """
        spec = self.time_step_spec.observation
        observation = nest_utils.map_structure_up_to(
            spec, lambda value, s: tf.cast(value, s.dtype), observation, spec
        )
        if nest_utils.get_outer_rank(observation, spec) != 1:
            raise ValueError("action_statistics takes a batch of observations, shaped [B, ...].")
        return self.collect_policy.statistics(self.collect_policy.belief(observation))

    def _write_histograms(self, sample: trajectory.Trajectory) -> None:
        start = tf.nest.map_structure(lambda tensor: tensor[:_HISTOGRAM_STATES, 0], sample)
        belief = self.collect_policy.belief(start.observation, start.step_type)
        allowed = True if belief.mask is None else belief.mask.numpy()
        for name, tensor in self.collect_policy.statistics(belief)._asdict().items():
            values = tensor.numpy()
            shown = allowed & np.isfinite(values)
            for action in range(values.shape[1]):
                # One op, where `tf.summary.histogram` runs dozens and would outweigh a small refit.
                histogram = tf.raw_ops.HistogramSummary(
                    tag=f"Posterior/{name}/action_{action}", values=values[shown[:, action], action]
                )
                tf.summary.experimental.write_raw_pb(histogram, step=self.train_step_counter)

    def _initialize(self) -> None:
        self._target.update_towards(self._online)

    def _train(
        self, experience: types.NestedTensor, weights: types.Tensor | None
    ) -> tf_agent.LossInfo:
        variables = self._online.network.trainable_weights
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            loss_info = self._loss(experience, weights, training=True)
        tf.debugging.check_numerics(loss_info.loss, "Loss is inf or nan")
        if variables:  # Fixed features leave all learning to the regression.
            gradients = tape.gradient(loss_info.loss, variables)
            grads_and_vars = list(zip(gradients, variables, strict=True))
            if self._gradient_clipping is not None:
                grads_and_vars = eager_utils.clip_gradient_norms(
                    grads_and_vars, self._gradient_clipping
                )
            if self.summarize_grads_and_vars:
                eager_utils.add_variables_summaries(grads_and_vars, self.train_step_counter)
                eager_utils.add_gradients_summaries(grads_and_vars, self.train_step_counter)
            self._optimizer.apply_gradients(grads_and_vars)
        self.train_step_counter.assign_add(1)
        self._update_target()
        return loss_info

    def _loss(
        self,
        experience: types.NestedTensor,
        weights: types.Tensor | None = None,
        training: bool = False,
    ) -> tf_agent.LossInfo:
        batch = self._bellman.transitions(experience)
        if weights is not None:
            weights = tf.cast(weights, tf.float32)
            if weights.shape.rank and not weights.shape.is_compatible_with(batch.reward.shape):
                raise ValueError(
                    f"weights must have shape [B] = {batch.reward.shape}, but have {weights.shape}."
                )
        td_targets = self._bellman(batch)
        features, _ = self._online.encode(batch.start.observation, batch.start.step_type, training)
        q_values = q_function.select(self._online.values(features), batch.action)

        # Stock buffers also hold windows that start on the boundary between two episodes.
        valid = tf.cast(~batch.start.is_last(), tf.float32)
        td_error = valid * (td_targets - q_values)
        td_loss = valid * sample_losses.per_sample(self._td_errors_loss_fn, td_targets, q_values)
        losses = common.aggregate_losses(
            per_example_loss=td_loss,
            sample_weight=weights,
            regularization_loss=self._online.network.losses,
        )
        scalars = {
            "td_loss": losses.weighted,
            "reg_loss": losses.regularization,
            "total_loss": losses.total_loss,
        }
        common.summarize_scalar_dict(scalars, self.train_step_counter, name_scope="Losses/")
        if self.debug_summaries:
            common.generate_tensor_summaries("td_error", td_error, self.train_step_counter)
            common.generate_tensor_summaries("q_values", q_values, self.train_step_counter)
        return tf_agent.LossInfo(losses.total_loss, dqn_agent.DqnLossInfo(td_loss, td_error))


def _num_actions(spec: types.NestedTensorSpec) -> int:
    if not (
        isinstance(spec, tensor_spec.BoundedTensorSpec)
        and spec.dtype.is_integer
        and spec.shape.rank == 0
        and spec.minimum == 0
    ):
        raise ValueError(
            "BdqnAgent needs discrete actions: one scalar, bounded integer spec with minimum 0, "
            f"but action_spec is {spec}."
        )
    return int(spec.maximum) + 1


def _network_input_spec(
    observation_spec: types.NestedTensorSpec, splitter: types.Splitter | None, num_actions: int
) -> types.NestedTensorSpec:
    if splitter is None:
        return observation_spec
    input_spec, mask_spec = splitter(observation_spec)
    if isinstance(mask_spec, tf.TensorSpec) and mask_spec.shape != [num_actions]:
        raise ValueError(
            f"The action mask must have shape [{num_actions}], but has {mask_spec.shape}."
        )
    return input_spec


def _num_features(feature_network: network.Network, input_spec: types.NestedTensorSpec) -> int:
    if not isinstance(feature_network, network.Network):
        raise TypeError(
            "feature_network must be a TF-Agents Network, such as MlpFeatures or a "
            f"tf_agents.networks.Sequential of Keras layers, but is {feature_network!r}."
        )
    if tf.nest.flatten(feature_network.state_spec):
        raise ValueError("BdqnAgent does not support a recurrent feature_network.")
    spec = feature_network.create_variables(input_spec)
    if not (isinstance(spec, tf.TensorSpec) and spec.shape.rank == 1 and spec.dtype.is_floating):
        raise ValueError(
            "feature_network must give floating-point features shaped [B, D], but for one "
            f"observation it gives {spec}."
        )
    return int(spec.shape[0])
