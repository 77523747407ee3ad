"""Sums and averages of tensors over all ranks.

Ranks match tensors by `name`, in any order and from any thread. A higher `priority` goes first.
`version` has no effect. Leave a tensor alone until its handle has been synchronized.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _operations
from .._basics import init, local_rank, local_size, rank, shutdown, size
from .._operations import declare, poll, synchronize
from . import _tensors
from .compression import Compression, Compressor

__all__ = [
    "byteps_push_pull",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]


def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    """Start to average or sum `tensor` in place, and return a handle."""
    name = _operations.name_or_next(name)
    exchange = _tensors.in_place(tensor, name)
    return _operations.submit(_operations.reduction(average), name, exchange, priority)


byteps_push_pull = push_pull_async_inplace


def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    """Start to average or sum `tensor`. `synchronize(handle)` returns a new tensor."""
    name = _operations.name_or_next(name)
    exchange = _tensors.out_of_place(tensor, name)
    return _operations.submit(_operations.reduction(average), name, exchange, priority)


def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> torch.Tensor:
    """Average or sum `tensor` in place, and return it."""
    synchronize(push_pull_async_inplace(tensor, average, name, version, priority))
    return tensor


class _PushPull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, average: bool, name: str, priority: int) -> Any:
        ctx.arguments = average, f"{name}.grad", priority
        return synchronize(push_pull_async(tensor, average, name, priority=priority))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _differentiable(gradient, *ctx.arguments), None, None, None


_differentiable: Callable[..., torch.Tensor] = _PushPull.apply


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Compressor = Compression.none,
) -> torch.Tensor:
    """Return the average or the sum over all ranks as a new tensor. It is differentiable."""
    name = _operations.require_name(name)
    _tensors.check(tensor, name)
    compressed, context = compression.compress(tensor)
    if compressed.requires_grad:
        result = _differentiable(compressed, average, name, priority)
    else:
        result = synchronize(push_pull_async(compressed, average, name, version, priority))
    return compression.decompress(result, context)
