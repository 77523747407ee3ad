"""`horovod.torch`: the PyTorch plugin, with gradients of collectives scaled as Horovod's are."""

from __future__ import annotations

from typing import Any

from .. import torch as ours  # First, since it explains a missing framework.

# isort: split
import torch

from . import _horovod_names


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        ctx.factor = factor
        ctx.mark_dirty(tensor)  # So that the result is no view, and may be changed in place.
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient * ctx.factor, None


_apply: Any = _Scaled.apply


def _scale(tensor: torch.Tensor, factor: float) -> Any:
    return _apply(tensor, factor) if tensor.requires_grad else tensor


_names = _horovod_names.names_for(ours, _scale)
globals().update(_names)
__all__ = list(_names)
