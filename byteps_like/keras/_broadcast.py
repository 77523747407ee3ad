"""Gives every rank the root's model and optimizer before fit() takes its first gradient."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._errors import MismatchError
from .._job.process_sets import ProcessSet, global_process_set
from .._keras import _internals
from .._keras._internals import all_layers
from .._keras.local_variables import LocalVariables
from .._keras.models import shared_state_of, weights_of, wrapped_optimizers_of
from .._keras.variables import identity_of, is_variable, notes_of
from .._ops.calls import trains_alone
from .._ops.objects import allgather_object, broadcast_object
from .._training import asynchronous
from ._backends import backend, keras
from ._callback_list import OrderedCallback
from ._fit_check import Progress
from ._learning_rates import LearningRateScheduleCallback

_MADE_TOO_LATE = "The first step made them, after the broadcast. Call the model once before fit()."
_TRAINS_ALONE = (
    "Nothing averages this model's gradients. Compile it with a DistributedOptimizer, and load it "
    "with this package's load_model, since Keras's own gives a plain optimizer. For a plain one "
    "that is meant, give BroadcastGlobalVariablesCallback ranks_may_differ=True."
)


class _RankStart(NamedTuple):
    """What the ranks tell each other before the broadcast."""

    epoch: int
    variables: int | None  # How many there are, or None if some have yet to be made.
    is_optimizer_built: bool
    vocabularies: list[int]  # Their checksums.


def _vocabularies_of(model: Any) -> list[int]:
    """Checksums of what adapt() has stored in the layers outside of their variables."""
    found = []
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
            found.append([str(word) for word in layer.get_vocabulary()])
        elif isinstance(layer, keras.layers.Discretization):
            found.append([str(float(bound)) for bound in layer.bin_boundaries or ()])
    return [zlib.crc32(repr(words).encode(errors="replace")) for words in found]


class BroadcastGlobalVariablesCallback(OrderedCallback):
    """Gives every rank the root's weights and optimizer state at the start of each `fit()`.

    The broadcast comes after all other callbacks and just before the first gradient, wherever this
    callback stands in the list. So the root alone may read a checkpoint, in a callback too.
    Metrics, the seeds of dropout and local variables stay each rank's own.

    `fit()` raises `MismatchError` if the ranks begin at different epochs, or differ in a vocabulary
    or in the number of variables. It also does so if nothing averages the model's gradients and the
    ranks' weights drift apart.

    Args:
        root_rank: The rank whose values count, by its number in the whole job.
        device: Has no effect.
        process_set: The ranks that take part.
        local_variables: A variable or a list of them to leave out. Variables that are registered as
            local with an optimizer are left out too.
        ranks_may_differ: Lets ranks with a plain optimizer train alone from the same start.

    Attributes:
        broadcast_done: Whether this `fit()` has had its broadcast.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        process_set: ProcessSet = global_process_set,
        *,
        local_variables: Any = None,
        ranks_may_differ: bool = False,
    ) -> None:
        super().__init__()
        self.root_rank, self._process_set = root_rank, process_set
        self.broadcast_done = False
        self._ranks_may_differ = ranks_may_differ
        self._schedules: list[LearningRateScheduleCallback] = []
        self._former_model = None  # The model of the last broadcast.
        self._local = LocalVariables()
        if local_variables is not None:
            is_several = isinstance(local_variables, Iterable) and not is_variable(local_variables)
            for variable in local_variables if is_several else [local_variables]:
                self.register_local_var(variable)

    def register_local_var(self, variable: Any) -> None:
        """Leave this variable out of the broadcast.

        Raises:
            UsageError: It is not a variable.
        """
        self._local.add(variable)

    def _reorder(self, callbacks: list[Any]) -> None:
        callbacks.remove(self)
        callbacks.append(self)
        self._schedules = [
            one for one in callbacks if isinstance(one, LearningRateScheduleCallback)
        ]

    def _ranks_with_one_model(self) -> ProcessSet | None:
        return None if self._ranks_may_differ else self._process_set

    def on_train_begin(self, logs: Any = None) -> None:
        """Take over the epoch at which the root begins. Keras calls this."""
        self._epoch = self._batches = 0
        self._progress, self._sent = Progress(self.model), set[int]()
        # Asynchronous ranks share their weights through the servers, and do not wait for others.
        self.broadcast_done = asynchronous.is_enabled() and self.model is self._former_model
        if self.broadcast_done:
            return
        is_changed = backend.synchronize_batch_norms(self.model, self._process_set)
        if is_changed or self.model is not self._former_model:
            backend.trace_again(self.model)
        self._share_where_to_begin()

    def _share_where_to_begin(self) -> None:
        """Send the root's epoch and base rates, since only the root may have restored a backup."""
        own = _internals.resumed_epoch(self.model), [one._base for one in self._schedules]
        epoch, bases = broadcast_object(own, self.root_rank, "the first epoch", self._process_set)
        _internals.set_resumed_epoch(self.model, epoch)
        for schedule, base in zip(self._schedules, bases, strict=False):
            schedule._base = base

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Note the epoch. Keras calls this."""
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Broadcast before the first batch, and check the ranks later on. Keras calls this."""
        if self.broadcast_done:
            self._check_after_batches()
        elif self._have_same_variables() or not backend.builds_by_tracing(self.model):
            self._broadcast()
        else:
            self._train_function = self.model.train_function
            self.model.train_function = self._build_and_train
        self._batches += 1

    def on_train_end(self, logs: Any = None) -> None:
        """Broadcast if this `fit()` has had no batch. Keras calls this."""
        if self.broadcast_done:
            self._check_after_batches()
            return
        # A job that has resumed may have no epoch left, and so no batch to trace its step on.
        if not self._have_same_variables():
            self._build_optimizer()
        if self._have_same_variables():
            self._broadcast()

    def _have_same_variables(self) -> bool:
        """Whether every rank has made all its variables. Raises if no broadcast can help."""
        model, ranks = self.model, self._process_set
        has_all_weights = model is self._former_model or all(one.built for one in all_layers(model))
        own = _RankStart(
            self._epoch,
            len(shared_state_of(model, backend.unlisted_variables)) if has_all_weights else None,
            _internals.is_built(model.optimizer),
            _vocabularies_of(model),
        )
        starts = [one for one in allgather_object(own, "the start of fit()", ranks) if one]
        if len(epochs := {start.epoch for start in starts}) > 1:
            raise MismatchError(
                f"The ranks begin this fit() at different epochs, from {min(epochs)} to "
                f"{max(epochs)}. Give every rank the same initial_epoch, as by broadcast_object()."
            )
        if any(start.vocabularies != own.vocabularies for start in starts):
            raise MismatchError(
                "The ranks differ in a layer's vocabulary or bin boundaries, so they do not train "
                "one model. Call adapt() on the same data on every rank."
            )
        self._needs_optimizer = not own.is_optimizer_built and any(
            start.is_optimizer_built for start in starts
        )
        return has_all_weights and all(start.variables == own.variables for start in starts)

    def _build_and_train(self, batches: Iterator[Any]) -> Any:
        """Stand in for the first call of `train_function`, to make the missing variables.

        Tracing a step makes its weights and its optimizers' state, and changes no value.
        """
        model = self.model
        model.train_function = self._train_function
        batches, untraced = backend.trace(model, batches)
        if untraced is not None:
            self._build_eagerly(untraced)
        self._broadcast()
        return model.train_function(batches)

    def _build_eagerly(self, batch: Any) -> None:
        with suppress(Exception):  # A model with a step of its own need not be callable.
            self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        self._build_optimizer()

    def _build_optimizer(self) -> None:
        if self._needs_optimizer:  # The root alone may have read a checkpoint.
            self.model.optimizer.build(self.model.trainable_variables)

    def _broadcast(self) -> None:
        model, state = self.model, shared_state_of(self.model, backend.unlisted_variables)
        norms = [
            (layer, layer.get_weights())
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.Normalization)
        ]
        backend.evaluated(backend.broadcast_variables(state, self.root_rank, "", self._process_set))
        backend.broadcast_buffers(model, self.root_rank, self._process_set)
        # A Normalization computes with copies of its weights, which traced graphs keep.
        for layer, before in norms:
            if not all(map(np.array_equal, before, layer.get_weights())):
                layer.finalize_state()
                model.test_function = model.predict_function = None
                backend.trace_again(model)
        self._sent = {identity_of(variable) for variable in state}
        self.broadcast_done, self._former_model = True, model

    def _check_after_batches(self) -> None:
        """Compare weights that no optimizer compares, after 1, 2, 4 and so on batches.

        Once would not be enough, since a schedule that starts at a rate of 0 hides a difference.
        """
        if self._batches.bit_count() != 1 or self._ranks_may_differ:
            return
        model, ranks = self.model, self._process_set  # On JAX, reading `self.model` takes time.
        if asynchronous.is_enabled() or trains_alone(ranks):
            return
        if self._batches == 1:
            new = [
                one
                for one in weights_of(model, backend.unlisted_variables)
                if identity_of(one) not in self._sent
            ]
            backend.compare(new, [], ranks, "the new weights", _MADE_TOO_LATE)
        if not wrapped_optimizers_of(model) and not self._progress.trained_together():
            weights = [one for one in model.trainable_weights if not notes_of(one).may_differ]
            backend.compare(weights, [], ranks, "the weights", _TRAINS_ALONE)
