"""Batch normalisation by the statistics of all ranks' batches."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from .._errors import UsageError
from .._process_sets import ProcessSet, global_process_set
from ._autograd import tensors


class SyncBatchNorm(_BatchNorm):
    """As BatchNorm1d, 2d or 3d on the whole batch. The shards may differ in size, or be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
        **placement: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **placement)
        self.process_set = process_set

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"SyncBatchNorm needs a batch with {self.num_features} channels in dimension 1, "
                f"not one of shape {tuple(input.shape)}."
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        ranks = self.process_set
        if not self.training or ranks.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        exact = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(exact, ranks)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1), count > 0)
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        shift, scale = (
            x.to(exact.dtype).view(-1, *[1] * (input.dim() - 2)) for x in (shift, scale)
        )
        return torch.addcmul(shift, exact, scale).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: torch.Tensor, variance: torch.Tensor, seen: torch.Tensor) -> None:
        batches: Any = self.num_batches_tracked
        batches.add_(1)
        weight = 1 / int(batches) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.lerp_(torch.where(seen, value.to(running.dtype), running), weight)


def _statistics(batch: torch.Tensor, ranks: ProcessSet) -> tuple[torch.Tensor, ...]:
    """Means and variances are merged, since sums of squares lose their digits to a large mean."""
    dimensions = [0, *range(2, batch.dim())]
    if batch.numel():
        variance, mean = torch.var_mean(batch, dimensions, correction=0)
    else:  # Zeros that still take this rank through the backward pass.
        variance = mean = batch.sum(dimensions)
    count = torch.full_like(mean, batch.numel() // batch.shape[1], dtype=torch.float64)
    own = torch.stack([count, mean.double(), variance.double()])
    counts, means, variances = tensors.allgather(own[None], "SyncBatchNorm", ranks).unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    weights = counts / total.clamp(min=1)
    mean = (weights * means).sum(0)
    return total, mean, (weights * (variances + (means - mean).square())).sum(0)
