"""DistributedOptimizer, for a new optimizer or a saved one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from .. import tensorflow as plugin
from .._calls import Average
from .._errors import FrameworkError
from .._process_sets import ProcessSet, global_process_set
from ..tensorflow import _sync_batch_norm
from ..tensorflow.compression import Compression, Compressor

if tf.keras.backend.backend() != "tensorflow":
    raise FrameworkError(
        f"byteps_like.keras needs Keras to run on TensorFlow, not on {tf.keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow."
    )


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: str = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    merge_rows: bool | None = None,
) -> Any:
    """As that of byteps_like.tensorflow. `optimizer` may also be a name, such as "adam"."""
    return plugin.DistributedOptimizer(
        tf.keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        merge_rows=merge_rows,
    )


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = Compression.none,
    **options: Any,
) -> Any:
    """Load a model, and make its optimizer a DistributedOptimizer with these `options`.

    Its batch normalisations that have `synchronized=True` normalise over all ranks.
    """
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = tf.keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression, **options)
    _sync_batch_norm.synchronize(model, options.get("process_set", global_process_set))
    return model
