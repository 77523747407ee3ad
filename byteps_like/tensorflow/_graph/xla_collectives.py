"""Collectives inside a function that XLA compiles. One call's tensors make one call of the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from ..._errors import Error, MismatchError, UsageError
from ..._ops.operations import Call, Exchange, Kind, Operation, check_needs_no_name, start_named
from . import graphs, kernels, xla
from .graphs import Reply, Request

_FIX = "Make this call outside of the function that has jit_compile=True."


def _check(request: Request) -> None:
    name = request.name or "tensor"
    if request.name is None:
        check_needs_no_name(request.call)
    if request.call.kind not in (Kind.ALLREDUCE, Kind.BROADCAST):
        raise UsageError(
            f'XLA cannot know the shape of the result for "{name}", which depends on the other '
            f"ranks. Only sums and broadcasts of whole tensors can be compiled. {_FIX}"
        )
    if not request.tensor.shape.is_fully_defined():
        raise UsageError(
            f'XLA cannot know the shape of "{name}", which is {request.tensor.shape} here. Give it '
            f"a fixed one with tf.ensure_shape. Or: {_FIX}"
        )


def _start(call: Call, name: str | None, source: NDArray[Any], target: NDArray[Any]) -> Operation:
    def prepare(name: str) -> dict[str, Exchange]:
        return {name: kernels.stage(call, source, name, target)}

    return start_named(call, name, prepare)[0]


def add_collectives(requests: Sequence[Request]) -> list[Reply]:
    """As `graphs.add_collectives`. All tensors are submitted before any result is awaited."""
    if not requests:
        return []
    graph = tf.compat.v1.get_default_graph()
    graphs.check_can_exchange(graph)
    is_ordered, described = graphs.outermost_unordered(graph) is None, []
    for request in requests:
        _check(request)
        call, name = request.call._replace(lr_and_loss_scale=()), request.name
        name = name if is_ordered else graphs.name_in_graph(name or "unnamed in a graph")
        described.append((call, name, request.hint))

    def exchange(inputs: list[NDArray[Any]], outputs: list[NDArray[Any]]) -> None:
        *sources, factors = inputs
        started, failures = [], list[Error]()
        try:
            for (call, name, hint), source, target, own in zip(
                described, sources, outputs, factors.tolist(), strict=True
            ):
                operation = _start(call._replace(lr_and_loss_scale=own), name, source, target)
                started.append((operation, hint))
        finally:  # XLA reuses the memory as soon as this function has ended.
            for operation, hint in started:
                try:
                    operation.wait()
                except MismatchError as error:
                    failures.append(kernels.with_hint(error, hint))
                except Error as error:
                    failures.append(error)
        if failures:
            raise failures[0]

    tensors = [request.tensor for request in requests]
    factors = tf.stack(
        [tf.convert_to_tensor(one.call.lr_and_loss_scale, tf.float64) for one in requests]
    )
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    return [Reply(result, ()) for result in xla.call_on_host(exchange, [*tensors, factors], specs)]
