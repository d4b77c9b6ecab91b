"""The module names under which gin knows our configurables, where they differ from the file's.

A gin file may spell out a configurable's whole module path, so that path is part of its released
name. It stays the same when the code moves.
"""

BDQN_AGENT = "per_tfagents.bdqn.agent"
BDQN_EXPLORATION = "per_tfagents.bdqn.exploration"
BDQN_NETWORKS = "per_tfagents.bdqn.networks"
BDQN_REGRESSION = "per_tfagents.bdqn.regression"
CATEGORICAL = "per_tfagents.training.categorical"
EXPERIMENT = "per_tfagents.training.runs.experiment"
FACTORIES = "per_tfagents.training.runs.factories"
