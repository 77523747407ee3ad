"""Submits calls to the core, and keeps the operations in flight.

A `Call` says what to do, and an `Exchange` holds one tensor. `start` submits a call with its
exchanges, and returns an `Operation` to wait for.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from .._errors import Error, UsageError
from .._job import basics
from .._job.components import Component, Layer
from .._job.generation import abandon
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._job.state import job
from .._native import core
from . import completions
from .codecs import Codec

Kind = core.Kind
Op = core.Op
Part = core.Part
_WHOLE, _TICKET = Part.WHOLE, Part.TICKET  # Looked up once, because every call needs them.
_RLock = type(threading.RLock())  # The function of that name takes longer than its class.


class Call(NamedTuple):
    """What to do with one tensor or several. The core reads these fields by their names.

    Attributes:
        kind: Which collective it is.
        process_set: The ranks that take part.
        op: How a reduction combines the ranks' values.
        root_rank: The source of a broadcast, as a rank of the whole job.
        priority: Higher goes first.
        prescale: A factor for the input of a reduction.
        postscale: A factor for its result.
        splits: The rows for each rank in an alltoall or a reducescatter. Empty means equal shares.
        table_rows: In a sum of rows, the number of rows in the whole table.
        codec: The compressor, if it runs in the core.
        lr_and_loss_scale: The learning rate and the loss scale, for the codec. 0 means unknown.
        row_ids: The ids in a sum of rows, for a plugin that makes the `Exchange` only later.
        label: What reports show in place of a numbered name, if it is not empty.
        part: Which part of the script's call this is, if a local stage has split that call.
        has_numbered_name: Whether we have made the name from a count of calls, so that the same
            line of the script has another name the next time.

    While TensorFlow builds a graph, the fields of type Any may hold tensors.
    """

    kind: Kind
    process_set: ProcessSet = global_process_set
    op: Op = Op.SUM
    root_rank: int = 0
    priority: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    splits: Any = ()
    table_rows: int = 0
    codec: Codec | None = None
    lr_and_loss_scale: Any = (0.0, 0.0)
    row_ids: Any = ()
    label: str = ""
    part: Part = _WHOLE
    has_numbered_name: bool = False

    def numbered(self) -> Call:
        """Return a copy in which the last field, `has_numbered_name`, is set.

        `_replace` would add a tenth to the time of a small call.
        """
        return tuple.__new__(Call, (*self[:-1], True))


class DeviceLayout(NamedTuple):
    """Where a staged tensor lies on its device.

    Attributes:
        piece_bytes: The size of the pieces in which it is copied.
        input_address: The input's address, by which the core finds overlapping operations.
        output_address: The output's address, or 0 if there is no output on the device.
    """

    piece_bytes: int
    input_address: int
    output_address: int


class Staging(Protocol):
    """Copies a tensor from a device while it is being sent, and the result back as it arrives."""

    layout: DeviceLayout

    def begin(self, pending: core.Pending, is_root: bool | None, priority: int) -> None:
        """Start to supply the input. `is_root` is None unless the operation is a broadcast."""

    def on_progress(self, pending: core.Pending, piece: int) -> None:
        """Take a final piece of the output, or `completions.ENDED`. This must not block."""

    def has_arrived(self, pending: core.Pending) -> bool:
        """Whether every copy to the device has ended. The operation has, well or not."""

    def finish(self, pending: core.Pending) -> None:
        """Order the calling thread's later work on the device after every copy.

        The operation has ended by now, well or not.
        """


class Exchange(NamedTuple):
    """One tensor of a call. The core reads these fields by their names.

    Attributes:
        input: A DLPack capsule or a buffer, which is contiguous and in CPU memory.
        output: Memory for the result. With None, a result of the input's shape overwrites the
            input, and any other result gets memory from the core.
        result: Makes the value that the caller gets. It is called once, after a success.
        type_code: DLPack's code for the elements of a buffer. The default means signed integers.
        staging: Set if `input` and `output` are the host's copies of tensors on a device.
        row_ids: In a sum of rows, a vector of int64 with the id of each row of `input`.
    """

    input: object
    output: object | None = None
    result: Callable[[core.Pending], Any] = lambda _: None
    type_code: int = 0
    staging: Staging | None = None
    row_ids: object | None = None


class Operation:
    """A submitted call. Its methods may be called repeatedly, and from any thread.

    Attributes:
        pendings: The core's handle for each tensor.
        call: What was submitted.
        number: If the script gave no name, how many such calls came before this one.
    """

    def __init__(
        self, pendings: list[core.Pending], exchanges: Mapping[str, Exchange], call: Call
    ) -> None:
        self.pendings, self.call, self._exchanges = pendings, call, exchanges
        self.number: int | None = None
        self._lock = _RLock()  # A signal handler's shutdown() may wait for it too.
        self._results: list[Any] | None = None
        self._unended: int | None = None  # The tensors in flight, once it follows completions.
        self._callbacks: Sequence[Callable[[], None]] = ()
        self._is_staged = False

    @property
    def name(self) -> str:
        """The name of the first tensor."""
        return next(iter(self._exchanges), "")

    def stage(self, is_root: bool | None) -> None:
        """Start the copies of those tensors that are on a device."""
        self._is_staged = True
        self._follow()
        for pending, staging in self._stagings():
            staging.begin(pending, is_root, self.call.priority)

    def _stagings(self) -> list[tuple[core.Pending, Staging]]:
        pairs = zip(self.pendings, self._exchanges.values(), strict=True)
        return [(pending, each.staging) for pending, each in pairs if each.staging is not None]

    def poll(self) -> bool:
        """Return whether the operation has ended.

        Polling counts as waiting. So if another rank has finished without making this call, the
        job fails at once.
        """
        unended = next((pending for pending in self.pendings if not pending.poll()), None)
        if unended is not None:
            unended.mark_needed()
        return unended is None

    def has_arrived(self) -> bool:
        """Like `poll`, but each result must also have reached its device."""
        return self.poll() and all(each.has_arrived(pending) for pending, each in self._stagings())

    def wait(self) -> list[Any]:
        """Return each tensor's result, or raise the first failure.

        This waits for all tensors even if some fail, so that none is still in use afterwards. If a
        signal handler raises, as at Ctrl-C, the operation goes on and can be awaited again.
        """
        job.refuse_in_child()
        failure = None
        for pending in self.pendings:
            try:
                pending.wait()
            except Error as error:
                failure = failure or error
            except BaseException:
                _submitted.interrupted.add(self)
                raise
        _submitted.interrupted.discard(self)
        if self._is_staged:
            for pending, staging in self._stagings():
                staging.finish(pending)
        if failure is not None:
            raise failure
        with self._lock:
            if self._results is None:
                results: list[Any] = []
                for exchange in self._exchanges.values():  # Quicker than zip() or a comprehension.
                    results.append(exchange.result(self.pendings[len(results)]))
                self._results = results
            return self._results

    def wait_or_cancel(self) -> list[Any]:
        """Like `wait`, but withdraw the call if a signal handler raises. For calls with no handle.

        A call that all ranks have already made cannot be withdrawn. In that case this waits for its
        end before it lets the exception through.
        """
        try:
            return self.wait()
        except BaseException:
            if self in _submitted.interrupted:
                self._cancel()
            raise

    def _cancel(self) -> None:
        withdrawn = [pending.withdraw() for pending in self.pendings]
        with suppress(Error):
            self.wait()
        if not (all(withdrawn) and _give_back_number(self)):
            _submitted.interrupted.add(self)

    def withdraw(self) -> bool:
        """End the operation without the other ranks. Return False if all tensors had matched."""
        withdrawn = [pending.withdraw() for pending in self.pendings]
        return any(withdrawn)

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the completion thread, or at once if the operation has ended.

        The callback must not block.
        """
        self._follow()
        with self._lock:
            if self._unended:
                self._callbacks = [*self._callbacks, callback]
                return
        callback()

    def _follow(self) -> None:
        with self._lock:
            if self._unended is not None:
                return
            self._unended = len(self.pendings)
        for pending, exchange in zip(self.pendings, self._exchanges.values(), strict=True):
            listener = functools.partial(self._on_progress, pending, exchange.staging)
            completions.follow(pending, listener)

    def _on_progress(self, pending: core.Pending, staging: Staging | None, piece: int) -> None:
        if staging is not None:
            staging.on_progress(pending, piece)
        if piece != completions.ENDED:
            return
        with self._lock:
            self._unended = (self._unended or 1) - 1
            if self._unended:
                return
            callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            callback()


class _SubmittedCalls(Component):
    """What the process keeps about its calls.

    Attributes:
        count: The number of calls so far.
        interrupted: Operations whose wait was ended by a signal handler's exception, but which
            still count for the other ranks.
        naming_lock: Guards the groups' counts of calls without a name.
        observer: See `observe`.
    """

    layer = Layer.OPERATIONS

    def __init__(self) -> None:
        self.count = 0
        self.interrupted: set[Operation] = set()
        self.naming_lock = threading.RLock()
        self.observer: Callable[[Operation], None] | None = None

    def close(self) -> None:
        self.interrupted.clear()


_submitted = job.component(_SubmittedCalls)  # Looked up once, because every call needs it.


def whole_number(value: Any, meaning: str, bits: int) -> int:
    """Return `value` if it fits a signed integer of `bits`, or raise UsageError on `meaning`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{meaning} must be a whole number, not {value!r}.") from None
    if number.bit_length() >= bits:
        raise UsageError(f"{meaning} is out of range: {number}.")
    return number


def declare(name: str) -> None:
    """Check a tensor's name, and do nothing else.

    BytePS's scripts declare each name before they use it. Here that is optional, because ranks
    match tensors by the name alone.

    Args:
        name: The name to check.

    Raises:
        UsageError: `name` is empty, is not a string, or is not valid Unicode.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"A tensor's name must be a string that is not empty, not {name!r}.")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UsageError(f"The name {name!r} is not valid Unicode.") from None


def start(call: Call, exchanges: Mapping[str, Exchange], blocks: bool = False) -> Operation:
    """Submit a call with its tensors, by their names. If one is refused, none is submitted.

    The operation keeps `exchanges`, so the caller must not change it afterwards. `blocks` promises
    that the caller waits for the operation at once, so no other thread need be woken for it.
    """
    node, group = job.node, group_state(call.process_set).group
    if job.lacks_elastic_state:
        raise UsageError(
            "This rank has come to a running job, whose other ranks wait for it in elastic.run. "
            "Move every exchange into that function. A broadcast of its state is not needed."
        )
    is_of_script = call.part is _WHOLE or call.part is _TICKET  # Not a later part of its call.
    if _submitted.interrupted and is_of_script:
        _refuse_repetition(call, next(iter(exchanges), ""))
    is_staged = False
    for exchange in exchanges.values():
        is_staged |= exchange.staging is not None
    codec = call.codec
    compression = None if codec is None else codec._core_arguments(*call.lr_and_loss_scale)
    try:
        pendings = node.submit(group, call, exchanges, compression, blocks)
    except TypeError:
        _explain_type_error(call, exchanges)
        raise
    _submitted.count += is_of_script
    if codec is not None and codec._serial:
        codec._remember_tensors(call.process_set, call.op == Op.AVERAGE, exchanges, pendings)
    operation = Operation(pendings, exchanges, call)
    if is_staged:
        operation.stage(call.root_rank == basics.rank() if call.kind == Kind.BROADCAST else None)
    if _submitted.observer is not None and call.part is _WHOLE:
        _submitted.observer(operation)
    return operation


def observe(observer: Callable[[Operation], None]) -> None:
    """Have `observer` called with each whole call, on the thread that has just submitted it."""
    _submitted.observer = observer


@contextmanager
def awaiting(operation: Operation) -> Iterator[None]:
    """Count a block as a wait for the operation. Only a signal handler may raise in it."""
    try:
        yield
    except BaseException:
        _submitted.interrupted.add(operation)
        raise
    _submitted.interrupted.discard(operation)


def _refuse_repetition(call: Call, name: str) -> None:
    """End the job if this call could be a second try of one whose wait was interrupted.

    The interrupted call counts for the other ranks. So a second try would be matched with their
    next call, and nobody can tell it from this rank's next call.
    """

    def likeness(call: Call, name: str) -> tuple[object, ...]:
        return call.kind, call.process_set.ranks, call.op, None if call.has_numbered_name else name

    for earlier in list(_submitted.interrupted):
        if likeness(earlier.call, earlier.name) == likeness(call, name):
            error = UsageError(
                f'An exception, as from Ctrl-C, interrupted the wait for "{earlier.name}", which '
                f'counts for the other ranks all the same. If "{name}" repeated it, it would be '
                "paired with their next call. To outlast interruptions, use the asynchronous form "
                "and wait for its handle again."
            )
            abandon(job.node, error)
            raise error


def _explain_type_error(call: Call, names: Iterable[str]) -> None:
    """Raise UsageError about the argument that the core refused. Checking first would cost time."""
    for name in names:
        declare(name)
    check_numbers(call)


def check_numbers(call: Call) -> None:
    """Raise UsageError if one of the call's numbers has the wrong type or range."""
    whole_number(call.root_rank, "root_rank", 32)
    whole_number(call.priority, "priority", 64)
    whole_number(call.table_rows, "The number of the table's rows", 64)
    for factor in (call.prescale, call.postscale):
        if not hasattr(factor, "__float__"):
            raise UsageError(f"A scale factor must be a number, not {factor!r}.")


def started() -> int:
    """Return the number of calls that this process has submitted."""
    return _submitted.count


def start_named(
    call: Call,
    name: str | None,
    prepare: Callable[[str], Mapping[str, Exchange]],
    blocks: bool = False,
) -> tuple[Operation, str]:
    """Submit a call, and return its operation and its name.

    A call without a name gets a numbered one, so ranks match such calls by their order. A call that
    is refused takes no number.

    Args:
        call: What to do.
        name: The script's name for the call, if it gave one.
        prepare: Takes the name that is settled, and returns the exchanges.
        blocks: As for `start`.
    """
    if name is not None:
        declare(name)
        return start(call, prepare(name), blocks), name
    check_needs_no_name(call)
    call, group = call.numbered(), group_state(call.process_set)
    with _submitted.naming_lock:
        name = group.next_name
        operation = start(call, prepare(name), blocks)
        operation.number = group.unnamed
        group.unnamed += 1
    return operation, name


def _give_back_number(withdrawn: Operation) -> bool:
    """Let the next call reuse a withdrawn call's number. Return False if that is too late."""
    if withdrawn.number is None:
        return True
    group = group_state(withdrawn.call.process_set)
    with _submitted.naming_lock:
        is_last = group.unnamed == withdrawn.number + 1
        group.unnamed -= is_last
    return is_last


def check_needs_no_name(call: Call) -> None:
    """Raise UsageError if the call cannot do without a name from the script."""
    if call.codec is not None and call.codec._serial:
        raise UsageError("This compressor keeps state for each tensor, so the call needs name=...")


def reserve_name(call: Call) -> tuple[str, int]:
    """Take the next numbered name now, for a call to be submitted later. Also return its number."""
    check_needs_no_name(call)
    group = group_state(call.process_set)
    with _submitted.naming_lock:
        name, number = group.next_name, group.unnamed
        group.unnamed += 1
    return name, number
