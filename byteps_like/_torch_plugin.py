"""Makes the backend "byteps" known to torch.distributed.

Every `import torch` calls `register`, through an entry point. So it loads nothing else yet.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

BACKEND = "byteps"
# From a launcher that cannot know rank 0's host: what it has set MASTER_ADDR:MASTER_PORT to.
GUESSED_MASTER = "_BYTEPS_GUESSED_MASTER"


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
    if GUESSED_MASTER in os.environ:
        _correct_the_master()


def _correct_the_master() -> None:
    """Only the job knows on which host rank 0 runs, where torch.distributed wants its store."""
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    stock = handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[Any]:
        master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        if master != os.environ.get(GUESSED_MASTER):
            return stock(url, **options)
        from .torch._store import meet_through_the_job

        return meet_through_the_job(lambda: stock(url, **options), url)

    handlers["env"] = meet
