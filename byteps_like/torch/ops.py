"""Collective operations on tensors. Those that wait and return new tensors are differentiable.

Ranks match tensors by `name`, in any order and from any thread. Leave a tensor alone until its
handle has been synchronized.
"""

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
from .._ops.barriers import barrier, join
from .._ops.calls import Adasum, Average, Max, Min, Product, Sum
from .._ops.handles import poll, synchronize
from .._ops.objects import allgather_object, broadcast_object
from .._ops.operations import declare
from .._training.asynchronous import finish_async
from .._training.resizing import resume, suspend
from ._transfer.collectives import collectives
from ._transfer.sparse import sparse_allreduce_async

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
    "byteps_push_pull",
    "cross_rank",
    "cross_size",
    "declare",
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
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "resume",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "synchronize",
]

allgather = collectives.allgather
allgather_async = collectives.allgather_async
allreduce = collectives.allreduce
allreduce_ = collectives.allreduce_
allreduce_async = collectives.allreduce_async
allreduce_async_ = collectives.allreduce_async_
alltoall = collectives.alltoall
alltoall_async = collectives.alltoall_async
broadcast = collectives.broadcast
broadcast_ = collectives.broadcast_
broadcast_async = collectives.broadcast_async
broadcast_async_ = collectives.broadcast_async_
grouped_allgather = collectives.grouped_allgather
grouped_allgather_async = collectives.grouped_allgather_async
grouped_allreduce = collectives.grouped_allreduce
grouped_allreduce_ = collectives.grouped_allreduce_
grouped_allreduce_async = collectives.grouped_allreduce_async
grouped_allreduce_async_ = collectives.grouped_allreduce_async_
grouped_reducescatter = collectives.grouped_reducescatter
grouped_reducescatter_async = collectives.grouped_reducescatter_async
push_pull = collectives.push_pull
push_pull_async = collectives.push_pull_async
push_pull_async_inplace = collectives.push_pull_async_inplace
push_pull_inplace = collectives.push_pull_inplace
reducescatter = collectives.reducescatter
reducescatter_async = collectives.reducescatter_async
byteps_push_pull = push_pull_async_inplace
