"""Gives every rank the root's model and optimizer before fit() takes its first gradient."""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any

import tensorflow as tf

from .._objects import broadcast_object
from .._process_sets import ProcessSet, global_process_set
from ..tensorflow import broadcast_variables


def _state_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


class BroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):
    """Broadcasts the weights and the optimizers' state, in the first fit() that it is given to."""

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__()
        self.root_rank, self._process_set = root_rank, process_set
        self.broadcast_done = False
        self._sent: set[int] = set()

    def on_train_begin(self, logs: Any = None) -> None:
        if self.broadcast_done:
            return
        if self.model.built:
            self._broadcast_all()
        else:
            self._train_function = self.model.train_function
            self.model.train_function = self._build_and_train

    def _build_and_train(self, batches: Any) -> Any:
        """Only a batch can tell a model without an input shape what weights to make."""
        self.model.train_function = self._train_function
        first = next(batches)
        with suppress(NotImplementedError):  # It has a train_step(), but no call().
            self.model(tf.keras.utils.unpack_x_y_sample_weight(first)[0])
        self._broadcast_all()
        return self._train_function(itertools.chain([first], batches))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:  # For what the first step has made.
            self._broadcast_new()
            self.broadcast_done = True

    def _broadcast_all(self) -> None:
        optimizer = self.model.optimizer
        is_built = getattr(optimizer, "built", False)
        # The root alone may have read a checkpoint.
        if broadcast_object(is_built, self.root_rank, "built", self._process_set) and not is_built:
            optimizer.build(self.model.trainable_variables)
        self._broadcast_new()

    def _broadcast_new(self) -> None:
        """Not the seeds of dropout, which must differ between the ranks, and not the metrics."""
        variables = list(self.model.weights)
        for _, attribute in sorted(vars(self.model).items()):
            if hasattr(attribute, "apply_gradients"):
                variables += _state_of(attribute)
        new = list({id(one): one for one in variables if id(one) not in self._sent}.values())
        broadcast_variables(new, self.root_rank, process_set=self._process_set)
        self._sent.update(map(id, new))
