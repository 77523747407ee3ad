"""Starts one process for a launcher, and signals it together with all that it starts."""

from __future__ import annotations

import errno
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from byteps_like import ConfigError

from . import exec_helper

_LOOK_ONLY = os.WNOHANG | os.WNOWAIT
# The launcher waits this much longer than the scheduler, which should be the one to report a frozen
# rank.
_FROZEN_MARGIN_SECONDS = 2.0

_LONG_VALUE = 256  # Characters. Python's own start changes only short values, such as LC_CTYPE's.


class Task(NamedTuple):
    """A process to start.

    Attributes:
        name: The subject of messages about it, such as "Local rank 0 on host3".
        command: The program and its arguments.
        environment: All of its variables.
        local_rank: Its local rank, if it is a rank that this launcher starts itself.
        timeout: The seconds for which it may stay stopped before it counts as frozen.
        cpus: The CPUs to bind it to, if any.
        label: The prefix of its lines, if an agent forwards its output.
        output: The descriptors for its stdout and stderr. With None it shares the launcher's.
    """

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    local_rank: int | None = None
    timeout: float = math.inf
    cpus: frozenset[int] | None = None
    label: str = ""
    output: tuple[int, int] | None = None


class ExitResult(NamedTuple):
    """How a task, a worker or a whole job has ended.

    Attributes:
        status: The exit status for the launcher. 0 is success.
        message: The cause of a failure, or a remark on a success, for the user.
        known_to_job: The scheduler has heard of the failure already, so it need not be told.
        label: The label of the task at fault, if that is known.
        is_secondary: The message is the error that the job gave its ranks. The cause may be on
            another host.
        has_entered: Some rank has entered the job.
        has_exchanged: Some rank has exchanged a tensor through this package.
    """

    status: int
    message: str = ""
    known_to_job: bool = False
    label: str = ""
    is_secondary: bool = False
    has_entered: bool = False
    has_exchanged: bool = False


@dataclass
class Child:
    """A running task. It leads a session and a process group of its own."""

    task: Task
    process: subprocess.Popen[bytes]
    death_pipe: int  # When this descriptor closes, the kernel kills the child's group.
    status: int | None = None  # None until it exits, and negative if a signal has ended it.

    # What the rank's core has told the launcher.
    rank_pid: int | None = None  # The process that has called init(). It may be behind a shell.
    generation: int = -1  # The last generation that it has begun.
    job_error: str = ""  # The error with which its job has failed.
    has_abandoned: bool = False  # Its script failed first, and it ended the job for that reason.
    silence_left: float | None = None  # The seconds without a heartbeat until it counts as frozen.

    stopped_for: float = 0  # For how many seconds it has been stopped, as by SIGSTOP.
    is_frozen: bool = False

    # These are set once the launcher wants it to end.
    deadline: float | None = None  # When it gets the next, harsher signal.
    last_signal: int = 0
    spared: frozenset[int] = frozenset()  # The rank's helpers, which get the signal later.

    @property
    def was_asked_to_stop(self) -> bool:
        """Whether it got a signal that allows it to save its work first.

        The sender is this launcher, or an external launcher whose SIGTERM may be on its way here
        too.
        """
        if self.last_signal:
            return self.last_signal != signal.SIGKILL
        return self.status == -signal.SIGTERM

    def has_just_exited(self) -> bool:
        """Update `status`, and return True once when the child has exited.

        The child stays unreaped, so that the id of its process group cannot go to a stranger.
        """
        if self.status is not None:
            return False
        found = os.waitid(os.P_PID, self.process.pid, os.WEXITED | _LOOK_ONLY)
        if found is not None:
            self.status = found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
        return found is not None

    def count_silence(self, seconds: float) -> None:
        """Note that `seconds` have passed, and kill the child if it is frozen.

        A rank in a job is frozen if its heartbeats stop. Before `init()` and after `shutdown()`
        there are no heartbeats, so only a stopped process counts as frozen.
        """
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

    def stop(self, number: int, grace: float, spares_helpers: bool = False) -> None:
        """Send a signal, and allow the child `grace` seconds to exit.

        With `spares_helpers`, the processes that the rank has started get the signal only after the
        rank has ended. A rank may need them to save its work: PyTorch raises when a DataLoader's
        worker dies.
        """
        self.last_signal, self.deadline = number, time.monotonic() + grace
        self.spared = self._helpers() if spares_helpers else frozenset()
        if self.spared:
            self._signal_each(self._group() - self.spared)
        else:
            self.signal_group(number)

    def stop_spared_helpers(self) -> None:
        """Signal the helpers that `stop()` has spared, if their rank has ended by now."""
        if self.spared and self.rank_pid not in (group := self._group()):
            self._signal_each(group & self.spared)
            self.spared = frozenset()

    def _group(self) -> set[int]:
        return {pid for pid, group in live_processes().items() if group == self.process.pid}

    def _helpers(self) -> frozenset[int]:
        with suppress(psutil.Error):
            if self.rank_pid is not None:
                helpers = psutil.Process(self.rank_pid).children(recursive=True)
                return frozenset(helper.pid for helper in helpers)
        return frozenset()

    def _signal_each(self, pids: set[int]) -> None:
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, self.last_signal)

    def remove(self) -> None:
        """Kill whatever is left of the child's group, and reap the child."""
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        os.close(self.death_pipe)

    def result(self) -> ExitResult:
        """Describe how the child has ended. It must have exited."""
        assert self.status is not None
        if self.is_frozen:
            status = 1
            text = "has been silent for more than BYTEPS_TIMEOUT, so its launcher has killed it"
        elif self.status >= 0:
            status, text = self.status, f"exited with status {self.status}"
        else:
            status = 128 - self.status
            text = f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return ExitResult(status, f"{self.task.name} {text}.", label=self.task.label)


def start(task: Task, notice_pipe: int) -> Child:
    """Start a task through exec_helper.py, without waiting for its command to begin.

    Args:
        task: What to run.
        notice_pipe: The write end of the pipe on which the launcher hears from its children. If
            the command cannot be run, the helper says so there.
    """
    # A rank opens the pipe by path, because a shell or a wrapper on the way may close descriptors.
    variables = {
        **task.environment,
        "_BYTEPS_LAUNCHER_PIPE": f"/proc/{os.getpid()}/fd/{notice_pipe}",
    }
    prefixed = {}
    for name, value in variables.items():
        if len(value) > _LONG_VALUE and os.environ.get(name) == value:
            prefixed[exec_helper.SHARED_PREFIX + name] = ""
        elif name:  # An entry such as "=x" is no variable, and exec() would refuse it.
            prefixed[exec_helper.VARIABLE_PREFIX + name] = value
    cpus = ",".join(map(str, task.cpus or ()))
    stdout, stderr = task.output or (None, None)
    childs_end, death_pipe = os.pipe()
    arguments = [str(os.getpid()), str(childs_end), str(notice_pipe), cpus, *task.command]
    try:
        process = subprocess.Popen(
            [sys.executable, "-S", exec_helper.__file__, *arguments],
            env=os.environ | prefixed,
            start_new_session=True,
            pass_fds=[childs_end, notice_pipe],
            stdin=subprocess.DEVNULL if task.output else None,
            stdout=stdout,
            stderr=stderr,
        )
    except OSError as error:
        os.close(death_pipe)
        if error.errno == errno.EMFILE:  # The caller explains the limit on descriptors.
            raise
        raise cannot_run(task, error.errno or 0) from None
    finally:
        os.close(childs_end)
    return Child(task, process, death_pipe)


def cannot_run(task: Task, error_number: int) -> ConfigError:
    """Make the error for a command that could not be started."""
    program = task.command[0]
    hint = f" Did you mean `python {program}`?" if program.endswith(".py") else ""
    return ConfigError(f"Cannot run {program!r}: {os.strerror(error_number)}.{hint}")


def live_processes() -> dict[int, int]:
    """Map the id of each process on this machine to its group's id. Zombies are left out."""
    groups = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                groups[int(path.name)] = int(group)
    return groups
