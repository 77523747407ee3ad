"""The entry point that tells torch.distributed of the backend "byteps".

Every `import torch` of the environment calls `register`, also in programs that have nothing to do
with this package. So this module imports no other module of ours, lets no exception out, and
only reserves the backend's name. The plugin is loaded when a script asks for that name, and
`byteps_like.torch._backend.registration` then does the rest. Only BYTEPS_DDP has it loaded at once.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from contextlib import suppress
from typing import Any

# These two repeat constants of modules that must not be imported yet. A test compares them.
BACKEND = "byteps"
GUESSED_MASTER = "_BYTEPS_GUESSED_MASTER"


def register() -> None:
    """Reserve the backend's name. PyTorch would turn any exception into a failed import."""
    if os.environ.get("BYTEPS_DDP", "").strip().lower() not in ("", "0", "false"):
        # The user has asked for the backend, so a failure to load it must not be hidden.
        importlib.import_module(f"{__package__}.torch")
        return
    with suppress(Exception):
        import torch.distributed as dist

        if dist.is_available() and BACKEND not in dist.Backend.backend_list:
            _load_when_named(dist.Backend)
            _reserve_name(dist)
            if GUESSED_MASTER in os.environ:  # Only our own launcher sets it.
                _correct_master_at_rendezvous(dist)


def _reserve_name(dist: Any) -> None:
    """Enter the backend in the public tables, which programs may look up by each other's keys.

    `register_backend` would do more: any plugin changes how PyTorch makes others' mixed groups.
    """
    backends = dist.Backend
    setattr(backends, BACKEND.upper(), BACKEND)
    backends.backend_list.append(BACKEND)
    backends.backend_capability[BACKEND] = ["cpu", "cuda"]
    backends.backend_type_map[BACKEND] = dist.ProcessGroup.BackendType.CUSTOM


def _load_when_named(backends: Any) -> None:
    """Have `Backend(name)` load the plugin if the name has ours in it, as "cuda:byteps" does.

    This is a hack. PyTorch calls a backend only after the rendezvous and in the middle of making
    a group, which is too late for srun, for mpirun and for mixed groups. But `init_process_group`
    and `new_group` both begin by passing their `backend` argument to that class.
    """
    stock = backends.__new__

    @functools.wraps(stock)
    def parse(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
        name = stock(cls, *arguments, **keywords)
        if isinstance(name, str) and BACKEND in name.replace(",", ":").split(":"):
            from . import torch  # noqa: F401

            backends.__new__ = staticmethod(stock)
        return name

    backends.__new__ = staticmethod(parse)


def _correct_master_at_rendezvous(dist: Any) -> None:
    """Our launcher has only guessed MASTER_ADDR, so a script of any backend needs it corrected."""
    stock = dist.rendezvous

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        if GUESSED_MASTER in os.environ and str(url).startswith("env:"):
            from .torch._backend.rendezvous import correct_variables

            correct_variables(url, rank, world_size)
        return stock(url, rank, world_size, **options)

    modules: list[Any] = [dist, dist.distributed_c10d, sys.modules[stock.__module__]]
    for module in modules:
        module.rendezvous = rendezvous
