"""The calls that every plugin offers for entering a job, leaving it, and finding one's rank."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .._errors import UsageError
from .process_sets import ProcessSet, add_process_set
from .state import job


def init(lazy: bool | None = True, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Enter the job that the environment describes, and wait until all of its roles are there.

    Call it once, before anything else in this package. Without a launcher's variables the job has
    this one rank, so the same script also runs under plain `python`. A second call only adds
    process sets.

    Args:
        lazy: Accepted for BytePS's scripts. All connections are made at once in any case, so
            that a wrong set-up shows before the first step.
        process_sets: Sets to pass to `add_process_set`, or Horovod's "dynamic". Sets can be added
            later either way.

    Raises:
        ConfigError: A variable is missing or wrong, or the roles disagree about the job.
        PeerLostError: The scheduler or another role could not be reached in time.
        UsageError: An argument is of the wrong kind.
    """
    if not isinstance(lazy, int | None):
        raise UsageError("init() takes no communicator and no list of ranks. Use a process set.")
    if isinstance(process_sets, str) and process_sets != "dynamic":
        raise UsageError(f'process_sets must be a list or "dynamic", not {process_sets!r}.')
    job.enter()
    if process_sets is not None and not isinstance(process_sets, str):
        for process_set in process_sets:
            add_process_set(process_set)


def shutdown() -> None:
    """Leave the job. It returns when every rank has left, and does this rank's sums until then.

    This also happens by itself when the script ends. Outside a job it does nothing, and a signal
    handler may call it at any time.

    Raises:
        Error: The job has failed. The subclass and the message name the cause.
    """
    job.shutdown()


def is_initialized() -> bool:
    """Return whether this process is between `init()` and `shutdown()`, and has not suspended."""
    return job.is_initialized


def rank() -> int:
    """Return this process's number in the job, from 0 to `size() - 1`.

    After `suspend()` it returns what it did before, and so do `size()`, `local_rank()` and the
    others. A child process of a rank, such as a DataLoader worker, gets its parent's numbers.

    Raises:
        UsageError: `init()` has not been called.
    """
    return job.position.rank


def size() -> int:
    """Return the number of ranks in the job.

    Raises:
        UsageError: `init()` has not been called.
    """
    return job.position.size


def local_rank() -> int:
    """Return this process's number on its worker, from 0. Scripts choose their GPU by it.

    Raises:
        UsageError: `init()` has not been called.
    """
    return job.position.local_rank


def local_size() -> int:
    """Return the number of ranks on this worker.

    Raises:
        UsageError: `init()` has not been called.
    """
    return job.position.local_size


def _ranks_across_hosts() -> list[int]:
    """If this is the i-th rank of its host: the i-th rank of each host that has so many."""
    hosts = (job.suspension or job.node).ranks_by_host
    index = next(ranks.index(rank()) for ranks in hosts if rank() in ranks)
    return [ranks[index] for ranks in hosts if index < len(ranks)]


def cross_rank() -> int:
    """Return this process's number among the ranks, one on each host, that have its local rank.

    If all hosts have equally many ranks, this is the number of its host.

    Raises:
        UsageError: `init()` has not been called.
    """
    return _ranks_across_hosts().index(rank())


def cross_size() -> int:
    """Return the number of hosts that have a rank with this process's local rank.

    Raises:
        UsageError: `init()` has not been called.
    """
    return len(_ranks_across_hosts())


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record what this rank and the servers do, until `stop_timeline()` or the job's end.

    Rank 0 then writes a trace that Perfetto opens. `bps timeline file_path` adds a report.

    Args:
        file_path: The trace's file. The recordings go to a folder beside it.
        mark_cycles: Accepted for Horovod's scripts. There are no cycles to mark.

    Raises:
        UsageError: The path is a folder or cannot be written, or `init()` has not been called.
    """
    path = os.fspath(file_path) if isinstance(file_path, os.PathLike) else file_path
    if not isinstance(path, str) or not path or os.path.isdir(path):
        raise UsageError(f"file_path must be the path of a file, not {file_path!r}.")
    job.timeline.start(job.node, path)


def stop_timeline() -> None:
    """End this rank's recording, if it has one. On rank 0 this writes the trace.

    Raises:
        UsageError: `init()` has not been called.
    """
    job.timeline.stop(job.node)
