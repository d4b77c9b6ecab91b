"""The backend that keeps items in `tf.Variable`s, with no server."""
