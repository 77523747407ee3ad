"""Calls that a graph or an engine starts when their tensor is ready, kept in the program's order.

An engine may have a later call's tensor ready before an earlier call's. But ranks match calls that
have no name, or the same name, by their order. So a call takes its name and enters a queue when the
script makes it, and is submitted once its tensor is ready and it is the first in that queue.
"""

from __future__ import annotations

import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._job.components import Component, Layer
from .._job.process_sets import GroupState, group_state
from .._job.state import job
from .operations import Call, Exchange, Operation, reserve_name, start

# The seconds for which `shutdown()` waits for our own threads to move a call on. They need only
# moments, unless a signal handler has interrupted the thread that has the call or holds the lock.
_STUCK_TIMEOUT = 2.0
_POLL_INTERVAL = 0.001


class OrderedCall:
    """One call of one tensor, from the moment that the script makes it until its result is there.

    Attributes:
        name: The script's name for the call, or else a numbered one.
        number: If the script gave no name, how many such calls came before this one.
        outcome: The result, together with the number of rows that came from each rank.
    """

    def __init__(self, call: Call, name: str | None) -> None:
        self.number: int | None = None
        if name is None:
            name, self.number = reserve_name(call)
            call = call.numbered()
        self.name = name
        self.outcome: Future[tuple[Any, list[int]]] = Future()
        self._call, self._key = call, (group_state(call.process_set), name)
        self._prepare: Callable[[str], Exchange] | None = None  # Set from release to start.
        self._is_handed_over = self._is_released = False
        self._operation: Operation | None = None
        self._queues = job.generation.component(CallQueues)
        with self._queues.lock:
            self._queues.by_key.setdefault(self._key, deque()).append(self)

    def hand_over(self) -> None:
        """Note that the engine has the call, and will release it however long its tensor takes."""
        self._is_handed_over = True

    def release(self, prepare: Callable[[str], Exchange]) -> None:
        """Note that the tensor is ready. Call this once.

        Args:
            prepare: Takes the name and returns the tensor's exchange, when it is this call's turn.
                If it raises, the exception becomes the outcome.
        """
        self._is_released, self._prepare = True, prepare
        self._advance()

    def release_after(self, gate: Future[None], prepare: Callable[[str], Exchange]) -> None:
        """As `release`, once `gate` has its result. An exception there becomes the outcome."""

        def checked(name: str) -> Exchange:
            if (error := gate.exception()) is not None:
                raise copy.copy(error)  # Its traceback keeps the tensor, which the gate must not.
            return prepare(name)

        self.hand_over()
        # A future keeps its callbacks even when they have run, and this one must not keep a tensor.
        once = [functools.partial(self.release, checked)]
        gate.add_done_callback(lambda _: once.pop()())

    def is_held_up_by_python(self) -> bool:
        """Whether this call, the first in its queue, waits for neither the engine nor the core."""
        if not self._is_released:
            return not self._is_handed_over
        return self._operation is None or self._operation.pendings[0].poll()

    def _advance(self) -> None:
        """Start the calls at the front of this one's queue, until one is not ready or must wait."""
        while True:
            with self._queues.lock:
                queue = self._queues.by_key.get(self._key)
                if not queue or (prepare := queue[0]._prepare) is None:
                    return
                first = queue[0]
                first._prepare = None
            if first._start(prepare):
                return

    def _start(self, prepare: Callable[[str], Exchange]) -> bool:
        """Submit the call. Return whether it is still in flight."""
        try:
            operation = start(self._call, {self.name: prepare(self.name)})
        except Exception as error:
            self._leave_queue()
            self.outcome.set_exception(error)
            return False
        if operation.poll():
            self._end(operation)
            return False

        def end_and_advance() -> None:
            self._end(operation)
            self._advance()

        with self._queues.lock:
            self._queues.running[operation] = None
        self._operation = operation
        operation.when_ended(end_and_advance)
        return True

    def _leave_queue(self) -> None:
        with self._queues.lock:
            queue = self._queues.by_key[self._key]
            queue.popleft()
            if not queue:
                del self._queues.by_key[self._key]

    def _end(self, operation: Operation) -> None:
        with self._queues.lock:
            self._queues.running.pop(operation, None)
        self._leave_queue()
        try:
            (result,) = operation.wait()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result((result, operation.pendings[0].received))


class CallQueues(Component):
    """A generation's ordered calls that have not ended.

    They must reach the other ranks before this rank's `join()` or `shutdown()` does.

    Attributes:
        lock: Guards changes to the other two.
        by_key: A queue for each group of ranks and each name. Only its first call may run.
        running: The operations in flight, oldest first. It is a dict only to keep that order.
    """

    layer = Layer.OPERATIONS

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_key: dict[tuple[GroupState, str], deque[OrderedCall]] = {}
        self.running: dict[Operation, None] = {}

    def flush(self) -> None:
        self._wait_until_empty(may_give_up=False)

    def finish(self) -> None:
        self._wait_until_empty(may_give_up=True)

    def _wait_until_empty(self, may_give_up: bool) -> None:
        """Wait for all calls. This takes no lock, because it may run in a signal handler.

        Args:
            may_give_up: Return early if a call is deadlocked with another rank, or if our own
                threads fail to move it on.
        """
        held_up, polls = None, 0
        while self.by_key:
            oldest = next(iter(list(self.running)), None)
            if oldest is not None and not oldest.poll():
                if not oldest.pendings[0].wait_unless_deadlocked() and may_give_up:
                    return
                continue
            time.sleep(_POLL_INTERVAL)
            previous, held_up = held_up, self._first_held_up_by_python()
            polls = polls + 1 if held_up is not None and held_up is previous else 0
            if may_give_up and polls * _POLL_INTERVAL > _STUCK_TIMEOUT:
                return

    def _first_held_up_by_python(self) -> OrderedCall | None:
        firsts = (first for queue in list(self.by_key.values()) for first in list(queue)[:1])
        return next((first for first in firsts if first.is_held_up_by_python()), None)
