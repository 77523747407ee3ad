"""The ranks of one worker: how many there are, and what each one runs."""

from __future__ import annotations

import functools
import math
import os
import re
import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from byteps_like._settings import RANK_OF_PARENT, read_settings
from byteps_like._torch_plugin import GUESSED_MASTER

from .children import Task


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


def _as_arguments(command: Sequence[str]) -> list[str]:
    """One word is a shell's command line. Several reach the program exactly as they are."""
    if len(command) == 1 and not os.path.isfile(command[0]):
        return ["/bin/sh", "-c", command[0]]
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        return ["env", *command]
    return list(command)


@functools.cache
def _reservation() -> socket.socket:
    """Bound but not listening, its port is kept from others and still free for rank 0's store."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def _torch_variables(count: int, environ: Mapping[str, str]) -> list[dict[str, str]]:
    """What torch.distributed reads, for each rank.

    Across hosts they hold if all workers have this many ranks, and the first has the scheduler.
    The ranks correct them when they join the job.
    """
    settings = read_settings(environ)
    if settings.workers == 1:
        address, port = "127.0.0.1", _reservation().getsockname()[1]
    else:
        address, port = settings.scheduler_host, settings.scheduler_port % 65535 + 1
    shared = {
        "WORLD_SIZE": str(settings.workers * count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": environ.get("MASTER_ADDR") or address,
        "MASTER_PORT": environ.get("MASTER_PORT") or str(port),
    }
    if settings.workers > 1 and not environ.get("MASTER_ADDR"):
        shared[GUESSED_MASTER] = f"{address}:{shared['MASTER_PORT']}"
    variables = [{**shared, "LOCAL_RANK": str(rank)} for rank in range(count)]
    worker = 0 if settings.workers == 1 else settings.worker_id
    if worker is not None:
        first = worker * count if settings.global_rank is None else settings.global_rank
        for rank, own in enumerate(variables):
            own["RANK"] = str(first + rank)
    return variables


def rank_tasks(command: Sequence[str], count: int, environ: Mapping[str, str]) -> list[Task]:
    shared = {**environ, "BYTEPS_LOCAL_SIZE": str(count), "_BYTEPS_LAUNCH": uuid.uuid4().hex}
    if "RANK" in shared and "LOCAL_WORLD_SIZE" in shared:  # A rank of another job has started this.
        for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"):
            shared.pop(name, None)
    for name in (RANK_OF_PARENT, GUESSED_MASTER, "RANK"):
        shared.pop(name, None)
    if count > 1:  # Otherwise every rank would start a thread for every core.
        shared.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // count, 1)))
    settings = read_settings(shared)
    timeout = settings.timeout if count > 1 or settings.distributed else math.inf
    return [
        Task(
            f"Local rank {rank} on {socket.gethostname()}",
            _as_arguments(command),
            {**shared, **own, "BYTEPS_LOCAL_RANK": str(rank)},
            rank,
            timeout,
        )
        for rank, own in enumerate(_torch_variables(count, shared))
    ]
