"""One process that a launcher has started, with all that it starts in turn."""

from __future__ import annotations

import ctypes
import fcntl
import math
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from byteps_like import ConfigError

_PR_SET_PDEATHSIG = 1
_LOOK_ONLY = os.WNOHANG | os.WNOWAIT
# The scheduler should name a frozen rank as such, before its launcher kills it.
_FROZEN_MARGIN_SECONDS = 2.0


class Task(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    local_rank: int | None = None
    timeout: float = math.inf  # For how long it may be stopped while others need it.
    cpus: frozenset[int] | None = None
    label: str = ""  # These two are for output that the launcher takes.
    output: tuple[int, int] | None = None


class Ending(NamedTuple):
    status: int
    message: str = ""
    known_to_job: bool = False  # The scheduler has heard from these ranks themselves.
    label: str = ""  # Of the task that is to blame.
    is_hearsay: bool = (
        False  # The message is the job's own account, and the cause may be elsewhere.
    )


@dataclass
class Child:
    task: Task
    process: subprocess.Popen[bytes]
    tripwire: int
    status: int | None = None  # Negative for a signal.
    # From its core's records.
    generation: int = -1  # The last one that it has begun.
    report: str = ""
    silence_left: float | None = None  # Seconds until it counts as frozen.
    stopped_for: float = 0
    is_frozen: bool = False
    # Once it is to stop.
    deadline: float | None = None
    last_sent: int = 0

    def has_just_exited(self) -> bool:
        """Leaves the process unreaped, so that its group's id cannot go to a stranger."""
        if self.status is not None:
            return False
        found = os.waitid(os.P_PID, self.process.pid, os.WEXITED | _LOOK_ONLY)
        if found is not None:
            self.status = found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
        return found is not None

    def count_silence(self, seconds: float) -> None:
        """Kills it if it is frozen. Before init() and after shutdown(), only a stop shows that."""
        found = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | _LOOK_ONLY)
        is_stopped = found is not None and found.si_code == os.CLD_STOPPED
        self.stopped_for = self.stopped_for + seconds if is_stopped else 0
        left = self.task.timeout - self.stopped_for
        if self.silence_left is not None:
            self.silence_left -= seconds
            left = self.silence_left + _FROZEN_MARGIN_SECONDS
        if left < 0:
            self.is_frozen = True
            self.signal_group(signal.SIGKILL)

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def stop(self, number: int, grace: float) -> None:
        self.last_sent, self.deadline = number, time.monotonic() + grace
        self.signal_group(number)

    def remove(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        os.close(self.tripwire)

    def ending(self) -> Ending:
        assert self.status is not None
        if self.is_frozen:
            status = 1
            text = "has been silent for more than BYTEPS_TIMEOUT, so its launcher has killed it"
        elif self.status >= 0:
            status, text = self.status, f"exited with status {self.status}"
        else:
            status = 128 - self.status
            text = f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return Ending(status, f"{self.task.name} {text}.", label=self.task.label)


def _kill_at_end_of_file(pipe: int) -> None:
    """The kernel then kills the whole group when the launcher dies, and not only its own child."""
    with suppress(OSError):  # Some sandboxes cannot.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


class _Process(subprocess.Popen[bytes]):
    """Popen waits for the exec, and would do so for ever if the child froze before it."""

    def __init__(self, seconds: float, command: Sequence[str], **options: Any) -> None:
        self.is_frozen = False
        former = signal.signal(signal.SIGALRM, self._give_up)
        signal.setitimer(signal.ITIMER_REAL, seconds if math.isfinite(seconds) else 0)
        try:
            super().__init__(command, **options)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, former)

    def _give_up(self, *_: object) -> None:
        if self.pid:
            self.is_frozen = True
            os.kill(self.pid, signal.SIGKILL)


def start(task: Task, pipe: str) -> Child:
    prctl = ctypes.CDLL(None).prctl
    held, tripwire = os.pipe()

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        _kill_at_end_of_file(held)  # Before the command can start others.
        if task.cpus is not None:
            with suppress(OSError):  # Some sandboxes forbid it.
                os.sched_setaffinity(0, task.cpus)

    stdout, stderr = task.output or (None, None)
    try:
        process = _Process(
            task.timeout + _FROZEN_MARGIN_SECONDS,
            task.command,
            env={**task.environment, "_BYTEPS_LAUNCHER_PIPE": pipe},
            start_new_session=True,
            pass_fds=[held],
            stdin=subprocess.DEVNULL if task.output else None,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=prepare,
        )
    except OSError as error:
        os.close(tripwire)
        program = task.command[0]
        hint = f" Did you mean `python {program}`?" if program.endswith(".py") else ""
        raise ConfigError(f"Cannot run {program!r}: {error.strerror}.{hint}") from None
    finally:
        os.close(held)
    return Child(task, process, tripwire, is_frozen=process.is_frozen)


def live_process_groups() -> set[int]:
    groups = set()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                groups.add(int(group))
    return groups
