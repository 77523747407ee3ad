"""Compressors, which make a tensor smaller while it is sent."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._compression.compressors import Codecs
from .._ops import calls

__all__ = ["Compression", "Compressor"]

Compressor = calls.AnyCompressor
"""The type of every `compression` argument: a member of `Compression`, or an object of your own.

Your own needs `compress(tensor)`, which returns the tensor to send and a context, and
`decompress(tensor, context)`, which returns the result.
"""


class _Cast(calls.Elementwise):
    def __init__(self, dtype: tf.DType) -> None:
        self._dtype = dtype

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, self._dtype), tensor.dtype

    def decompress(self, tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression(Codecs):
    """The choices for a `compression` argument. The inherited methods make lossy compressors.

    Attributes:
        none: Sends a tensor as it is.
        fp16: Rounds floats to float16, on their device.
        bf16: Rounds floats to bfloat16, on their device.
    """

    none = calls.UNCHANGED
    fp16 = _Cast(tf.float16)
    bf16 = _Cast(tf.bfloat16)
