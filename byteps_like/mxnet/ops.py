"""Collective operations on NDArrays. Ranks match calls by `name`, or else by their order.

Sums and broadcasts return at once, as MXNet's own operations do. A trailing _ means in place.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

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
from .._calls import (
    UNCHANGED,
    Adasum,
    AnyCompressor,
    Average,
    Max,
    Min,
    Product,
    Sum,
    alltoall_call,
    push_pull_call,
    scatter_call,
    sum_call,
)
from .._codecs import Codec
from .._collectives import Several
from .._objects import allgather_object, broadcast_object
from .._operations import Call, Kind, declare
from .._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    init,
    remove_process_set,
)
from .._resizing import resume, suspend
from ._compression_params import from_declaration
from ._ndarrays import copy, like, overwrite, reshape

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
    "allreduce_",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "byteps_declare_tensor",
    "byteps_push_pull",
    "cross_rank",
    "cross_size",
    "finish_async",
    "global_process_set",
    "grouped_allreduce",
    "grouped_allreduce_",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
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

_compressors: dict[str | None, Codec] = {}


def byteps_declare_tensor(name: str, **kwargs: Any) -> None:
    """Choose a compressor for `byteps_push_pull` of this name. Otherwise none needs declaring."""
    declare(name)
    codec, known = from_declaration(kwargs), _compressors.get(name)
    if codec is not None and (known is None or known._options != codec._options):
        _compressors[name] = codec


def byteps_push_pull(
    tensor: Any,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
    compression: AnyCompressor | None = None,
) -> None:
    """Average or sum `tensor` in place. A higher `priority` goes first."""
    compression = compression or _compressors.get(name, UNCHANGED)
    overwrite(push_pull_call(is_average, priority), name, tensor, compression)


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: str | None = None,
) -> Any:
    """Combine the ranks' arrays by `op`, by default into their average."""
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return overwrite(call._replace(priority=priority), name, tensor)


def allreduce(
    tensor: Any, average: bool | None = None, name: str | None = None, *more: Any, **options: Any
) -> Any:
    """As `allreduce_`, into a new array."""
    return allreduce_(copy(tensor, name), average, name, *more, **options)


def grouped_allreduce_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    *more: Any,
    **options: Any,
) -> list[Any]:
    """As `allreduce_`, for a list."""
    return [
        allreduce_(tensor, average, name and f"{name}.{index}", *more, **options)
        for index, tensor in enumerate(Several(tensors))
    ]


def grouped_allreduce(tensors: Iterable[Any], *more: Any, **options: Any) -> list[Any]:
    """As `grouped_allreduce_`, into new arrays."""
    return grouped_allreduce_([copy(one, None) for one in Several(tensors)], *more, **options)


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrite `tensor` with the root's. `root_rank` is its rank in the whole job."""
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank, priority=priority)
    return overwrite(call, name, tensor)


def broadcast(
    tensor: Any, root_rank: int, name: str | None = None, *more: Any, **options: Any
) -> Any:
    """As `broadcast_`, into a new array."""
    return broadcast_(copy(tensor, name), root_rank, name, *more, **options)


def allgather(
    tensor: Any,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the ranks' arrays, joined along dimension 0. Its length may differ."""
    return reshape(Call(Kind.ALLGATHER, process_set, priority=priority), name, tensor)[0]


def reducescatter(
    tensor: Any,
    op: str = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Return this rank's rows of what `allreduce` would. Low ranks get the spare rows."""
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return reshape(call._replace(priority=priority), name, tensor)[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to rank i, or equal shares. Return the rows that come.

    With `splits`, also return how many came from each rank.
    """
    call = alltoall_call(splits.asnumpy() if hasattr(splits, "asnumpy") else splits, process_set)
    result, received = reshape(call._replace(priority=priority), name, tensor)
    return result if splits is None else (result, like(tensor, np.array(received, np.int32)))
