"""The ranks of one worker: how many there are, and what each one runs."""

from __future__ import annotations

import os
import re
import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from byteps_like._settings import RANK_OF_PARENT

from .processes import Task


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


def rank_tasks(command: Sequence[str], count: int, environ: Mapping[str, str]) -> list[Task]:
    shared = {**environ, "BYTEPS_LOCAL_SIZE": str(count), "_BYTEPS_LAUNCH": uuid.uuid4().hex}
    shared.pop(RANK_OF_PARENT, None)  # This is a new job, even if a rank has started it.
    if count > 1:  # Otherwise every rank would start a thread for every core.
        shared.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // count, 1)))
    return [
        Task(
            f"Local rank {rank} on {socket.gethostname()}",
            _as_arguments(command),
            {**shared, "BYTEPS_LOCAL_RANK": str(rank)},
            rank,
        )
        for rank in range(count)
    ]
