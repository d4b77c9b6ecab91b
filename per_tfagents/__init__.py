"""Prioritized experience replay and Bayesian DDQN for TF-Agents."""

from per_tfagents._compat import start_up as _start_up

__version__ = "0.3.0"

with _start_up.importing(__version__) as _needs_tensorflow:
    if _needs_tensorflow:
        from per_tfagents.agents.adapter import AgentAdapter
        from per_tfagents.agents.bdqn.agent import BdqnAgent
        from per_tfagents.agents.bdqn.exploration import (
            Belief,
            EpsilonGreedy,
            Exploration,
            InformationDirected,
            ThompsonSampling,
            UpperConfidenceBound,
        )
        from per_tfagents.agents.bdqn.fourier import MlpFourierFeatures
        from per_tfagents.agents.bdqn.networks import (
            MinAtarFeatures,
            MlpFeatures,
            NatureDqnFeatures,
        )
        from per_tfagents.agents.bdqn.regression import BayesianLinearRegression
        from per_tfagents.agents.categorical import PrioritizedCategoricalDqnAgent
        from per_tfagents.agents.factories import (
            bdqn_agent,
            c51_agent,
            ddpg_agent,
            dqn_agent,
            sac_agent,
            td3_agent,
            value_agent,
        )
        from per_tfagents.agents.registry import adapter_for, register_agent
        from per_tfagents.agents.value.agent import ValueAgent
        from per_tfagents.environments import suite_gymnasium
        from per_tfagents.environments.wrappers import GymnasiumWrapper
        from per_tfagents.experiments.api import inspect_run, load_run, train
        from per_tfagents.experiments.config.experiment import Experiment, load_config
        from per_tfagents.experiments.goals import hindsight_for
        from per_tfagents.experiments.logged.reading import add_minari_dataset
        from per_tfagents.experiments.logged.recording import record_minari_dataset
        from per_tfagents.experiments.policy import Policy, load_policy
        from per_tfagents.experiments.run import Run
        from per_tfagents.prioritization.losses import pal_loss
        from per_tfagents.prioritization.schedules import LinearSchedule
        from per_tfagents.prioritization.schemes import (
            LossAdjusted,
            Proportional,
            RankBased,
            Scheme,
            Uniform,
        )
        from per_tfagents.replay.buffer import PrioritizedReplayBuffer
        from per_tfagents.replay.errors import ReplayTimeoutError
        from per_tfagents.replay.hindsight import Hindsight
        from per_tfagents.replay.in_graph.buffer import PrioritizedTFReplayBuffer
        from per_tfagents.replay.mixture.mixture import ReplayMixture
        from per_tfagents.replay.observer import Observer
        from per_tfagents.replay.reverb.buffer import PrioritizedReverbReplayBuffer
        from per_tfagents.replay.reverb.stock import with_importance_weights
        from per_tfagents.replay.sample_info import SampleInfo
        from per_tfagents.training.learner import PrioritizedLearner
        from per_tfagents.training.train_step import TrainStep, make_train_step

__all__ = [
    "AgentAdapter",
    "BayesianLinearRegression",
    "BdqnAgent",
    "Belief",
    "EpsilonGreedy",
    "Experiment",
    "Exploration",
    "GymnasiumWrapper",
    "Hindsight",
    "InformationDirected",
    "LinearSchedule",
    "LossAdjusted",
    "MinAtarFeatures",
    "MlpFeatures",
    "MlpFourierFeatures",
    "NatureDqnFeatures",
    "Observer",
    "Policy",
    "PrioritizedCategoricalDqnAgent",
    "PrioritizedLearner",
    "PrioritizedReplayBuffer",
    "PrioritizedReverbReplayBuffer",
    "PrioritizedTFReplayBuffer",
    "Proportional",
    "RankBased",
    "ReplayMixture",
    "ReplayTimeoutError",
    "Run",
    "SampleInfo",
    "Scheme",
    "ThompsonSampling",
    "TrainStep",
    "Uniform",
    "UpperConfidenceBound",
    "ValueAgent",
    "adapter_for",
    "add_minari_dataset",
    "bdqn_agent",
    "c51_agent",
    "ddpg_agent",
    "dqn_agent",
    "hindsight_for",
    "inspect_run",
    "load_config",
    "load_policy",
    "load_run",
    "make_train_step",
    "pal_loss",
    "record_minari_dataset",
    "register_agent",
    "sac_agent",
    "suite_gymnasium",
    "td3_agent",
    "train",
    "value_agent",
    "with_importance_weights",
]
