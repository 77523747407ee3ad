"""byteps_like for NumPy arrays."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from . import elastic
from ._arrays import arrays as _arrays
from ._async import AsyncWeights, finish_async
from ._barriers import barrier, join
from ._basics import (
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
from ._calls import Adasum, AnyCompressor, Average, Max, Min, Product, Sum, sum_call
from ._compression import Compression
from ._objects import allgather_object, broadcast_object
from ._operations import declare, poll, synchronize
from ._process_sets import ProcessSet, add_process_set, global_process_set, init, remove_process_set
from ._resizing import resume, suspend

__all__ = [
    "Adasum",
    "AsyncWeights",
    "Average",
    "Compression",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_parameters",
    "byteps_push_pull",
    "cross_rank",
    "cross_size",
    "declare",
    "elastic",
    "finish_async",
    "global_process_set",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "push_pull_rows",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "resume",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "synchronize",
]

allgather = _arrays.allgather
allgather_async = _arrays.allgather_async
allreduce = _arrays.allreduce
allreduce_ = _arrays.allreduce_
allreduce_async = _arrays.allreduce_async
allreduce_async_ = _arrays.allreduce_async_
alltoall = _arrays.alltoall
alltoall_async = _arrays.alltoall_async
broadcast = _arrays.broadcast
broadcast_ = _arrays.broadcast_
broadcast_async = _arrays.broadcast_async
broadcast_async_ = _arrays.broadcast_async_
grouped_allgather = _arrays.grouped_allgather
grouped_allgather_async = _arrays.grouped_allgather_async
grouped_allreduce = _arrays.grouped_allreduce
grouped_allreduce_ = _arrays.grouped_allreduce_
grouped_allreduce_async = _arrays.grouped_allreduce_async
grouped_allreduce_async_ = _arrays.grouped_allreduce_async_
grouped_reducescatter = _arrays.grouped_reducescatter
grouped_reducescatter_async = _arrays.grouped_reducescatter_async
push_pull = _arrays.push_pull
push_pull_async = _arrays.push_pull_async
push_pull_async_inplace = _arrays.push_pull_async_inplace
push_pull_inplace = _arrays.push_pull_inplace
reducescatter = _arrays.reducescatter
reducescatter_async = _arrays.reducescatter_async
byteps_push_pull = push_pull_async_inplace
broadcast_parameters = _arrays.broadcast_parameters


def push_pull_rows(
    ids: Any,
    values: Any,
    table_rows: int,
    average: bool = True,
    name: str | None = None,
    compression: AnyCompressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Average or sum tables of which each rank has some rows. Ids may repeat.

    Return the ids that any rank has, in rising order, and their rows.
    """
    call = sum_call(average, None, 1.0, 1.0, process_set)._replace(table_rows=table_rows)
    return _arrays.merge_rows(call, name, ids, values, compression)
