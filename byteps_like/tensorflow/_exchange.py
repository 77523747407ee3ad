"""Exchanges tensors, eagerly or in a graph, and defines the gradients of the results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from .._errors import UsageError
from .._job.process_sets import group_state
from .._ops.adapter import TensorGroup
from .._ops.autodiff import Adjoint
from .._ops.operations import Call, Kind, Operation, check_needs_no_name, check_numbers, declare
from . import _internals
from ._graph import graphs, xla_collectives
from ._requests import Reply, Request, name_with, number_of, submit, unpack, wait_for_all

F = TypeVar("F", bound=Callable[..., Any])

_IN_V1 = "unnamed in a graph"  # A v1 graph numbers such calls as they are built.
_MAX_CALLS_OF_A_FUNCTION = 1_000_000  # In one v1 graph, which could not hold so many ops.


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


def _submit_eagerly(request: Request) -> tuple[Operation, str]:
    call, tensor = request.call, request.tensor
    group_state(call.process_set).limit_counted_names()  # A graph's calls have no common order.
    if tf.is_tensor(call.splits):
        call = call._replace(splits=np.ravel(call.splits).tolist())
    if call.kind == Kind.ROWS:
        call = call._replace(row_ids=np.ravel(call.row_ids))
    call = call._replace(
        table_rows=int(call.table_rows), lr_and_loss_scale=np.ravel(call.lr_and_loss_scale).tolist()
    )
    # np.asarray gives a view of a CPU tensor, but fails for scalars of some types.
    values = np.asarray(tensor if tensor.shape.rank else tensor.numpy())
    return submit(call, name_with(request.name, request.number), values), request.hint


def _reply_of(request: Request, ended: Operation) -> Reply:
    result, received = unpack(ended.wait()[0], ended.pendings[0].received)
    number = number_of(request.call, request.name, request.is_counted, ended.number)
    return Reply(tf.convert_to_tensor(result), received, number)


def _named_for_v1(request: Request) -> Request:
    """A gradient's number has that of its call, and that of its own function's call."""
    name = graphs.name_in_graph(request.name or _IN_V1)
    number = graphs.number_of_function_call(name)
    if request.number is not None:
        number += request.number * _MAX_CALLS_OF_A_FUNCTION
    return request._replace(name=name, number=number)


def exchange(requests: Sequence[Request], differentiable: bool = False) -> list[Reply]:
    """Exchange tensors. They are submitted in this order, and none waits for another's result.

    Args:
        requests: The tensors, and what to do with each.
        differentiable: Whether the results get gradients.
    """
    for request in requests:
        group_state(request.call.process_set)
        check_numbers(request.call._replace(table_rows=0))
        if request.name is None:
            check_needs_no_name(request.call)
        else:
            declare(request.name)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        requests = list(map(_named_for_v1, requests))
    if differentiable:
        requests = [one._replace(is_counted=one.number is None) for one in requests]
    if tf.executing_eagerly():
        replies = list(map(_reply_of, requests, wait_for_all(map(_submit_eagerly, requests))))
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

    def __init__(self, request: Request, reply: Reply) -> None:
        call = request.call
        if call.kind == Kind.ROWS:  # All ranks get the same rows, so it is like a dense sum.
            call = call._replace(kind=Kind.ALLREDUCE, row_ids=(), table_rows=0)
        self._number = reply.number if request.number is None else request.number
        super().__init__(call.numbered(), request.name or "unnamed", [reply.received])

    def exchange(self, call: Call, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        (part,) = parts
        request = Request(call, self.name, accept(part, self.name), number=self._number)
        return [exchange([request], differentiable=True)[0].tensor]

    def cast(self, tensor: tf.Tensor, like: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(tensor, tf.int32 if like is None else like.dtype)

    def fill(self, tensor: tf.Tensor, where: tf.Tensor, value: int) -> tf.Tensor:
        return tf.where(where, tf.constant(value, tensor.dtype), tensor)

    def sum_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tensor, 0)


def custom_gradient(function: Callable[..., tuple[Any, Callable[[Any], Any]]]) -> Any:
    """As `tf.custom_gradient`, but a graph that uses the result can still be freed.

    TensorFlow keeps each gradient's function for good, and so would keep the graph of any tensor
    that this function uses. So the graph owns the function, and TensorFlow gets a weak reference.
    """

    def forward(*inputs: Any) -> Any:
        result, backward = function(*inputs)
        if tf.executing_eagerly():
            return result, backward
        graphs.keep_alive(backward)
        weak: Any = weakref.ref(backward)
        return result, lambda gradient: weak()(gradient)

    return tf.custom_gradient(forward)


def _with_gradient(request: Request, reply: Reply) -> Reply:
    if not request.tensor.dtype.is_floating:
        return reply
    call, adjoint = request.call, _Adjoint(request, reply)

    def identity(result: tf.Tensor, source: tf.Tensor) -> Any:
        shape = tf.shape(source)
        inputs = [] if adjoint.is_linear else [tf.stop_gradient(source)]

        def backward(gradient: Any) -> Any:
            (carried,) = adjoint.carry([tf.convert_to_tensor(gradient)], inputs)
            if call.kind == Kind.ROWS:
                carried = tf.gather(carried, tf.searchsorted(reply.received, call.row_ids))
            return None, tf.reshape(carried, shape)

        return result, backward

    return reply._replace(tensor=custom_gradient(identity)(reply.tensor, request.tensor))
