"""How many I/O threads a role has on this host, and how much memory they may register."""

from __future__ import annotations

from .._config.settings import Settings
from .processors import Processors

_USUAL_MB_PER_IO_THREAD = 128
_LEAST_USUAL_MB = 256


def io_thread_count(settings: Settings, processors: Processors) -> int:
    """One I/O thread moves some tens of Gbit/s. A worker leaves most of its cores to the model."""
    if settings.role == "server":
        return settings.server_threads or min(max(processors.cpus_for_each(1) // 2, 1), 16)
    cpus = processors.cpus_for_each(settings.local_size)
    return settings.worker_threads or min(max(cpus // 4, 1), 8)


def rdma_memory_mb(settings: Settings, processors: Processors) -> int:
    """The most memory that a role's I/O threads register together."""
    usual = _USUAL_MB_PER_IO_THREAD * io_thread_count(settings, processors)
    return settings.rdma_memory_mb or max(usual, _LEAST_USUAL_MB)
