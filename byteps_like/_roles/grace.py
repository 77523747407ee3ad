"""The grace period, in which a scheduler or a server serves on after SIGTERM while ranks save."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._config.settings import Settings
from .._log import logger


class GracePeriod:
    """In this block, SIGTERM and SIGHUP end the process only after BYTEPS_GRACE_PERIOD.

    They end it at once unless `job_has_begun()`, since no rank has anything to save before that.
    Otherwise `on_request()` is called as the period begins.
    """

    def __init__(self, settings: Settings) -> None:
        self.job_has_begun: Callable[[], bool] = lambda: False
        self.on_request: Callable[[], None] = lambda: None
        self._settings = settings
        self._request: signal.Signals | None = None
        self._restore = ExitStack()

    def __enter__(self) -> GracePeriod:
        if threading.current_thread() is not threading.main_thread():  # Only it gets signals.
            return self
        self._handle(signal.SIGTERM, self._begin)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            self._handle(signal.SIGHUP, self._begin)
        # Slurm can send these to every task, as the ranks' cue for a checkpoint.
        self._handle(signal.SIGUSR1, signal.SIG_IGN)
        self._handle(signal.SIGUSR2, signal.SIG_IGN)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _handle(self, number: int, handler: Any) -> None:
        self._restore.callback(signal.signal, number, signal.signal(number, handler))

    def _begin(self, number: int, _frame: object) -> None:
        if self._request is not None:  # One request may come both directly and through a launcher.
            return
        self._request = request = signal.Signals(number)
        if not self._settings.grace_period or not self.job_has_begun():
            self._end(request)
        self.on_request()
        self._handle(signal.SIGALRM, lambda *_: self._end(request))
        self._restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, self._settings.grace_period)

    def _end(self, request: signal.Signals) -> None:
        logger.error(f"The {self._settings.role} was stopped by {request.name}.")
        sys.exit(128 + request)
