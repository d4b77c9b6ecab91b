"""The Bayesian DDQN agent."""

import gin
import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.dqn import dqn_agent
from tf_agents.networks import network
from tf_agents.trajectories import time_step as ts
from tf_agents.typing import types
from tf_agents.utils import common, eager_utils, nest_utils

from per_tfagents._util import checks
from per_tfagents.agents import gauges, rewards, weighting
from per_tfagents.agents.bdqn import diagnostics, policies, q_function
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn.auto import AutoRefit
from per_tfagents.agents.bdqn.optimistic import OptimisticRefit
from per_tfagents.agents.bdqn.published import PublishedRefit
from per_tfagents.agents.bdqn.refit import Refit
from per_tfagents.agents.bdqn.settings import Settings

# TF-Agents leaves its losses unregistered, so a config could not choose `td_errors_loss_fn`.
gin.external_configurable(common.element_wise_huber_loss)
gin.external_configurable(common.element_wise_squared_loss)


@gin.configurable
class BdqnAgent(tf_agent.TFAgent):
    """Double DQN whose last layer is a Bayesian linear regression for each action.

    `train` fits the features by gradient descent. `fit_posterior` fits the heads to the features,
    and must be called every `refit_period` gradient steps, as `make_train_step` does. `policy` is
    greedy on the posterior mean, and `collect_policy` explores.

    On a new task, give it `value_scale="auto"`. Without a scale, and with `thompson_targets=True`,
    it has the targets of the BDQN authors' code. The arguments that are not listed mean what they
    do in `DqnAgent`.

    Args:
        time_step_spec: The environment's time step spec.
        action_spec: A scalar, bounded integer spec with minimum 0.
        feature_network: Any network without state that maps observations to [B, D].
        optimizer: Trains the feature network.
        exploration: The collect policy's rule, such as `ThompsonSampling()`.
        value_scale: The prior's standard deviation of every value, and the most that optimism
            promises. "auto" finds it from the rewards, and trains the network as `ValueAgent` does,
            with errors in `reward_unit`; part of a batch of environments then collects greedily.
            A number is the rough size of the best discounted return, in scaled reward units;
            errors are then in units of it, and a refit is the only target update.
        prior_variance: The variance of each head weight before any evidence. With `value_scale`,
            that of each value, in units of its square.
        noise_variance: The variance of a target around the regression, in scaled reward units, or
            "auto" to estimate it at each refit. The default is "auto" with `value_scale`, else 1.
        use_bias: Appends a constant 1 to the features.
        optimism: This many posterior standard deviations are added to the next state's values in
            every target, so that distant uncertainty draws the agent to it. The default is 0. With
            `value_scale` it multiplies a bonus that only the collect policy sees, and is 1.
        advantage_learning: With `value_scale`, a refit lowers each action's target by this share of
            its gap to the best action. That steadies the greedy policy, and understates the values
            of the other actions. The default is 0.9 with "auto", else 0.
        repeat_penalty: While collecting, an action's value falls by this many standard deviations
            for each time that the episode has lately taken it, in the same or a similar state. The
            default is 2 with "auto", else 0.
        thompson_targets: Whether a target's next action is the best under a draw from the
            posterior, rather than under its mean.
        refit_period: The gradient steps between refits. The default is 24 with "auto", else 1,000.
        max_refit_period: With `value_scale`, the period doubles, up to this, whenever a refit's
            work does. So refits take a steady share of time. With "auto" there need be no limit.
        refit_items: The most replay items to refit on. The default is 20,000. With "auto" it is a
            million, but a refit takes no more than hold about 32,000 distinct states, or 512 MiB.
        refit_coverage: On Reverb, a refit stops searching once it has found this share of the
            buffer's items. Reverb can only draw at random, so finding all N items takes about
            N ln N draws, and finding 80% takes 1.6 N. An in-graph buffer always gives all.
        refit_sweeps: The number of Bellman backups in a refit. With more than one, a refit ends
            with a full update of the target network and heads. The default is 4 with
            `value_scale`, else 1.
        forgetting_factor: The share of earlier evidence that a refit keeps. 0 refits from the
            prior.
        include_noise: Adds `noise_variance` to the variance that `UpperConfidenceBound`,
            `InformationDirected` and the statistics see.
        emit_action_statistics: Makes `action_statistics` the collect policy's info, which is then
            stored with every step.
        target_feature_network: The target network, if `feature_network.copy()` will not do. With
            "auto" that must work all the same.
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
        value_scale: float | str | None = None,
        prior_variance: float = 1.0,
        noise_variance: float | str | None = None,
        use_bias: bool = True,
        optimism: float | None = None,
        advantage_learning: float | None = None,
        repeat_penalty: float | None = None,
        thompson_targets: bool = False,
        refit_period: int | None = None,
        max_refit_period: int | None = None,
        refit_items: int | None = None,
        refit_coverage: float = 1.0,
        refit_sweeps: int | None = None,
        forgetting_factor: float = 0.0,
        include_noise: bool = False,
        emit_action_statistics: bool = False,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        n_step_update: int = 1,
        target_feature_network: network.Network | None = None,
        target_update_tau: float = 1.0,
        target_update_period: int | None = None,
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
        self._refit_coverage = checks.number("refit_coverage", refit_coverage, 0, 1, above=True)
        self._gradient_clipping = gradient_clipping
        if gradient_clipping is not None:
            checks.positive("gradient_clipping", gradient_clipping)
        settings = Settings(locals())
        self._gamma, self._has_scale = settings.gamma, settings.has_scale
        squared, huber = common.element_wise_squared_loss, common.element_wise_huber_loss
        self._td_errors_loss_fn = td_errors_loss_fn or (squared if settings.is_auto else huber)
        # Checkpoints are keyed by the names of the attributes that follow.
        self._refit: Refit
        if settings.has_scale:
            self._refit = AutoRefit(settings) if settings.is_auto else OptimisticRefit(settings)
        else:
            self._refit = PublishedRefit(settings, seed, lambda: self.train_step_counter)

            def update_target() -> tf.Operation:
                self._target.update_towards(self._online, target_update_tau, settings.optimism > 0)
                return tf.no_op()

            self._update_target = common.Periodically(update_target, settings.target_update_period)
        self._online, self._target = self._refit.online, self._refit.target

        if include_noise:
            self._refit.acting.added_variance = self._refit.noise_variance
        shared = settings.time_step_spec, settings.action_spec, self._refit.acting
        super().__init__(
            settings.time_step_spec,
            settings.action_spec,
            policy=policies.PosteriorMeanPolicy(*shared),
            collect_policy=policies.ExploringPolicy(
                *shared,
                exploration,
                repeat_penalty=settings.repeat_penalty,
                emit_statistics=emit_action_statistics,
                seed=seed,
            ),
            train_sequence_length=settings.n_step + 1,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        exploration.follow(self.train_step_counter)
        self.policy.share_checkpoints_with(self.collect_policy)
        self._histograms = diagnostics.Histograms(self.collect_policy)

    @property
    def refit_period(self) -> int:
        """The number of gradient steps between calls of `fit_posterior`, at present."""
        return self._refit.period

    @property
    def noise_variance(self) -> float:
        """The variance of a target, in scaled reward units: as given, or as last estimated."""
        return self._refit.noise() * self._refit.scale**2

    @property
    def value_scale(self) -> float | None:
        """The size of the values: as given, or as last found."""
        return self._refit.scale if self._has_scale else None

    @property
    def reward_unit(self) -> rewards.RewardUnit | None:
        """With "auto", gives what `train` divides rewards by when it is called."""
        return self._refit.reward_unit

    def error_variables(self) -> list[tf.Variable]:
        """Returns what the TD errors depend on, besides the collect policy's variables."""
        return [*self.trainable_variables, *self._refit.error_variables()]

    @property
    def feature_network(self) -> network.Network:
        """The network that `train` changes."""
        return self._online.network

    @property
    def refit_metrics(self) -> dict[str, float | None]:
        """`std_replayed`, `std_new`, `noise_std`, `q_size` and `bonus_share` at the last refit."""
        return dict(self._refit.health.metrics)

    @property
    def refit_items(self) -> int:
        """The largest number of replay items to pass to `fit_posterior`, at present."""
        return self._refit.items

    @property
    def refit_coverage(self) -> float:
        """The `min_coverage` of the snapshot to pass to `fit_posterior`."""
        return self._refit_coverage

    def fit_posterior(self, dataset: tf.data.Dataset, total: int = 0) -> None:
        """Refits the heads to the present features, and writes the statistics' histograms.

        Args:
            dataset: A finite dataset such as `replay.snapshot(n)`. It yields `Trajectory` or
                `(Trajectory, info)`, as windows [T, ...] or chunks [b, T, ...]. Items should be
                distinct and uniformly chosen: each counts as new evidence.
            total: The number of items that they were chosen from. With "auto", the posterior is
                as sure as all those would make it.

        Raises:
            ValueError: If the dataset is empty or endless, or the evidence is not finite. The
                posterior is then unchanged.
            TypeError: If it is not a dataset of trajectories.
            RuntimeError: If this is called inside a `tf.function`.
        """
        if not tf.executing_eagerly():
            raise RuntimeError("Call fit_posterior eagerly, outside tf.function.")
        sample = self._refit(dataset, checks.integer("total", total, 0))
        if self.summaries_enabled and tf.summary.should_record_summaries():
            self._histograms.write(sample, self.train_step_counter)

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

    def _initialize(self) -> None:
        self._refit.update_target()

    def _train(
        self, experience: types.NestedTensor, weights: types.Tensor | None
    ) -> tf_agent.LossInfo:
        self._refit.before_step(experience, self.train_step_counter)
        variables = self._online.network.trainable_weights
        if self.reward_unit is not None or (variables and self._online.mean.trainable):
            variables = [*variables, self._online.mean]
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
        if not self._has_scale:
            self._update_target()
        return loss_info

    def _loss(
        self,
        experience: types.NestedTensor,
        weights: types.Tensor | None = None,
        training: bool = False,
    ) -> tf_agent.LossInfo:
        batch = self._refit.bellman.transitions(experience)
        if weights is not None:
            weights = tf.cast(weights, tf.float32)
            if weights.shape.rank and not weights.shape.is_compatible_with(batch.reward.shape):
                raise ValueError(
                    f"weights must have shape [B] = {batch.reward.shape}, but have {weights.shape}."
                )
        td_targets = self._refit.bellman(batch)
        features, _ = self._online.encode(batch.start.observation, batch.start.step_type, training)
        q_values = q_function.select(self._online.values(features), batch.action)

        # Stock buffers also hold windows that start on the boundary between two episodes.
        valid = tf.cast(~batch.start.is_last(), tf.float32)
        td_error = valid * (td_targets - q_values)
        if self.reward_unit is not None:
            gauges.note(mean_value=q_values, td_error=td_error)
        td_loss = valid * weighting.per_sample(self._td_errors_loss_fn, td_targets, q_values)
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
