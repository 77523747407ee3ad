"""Makes the backend "byteps" known to torch.distributed.

Every `import torch` calls `register`, through an entry point. So it loads little else yet.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ._settings import GUESSED_MASTER

BACKEND = "byteps"
_SIGNS_OF_ENGINES = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS")


def _create_group(options: Any, _backend_options: Any = None) -> Any:
    from .torch._backend import create_group

    return create_group(options)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or BACKEND in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(
        BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
    if any(name in os.environ for name in (GUESSED_MASTER, *_SIGNS_OF_ENGINES)):
        _correct_the_master()


def _needs_the_job(url: str) -> bool:
    """Whether a launcher has only guessed where to meet, or srun or mpirun has not said it."""
    master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    if GUESSED_MASTER in os.environ:
        return master == os.environ[GUESSED_MASTER]
    has_rank = "RANK" in os.environ or "rank=" in url
    return not (has_rank and "MASTER_ADDR" in os.environ)


def _correct_the_master() -> None:
    """Only the job knows on which host rank 0 runs, where torch.distributed wants its store."""
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    stock = handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[Any]:
        if not _needs_the_job(url):
            return stock(url, **options)
        from .torch._store import meet_through_the_job

        return meet_through_the_job(lambda: stock(url, **options), url)

    handlers["env"] = meet
