"""Fills in the variables of torch.distributed's "env://" rendezvous, where no launcher could.

PyTorch wants its store on rank 0's host. Under srun and mpirun nothing says which host that is,
and on several hosts our own launcher can only guess. So the ranks enter the job first. Rank 0 then
opens the store, and tells the others where it is.
"""

from __future__ import annotations

import os
import sys
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch

from ..._config.settings import GUESSED_MASTER
from ..._errors import ConfigError
from ..._host import network
from ..._job import basics
from ..._job.components import Component
from ..._job.state import job
from ..._ops.objects import broadcast_object

_dist: Any = torch.distributed  # Its stubs lack some public names.

_SET_BY_EXTERNAL_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS")


class _Stores(Component):
    """The stores that rank 0 has opened. They stay open, so that their ports stay this job's."""

    def __init__(self) -> None:
        self.opened: list[Any] = []


def install() -> None:
    """Under a launcher that needs it, have every rendezvous call `correct_variables` first."""
    if not any(name in os.environ for name in (GUESSED_MASTER, *_SET_BY_EXTERNAL_LAUNCHERS)):
        return
    stock = _dist.rendezvous

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        if str(url).startswith("env:"):
            correct_variables(url, rank, world_size)
        return stock(url, rank, world_size, **options)

    modules: list[Any] = [
        _dist,
        _dist.distributed_c10d,
        sys.modules["torch.distributed.rendezvous"],
    ]
    for module in modules:
        module.rendezvous = rendezvous


def check_position(rank: int, size: int) -> None:
    """Raise ConfigError unless torch.distributed numbers this process as the job does."""
    if (rank, size) != (basics.rank(), basics.size()):
        raise ConfigError(
            f"init_process_group was given rank {rank} of {size}, but this is rank "
            f"{basics.rank()} of {basics.size()}. Leave out rank and world_size, or call init() "
            "before you read RANK and WORLD_SIZE. In Lightning, set devices to the number of ranks "
            "on each host, and num_nodes to the number of hosts."
        )


def correct_variables(url: str, rank: int, world_size: int) -> None:
    """Enter the job and set PyTorch's variables from it, unless they are right already.

    The arguments are those of `torch.distributed.rendezvous`, where -1 stands for none.
    """
    query = dict(parse_qsl(urlparse(url).query))
    rank, world_size = int(query.get("rank", rank)), int(query.get("world_size", world_size))
    if _are_variables_right(is_rank_given=rank != -1):
        return
    job.enter(is_passive=True)
    check_position(
        basics.rank() if rank == -1 else rank, basics.size() if world_size == -1 else world_size
    )
    master = _open_store() if basics.rank() == 0 else None
    address, port = broadcast_object(master, 0, "the store")
    # These are PyTorch's variables, which it takes from nowhere else.
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        RANK=str(basics.rank()),
        WORLD_SIZE=str(basics.size()),
        LOCAL_RANK=str(basics.local_rank()),
    )
    os.environ.pop(GUESSED_MASTER, None)


def _are_variables_right(is_rank_given: bool) -> bool:
    if GUESSED_MASTER in os.environ:  # If the script has replaced the guess, it knows better.
        master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        return master != os.environ[GUESSED_MASTER]
    return (is_rank_given or "RANK" in os.environ) and "MASTER_ADDR" in os.environ


def _open_store() -> tuple[str, int]:
    """Open a store on a free port, and return its address. PyTorch's store will share it."""
    settings, address = job.generation.settings, "127.0.0.1"
    if settings.distributed:
        address = network.own_address(settings, network.scheduler_address(settings))
    store = _dist.TCPStore(address, 0, is_master=True, wait_for_workers=False, multi_tenant=True)
    job.component(_Stores).opened.append(store)
    return address, store.port
