"""Elastic training for fit()."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ..elastic import HostsUpdatedInterrupt, ObjectState, State, run
from ..tensorflow.elastic import TensorFlowKerasState

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(TensorFlowKerasState):
    """A built model's weights, its optimizer's state, and any other values."""


def _holding(state: State, name: str) -> Any:
    if not hasattr(state, name):
        raise UsageError(f"This callback counts in state.{name}. Make the state with {name}=0.")
    return state


class CommitStateCallback(tf.keras.callbacks.Callback):
    """Commits after so many batches, and after each epoch. Put it after the two that count."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not isinstance(batches_per_commit, int) or batches_per_commit < 1:
            raise UsageError(f"batches_per_commit must be at least 1, not {batches_per_commit!r}.")
        self.state, self.batches_per_commit = state, batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # As on a newcomer.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(tf.keras.callbacks.Callback):
    """Keeps in `state.batch` how many batches of the present epoch are done."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _holding(state, "batch")
        self._before = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._before + batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(tf.keras.callbacks.Callback):
    """Keeps in `state.epoch` how many epochs are done."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _holding(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
