"""Whether srun or mpirun has started this process, and as which rank."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from .._errors import ConfigError
from .._settings import read_variable, whole_number
from . import pmi, pmix
from .meeting import Place

# From a task to its descendants, which inherit the engine's variables: "PID JOB".
OWNER = "_BYTEPS_OWNER_OF_TASK"
_MOST = 1 << 30
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps lie above.


class Board(Protocol):
    """An engine's name service, which only the job's own processes reach."""

    def publish(self, key: str, text: str) -> None: ...

    def look_up(self, key: str) -> str | None: ...

    def withdraw(self, key: str) -> None: ...


@dataclass(frozen=True)
class Task:
    engine: str
    place: Place
    size: int
    job: str  # No other job on this host has it. Without a board, all hosts have the same.
    open_board: Callable[[float], Board | None] = lambda patience: None
    hosts: int | None = None
    first_host: str = ""  # Rank 0's.
    ports: tuple[int, ...] = ()  # Reserved for the job.

    def check_workers(self, workers: int) -> None:
        hosts = 1 if self.place.local_size == self.size else self.hosts
        if hosts not in (None, workers) or (hosts is None and not 1 < workers <= self.size):
            raise ConfigError(
                f"DMLC_NUM_WORKER is {workers}, but {self.engine} has put {self.size} ranks on "
                f"{hosts or 'several'} host{'s' * (hosts != 1)}. Set it to the number of hosts."
            )


def _number(given: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    if name not in given:
        raise ConfigError(f"{name} is not set, though the launcher's other variables are.")
    return read_variable(given, name, whole_number(lowest, highest), lowest)


def read_rank(given: Mapping[str, str], rank: str, size: str) -> tuple[int, int]:
    count = _number(given, size, 1, _MOST)
    return _number(given, rank, 0, count - 1), count


def read_place(
    given: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> tuple[Place, int]:
    """A rank's place and the job's size, from the variables of these names."""
    own, count = read_rank(given, rank, size)
    return Place(own, *read_rank(given, local_rank, local_size)), count


def _of_open_mpi(given: Mapping[str, str]) -> Task:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    # Version 4's namespace has only 16 bits to tell jobs apart. Its mpirun's address adds more.
    job = " ".join(given.get(name, "") for name in ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"))
    return Task("mpirun", *read_place(given, *names), job, pmix.open_board)


def _of_hydra(given: Mapping[str, str]) -> Task:
    """MPICH's mpirun, which Intel MPI and MVAPICH have too."""
    place, size = read_place(given, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return Task("mpirun", place, size, f"hydra {pmi.proxy()}", pmi.open_board)


def _counts(text: str) -> list[int]:
    """2(x3),1 is 2, 2, 2 and 1."""
    runs = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", run) for run in text.split(",")]
    if not all(runs):
        raise ValueError("a list such as 2(x3),1")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]


def _first_host(text: str) -> str:
    """Of a list such as rack[2-3]n[08,11],spare."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", text).partition(",")[0]


def is_slurm_task(given: Mapping[str, str]) -> bool:
    """A batch script that a task has submitted inherits that task's variables."""
    if "SLURM_STEP_NUM_TASKS" not in given:
        return False
    with suppress(psutil.Error, KeyError, ValueError):
        daemon = psutil.Process(int(given["SLURM_TASK_PID"])).parent()
        if daemon and ".batch]" in "".join(daemon.cmdline()):
            return False
    return _number(given, "SLURM_STEP_ID", 0, 1 << 32) < _FIRST_SPECIAL_STEP


def _of_slurm(given: Mapping[str, str]) -> Task:
    rank, size = read_rank(given, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    counts = read_variable(given, "SLURM_STEP_TASKS_PER_NODE", _counts, [size])
    node = _number(given, "SLURM_NODEID", 0, len(counts) - 1)
    local_size = counts[node]
    # Only an arbitrary distribution puts rank 0 on another node than the first.
    nodes = "" if rank == 0 and node else given.get("SLURM_STEP_NODELIST", "")
    names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
    return Task(
        "srun",
        Place(rank, _number(given, "SLURM_LOCALID", 0, local_size - 1), local_size),
        size,
        " ".join(given.get(name, "") for name in names),
        hosts=len(counts),
        first_host=_first_host(nodes),
        ports=tuple(map(int, re.findall("[0-9]+", given.get("SLURM_STEP_RESV_PORTS", "")))),
    )


def claim(given: Mapping[str, str], wanted_size: int | None) -> Task | None:
    """The task that this process is. From now on, none of its descendants is taken for it.

    A task that has started ranks of its own shows by another size, or by multiprocessing.
    """
    if multiprocessing.parent_process() is not None:
        return None
    pid, _, owned = given.get(OWNER, "").partition(" ")
    is_descendant = pid not in ("", str(os.getpid()))
    # An mpirun starts its daemons with srun, so its ranks have Slurm's variables too.
    if "OMPI_COMM_WORLD_SIZE" in given:
        task: Task | None = _of_open_mpi(given)
    elif given.keys() >= {"MPI_LOCALNRANKS", "PMI_FD"}:
        task = None if is_descendant else _of_hydra(given)
    else:
        task = _of_slurm(given) if is_slurm_task(given) else None
    if task is None or (is_descendant and owned == task.job.strip()):
        return None
    if str(wanted_size or given.get("WORLD_SIZE", task.size)) != str(task.size):
        return None
    os.environ[OWNER] = f"{os.getpid()} {task.job}"
    return task
