"""Runs an exchange as an operation of MXNet's engine, on an array's own memory.

The exchange starts after the array's pending readers and writers, and later ones wait for it. No
thread is blocked meanwhile.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import mxnet as mx
import numpy as np

from .._errors import Error, MismatchError, PeerLostError, StallError
from .._job.components import Component, Layer
from .._job.state import job
from .._log import logger
from .._native import core
from .._ops.arrays import array_at, arrays
from .._ops.operations import Call, Exchange, check_numbers, declare
from .._ops.ordered_calls import OrderedCall
from . import _internals

# A shape that no array has. Sending it tells the other ranks that this one has no values.
_NO_VALUES = (0,) * 7
_MISMATCH_HINT = f"If a shape is {_NO_VALUES}, an MXNet operation failed there. See its log."


class _Task:
    """One exchange, from its push until the engine deletes its operation."""

    def __init__(self, call: Call, name: str | None, array: Any) -> None:
        self._array, self._shape, self._dtype = array, array.shape, array.dtype
        self._deferred = OrderedCall(call, name)
        self._has_run = self.is_pushed = False

    def note_pushed(self) -> None:
        """If a signal handler raises before this is called, nobody will wait for the task."""
        self.is_pushed = True
        self._deferred.hand_over()

    def run(self, on_complete: _internals.OnComplete) -> None:
        """Start the exchange. The engine calls this when the array is ready."""

        def end(outcome: Future[Any]) -> None:
            error = outcome.exception()
            on_complete(None if error is None else job.component(_Failures).report(error))

        self._has_run = True
        self._deferred.outcome.add_done_callback(end)
        self._deferred.release(self._stage)

    def _stage(self, name: str) -> Exchange:
        values = array_at(_internals.address_of(self._array), self._shape, self._dtype)
        return arrays.in_place(values, name)

    def close(self) -> None:
        """The engine skips an operation whose array has an error. The others must hear of that."""
        if not self._has_run:
            self._deferred.release(functools.partial(arrays.in_place, np.empty(_NO_VALUES)))


class _Failures(Component):
    """Carries exceptions through the engine, which keeps only a text.

    When the script reads a failed array, MXNet takes the text's first word as the name of a
    registered error type. So each distinct error is registered under a name of its own.

    Attributes:
        of_job: The error that has ended the job, if an exchange has met one.
    """

    layer = Layer.JOB  # It is cleared last, when no callback of the old job can set it any more.

    def __init__(self) -> None:
        self.of_job: Error | None = None
        self._names: dict[tuple[type, str], str] = {}
        self._numbers = itertools.count(1)

    def report(self, error: BaseException) -> str:
        """Return the text for the engine, from which MXNet will raise a copy of the error."""
        kind, text = type(error), str(error)
        if not isinstance(error, Error):
            return f"{kind.__name__}: {text}"
        if isinstance(error, PeerLostError | StallError):
            self.of_job = error
        if isinstance(error, MismatchError):
            text = f"{text} {_MISMATCH_HINT}"
        if (name := self._names.get((kind, text))) is None:
            name = f"byteps_like.{kind.__name__}.{next(self._numbers)}"
            mx.base.register_error(name, lambda _: kind(text))
            self._names[kind, text] = name
        return f"{name}: {text}"

    def close(self) -> None:
        self.of_job = None


class _InPython:
    """A token that lives for as long as one call from the engine needs the GIL."""


class _Tasks(Component):
    """The tasks that the engine holds, which may outlive a generation. Any thread may use it."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Task] = {}
        self.ids = itertools.count(1)
        self._changed = threading.Condition()
        self._threads_in_python: dict[weakref.ref[_InPython], int] = {}

    def run(self, _context: int, on_complete: int, task_id: int) -> None:
        self.by_id[task_id].run(_internals.OnComplete.copy_from(on_complete))

    def delete(self, task_id: int) -> None:
        self.by_id[task_id].close()
        with self._changed:
            del self.by_id[task_id]
            self._changed.notify_all()

    def new_token(self) -> _InPython:
        token = _InPython()
        # dict.pop runs no Python code, so the thread cannot lose the GIL while the entry goes.
        reference = weakref.ref(token, self._threads_in_python.pop)
        self._threads_in_python[reference] = threading.get_ident()
        return token

    def wait_until_idle(self) -> None:
        """Wait until the engine no longer needs the GIL. Tasks end by BYTEPS_STALL_TIMEOUT."""
        with self._changed:
            self._changed.wait_for(lambda: not any(t.is_pushed for t in list(self.by_id.values())))
        while set(self._threads_in_python.values()) - {threading.get_ident()}:
            time.sleep(0.001)


def _for_the_engine(method: Callable[..., object]) -> Callable[..., object]:
    """Wrap a method of `_Tasks`, so that `wait_until_idle` can tell when a call has left Python.

    A flag would not do: after clearing it, the thread would still need the GIL to return. So the
    callback returns a token. ctypes drops the result just before it releases the GIL for good.
    """

    def callback(*arguments: int) -> object:
        tasks = job.component(_Tasks)
        # The token is in no variable, since the traceback of a stored error would keep it alive.
        return tasks.new_token(), method(tasks, *arguments)

    return callback


_RUN = _internals.RunCallback(_for_the_engine(_Tasks.run))
_DELETE = _internals.DeleteCallback(_for_the_engine(_Tasks.delete))


def push(call: Call, name: str | None, array: Any) -> None:
    """Exchange a dense array in CPU memory, in place. Whoever reads it next gets any error."""
    # A loop that reads no result would never hear that the job has ended.
    if (failure := job.component(_Failures).of_job) is not None:
        raise type(failure)(*failure.args)
    check_numbers(call)
    if name is not None:
        declare(name)
    tasks = job.component(_Tasks)
    task_id = next(tasks.ids)
    task = tasks.by_id[task_id] = _Task(call, name, array)
    _internals.push_writer(array, _RUN, _DELETE, task_id)
    task.note_pushed()


def _wait_until_idle() -> None:
    job.component(_Tasks).wait_until_idle()


@atexit.register
def _leave() -> None:
    """Leave the job before MXNet's own exit handler, which would wait without telling anybody."""
    job.leave_at_exit()
    _wait_until_idle()
    try:
        mx.nd.waitall()
    except Exception as unread:
        if not (isinstance(unread, Error) and job.script.uncaught is not None):
            logger.error("%s", unread)
            core.turn_success_into_failure()


# During a fork, MXNet waits for its engine while Python holds the GIL, which the tasks need.
os.register_at_fork(before=_wait_until_idle)
