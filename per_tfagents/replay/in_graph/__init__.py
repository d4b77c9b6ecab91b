"""The store that keeps items in `tf.Variable`s, with no server."""
