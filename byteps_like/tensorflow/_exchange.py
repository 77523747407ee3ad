"""Exchanges tensors, eagerly or in a graph, and defines the gradients of the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from .._errors import Error, MismatchError, UsageError
from .._job.process_sets import group_state
from .._ops.adapter import TensorGroup
from .._ops.autodiff import Adjoint
from .._ops.operations import Call, Exchange, Kind, Operation, check_numbers, declare, start_named
from . import _internals
from ._graph import graphs, kernels, xla_collectives
from ._graph.graphs import Reply, Request

F = TypeVar("F", bound=Callable[..., Any])


def unconverted(function: F) -> F:
    """Decorate a function so that AutoGraph converts neither it nor what it calls."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def accept(value: Any, name: str | None) -> tf.Tensor:
    """Convert `value` to a dense tensor of numbers, or raise UsageError."""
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
    call = call._replace(
        table_rows=int(call.table_rows), lr_and_loss_scale=np.ravel(call.lr_and_loss_scale).tolist()
    )
    # np.asarray gives a view of a CPU tensor, but fails for scalars of some types.
    values = np.asarray(tensor if tensor.shape.rank else tensor.numpy())

    def prepare(name: str) -> dict[str, Exchange]:
        return {name: kernels.stage(call, values, name, None)}

    return start_named(call, request.name, prepare)[0]


def _eagerly(requests: Sequence[Request]) -> list[Reply]:
    """Submit all, then wait for all. Even if this raises, no exchange is left running."""
    operations: list[Operation] = []
    replies, failures = [], []
    try:
        operations += map(_start, requests)
    except Error as error:
        failures.append(error)
    for request, operation in zip(requests, operations, strict=False):
        try:
            result, received = kernels.unpack(operation.wait()[0], operation.pendings[0].received)
            replies.append(Reply(tf.convert_to_tensor(result), received))
        except MismatchError as error:
            failures.append(kernels.with_hint(error, request.hint))
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return replies


def exchange(requests: Sequence[Request], differentiable: bool = False) -> list[Reply]:
    """Exchange tensors. They are submitted in this order, and none waits for another's result.

    Args:
        requests: The tensors, and what to do with each.
        differentiable: Whether the results get gradients.
    """
    for request in requests:
        group_state(request.call.process_set)
        check_numbers(request.call._replace(table_rows=0))
        if request.name is not None:
            declare(request.name)
    if tf.executing_eagerly():
        replies = _eagerly(requests)
    elif _internals.is_in_xla_function():
        replies = xla_collectives.add_collectives(requests)
    else:
        replies = graphs.add_collectives(requests)
    return list(map(_with_gradient, requests, replies)) if differentiable else replies


def named(name: str | None, values: Sequence[Any]) -> list[tuple[str | None, Any]]:
    """Pair each value with its name. Those of a grouped call are `name.0`, `name.1` and so on."""
    is_grouped = isinstance(values, TensorGroup) and name is not None
    return [(f"{name}.{i}" if is_grouped else name, value) for i, value in enumerate(values)]


def requests_for(call: Call, name: str | None, values: Sequence[Any]) -> list[Request]:
    return [Request(call, own, accept(value, own)) for own, value in named(name, values)]


class _Adjoint(Adjoint[tf.Tensor]):
    """The tensor operations with which the shared code computes a collective's gradient."""

    def exchange(self, call: Call, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [reply.tensor for reply in exchange(requests_for(call, self.name, parts), True)]

    def cast(self, tensor: tf.Tensor, like: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(tensor, tf.int32 if like is None else like.dtype)

    def fill(self, tensor: tf.Tensor, where: tf.Tensor, value: int) -> tf.Tensor:
        return tf.where(where, tf.constant(value, tensor.dtype), tensor)

    def sum_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tensor, 0)


def _with_gradient(request: Request, reply: Reply) -> Reply:
    if not request.tensor.dtype.is_floating:
        return reply
    call = request.call
    # Every rank gets the same merged rows, so their gradient is that of a dense sum.
    dense = call._replace(kind=Kind.ALLREDUCE, row_ids=(), table_rows=0)
    adjoint = _Adjoint(dense if call.kind == Kind.ROWS else call, request.name, [reply.received])

    def identity(result: tf.Tensor, source: tf.Tensor) -> Any:
        shape = tf.shape(source)
        inputs = [] if adjoint.is_linear else [tf.stop_gradient(source)]

        def backward(gradient: Any) -> Any:
            (carried,) = adjoint.carry([tf.convert_to_tensor(gradient)], inputs)
            if call.kind == Kind.ROWS:
                carried = tf.gather(carried, tf.searchsorted(reply.received, call.row_ids))
            return None, tf.reshape(carried, shape)

        return result, backward

    return reply._replace(tensor=tf.custom_gradient(identity)(reply.tensor, request.tensor))
