"""Collective operations: eagerly, in a tf.function or in a v1 graph. All are differentiable.

Ranks match calls by `name`, or else by their order. The arguments about devices and name scopes
have no effect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from .. import _barriers, _objects
from .._basics import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from .._calls import Adasum, Average, Max, Min, Product, Sum, alltoall_call, scatter_call, sum_call
from .._collectives import Several
from .._errors import UsageError
from .._operations import Call, Kind
from .._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    init,
    remove_process_set,
)
from .._resizing import resume, suspend
from . import _graphs
from ._async import finish_async
from ._exchange import exchange, named, requests_for, unconverted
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

F = TypeVar("F", bound=Callable[..., Any])


def _combine(call: Call, name: str | None, values: Sequence[Any], compression: Compressor) -> Any:
    terms = [Term(call, *pair) for pair in named(name, values)]
    return combine(terms, compression, differentiable=True)


def _copy(call: Call, name: str | None, values: Sequence[Any]) -> list[tf.Tensor]:
    return [reply.tensor for reply in exchange(requests_for(call, name, values), True)]


def _in_scope(scope: str, name: str | None) -> str | None:
    if not isinstance(scope, str) or not isinstance(name, str | None):
        raise UsageError(f"scope and name must be strings, not {scope!r} and {name!r}.")
    if name is not None or not scope:
        return name and scope + name
    if tf.executing_eagerly():
        return scope
    # Many tensors share a scope, and those of one name would travel one after the other.
    return _graphs.unique(scope, tf.compat.v1.get_default_graph())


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
    """Return the ranks' tensors or IndexedSlices combined by `op`, by default their average."""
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
    """As `push_pull`, with Horovod's arguments."""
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
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return _combine(call, name, Several(tensors), compression)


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
    """Return this rank's rows of what `allreduce` would. Low ranks get the spare rows."""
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
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return _combine(call, name, Several(tensors), compression)


@unconverted
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the ranks' tensors, joined along dimension 0. Its length may differ."""
    return _copy(Call(Kind.ALLGATHER, process_set), name, [tensor])[0]


@unconverted
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    return _copy(Call(Kind.ALLGATHER, process_set), name, Several(tensors))


@unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    scope: str = "",
    name: str | None = None,
    is_variable: bool = True,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the root's tensor. `root_rank` is its rank in the whole job."""
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    return _copy(call, _in_scope(scope, name), [tensor])[0]


@unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to rank i, or equal shares. Return the rows that come.

    With `splits`, also return how many came from each rank.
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


def _no_op_of_a_graph(function: F) -> F:
    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if tf.inside_function():
            raise UsageError(
                f"{function.__name__}() would run only while the tf.function is traced. "
                "Call it outside."
            )
        return function(*arguments, **options)

    return unconverted(guarded)  # type: ignore[return-value]


allgather_object = _no_op_of_a_graph(_objects.allgather_object)
barrier = _no_op_of_a_graph(_barriers.barrier)
broadcast_object = _no_op_of_a_graph(_objects.broadcast_object)
join = _no_op_of_a_graph(_barriers.join)
