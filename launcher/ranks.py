"""The ranks of one worker: how many there are, and what each one runs."""

from __future__ import annotations

import math
import os
import re
import secrets
import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from byteps_like import _network
from byteps_like._cores import read_processors
from byteps_like._pinning import share_out
from byteps_like._settings import GUESSED_MASTER, RANK_OF_PARENT, read_settings

from .children import Task

# Left over from another job, these would describe that one.
_OF_ANOTHER_JOB = (
    "DMLC_ROLE",
    "DMLC_NUM_WORKER",
    "DMLC_NUM_SERVER",
    "DMLC_WORKER_ID",
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
    "BYTEPS_FORCE_DISTRIBUTED",
    "BYTEPS_GLOBAL_RANK",
    "BYTEPS_LOCAL_RANK",
    "BYTEPS_LOCAL_SIZE",
    RANK_OF_PARENT,
)
_OF_A_PARENT_RANK = ("RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")
_HOROVODS_NAMES = {
    "RANK": "HOROVOD_RANK",
    "WORLD_SIZE": "HOROVOD_SIZE",
    "LOCAL_RANK": "HOROVOD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "HOROVOD_LOCAL_SIZE",
}


def visible_gpus(environ: Mapping[str, str], devices: Path = Path("/dev")) -> int:
    for variable in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        value = environ.get(variable, "all").strip()
        if value == "all":
            continue
        count = 0
        for entry in (entry.strip() for entry in value.split(",")):
            if entry in ("", "none", "void") or entry.startswith("-"):  # CUDA stops reading here.
                break
            count += 1
        return count
    return sum(bool(re.fullmatch(r"nvidia\d+", path.name)) for path in devices.iterdir())


def as_arguments(command: Sequence[str]) -> list[str]:
    """One word is a shell's command line. Several reach the program exactly as they are."""
    if len(command) == 1 and not os.path.isfile(command[0]):
        return ["/bin/sh", "-c", command[0]]
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        return ["env", *command]
    return list(command)


def job_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For a new job, with a token of its own unless the user has given one."""
    own = {name: value for name, value in environ.items() if name not in _OF_ANOTHER_JOB}
    if "RANK" in own and "LOCAL_WORLD_SIZE" in own:
        own = {name: value for name, value in own.items() if name not in _OF_A_PARENT_RANK}
    if not own.get("BYTEPS_JOB_TOKEN", "").strip():
        own["BYTEPS_JOB_TOKEN"] = secrets.token_hex(32)
    return own


def _rank_variables(
    count: int, environ: Mapping[str, str], place: tuple[int, ...] | None
) -> list[dict[str, str]]:
    """What torch.distributed and Horovod scripts read, for each rank.

    Without a `place`, they hold if all workers have this many ranks, and the first has the
    scheduler. The ranks correct them when they join the job.
    """
    settings = read_settings(environ)
    if settings.workers == 1:
        address, port = "127.0.0.1", _network.reserved_port("127.0.0.1")
    else:
        address, port = settings.scheduler_host, settings.scheduler_port % 65535 + 1
    shared = {
        "WORLD_SIZE": str(place[1] if place else settings.workers * count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": environ.get("MASTER_ADDR") or address,
        "MASTER_PORT": environ.get("MASTER_PORT") or str(port),
    }
    if settings.workers > 1 and not environ.get("MASTER_ADDR"):
        shared[GUESSED_MASTER] = f"{address}:{shared['MASTER_PORT']}"
    variables = [{**shared, "LOCAL_RANK": str(rank)} for rank in range(count)]
    worker = 0 if settings.workers == 1 else settings.worker_id
    first = place[0] if place else settings.global_rank
    if first is None and worker is not None:
        first = worker * count
    for rank, own in enumerate(variables):
        if first is not None:
            own["RANK"] = str(first + rank)
        if settings.global_rank is not None:
            own["BYTEPS_GLOBAL_RANK"] = str(settings.global_rank + rank)
        own |= {theirs: own[ours] for ours, theirs in _HOROVODS_NAMES.items() if ours in own}
    return variables


def rank_tasks(
    command: Sequence[str],
    count: int,
    environ: Mapping[str, str],
    place: tuple[int, ...] | None = None,
) -> list[Task]:
    """`place` is the first of these ranks and the job's size, if the launcher knows them."""
    shared = {**environ, "BYTEPS_LOCAL_SIZE": str(count), "_BYTEPS_LAUNCH": uuid.uuid4().hex}
    has_parent = "RANK" in shared and "LOCAL_WORLD_SIZE" in shared
    for name in (RANK_OF_PARENT, GUESSED_MASTER, "RANK", *(_OF_A_PARENT_RANK * has_parent)):
        shared.pop(name, None)
    settings = read_settings(shared)
    timeout = settings.timeout if count > 1 or settings.distributed else math.inf
    shares = share_out(read_processors(), count, settings, shared)
    return [
        Task(
            f"Local rank {rank} on {socket.gethostname()}",
            as_arguments(command),
            {**shared, **own, **shares[rank].variables, "BYTEPS_LOCAL_RANK": str(rank)},
            rank,
            timeout,
            shares[rank].cpus,
        )
        for rank, own in enumerate(_rank_variables(count, shared, place))
    ]
