"""Benchmarks and reproductions. Run each as `python -m benchmarks.NAME`."""
