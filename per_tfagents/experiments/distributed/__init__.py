"""A run on many machines: the server, the actors, the learner, and the link between them."""
