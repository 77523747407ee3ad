"""Gives every rank the root's model and optimizer before fit() takes its first gradient."""

from __future__ import annotations

import itertools
import weakref
from contextlib import suppress
from typing import Any

import tensorflow as tf

from .. import _resizing
from .._objects import allgather_object, broadcast_object
from .._process_sets import ProcessSet, global_process_set
from ..tensorflow import _sync_batch_norm, broadcast_variables
from ..tensorflow._variables import state_of
from ._ops import evaluated


class BroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):
    """Broadcasts the weights and the optimizers' state, in the first fit() that it is given to.

    It does so again after the job's ranks have changed, as a newcomer's does.
    """

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__()
        self.root_rank, self._process_set = root_rank, process_set
        self.broadcast_done = False
        self._sent: set[int] = set()
        _callbacks.add(self)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if not self.broadcast_done:
            model.train_function = None  # It may have been traced before the optimizer was wrapped.
            _sync_batch_norm.synchronize(model, self._process_set)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.broadcast_done:
            return
        ranks, optimizer = self._process_set, self.model.optimizer
        is_built = getattr(optimizer, "built", False)
        # The root alone may have read a checkpoint.
        needs_state = broadcast_object(is_built, self.root_rank, "built", ranks) and not is_built
        is_whole = all(layer.built for layer in self.model._flatten_layers())
        if needs_state and is_whole:
            optimizer.build(self.model.trainable_variables)
        counts = allgather_object(is_whole and len(self._new_variables()), "variables", ranks)
        if (all(counts) and len(set(counts)) == 1) or not hasattr(tf.keras, "ops"):
            self._broadcast_new()
        else:
            self._train_function = self.model.train_function
            self.model.train_function = self._build_and_train

    def _build_and_train(self, batches: Any) -> Any:
        """Tracing a step makes its weights and its optimizers' state, and changes none."""
        self.model.train_function = self._train_function
        first = next(batches)
        with suppress(Exception):  # It may work only eagerly. Else the step itself raises this.
            tf.function(self.model.train_step).get_concrete_function(first)
        self._broadcast_new()
        return self._train_function(itertools.chain([first], batches))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:  # For what the first step has made.
            self._broadcast_new()
            self.broadcast_done = True

    def _new_variables(self) -> list[Any]:
        """Not the seeds of dropout, which must differ between the ranks, and not the metrics."""
        variables = list(self.model.weights)
        for _, attribute in sorted(vars(self.model).items()):
            if hasattr(attribute, "apply_gradients"):
                variables += state_of(attribute)
        return list({id(one): one for one in variables if id(one) not in self._sent}.values())

    def _broadcast_new(self) -> None:
        new = self._new_variables()
        evaluated(broadcast_variables(new, self.root_rank, process_set=self._process_set))
        self._sent.update(map(id, new))


_callbacks: weakref.WeakSet[BroadcastGlobalVariablesCallback] = weakref.WeakSet()


def _rearm_all() -> None:
    for callback in _callbacks:
        callback.broadcast_done = False
        callback._sent.clear()


_resizing.after_resizing.append(_rearm_all)
