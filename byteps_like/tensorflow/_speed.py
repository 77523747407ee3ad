"""Samples of how many bytes a second this rank exchanges, for BytePS's `get_pushpull_speed`."""

from __future__ import annotations

import threading
import time
from collections import deque

from .._job.components import Component
from .._job.state import job

SAMPLE_SECONDS = 10
_NO_SAMPLE = (0, -5.0)  # What BytePS returns.


class SpeedSamples(Component):
    """The unread samples, and the bytes of the current interval. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: deque[tuple[int, float]] = deque(maxlen=1024)
        self._began: float | None = None
        self._bytes = 0

    def count(self, size: int) -> None:
        """Add a tensor of `size` bytes. If the interval is over, it first becomes a sample."""
        now = time.monotonic()
        with self._lock:
            if self._began is None:
                self._began = now
            elif now - self._began >= SAMPLE_SECONDS:
                rate = self._bytes / 1e6 / (now - self._began)
                self._samples.append((int(time.time() * 1000), rate))
                self._began, self._bytes = now, 0
            self._bytes += size

    def take_oldest(self) -> tuple[int, float]:
        with self._lock:
            return self._samples.popleft() if self._samples else _NO_SAMPLE


def get_pushpull_speed() -> tuple[int, float]:
    """Return the oldest unread sample of how fast this rank has submitted tensors.

    A sample covers at least 10 seconds, and ends with the first exchange after them. The latest
    1,024 samples are kept.

    Returns:
        The sample's end in milliseconds since 1970, and the speed in MB/s. If no sample is unread,
        `(0, -5.0)`, as in BytePS.
    """
    return job.component(SpeedSamples).take_oldest()
