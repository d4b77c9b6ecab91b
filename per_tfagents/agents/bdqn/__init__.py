"""Bayesian DDQN: learned features under a Bayesian linear regression head for each action."""
