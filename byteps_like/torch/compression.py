"""What a tensor becomes on the wire."""

from __future__ import annotations

from typing import Any

import torch

from .. import _calls
from .._compression import Codecs

__all__ = ["Compression", "Compressor"]

Compressor = _calls.AnyCompressor


class _Cast:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class Compression(Codecs):
    """`none` sends a tensor as it is. `fp16` and `bf16` round floats, on their device."""

    none = _calls.UNCHANGED
    fp16 = _Cast(torch.float16)
    bf16 = _Cast(torch.bfloat16)
