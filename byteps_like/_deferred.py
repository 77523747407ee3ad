"""Operations that a framework's engine starts when a tensor is ready, and that nobody waits for.

A call takes its place when it is made. So calls without a name, and calls with the same one, are
matched in the program's order, whichever tensor is ready first.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import _barriers, _basics
from ._operations import Call, Exchange, Operation, reserve_name, start
from ._process_sets import circle_of

_lock = threading.Lock()
_lines: dict[tuple[object, str], deque[Deferred]] = {}  # By ranks and name. The first may run.
_running: dict[Operation, None] = {}  # Oldest first.


class Deferred:
    def __init__(self, call: Call, name: str | None) -> None:
        self.name = reserve_name(call) if name is None else name
        self.outcome: Future[tuple[Any, list[int]]] = Future()  # The result, and its rows' sources.
        self._call, self._key = call, (circle_of(call.process_set), self.name)
        self._prepare: Callable[[str], Exchange] | None = None  # From its release to its start.
        with _lock:
            _lines.setdefault(self._key, deque()).append(self)

    def release(self, prepare: Callable[[str], Exchange]) -> None:
        """Call this once. What `prepare` raises becomes the outcome."""
        self._prepare = prepare
        self._advance()

    def _advance(self) -> None:
        while True:
            with _lock:
                line = _lines.get(self._key)
                if not line or (prepare := line[0]._prepare) is None:
                    return
                first = line[0]
                first._prepare = None
            if first._start(prepare):
                return

    def _start(self, prepare: Callable[[str], Exchange]) -> bool:
        """False if it has ended already."""
        try:
            operation = start(self._call, {self.name: prepare(self.name)})
        except Exception as error:
            self._leave_line()
            self.outcome.set_exception(error)
            return False
        if operation.poll():
            self._end(operation)
            return False

        def go_on() -> None:
            self._end(operation)
            self._advance()

        with _lock:
            _running[operation] = None
        operation.when_ended(go_on)
        return True

    def _leave_line(self) -> None:
        with _lock:
            _lines[self._key].popleft()
            if not _lines[self._key]:
                del _lines[self._key]

    def _end(self, operation: Operation) -> None:
        with _lock:
            _running.pop(operation, None)
        self._leave_line()
        try:
            (result,) = operation.wait()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result((result, operation.pendings[0].received))


def _oldest() -> Operation | None:
    with _lock:
        return next(iter(_running), None)


def _wait_for_all(gives_up: bool) -> None:
    """What the engine has yet to start must not come after this rank's shutdown() or join().

    If it `gives_up`, it does so when a rank that it needs waits for something else.
    """
    while _lines:
        if (oldest := _oldest()) is None or oldest.poll():
            time.sleep(0.001)
        elif not oldest.pendings[0].wait_unless_crossed() and gives_up:
            return


_basics.before_leaving.append(lambda: _wait_for_all(gives_up=True))
_barriers.before_join.append(lambda: _wait_for_all(gives_up=False))
