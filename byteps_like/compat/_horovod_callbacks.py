"""Horovod's Keras callbacks, whose first argument is the learning rate."""

from __future__ import annotations

from typing import Any

from ..keras import callbacks as ours
from ..keras.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class LearningRateScheduleCallback(ours.LearningRateScheduleCallback):
    def __init__(self, initial_lr: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.initial_lr = initial_lr


class LearningRateWarmupCallback(ours.LearningRateWarmupCallback):
    def __init__(self, initial_lr: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.initial_lr = initial_lr
