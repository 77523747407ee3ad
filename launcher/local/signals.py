"""The signals that a launcher acts on. They arrive through a pipe, which its loop can wait for."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .process import ExitResult

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Only these signals cut a grace period short when they come a second time. One preemption can bring
# several of the others: an external launcher signals every process, and each launcher or wrapper on
# the way passes the signal on.
KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # These only go on to the ranks.


@contextmanager
def pipe() -> Iterator[tuple[int, int]]:
    """Open a non-blocking pipe for the length of a block. Yields the read end and the write end."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


def drain(descriptor: int) -> bytes:
    """Read what a non-blocking pipe holds, which may be nothing."""
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


@contextmanager
def signals_as_bytes() -> Iterator[int]:
    """Catch the launcher's signals. Yields a pipe that gets each one's number as a byte."""
    wanted = {*STOP_SIGNALS, *PASSED_SIGNALS, signal.SIGTSTP, signal.SIGCHLD}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        wanted.remove(signal.SIGHUP)
    with pipe() as (reader, writer), ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in wanted:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the signals, so that a program started in this block never gets them.

    The program inherits the mask, which holds whatever handlers it sets.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, *PASSED_SIGNALS})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def stopped_by(number: int, who: str = "The launcher") -> ExitResult:
    """Make the result of a job that a signal has stopped."""
    return ExitResult(128 + number, f"{who} was stopped by {signal.Signals(number).name}.")
