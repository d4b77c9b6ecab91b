"""Wiring: train steps, learners, collection, checkpoints, run loops and reports."""
