"""Many timers on one thread. Time during which the process is stopped does not count."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable

# While a timer runs, the thread wakes this often. A wake-up that is late by more than this
# means that the process was stopped.
_TICK_SECONDS = 1.0


class Timers:
    """Runs each callback on the thread "bps-timeout", when due. Any thread may use it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._timers: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._wakes_at = math.inf
        self._thread: threading.Thread | None = None

    def start(self, key: Hashable, seconds: float, callback: Callable[[], None]) -> None:
        """Start a timer, unless one with this key is running. The callback must not wait."""
        due = time.monotonic() + seconds
        with self._changed:
            self._timers.setdefault(key, (due, callback))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="bps-timeout", daemon=True)
                self._thread.start()
            if due < self._wakes_at:
                self._wakes_at = due
                self._changed.notify()

    def cancel(self, key: Hashable) -> None:
        with self._changed:
            self._timers.pop(key, None)

    def _run(self) -> None:
        with self._changed:
            while True:
                # A cancelled timer keeps its wake-up, so later timers need not wake the thread.
                if time.monotonic() >= self._wakes_at:
                    self._fire_those_due()
                self._sleep()

    def _sleep(self) -> None:
        """Sleep for at most one tick, and put all timers off by any time spent stopped."""
        if self._wakes_at == math.inf:
            self._changed.wait()
            return
        until = min(self._wakes_at, time.monotonic() + _TICK_SECONDS)
        self._changed.wait(until - time.monotonic())
        if (pause := time.monotonic() - until) > _TICK_SECONDS:
            self._wakes_at += pause
            for key, (due, callback) in self._timers.items():
                self._timers[key] = due + pause, callback

    def _fire_those_due(self) -> None:
        now = time.monotonic()
        for key, (due, callback) in list(self._timers.items()):
            if due <= now:
                del self._timers[key]
                callback()
        self._wakes_at = min((due for due, _ in self._timers.values()), default=math.inf)
