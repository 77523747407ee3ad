"""What every fit() does for a distributed model, whichever callbacks it has."""

from __future__ import annotations

import array
from collections import Counter
from typing import Any

import tensorflow as tf

from .._job.process_sets import ProcessSet
from .._job.state import job
from .._ops.operations import Call, Exchange, Kind, start
from ..tensorflow import _drift_check, _keras_internals, _sync_batch_norm
from ..tensorflow._training import learning_rate
from ..tensorflow._variables import notes_of
from ._models import trace_again, weights_of, wrapped_optimizers_of
from ._ops import evaluated


def _all_have_ended(ranks: ProcessSet) -> bool:
    """Whether all ranks have ended their fit(). This does not wait for a rank that trains on.

    Such a rank needs this one to call join(), or to exit.
    """
    barrier = start(Call(Kind.ALLREDUCE, ranks), {"the end of fit()": Exchange(array.array("i"))})
    if not barrier.pendings[0].wait_unless_deadlocked() and barrier.withdraw():
        return False
    barrier.wait()
    return True


def _step_counts() -> Counter[int]:
    return job.component(_drift_check.StepCounts).by_counter


class Progress:
    """Tells which weights the ranks have trained together since this object was made."""

    def __init__(self, model: Any) -> None:
        self._model, self._before = model, _step_counts().copy()

    def trained_together(self) -> list[tuple[ProcessSet, list[Any]]]:
        if _step_counts() == self._before:  # Leave a model that is not distributed alone.
            return []
        found: dict[str, tuple[ProcessSet, list[Any]]] = {}
        for weight in weights_of(self._model):
            if (last_check := notes_of(weight).last_check) is not None:
                counter, ranks = last_check
                if _step_counts()[counter] != self._before[counter]:
                    found.setdefault(repr(ranks), (ranks, []))[1].append(weight)
        return [found[key] for key in sorted(found)]


class FitCheck(tf.keras.callbacks.Callback):
    """Makes sure that the step's graph exchanges, and that the ranks end with one model."""

    def __init__(self) -> None:
        super().__init__()
        _keras_internals.accept_tensor_logs(self)

    def on_train_begin(self, logs: Any = None) -> None:
        self._progress = Progress(self.model)
        wrapped = [step for _, step in wrapped_optimizers_of(self.model)]
        is_stale = not all(step.is_used for step in wrapped)  # Traced before the wrapping.
        if wrapped:
            is_stale |= _sync_batch_norm.synchronize(
                self.model, wrapped[0].averager.call.process_set
            )
        if is_stale:
            trace_again(self.model)

    def on_train_end(self, logs: Any = None) -> None:
        """Compare the ranks, since the steps do so only now and then, and before their update."""
        for ranks, weights in self._progress.trained_together():
            rates = [
                learning_rate(optimizer)
                for optimizer, step in wrapped_optimizers_of(self.model)
                if step.drift_check and repr(step.averager.call.process_set) == repr(ranks)
            ]
            if _all_have_ended(ranks):
                _drift_check.compare_now(
                    weights, rates, ranks, "the weights after fit()", evaluated
                )
