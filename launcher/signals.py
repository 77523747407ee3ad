"""The signals that a launcher acts on, delivered through a pipe."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .children import Ending

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def pipe() -> Iterator[tuple[int, int]]:
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


def drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


@contextmanager
def signals_as_bytes() -> Iterator[int]:
    wanted = {*STOP_SIGNALS, *PASSED_SIGNALS, signal.SIGTSTP, signal.SIGCHLD}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        wanted.remove(signal.SIGHUP)
    with pipe() as (reader, writer), ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in wanted:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


def stopped_by(number: int) -> Ending:
    return Ending(128 + number, f"The launcher was stopped by {signal.Signals(number).name}.")
