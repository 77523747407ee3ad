"""`horovod.common`: the names of Horovod that belong to no framework."""

from __future__ import annotations

from typing import Any

from .. import Error, UsageError
from .._errors import HostsUpdatedInterrupt
from .._job import basics
from .._job.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from .._job.state import job

__all__ = [
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "ProcessSet",
    "add_process_set",
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "remove_process_set",
    "rocm_built",
]

HorovodInternalError = Error


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Enter the job, as `byteps_like`'s own `init` does.

    Args:
        comm: Must be None or empty. To work with some of the ranks, use a process set.
        process_sets: Sets to add, or "dynamic".

    Raises:
        UsageError: `comm` is given.
    """
    if comm is not None and comm != []:
        raise UsageError("init() takes no communicator and no list of ranks. Use a process set.")
    basics.init(process_sets=process_sets)


def is_homogeneous() -> bool:
    """Return whether all hosts have equally many ranks."""
    return len(set(map(len, job.node.ranks_by_host))) == 1


def _not_used(*_: Any, **__: Any) -> bool:
    """Return False, since byteps_like uses none of Horovod's communication libraries."""
    return False


# Scripts ask these to choose among Horovod's libraries, none of which is used here.
mpi_built = mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = _not_used
nccl_built = ddl_built = ccl_built = cuda_built = rocm_built = _not_used
