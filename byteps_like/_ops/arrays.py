"""The collectives for NumPy arrays.

All plugins but PyTorch's use them too, on arrays that view or copy their own tensors' memory.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError
from .._native import core
from .calls import AnyCompressor, with_compression
from .codecs import BFLOAT16
from .collectives import Collectives
from .operations import Call, Exchange, Kind, start_named

# DLPack's type code for each of NumPy's kinds of number.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_WRITABLE = 0x200  # PyBUF_WRITE
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def array_at(address: int | None, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
    """Return an array that views the memory at `address`, which the caller must keep alive."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not address or not size:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _view_of(address, size, _WRITABLE))


def _type_code(array: NDArray[Any], name: str) -> int:
    code = _TYPE_CODES.get(array.dtype.kind)
    if code is None and array.dtype.name != "bfloat16":
        raise UsageError(f'"{name}" has type {array.dtype}, which is not a type of numbers.')
    return BFLOAT16 if code is None else code


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array if it is contiguous and in this machine's byte order, else such a copy."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _buffer(array: NDArray[Any], code: int) -> NDArray[Any]:
    """Return the array in a type that the buffer protocol knows, which bfloat16 is not."""
    return array.view(np.uint16) if code == BFLOAT16 else array


class Arrays(Collectives[Any]):
    """Gives the framework-neutral collectives what they need to know of NumPy's arrays."""

    def accept(self, tensor: Any, name: str) -> NDArray[Any]:
        return np.asarray(tensor)

    def concatenate(self, vectors: Sequence[Any]) -> NDArray[Any]:
        return np.concatenate(vectors)

    def lengths(self, rows: list[int]) -> NDArray[Any]:
        return np.array(rows, np.int64)

    def in_place(self, tensor: Any, name: str) -> Exchange:
        if not isinstance(tensor, np.ndarray):
            raise UsageError(f'"{name}" must be an array, not {type(tensor).__name__}.')
        if not tensor.flags.writeable:
            raise UsageError(f'"{name}" is read-only, so it cannot take its result in place.')
        code = _type_code(tensor, name)
        contiguous = _plain(tensor)

        def result(_: core.Pending) -> NDArray[Any]:
            if contiguous is not tensor:
                tensor[...] = contiguous
            return tensor

        return Exchange(_buffer(contiguous, code), None, result, code)

    def out_of_place(self, tensor: Any, name: str) -> Exchange:
        source = _plain(np.asarray(tensor))
        return self.into(source, np.empty(source.shape, source.dtype), name)

    def into(self, source: NDArray[Any], output: NDArray[Any], name: str) -> Exchange:
        """Like `out_of_place`, with a given output. Both must be contiguous and in native order."""
        code = _type_code(source, name)
        return Exchange(_buffer(source, code), _buffer(output, code), lambda _: output, code)

    def reshaped(self, tensor: Any, name: str) -> Exchange:
        array = np.asarray(tensor)
        code, source = _type_code(array, name), _plain(array)

        def result(done: core.Pending) -> NDArray[Any]:
            memory: Any = done.take_memory()
            return np.ndarray((sum(done.received), *source.shape[1:]), source.dtype, memory)

        return Exchange(_buffer(source, code), None, result, code)

    def rows(self, ids: Any, values: Any, name: str) -> Exchange:
        """Wrap some rows of a table. The result is a pair of the merged rows' ids and values."""
        ids, source = np.asarray(ids), _plain(np.asarray(values))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise UsageError(f'The row ids of "{name}" must be a list of whole numbers.')
        code = _type_code(source, name)

        def result(done: core.Pending) -> tuple[NDArray[Any], NDArray[Any]]:
            memory: Any = done.take_rows()
            merged = np.ndarray(len(memoryview(memory[0])) // 8, np.int64, memory[0])
            return merged, np.ndarray((len(merged), *source.shape[1:]), source.dtype, memory[1])

        row_ids = np.ascontiguousarray(ids, np.int64)
        return Exchange(_buffer(source, code), result=result, type_code=code, row_ids=row_ids)

    def merge_rows(
        self, call: Call, name: str | None, ids: Any, values: Any, compression: AnyCompressor
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Sum or average the ranks' rows of a table. Return the merged rows' ids and values."""
        call, compressor = with_compression(call._replace(kind=Kind.ROWS), compression)
        packed, context = compressor.compress(np.asarray(values))
        operation, _ = start_named(call, name, lambda name: {name: self.rows(ids, packed, name)})
        merged, rows = operation.wait_or_cancel()[0]
        return merged, compressor.decompress(rows, context)


arrays = Arrays()
