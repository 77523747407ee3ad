"""Batch normalisation by the statistics of all ranks' batches."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from .._calls import Sum, trains_alone
from .._errors import UsageError
from .._process_sets import ProcessSet, global_process_set
from ._exchange import unconverted
from .ops import allreduce


@unconverted
def _moments(layer: Any, ranks: ProcessSet, inputs: tf.Tensor, mask: tf.Tensor | None) -> Any:
    """Two exchanges, since the mean of the squares less the square of the mean cancels badly."""
    if trains_alone(ranks):
        return type(layer)._moments(layer, inputs, mask)
    counts = tf.ones_like(inputs, tf.bool)
    if mask is not None:
        counts &= tf.cast(mask, tf.bool)[..., None]

    def own(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(counts, values, 0), layer._reduction_axes, keepdims=True)

    def total(values: tf.Tensor, name: str) -> tf.Tensor:
        return allreduce(values, op=Sum, name=f"the {name} of a batch norm", process_set=ranks)

    sums, count = tf.unstack(total(tf.stack([own(inputs), own(tf.ones_like(inputs))]), "mean"), 2)
    count = tf.maximum(tf.stop_gradient(count), 1)
    mean = sums / count
    variance = total(own(tf.square(inputs - mean)), "variance") / count
    return tf.reshape(mean, [-1]), tf.reshape(variance, [-1])


def synchronize(outer: Any, ranks: ProcessSet) -> None:
    """Every batch normalisation in it that has `synchronized=True`, as after loading or cloning."""
    for layer in outer._flatten_layers() if hasattr(tf.keras, "ops") else ():
        if isinstance(layer, tf.keras.layers.BatchNormalization) and layer.synchronized:
            vars(layer).setdefault("_moments", functools.partial(_moments, layer, ranks))


def SyncBatchNormalization(process_set: ProcessSet = global_process_set, **options: Any) -> Any:
    """Return Keras's BatchNormalization with these options, normalising over all ranks' batches.

    It is saved as the plain layer with `synchronized=True`, which our `load_model` knows again.
    """
    if not hasattr(tf.keras, "ops"):
        raise UsageError("SyncBatchNormalization needs Keras 3.")
    layer = tf.keras.layers.BatchNormalization(**options | {"synchronized": True})
    synchronize(layer, process_set)
    return layer
