"""The exceptions. The native module raises them by name."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Why a call or the start-up failed.

    Any error from a call but `ArgumentError` poisons the communicator: later calls raise it again,
    and `shrink` makes a new communicator of the survivors.
    """

    ranks: tuple[int, ...]
    """The ranks that the message blames, if any."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class SettingError(Error, ValueError):
    """A `RINGSPAN_*` variable, or the keyword that stands for it, cannot be used."""


class ArgumentError(Error, ValueError):
    """This rank's arguments make no sense. If all ranks made the mistake, they can go on."""


class RejectedError(Error):
    """Another rank got `ArgumentError`, and so never entered the call."""


class StartupError(Error):
    """The group could not be formed, or not with this rank."""


class DisagreementError(Error):
    """Two ranks differ in collective, length, type, operator, root or counts."""


class LostError(Error):
    """A rank that was still needed has exited, died or become unreachable."""


class DeadlineError(Error):
    """A call made no progress until its deadline."""


class LinkError(Error):
    """A NIC, a connection or an aggregation tree has failed."""


class GpuError(Error):
    """A rank's GPU or its driver has failed."""


class AbortedError(Error):
    """A rank has called `abort` or `shrink`, or was interrupted in a call."""
