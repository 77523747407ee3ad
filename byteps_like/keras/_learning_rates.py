"""Callbacks that set the learning rate as Goyal et al. do (Accurate, Large Minibatch SGD, 2017)."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import UsageError
from .._job.basics import size
from .._keras._internals import momentums_of
from .._keras.variables import innermost
from .._log import logger
from ._backends import backend, keras


class _BaseRate(NamedTuple):
    """The optimizer's rate when a fit() began."""

    rate: float
    may_be_scheduled: bool  # The optimizer had stepped, so a schedule may have changed the rate.


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr` times a multiplier, over a range of epochs.

    It logs the rate as `lr`. Several of these make a schedule in steps:

        LearningRateScheduleCallback(0.1, start_epoch=30, end_epoch=60)
        LearningRateScheduleCallback(0.01, start_epoch=60)

    Args:
        multiplier: A number, or a function that takes the epoch and returns one.
        start_epoch: The first epoch in which the rate is set.
        end_epoch: The first epoch in which it is no longer set. None means never.
        staircase: If true, the rate is set at the start of each epoch. If false, it is set before
            each batch, and the function gets a fractional epoch.
        momentum_correction: Whether to scale the velocity of SGD or RMSprop along with the rate.
        steps_per_epoch: Needed without `staircase`, if the data has no known length.
        initial_lr: By default the optimizer's rate when training begins. An optimizer that was
            loaded to resume at a later epoch has lost that rate, so then this is needed.

    Raises:
        UsageError: `multiplier` is neither a number nor a function. `fit()` raises it if the
            optimizer has a schedule of its own, or if a needed argument is missing.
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
        self._optimizer, self._base = None, _BaseRate(0.0, False)  # Of the last fit().
        self._before_restoring: tuple[int, float] | None = None

    @property
    def _rate(self) -> float:
        return float(backend.to_numpy(self.model.optimizer.learning_rate))

    @property
    def _iterations(self) -> int:
        return int(backend.to_numpy(self.model.optimizer.iterations))

    def set_model(self, model: Any) -> None:
        """Note the rate before any callback can restore the optimizer. Keras calls this."""
        super().set_model(model)
        rate = getattr(getattr(model, "optimizer", None), "learning_rate", None)
        self._before_restoring = (self._iterations, self._rate) if hasattr(rate, "assign") else None

    def _find_base(self) -> _BaseRate:
        iterations, rate = self._iterations, self._rate
        if self._before_restoring is not None and self._before_restoring[0] != iterations:
            iterations, rate = self._before_restoring
        return _BaseRate(rate, iterations > 0)

    def on_train_begin(self, logs: Any = None) -> None:
        """Find the rate to multiply. Keras calls this."""
        if not hasattr(self.model.optimizer.learning_rate, "assign"):
            raise UsageError(
                f"{type(self).__name__} cannot set the rate of an optimizer that has a schedule of "
                "its own. Give the optimizer a number."
            )
        if self.model.optimizer is not self._optimizer:
            self._optimizer, self._base = self.model.optimizer, self._find_base()
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise UsageError(
                f"{type(self).__name__} needs steps_per_epoch, since the data has no known length."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Note the epoch. Keras calls this."""
        self._epoch = epoch
        if epoch == 0:  # The schedule starts here, so the rate is the one to multiply.
            self._base = self._base._replace(may_be_scheduled=False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Set the rate if that is due. Keras calls this."""
        epoch = self._epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Add the rate to the logs as `lr`. Keras calls this."""
        if logs is not None:
            logs["lr"] = self._rate

    def _set_rate(self, multiplier: Any) -> None:
        if self.initial_lr is None and self._base.may_be_scheduled:
            raise UsageError(
                f"{type(self).__name__} needs initial_lr, since this fit() resumes with an "
                f"optimizer whose rate of {self._base.rate:g} may be a scheduled one. Give it the "
                "rate of the first epoch, before any multiplier."
            )
        base, before = self._base.rate if self.initial_lr is None else self.initial_lr, self._rate
        backend.evaluated(self.model.optimizer.learning_rate.assign(base * multiplier))
        if self.momentum_correction and before not in (0, after := self._rate):
            # This equals scaling `momentum` for one batch, but that is a constant in the graph.
            for velocity in _velocities(self.model.optimizer):
                backend.evaluated(velocity.assign(velocity * (after / before)))


def _velocities(optimizer: Any) -> list[Any]:
    """The state of the optimizers that add the rate into their momentum."""
    optimizer = innermost(optimizer)
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [velocity for velocity in momentums_of(optimizer) if velocity is not None]


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Increases the learning rate with each batch, from `initial_lr / size()` to `initial_lr`.

    Args:
        warmup_epochs: How many epochs that takes.
        momentum_correction: Whether to scale the velocity of SGD or RMSprop along with the rate.
        steps_per_epoch: Needed if the data has no known length.
        verbose: If not 0, the end of the warm-up is reported through the logger `byteps_like`.
        initial_lr: The rate to reach. By default it is the optimizer's rate when training begins.
    """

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
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
            initial_lr=initial_lr,
        )
        self.verbose, self._warmup_epochs = verbose, warmup_epochs

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Set the full rate after the last epoch of the warm-up. Keras calls this."""
        if epoch < self._warmup_epochs <= epoch + 1:
            self._set_rate(1)  # With several steps in each execution, no hook sees the last batch.
            if self.verbose:
                # The script has asked for this line, so it must pass the logger's default level.
                logger.warning(
                    "Epoch %d: the learning rate has warmed up to %g.", epoch + 1, self._rate
                )
        super().on_epoch_end(epoch, logs)
