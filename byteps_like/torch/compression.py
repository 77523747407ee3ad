"""What a tensor becomes on the wire."""

from __future__ import annotations

from typing import Any

import torch

from .. import _calls

__all__ = ["Compression", "Compressor"]

Compressor = _calls.Compressor[torch.Tensor]


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if self._dtype is None or not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class Compression:
    """`none` sends a tensor as it is. `fp16` rounds floating-point types to float16."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
