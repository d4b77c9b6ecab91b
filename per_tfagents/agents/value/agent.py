"""`ValueAgent`, and its adapter."""

from __future__ import annotations

from collections.abc import Sequence

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.dqn.dqn_agent import DqnLossInfo
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.networks import network
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import TimeStep, Trajectory
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents._util import checks, limits
from per_tfagents.agents import gauges, rewards
from per_tfagents.agents.adapter import AgentAdapter, ExportedFunction
from per_tfagents.agents.bdqn import randomness
from per_tfagents.agents.joint_actions import JointActions
from per_tfagents.agents.value import batches, heads, policies, targets
from per_tfagents.agents.value.batches import END, START
from per_tfagents.agents.value.network import Noise, QNetwork
from per_tfagents.prioritization import schedules

_ATOMS = {"scalar": 1, "categorical": 51, "quantile": 32}


@gin.configurable
class ValueAgent(TFAgent):
    """Q-learning with the parts of Rainbow and its successors, each of which can be switched.

    `train` applies `weights` to each item's loss, and returns the unweighted errors as
    `extra.td_error`. Errors, losses and `support` are in the units of `reward_unit`.

    Args:
        time_step_spec: The environment's.
        action_spec: That of Discrete, MultiDiscrete or MultiBinary actions, or of a nest of them.
            Each combination of the entries has a value of its own, and a place in any mask.
        torso: A network from observations to features, such as `MlpFeatures`.
        optimizer: A Keras optimizer.
        head: "scalar" learns the expected return. "categorical" (C51) and "quantile" (QR-DQN)
            learn its distribution.
        atoms: The size of that distribution. The default is 51 categories or 32 quantiles.
        support: The least and the greatest return of a categorical head.
        fit_support: Whether that range widens to hold the returns. Otherwise they are clipped.
        fc_layer_params: The sizes of hidden layers after the torso. With `dueling`, values and
            advantages each have their own.
        dueling: Whether the head adds up a state's value and each action's advantage.
        noisy: Whether the layers after the torso have learned noise. It is off in `policy`.
        layer_norm: Whether those hidden layers are normalized before their ReLU.
        use_bias: Whether the layers after the torso have biases. Without them, and on one-hot
            features, the values are a table.
        recurrent: Whether an LSTM follows the torso, as in R2D2 (Kapturowski et al. 2019). The
            agent then trains on sequences of any length, and has an error for each transition.
        memory_units: The size of that LSTM.
        stored_state: Whether a sequence starts from the state that the collect policy had, which
            it then gives as its info. Otherwise it starts from zero.
        munchausen: Whether targets are soft, and lower the values of the worse actions
            (Vieillard et al. 2020). The bonus is that of an item's first action.
        double: Whether the trained network chooses the next action, and the target network only
            values it. By default it does unless `munchausen`.
        n_step_update: The length of the targets.
        gamma: The discount factor.
        scale_rewards: Whether rewards are divided by their typical size, so that the agent learns
            the same in any units.
        epsilon_greedy: The share of random actions while collecting, or a `LinearSchedule` over
            gradient steps.
        longest_repeat: The most steps for which a random action is held. Above 1, the collect
            policy has a state.
        target_update_period: The gradient steps between updates of the target network.
        target_update_tau: The share of the way that each such update goes.
        gradient_clipping: The largest norm of the whole gradient, or None.
        observation_and_action_constraint_splitter: Splits an observation into the torso's input
            and a mask of the legal actions.
        seed: Seeds the layers after the torso, and with the step their noise in training. None
            follows `tf.random.set_seed`.
        train_step_counter: Counts the gradient steps.
        name: The agent's name.

    Attributes:
        reward_unit: Gives what rewards are divided by when it is called, or is None.

    Raises:
        ValueError: If the actions are not discrete or too many, or a setting is wrong.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: types.NestedTensorSpec,
        torso: network.Network,
        optimizer: types.Optimizer,
        *,
        head: str = "scalar",
        atoms: int | None = None,
        support: tuple[float, float] = (-10.0, 10.0),
        fit_support: bool = True,
        fc_layer_params: Sequence[int] = (),
        dueling: bool = False,
        noisy: bool = False,
        layer_norm: bool = True,
        use_bias: bool = True,
        recurrent: bool = False,
        memory_units: int = 64,
        stored_state: bool = True,
        munchausen: bool = True,
        double: bool | None = None,
        n_step_update: int = 1,
        gamma: float = 0.99,
        scale_rewards: bool = True,
        epsilon_greedy: schedules.Scheduled = 0.05,
        longest_repeat: int = 1,
        target_update_period: int = 100,
        target_update_tau: float = 1.0,
        gradient_clipping: float | None = 10.0,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        seed: int | None = None,
        train_step_counter: tf.Variable | None = None,
        name: str | None = None,
    ) -> None:
        tf.Module.__init__(self, name=name)
        time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
        self._joint = JointActions(action_spec)
        self._splitter = splitter = observation_and_action_constraint_splitter
        self._optimizer, self._seed = optimizer, randomness.resolve_seed(seed)
        self._munchausen = checks.boolean("munchausen", munchausen)
        self._double = not munchausen if double is None else checks.boolean("double", double)
        self._gamma = checks.fraction("gamma", gamma)
        self._n_step = checks.integer("n_step_update", n_step_update)
        self._period = checks.integer("target_update_period", target_update_period)
        self._tau = checks.number("target_update_tau", target_update_tau, 0, 1, above=True)
        self._clip = gradient_clipping and checks.positive("gradient_clipping", gradient_clipping)
        # A schedule's value is a variable of the policy, so remote actors follow the learner's.
        self._schedule = schedules.checked("epsilon", epsilon_greedy, 1)
        step = common.create_variable("step") if train_step_counter is None else train_step_counter
        first = tf.cast(schedules.value_at(self._schedule, step), tf.float32)
        self._epsilon = tf.Variable(first, trainable=False, name="epsilon")
        is_scaled = checks.boolean("scale_rewards", scale_rewards)
        self.reward_unit = rewards.RewardUnit() if is_scaled else None
        self._head = _head(head, atoms, support, checks.boolean("fit_support", fit_support))

        spec = splitter(time_step_spec.observation)[0] if splitter else time_step_spec.observation
        torso.create_variables(spec)
        units = checks.integer("memory_units", memory_units, 1, limits.LAYER_UNITS)
        self._network, self._target = (
            QNetwork(
                each,
                spec,
                (self._joint.count, self._head.size),
                fc_layer_params=checks.layer_sizes(fc_layer_params),
                dueling=checks.boolean("dueling", dueling),
                noisy=checks.boolean("noisy", noisy),
                layer_norm=checks.boolean("layer_norm", layer_norm),
                use_bias=checks.boolean("use_bias", use_bias),
                memory_units=units * checks.boolean("recurrent", recurrent),
                seed=self._seed,
            )
            for each in (torso, torso.copy())
        )
        trained = {id(variable) for variable in torso.trainable_variables}
        if any(id(variable) in trained for variable in self._target.weights()):
            raise ValueError("torso.copy() shares the torso's weights, so it cannot be a target.")
        parts = time_step_spec, action_spec, self._network, self._head, splitter
        longest = checks.integer("longest_repeat", longest_repeat, 1, limits.SEQUENCE_LENGTH)
        stores = checks.boolean("stored_state", stored_state)
        fixed = None if callable(self._schedule) else self._schedule
        super().__init__(
            time_step_spec,
            action_spec,
            policies.GreedyValuePolicy(*parts),
            policies.ExploringPolicy(*parts, self._epsilon, fixed, longest, stores),
            train_sequence_length=None if recurrent else self._n_step + 1,
            train_step_counter=step,
        )
        self.policy.reward_unit = self.reward_unit  # Its export holds that, for `q_values`.
        self._initialize()

    def q_values(self, observations: types.NestedTensor) -> tf.Tensor:
        """Returns the `[B, actions]` values of a batch, without noise, in the rewards' own units.

        Munchausen targets leave the values of all but the best action too low, by design.

        Raises:
            ValueError: If the agent is recurrent.
        """
        if self._network.memory is not None:
            raise ValueError("A recurrent agent's values depend on more than an observation.")
        inputs, _ = policies.split(self._splitter, observations)
        values = self._head.values(self._network(self._network.features(inputs)))
        return values if self.reward_unit is None else values * self.reward_unit()

    def signals(self, items: Trajectory) -> dict[str, tf.Tensor]:
        """Returns "target_error", "signed_error", and the head's "uncertainty" if it has any."""
        batch, taken = self._batch(items)
        returns, masses = self._targets(batch, taken)
        old = _mix(taken, self._outputs(self._target, batch, START, 0))
        outputs = _mix(taken, self._outputs(self._network, batch, START, 2))
        values, (atoms, chances) = self._head.values(outputs), self._head.distribution(outputs)
        spread = tf.sqrt(tf.reduce_sum(chances * (atoms - values[:, None]) ** 2, 1))
        signals = {
            "target_error": tf.abs(self._head.loss(old, returns, masses)[1]),
            "signed_error": tf.reduce_sum(returns * masses, 1) - values,
        } | ({"uncertainty": spread} if self._head.size > 1 else {})
        return {name: batch.by_item(each) for name, each in signals.items()}

    def _epsilon_greedy(self) -> tf.Tensor:
        """Returns the present epsilon, under the name that stock DQN has for it."""
        return schedules.value_at(self._schedule, self.train_step_counter)

    def _initialize(self) -> None:
        self._update_target(1.0)

    def _update_target(self, share: types.Float) -> None:
        targets.follow(self._network.weights(), self._target.weights(), share, self._tau < 1)

    def _batch(self, experience: Trajectory) -> tuple[batches.Windows, tf.Tensor]:
        """Returns the transitions, and their actions as one-hot rows."""
        items = tf.nest.map_structure(tf.convert_to_tensor, experience)
        length, shape = self.train_sequence_length, items.reward.shape
        if shape.rank != 2 or length not in (None, shape[1]):
            raise ValueError(
                f"ValueAgent trains on items of shape [B, {length or 'T'}], which is "
                f"n_step_update + 1 unless it is recurrent, but the rewards have shape {shape}."
            )
        parts = items, self._splitter, self._gamma
        batch = batches.Windows(*parts) if length else batches.Sequences(*parts, self._n_step)
        return batch, tf.one_hot(
            self._joint.index(batch.at(items.action, START)), self._joint.count
        )

    def _outputs(
        self, network: QNetwork, batch: batches.Windows, side: int, use: int, training: bool = False
    ) -> tf.Tensor:
        """Returns `[N, A, size]`, under this gradient step's noise for one of its three passes."""
        step = tf.cast(self.train_step_counter, tf.int64)
        noise = Noise(tf.stack([tf.constant(self._seed, tf.int64), 3 * step + use]))
        return network(batch.features(network, side, training), noise)

    def _targets(self, batch: batches.Windows, taken: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `[N, size]` returns of each target distribution, and their masses."""
        total = batch.total / (1 if self.reward_unit is None else self.reward_unit(batch.items))
        outputs = self._outputs(self._target, batch, END, 0)
        chooser = self._outputs(self._network, batch, END, 1) if self._double else outputs
        if self._munchausen:
            tau = targets.temperature(self._joint.count, self._gamma**self._n_step)
            policy, bonus = targets.soft(self._head.values(chooser), batch.mask(END), tau)
            values = self._head.values(self._outputs(self._target, batch, START, 0))
            total += targets.munchausen_bonus(values, batch.mask(START), tau, taken)
        else:
            policy, bonus = targets.greedy(self._head.values(chooser), batch.mask(END))
        atoms, masses = (_mix(policy, each) for each in self._head.distribution(outputs))
        return total[:, None] + batch.factor[:, None] * (atoms + bonus[:, None]), masses

    def _loss(
        self, experience: Trajectory, weights: tf.Tensor | None = None, training: bool = False
    ) -> LossInfo:
        batch, taken = self._batch(experience)
        outputs = _mix(taken, self._outputs(self._network, batch, START, 2, training))
        returns, masses = map(tf.stop_gradient, self._targets(batch, taken))
        losses, errors = (
            tf.where(batch.acted, tf.reshape(x, tf.shape(batch.acted)), 0.0)
            for x in self._head.loss(outputs, returns, masses)
        )
        if losses.shape.rank > 1:  # Each step counts alike, however many its sequence has.
            losses = tf.reduce_mean(losses, 1)
        values = self._head.values(outputs)
        misses = tf.abs(tf.reduce_sum(returns * masses, 1) - values)
        gauges.note(mean_value=batch.by_item(values), td_error=batch.by_item(misses))
        if training:
            self._head.adapt(returns, tf.where(tf.reshape(batch.acted, [-1, 1]), masses, 0.0))
        loss = common.aggregate_losses(
            losses, sample_weight=weights, regularization_loss=self._network.torso.losses
        ).total_loss
        return LossInfo(loss, DqnLossInfo(td_loss=losses, td_error=errors))

    def _train(self, experience: Trajectory, weights: tf.Tensor | None = None) -> LossInfo:
        with tf.GradientTape() as tape:
            loss_info = self._loss(experience, weights=weights, training=True)
        variables = [variable for variable in self._network.weights() if variable.trainable]
        gradients = tape.gradient(loss_info.loss, variables)
        norm = tf.linalg.global_norm(gradients)
        if self._clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self._clip, norm)
        self._optimizer.apply_gradients(zip(gradients, variables, strict=True))
        gauges.note(gradient_norm=norm)
        if self.reward_unit is not None:
            self.reward_unit.update(experience)
        self.train_step_counter.assign_add(1)
        self._epsilon.assign(tf.cast(self._epsilon_greedy(), tf.float32))
        self._update_target(tf.where(self.train_step_counter % self._period == 0, self._tau, 0.0))
        common.summarize_scalar_dict({"loss": loss_info.loss}, self.train_step_counter, "Losses/")
        return loss_info


def _mix(policy: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Averages `[B, A, N]` outputs over the actions, with `[B, A]` chances."""
    return tf.reduce_sum(policy[:, :, None] * outputs, 1)


def _head(kind: str, atoms: int | None, support: tuple[float, float], widens: bool) -> heads.Head:
    if checks.one_of("head", kind, tuple(_ATOMS)) == "scalar":
        if atoms is not None:
            raise ValueError("A scalar head has no atoms. Choose 'categorical' or 'quantile'.")
        return heads.Scalar(1)
    size = checks.integer("atoms", _ATOMS[kind] if atoms is None else atoms, 2, limits.ATOMS)
    if kind == "quantile":
        return heads.Quantile(size)
    if not (isinstance(support, list | tuple) and len(support) == 2 and support[0] < support[1]):
        raise ValueError(f"support must be a least and a greater return, got {support!r}.")
    return heads.Categorical(size, *support, widens)


class ValueAdapter(AgentAdapter):
    """Adapts `ValueAgent`."""

    def _forward_errors(self, agent: ValueAgent, experience: Trajectory) -> tf.Tensor:
        return agent.loss(experience).extra.td_error

    def signals(self, agent: ValueAgent, experience: Trajectory) -> dict[str, tf.Tensor]:
        """Returns the agent's own."""
        return agent.signals(experience)

    def error_variables(self, agent: ValueAgent) -> list[tf.Variable]:
        """Returns those of the rewards' unit. An actor makes its own target network."""
        return [*agent.reward_unit.variables] if agent.reward_unit else []

    def greedy_policy(self, agent: ValueAgent) -> TFPolicy:
        """Returns the agent's own policy."""
        return agent.policy

    def exported_functions(self, agent: ValueAgent) -> dict[str, ExportedFunction]:
        """Returns `q_values`, unless the agent is recurrent."""
        return {"q_values": agent.q_values} if agent.train_sequence_length else {}
