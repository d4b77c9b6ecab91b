"""Measurements. Run `python -m benchmarks.speed`, or `python -m benchmarks.FOLDER.NAME`."""
