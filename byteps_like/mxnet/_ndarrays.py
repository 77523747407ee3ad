"""Exchanges NDArrays of any storage, on any device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._compression.compressors import Compression
from .._errors import UsageError
from .._ops.adapter import TensorGroup
from .._ops.arrays import arrays
from .._ops.calls import AnyCompressor, with_compression
from .._ops.operations import Call, Kind, Op
from . import _engine, _internals

IN_HOST_MEMORY = {"cpu", "cpu_pinned", "cpu_shared"}


def check(array: Any, name: str | None, takes_rows: bool = False) -> None:
    """Raise UsageError unless it is a dense NDArray, or with `takes_rows` a row_sparse one."""
    if not isinstance(array, mx.nd.NDArray):
        raise UsageError(f'"{name or "tensor"}" must be an NDArray, not {type(array).__name__}.')
    if array.stype != "default" and not (array.stype == "row_sparse" and takes_rows):
        raise UsageError(
            f'"{name or "tensor"}" is {array.stype}. Only sums and averages take row_sparse '
            'arrays, and nothing takes csr. Use tostype("default").'
        )


class PinnedBuffers:
    """The pinned host memory through which one trainer's gradients leave a GPU in every step.

    MXNet keeps no pool of pinned memory, and pinning is slow. The engine orders the uses of a
    buffer, and passes the error of one on to the next. So only arrays that depend on each other
    anyway may share one, as a parameter's gradients in successive steps do.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], Any] = {}

    def copy_of(self, array: Any, name: str | None) -> Any:
        """Copy the array into the buffer for its name, and return that buffer."""
        key = name, array.shape, array.dtype
        if key in self._buffers:
            array.copyto(self._buffers[key])
        else:
            self._buffers[key] = array.copyto(mx.cpu_pinned(array.ctx.device_id))
        return self._buffers[key]


def overwrite(
    call: Call,
    name: str | None,
    array: Any,
    compression: AnyCompressor = Compression.none,
    pinned: PinnedBuffers | None = None,
) -> Any:
    """Exchange an array in place, and return it. This waits only if the array is sparse.

    An array on a GPU goes through one of the `pinned` buffers, or else through ordinary memory.
    """
    check(array, name, call.kind == Kind.ALLREDUCE and call.op in (Op.SUM, Op.AVERAGE))
    with mx.autograd.pause():
        if array.stype == "row_sparse":
            _sum_of_rows(call, name, array, compression).copyto(array)
            return array
        call, outer = with_compression(call, compression)
        packed, context = outer.compress(array)
        if packed.ctx.device_type in IN_HOST_MEMORY:
            _engine.push(call, name, packed)
        else:
            on_host = packed.copyto(mx.cpu()) if pinned is None else pinned.copy_of(packed, name)
            _engine.push(call, name, on_host)
            on_host.copyto(packed)
        if packed is not array:
            packed = packed if packed.ctx == array.ctx else packed.copyto(array.ctx)
            outer.decompress(packed, context).copyto(array)
    return array


def copy(array: Any, name: str | None) -> Any:
    check(array, name, takes_rows=True)
    with mx.autograd.pause():
        return array.copy()


def classic(array: Any) -> Any:
    """Return the array as one of mx.nd, over the same memory. Those of mx.np lack some methods."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def clear(array: Any) -> None:
    array = classic(array)
    array.zeros_like().copyto(array)


def assign(copies: Iterable[Any], values: NDArray[Any]) -> None:
    with mx.autograd.pause():
        for array in copies:
            array[() if isinstance(array, mx.np.ndarray) else slice(None)] = values


def like(template: Any, values: Any) -> Any:
    """Return the values as an array of the template's kind, mx.nd or mx.np, on its device."""
    make = mx.np.array if isinstance(template, mx.np.ndarray) else mx.nd.array
    with mx.util.np_shape():  # Or a length of 0 would mean that it is unknown.
        return make(values, ctx=template.ctx, dtype=values.dtype)


def run_reshaping(call: Call, name: str | None, array: Any) -> tuple[Any, list[int]]:
    """Run a collective whose result has another shape, and wait, since only its end tells which.

    Returns the result, and how many rows came from each rank.
    """
    check(array, name)
    (result,), operation = arrays.run(call, name, [array.asnumpy()])
    return like(array, result), operation.pendings[0].received


def run_reshaping_group(call: Call, name: str | None, group: Iterable[Any]) -> list[Any]:
    """As `run_reshaping`, for arrays that are sent together. Returns only the results."""
    group = TensorGroup(group)
    for array in group:
        check(array, name)
    results, _ = arrays.run(call, name, TensorGroup(array.asnumpy() for array in group))
    return [like(array, result) for array, result in zip(group, results, strict=True)]


def share_memory(group: Iterable[Any]) -> bool:
    """Whether two of the arrays are the same, or views of the same."""
    owners = [_internals.storage_id_of(one) for one in group if isinstance(one, mx.nd.NDArray)]
    return len(set(owners)) < len(owners)


def _sum_of_rows(call: Call, name: str | None, array: Any, compression: AnyCompressor) -> Any:
    """The sum has just the rows that some rank has, as a lazy optimizer needs."""
    ids = array.indices.asnumpy()
    own = array.data.asnumpy() if len(ids) else np.empty((0, *array.shape[1:]), array.dtype)
    call = call._replace(table_rows=array.shape[0])
    ids, rows = arrays.merge_rows(call, name, ids, own, compression)
    if not len(ids):
        return array.zeros_like()
    return mx.nd.sparse.row_sparse_array((rows, ids), array.shape, array.ctx, array.dtype)
