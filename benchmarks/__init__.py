"""Measurements. Run `python -m benchmarks.speed`, or `python -m benchmarks.FOLDER.NAME`."""

import per_tfagents  # noqa: F401 - It chooses Keras 2, before any benchmark imports TF-Agents.
