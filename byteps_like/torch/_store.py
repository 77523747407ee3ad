"""Opens torch.distributed's store on rank 0, for ranks whose launcher could not say where."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch._C._distributed_c10d import TCPStore

from .. import _basics, _network
from .._errors import ConfigError
from .._objects import broadcast_object
from .._settings import GUESSED_MASTER

_servers: list[Any] = []  # Kept open, so that the port stays this job's.


def check_place(rank: int, size: int) -> None:
    if (rank, size) != (_basics.rank(), _basics.size()):
        raise ConfigError(
            f"init_process_group was given rank {rank} of {size}, but this is rank "
            f"{_basics.rank()} of {_basics.size()}. Leave out rank and world_size, or call init() "
            "before you read RANK and WORLD_SIZE."
        )


def meet_through_the_job(stock: Callable[[], Iterator[Any]], url: str) -> Iterator[Any]:
    """Join the job, correct the variables, and leave the rest to PyTorch."""
    with _basics.visiting():
        _correct_variables(url)
    return stock()


def _correct_variables(url: str) -> None:
    given = dict(parse_qsl(urlparse(url).query))
    check_place(
        int(given.get("rank", _basics.rank())), int(given.get("world_size", _basics.size()))
    )
    master = None
    if _basics.rank() == 0:
        settings, address = _basics.job_settings(), "127.0.0.1"
        if settings.distributed:
            address = _network.own_address(settings, _network.scheduler_address(settings))
        _servers.append(TCPStore(address, 0, None, True, wait_for_workers=False, multi_tenant=True))
        master = address, str(_servers[-1].port)
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = broadcast_object(master, 0, "the store")
    os.environ.update(RANK=str(_basics.rank()), WORLD_SIZE=str(_basics.size()))
    os.environ["LOCAL_RANK"] = str(_basics.local_rank())
    os.environ.pop(GUESSED_MASTER, None)
