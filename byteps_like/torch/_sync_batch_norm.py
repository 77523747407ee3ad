"""Batch normalisation by the statistics of all ranks' batches."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set
from ._internals import BatchNormBase
from ._transfer.collectives import collectives


class SyncBatchNorm(BatchNormBase):
    """Batch normalisation by the mean and variance of all ranks' batches together.

    It replaces `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`, and works on CPUs too. The ranks'
    batches may differ in size, or be empty. In training mode every rank must run it, forwards and
    backwards. In evaluation mode it exchanges nothing.

    Args:
        num_features: The number of channels, which are dimension 1 of the input.
        eps: Added to the variance, to keep it from zero.
        momentum: The weight of each batch in the running statistics. None gives all batches the
            same weight.
        affine: Whether it learns a scale and a shift for each channel.
        track_running_stats: Whether it keeps running statistics for evaluation.
        process_set: The ranks whose batches count.
        **placement: `device` and `dtype`, as for PyTorch's own layers.
    """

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

    def _check_batch(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"SyncBatchNorm needs a batch with {self.num_features} channels in dimension 1, "
                f"not one of shape {tuple(input.shape)}."
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalise this rank's batch.

        Args:
            input: A tensor of the shape (samples, `num_features`, ...).

        Returns:
            A tensor of the same shape and type.

        Raises:
            UsageError: Dimension 1 is missing, or is not `num_features` long.
        """
        ranks = self.process_set
        if not self.training or ranks.size() == 1:
            return super().forward(input)
        self._check_batch(input)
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
        """Update the running statistics, unless no rank has `seen` a sample."""
        batches: Any = self.num_batches_tracked
        batches.add_(1)
        weight = 1 / int(batches) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.lerp_(torch.where(seen, value.to(running.dtype), running), weight)


def _statistics(batch: torch.Tensor, ranks: ProcessSet) -> tuple[torch.Tensor, ...]:
    """The count, mean and variance of each channel, over all ranks.

    The ranks merge means and variances, since sums of squares lose their digits to a large mean.
    """
    dimensions = [0, *range(2, batch.dim())]
    if batch.numel():
        variance, mean = torch.var_mean(batch, dimensions, correction=0)
    else:  # Zeros that still take this rank through the backward pass.
        variance = mean = batch.sum(dimensions)
    count = torch.full_like(mean, batch.numel() // batch.shape[1], dtype=torch.float64)
    own = torch.stack([count, mean.double(), variance.double()])
    counts, means, variances = collectives.allgather(own[None], "SyncBatchNorm", ranks).unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    weights = counts / total.clamp(min=1)
    mean = (weights * means).sum(0)
    return total, mean, (weights * (variances + (means - mean).square())).sum(0)
