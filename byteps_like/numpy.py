"""byteps_like for NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._basics import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from ._collectives import Adasum, Average, Collectives, Compressor, Max, Min, Product, Sum
from ._errors import UsageError
from ._meetings import barrier, join
from ._objects import allgather_object, broadcast_object
from ._operations import Exchange, declare, poll, synchronize
from ._process_sets import ProcessSet, add_process_set, global_process_set, init, remove_process_set
from ._roles import core

__all__ = [
    "Adasum",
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
    "shutdown",
    "size",
    "synchronize",
]

# DLPack's codes, by NumPy's kinds.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4


class _Cast:
    def __init__(self, dtype: type[np.floating[Any]] | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        if self._dtype is None or tensor.dtype.kind != "f":
            return tensor, None
        return tensor.astype(self._dtype, copy=False), tensor.dtype

    def decompress(self, tensor: NDArray[Any], ctx: Any) -> NDArray[Any]:
        return tensor if ctx is None else tensor.astype(ctx, copy=False)


class Compression:
    """What an array becomes on the wire. `fp16` rounds floating-point types to float16."""

    none: Compressor[NDArray[Any]] = _Cast(None)
    fp16: Compressor[NDArray[Any]] = _Cast(np.float16)


def _type_code(array: NDArray[Any], name: str) -> int:
    code = _TYPE_CODES.get(array.dtype.kind)
    if code is None and array.dtype.name != "bfloat16":
        raise UsageError(f'"{name}" has type {array.dtype}, which is not a type of numbers.')
    return _BFLOAT if code is None else code


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if it is contiguous and in this machine's byte order, else such a copy."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _buffer(array: NDArray[Any], code: int) -> NDArray[Any]:
    return array.view(np.uint16) if code == _BFLOAT else array


class _Arrays(Collectives[Any]):
    def accept(self, tensor: Any, name: str) -> NDArray[Any]:
        return np.asarray(tensor)

    def lengths(self, rows: list[int]) -> NDArray[Any]:
        return np.array(rows, np.int64)

    def in_place(self, tensor: Any, name: str) -> Exchange:
        if not isinstance(tensor, np.ndarray):
            raise UsageError(f'"{name}" must be an array, not {type(tensor).__name__}.')
        if not tensor.flags.writeable:
            raise UsageError(f'"{name}" is read-only, so it cannot take its result in place.')
        code = _type_code(tensor, name)
        staged = _plain(tensor)

        def result(_: core.Pending) -> NDArray[Any]:
            if staged is not tensor:
                tensor[...] = staged
            return tensor

        return Exchange(_buffer(staged, code), None, result, code)

    def out_of_place(self, tensor: Any, name: str) -> Exchange:
        array = np.asarray(tensor)
        code, source = _type_code(array, name), _plain(array)
        output = np.empty(source.shape, source.dtype)
        return Exchange(_buffer(source, code), _buffer(output, code), lambda _: output, code)

    def reshaped(self, tensor: Any, name: str) -> Exchange:
        array = np.asarray(tensor)
        code, source = _type_code(array, name), _plain(array)

        def result(done: core.Pending) -> NDArray[Any]:
            memory: Any = done.take_memory()
            return np.ndarray((sum(done.received), *source.shape[1:]), source.dtype, memory)

        return Exchange(_buffer(source, code), None, result, code)


_arrays = _Arrays()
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
