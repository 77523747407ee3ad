"""Keras 2 and 3 on TensorFlow, through the TensorFlow plugin."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ... import tensorflow as tensorflow_plugin
from ..._job.process_sets import ProcessSet
from ..._tables.layers import LayerTable
from ...tensorflow import _drift_check, _sync_batch_norm, _tables, _training
from . import xla_fallback
from .interface import Backend

_IS_KERAS_3 = hasattr(tf.keras, "ops")


class _TensorFlow(Backend):
    plugin, has_tables = tensorflow_plugin, _IS_KERAS_3

    def distribute(self, optimizer: Any, **options: Any) -> None:
        tensorflow_plugin.DistributedOptimizer(optimizer, **options)

    def is_tensor(self, value: Any) -> bool:
        return bool(tf.is_tensor(value))

    def to_tensor(self, value: Any) -> Any:
        return tf.constant(value) if isinstance(value, np.ndarray) else value

    def to_numpy(self, value: Any) -> NDArray[Any]:
        return np.array(
            self.evaluated(tf.convert_to_tensor(value)) if tf.is_tensor(value) else value
        )

    def snapshot_of(self, variable: Any) -> Any:
        return tensorflow_plugin.elastic.snapshot_of(variable)

    def learning_rate(self, optimizer: Any) -> Any:
        return _training.learning_rate(optimizer)

    def broadcast_variables(
        self, variables: Iterable[Any], root_rank: int, scope: str, ranks: ProcessSet
    ) -> Any:
        return tensorflow_plugin.broadcast_variables(variables, root_rank, scope, ranks)

    def compare(
        self, weights: Sequence[Any], rates: Sequence[Any], ranks: ProcessSet, name: str, fix: str
    ) -> None:
        _drift_check.compare_now(weights, rates, ranks, name, self.evaluated, fix)

    def trace_again(self, model: Any) -> None:
        if self.builds_by_tracing(model):
            model.train_function = None
            model.train_function = model.make_train_function() or model.train_function

    def look_up(self, table: LayerTable, placeholder: Any, ids: Any) -> Any:
        return _tables.look_up(table, placeholder, ids)

    def evaluated(self, value: Any) -> Any:
        if tf.inside_function() or tf.compat.v1.executing_eagerly_outside_functions():
            return value
        return tf.compat.v1.keras.backend.get_session().run(value)

    def unlisted_variables(self, attribute: Any) -> list[Any]:
        if _IS_KERAS_3 and isinstance(attribute, tf.Module):
            return list(attribute.variables)
        return [attribute] if _IS_KERAS_3 and isinstance(attribute, tf.Variable) else []

    def has_own_metrics(self) -> bool:
        # In a v1 graph, Keras 2 logs what it has gathered outside of the metrics.
        return bool(tf.executing_eagerly())

    def synchronize_batch_norms(self, outer: Any, ranks: ProcessSet) -> bool:
        return _sync_batch_norm.synchronize(outer, ranks)

    def builds_by_tracing(self, model: Any) -> bool:
        """False in a v1 graph, and if the script has a loop of its own in place of fit()."""
        is_eager = bool(tf.compat.v1.executing_eagerly_outside_functions())
        return is_eager and model.train_function is not None

    def trace(self, model: Any, batches: Iterator[Any]) -> tuple[Iterator[Any], Any]:
        if hasattr(model.train_function, "get_concrete_function"):  # Keras 2's is a tf.function.
            model.train_function.get_concrete_function(batches)
            return batches, None
        first = next(batches)
        batches = itertools.chain([first], batches)
        try:
            tf.function(model.train_step).get_concrete_function(first)
        except Exception:  # The step may work only eagerly. If not, it raises this again.
            return batches, first
        return batches, None


BACKEND = _TensorFlow()
if _IS_KERAS_3:
    xla_fallback.install()
