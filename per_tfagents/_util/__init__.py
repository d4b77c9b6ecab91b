"""Helpers that every layer may use and that know nothing of replay or agents."""
