"""The processes of a RayExecutor. Ray makes actors of these classes."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from .. import _basics, _network, _roles
from .._engines.threads import share_threads
from .._settings import RANK_OF_PARENT, read_settings

# These describe one job or one host, so the driver's and a node's own mean nothing here.
OF_ANOTHER_JOB = frozenset(
    {
        *("DMLC_ROLE", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER", "DMLC_WORKER_ID", "DMLC_PORT"),
        *("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "BYTEPS_JOB_TOKEN", "BYTEPS_MIN_RANKS"),
        *("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE", "BYTEPS_GLOBAL_RANK", RANK_OF_PARENT),
    }
)


def _adopt(variables: Mapping[str, str]) -> None:
    for name in OF_ANOTHER_JOB:
        os.environ.pop(name, None)
    os.environ.update(variables)


class Server:
    def is_up(self) -> None:
        """Answering is enough."""

    def serve(self, variables: Mapping[str, str]) -> None:
        _adopt({**variables, "DMLC_ROLE": "server"})
        _roles.serve(read_settings(os.environ))


class Rank:
    def __init__(self) -> None:
        self._executable: Any = None

    def locate(self) -> tuple[str, list[str]]:
        """Its node, and the GPUs that Ray has given it."""
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]

    def start_scheduler(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that lead to it, and to a port for torch.distributed's store."""
        _adopt({**variables, "DMLC_PS_ROOT_URI": ray.util.get_node_ip_address()})
        settings = read_settings({**os.environ, "DMLC_PS_ROOT_PORT": "1"})
        address = _network.own_address(settings, settings.scheduler_host)
        self._scheduler = _roles.start_scheduler(
            replace(settings, scheduler_host=address, scheduler_port=0)
        )
        # Bound but not listening, the port is kept from others and still free for the store.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("", 0))
        return {
            "DMLC_PS_ROOT_URI": address,
            "DMLC_PS_ROOT_PORT": self._scheduler.address.rpartition(":")[2],
            "MASTER_ADDR": address,
            "MASTER_PORT": str(self._reservation.getsockname()[1]),
        }

    def join(self, variables: Mapping[str, str]) -> None:
        _adopt(variables)
        share_threads(int(variables["BYTEPS_LOCAL_SIZE"]))
        _basics.enter()

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _basics.leave_at_exit(error)  # The other ranks may be waiting for this one.
            raise

    def build(
        self, cls: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._executable = self.call(cls, args, kwargs)

    def execute(self, function: Callable[[Any], Any]) -> Any:
        return self.call(function, [self._executable], {})

    def leave(self) -> None:
        _basics.shutdown()
