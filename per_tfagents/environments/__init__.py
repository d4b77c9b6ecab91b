"""Gymnasium environments as TF-Agents environments."""
