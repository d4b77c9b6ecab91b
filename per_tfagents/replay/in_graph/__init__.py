"""Prioritized replay held in `tf.Variable`s."""
