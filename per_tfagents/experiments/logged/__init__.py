"""Experience from outside a run: Minari datasets, read and recorded."""
