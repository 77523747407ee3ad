"""This process's place in a job, from init() to its exit. Every plugin offers these calls."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from . import _roles, _torchrun
from ._errors import ConfigError, Error, UsageError
from ._roles import core
from ._settings import RANK_OF_PARENT, Settings

_SIZES_OF_OTHER_LAUNCHERS = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
_NOT_RUNNING = "byteps_like is not running. Call init() first."


def abandon(node: core.Node, error: BaseException) -> None:
    """End the job for everybody, with this as the cause."""
    text = f"stopped with {type(error).__name__}" + (f": {error}" if str(error) else ".")
    node.abandon(text.encode(errors="replace").decode())


@dataclass
class _Membership:
    node: core.Node
    scheduler: core.Scheduler | None
    idle: bool = False  # The script exchanges through another library, and may never use this.

    def wait_ended(self) -> None:
        try:
            self.node.wait_ended()
        except Error:
            self._wait_for_scheduler()
            raise
        self._wait_for_scheduler()

    def _wait_for_scheduler(self) -> None:
        """The other ranks hear the job's outcome from this process, so it must not go first."""
        if self.scheduler is not None:
            with suppress(Error):
                self.scheduler.wait_ended()

    def abandon(self, error: BaseException) -> None:
        abandon(self.node, error)
        with suppress(Error):
            self.wait_ended()


class _Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


_lock = threading.Lock()
# A rank has both. A rank's child process knows the place, but is no member.
_place: _Place | None = None
_membership: _Membership | None = None
_jobs_joined = 0
# For what belongs to one job. The first run while it can still exchange, the others after its end.
before_leaving: list[Callable[[], None]] = []
after_leaving: list[Callable[[], None]] = []


def enter(meeting: _torchrun.Meeting | None = None) -> None:
    """Join the job, unless it is running. The meeting describes it if the environment does not."""
    global _place, _membership, _jobs_joined
    with _lock:
        if _place is None and os.environ.get(RANK_OF_PARENT):
            # A spawned DataLoader worker imports the script again, with its call to init().
            _place = _Place(*map(int, os.environ[RANK_OF_PARENT].split()))
        if _membership is not None:
            _membership.idle = False
        if _place is not None:
            return
        settings, scheduler = _torchrun.organise(os.environ, meeting, _jobs_joined)
        _check_can_join(settings)
        scheduler = scheduler or _roles.start_local_scheduler(settings, _jobs_joined)
        joining = _Membership(_roles.join(settings, _jobs_joined), scheduler)
        _jobs_joined += 1
        try:
            joining.node.wait_started()
        except BaseException as error:
            joining.scheduler = None  # It would wait for ranks that may never come.
            joining.abandon(error)
            raise
        _membership, member = joining, joining.node.member
        _place = _Place(member.rank, joining.node.ranks, member.local_rank, member.local_size)
        if _place.size > 1:
            os.environ[RANK_OF_PARENT] = " ".join(map(str, _place))
        if settings.launcher_pipe:  # A launcher can only guess these for a job of several hosts.
            os.environ.update(RANK=str(_place.rank), WORLD_SIZE=str(_place.size))
        _leave_with_multiprocessing()


@contextmanager
def visiting() -> Iterator[None]:
    """Be a rank for the length of a block, and stay one in case the script wants to be."""
    was_running = is_initialized()
    enter()
    yield
    _current().idle = not was_running


def _check_can_join(settings: Settings) -> None:
    if settings.role != "worker":
        raise ConfigError(
            f"DMLC_ROLE is {settings.role}, but init() is for workers. "
            "Start this role with `bpslaunch`."
        )
    given = {name for name, value in os.environ.items() if value.strip()}
    if (
        settings.local_size > 1
        and "BYTEPS_LOCAL_SIZE" in given
        and "BYTEPS_LOCAL_RANK" not in given
    ):
        raise ConfigError(
            f"BYTEPS_LOCAL_SIZE is {settings.local_size}, but BYTEPS_LOCAL_RANK is not set. "
            "Start the script with `bpslaunch`, which sets it for each rank."
        )
    if settings.global_rank is None and not _torchrun.is_described(os.environ):
        for name in _SIZES_OF_OTHER_LAUNCHERS:
            if os.environ.get(name, "").strip() not in ("", "0", "1"):
                raise ConfigError(
                    f"{name} is {os.environ[name]}, but DMLC_NUM_WORKER is not set, so each "
                    "process would train alone. Start the job with `bps run`, `bpslaunch` or "
                    "`torchrun`, or set DMLC_NUM_WORKER=1 if that is meant."
                )
    if settings.distributed and _jobs_joined and "DMLC_PS_ROOT_URI" in given:
        raise UsageError("This rank's job has ended, and its scheduler with it.")


def shutdown() -> None:
    """Leave the job. This rank goes on serving until every rank has left.

    It also happens by itself when the script ends.
    """
    with _lock:
        if _membership is None:
            return
        leaving = _membership
        try:
            for errand in before_leaving:
                with suppress(Error):  # The job's own outcome says more.
                    errand()
            leaving.node.finish()
            leaving.wait_ended()
        except KeyboardInterrupt as error:
            leaving.abandon(error)
            raise
        finally:
            _forget()


def _forget() -> None:
    global _place, _membership
    _place = _membership = None
    os.environ.pop(RANK_OF_PARENT, None)
    for errand in after_leaving:
        errand()


@contextmanager
def joined() -> Iterator[None]:
    """Be a rank for the length of a block. An exception in it ends the job for everybody."""
    enter()
    try:
        yield
    except BaseException as error:
        _current().abandon(error)
        _forget()
        raise
    shutdown()


def _known_place() -> _Place:
    if _place is None:
        raise UsageError(_NOT_RUNNING)
    return _place


def refuse_in_child() -> None:
    if _place is not None and _membership is None:
        raise UsageError(
            "This process is a child of a rank, such as a DataLoader worker. "
            "Only the rank itself can exchange tensors."
        )


def _current() -> _Membership:
    if _membership is None:
        refuse_in_child()
        raise UsageError(_NOT_RUNNING)
    return _membership


def node() -> core.Node:
    return _current().node


def is_initialized() -> bool:
    """Whether this process is between init() and shutdown()."""
    return _place is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    return _known_place().rank


def size() -> int:
    """The number of ranks in the job."""
    return _known_place().size


def local_rank() -> int:
    """This process's number on its worker, from 0."""
    return _known_place().local_rank


def local_size() -> int:
    """The number of ranks on this worker."""
    return _known_place().local_size


def _ranks_across_hosts() -> list[int]:
    hosts = node().ranks_by_host
    position = next(ranks.index(rank()) for ranks in hosts if rank() in ranks)
    return [ranks[position] for ranks in hosts if position < len(ranks)]


def cross_rank() -> int:
    """This process's number among the ranks that have its place on their hosts."""
    return _ranks_across_hosts().index(rank())


def cross_size() -> int:
    """The number of hosts that have a rank in this process's place."""
    return len(_ranks_across_hosts())


def _failure_of_multiprocessing_child() -> BaseException | None:
    """torch.multiprocessing turns an exception into sys.exit(1), with that as the context."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    for frame, _ in traceback.walk_stack(None):  # Newer Pythons have handled it by now.
        if frame.f_code.co_name == "_bootstrap" and (status := frame.f_locals.get("exitcode")):
            return SystemExit(status)
    return error


@atexit.register
def leave_at_exit(uncaught: BaseException | None = None) -> None:
    if _membership is None:
        return
    if uncaught is None and not hasattr(sys, "ps1"):
        uncaught = getattr(sys, "last_value", None)
    if uncaught is not None:
        _membership.abandon(uncaught)
        _forget()
        return
    for stream in (sys.stdout, sys.stderr):  # The wait for the other ranks may be long.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # Others may wait for this rank in that other library, where only its exit can end the wait.
    if _membership.idle and core.leave_as_the_status_says(_membership.node):
        return
    try:
        shutdown()
    except (Error, KeyboardInterrupt) as error:
        print(f"byteps_like: {str(error) or 'Interrupted.'}", file=sys.stderr)
        core.turn_success_into_failure()


def _leave_with_multiprocessing() -> None:
    """A rank that multiprocessing has forked exits without running atexit's handlers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(
            None, lambda: leave_at_exit(_failure_of_multiprocessing_child()), exitpriority=0
        )


def _after_fork() -> None:
    global _lock, _membership
    _lock, _membership = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)
