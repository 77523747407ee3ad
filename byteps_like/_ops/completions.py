"""The thread "bps-completions", which calls listeners as their operations make progress.

The core's threads never run Python. They queue completions, and this thread takes them from there.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

from .._job.components import Component, Layer
from .._job.generation import abandon
from .._job.state import job
from .._native import core

ENDED = -1
"""What a listener gets in place of a piece's index when the operation has ended."""

Listener = Callable[[int], None]

_JOIN_TIMEOUT = 10.0  # Seconds. A signal handler may have interrupted the holder of the lock.


def follow(pending: core.Pending, listener: Listener) -> None:
    """Call `listener` with the index of each piece of the output that is final, then with ENDED.

    Only a tensor that is staged from a device has pieces. The listener must not block. If the
    operation has ended already, the listener gets only ENDED, on the calling thread.
    """
    if pending.poll() or not job.generation.component(CompletionThread).add(pending, listener):
        listener(ENDED)


class CompletionThread(Component):
    """A generation's listeners, and the thread that calls them. The first listener starts it."""

    layer = Layer.OPERATIONS

    def __init__(self) -> None:
        self._node = job.node
        self._lock = threading.Lock()
        self._callback_ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._thread: threading.Thread | None = None

    def add(self, pending: core.Pending, listener: Listener) -> bool:
        """Register the listener, or return False if the operation has ended already."""
        with self._lock:
            if pending.poll():  # If the job's end has ended it, the thread may be gone too.
                return False
            callback_id = next(self._callback_ids)
            self._listeners[callback_id] = listener
            pending.follow(callback_id)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="bps-completions", daemon=True)
                thread.start()
                self._thread = thread
        return True

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_JOIN_TIMEOUT)

    def _run(self) -> None:
        while (completions := self._node.next_completions()) is not None:
            for callback_id, piece in completions:
                self._call(callback_id, piece)
        with self._lock:
            remaining = list(self._listeners)  # They were added while the job was ending.
        for callback_id in remaining:
            self._call(callback_id, ENDED)

    def _call(self, callback_id: int, piece: int) -> None:
        listeners = self._listeners
        try:
            (listeners.pop(callback_id) if piece == ENDED else listeners[callback_id])(piece)
        except Exception as error:  # Somebody would wait for that listener's work for ever.
            abandon(self._node, error)
