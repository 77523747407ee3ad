"""Puts this package's callbacks in the right order, wherever the script has listed them.

Importing this module patches Keras's CallbackList. Every fit() then also gets a `FitCheck`.
"""

from __future__ import annotations

from typing import Any

from .._job.process_sets import ProcessSet
from .._keras._internals import patch_callback_list
from ._backends import backend, keras
from ._fit_check import FitCheck


class OrderedCallback(keras.callbacks.Callback):
    """A callback that works only at a certain point of the list, and so moves itself there."""

    def _reorder(self, callbacks: list[Any]) -> None:
        """Edit the list, which contains this callback. A second call must change nothing."""
        raise NotImplementedError

    def _ranks_with_one_model(self) -> ProcessSet | None:
        """The ranks that are meant to train one model, if this callback tells that."""
        return None


def _arrange(callbacks: list[Any], model: Any) -> None:
    for callback in list(callbacks):
        if isinstance(callback, OrderedCallback):
            callback._reorder(callbacks)
    # The check goes first, since another callback may change one rank's weights at the end.
    has_check = any(isinstance(callback, FitCheck) for callback in callbacks)
    if isinstance(model, keras.Model) and not has_check:
        ours = (one for one in callbacks if isinstance(one, OrderedCallback))
        ranks = next(filter(None, (callback._ranks_with_one_model() for callback in ours)), None)
        callbacks.insert(0, FitCheck(callbacks, ranks))
        backend.before_fit(model)


patch_callback_list(_arrange)
