"""Collectives inside a function that XLA compiles. One call's tensors make one call of the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from ..._errors import UsageError
from ..._ops.operations import Kind, Operation
from .._requests import Reply, Request, name_with, number_of, submit, wait_for_all
from . import graphs, xla

_FIX = "Make this call outside of the function that has jit_compile=True."


def _check(request: Request) -> None:
    name = request.name or "tensor"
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


def add_collectives(requests: Sequence[Request]) -> list[Reply]:
    """As `graphs.add_collectives`. All tensors are submitted before any result is awaited."""
    if not requests:
        return []
    graphs.check_can_exchange(tf.compat.v1.get_default_graph())
    for request in requests:
        _check(request)
    # The compiled function keeps these for good, so they must hold none of the graph's tensors.
    described = [
        one._replace(call=one.call._replace(lr_and_loss_scale=()), tensor=None, number=None)
        for one in requests
    ]

    def exchange(inputs: list[NDArray[Any]], outputs: list[NDArray[Any]]) -> None:
        (*sources, factors, given_numbers), (*targets, numbers) = inputs, outputs

        def submit_one(index: int) -> tuple[Operation, str]:
            request = described[index]
            call = request.call._replace(lr_and_loss_scale=factors[index].tolist())
            name = name_with(request.name, given_numbers[index])
            return submit(call, name, sources[index], targets[index]), request.hint

        operations = wait_for_all(map(submit_one, range(len(described))))
        numbers[:] = [
            number_of(request.call, request.name, request.is_counted, operation.number)
            for request, operation in zip(described, operations, strict=True)
        ]

    tensors = [request.tensor for request in requests]
    factors = [tf.convert_to_tensor(one.call.lr_and_loss_scale, tf.float64) for one in requests]
    given = [tf.cast(0 if one.number is None else one.number, tf.int64) for one in requests]
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    *results, numbers = xla.call_on_host(
        exchange,
        [*tensors, tf.stack(factors), tf.stack(given)],
        [*specs, tf.TensorSpec([len(requests)], tf.int64)],
        [request.name for request in requests],
    )
    return [
        Reply(result, (), numbers[index] if request.is_counted else None)
        for index, (request, result) in enumerate(zip(requests, results, strict=True))
    ]
