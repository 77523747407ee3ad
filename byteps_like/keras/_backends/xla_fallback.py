"""Lets fit() use XLA where XLA cannot compile an exchange, as on a GPU with TensorFlow.

There the forward and backward passes are compiled, and the exchange and the update follow outside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from ..._job.process_sets import global_process_set
from ..._job.state import job
from ..._keras._internals import all_layers
from ..._keras.models import has_stock_step, wrapped_optimizers_of
from ..._log import logger
from ..._ops.calls import trains_alone
from ..._training import asynchronous
from ...tensorflow._exchange import unconverted
from ...tensorflow._graph import graphs, xla


@contextmanager
def _replacing(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give an object another method for the length of a block."""
    attributes = vars(owner)
    former, attributes[name] = attributes.get(name), method
    try:
        yield
    finally:
        del attributes[name]
        if former is not None:
            attributes[name] = former


def _split_step(model: Any) -> Callable[[Any], Any]:
    """Keras's own `train_step`, with its call of the optimizer put off until it has returned."""

    def passes(data: Any, _is_optimizer_built: bool) -> tuple[Any, list[Any]]:
        """The second argument forces a new trace: until it is built, a loss scale is a constant."""
        pairs: list[tuple[Any, Any]] = []
        with _replacing(model.optimizer, "apply_gradients", pairs.extend):
            logs = tf.keras.Model.train_step(model, data)
        return logs, [gradient for gradient, _ in pairs]

    compiled = tf.function(passes, jit_compile=True, reduce_retracing=True)

    @unconverted
    def train_step(data: Any) -> Any:
        logs, gradients = compiled(data, model.optimizer.built)
        if gradients:
            model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return logs

    return train_step


def _can_be_split(model: Any) -> bool:
    """Whether the step's only exchange is at its end. A script's own step may go on after that."""
    return has_stock_step(model) and not any(
        getattr(layer, "synchronized", False) for layer in all_layers(model)
    )


def _may_exchange(model: Any) -> bool:
    """A step of the script's own may do so even without a wrapped optimizer, through a tape."""
    sets = [step.ranks for _, step in wrapped_optimizers_of(model)]
    if not sets and not has_stock_step(model) and job.can_exchange:
        sets = [global_process_set]
    return any(not trains_alone(ranks) or graphs.may_change_size(ranks) for ranks in sets)


def _needs_fallback(model: Any) -> bool:
    if not model.jit_compile:
        return False
    if asynchronous.is_enabled() and wrapped_optimizers_of(model):
        return True
    if not _may_exchange(model):
        return False
    if xla.obstacle() is not None:
        return True
    # Inside XLA, an embedding's gradient could not travel as rows.
    has_rows = any(isinstance(layer, tf.keras.layers.Embedding) for layer in all_layers(model))
    return has_rows and _can_be_split(model)


@functools.cache
def _tell_of_uncompiled_step() -> None:
    logger.warning(
        "This model trains without XLA, since XLA cannot compile an exchange here, and it has "
        "a train_step or a synchronized layer of its own. Inside it, a tf.function that only "
        "computes may have jit_compile=True."
    )


def install() -> None:
    """Patch `Model.make_train_function`. For a model that exchanges nothing, it acts as before."""
    plain = tf.keras.Model.make_train_function

    @functools.wraps(plain)
    def make_train_function(model: Any, force: bool = False) -> Any:
        if (model.train_function is not None and not force) or not _needs_fallback(model):
            return plain(model, force)
        step = model.train_step
        if _can_be_split(model):
            step = _split_step(model)
        else:
            _tell_of_uncompiled_step()
        model.jit_compile = False  # Keras reads both only now.
        try:
            with _replacing(model, "train_step", step):
                return plain(model, force)
        finally:
            model.jit_compile = True

    tf.keras.Model.make_train_function = make_train_function
