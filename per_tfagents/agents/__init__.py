"""An adapter for each kind of agent, and the Bayesian DDQN."""
