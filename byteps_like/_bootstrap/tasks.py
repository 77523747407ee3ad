"""Recognises a process that srun or mpirun has started, and reads its rank.

Both call such a process a task. Its own children inherit its variables, but are not tasks.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from .._config.settings import GUESSED_MASTER, read_variable, whole_number
from .._errors import ConfigError
from . import pmi, pmix
from .rendezvous import Assignment

# From a task to its descendants, which inherit the launcher's variables: "PID JOB".
OWNER = "_BYTEPS_OWNER_OF_TASK"
# From a task of srun or mpirun to itself: which of torchrun's variables it has filled in, as JSON.
_FILLED_IN = "_BYTEPS_FILLED_IN"
_MAX_RANKS = 1 << 30
_MASTER = {"MASTER_ADDR", "MASTER_PORT"}
_MASTER_PORTS = range(30_000, 32_000)  # Above those of our rendezvous, and below the kernel's.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps lie above.


class NameService(Protocol):
    """A launcher's table of names, which only the job's own processes can reach."""

    def publish(self, key: str, text: str) -> None: ...

    def look_up(self, key: str) -> str | None: ...

    def withdraw(self, key: str) -> None: ...


@dataclass(frozen=True)
class Task:
    """What srun or mpirun has told this process.

    Attributes:
        launcher: "srun" or "mpirun", for messages.
        size: The number of ranks in the job.
        job: A text that no other job on this host has. Where there is no name service, it is the
            same on all hosts.
        open_name_service: Takes a timeout in seconds, and returns None if there is no service.
        hosts: The number of hosts, if the launcher tells it.
        first_host: The name of rank 0's host, if the launcher tells it.
        ports: The ports that the launcher has reserved for the job.
    """

    launcher: str
    assignment: Assignment
    size: int
    job: str
    open_name_service: Callable[[float], NameService | None] = lambda timeout: None
    hosts: int | None = None
    first_host: str = ""
    ports: tuple[int, ...] = ()

    def check_workers(self, workers: int) -> None:
        """Raise ConfigError unless DMLC_NUM_WORKER can be the number of the job's hosts."""
        hosts = 1 if self.assignment.local_size == self.size else self.hosts
        if hosts not in (None, workers) or (hosts is None and not 1 < workers <= self.size):
            raise ConfigError(
                f"DMLC_NUM_WORKER is {workers}, but {self.launcher} has put {self.size} ranks on "
                f"{hosts or 'several'} host{'s' * (hosts != 1)}. Set it to the number of hosts."
            )


def _number(variables: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    if name not in variables:
        raise ConfigError(f"{name} is not set, though the launcher's other variables are.")
    return read_variable(variables, name, whole_number(lowest, highest), lowest)


def read_rank(variables: Mapping[str, str], rank: str, size: str) -> tuple[int, int]:
    """Return a rank and the number of ranks, from the variables of these two names."""
    count = _number(variables, size, 1, _MAX_RANKS)
    return _number(variables, rank, 0, count - 1), count


def read_assignment(
    variables: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> tuple[Assignment, int]:
    """Return a rank's numbers and the job's size, from the variables of these names."""
    own, count = read_rank(variables, rank, size)
    return Assignment(own, *read_rank(variables, local_rank, local_size)), count


def _of_open_mpi(variables: Mapping[str, str]) -> Task:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    # Version 4's namespace has only 16 bits to tell jobs apart. Its mpirun's address adds more.
    job = " ".join(variables.get(name, "") for name in ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"))
    return Task("mpirun", *read_assignment(variables, *names), job, pmix.open_name_service)


def _of_hydra(variables: Mapping[str, str]) -> Task:
    """Read a task of Hydra, which is the mpirun of MPICH, Intel MPI and MVAPICH."""
    assignment, size = read_assignment(
        variables, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    )
    return Task("mpirun", assignment, size, f"hydra {pmi.proxy()}", pmi.open_name_service)


def _counts(text: str) -> list[int]:
    """Expand Slurm's list of tasks for each node: 2(x3),1 is 2, 2, 2 and 1."""
    runs = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", run) for run in text.split(",")]
    if not all(runs):
        raise ValueError("a list such as 2(x3),1")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]


def _first_host(text: str) -> str:
    """Return the first host of a Slurm node list: rack2n08 for rack[2-3]n[08,11],spare."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", text).partition(",")[0]


def is_slurm_task(variables: Mapping[str, str]) -> bool:
    """Whether srun started this. A batch script that a task submits has its variables too."""
    if "SLURM_STEP_NUM_TASKS" not in variables:
        return False
    with suppress(psutil.Error, KeyError, ValueError):
        daemon = psutil.Process(int(variables["SLURM_TASK_PID"])).parent()
        if daemon and ".batch]" in "".join(daemon.cmdline()):
            return False
    return _number(variables, "SLURM_STEP_ID", 0, 1 << 32) < _FIRST_SPECIAL_STEP


def _of_slurm(variables: Mapping[str, str]) -> Task:
    rank, size = read_rank(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    counts = read_variable(variables, "SLURM_STEP_TASKS_PER_NODE", _counts, [size])
    node = _number(variables, "SLURM_NODEID", 0, len(counts) - 1)
    local_size = counts[node]
    # Only an arbitrary distribution puts rank 0 on another node than the first.
    nodes = "" if rank == 0 and node else variables.get("SLURM_STEP_NODELIST", "")
    names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
    return Task(
        "srun",
        Assignment(rank, _number(variables, "SLURM_LOCALID", 0, local_size - 1), local_size),
        size,
        " ".join(variables.get(name, "") for name in names),
        hosts=len(counts),
        first_host=_first_host(nodes),
        ports=tuple(map(int, re.findall("[0-9]+", variables.get("SLURM_STEP_RESV_PORTS", "")))),
    )


def _find(variables: Mapping[str, str]) -> Task | None:
    """Return the task that this process is, unless an ancestor has claimed it."""
    if multiprocessing.parent_process() is not None:
        return None
    pid, _, owned = variables.get(OWNER, "").partition(" ")
    is_descendant = pid not in ("", str(os.getpid()))
    # An mpirun starts its daemons with srun, so its ranks have Slurm's variables too.
    if "OMPI_COMM_WORLD_SIZE" in variables:
        task: Task | None = _of_open_mpi(variables)
    elif variables.keys() >= {"MPI_LOCALNRANKS", "PMI_FD"}:
        task = None if is_descendant else _of_hydra(variables)
    else:
        task = _of_slurm(variables) if is_slurm_task(variables) else None
    return None if task is None or (is_descendant and owned == task.job.strip()) else task


def claim(variables: Mapping[str, str], wanted_size: int | None) -> Task | None:
    """Return the task that this process is, if any, and mark it as taken for all descendants.

    A task may start ranks of its own, which inherit its variables. Those are told apart by having
    another world size than the task, or by being children of `multiprocessing`.
    """
    if (task := _find(variables)) is None:
        return None
    if str(wanted_size or variables.get("WORLD_SIZE", task.size)) != str(task.size):
        return None
    os.environ[OWNER] = f"{os.getpid()} {task.job}"
    return task


def fill_in_torchrun_variables() -> None:
    """In a task, set the variables that torchrun would. Trainers read them before any rendezvous.

    This neither claims the task nor enters a job, since the task may be a launcher itself. So rank
    0's address is only a guess, which the rendezvous replaces.
    """
    task = None if os.environ.keys() & {"RANK", "BYTEPS_LOCAL_SIZE"} else _find(os.environ)
    if task is None or task.size == 1:  # A single task may start its ranks in any way.
        return
    wanted = {
        "RANK": task.assignment.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.assignment.local_rank,
        "LOCAL_WORLD_SIZE": task.assignment.local_size,
        "MASTER_ADDR": task.first_host or "localhost",
        "MASTER_PORT": _MASTER_PORTS[zlib.crc32(os.fsencode(task.job)) % len(_MASTER_PORTS)],
    }
    filled = {name: str(value) for name, value in wanted.items() if name not in os.environ}
    os.environ.update(filled, **{_FILLED_IN: json.dumps([os.getpid(), filled])})
    if filled.keys() & _MASTER:
        os.environ[GUESSED_MASTER] = "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)


def without_filled_in(variables: Mapping[str, str]) -> dict[str, str]:
    """Undo `fill_in_torchrun_variables`, unless a launcher in the task has numbered this rank."""
    pid, filled = json.loads(variables.get(_FILLED_IN, "[0, {}]"))
    unchanged = {name for name, value in filled.items() if variables.get(name) == value}
    numbers = filled.keys() - _MASTER
    unwanted = unchanged | numbers if pid == os.getpid() or numbers <= unchanged else set()
    return {name: value for name, value in variables.items() if name not in unwanted}
