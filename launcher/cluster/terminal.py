"""Terminal: writes the launcher's stdout and stderr without blocking the launcher."""

from __future__ import annotations

import os
import select
import threading
from collections import deque

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_BEHIND_BYTES = 1 << 20
_MAX_QUEUED_BYTES = 64 << 20  # More is dropped. Only a job that is being stopped gets so far ahead.


class Terminal:
    """A queue of output, which a thread of its own writes.

    The reader of that output may be slow or go away. The launcher must still handle signals and its
    agents meanwhile.
    """

    def __init__(self) -> None:
        self.problem = ""  # Why some output could not be written.
        self._queue: deque[tuple[int, bytes]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="bps-output", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        """Whether so much is queued that the agents should send no more for now."""
        return self._bytes > _BEHIND_BYTES

    def write(self, stream: str, data: bytes) -> None:
        """Queue bytes for "stdout" or "stderr"."""
        with self._changed:
            if self._bytes < _MAX_QUEUED_BYTES:
                self._queue.append((_DESCRIPTORS[stream], data))
                self._bytes += len(data)
                self._changed.notify_all()

    def flush(self, seconds: float | None) -> None:
        """Wait until all is written. With None it waits for ever, as any program in a pipe does."""
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                descriptor, data = self._queue.popleft()
            self._write_all(descriptor, memoryview(data))
            with self._changed:
                self._bytes -= len(data)
                self._changed.notify_all()

    def _write_all(self, descriptor: int, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # Another program has made the terminal non-blocking.
                select.select([], [descriptor], [], 1)
            except OSError as error:
                self.problem = error.strerror or str(error)
                return
