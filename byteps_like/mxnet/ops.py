"""Collective operations on NDArrays. None of them is differentiable.

Every rank of the process set must make the same call. Ranks match calls by `name`, or else by their
order. A trailing `_` means that the result overwrites the input.

Sums of dense arrays and broadcasts return at once, as MXNet's own operations do. An error of the
exchange is raised by whoever next reads the result. All other calls wait for their result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np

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
from .._job.components import Component
from .._job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from .._job.state import job
from .._ops.adapter import TensorGroup
from .._ops.barriers import barrier
from .._ops.calls import (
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
from .._ops.codecs import Codec
from .._ops.objects import allgather_object, broadcast_object
from .._ops.operations import Call, Kind, declare
from .._training.resizing import resume, suspend
from ._compression_params import from_declaration
from ._joining import finish_async, join
from ._ndarrays import copy, like, overwrite, run_reshaping, run_reshaping_group, share_memory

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
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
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


class _DeclaredCompressors(Component):
    """What `byteps_declare_tensor` has chosen. It may be called before init()."""

    def __init__(self) -> None:
        self.by_name: dict[str | None, Codec] = {}


def byteps_declare_tensor(name: str, **kwargs: Any) -> None:
    """Choose a compressor for `byteps_push_pull` of this name. Nothing else needs declaring.

        bps.byteps_declare_tensor("w", byteps_compressor_type="topk", byteps_compressor_k=100)

    Args:
        name: The tensor's name.
        **kwargs: BytePS's options, which start with `byteps_`. Other keys are ignored.

    Raises:
        UsageError: The name or an option is invalid.
    """
    declare(name)
    compressors = job.component(_DeclaredCompressors).by_name
    codec, known = from_declaration(kwargs), compressors.get(name)
    if codec is not None and (known is None or known._options != codec._options):
        compressors[name] = codec


def byteps_push_pull(
    tensor: Any,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
    compression: AnyCompressor | None = None,
) -> None:
    """Overwrite an array with the average of all ranks' arrays. This is BytePS's `allreduce_`.

    Args:
        tensor: A dense or `row_sparse` NDArray.
        version: Has no effect.
        priority: Exchanges with a higher priority are sent first.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        is_average: If false, the result is the sum.
        compression: By default what `byteps_declare_tensor` has chosen for the name, or none.

    Raises:
        UsageError: An argument is invalid. Errors of the exchange come when the result is read.
    """
    compression = compression or job.component(_DeclaredCompressors).by_name.get(name, UNCHANGED)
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
    """Combine the ranks' arrays in place, element by element, by default into their average.

    Args:
        tensor: A dense NDArray, or for a sum or an average a `row_sparse` one.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        process_set: The ranks that take part.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.

    Returns:
        `tensor`.

    Raises:
        UsageError: An argument is invalid. Errors of the exchange come when the result is read.
    """
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return overwrite(call._replace(priority=priority), name, tensor)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: str | None = None,
) -> Any:
    """Return the ranks' arrays combined in a new array. The arguments are those of `allreduce_`."""
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    return overwrite(call._replace(priority=priority), name, copy(tensor, name))


def _overwrite_all(call: Call, name: str | None, tensors: Iterable[Any]) -> list[Any]:
    return [overwrite(call, name and f"{name}.{i}", tensor) for i, tensor in enumerate(tensors)]


def grouped_allreduce_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: str | None = None,
) -> list[Any]:
    """Do `allreduce_` for several arrays, and return the list of them.

    Args:
        tensors: The arrays, in the same order on every rank. They may overlap or repeat.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        process_set: The ranks that take part.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.

    Raises:
        UsageError: An argument is invalid. Errors of the exchange come when the result is read.
    """
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    call, tensors = call._replace(priority=priority), TensorGroup(tensors)
    if not share_memory(tensors):
        return _overwrite_all(call, name, tensors)
    # In place, the second sum would start from the first one's result.
    results = _overwrite_all(call, name, [copy(one, None) for one in tensors])
    with mx.autograd.pause():
        return [result.copyto(tensor) for result, tensor in zip(results, tensors, strict=True)]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: str | None = None,
) -> list[Any]:
    """Return a list of new, combined arrays. The arguments are those of `grouped_allreduce_`."""
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    copies = [copy(one, None) for one in TensorGroup(tensors)]
    return _overwrite_all(call._replace(priority=priority), name, copies)


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrite an array with the root's, and return it.

    Args:
        tensor: A dense NDArray, of the same shape and type on every rank.
        root_rank: The rank whose values count, by its number in the whole job.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid. Errors of the exchange come when the result is read.
    """
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank, priority=priority)
    return overwrite(call, name, tensor)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's values in a new array. The arguments are those of `broadcast_`."""
    return broadcast_(copy(tensor, name), root_rank, name, priority, process_set)


def allgather(
    tensor: Any,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the ranks' arrays, concatenated along dimension 0 in the order of the ranks.

    Args:
        tensor: A dense NDArray. Only its dimension 0 may differ between the ranks.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return run_reshaping(Call(Kind.ALLGATHER, process_set, priority=priority), name, tensor)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Do `allgather` for several arrays, and return the list of the results.

    Args:
        tensors: The arrays, in the same order on every rank.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return run_reshaping_group(Call(Kind.ALLGATHER, process_set, priority=priority), name, tensors)


def reducescatter(
    tensor: Any,
    op: str = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine the ranks' arrays as `allreduce` does, and return this rank's share of the rows.

    Args:
        tensor: It is split along dimension 0. If that is uneven, the low ranks get one more row.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return run_reshaping(call._replace(priority=priority), name, tensor)[0]


def grouped_reducescatter(
    tensors: Iterable[Any],
    op: str = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Do `reducescatter` for several arrays, and return the list of the results.

    Args:
        tensors: The arrays, in the same order on every rank.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        name: Tensor i is sent as `name.i`. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = scatter_call(op, process_set, prescale_factor, postscale_factor)
    return run_reshaping_group(call._replace(priority=priority), name, tensors)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a part of the array's rows to each rank, and receive a part from each.

    Args:
        tensor: A dense NDArray. It is split along dimension 0.
        splits: A list or an array, which sends `splits[i]` rows to rank i. By default all ranks get
            equal parts.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        priority: Exchanges with a higher priority are sent first.
        process_set: The ranks that take part.

    Returns:
        The received rows, in the order of their senders. With `splits`, a pair of those and an
        int32 array of how many came from each rank.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    call = alltoall_call(splits.asnumpy() if hasattr(splits, "asnumpy") else splits, process_set)
    result, received = run_reshaping(call._replace(priority=priority), name, tensor)
    return result if splits is None else (result, like(tensor, np.array(received, np.int32)))
