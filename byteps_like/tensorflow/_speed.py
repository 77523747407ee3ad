"""BytePS's samples of how many bytes this rank exchanges."""

from __future__ import annotations

import threading
import time
from collections import deque

SAMPLE_SECONDS = 10

_lock = threading.Lock()
_samples: deque[tuple[int, float]] = deque(maxlen=1024)
_began: float | None = None
_bytes = 0


def count(size: int) -> None:
    global _began, _bytes
    now = time.monotonic()
    with _lock:
        if _began is None:
            _began = now
        elif now - _began >= SAMPLE_SECONDS:
            _samples.append((int(time.time() * 1000), _bytes / 1e6 / (now - _began)))
            _began, _bytes = now, 0
        _bytes += size


def get_pushpull_speed() -> tuple[int, float]:
    """The oldest unread 10 s sample, as (its end in ms since 1970, MB/s sent), or (0, -5.0)."""
    with _lock:
        return _samples.popleft() if _samples else (0, -5.0)
