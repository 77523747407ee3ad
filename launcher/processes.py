"""Runs the processes of a job on this machine, and leaves none of them behind."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from .children import Child, Ending, Task, live_process_groups, start
from .signals import PASSED_SIGNALS, STOP_SIGNALS, drain, pipe, signals_as_bytes, stopped_by

# After a failure, ranks get this long to raise and exit by themselves, and as long again to obey
# SIGTERM.
_GRACE_SECONDS = 3.0
# A user's own signal may be the cue to save a checkpoint. A second one ends the wait.
_SIGNAL_GRACE_SECONDS = 30.0
_TICK_SECONDS = 0.5


class Progress(NamedTuple):
    joined: bool = False  # Some rank has called init().
    generation: int = -1
    alive: int = 0  # With the ranks that have finished.
    has_failed: bool = False


class Watch:
    def __init__(
        self, children: list[Child], min_ranks: int, tell_job: Callable[[Ending], None] | None
    ) -> None:
        self.tell_job = tell_job
        self.children, self.min_ranks = children, min_ranks
        self.failed: list[Child] = []  # By themselves, in order.
        self.joined: set[int] = set()  # Local ranks that have called init().
        self.report = ""  # The job's own account of its failure.
        self.deserter: Child | None = None
        self.too_few = False
        self.stop_signal = 0
        self.is_aborted = False
        self.is_paused = False

    def run(self, signals: int, records: int, attend: Attendant) -> None:
        while self.must_wait():
            began = time.monotonic()
            is_stopping = any(c.deadline and c.status is None for c in self.children)
            is_stopping |= all(child.status is not None for child in self.children)
            attend(self, [signals, records], 0.05 if is_stopping else _TICK_SECONDS)
            # If the launcher was stopped itself, that time says nothing about the ranks.
            self.count_silence(min(time.monotonic() - began, _TICK_SECONDS))
            for number in drain(signals):
                self.on_signal(number)
            for child in self.children:
                if child.has_just_exited() and child.status and not child.last_sent:
                    self.failed.append(child)
            self.read_records(records)
            self.stop_the_doomed()
        attend(self, [signals], 0)

    def progress(self) -> Progress:
        return Progress(
            bool(self.joined),
            max(child.generation for child in self.children),
            sum(not (child.report or child.status) for child in self.children),
            bool(self.failed or self.report),
        )

    def abort(self) -> None:
        """The job has failed elsewhere."""
        self.is_aborted = True

    def terminate(self) -> None:
        self.stop_all(signal.SIGTERM, _GRACE_SECONDS)

    def must_wait(self) -> bool:
        if any(child.status is None for child in self.children):
            return True
        # A shell dies of the signal at once, while the rank behind it may be saving its work.
        asked = {c.process.pid for c in self.children if c.last_sent not in (0, signal.SIGKILL)}
        return bool(asked and asked & live_process_groups())

    def count_silence(self, seconds: float) -> None:
        for child in self.children:
            if child.status is None and not self.stop_signal and not self.is_paused:
                child.count_silence(seconds)

    def find_doomed(self) -> list[Child]:
        """An elastic job does without the ranks that fail, once they have joined it."""
        if not self.min_ranks or self.is_aborted:
            return self.children if self.failed or self.report or self.is_aborted else []
        doomed = [child for child in self.children if child.report or child.status]
        has_finished = any(child.status == 0 for child in self.children)
        is_short = len(self.children) - len(doomed) < self.min_ranks
        self.too_few |= is_short and not has_finished
        never_joined = any(child.task.local_rank not in self.joined for child in self.failed)
        return self.children if self.too_few or never_joined else doomed

    def tell_of_unjoined(self) -> None:
        """Before its siblings are stopped, or the scheduler would blame one of those."""
        unjoined = (child for child in self.failed if child.task.local_rank not in self.joined)
        if self.tell_job is not None and (self.deserter or any(unjoined)):
            tell, self.tell_job = self.tell_job, None
            tell(self.ending())

    def stop_the_doomed(self) -> None:
        is_deserted = not any(child.deadline for child in self.children) and self.find_deserter()
        self.tell_of_unjoined()
        for child in self.find_doomed():
            child.deadline = child.deadline or time.monotonic() + _GRACE_SECONDS
        if is_deserted:
            self.terminate()
        for child in self.children:
            if child.deadline and time.monotonic() >= child.deadline:
                child.stop(signal.SIGKILL if child.last_sent else signal.SIGTERM, _GRACE_SECONDS)

    def send(self, number: int) -> None:
        for child in self.children:
            child.signal_group(number)

    def stop_all(self, number: int, grace: float) -> None:
        for child in self.children:
            child.stop(number, grace)

    def on_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self.stop_all(signal.SIGKILL if self.stop_signal else number, _SIGNAL_GRACE_SECONDS)
            self.stop_signal = self.stop_signal or number
        elif number in PASSED_SIGNALS:
            self.send(number)
        elif number == signal.SIGTSTP:
            self.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.send(signal.SIGCONT)

    def read_records(self, descriptor: int) -> None:
        """ps_core/control/launcher_pipe.h writes them."""
        by_session = {str(child.process.pid): child for child in self.children}
        for record in drain(descriptor).decode(errors="replace").split("\0")[:-1]:
            letter, (session, _, text) = record[0], record[1:].partition(" ")
            if letter == "J":
                self.joined.add(int(text))
            elif letter == "F":
                self.report = self.report or text
            if (child := by_session.get(session)) is None:  # A wrapper has made a session.
                continue
            if letter == "A":
                child.silence_left = int(text) / 1000
            elif letter == "L":
                child.silence_left = None
            elif letter == "S":
                child.generation = int(text)
            elif letter == "F":
                child.report = child.report or text

    def find_deserter(self) -> bool:
        """A rank that has ended without init(), for which the others would wait in vain."""
        for child in self.children:
            rank = child.task.local_rank
            if self.joined and child.status == 0 and rank is not None and rank not in self.joined:
                self.deserter = child
        return self.deserter is not None

    def ending(self) -> Ending:
        failed, report = self.failed, self.report
        if self.min_ranks:  # What the job has outlived is no failure.
            latest = max(child.generation for child in self.children)
            failed = [child for child in failed if child.generation == latest]
            reports = (c.report for c in (*failed, *self.children) if c.generation == latest)
            report = next(filter(None, reports), "")
        # A rank that only heard of the failure exits with 1, so any other status is the cause.
        cause = min(failed, key=lambda child: bool(report) and child.status == 1, default=None)
        if self.stop_signal:
            ending = stopped_by(self.stop_signal)
        elif self.deserter is not None:
            task = self.deserter.task
            ending = Ending(1, f"{task.name} ended without calling init().", label=task.label)
        elif cause is not None and not (report and (cause.status == 1 or cause.is_frozen)):
            ending = cause.ending()
        else:
            ending = Ending(int(bool(report)), report, is_hearsay=True)
        if self.too_few and self.min_ranks > 1 and not self.stop_signal:
            text = f"{ending.message} That leaves fewer than {self.min_ranks} ranks (--min-np)."
            ending = Ending(ending.status or 1, text)
        has_heard = bool(self.report) or len(self.joined) == len(self.children)
        return ending._replace(known_to_job=has_heard or self.tell_job is None)


# Waits for so many seconds at most, or until one of the descriptors is readable.
Attendant = Callable[[Watch, Sequence[int], float], None]


def _only_wait(_watch: Watch, descriptors: Sequence[int], seconds: float) -> None:
    select.select(descriptors, [], [], seconds)


def supervise(
    tasks: Sequence[Task],
    min_ranks: int = 0,
    tell_job: Callable[[Ending], None] | None = None,
    attend: Attendant = _only_wait,
) -> Ending:
    """Run all tasks until they have ended. The first failure, or a signal, stops them all.

    With `min_ranks`, failures do so only when fewer than that are left. `tell_job` hears at
    once of a rank that ends before it has joined.
    """
    with signals_as_bytes() as signals, pipe() as (records, writer), ExitStack() as cleanup:
        children = []
        for task in tasks:
            # By path, because shells and wrappers between here and the rank may close descriptors.
            children.append(start(task, f"/proc/{os.getpid()}/fd/{writer}"))
            cleanup.callback(children[-1].remove)
        watch = Watch(children, min_ranks, tell_job)
        watch.run(signals, records, attend)
    return watch.ending()


def announce(program: str, ending: Ending) -> int:
    if ending.status:
        with suppress(OSError):  # Its reader may be gone.
            os.write(2, f"{program}: {ending.message}\n".encode(errors="backslashreplace"))
    return ending.status
