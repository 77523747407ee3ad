"""Handles: the numbers that asynchronous calls return, for `poll` and `synchronize`."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from .._errors import Error, PeerLostError
from .._job.components import Component, Layer
from .._job.state import job


class _Awaited(Protocol):
    """What a handle needs of an `Operation`."""

    def poll(self) -> bool: ...
    def wait(self) -> list[Any]: ...


class _Ended(NamedTuple):
    """Replaces an operation of an earlier generation, which would keep its whole node alive."""

    value: Any = None
    failure: Error | None = None

    def poll(self) -> bool:
        return True

    def wait(self) -> list[Any]:
        if self.failure is not None:
            raise copy.copy(self.failure)  # A traceback on ours would keep tensors alive.
        return [self.value]


class _Handle(NamedTuple):
    operation: _Awaited
    # Makes the value of `synchronize` from the results.
    combine: Callable[[list[Any]], Any] = operator.itemgetter(0)

    def ended(self) -> _Handle:
        try:
            return _Handle(_Ended(self.combine(self.operation.wait())))
        except Error as error:
            return _Handle(_Ended(failure=copy.copy(error)))


class _Handles(Component):
    """The asynchronous calls that have not been synchronized. They outlive their generation."""

    layer = Layer.OPERATIONS

    def __init__(self) -> None:
        self.by_number: dict[int, _Handle] = {}
        self.numbers = itertools.count(1)

    def open(self) -> None:
        self.by_number.update(
            {number: handle.ended() for number, handle in list(self.by_number.items())}
        )


_handles = job.component(_Handles)  # Looked up once, because every asynchronous call needs it.


def handle_for(operation: _Awaited, combine: Callable[[list[Any]], Any]) -> int:
    """Return a new handle. `synchronize` will return `combine` of the tensors' results."""
    handle = next(_handles.numbers)
    _handles.by_number[handle] = _Handle(operation, combine)
    return handle


def void_handles() -> None:
    """Drop the results that nobody has fetched, since their step is to be done again."""
    failure = PeerLostError("The job has lost a role, and has gone back on this handle's step.")
    _handles.by_number.update(dict.fromkeys(_handles.by_number, _Handle(_Ended(failure=failure))))


def poll(handle: int) -> bool:
    """Return whether an asynchronous operation has ended, without waiting for it.

    If it has ended and works in place, its tensor holds the result. Call `synchronize` afterwards
    in any case: that frees the handle, and raises the operation's error if it has failed.

    Args:
        handle: What an asynchronous call, such as `allreduce_async`, has returned.

    Returns:
        True if the operation has ended, well or not, or if the handle is unknown or used.

    Raises:
        UsageError: This process is a child of a rank.
    """
    job.refuse_in_child()
    entry = _handles.by_number.get(handle)
    if entry is None:
        return True
    if has_ended := entry.operation.poll():
        with suppress(Error):  # synchronize() raises it.
            entry.operation.wait()
    return has_ended


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous operation, and return its result.

    This uses the handle up. If Ctrl-C or another signal interrupts the wait, the handle stays valid
    and you should wait for it again.

    Example:
        ```python
        handle = bps.allreduce_async(loss, name="loss")
        ...  # Other work overlaps with the exchange.
        mean_loss = bps.synchronize(handle)
        ```

    Args:
        handle: What an asynchronous call, such as `allreduce_async`, has returned.

    Returns:
        The operation's result, or None if the handle is unknown or used.

    Raises:
        MismatchError: The ranks disagree on the tensor's shape or type, or on the operation.
        PeerLostError: A role that the operation needs has died or left.
        StallError: A rank did not make the call within `BYTEPS_STALL_TIMEOUT`.
        UsageError: This process is a child of a rank.
    """
    job.refuse_in_child()
    handles = _handles.by_number
    entry = handles.get(handle)
    if entry is None:
        return None
    try:
        results = entry.operation.wait()
    except Error:
        handles.pop(handle, None)
        raise
    # If two threads have waited for the same handle, only one of them gets the result.
    return entry.combine(results) if handles.pop(handle, None) else None
