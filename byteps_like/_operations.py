"""Operations in flight and their handles, for tensors of any framework."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from . import _basics, _notices
from ._codecs import Codec
from ._errors import Error, UsageError
from ._process_sets import ProcessSet, circle_of, global_process_set
from ._roles import core

Kind = core.Kind
Op = core.Op


class Call(NamedTuple):
    """What to do with one tensor or several."""

    kind: Kind
    process_set: ProcessSet = global_process_set
    op: Op = Op.SUM
    root_rank: int = 0
    priority: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    splits: Any = ()  # Whole numbers. In a graph, a tensor of them.
    table_rows: int = 0
    codec: Codec | None = None
    factors: Any = (0.0, 0.0)  # The learning rate and the loss scale, for a codec. 0 is unknown.
    row_ids: Any = ()  # For a plugin that makes the Exchange of rows later, as in a graph.


class Staging(Protocol):
    """Brings a tensor from a device while it is being sent, and its result back as that comes."""

    piece_bytes: int

    def begin(self, pending: core.Pending, is_root: bool | None) -> None:
        """`is_root` is None unless it is a broadcast."""

    def on_notice(self, pending: core.Pending, piece: int) -> None: ...


class Exchange(NamedTuple):
    """A tensor as the core takes it."""

    input: object
    output: object | None = None  # None means in place, or new memory. Of rows: their ids.
    result: Callable[[core.Pending], Any] = lambda _: None  # Called once, after a success.
    type_code: int = 0
    staging: Staging | None = None


def _result_of(exchange: Exchange, done: core.Pending) -> Any:
    return exchange.result(done)


class Operation:
    """One call's exchanges. Its methods may be called again, and from any thread."""

    _results: list[Any] | None = None
    _unended: int | None = None  # None until somebody wants notices.
    _callbacks: Sequence[Callable[[], None]] = ()

    def __init__(self, pendings: list[core.Pending], exchanges: list[Exchange]) -> None:
        self.pendings = pendings
        self._exchanges = exchanges
        self._lock = threading.Lock()

    def stage(self, is_root: bool | None) -> None:
        self._follow()
        for pending, exchange in zip(self.pendings, self._exchanges, strict=True):
            if exchange.staging is not None:
                exchange.staging.begin(pending, is_root)

    def poll(self) -> bool:
        """Whoever asks needs it, and so hears at once if a rank has finished without it."""
        unended = next((pending for pending in self.pendings if not pending.poll()), None)
        if unended is not None:
            unended.await_elsewhere()
        return unended is None

    def wait(self) -> list[Any]:
        """Wait for all, even if some fail, so that no tensor is still in use."""
        failure = None
        for pending in self.pendings:
            try:
                pending.wait()
            except Error as error:
                failure = failure or error
        if failure is not None:
            raise failure
        with self._lock:
            if self._results is None:
                self._results = list(map(_result_of, self._exchanges, self.pendings))
            return self._results

    def withdraw(self) -> bool:
        """End it without waiting for any other rank's call. False if all was matched first."""
        withdrawn = [pending.withdraw() for pending in self.pendings]
        return any(withdrawn)

    def when_ended(self, callback: Callable[[], None]) -> None:
        """It runs on the notices' thread, or at once, and must not wait."""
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
        for index, pending in enumerate(self.pendings):
            _notices.follow(pending, functools.partial(self._on_notice, index))

    def _on_notice(self, index: int, piece: int) -> None:
        if (staging := self._exchanges[index].staging) is not None:
            staging.on_notice(self.pendings[index], piece)
        if piece != _notices.ENDED:
            return
        with self._lock:
            self._unended = (self._unended or 1) - 1
            if self._unended:
                return
            callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            callback()


_in_flight: dict[int, tuple[Operation, Callable[[list[Any]], Any]]] = {}
_handles = itertools.count(1)
_naming = threading.Lock()
_started = 0


def whole_number(value: Any, meaning: str, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{meaning} must be a whole number, not {value!r}.") from None
    if number.bit_length() >= bits:
        raise UsageError(f"{meaning} is out of range: {number}.")
    return number


def declare(name: str) -> None:
    """Check a tensor's name. Ranks match tensors by name alone, so none needs declaring."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"A tensor's name must be a string that is not empty, not {name!r}.")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UsageError(f"The name {name!r} is not valid Unicode.") from None


def start(call: Call, exchanges: Mapping[str, Exchange]) -> Operation:
    """Submit all, or none if one is refused."""
    global _started
    kind, ranks, op, root, priority, prescale, postscale, splits, rows, codec, factors, _ = call
    operands, is_staged = [], False
    for name, (source, output, _, type_code, staging) in exchanges.items():
        operands.append((name, source, output, type_code, staging.piece_bytes if staging else 0))
        is_staged |= staging is not None
    node, group = _basics.node(), circle_of(ranks).group
    if _basics.lacks_state():
        raise UsageError(
            "This rank has joined a running job, whose other ranks wait for it in elastic.run. "
            "Move every exchange into that function. A broadcast of its state is not needed."
        )
    losses = None if codec is None else codec._losses(*factors)
    try:
        pendings = node.submit(
            group,
            kind,
            op,
            root,
            priority,
            prescale,
            postscale,
            splits,
            rows,
            losses,
            operands,
        )
    except TypeError:
        _explain(call, exchanges)
        raise
    _started += 1
    if codec is not None and codec._serial:
        codec._note(ranks, op == Op.AVERAGE, exchanges, pendings)
    operation = Operation(pendings, list(exchanges.values()))
    if is_staged:
        operation.stage(root == _basics.rank() if kind == Kind.BROADCAST else None)
    return operation


def _explain(call: Call, names: Iterable[str]) -> None:
    """Finds the argument that the core could not take. Checking first would slow every call."""
    for name in names:
        declare(name)
    check_numbers(call)


def check_numbers(call: Call) -> None:
    whole_number(call.root_rank, "root_rank", 32)
    whole_number(call.priority, "priority", 64)
    whole_number(call.table_rows, "The number of the table's rows", 64)
    for factor in (call.prescale, call.postscale):
        if not hasattr(factor, "__float__"):
            raise UsageError(f"A scale factor must be a number, not {factor!r}.")


def started() -> int:
    """A number that changes with each call that is submitted."""
    return _started


def start_named(
    call: Call, name: str | None, prepare: Callable[[str], Mapping[str, Exchange]]
) -> tuple[Operation, str]:
    """Calls without a name are matched by their order. One that is refused does not count."""
    if name is not None:
        declare(name)
        return start(call, prepare(name)), name
    check_needs_no_name(call)
    circle = circle_of(call.process_set)
    with _naming:
        name = circle.next_name
        operation = start(call, prepare(name))
        circle.unnamed += 1
    return operation, name


def check_needs_no_name(call: Call) -> None:
    if call.codec is not None and call.codec._serial:
        raise UsageError("This compressor keeps state for each tensor, so the call needs name=...")


def reserve_name(call: Call) -> str:
    """The place in that order, for a call that starts later."""
    check_needs_no_name(call)
    circle = circle_of(call.process_set)
    with _naming:
        name = circle.next_name
        circle.unnamed += 1
    return name


def handle_for(operation: Operation, shape: Callable[[list[Any]], Any]) -> int:
    """`shape` makes what `synchronize` returns out of the results."""
    handle = next(_handles)
    _in_flight[handle] = operation, shape
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return, or raise, without waiting."""
    _basics.refuse_in_child()
    entry = _in_flight.get(handle)
    return entry is None or entry[0].poll()


def synchronize(handle: int) -> Any:
    """Wait for an operation and return its output, or None if the handle is unknown or used."""
    _basics.refuse_in_child()
    entry = _in_flight.get(handle)
    if entry is None:
        return None
    operation, shape = entry
    try:
        results = operation.wait()
    except Error:
        _in_flight.pop(handle, None)
        raise
    # After any other exception, such as Ctrl-C, the handle is still good.
    return shape(results) if _in_flight.pop(handle, None) else None
