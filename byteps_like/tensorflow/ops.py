"""Collective operations on tensors: eagerly, in a `tf.function` or in a v1 graph.

All that take tensors are differentiable. Every rank of the process set must make the same call.
Ranks match calls by `name`. Calls without one, or with the same one, are matched in the program's
order: as they run, or in a v1 graph as they were built.

Eagerly, errors are those of `byteps_like`. A running graph raises TensorFlow's
`InvalidArgumentError` for a `UsageError` or a `MismatchError`, and its `UnknownError` for any
other, with the same message.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from .._job.basics import (
    cross_rank,
    cross_size,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from .._job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from .._ops import barriers, objects
from .._ops.adapter import TensorGroup
from .._ops.calls import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    alltoall_call,
    scatter_call,
    sum_call,
)
from .._ops.operations import Call, Kind
from .._training.resizing import resume, suspend
from ._async import finish_async
from ._exchange import exchange, named, requests_for, unconverted
from ._graph import graphs
from ._speed import get_pushpull_speed
from ._sums import Term, combine
from .compression import Compression, Compressor

__all__ = [
    "Adasum",
    "Average",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "finish_async",
    "get_pushpull_speed",
    "global_process_set",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "reducescatter",
    "remove_process_set",
    "resume",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
]


def _combine(call: Call, name: str | None, values: Sequence[Any], compression: Compressor) -> Any:
    terms = [Term(call, *pair) for pair in named(name, values)]
    return combine(terms, compression, differentiable=True)


def _move(call: Call, name: str | None, values: Sequence[Any]) -> list[tf.Tensor]:
    """Run a collective that only moves values, such as a broadcast."""
    return [reply.tensor for reply in exchange(requests_for(call, name, values), True)]


def _in_scope(scope: str, name: str | None) -> str | None:
    if not isinstance(scope, str) or not isinstance(name, str | None):
        raise UsageError(f"scope and name must be strings, not {scope!r} and {name!r}.")
    if name is not None or not scope:
        return name and scope + name
    if tf.executing_eagerly():
        return scope
    # Many tensors may share a scope. Under one name, they would be sent one after the other.
    return graphs.unique_name(scope, tf.compat.v1.get_default_graph())


@unconverted
def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: str | None = None,
    enable_async: bool = False,
    name: str | None = None,
) -> Any:
    """Return the average of all ranks' tensors. This is BytePS's name for `allreduce`.

        mean_loss = bps.push_pull(loss, name="loss")

    Args:
        tensor: A tensor, anything that converts to one, or an `IndexedSlices`.
        scope: A prefix for `name`.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        enable_async: Must be false. Asynchronous training needs a `DistributedOptimizer`.
        name: Ranks match calls by it. Calls without a name are matched by their order.

    Returns:
        A new tensor. For an `IndexedSlices` it is another one, with the rows of all ranks.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    if enable_async:
        raise UsageError(
            "enable_async must be off. Set BYTEPS_ENABLE_ASYNC=1, and use a DistributedOptimizer."
        )
    call = sum_call(average, op, 1.0, 1.0, global_process_set)
    return _combine(call, _in_scope(scope, name), [tensor], compression)[0]


@unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the ranks' tensors combined element by element, by default into their average.

    Args:
        tensor: A tensor, anything that converts to one, or for a sum or average an `IndexedSlices`.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.

    Returns:
        A new tensor. For an `IndexedSlices` it is another one, with the rows of all ranks.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return _combine(call, name, [tensor], compression)[0]


@unconverted
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> Any:
    """Do `allreduce` for several tensors, which are sent together.

    Args:
        tensors: The tensors, in the same order on every rank.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.

    Returns:
        The list of the results.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return _combine(call, name, TensorGroup(tensors), compression)


@unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: str = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine the ranks' tensors as `allreduce` does, and return this rank's share of the rows.

    Args:
        tensor: It is split along dimension 0. If that is uneven, the low ranks get one more row.
        device_dense: Has no effect.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return _combine(call, name, [tensor], compression)[0]


@unconverted
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: str = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> Any:
    """Do `reducescatter` for several tensors, and return the list of the results.

    Args:
        tensors: The tensors, in the same order on every rank.
        device_dense: Has no effect.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        process_set: The ranks that take part.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return _combine(call, name, TensorGroup(tensors), compression)


@unconverted
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the ranks' tensors, concatenated along dimension 0 in the order of the ranks.

    Args:
        tensor: Only its dimension 0 may differ between the ranks. A scalar counts as one row.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return _move(Call(Kind.ALLGATHER, process_set), name, [tensor])[0]


@unconverted
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Do `allgather` for several tensors, and return the list of the results.

    Args:
        tensors: The tensors, in the same order on every rank.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return _move(Call(Kind.ALLGATHER, process_set), name, TensorGroup(tensors))


@unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    scope: str = "",
    name: str | None = None,
    is_variable: bool = True,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the root's tensor on every rank. To overwrite variables, use `broadcast_variables`.

    Args:
        tensor: It must have the same shape and type on every rank.
        root_rank: The rank whose values count, by its number in the whole job.
        scope: A prefix for `name`.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        is_variable: Has no effect.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    return _move(call, _in_scope(scope, name), [tensor])[0]


@unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a part of the tensor's rows to each rank, and receive a part from each.

    Args:
        tensor: It is split along dimension 0.
        splits: A list or a tensor, which sends `splits[i]` rows to rank i. By default all ranks get
            equal parts.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Returns:
        The received rows, in the order of their senders. With `splits`, a pair of those and an
        int32 tensor of how many came from each rank.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    if any(map(tf.is_tensor, tf.nest.flatten(splits))):
        splits = tf.convert_to_tensor(splits)
        if not splits.dtype.is_integer:
            raise UsageError(f"splits must be whole numbers, not {splits.dtype.name}.")
        call = Call(Kind.ALLTOALL, process_set, splits=splits)
    else:
        call = alltoall_call(splits, process_set)
    (reply,) = exchange(requests_for(call, name, [tensor]), True)
    return reply.tensor if splits is None else (reply.tensor, tf.cast(reply.received, tf.int32))


def _refuse_in_function(call: str) -> None:
    if tf.inside_function():
        raise UsageError(f"{call} would run only while the tf.function is traced. Call it outside.")


@unconverted
def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return the list of all ranks' Python objects. This runs at once, and is no op of a graph.

    Args:
        obj: Anything that can be pickled. A rank that has called `join()` contributes None.
        name: Ranks match calls by it.
        process_set: The ranks that take part.

    Raises:
        UsageError: It is called inside a `tf.function`.
    """
    _refuse_in_function("allgather_object()")
    return objects.allgather_object(obj, name, process_set)


@unconverted
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's Python object on every rank. This runs at once, and is no op of a graph.

    Args:
        obj: On the root, anything that can be pickled. On the other ranks it is ignored.
        root_rank: The rank whose object counts, by its number in the whole job.
        name: Ranks match calls by it.
        process_set: The ranks that take part.

    Raises:
        UsageError: It is called inside a `tf.function`.
    """
    _refuse_in_function("broadcast_object()")
    return objects.broadcast_object(obj, root_rank, name, process_set)


@unconverted
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called this. It runs at once, and is no op of a graph.

    Args:
        process_set: The ranks that take part.

    Raises:
        UsageError: It is called inside a `tf.function`.
    """
    _refuse_in_function("barrier()")
    barriers.barrier(process_set)


@unconverted
def join(device: int = -1) -> int:
    """Wait until every rank has called this, and let the others exchange without this one.

    A rank calls it when it has run out of data. Meanwhile it counts as zero in the whole job's sums
    and averages, and as absent in other operations.

    Args:
        device: Has no effect.

    Returns:
        The rank that has called it last.

    Raises:
        UsageError: It is called inside a `tf.function`.
    """
    _refuse_in_function("join()")
    return barriers.join(device)
