"""DistributedOptimizer, for a new optimizer or a saved one, and SyncBatchNormalization."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set
from .._keras.optimizers import distributed_step_of
from .._ops.calls import UNCHANGED, AnyCompressor, Average
from ._backends import backend, keras


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: AnyCompressor = UNCHANGED,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: str = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    merge_rows: bool | None = None,
    *,
    scale_local_gradients: bool = True,
    ranks_may_differ: bool = False,
) -> Any:
    """Make a Keras optimizer train as one process would on all ranks' batches.

        model.compile(bps.DistributedOptimizer("adam"), loss)

    Gradients are averaged over the ranks before the optimizer clips, scales or accumulates them.
    Every rank must take equally many steps. If the ranks' weights or learning rates differ, every
    rank gets an error, at the latest when `fit()` ends.

    The optimizer gains the method `register_local_var(variable)`. Such a local variable has its own
    values on each rank, and its gradient is not sent.

    Args:
        optimizer: A Keras optimizer, or its name.
        name: A prefix for the gradients' names. Optimizers that step in different threads need
            different names.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How gradients are encoded for sending, such as `Compression.fp16`.
        sparse_as_dense: Whether to send an `IndexedSlices` of TensorFlow as a whole tensor.
        gradient_predivide_factor: Gradients are divided by it before the sum, and multiplied after.
        op: `Average`, or `Sum` for the gradient of the sum of the ranks' losses.
        backward_passes_per_step: With n, only every n-th batch sends gradients and updates the
            weights, with the sum of the n batches' gradients.
        average_aggregated_gradients: Whether to update with the mean of the n batches' gradients.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that train together. Any other rank trains alone.
        merge_rows: Whether rows of an `IndexedSlices` that have the same id are added up on the
            way, which sends less. By default they are, where that changes no result.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        ranks_may_differ: Turns the comparison of the ranks off.

    Returns:
        The optimizer. It keeps its class, so a saved model opens in plain Keras.

    Raises:
        UsageError: An argument is invalid, or the optimizer is wrapped already with other ones.
    """
    optimizer = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    backend.distribute(
        optimizer,
        name=name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        merge_rows=merge_rows,
        scale_local_gradients=scale_local_gradients,
        ranks_may_differ=ranks_may_differ,
    )
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any, *arguments: Any, local_layers: Any = None, **options: Any
) -> Any:
    """Return a `DistributedOptimizer` that keeps some layers' gradients on this rank.

    Args:
        optimizer: A Keras optimizer, or its name.
        *arguments: As for `DistributedOptimizer`.
        local_layers: A layer or a list of them, built or not. Their weights become local variables,
            which have their own values on each rank.
        **options: As for `DistributedOptimizer`.

    Raises:
        UsageError: An item of `local_layers` is no layer, or another argument is invalid.
    """
    optimizer = DistributedOptimizer(optimizer, *arguments, **options)
    if (step := distributed_step_of(optimizer)) is None:
        raise UsageError(f"optimizer must be a Keras optimizer, not {optimizer!r}.")
    step.local.add_layers(local_layers)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: AnyCompressor = UNCHANGED,
    **options: Any,
) -> Any:
    """Load a saved model, and make its optimizer a `DistributedOptimizer`.

    Keras's own `load_model` gives a plain optimizer, which would not average. This one also makes
    each batch normalisation that has `synchronized=True` use all ranks' batches again.

    Args:
        filepath: The saved model.
        custom_optimizers: The classes of any optimizers that are not Keras's own.
        custom_objects: Other classes and functions of your own, by name.
        compression: How gradients are encoded for sending.
        **options: Further arguments for `DistributedOptimizer`.

    Returns:
        The model.
    """
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression, **options)
    backend.synchronize_batch_norms(model, options.get("process_set", global_process_set))
    return model


def SyncBatchNormalization(process_set: ProcessSet = global_process_set, **options: Any) -> Any:
    """Return a Keras BatchNormalization that takes its statistics from all ranks' batches.

    The layer is saved as the plain one with `synchronized=True`. By that, this package's
    `load_model` and a distributed `fit()` recognise it, in a clone too.

    Args:
        process_set: The ranks whose batches count. All of them must run the layer in training.
        **options: The arguments of `keras.layers.BatchNormalization`.

    Raises:
        UsageError: Keras does not run on TensorFlow.
    """
    if keras.backend.backend() != "tensorflow":
        raise UsageError(
            "Keras has synchronized batch normalisation only on TensorFlow. Use "
            "BatchNormalization, which takes each rank's own batch, or GroupNormalization."
        )
    return backend.plugin.SyncBatchNormalization(process_set, **options)
