"""This process's place in a job, from init() to its exit. Every plugin offers these calls."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from . import _roles
from ._errors import ConfigError, Error, UsageError
from ._roles import core
from ._settings import Settings, read_settings


@dataclass
class _Membership:
    settings: Settings
    node: core.Node
    scheduler: core.Scheduler | None
    forked: bool = False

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
        text = f"stopped with {type(error).__name__}" + (f": {error}" if str(error) else ".")
        self.node.abandon(text.encode(errors="replace").decode())
        with suppress(Error):
            self.wait_ended()


_lock = threading.Lock()
_membership: _Membership | None = None
_jobs_joined = 0


def init(lazy: bool = True) -> None:
    """Join the job that the environment describes, and wait until all of its roles are there.

    With no variables this is a job of one rank. A second call does nothing. `lazy` has no effect:
    connecting at once shows a wrong set-up before the first step.
    """
    global _membership, _jobs_joined
    with _lock:
        if _membership is not None:
            return
        settings = read_settings(os.environ)
        _check_can_join(settings)
        scheduler = _roles.start_local_scheduler(settings, _jobs_joined)
        joining = _Membership(settings, _roles.join(settings, _jobs_joined), scheduler)
        _jobs_joined += 1
        try:
            joining.node.wait_started()
        except BaseException as error:
            joining.scheduler = None  # It would wait for ranks that may never come.
            joining.abandon(error)
            raise
        _membership = joining
        _leave_with_multiprocessing()


def _check_can_join(settings: Settings) -> None:
    if settings.role != "worker":
        raise ConfigError(
            f"DMLC_ROLE is {settings.role}, but init() is for workers. "
            "Start this role with `bpslaunch`."
        )
    if settings.local_size > 1 and not os.environ.get("BYTEPS_LOCAL_RANK", "").strip():
        raise ConfigError(
            f"BYTEPS_LOCAL_SIZE is {settings.local_size}, but BYTEPS_LOCAL_RANK is not set. "
            "Start the script with `bpslaunch`, which sets it for each rank."
        )
    if settings.distributed and _jobs_joined:
        raise UsageError("This rank's job has ended, and its scheduler with it.")


def shutdown() -> None:
    """Leave the job. This rank goes on serving until every rank has left.

    It also happens by itself when the script ends.
    """
    global _membership
    with _lock:
        if _membership is None or _membership.forked:
            return
        leaving = _membership
        try:
            leaving.node.finish()
            leaving.wait_ended()
        except KeyboardInterrupt as error:
            leaving.abandon(error)
            raise
        finally:
            _membership = None


@contextmanager
def joined() -> Iterator[None]:
    """Be a rank for the length of a block. An exception in it ends the job for everybody."""
    global _membership
    init()
    try:
        yield
    except BaseException as error:
        _current().abandon(error)
        _membership = None
        raise
    shutdown()


def _current() -> _Membership:
    if _membership is None:
        raise UsageError("byteps_like is not running. Call init() first.")
    return _membership


def refuse_in_fork() -> None:
    if _membership is not None and _membership.forked:
        raise UsageError(
            "This process is a fork of a rank, such as a DataLoader worker. "
            "Only the rank itself can exchange tensors."
        )


def node() -> core.Node:
    refuse_in_fork()
    return _current().node


def rank() -> int:
    """This process's number in the job, from 0."""
    return _current().node.member.rank


def size() -> int:
    """The number of ranks in the job."""
    return _current().node.ranks


def local_rank() -> int:
    """This process's number on its worker, from 0."""
    return _current().node.member.local_rank


def local_size() -> int:
    """The number of ranks on this worker."""
    return _current().node.member.local_size


@atexit.register
def _leave() -> None:
    if _membership is None or _membership.forked:
        return
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None:
        _membership.abandon(uncaught)
        return
    for stream in (sys.stdout, sys.stderr):  # The wait for the other ranks may be long.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    try:
        shutdown()
    except (Error, KeyboardInterrupt) as error:
        print(f"byteps_like: {str(error) or 'Interrupted.'}", file=sys.stderr)
        core.turn_success_into_failure()


def _leave_with_multiprocessing() -> None:
    """A rank that multiprocessing has forked exits without running atexit's handlers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave, exitpriority=0)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _membership is not None:
        _membership.forked = True


os.register_at_fork(after_in_child=_after_fork)
