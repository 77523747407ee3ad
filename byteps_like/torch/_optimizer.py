"""DistributedOptimizer: any optimizer, stepping on gradients averaged over all ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._errors import UsageError
from ._gradients import GradientExchange, name_parameters
from .compression import Compression, Compressor


class _Distributed(torch.optim.Optimizer):
    """Goes before the user's optimizer class in the bases of a new class."""

    _exchange: GradientExchange
    _skipping = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Send each gradient after this many backward passes have added to it."""
        self._exchange.set_passes_per_step(passes)

    def synchronize(self) -> None:
        """Wait until the gradients are averaged, so that they can be read or clipped."""
        self._exchange.watch(self.param_groups)
        self._exchange.finish()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` does not synchronize. Without it, no gradient is sent twice either."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._opt_called = True
        if closure is not None:
            options["closure"] = functools.partial(self._evaluate, closure)
        elif not self._skipping:
            self.synchronize()
        result = super().step(**options)
        self._exchange.begin_step()
        return result

    # Without these marks PyTorch would run the step hooks twice, and a learning-rate scheduler
    # that was made before the wrapping would warn that step() has been replaced.
    step.hooked = step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if not self._skipping:
            self.synchronize()
        # An optimizer may steer by the loss, as L-BFGS does, and all ranks must steer alike.
        return self._exchange.average_loss(loss)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step() asks this first. Its changes to gradients leave no other trace."""
        self._exchange.check_settled()
        name = "_step_supports_amp_scaling"
        return bool(vars(self).get(name, getattr(super(), name, False)))

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._exchange.discard()
        super().zero_grad(*arguments, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._exchange.watch(self.param_groups)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is the plain optimizer, which opens without this package."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
) -> Any:
    """Make `optimizer` step on gradients that are averaged over all ranks, and return it.

    Each gradient leaves as soon as `backward_passes_per_step` passes have added to it, while the
    rest of the pass still runs. Call `synchronize()` before you read or change the gradients.
    `named_parameters` gives the names that errors show.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a PyTorch optimizer, not {type(optimizer).__name__}.")
    if isinstance(optimizer, _Distributed):
        raise UsageError("This optimizer is a DistributedOptimizer already.")
    exchange = GradientExchange(name_parameters(named_parameters or ()), compression)
    exchange.set_passes_per_step(backward_passes_per_step)
    exchange.watch(optimizer.param_groups)
    # The same object, so that a scheduler or a scaler that already holds it stays right.
    optimizer.__class__ = type(type(optimizer).__name__, (_Distributed, type(optimizer)), {})
    vars(optimizer).pop("step", None)  # A scheduler's wrapper around the plain step().
    vars(optimizer)["_exchange"] = exchange
    return optimizer
