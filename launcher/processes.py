"""Runs the processes of a job on this machine, and leaves none of them behind."""

from __future__ import annotations

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from byteps_like import ConfigError

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# After a failure, ranks get this long to raise and exit by themselves, and as long again to obey
# SIGTERM.
_GRACE_SECONDS = 3.0
# A user's own signal may be the cue to save a checkpoint. A second one ends the wait.
_SIGNAL_GRACE_SECONDS = 30.0


class Task(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]


class Ending(NamedTuple):
    status: int
    message: str = ""
    known_to_job: bool = False  # The job itself reported the failure, so every role has heard.


@dataclass
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    status: int | None = None  # Negative for a signal.

    def has_just_exited(self) -> bool:
        """Leaves the process unreaped, so that its group's id cannot go to a stranger."""
        if self.status is not None:
            return False
        found = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if found is not None:
            self.status = found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
        return found is not None

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def remove(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.process.wait()

    def ending(self) -> Ending:
        assert self.status is not None
        if self.status >= 0:
            return Ending(self.status, f"{self.name} exited with status {self.status}.")
        cause = f"signal {-self.status} ({signal.strsignal(-self.status)})"
        return Ending(128 - self.status, f"{self.name} was killed by {cause}.")


def _start(task: Task, failure_pipe: str) -> _Child:
    prctl = ctypes.CDLL(None).prctl
    try:
        process = subprocess.Popen(
            task.command,
            env={**task.environment, "_BYTEPS_FAILURE_PIPE": failure_pipe},
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )
    except OSError as error:
        raise ConfigError(f"Cannot run {task.command[0]!r}: {error.strerror}.") from None
    return _Child(task.name, process)


@contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


@contextmanager
def _signals_as_bytes() -> Iterator[int]:
    """A descriptor that delivers the numbers of stop signals and of SIGCHLD."""
    wanted = [
        n for n in _STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
    ]
    with _pipe() as (reader, writer), ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in (*wanted, signal.SIGCHLD):
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


def _drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


class _Watch:
    def __init__(self, children: list[_Child]) -> None:
        self.children = children
        self.failed: list[_Child] = []  # By themselves, in order.
        self.report = ""
        self.stop_signal = 0
        self.deadline: float | None = None
        self.last_sent = 0

    def send(self, number: int, grace: float) -> None:
        self.last_sent = number
        self.deadline = time.monotonic() + grace
        for child in self.children:
            child.signal_group(number)

    def run(self, signals: int, failures: int) -> None:
        while any(child.status is None for child in self.children):
            timeout = None if self.deadline is None else max(self.deadline - time.monotonic(), 0)
            select.select([signals, failures], [], [], timeout)
            for number in _drain(signals):
                if number in _STOP_SIGNALS:
                    self.send(signal.SIGKILL if self.stop_signal else number, _SIGNAL_GRACE_SECONDS)
                    self.stop_signal = self.stop_signal or number
            for child in self.children:
                if child.has_just_exited() and child.status and not self.last_sent:
                    self.failed.append(child)
            report = _drain(failures).partition(b"\0")[0].decode(errors="replace")
            self.report = self.report or report
            if self.deadline is None and (self.failed or self.report):
                self.deadline = time.monotonic() + _GRACE_SECONDS
            elif self.deadline is not None and time.monotonic() >= self.deadline:
                self.send(signal.SIGKILL if self.last_sent else signal.SIGTERM, _GRACE_SECONDS)

    def ending(self) -> Ending:
        if self.stop_signal:
            message = f"was stopped by {signal.Signals(self.stop_signal).name}."
            return Ending(128 + self.stop_signal, f"The launcher {message}", bool(self.report))
        # A rank that only heard of the failure exits with 1, so any other status is the cause.
        cause = min(self.failed, key=lambda child: child.status == 1, default=None)
        if cause is not None and (cause.status != 1 or not self.report):
            return cause.ending()._replace(known_to_job=bool(self.report))
        return Ending(1, self.report, True) if self.report else Ending(0)


def supervise(tasks: Sequence[Task]) -> Ending:
    """Run all tasks until they have ended. The first failure, or a signal, stops them all."""
    with _signals_as_bytes() as signals, _pipe() as (failures, writer), ExitStack() as cleanup:
        children = []
        for task in tasks:
            # By path, because shells and wrappers between here and the rank may close descriptors.
            children.append(_start(task, f"/proc/{os.getpid()}/fd/{writer}"))
            cleanup.callback(children[-1].remove)
        watch = _Watch(children)
        watch.run(signals, failures)
    return watch.ending()


def announce(program: str, ending: Ending) -> int:
    if ending.status:
        print(f"{program}: {ending.message}", file=sys.stderr)
    return ending.status
