"""Runs an exchange as an operation of MXNet's engine, on an array's own memory.

It starts after the array's pending readers and writers, and later ones wait for it. No thread does.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from .. import _basics
from .._arrays import array_at, arrays
from .._deferred import Deferred
from .._errors import Error, MismatchError, PeerLostError, StallError, UsageError
from .._operations import Call, Exchange, check_numbers, declare
from .._roles import core

_CPU = (c_int * 2)(1, 0)  # mxnet::Context
_PRIORITIZED = c_int(3)  # FnProperty::kCPUPrioritized, whose threads no computing holds up.
_libstdcxx = ctypes.CDLL("libstdc++.so.6")
_make_error = _libstdcxx._ZNSt13runtime_errorC1EPKc  # A dmlc::Error is a std::runtime_error.
_drop_error = _libstdcxx._ZNSt13runtime_errorD1Ev
# An array that oneDNN has written may be in a blocked layout. Builds without it lack this.
_to_plain_layout = getattr(_LIB, "_ZNK5mxnet7NDArray20Reorder2DefaultAsyncEv", None)

# A shape that no array has. Sending it tells the other ranks that this one has no values.
_NO_VALUES = (0,) * 7


def _rebuilt(kind: type[Error], text: str) -> Error:
    text = text.removeprefix(f"{kind.__name__}: ")
    if str(_NO_VALUES) in text:
        text += " That shape of zeros means that an MXNet operation failed there. See its log."
    return kind(text)


for _kind in (MismatchError, PeerLostError, StallError, UsageError):
    mx.base.register_error(_kind.__name__, functools.partial(_rebuilt, _kind))


class _OnComplete(ctypes.Structure):
    _fields_ = (
        ("callback", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)),
        ("engine", c_void_p),
        ("operation", c_void_p),
    )

    def __call__(self, error: BaseException | None) -> None:
        if error is None:
            self.callback(self.engine, self.operation, None)
            return
        room = (c_void_p * 8)()
        text = f"{type(error).__name__}: {error}".replace("\0", "\\0")
        _make_error(room, c_char_p(text.encode(errors="replace")))
        self.callback(self.engine, self.operation, room)
        _drop_error(room)


class _Task:
    def __init__(self, call: Call, name: str | None, array: Any) -> None:
        self._array, self._shape, self._dtype = array, array.shape, array.dtype
        self._deferred = Deferred(call, name)
        self._has_run = False

    def run(self, on_complete: _OnComplete) -> None:
        def end(outcome: Future[Any]) -> None:
            if isinstance(error := outcome.exception(), PeerLostError | StallError):
                _job_failure[:] = [error]
            on_complete(error)

        self._has_run = True
        self._deferred.outcome.add_done_callback(end)
        self._deferred.release(self._stage)

    def _stage(self, name: str) -> Exchange:
        # MXNDArrayGetData may wait for the engine, which would wait for this operation.
        described = c_void_p()
        check_call(_LIB.MXNDArrayToDLPack(self._array.handle, byref(described)))
        address = c_void_p.from_address(described.value or 0).value
        check_call(_LIB.MXNDArrayCallDLPackDeleter(described))
        return arrays.in_place(array_at(address, self._shape, self._dtype), name)

    def close(self) -> None:
        """The engine skips an operation whose array has an error. The round must still happen."""
        if not self._has_run:
            self._deferred.release(functools.partial(arrays.in_place, np.empty(_NO_VALUES)))


_tasks: dict[int, _Task] = {}
_tickets = itertools.count(1)
_changed = threading.Condition()
_job_failure: list[Error] = []


def _run(_: int, on_complete: int, ticket: int) -> None:
    _tasks[ticket].run(_OnComplete.from_buffer_copy(_OnComplete.from_address(on_complete)))


def _close(ticket: int) -> None:
    _tasks[ticket].close()
    with _changed:
        del _tasks[ticket]
        _changed.notify_all()


_RUN = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(_run)
_CLOSE = ctypes.CFUNCTYPE(None, c_void_p)(_close)


def push(call: Call, name: str | None, array: Any) -> None:
    """The array is dense and in CPU memory. An error is raised by whoever reads it next."""
    if _job_failure:  # A loop that reads nothing would never hear of it.
        raise type(_job_failure[0])(*_job_failure[0].args)
    check_numbers(call)
    if name is not None:
        declare(name)
    if _to_plain_layout is not None:
        _to_plain_layout(array.handle)
    ticket = next(_tickets)
    _tasks[ticket] = _Task(call, name, array)
    written = (c_void_p * 1)(array.handle)
    arguments = None, 0, written, 1, byref(_PRIORITIZED), 0, b"byteps_like", ctypes.c_bool(False)
    check_call(_LIB.MXEnginePushAsyncND(_RUN, c_void_p(ticket), _CLOSE, _CPU, *arguments))


def _is_in_a_callback() -> bool:
    return any(
        frame.f_code in (_run.__code__, _close.__code__)
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _wait_for_all() -> None:
    """Until the engine has left Python. A task ends by BYTEPS_STALL_TIMEOUT at the latest."""
    with _changed:
        _changed.wait_for(lambda: not _tasks)
    # No flag could say this: after setting it, the callback would still need the GIL to return.
    while _is_in_a_callback():
        time.sleep(0.001)


@atexit.register
def _leave() -> None:
    """Comes before MXNet's own handler, which waits for the engine without telling other ranks."""
    _basics.leave_at_exit()
    _wait_for_all()
    try:
        mx.nd.waitall()
    except Exception as unread:
        if not (isinstance(unread, Error) and hasattr(sys, "last_value")):
            print(f"byteps_like: {unread}", file=sys.stderr)
            core.turn_success_into_failure()


# In a fork MXNet waits for its engine while Python holds the GIL, which our operations need.
os.register_at_fork(before=_wait_for_all)
_basics.after_leaving.append(_job_failure.clear)
