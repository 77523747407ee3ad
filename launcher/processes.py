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
from pathlib import Path
from typing import NamedTuple

from byteps_like import ConfigError

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# After a failure, ranks get this long to raise and exit by themselves, and as long again to obey
# SIGTERM.
_GRACE_SECONDS = 3.0
# A user's own signal may be the cue to save a checkpoint. A second one ends the wait.
_SIGNAL_GRACE_SECONDS = 30.0


class Task(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    local_rank: int | None = None


class Ending(NamedTuple):
    status: int
    message: str = ""
    known_to_job: bool = False  # The scheduler has heard from these ranks themselves.


@dataclass
class _Child:
    task: Task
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
            return Ending(self.status, f"{self.task.name} exited with status {self.status}.")
        cause = f"signal {-self.status} ({signal.strsignal(-self.status)})"
        return Ending(128 - self.status, f"{self.task.name} was killed by {cause}.")


def _start(task: Task, pipe: str) -> _Child:
    prctl = ctypes.CDLL(None).prctl
    try:
        process = subprocess.Popen(
            task.command,
            env={**task.environment, "_BYTEPS_LAUNCHER_PIPE": pipe},
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )
    except OSError as error:
        program = task.command[0]
        hint = f" Did you mean `python {program}`?" if program.endswith(".py") else ""
        raise ConfigError(f"Cannot run {program!r}: {error.strerror}.{hint}") from None
    return _Child(task, process)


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
    """A descriptor that delivers the numbers of the signals that the launcher acts on."""
    wanted = {*_STOP_SIGNALS, *_PASSED_SIGNALS, signal.SIGTSTP, signal.SIGCHLD}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        wanted.remove(signal.SIGHUP)
    with _pipe() as (reader, writer), ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in wanted:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


def _drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


def _live_process_groups() -> set[int]:
    groups = set()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                groups.add(int(group))
    return groups


class _Watch:
    def __init__(self, children: list[_Child]) -> None:
        self.children = children
        self.failed: list[_Child] = []  # By themselves, in order.
        self.joined: set[int] = set()  # Local ranks that have called init().
        self.report = ""  # The job's own account of its failure.
        self.deserter: _Child | None = None
        self.stop_signal = 0
        self.deadline: float | None = None
        self.last_sent = 0

    def run(self, signals: int, records: int) -> None:
        while self.must_wait():
            select.select([signals, records], [], [], None if self.deadline is None else 0.05)
            for number in _drain(signals):
                self.on_signal(number)
            for child in self.children:
                if child.has_just_exited() and child.status and not self.last_sent:
                    self.failed.append(child)
            self.read_records(records)
            if self.deadline is None and (self.failed or self.report):
                self.deadline = time.monotonic() + _GRACE_SECONDS
            elif self.deadline is None and self.find_deserter():
                self.stop(signal.SIGTERM, _GRACE_SECONDS)
            elif self.deadline is not None and time.monotonic() >= self.deadline:
                self.stop(signal.SIGKILL if self.last_sent else signal.SIGTERM, _GRACE_SECONDS)

    def must_wait(self) -> bool:
        if any(child.status is None for child in self.children):
            return True
        if self.last_sent in (0, signal.SIGKILL):
            return False
        # A shell dies of the signal at once, while the rank behind it may be saving its work.
        return not _live_process_groups().isdisjoint(c.process.pid for c in self.children)

    def send(self, number: int) -> None:
        for child in self.children:
            child.signal_group(number)

    def stop(self, number: int, grace: float) -> None:
        self.last_sent = number
        self.deadline = time.monotonic() + grace
        self.send(number)

    def on_signal(self, number: int) -> None:
        if number in _STOP_SIGNALS:
            self.stop(signal.SIGKILL if self.stop_signal else number, _SIGNAL_GRACE_SECONDS)
            self.stop_signal = self.stop_signal or number
        elif number in _PASSED_SIGNALS:
            self.send(number)
        elif number == signal.SIGTSTP:
            self.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.send(signal.SIGCONT)

    def read_records(self, descriptor: int) -> None:
        """ps_core/control/launcher_pipe.h writes them."""
        for record in _drain(descriptor).decode(errors="replace").split("\0"):
            if record.startswith("J"):
                self.joined.add(int(record[1:]))
            elif record.startswith("F"):
                self.report = self.report or record[1:]

    def find_deserter(self) -> bool:
        """A rank that has ended without init(), for which the others would wait in vain."""
        for child in self.children:
            rank = child.task.local_rank
            if self.joined and child.status == 0 and rank is not None and rank not in self.joined:
                self.deserter = child
        return self.deserter is not None

    def ending(self) -> Ending:
        # A rank that only heard of the failure exits with 1, so any other status is the cause.
        cause = min(self.failed, key=lambda child: child.status == 1, default=None)
        if self.stop_signal:
            name = signal.Signals(self.stop_signal).name
            ending = Ending(128 + self.stop_signal, f"The launcher was stopped by {name}.")
        elif self.deserter is not None:
            ending = Ending(1, f"{self.deserter.task.name} ended without calling init().")
        elif cause is not None and (cause.status != 1 or not self.report):
            ending = cause.ending()
        else:
            ending = Ending(int(bool(self.report)), self.report)
        return ending._replace(
            known_to_job=bool(self.report) or len(self.joined) == len(self.children)
        )


def supervise(tasks: Sequence[Task]) -> Ending:
    """Run all tasks until they have ended. The first failure, or a signal, stops them all."""
    with _signals_as_bytes() as signals, _pipe() as (records, writer), ExitStack() as cleanup:
        children = []
        for task in tasks:
            # By path, because shells and wrappers between here and the rank may close descriptors.
            children.append(_start(task, f"/proc/{os.getpid()}/fd/{writer}"))
            cleanup.callback(children[-1].remove)
        watch = _Watch(children)
        watch.run(signals, records)
    return watch.ending()


def announce(program: str, ending: Ending) -> int:
    if ending.status:
        print(f"{program}: {ending.message}", file=sys.stderr)
    return ending.status
