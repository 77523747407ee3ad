"""What a tensor becomes on the wire."""

from __future__ import annotations

from typing import Any

import torch

from .._compression.compressors import Codecs
from .._ops import calls

__all__ = ["Compression", "Compressor"]

Compressor = calls.AnyCompressor
"""The type of a `compression` argument: one of ours, or any object with these two methods.

`compress(tensor)` returns the tensor to send and a context. `decompress(tensor, context)` returns
the result.
"""


class _Cast(calls.Elementwise):
    """Sends floating-point tensors in another type, and converts the result back."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the tensor to send, and the type that `decompress` restores."""
        if not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        """Return the result in the type that `compress` has given as `ctx`."""
        return tensor if ctx is None else tensor.to(ctx)


class Compression(Codecs):
    """The compressors, for the `compression` argument of an optimizer or an operation.

    The attributes below are ready to use. The methods make lossy compressors, which send much less.

    ```python
    optimizer = bps.DistributedOptimizer(optimizer, compression=bps.Compression.fp16)
    ```

    Attributes:
        none: Sends a tensor as it is.
        fp16: Rounds floating-point tensors to float16, on their own device.
        bf16: Rounds floating-point tensors to bfloat16, on their own device.
    """

    none = calls.UNCHANGED
    fp16 = _Cast(torch.float16)
    bf16 = _Cast(torch.bfloat16)
