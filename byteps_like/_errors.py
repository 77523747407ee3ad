"""The exceptions of byteps_like.

The core looks them up here by name. Each public one sets `__module__`, so that a traceback shows
the name that a script can import.
"""

# The launchers and the ranks both give this advice.
NO_GROUP_ADVICE = (
    "With --ddp or BYTEPS_DDP=1, the script or its trainer must call "
    'torch.distributed.init_process_group, and use that group. Give Lightning strategy="ddp", '
    "devices and num_nodes. On CPUs, give Accelerate's PartialState cpu=True."
)


class Error(RuntimeError):
    """The base class of every error that byteps_like raises.

    It is raised itself when the system fails, for example if memory or file descriptors run out.
    """

    __module__ = "byteps_like"


class ConfigError(Error):
    """An environment variable is missing or malformed, or the job's roles disagree on one.

    The message names the variable. It usually comes from `init()`.
    """

    __module__ = "byteps_like"

    def __init__(self, *args: object, variable: str = "") -> None:
        super().__init__(*args)
        self.variable = variable  # The variable at fault, if known. `bps doctor` reports it.


class PeerLostError(Error):
    """Another process of the job has died, stopped answering, never come, or left too early.

    The message names that process and the cause. The job is over, unless it is elastic: then
    `elastic.run` catches this error and goes on with the remaining ranks.
    """

    __module__ = "byteps_like"


class HostsUpdatedInterrupt(RuntimeError):
    """New workers are waiting to enter an elastic job.

    `State.commit` raises it on every rank, and `elastic.run` catches it and takes the workers in.
    It does not derive from `Error`, so that a script's `except Error` lets it through.
    """

    __module__ = "byteps_like.elastic"


class MismatchError(Error):
    """The ranks disagree on a tensor's shape, its type or its operation.

    Only that operation has failed, and the job can go on if every rank catches the error. An
    optimizer also raises it if the ranks' weights or learning rates have drifted apart.
    """

    __module__ = "byteps_like"


class StallError(Error):
    """A rank that is alive has kept the others waiting for `BYTEPS_STALL_TIMEOUT`.

    The message names that rank and what the others were waiting for. The job is over, unless
    only the `timeout` of a `torch.distributed` group has passed.
    """

    __module__ = "byteps_like"


class UsageError(Error, ValueError):
    """A call was refused, because an argument is invalid or the call is not allowed at this point.

    Nothing was sent, and the call's tensors are unchanged. It is also a `ValueError`.
    """

    __module__ = "byteps_like"


class UsageAssertionError(UsageError, AssertionError):
    """A UsageError for a mistake that BytePS reports with an AssertionError."""


class FrameworkError(Error, ModuleNotFoundError):
    """A plugin's framework is not installed, or has a version that the plugin cannot use."""

    __module__ = "byteps_like"
