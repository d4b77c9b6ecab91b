"""Starts a new run from another one's networks."""

from __future__ import annotations

from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment

from per_tfagents.experiments import building, folder
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.folder.checkpoints import Checkpoints


def load_networks(experiment: Experiment, agent: TFAgent, env: PyEnvironment) -> None:
    """Gives a new agent those of `experiment.warm_start`. Its optimizers and schedules stay new.

    Raises:
        ValueError: If that run has no checkpoint, or has other spaces or networks.
    """
    root = folder.path_of(experiment.warm_start or "")
    if not Checkpoints.exist(root):
        raise ValueError(f"Experiment.warm_start is {root}, which has no checkpoint.")
    trained = building.make_agent(experiment, env, seeded=False)
    Checkpoints(root, experiment, trained, None).restore_networks()
    for variable, value in zip(agent.variables, trained.variables, strict=True):
        if variable is not agent.train_step_counter:
            variable.assign(value)
