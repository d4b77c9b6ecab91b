"""Trains every combination of some settings on several seeds. docs/studies.md is the manual."""

from per_tfagents.experiments.study.plan import Study
from per_tfagents.experiments.study.runner import Outcome, run

__all__ = ["Outcome", "Study", "run"]
