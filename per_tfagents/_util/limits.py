"""The largest sizes that we accept. Each is far above real use, and docs/replay.md lists them.

A size beyond these is a typing mistake that would otherwise train nothing or exhaust the memory.
"""

CAPACITY = 10**12
BATCH_SIZE = 1_000_000
STEPS_PER_CALL = 100_000
LEARNER_ITERATIONS = 100_000_000
SEQUENCE_LENGTH = 10_000
FRAME_STACK = 1_000
NUM_ENVS = 65_536
UPDATES_PER_STEP = 10_000
LAYER_UNITS = 1_000_000
REFIT_SWEEPS = 100_000
JOINT_ACTIONS = 4096
ATOMS = 1_000
GOALS = 1_000
STUDY_RUNS = 10_000
