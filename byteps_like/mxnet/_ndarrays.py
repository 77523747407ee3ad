"""Exchanges NDArrays of any storage, on any device."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np

from .._arrays import arrays
from .._calls import AnyCompressor, with_compression
from .._compression import Compression
from .._errors import UsageError
from .._operations import Call, Kind, Op
from . import _engine

IN_HOST_MEMORY = {"cpu", "cpu_pinned", "cpu_shared"}


def check(array: Any, name: str | None, takes_rows: bool = False) -> None:
    if not isinstance(array, mx.nd.NDArray):
        raise UsageError(f'"{name or "tensor"}" must be an NDArray, not {type(array).__name__}.')
    if array.stype != "default" and not (array.stype == "row_sparse" and takes_rows):
        raise UsageError(
            f'"{name or "tensor"}" is {array.stype}. Only sums and averages take row_sparse '
            'arrays, and nothing takes csr. Use tostype("default").'
        )


def overwrite(
    call: Call, name: str | None, array: Any, compression: AnyCompressor = Compression.none
) -> Any:
    """Returns the array at once, unless it is sparse."""
    check(array, name, call.kind == Kind.ALLREDUCE and call.op in (Op.SUM, Op.AVERAGE))
    with mx.autograd.pause():
        if array.stype == "row_sparse":
            _sum_of_rows(call, name, array, compression).copyto(array)
            return array
        call, outer = with_compression(call, compression)
        packed, context = outer.compress(array)
        if packed.ctx.device_type not in IN_HOST_MEMORY:
            packed = packed.copyto(mx.cpu_pinned(packed.ctx.device_id))
        _engine.push(call, name, packed)
        if packed is not array:
            packed = packed if packed.ctx == array.ctx else packed.copyto(array.ctx)
            outer.decompress(packed, context).copyto(array)
    return array


def copy(array: Any, name: str | None) -> Any:
    check(array, name, takes_rows=True)
    with mx.autograd.pause():
        return array.copy()


def classic(array: Any) -> Any:
    """The same memory, with the methods that an array of mx.np lacks."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def clear(array: Any) -> None:
    array = classic(array)
    array.zeros_like().copyto(array)


def like(model: Any, values: Any) -> Any:
    make = mx.np.array if isinstance(model, mx.np.ndarray) else mx.nd.array
    with mx.util.np_shape():  # Or a length of 0 would mean that it is unknown.
        return make(values, ctx=model.ctx, dtype=values.dtype)


def reshape(call: Call, name: str | None, array: Any) -> tuple[Any, list[int]]:
    """The result and the rows from each rank. This waits, since only the end tells the shape."""
    check(array, name)
    (result,), operation = arrays.run(call, name, [array.asnumpy()])
    return like(array, result), operation.pendings[0].received


def _sum_of_rows(call: Call, name: str | None, array: Any, compression: AnyCompressor) -> Any:
    """It has the rows that any rank has, so a lazy optimizer updates just what it would alone."""
    ids = array.indices.asnumpy()
    own = array.data.asnumpy() if len(ids) else np.empty((0, *array.shape[1:]), array.dtype)
    call = call._replace(table_rows=array.shape[0])
    ids, rows = arrays.merge_rows(call, name, ids, own, compression)
    if not len(ids):
        return array.zeros_like()
    return mx.nd.sparse.row_sparse_array((rows, ids), array.shape, array.ctx, array.dtype)
