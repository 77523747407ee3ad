"""Callbacks for fit()."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from .._objects import allgather_object
from .._process_sets import ProcessSet, global_process_set
from ._broadcast import BroadcastGlobalVariablesCallback
from ._learning_rates import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


def _is_numeric(value: Any) -> bool:
    is_array = tf.is_tensor(value) or isinstance(value, np.ndarray)
    return isinstance(value, numbers.Real) or (is_array and np.asarray(value).dtype.kind in "fiu")


class MetricAverageCallback(tf.keras.callbacks.Callback):
    """At each epoch's end, averages each metric over the ranks that have it.

    It must come before the callbacks that act on metrics, such as EarlyStopping.
    """

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._process_set = process_set

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        own = {name: np.asarray(v, np.float64) for name, v in logs.items() if _is_numeric(v)}
        ranks = [one for one in allgather_object(own, "the metrics", self._process_set) if one]
        for name in dict.fromkeys(name for metrics in ranks for name in metrics):
            mean = np.mean([metrics[name] for metrics in ranks if name in metrics], axis=0)
            logs[name] = mean if mean.ndim else float(mean)
