"""Decides how many ranks a worker has, and the command, variables and CPUs of each."""

from __future__ import annotations

import math
import socket
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from byteps_like._config.settings import (
    GUESSED_MASTER,
    OF_ONE_JOB,
    RANK_OF_PARENT,
    Settings,
    read_settings,
)
from byteps_like._config.token import new_token
from byteps_like._host import network
from byteps_like._host.gpus import read_gpus
from byteps_like._host.pinning import Share, share_out
from byteps_like._host.processors import read_processors

from .command_lines import as_arguments
from .process import Task

# A new job must not inherit these variables, because they describe some other job.
_OF_ANOTHER_JOB = (*OF_ONE_JOB, "BYTEPS_FORCE_DISTRIBUTED")
# Nor these, if the launcher itself runs inside a rank of torchrun or of another launcher.
_OF_A_PARENT_RANK = ("RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")
_HOROVODS_NAMES = {
    "RANK": "HOROVOD_RANK",
    "WORLD_SIZE": "HOROVOD_SIZE",
    "LOCAL_RANK": "HOROVOD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "HOROVOD_LOCAL_SIZE",
}
_GPU_QUERY_SECONDS = 10.0


class WorkerPosition(NamedTuple):
    """Where a worker's ranks stand in the job."""

    first_rank: int
    job_size: int


def _inherited(environ: Mapping[str, str], unwanted: Sequence[str]) -> dict[str, str]:
    """Leave out the `unwanted` variables, and those of a rank in which this launcher runs."""
    if "RANK" in environ and "LOCAL_WORLD_SIZE" in environ:
        unwanted = (*unwanted, *_OF_A_PARENT_RANK)
    return {name: value for name, value in environ.items() if name not in unwanted}


def job_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a new job. It gets a new token unless the user has set one."""
    own = _inherited(environ, _OF_ANOTHER_JOB)
    if not own.get("BYTEPS_JOB_TOKEN", "").strip():
        own["BYTEPS_JOB_TOKEN"] = new_token()
    return own


def _rank_variables(
    count: int, environ: Mapping[str, str], position: WorkerPosition | None
) -> list[dict[str, str]]:
    """Return, for each rank, the variables that torch.distributed and Horovod scripts read.

    Without a `position` they are a guess, which is right if every worker has `count` ranks and the
    first worker hosts the scheduler. The ranks correct them when they enter the job.
    """
    settings = read_settings(environ)
    if settings.workers == 1:
        address, port = "127.0.0.1", network.reserved_port("127.0.0.1")
    else:
        address, port = settings.scheduler_host, settings.scheduler_port % 65535 + 1
    shared = {
        "WORLD_SIZE": str(position.job_size if position else settings.workers * count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": environ.get("MASTER_ADDR") or address,
        "MASTER_PORT": environ.get("MASTER_PORT") or str(port),
    }
    if settings.workers > 1 and not environ.get("MASTER_ADDR"):
        shared[GUESSED_MASTER] = f"{address}:{shared['MASTER_PORT']}"
    worker = 0 if settings.workers == 1 else settings.worker_id
    if worker is not None:  # Lightning computes its rank from these.
        shared |= {"NODE_RANK": str(worker), "GROUP_RANK": str(worker)}
    if settings.replaces_backends:  # Lightning then trusts these variables, even under Slurm.
        shared["TORCHELASTIC_RUN_ID"] = "byteps_like"
    variables = [{**shared, "LOCAL_RANK": str(rank)} for rank in range(count)]
    first = position.first_rank if position else settings.global_rank
    if first is None and worker is not None:
        first = worker * count
    for rank, own in enumerate(variables):
        if first is not None:
            own["RANK"] = str(first + rank)
        if settings.global_rank is not None:
            own["BYTEPS_GLOBAL_RANK"] = str(settings.global_rank + rank)
        own |= {theirs: own[ours] for ours, theirs in _HOROVODS_NAMES.items() if ours in own}
    return variables


def _shares(count: int, settings: Settings, environ: Mapping[str, str]) -> list[Share]:
    """Share out the cores. Listing the GPUs can take seconds, so it is done only where it matters.

    A lone rank keeps all cores, since it may use any of the GPUs.
    """
    processors, gpus = read_processors(), []
    has_several_nodes = len({core.node for core in processors.cores}) > 1
    if count > 1 and has_several_nodes and settings.pins_cores:
        # An agent sends no heartbeats meanwhile.
        gpus = read_gpus(min(_GPU_QUERY_SECONDS, settings.timeout / 3))
    return share_out(processors, count, settings, environ, gpus)


def rank_tasks(
    command: Sequence[str],
    count: int,
    environ: Mapping[str, str],
    position: WorkerPosition | None = None,
) -> list[Task]:
    """Make the tasks of a worker with `count` ranks. Pass `position` if the launcher knows it."""
    shared = _inherited(environ, (RANK_OF_PARENT, GUESSED_MASTER, "RANK"))
    shared |= {"BYTEPS_LOCAL_SIZE": str(count), "_BYTEPS_LAUNCH": uuid.uuid4().hex}
    settings = read_settings(shared)
    timeout = settings.timeout if count > 1 or settings.distributed else math.inf
    shares = _shares(count, settings, shared)
    return [
        Task(
            name=f"Local rank {rank} on {socket.gethostname()}",
            command=as_arguments(command),
            environment={**shared, **own, **shares[rank].variables, "BYTEPS_LOCAL_RANK": str(rank)},
            local_rank=rank,
            timeout=timeout,
            cpus=shares[rank].cpus,
        )
        for rank, own in enumerate(_rank_variables(count, shared, position))
    ]
