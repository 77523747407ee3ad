"""The processes of a RayExecutor. Ray makes actors of these classes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from .._config.settings import OF_ONE_JOB, read_settings
from .._host import network
from .._host.threads import share_threads
from .._job import basics
from .._job.state import job
from .._roles import start
from .._roles.serving import serve

# These describe one job or one host. Values from the driver or from a node belong to another job.
JOB_VARIABLES = frozenset({*OF_ONE_JOB, "DMLC_PORT", "BYTEPS_JOB_TOKEN", "BYTEPS_MIN_RANKS"})


def _set_environment(variables: Mapping[str, str]) -> None:
    """Give this actor the environment that a launcher would give a process.

    Ray starts the process before its role is known. The script's own init(), torch.distributed,
    CUDA and any child process read these variables, so they cannot be passed as values.
    """
    for name in JOB_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(variables)


class Placement(NamedTuple):
    """A rank's node, and the GPUs that Ray has given it."""

    node: str
    gpus: list[str]


class Server:
    """The process of a spare server."""

    def is_up(self) -> None:
        """Do nothing. The answer shows that Ray has started the actor."""

    def serve(self, variables: Mapping[str, str]) -> None:
        """Serve until the job ends."""
        _set_environment({**variables, "DMLC_ROLE": "server"})
        serve(read_settings(os.environ))


class Rank:
    """The process of a rank. That of rank 0 also runs the scheduler."""

    def __init__(self) -> None:
        self._executable: Any = None

    def locate(self) -> Placement:
        """Return where Ray has put this actor."""
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return Placement(ray.get_runtime_context().get_node_id(), gpus)

    def start_scheduler(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Start the scheduler. Return the variables with its address, and with one for torch."""
        _set_environment({**variables, "DMLC_PS_ROOT_URI": ray.util.get_node_ip_address()})
        settings = read_settings({**os.environ, "DMLC_PS_ROOT_PORT": "1"})
        address = network.own_address(settings, settings.scheduler_host)
        self._scheduler = start.start_scheduler(
            replace(settings, scheduler_host=address, scheduler_port=0)
        )
        return {
            "DMLC_PS_ROOT_URI": address,
            "DMLC_PS_ROOT_PORT": self._scheduler.address.rpartition(":")[2],
            "MASTER_ADDR": address,
            "MASTER_PORT": str(network.reserved_port("0.0.0.0")),
        }

    def enter(self, variables: Mapping[str, str]) -> None:
        """Enter the job, and wait until all roles have."""
        _set_environment(variables)
        share_threads(int(variables["BYTEPS_LOCAL_SIZE"]))
        job.enter()

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call the function. If it raises, end the job for everybody."""
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            job.leave_at_exit(error)  # The other ranks may be waiting for this one.
            raise

    def build(
        self, cls: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._executable = self.call(cls, args, kwargs)

    def execute(self, function: Callable[[Any], Any]) -> Any:
        return self.call(function, [self._executable], {})

    def leave(self) -> None:
        basics.shutdown()
