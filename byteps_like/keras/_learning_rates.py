"""Callbacks that set the learning rate as Goyal et al. do (Accurate, Large Minibatch SGD, 2017)."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._basics import size
from .._errors import UsageError
from ..tensorflow._keras_optimizer import innermost
from ._ops import evaluated


class LearningRateScheduleCallback(tf.keras.callbacks.Callback):
    """From `start_epoch` until before `end_epoch`, the rate is `initial_lr` times `multiplier`.

    That is a number or a function of the epoch. Without `staircase` it is asked before each batch,
    with a fractional epoch. `initial_lr` is by default the optimizer's rate when training begins.
    """

    def __init__(
        self,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        initial_lr: float | None = None,
    ) -> None:
        super().__init__()
        if not callable(multiplier) and not isinstance(multiplier, numbers.Real):
            raise UsageError(f"multiplier must be a number or a function, not {multiplier!r}.")
        self.multiplier = multiplier if callable(multiplier) else lambda _: multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction = momentum_correction
        self.steps_per_epoch, self.initial_lr = steps_per_epoch, initial_lr
        self._epoch = 0

    @property
    def _rate(self) -> float:
        return float(evaluated(tf.convert_to_tensor(self.model.optimizer.learning_rate)))

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model.optimizer.learning_rate, "assign"):
            raise UsageError(
                f"{type(self).__name__} cannot set the rate of an optimizer that has a schedule of "
                "its own. Give the optimizer a number."
            )
        if self.initial_lr is None:
            self.initial_lr = self._rate
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise UsageError(
                f"{type(self).__name__} needs steps_per_epoch, since the data has no known length."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self._epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate

    def _set_rate(self, multiplier: Any) -> None:
        before = self._rate
        evaluated(self.model.optimizer.learning_rate.assign(self.initial_lr * multiplier))
        if self.momentum_correction and before not in (0, after := self._rate):
            # The same as scaling `momentum` for one batch, which is a constant in the graph.
            for velocity in _velocities(self.model.optimizer):
                evaluated(velocity.assign(velocity * (after / before)))


def _velocities(optimizer: Any) -> list[Any]:
    """The state of the optimizers that add the rate into their momentum."""
    optimizer = innermost(optimizer)
    if not isinstance(optimizer, tf.keras.optimizers.SGD | tf.keras.optimizers.RMSprop):
        return []
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [velocity for velocity in found if velocity is not None]


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        initial_lr: float | None = None,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = min((epoch + 1 / self._steps) / warmup_epochs, 1)  # At this batch's end.
            return float(1 + done * (size() - 1)) / size()

        super().__init__(
            multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch, initial_lr
        )
        self.verbose, self._warmup_epochs = verbose, warmup_epochs

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if epoch < self._warmup_epochs <= epoch + 1:
            self._set_rate(1)  # With several steps in each execution, no hook sees the last batch.
            if self.verbose:
                print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate:g}.")
        super().on_epoch_end(epoch, logs)
