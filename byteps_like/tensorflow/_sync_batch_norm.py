"""Batch normalisation by the statistics of all ranks' batches."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from .._job.process_sets import ProcessSet, global_process_set
from .._keras import _internals as _keras_internals
from .._ops.calls import Sum
from ._exchange import unconverted
from ._graph.graphs import trains_alone
from .ops import allreduce


def _global_moments(ranks: ProcessSet, inputs: tf.Tensor, axes: Any, mask: tf.Tensor | None) -> Any:
    """The mean and the variance over all ranks. It takes two exchanges, for precision.

    One exchange would do for E[x²] - E[x]², but that cancels badly if the mean is large.
    """
    counts = tf.ones_like(inputs, tf.bool)
    if mask is not None:
        counts &= tf.cast(mask, tf.bool)[..., None]

    def own(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(counts, values, 0), axes, keepdims=True)

    def total(values: tf.Tensor, name: str) -> tf.Tensor:
        return allreduce(values, op=Sum, name=f"the {name} of a batch norm", process_set=ranks)

    sums, count = tf.unstack(total(tf.stack([own(inputs), own(tf.ones_like(inputs))]), "mean"), 2)
    count = tf.maximum(tf.stop_gradient(count), 1)
    mean = sums / count
    variance = total(own(tf.square(inputs - mean)), "variance") / count
    return mean, variance


@unconverted
def _moments_for_keras_3(layer: Any, ranks: ProcessSet, inputs: tf.Tensor, mask: Any) -> Any:
    if trains_alone(ranks):
        return _keras_internals.plain_moments(layer, inputs, mask)
    axes = _keras_internals.reduction_axes(layer)
    return [tf.reshape(one, [-1]) for one in _global_moments(ranks, inputs, axes, mask)]


@unconverted
def _moments_for_keras_2(
    layer: Any, ranks: ProcessSet, inputs: tf.Tensor, axes: Any, keep_dims: bool, mask: Any = None
) -> Any:
    if trains_alone(ranks):
        return _keras_internals.plain_moments(layer, inputs, axes, keep_dims, mask)
    return [
        one if keep_dims else tf.squeeze(one, axes)
        for one in _global_moments(ranks, inputs, axes, mask)
    ]


def _config_of(layer: Any) -> dict[str, Any]:
    """Keras 2 takes `synchronized`, but would not save it."""
    return dict(type(layer).get_config(layer), synchronized=True)


def synchronize(outer: Any, ranks: ProcessSet) -> bool:
    """Make each BatchNormalization with `synchronized=True` in `outer` use all ranks' batches.

    A loaded or cloned model needs this. Returns whether any layer has been changed.
    """
    moments = _moments_for_keras_3 if hasattr(tf.keras, "ops") else _moments_for_keras_2
    layers = [
        layer
        for layer in _keras_internals.all_layers(outer)
        if isinstance(layer, tf.keras.layers.BatchNormalization)
        and layer.synchronized
        and not _keras_internals.has_overridden_moments(layer)
    ]
    for layer in layers:
        _keras_internals.override_moments(layer, functools.partial(moments, layer, ranks))
        vars(layer)["get_config"] = functools.partial(_config_of, layer)
    return bool(layers)


def SyncBatchNormalization(process_set: ProcessSet = global_process_set, **options: Any) -> Any:
    """Return a Keras BatchNormalization that takes its statistics from all ranks' batches.

    The layer is saved as the plain one with `synchronized=True`. By that, this package's
    `load_model` and a distributed `fit()` recognise it, in a clone too.

    Args:
        process_set: The ranks whose batches count. All of them must run the layer in training.
        **options: The arguments of `keras.layers.BatchNormalization`.
    """
    layer = tf.keras.layers.BatchNormalization(**options | {"synchronized": True})
    synchronize(layer, process_set)
    return layer
