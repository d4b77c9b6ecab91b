"""The train round, and the train step and the learner that repeat it."""
