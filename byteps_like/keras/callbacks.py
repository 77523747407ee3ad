"""Callbacks for a distributed `fit()`: the first broadcast, metrics, and learning rates."""

from ._broadcast import BroadcastGlobalVariablesCallback
from ._learning_rates import LearningRateScheduleCallback, LearningRateWarmupCallback
from ._metrics import MetricAverageCallback

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
