"""What a tensor becomes on the wire."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import _calls
from .._compression import Codecs

__all__ = ["Compression", "Compressor"]

Compressor = _calls.AnyCompressor


class _Cast:
    def __init__(self, dtype: tf.DType) -> None:
        self._dtype = dtype

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression(Codecs):
    """`none` sends a tensor as it is. `fp16` and `bf16` round floats, on their device."""

    none = _calls.UNCHANGED
    fp16 = _Cast(tf.float16)
    bf16 = _Cast(tf.bfloat16)
