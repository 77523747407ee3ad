"""Lays out jobs for this machine's GPUs, and says at once if PyTorch or the GPUs are missing."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping, Sequence

from byteps_like import ConfigError, _frameworks
from byteps_like._host import network
from byteps_like._host.gpus import visible_gpus

from ..local.command_lines import module_arguments
from ..local.process import Task
from ..local.ranks import WorkerPosition, job_environment, rank_tasks


def require_torch() -> None:
    """Raise FrameworkError if PyTorch is not installed. If it is, it is not loaded."""
    if importlib.util.find_spec("torch") is None:
        _frameworks.require("torch")


def count_gpus(environ: Mapping[str, str], alternative: str) -> int:
    """Count the visible GPUs. If there is none, raise a ConfigError that offers `alternative`."""
    if count := visible_gpus(environ):
        return count
    raise ConfigError(
        "No NVIDIA GPU is visible here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or give -np "
        f"if PyTorch does see GPUs. {alternative}"
    )


def on_one_host(command: Sequence[str], ranks: int, environ: Mapping[str, str]) -> list[Task]:
    """Make the tasks that `bps run -np` would start."""
    shape = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
    return rank_tasks(command, ranks, job_environment(environ) | shape)


def as_two_hosts(command: Sequence[str], ranks: int, environ: Mapping[str, str]) -> list[Task]:
    """Make the tasks of a job whose two halves count as two hosts, and talk over the loopback."""
    shared = job_environment(environ) | {
        "DMLC_NUM_WORKER": "2",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(network.reserved_port("127.0.0.1")),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "",
        "DMLC_PORT": "",
        "DMLC_ENABLE_RDMA": "0",
        "BYTEPS_ENABLE_IPC": "0",
        "BYTEPS_NUMA_ON": "0",  # Each half would share out the same cores.
        "MASTER_ADDR": "",
        "MASTER_PORT": "",
    }
    scheduler = [sys.executable, *module_arguments("byteps_like.server")]
    tasks = [Task("The scheduler", scheduler, shared | {"DMLC_ROLE": "scheduler"})]
    for worker, half in enumerate((range(ranks // 2), range(ranks // 2, ranks))):
        own = shared | {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": str(worker)}
        started = rank_tasks(command, len(half), own, WorkerPosition(half.start, ranks))
        tasks += [
            task._replace(name=f"Rank {rank}") for rank, task in zip(half, started, strict=True)
        ]
    return tasks
