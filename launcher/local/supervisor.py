"""Runs a job's processes on this machine, and leaves none of them behind."""

from __future__ import annotations

import enum
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from byteps_like._config.settings import read_some

from ..log import logger
from .process import Child, ExitResult, Task, cannot_run, live_processes, start
from .signals import (
    KEYBOARD_SIGNALS,
    PASSED_SIGNALS,
    STOP_SIGNALS,
    drain,
    pipe,
    signals_as_bytes,
    stopped_by,
)

# After a failure, the ranks get this long to raise and exit by themselves, and as long again to
# obey SIGTERM.
_GRACE_SECONDS = 3.0
_TICK_SECONDS = 0.5
_TICK_SECONDS_WHILE_STOPPING = 0.05


class Notice(str, enum.Enum):
    """What a child can tell its launcher. ps_core/control/client/launcher_pipe.h writes these.

    A notice is one of these letters, the sender's session id, a space, a text, and a zero byte.
    """

    ENTERING = "J"  # The rank has called init(). The text is its local rank and its process id.
    STARTED = "S"  # A generation has begun. The text is its number.
    EXCHANGING = "T"  # The rank has submitted its first tensor.
    ALIVE = "A"  # A heartbeat. The text is the rank's timeout, in milliseconds.
    LEFT = "L"  # The rank has left its job, and sends no more heartbeats.
    JOB_FAILED = "F"  # The text is the job's error.
    ABANDONING = "X"  # The rank's script has failed, so the rank ends the job.
    EXEC_FAILED = "E"  # From exec_helper.py. The text is the errno.


class Progress(NamedTuple):
    """The state of a worker's ranks, as an agent reports it to its launcher."""

    has_entered: bool = False  # Some rank has called init().
    generation: int = -1  # The latest that any rank has begun.
    alive: int = 0  # The ranks that have not failed, including those that have finished.
    has_failed: bool = False
    own_signal: int = 0  # A signal to stop that this launcher has received itself.

    @property
    def has_begun(self) -> bool:
        """Whether some rank has begun a generation."""
        return self.generation >= 0


class Supervisor:
    """Watches running children, decides which of them must stop, and says why the job ended.

    Attributes:
        children: The processes of this machine.
        min_ranks: 0, unless the job is elastic. Then it goes on while so many children are left.
        is_paused: The user has suspended the job, so a silent child is not frozen.
    """

    def __init__(
        self,
        children: list[Child],
        notices: int,
        min_ranks: int,
        tell_job: Callable[[ExitResult], None] | None,
    ) -> None:
        self.children, self.min_ranks = children, min_ranks
        self._notices = notices  # The pipe on which the children's notices arrive.
        self.is_paused = False
        self._tell_job = tell_job  # It becomes None once it has been called.
        self._grace_period = read_some(children[0].task.environment, "grace_period").grace_period
        self._failed: list[Child] = []  # Those that have failed without our signal, in order.
        self._entered: set[int] = set()  # The local ranks that have called init().
        self._has_started = False  # A generation has begun.
        self._has_exchanged = False
        self._job_error = ""  # The first error that the job has given any rank.
        self._exited_before_init: Child | None = None
        self._has_too_few_ranks = False
        self._is_aborted = False
        self._stop_signal = 0  # The signal of the first request to stop.
        self._own_signal = 0  # The same, if it came directly and not through another launcher.

    def run(self, signals: int, wait: WaitFunction) -> None:
        """Loop until all children have ended. `signals` is a pipe to read."""
        while self._must_wait():
            began = time.monotonic()
            is_stopping = any(c.deadline and c.status is None for c in self.children)
            is_stopping |= all(child.status is not None for child in self.children)
            wait(
                self,
                [signals, self._notices],
                _TICK_SECONDS_WHILE_STOPPING if is_stopping else _TICK_SECONDS,
            )
            # Count one tick at most. If the launcher was stopped itself, the time that has passed
            # says nothing about the ranks.
            self._count_silence(min(time.monotonic() - began, _TICK_SECONDS))
            for number in drain(signals):
                self._on_signal(number)
            for child in self.children:
                if child.has_just_exited() and child.status and not child.last_signal:
                    self._failed.append(child)
            self._read_notices()
            self._stop_children()
        wait(self, [signals], 0)

    def progress(self) -> Progress:
        return Progress(
            has_entered=bool(self._entered),
            generation=max(child.generation for child in self.children),
            alive=sum(not (child.job_error or child.status) for child in self.children),
            has_failed=bool(self._failed or self._job_error),
            own_signal=self._own_signal,
        )

    def abort(self) -> None:
        """Note that the job has failed elsewhere. The children get a moment to exit."""
        self._is_aborted = True

    def terminate(self) -> None:
        """Send SIGTERM now, and SIGKILL a moment later."""
        if not self._stop_signal:  # Do not shorten a grace period that has begun.
            self._stop_all(signal.SIGTERM, _GRACE_SECONDS)

    def ask_to_stop(self, number: int) -> None:
        """Pass on a signal to stop, and allow the grace period. Only the first request counts.

        The signal may be the ranks' cue to save a checkpoint.
        """
        if not self._stop_signal:
            self._stop_signal = number
            self._read_notices()  # They say which process is the rank, and so which are helpers.
            for child in self.children:
                # Ctrl-C reaches a whole group, as it does in a terminal.
                child.stop(
                    number, self._grace_period, spares_helpers=number not in KEYBOARD_SIGNALS
                )

    def kill(self) -> None:
        self._stop_all(signal.SIGKILL, _GRACE_SECONDS)

    def _must_wait(self) -> bool:
        if any(child.status is None for child in self.children):
            return True
        # A shell dies of the signal at once, while the rank behind it may be saving its work.
        asked = {child.process.pid for child in self.children if child.was_asked_to_stop}
        return bool(asked and asked.intersection(live_processes().values()))

    def _count_silence(self, seconds: float) -> None:
        for child in self.children:
            if child.status is None and not self._stop_signal and not self.is_paused:
                child.count_silence(seconds)

    def _children_to_stop(self) -> list[Child]:
        """Decide which children must end.

        After a failure that is all of them. An elastic job drops only the ranks that have failed,
        provided that they had entered it and that enough others are left.
        """
        if not self.min_ranks or self._is_aborted:
            # A script may catch the failure of init() and try again. If it does not, it exits.
            has_failed = self._failed or (self._job_error and self._has_started)
            return self.children if has_failed or self._is_aborted else []
        lost = [child for child in self.children if child.job_error or child.status]
        has_finished = any(child.status == 0 for child in self.children)
        is_short = len(self.children) - len(lost) < self.min_ranks
        self._has_too_few_ranks |= is_short and not has_finished
        return self.children if self._has_too_few_ranks or self._has_early_failure() else lost

    def _has_early_failure(self) -> bool:
        """Whether a child has failed before it called `init()`."""
        return any(child.task.local_rank not in self._entered for child in self._failed)

    def _report_early_failure(self) -> None:
        """Tell the job of a rank that has ended before `init()`.

        This must come before the other ranks are stopped, or the scheduler would blame one of them.
        """
        if self._tell_job is not None and (self._exited_before_init or self._has_early_failure()):
            tell, self._tell_job = self._tell_job, None
            tell(self.result())

    def _stop_children(self) -> None:
        """Set deadlines for the children that must end, and signal those that are overdue."""
        must_terminate = (
            not any(child.deadline for child in self.children) and self._find_exit_before_init()
        )
        self._report_early_failure()
        for child in self._children_to_stop():
            child.deadline = child.deadline or time.monotonic() + _GRACE_SECONDS
        if must_terminate:
            self.terminate()
        for child in self.children:
            child.stop_spared_helpers()
            if child.deadline and time.monotonic() >= child.deadline:
                child.stop(signal.SIGKILL if child.last_signal else signal.SIGTERM, _GRACE_SECONDS)

    def send_signal(self, number: int) -> None:
        """Signal every child's process group, without expecting it to end."""
        for child in self.children:
            child.signal_group(number)

    def _stop_all(self, number: int, grace: float) -> None:
        for child in self.children:
            child.stop(number, grace)

    def _on_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            if self._own_signal and number in KEYBOARD_SIGNALS:
                self.kill()
            self._own_signal = self._own_signal or number
            self.ask_to_stop(number)
        elif number in PASSED_SIGNALS:
            self.send_signal(number)
        elif number == signal.SIGTSTP:
            self.send_signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.send_signal(signal.SIGCONT)

    def _read_notices(self) -> None:
        by_session = {str(child.process.pid): child for child in self.children}
        for notice in drain(self._notices).decode(errors="replace").split("\0")[:-1]:
            kind, (session, _, text) = notice[0], notice[1:].partition(" ")
            if kind == Notice.ENTERING:
                self._entered.add(int(text.split()[0]))
            elif kind == Notice.JOB_FAILED:
                self._job_error = self._job_error or text
            elif kind == Notice.STARTED:
                self._has_started = True
            elif kind == Notice.EXCHANGING:
                self._has_exchanged = True
            # The sender is unknown if a wrapper around the rank has started a session of its own.
            if (child := by_session.get(session)) is not None:
                self._on_notice(child, kind, text)

    def _on_notice(self, child: Child, kind: str, text: str) -> None:
        if kind == Notice.ENTERING:
            child.rank_pid = int(text.split()[1])
            self._forget_error(child)
        elif kind == Notice.ALIVE:
            child.silence_left = int(text) / 1000
        elif kind == Notice.LEFT:
            child.silence_left = None
        elif kind == Notice.STARTED:
            child.generation = int(text)
        elif kind == Notice.JOB_FAILED:
            child.job_error = child.job_error or text
        elif kind == Notice.ABANDONING:
            child.has_abandoned |= not child.job_error  # Otherwise the job's error made it fail.
        elif kind == Notice.EXEC_FAILED:
            raise cannot_run(child.task, int(text))

    def _forget_error(self, child: Child) -> None:
        """Let a rank go on that has caught its job's error and calls `init()` again."""
        if not child.job_error or child.last_signal:
            return
        child.job_error, child.has_abandoned = "", False
        if not (self._failed or self._is_aborted or any(one.job_error for one in self.children)):
            self._job_error, self._has_too_few_ranks = "", False
            for one in self.children:
                one.deadline = one.deadline if one.last_signal else None

    def _find_exit_before_init(self) -> bool:
        """Look for a rank that has succeeded without `init()`. The others would wait in vain."""
        for child in self.children:
            rank = child.task.local_rank
            if (
                self._entered
                and child.status == 0
                and rank is not None
                and rank not in self._entered
            ):
                self._exited_before_init = child
        return self._exited_before_init is not None

    def result(self) -> ExitResult:
        """Choose the exit status and the message that name the cause best."""
        failed, job_error = self._failed, self._job_error
        if self.min_ranks:  # The job has recovered from failures in earlier generations.
            latest = max(child.generation for child in self.children)
            failed = [child for child in failed if child.generation == latest]
            errors = (c.job_error for c in (*failed, *self.children) if c.generation == latest)
            job_error = next(filter(None, errors), "")
        # A rank that only heard of the failure exits with 1, so any other status is the cause.
        cause = min(failed, key=lambda child: bool(job_error) and child.status == 1, default=None)
        if self._stop_signal:
            result = stopped_by(self._stop_signal)
        elif self._exited_before_init is not None:
            task = self._exited_before_init.task
            result = ExitResult(1, f"{task.name} ended without calling init().", label=task.label)
        elif cause is not None and not (job_error and (cause.status == 1 or cause.is_frozen)):
            result = cause.result()
        else:
            label = self._label_at_fault() if job_error else ""
            result = ExitResult(int(bool(job_error)), job_error, label=label, is_secondary=True)
        if self._has_too_few_ranks and self.min_ranks > 1 and not self._stop_signal:
            text = f"{result.message} That leaves fewer than {self.min_ranks} ranks (--min-np)."
            result = ExitResult(result.status or 1, text)
        has_heard = bool(self._job_error) or len(self._entered) == len(self.children)
        return result._replace(
            known_to_job=has_heard or self._tell_job is None,
            has_entered=bool(self._entered),
            has_exchanged=self._has_exchanged,
        )

    def _label_at_fault(self) -> str:
        """Return the label of a child that has caused the job's error, if one here has.

        Such a child has ended the job itself, or has died or frozen before it heard of any error.
        """
        for child in self.children:
            has_vanished = child.status is not None and child.silence_left is not None
            is_lost = child in self._failed or has_vanished  # Even with the exit status 0.
            if child.has_abandoned or (is_lost and not child.job_error):
                return child.task.label
        return ""


# How the supervisor waits: for so many seconds at most, or until a descriptor is readable. The
# function may do other work meanwhile, as an agent does.
WaitFunction = Callable[[Supervisor, Sequence[int], float], None]


def only_wait(_supervisor: Supervisor, descriptors: Sequence[int], seconds: float) -> None:
    """The `WaitFunction` of a launcher that has nothing else to do."""
    select.select(descriptors, [], [], seconds)


def supervise(
    tasks: Sequence[Task],
    min_ranks: int = 0,
    tell_job: Callable[[ExitResult], None] | None = None,
    wait: WaitFunction = only_wait,
) -> ExitResult:
    """Run the tasks until all have ended. The first failure, or a signal, stops them all.

    Args:
        tasks: The processes to start.
        min_ranks: If it is not 0, failures stop the others only when fewer than that are left.
        tell_job: Called at once if a rank ends before it has entered the job.
        wait: Called whenever the supervisor has to wait.

    Raises:
        ConfigError: A task's command cannot be run.
    """
    with signals_as_bytes() as signals, pipe() as (notices, writer), ExitStack() as cleanup:
        children = []
        for task in tasks:
            children.append(start(task, writer))
            cleanup.callback(children[-1].remove)
        supervisor = Supervisor(children, notices, min_ranks, tell_job)
        supervisor.run(signals, wait)
    return supervisor.result()


def announce(program: str, result: ExitResult) -> int:
    """Log the cause of a failure, or a remark on a success. Returns the exit status."""
    if result.status:
        logger.error(result.message, extra={"program": program})
    elif result.message:
        logger.warning(result.message, extra={"program": program})
    return result.status
