"""`ValueAgent`: Q-learning from a torso, a head and a target rule."""
