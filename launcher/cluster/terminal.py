"""The launcher's stdout and stderr, written by a thread.

A reader may take its time or go away, and the launcher must still hear signals and its agents.
"""

from __future__ import annotations

import os
import select
import threading
from collections import deque

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_BEHIND_BYTES = 1 << 20
_MOST_BYTES = 64 << 20  # Only a job that is being stopped gets so far ahead.


class Terminal:
    def __init__(self) -> None:
        self.problem = ""  # Why some output could not be written.
        self._queue: deque[tuple[int, bytes]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="bps-output", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return self._bytes > _BEHIND_BYTES

    def write(self, stream: str, data: bytes) -> None:
        with self._changed:
            if self._bytes < _MOST_BYTES:
                self._queue.append((_DESCRIPTORS[stream], data))
                self._bytes += len(data)
                self._changed.notify_all()

    def tell(self, text: str) -> None:
        self.write("stderr", f"bps: {text}\n".encode(errors="replace"))

    def flush(self, seconds: float | None) -> None:
        """Without a limit it waits for the reader, as any program in a pipeline does."""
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
            except BlockingIOError:  # Another program has left the terminal that way.
                select.select([], [descriptor], [], 1)
            except OSError as error:
                self.problem = error.strerror or str(error)
                return
