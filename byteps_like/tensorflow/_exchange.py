"""Exchanges tensors, eagerly or in a graph, and ties the results to their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from .._adjoints import Adjoint
from .._collectives import Several
from .._errors import Error, MismatchError, UsageError
from .._operations import Call, Exchange, Kind, Operation, check_numbers, declare, start_named
from .._process_sets import circle_of
from . import _graphs, _kernels

F = TypeVar("F", bound=Callable[..., Any])

# AutoGraph would turn our exceptions into its own StagingError.
Error.ag_pass_through = True  # type: ignore[attr-defined]


def unconverted(function: F) -> F:
    """AutoGraph leaves it alone, and whatever it calls."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


class Request(NamedTuple):
    call: Call
    name: str | None
    tensor: tf.Tensor
    hint: str = ""  # Follows the message of a MismatchError.


class Reply(NamedTuple):
    tensor: tf.Tensor
    received: Any  # How many rows came from each rank, or the ids of merged rows.


def accept(value: Any, name: str | None) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f'"{name or "tensor"}" must be a dense tensor: {error}') from None
    dtype = tensor.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool):
        raise UsageError(f'"{name or "tensor"}" has type {dtype.name}, which cannot be sent.')
    return tensor


def _start(request: Request) -> Operation:
    call, tensor = request.call, request.tensor
    if tf.is_tensor(call.splits):
        call = call._replace(splits=np.ravel(call.splits).tolist())
    if call.kind == Kind.ROWS:
        call = call._replace(row_ids=np.ravel(call.row_ids))
    call = call._replace(table_rows=int(call.table_rows), factors=np.ravel(call.factors).tolist())
    # A view, if it is on the CPU. TensorFlow cannot give one of every type of scalar.
    values = np.asarray(tensor if tensor.shape.rank else tensor.numpy())

    def prepare(name: str) -> dict[str, Exchange]:
        return {name: _kernels.stage(call, values, name, None)}

    return start_named(call, request.name, prepare)[0]


def _eagerly(requests: Sequence[Request]) -> list[Reply]:
    """All that has started has ended by the time that this raises."""
    operations: list[Operation] = []
    replies, failures = [], []
    try:
        operations += map(_start, requests)
    except Error as error:
        failures.append(error)
    for request, operation in zip(requests, operations, strict=False):
        try:
            result, received = _kernels.unpack(operation.wait()[0], operation.pendings[0].received)
            replies.append(Reply(tf.convert_to_tensor(result), received))
        except MismatchError as error:
            failures.append(_kernels.with_hint(error, request.hint))
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return replies


def exchange(requests: Sequence[Request], differentiable: bool = False) -> list[Reply]:
    """They leave in this order, and none waits for another's result."""
    for call, name, *_ in requests:
        circle_of(call.process_set)
        check_numbers(call._replace(table_rows=0))
        if name is not None:
            declare(name)
    if tf.executing_eagerly():
        replies = _eagerly(requests)
    else:
        replies = [Reply(*_graphs.add(*request)) for request in requests]
    return list(map(_tie, requests, replies)) if differentiable else replies


def named(name: str | None, values: Sequence[Any]) -> list[tuple[str | None, Any]]:
    is_grouped = isinstance(values, Several) and name is not None
    return [(f"{name}.{i}" if is_grouped else name, value) for i, value in enumerate(values)]


def requests_for(call: Call, name: str | None, values: Sequence[Any]) -> list[Request]:
    return [Request(call, own, accept(value, own)) for own, value in named(name, values)]


class _Adjoint(Adjoint[tf.Tensor]):
    def exchange(self, call: Call, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [reply.tensor for reply in exchange(requests_for(call, self.name, parts), True)]

    def cast(self, tensor: tf.Tensor, like: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(tensor, tf.int32 if like is None else like.dtype)

    def fill(self, tensor: tf.Tensor, where: tf.Tensor, value: int) -> tf.Tensor:
        return tf.where(where, tf.constant(value, tensor.dtype), tensor)

    def sum_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tensor, 0)


def _tie(request: Request, reply: Reply) -> Reply:
    if not request.tensor.dtype.is_floating:
        return reply
    call = request.call
    # Every rank gets the same merged rows, so their gradient is that of a dense sum.
    dense = call._replace(kind=Kind.ALLREDUCE, row_ids=(), table_rows=0)
    adjoint = _Adjoint(dense if call.kind == Kind.ROWS else call, request.name, [reply.received])

    def tied(result: tf.Tensor, source: tf.Tensor) -> Any:
        shape = tf.shape(source)
        inputs = [] if adjoint.is_linear else [tf.stop_gradient(source)]

        def backward(gradient: Any) -> Any:
            (carried,) = adjoint.carry([tf.convert_to_tensor(gradient)], inputs)
            if call.kind == Kind.ROWS:
                carried = tf.gather(carried, tf.searchsorted(reply.received, call.row_ids))
            return None, tf.reshape(carried, shape)

        return result, backward

    return reply._replace(tensor=tf.custom_gradient(tied)(reply.tensor, request.tensor))
