"""What every fit() does for a distributed model, whichever callbacks it has."""

from __future__ import annotations

import array
from collections import Counter
from typing import Any

from .._job.process_sets import ProcessSet
from .._job.state import job
from .._keras import _internals
from .._keras.models import weights_of, wrapped_optimizers_of
from .._keras.variables import notes_of
from .._ops.operations import Call, Exchange, Kind, start
from .._training.step_counts import StepCounts
from . import _checkpoints
from ._backends import backend, keras

_HOW_TO_AGREE = (
    "fit() needs BroadcastGlobalVariablesCallback(0). After that, every rank must change its "
    "weights and its learning rate alike."
)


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
    return job.component(StepCounts).by_counter


class Progress:
    """Tells which weights the ranks have trained together since this object was made."""

    def __init__(self, model: Any) -> None:
        self._model, self._before = model, _step_counts().copy()

    def trained_together(self) -> list[tuple[ProcessSet, list[Any]]]:
        if _step_counts() == self._before:  # Leave a model that is not distributed alone.
            return []
        found: dict[str, tuple[ProcessSet, list[Any]]] = {}
        for weight in weights_of(self._model, backend.unlisted_variables):
            if (last_check := notes_of(weight).last_check) is not None:
                counter, ranks = last_check
                if _step_counts()[counter] != self._before[counter]:
                    found.setdefault(repr(ranks), (ranks, []))[1].append(weight)
        return [found[key] for key in sorted(found)]


class FitCheck(keras.callbacks.Callback):
    """Sees to it that the step exchanges, that each file has one writer, and that ranks end alike.

    Args:
        callbacks: All callbacks of this fit().
        ranks: The ranks that train together, in case no wrapped optimizer tells.
    """

    def __init__(self, callbacks: list[Any], ranks: ProcessSet | None) -> None:
        super().__init__()
        self._callbacks, self._ranks = callbacks, ranks
        _internals.accept_tensor_logs(self)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        self._progress = Progress(model)
        wrapped = [step for _, step in wrapped_optimizers_of(model)]
        is_stale = not all(step.is_used for step in wrapped)  # Traced before the wrapping.
        if wrapped:
            is_stale |= backend.synchronize_batch_norms(model, wrapped[0].ranks)
        if is_stale:
            backend.trace_again(model)
        for step in wrapped:
            step.local.mark()
        ranks = wrapped[0].ranks if wrapped else self._ranks
        self._sharing = _checkpoints.choose_writers(self._callbacks, model, ranks)

    def on_train_end(self, logs: Any = None) -> None:
        """Compare the ranks, since the steps do so only now and then, and before their update."""
        # After this, all have read the backup that the writer deletes, and may read its checkpoint.
        if self._sharing and not _all_have_ended(self._sharing.ranks):
            self._sharing.check_can_end_early()
        for ranks, weights in self._progress.trained_together():
            rates = [
                backend.learning_rate(optimizer)
                for optimizer, step in wrapped_optimizers_of(self.model)
                if step.compares_ranks and repr(step.ranks) == repr(ranks)
            ]
            if _all_have_ended(ranks):
                backend.compare(weights, rates, ranks, "the weights after fit()", _HOW_TO_AGREE)
