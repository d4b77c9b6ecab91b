"""The errors that a wait on a replay buffer can end with."""


class ReplayTimeoutError(TimeoutError):
    """A Reverb call did not finish within the buffer's `timeout`."""


class WaitCancelledError(Exception):
    """A blocked call was ended early, as `cancel_waits_when` asked."""


class SourceInterruptedError(Exception):
    """A server's restart broke off a call of `BatchSource.run`, which may be made again.

    The call has ended, and the gradient steps that it took until then stand.
    """
