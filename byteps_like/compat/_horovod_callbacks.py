"""`horovod.keras.callbacks`: the Keras plugin's callbacks, with Horovod's arguments."""

from __future__ import annotations

import os
from typing import Any

from .._errors import UsageError
from ..keras import callbacks as ours
from ..keras._backends import keras
from ..keras.callbacks import MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """A `ModelCheckpoint` that keeps only the best model. Set its `filepath` before `fit()`.

    Args:
        monitor: The metric that decides which model is the best.
        verbose: With 1, each save is reported.
        save_weights_only: Whether to save only the weights.
        mode: "min", "max", or "auto" to go by the metric.
        save_freq: "epoch", or a number of batches.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        valid_path = "best.weights.h5" if save_weights_only else "best.keras"  # Keras needs one.
        super().__init__(valid_path, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        """Raise UsageError if `filepath` has not been set."""
        if self.filepath is None:
            raise UsageError("Set the filepath attribute of BestModelCheckpoint before fit().")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)


class BroadcastGlobalVariablesCallback(ours.BroadcastGlobalVariablesCallback):
    """The Keras plugin's callback of this name, with `local_variables` as its third argument."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Any = None, **options: Any
    ) -> None:
        super().__init__(root_rank, device, local_variables=local_variables, **options)


class LearningRateScheduleCallback(ours.LearningRateScheduleCallback):
    """The Keras plugin's callback of this name, with `initial_lr` as its first argument."""

    def __init__(self, initial_lr: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.initial_lr = initial_lr


class LearningRateWarmupCallback(ours.LearningRateWarmupCallback):
    """The Keras plugin's callback of this name, with `initial_lr` as its first argument."""

    def __init__(self, initial_lr: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.initial_lr = initial_lr
