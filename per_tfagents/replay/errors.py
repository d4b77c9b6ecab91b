"""The errors that a wait on a replay buffer can end with."""


class ReplayTimeoutError(TimeoutError):
    """A Reverb call did not finish within the buffer's `timeout`."""


class WaitCancelledError(Exception):
    """A blocked call was ended early, as `cancel_waits_when` asked."""
