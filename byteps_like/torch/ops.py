"""Collective operations on tensors. Those that wait and return new tensors are differentiable.

Ranks match tensors by `name`, in any order and from any thread. Leave a tensor alone until its
handle has been synchronized.
"""

from .._async import finish_async
from .._barriers import barrier, join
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
from .._calls import Adasum, Average, Max, Min, Product, Sum
from .._objects import allgather_object, broadcast_object
from .._operations import declare, poll, synchronize
from .._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    init,
    remove_process_set,
)
from .._resizing import resume, suspend
from ._autograd import tensors as _tensors
from ._sparse import sparse_allreduce_async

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

allgather = _tensors.allgather
allgather_async = _tensors.allgather_async
allreduce = _tensors.allreduce
allreduce_ = _tensors.allreduce_
allreduce_async = _tensors.allreduce_async
allreduce_async_ = _tensors.allreduce_async_
alltoall = _tensors.alltoall
alltoall_async = _tensors.alltoall_async
broadcast = _tensors.broadcast
broadcast_ = _tensors.broadcast_
broadcast_async = _tensors.broadcast_async
broadcast_async_ = _tensors.broadcast_async_
grouped_allgather = _tensors.grouped_allgather
grouped_allgather_async = _tensors.grouped_allgather_async
grouped_allreduce = _tensors.grouped_allreduce
grouped_allreduce_ = _tensors.grouped_allreduce_
grouped_allreduce_async = _tensors.grouped_allreduce_async
grouped_allreduce_async_ = _tensors.grouped_allreduce_async_
grouped_reducescatter = _tensors.grouped_reducescatter
grouped_reducescatter_async = _tensors.grouped_reducescatter_async
push_pull = _tensors.push_pull
push_pull_async = _tensors.push_pull_async
push_pull_async_inplace = _tensors.push_pull_async_inplace
push_pull_inplace = _tensors.push_pull_inplace
reducescatter = _tensors.reducescatter
reducescatter_async = _tensors.reducescatter_async
byteps_push_pull = push_pull_async_inplace
