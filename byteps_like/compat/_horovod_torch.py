"""horovod.torch. Where Horovod scales a gradient in its own way, so does this."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import torch as ours
from .._process_sets import global_process_set
from . import _horovod_common


def _scaling_gradients(function: Callable[..., Any], power: int) -> Callable[..., Any]:
    """Multiplies the gradient that goes back through it by this power of the number of ranks."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        factor = given.get("process_set", global_process_set).size() ** power
        scaled = [
            _scale(tensor, factor) if tensor.requires_grad else tensor
            for tensor in (result if isinstance(result, list) else [result])
        ]
        return scaled if isinstance(result, list) else scaled[0]

    return wrapper


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        ctx.factor = factor
        ctx.mark_dirty(tensor)  # So that the result is no view, and may be changed in place.
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient * ctx.factor, None


_scale: Any = _Scaled.apply
_POWERS = {
    "allgather": -1,
    "grouped_allgather": -1,
    "broadcast": -1,
    "reducescatter": 1,
    "grouped_reducescatter": 1,
}
_names = {
    name: getattr(module, name) for module in (ours, _horovod_common) for name in module.__all__
}
_names |= {name: _scaling_gradients(_names[name], power) for name, power in _POWERS.items()}
globals().update(_names)
__all__ = list(_names)
