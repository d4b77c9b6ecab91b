"""Prioritized replay on Reverb. No other package imports `reverb`."""
