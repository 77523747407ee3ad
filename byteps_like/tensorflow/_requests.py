"""A tensor to exchange, and how it reaches the core. Eager code, graphs and XLA share this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf
from numpy.typing import NDArray

from .._errors import Error, MismatchError
from .._job.process_sets import group_state
from .._job.state import job
from .._ops.arrays import arrays
from .._ops.calls import RESHAPING
from .._ops.operations import Call, Exchange, Kind, Operation, start_named
from ._speed import SpeedSamples


class Gate(NamedTuple):
    """An op that holds a graph's collectives back in each run, and its key. See `kernels`."""

    op: tf.Operation
    key: str


class Request(NamedTuple):
    """One tensor to exchange.

    Attributes:
        hint: It is appended to the message of a MismatchError.
        gate: Only in a graph.
        number: It is appended to the name. A gradient has that of its call, so ranks pair the
            gradients as they have paired the calls. In a v1 graph it also tells the calls of one
            function apart.
        is_counted: Whether the reply needs a number even though the request has a name.
    """

    call: Call
    name: str | None
    tensor: tf.Tensor
    hint: str = ""
    gate: Gate | None = None
    number: Any = None
    is_counted: bool = False


class Reply(NamedTuple):
    """The result of a request.

    Attributes:
        received: How many rows came from each rank, or the ids of merged rows.
        number: How many calls of the same name came before, or else how many without a name. In a
            graph this is a tensor, since each run has another number.
    """

    tensor: tf.Tensor
    received: Any
    number: Any


def name_with(name: str | None, number: Any) -> str | None:
    """The name under which a request is submitted, given the value of its `number`."""
    return f"{name}@{int(number)}" if number is not None and int(number) else name


def number_of(call: Call, name: str | None, is_counted: bool, unnamed: int | None) -> int:
    """Return `Reply.number` for a request that has just been submitted.

    `unnamed` is the number that a request without a name has got.
    """
    if name is not None and is_counted:
        return group_state(call.process_set).count(name)
    return unnamed or 0


def with_hint(error: MismatchError, hint: str) -> MismatchError:
    return MismatchError(f"{error} {hint}") if hint else error


def wrap(call: Call, values: NDArray[Any], name: str, output: NDArray[Any] | None) -> Exchange:
    """Describe a tensor to the core. Without an `output`, the result gets new memory."""
    job.component(SpeedSamples).count(values.nbytes)
    if call.kind == Kind.ROWS:
        return arrays.rows(call.row_ids, values, name)
    if call.kind in RESHAPING:
        return arrays.reshaped(values, name)
    if output is None:
        return arrays.out_of_place(values, name)
    return arrays.into(values, output, name)


def unpack(result: Any, received: list[int]) -> tuple[NDArray[Any], Any]:
    """Return the values, with the ids of merged rows, or else the rows that each rank gave."""
    return (result[1], result[0]) if isinstance(result, tuple) else (result, received)


def submit(
    call: Call, name: str | None, values: NDArray[Any], output: NDArray[Any] | None = None
) -> Operation:
    """Submit one tensor now. A call without a name gets the next numbered one."""
    return start_named(call, name, lambda name: {name: wrap(call, values, name, output)})[0]


def wait_for_all(submissions: Iterable[tuple[Operation, str]]) -> list[Operation]:
    """Submit everything, then wait for everything, and raise the first failure.

    Even then no operation is left running, so the tensors' memory may be reused.

    Args:
        submissions: Submits one tensor at a time, and yields its operation and its hint.
    """
    submitted: list[tuple[Operation, str]] = []
    failures: list[Exception] = []
    try:
        submitted += submissions
    except Exception as error:
        failures.append(error)
    for operation, hint in submitted:
        try:
            operation.wait()
        except MismatchError as error:
            failures.append(with_hint(error, hint))
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return [operation for operation, _ in submitted]
