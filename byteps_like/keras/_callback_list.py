"""Puts this package's callbacks in the right order, wherever the script has listed them.

Importing this module patches Keras's CallbackList. Every fit() then also gets a `FitCheck`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..tensorflow._keras_internals import patch_callback_list
from ._fit_check import FitCheck


class OrderedCallback(tf.keras.callbacks.Callback):
    """A callback that works only at a certain point of the list, and so moves itself there."""

    def _reorder(self, callbacks: list[Any]) -> None:
        """Edit the list, which contains this callback. A second call must change nothing."""
        raise NotImplementedError


def _arrange(callbacks: list[Any], model: Any) -> None:
    for callback in list(callbacks):
        if isinstance(callback, OrderedCallback):
            callback._reorder(callbacks)
    # The check goes first, since another callback may change one rank's weights at the end.
    has_check = any(isinstance(callback, FitCheck) for callback in callbacks)
    if isinstance(model, tf.keras.Model) and not has_check:
        callbacks.insert(0, FitCheck())


patch_callback_list(_arrange)
