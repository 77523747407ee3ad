"""byteps_like for NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _operations
from ._basics import init, local_rank, local_size, rank, shutdown, size
from ._errors import UsageError
from ._objects import broadcast_object
from ._operations import Exchange, declare, poll, synchronize

__all__ = [
    "Compression",
    "broadcast_object",
    "broadcast_parameters",
    "byteps_push_pull",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]

# DLPack's codes, by NumPy's kinds.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4


class _Compressor(Protocol):
    def compress(self, tensor: NDArray[Any], /) -> tuple[NDArray[Any], Any]: ...
    def decompress(self, tensor: NDArray[Any], ctx: Any, /) -> NDArray[Any]: ...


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

    none: _Compressor = _Cast(None)
    fp16: _Compressor = _Cast(np.float16)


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


def _in_place(array: NDArray[Any], name: str) -> Exchange:
    if not isinstance(array, np.ndarray):
        raise UsageError(f'"{name}" must be an array, not {type(array).__name__}.')
    if not array.flags.writeable:
        raise UsageError(f'"{name}" is read-only, so it cannot take its result in place.')
    code = _type_code(array, name)
    staged = _plain(array)

    def result() -> NDArray[Any]:
        if staged is not array:
            array[...] = staged
        return array

    return Exchange(_buffer(staged, code), None, result, code)


def byteps_push_pull(
    tensor: NDArray[Any],
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    """Start to average or sum `tensor` over all ranks, in place, and return a handle.

    Leave the array alone until `synchronize(handle)` has returned. A higher `priority` goes first.
    """
    name = _operations.name_or_next(name)
    kind = _operations.reduction(average)
    return _operations.submit(kind, name, _in_place(tensor, name), priority)


def push_pull_async(
    tensor: ArrayLike,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    """As `byteps_push_pull`, but `synchronize(handle)` returns a new array."""
    name = _operations.name_or_next(name)
    array = np.asarray(tensor)
    code = _type_code(array, name)
    source = _plain(array)
    output = np.empty(source.shape, source.dtype)
    exchange = Exchange(_buffer(source, code), _buffer(output, code), lambda: output, code)
    return _operations.submit(_operations.reduction(average), name, exchange, priority)


def push_pull(
    tensor: ArrayLike,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: _Compressor = Compression.none,
) -> NDArray[Any]:
    """Return the average or the sum over all ranks of their `tensor` of this name."""
    name = _operations.require_name(name)
    compressed, context = compression.compress(np.asarray(tensor))
    handle = push_pull_async(compressed, average, name, version, priority)
    return compression.decompress(synchronize(handle), context)


def broadcast_parameters(
    params: Mapping[Any, NDArray[Any]] | Iterable[Any], root_rank: int, prefix: str = "Parameter."
) -> None:
    """Overwrite arrays with the root's: a dict, or a list of arrays or of (name, array)."""
    _operations.broadcast_named(params, root_rank, prefix, _in_place)
