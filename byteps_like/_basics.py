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
from typing import NamedTuple

from . import _engines, _roles, _timeline
from ._errors import Error, UsageError
from ._greeting import greet
from ._membership import Membership, check_can_join, has_lasting_scheduler
from ._roles import core
from ._settings import RANK_OF_PARENT, Settings
from ._spelling import warn_of_near_misses

_NOT_RUNNING = "byteps_like is not running. Call init() first, or resume() after suspend()."


class _Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


_lock = threading.Lock()
# A rank has both. A rank's child process knows the place, but is no member.
_place: _Place | None = None
_membership: Membership | None = None
_aside: Membership | None = None  # In place of both, between two generations of a job.
_jobs_joined = 0
_recorder = _timeline.Timeline()
_has_state = False  # An elastic job's, which a latecomer gets from the others.
# For what belongs to one job. The first run while it can still exchange, the others after its end.
before_leaving: list[Callable[[], None]] = []
after_leaving: list[Callable[[], None]] = []


def enter(store: _engines.Store | None = None, regroups: bool = False) -> None:
    """Join the job, unless it is running. The store describes it if the environment does not.

    After `step_aside`, the variables give the size of the next generation, unless it `regroups`.
    """
    global _place, _membership
    with _lock:
        if _place is None and os.environ.get(RANK_OF_PARENT):
            # A spawned DataLoader worker imports the script again, with its call to init().
            _place = _Place(*map(int, os.environ[RANK_OF_PARENT].split()))
        if _membership is not None:
            _membership.idle = False
        if _place is not None:
            return
        warn_of_near_misses(os.environ)
        settings, scheduler = _engines.organise(os.environ, store, _jobs_joined)
        check_can_join(settings)
        if settings.distributed and _jobs_joined and has_lasting_scheduler() and _aside is None:
            raise UsageError("This rank's job has ended, and its scheduler with it.")
        _timeline.prepare(settings)
        scheduler = scheduler or _roles.start_local_scheduler(settings, _jobs_joined)
        joining = _join(settings, scheduler, resumes=_aside is not None and not regroups)
        _membership, member = joining, joining.node.member
        _place = _Place(member.rank, joining.node.ranks, member.local_rank, member.local_size)
        if _place.size > 1:
            os.environ[RANK_OF_PARENT] = " ".join(map(str, _place))
        if settings.launcher_pipe:  # A launcher can only guess these for a job of several hosts.
            os.environ.update(dict.fromkeys(("RANK", "HOROVOD_RANK"), str(_place.rank)))
            os.environ.update(dict.fromkeys(("WORLD_SIZE", "HOROVOD_SIZE"), str(_place.size)))
        _leave_with_multiprocessing()
        greet(joining.node, settings)
        _recorder.enter(joining.node, settings)


def _join(settings: Settings, scheduler: core.Scheduler | None, resumes: bool) -> Membership:
    """An elastic job's generation may lose a rank before it has begun. Then there is another."""
    global _aside, _jobs_joined
    while True:
        former = _aside.node if _aside else None
        node = _roles.join(settings, _jobs_joined, former, resumes)
        joining = Membership(node, scheduler, settings)
        _jobs_joined += 1
        try:
            joining.wait_started()
        except BaseException as error:
            joining.scheduler = _aside = None  # It would wait for ranks that may never come.
            joining.abandon(error)
            raise
        _aside, resumes = joining if node.in_recess else None, False
        if _aside is None:
            return joining


def step_aside() -> None:
    """Leave this generation of the job. A scheduler that is a role of its own awaits the next."""
    global _aside
    leaving = _current()
    if not (leaving.settings.distributed and has_lasting_scheduler()):
        shutdown()
        return
    with _lock, _departure(leaving):
        _finish_errands()
        leaving.node.suspend()
        leaving.node.wait_for_recess()
        _aside = leaving


@contextmanager
def _departure(leaving: Membership) -> Iterator[None]:
    """Ctrl-C ends the job for everybody, rather than leave the others waiting."""
    try:
        yield
    except KeyboardInterrupt as error:
        leaving.abandon(error)
        raise
    finally:
        _forget()


def _finish_errands() -> None:
    for errand in before_leaving:
        with suppress(Error):  # The job's own outcome says more.
            errand()


@contextmanager
def visiting() -> Iterator[None]:
    """Be a rank for the length of a block, and stay one in case the script wants to be."""
    was_running = is_initialized()
    enter()
    yield
    _current().idle = not was_running


def shutdown() -> None:
    """Leave the job. This rank goes on serving until every rank has left.

    It also happens by itself when the script ends.
    """
    global _aside
    with _lock:
        leaving, _aside = _membership or _aside, None
        if leaving is None:
            return
        with _departure(leaving):
            if leaving is _membership:
                _finish_errands()
            leaving.node.finish()
            leaving.wait_ended()


def _forget() -> None:
    global _place, _membership
    left, _place, _membership = _membership, None, None
    if left is not None:
        _recorder.leave(left.node, comes_back=_aside is not None)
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


def _current() -> Membership:
    if _membership is None:
        refuse_in_child()
        raise UsageError(_NOT_RUNNING)
    return _membership


def node() -> core.Node:
    return _current().node


def job_settings() -> Settings:
    return _current().settings


def is_aside() -> bool:
    return _aside is not None


def lacks_state() -> bool:
    """Whether an elastic job has taken this rank in, and waits to give it its state."""
    return _membership is not None and _membership.is_latecomer and not _has_state


@contextmanager
def receiving_state() -> Iterator[bool]:
    """Even a latecomer may exchange in this block. Gives whether this rank had the state before."""
    global _has_state
    had_state, _has_state = _has_state, True
    try:
        yield had_state
    except BaseException:
        _has_state = had_state
        raise


def is_elastic() -> bool:
    return _membership is not None and _membership.settings.min_ranks > 0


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


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record this rank and the servers until `stop_timeline()`. Rank 0 then writes the file.

    `bps timeline file_path` adds a report. `mark_cycles` has no effect, since there are no cycles.
    """
    path = os.fspath(file_path) if isinstance(file_path, os.PathLike) else file_path
    if not isinstance(path, str) or not path or os.path.isdir(path):
        raise UsageError(f"file_path must be the path of a file, not {file_path!r}.")
    _recorder.start(node(), path)


def stop_timeline() -> None:
    """End this rank's recording, if it has one."""
    _recorder.stop(node())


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
    if (leaving := _membership or _aside) is None:
        return
    if uncaught is None and not hasattr(sys, "ps1"):
        uncaught = getattr(sys, "last_value", None)
    if uncaught is not None:
        leaving.abandon(uncaught)
        _forget()
        return
    for stream in (sys.stdout, sys.stderr):  # The wait for the other ranks may be long.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # Others may wait for this rank in that other library, where only its exit can end the wait.
    if leaving.idle and core.leave_as_the_status_says(leaving.node):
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
    global _lock, _membership, _aside, _recorder
    _recorder = _timeline.Timeline()
    _lock, _membership, _aside = threading.Lock(), None, None


os.register_at_fork(after_in_child=_after_fork)
