"""The thread "bps-local-watch", which bounds the waits on a GPU.

A kernel of NCCL waits for the other ranks' for ever, and so does all work behind it. Once the job
has failed, this thread aborts such kernels. They leave rubbish, which no script may take for a
result.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..._errors import Error, StallError
from ..._job import script_exit
from ..._job.generation import Generation, abandon
from ..._log import keep_enabled, logger
from ..._native import core
from .._transfer.copier import Event, Streams

TICK_SECONDS = 0.1
# An aborted kernel lets those of the other ranks end with wrong values. So a rank aborts only when
# each script that counts on such a kernel has long been ended.
_EXIT_AFTER_SECONDS = 1.0
_ABORT_AFTER_TICKS = 20
_ABORT_SECONDS = 30.0


class Receipt:
    """Follows one call's work on the device, and holds none of its tensors.

    Attributes:
        end: The event that follows all that work, once all is enqueued.
        is_in_doubt: Whether the work has kernels that were not seen to end while the job ran.
    """

    def __init__(self, name: str, streams: Streams) -> None:
        self.name, self.streams = name, streams
        self.end: Event | None = None
        self.is_in_doubt = False

    def is_reached(self) -> bool:
        return self.end is not None and self.streams.has_reached(self.end)


def _exit(failure: Error) -> None:
    keep_enabled()
    logger.error(f"{failure} This rank exits at once, because its GPU does not respond.")
    os._exit(1)


class Watch:
    """Follows a generation's receipts. It counts ticks, so a suspended job does not time out."""

    _thread: threading.Thread

    def __init__(self, generation: Generation) -> None:
        self._node, self._settings = generation.node, generation.settings
        self._receipts: deque[Receipt] = deque()
        self._guard = core.ExitGuard(self._node, _EXIT_AFTER_SECONDS)
        self._is_finishing = False
        self._woken = threading.Event()

    def start(self, end_calls: Callable[[], None], abort: Callable[[], None]) -> None:
        """Start the thread. Only that holds the callbacks, so that no cycle keeps an old node.

        Args:
            end_calls: Called once the generation has failed. It must not block.
            abort: Called if the device is still waiting after that.
        """
        arguments = end_calls, abort
        self._thread = threading.Thread(None, self._run, "bps-local-watch", arguments, daemon=True)
        self._thread.start()

    def follow(self, receipt: Receipt) -> None:
        """Watch a call's work. The caller must check afterwards that the job still runs."""
        receipt.is_in_doubt = True
        self._receipts.append(receipt)

    def vouch_for(self, receipt: Receipt) -> None:
        """Make sure that the script will see a right result or none, or raise the job's failure.

        An elastic script goes on after a failure, so it waits for the device here. Any other runs
        ahead of its device, and is ended if the result is lost.
        """
        if receipt.is_in_doubt and self._settings.min_ranks:
            receipt.streams.wait(receipt.end)
            self._node.check_open()
            receipt.is_in_doubt = False
        if receipt.is_in_doubt:
            self._node.check_open()
            self._guard.hold(id(receipt))
            if not receipt.is_in_doubt:  # The thread's release may have come before the hold.
                self._guard.release(id(receipt))

    def finish(self) -> None:
        """Wait until the device has done all work, or it has been aborted. No more may come."""
        self._is_finishing = True
        self._woken.set()
        self._thread.join()

    def _run(self, end_calls: Callable[[], None], abort: Callable[[], None]) -> None:
        try:
            self._watch()
        except Error as failure:
            end_calls()
            self._clear_device(failure, abort)

    def _watch(self) -> None:
        """Return when the stage has finished, or raise the job's failure."""
        oldest, ticks, limit = None, 0, self._settings.stall_timeout
        while self._receipts or not self._is_finishing:
            self._woken.wait(TICK_SECONDS)
            self._woken.clear()
            oldest, earlier = self._oldest(), oldest
            self._node.check_open()
            ticks = ticks + 1 if oldest is earlier else 0
            if oldest is not None and 0 < limit < ticks * TICK_SECONDS:
                text = f'The local stage has not finished "{oldest.name}"'
                abandon(self._node, StallError(f"{text} within BYTEPS_STALL_TIMEOUT."))

    def _oldest(self) -> Receipt | None:
        """Forget the work that has ended, and return the oldest that has not."""
        try:
            ended = list(filter(Receipt.is_reached, list(self._receipts)))
        except RuntimeError as error:  # The device has failed.
            abandon(self._node, error)
            ended = []
        for receipt in ended:
            self._receipts.remove(receipt)
            with suppress(Error):
                self._node.check_open()
                receipt.is_in_doubt = False
            self._guard.release(id(receipt))
        return self._receipts[0] if self._receipts else None

    def _clear_device(self, failure: Error, abort: Callable[[], None]) -> None:
        script_exit.flush_output()  # The guard cannot.
        for _ in range(_ABORT_AFTER_TICKS):
            if self._oldest() is None:
                return
            time.sleep(TICK_SECONDS)
        last_resort = threading.Timer(_ABORT_SECONDS, _exit, [failure])
        last_resort.daemon = True
        last_resort.start()
        abort()
        while self._oldest() is not None:
            time.sleep(TICK_SECONDS)
        last_resort.cancel()
