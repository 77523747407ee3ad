"""The exceptions. The core raises them by name."""


class Error(RuntimeError):
    """The base of every error that byteps_like raises."""

    __module__ = "byteps_like"


class ConfigError(Error):
    """A variable is missing or malformed, or the roles disagree on one."""

    __module__ = "byteps_like"


class PeerLostError(Error):
    """Another role died, fell silent, never came, or left while it was needed.

    The job is over, unless it is elastic.
    """

    __module__ = "byteps_like"


class HostsUpdatedInterrupt(RuntimeError):
    """New workers wait to join an elastic job. `elastic.run` catches this and takes them in.

    It is no `Error`, so that a loop's own handler for those lets it through.
    """

    __module__ = "byteps_like.elastic"


class MismatchError(Error):
    """Ranks disagree on a tensor's shape, type or operation. Only that operation has failed."""

    __module__ = "byteps_like"


class StallError(Error):
    """A live rank kept the others waiting for BYTEPS_STALL_TIMEOUT. The job is over."""

    __module__ = "byteps_like"


class UsageError(Error, ValueError):
    """A call was refused. Nothing was sent, and its tensor is untouched."""

    __module__ = "byteps_like"


class UsageAssertionError(UsageError, AssertionError):
    """For the misuses that BytePS reports with an AssertionError."""


class FrameworkError(Error, ModuleNotFoundError):
    """A plugin's framework is missing, or cannot serve it."""
