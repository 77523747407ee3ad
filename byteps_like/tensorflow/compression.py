"""What a tensor becomes on the wire."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import _calls

__all__ = ["Compression", "Compressor"]

Compressor = _calls.Compressor[tf.Tensor]


class _Cast:
    def __init__(self, dtype: tf.DType | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if self._dtype is None or not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression:
    """`none` sends a tensor as it is. `fp16` rounds floating-point types to float16."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(tf.float16)
