"""DistributedOptimizer and DistributedGradientTape."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from .. import _async
from .._basics import rank
from .._calls import Average, gradient_call
from .._errors import UsageError
from .._process_sets import ProcessSet, global_process_set
from . import _keras_optimizer, _v1_optimizer
from ._async import Sharing
from ._averager import Averager
from ._exchange import unconverted
from ._passes import Passes
from .compression import Compression, Compressor


def _learning_rate(optimizer: Any) -> Any:
    for name in ("learning_rate", "_learning_rate", "_lr"):  # Keras's, and those of v1.
        if (rate := getattr(optimizer, name, None)) is not None:
            is_schedule = isinstance(rate, tf.keras.optimizers.schedules.LearningRateSchedule)
            rate = rate(optimizer.iterations) if is_schedule else rate
            return tf.convert_to_tensor(rate() if callable(rate) else rate)
    return 0.0


def _factors(optimizer: Any) -> tf.Tensor:
    both = _learning_rate(optimizer), _keras_optimizer.loss_scale()
    return tf.stack([tf.cast(one, tf.float64) for one in both])


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    merge_rows: bool | None = None,
) -> Any:
    """Make a Keras or v1 optimizer train as one process would on all ranks' batches. Return it.

    With `backward_passes_per_step`, only each such call sends gradients and steps: on the passes'
    sum, or with `average_aggregated_gradients` on their mean. `name` tells apart optimizers that
    step in different threads. By default the rows of an IndexedSlices are merged if that changes no
    result. The arguments about locks, devices and groups have no effect.
    """
    call = gradient_call(op, gradient_predivide_factor, process_set)
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not hasattr(optimizer, "apply_gradients") or isinstance(optimizer, type):
        raise UsageError(f"optimizer must be a Keras or v1 optimizer, not {optimizer!r}.")
    sharing = Sharing(process_set) if _async.applies(process_set, compression) else None
    if sharing is not None:
        call = call._replace(process_set=ProcessSet([rank()]))
    merges = (is_v1 or _keras_optimizer.is_linear(optimizer)) if merge_rows is None else merge_rows
    factors = functools.partial(_factors, optimizer)
    averager = Averager(call, compression, sparse_as_dense, name, merges, factors)
    passes = Passes(averager, backward_passes_per_step, average_aggregated_gradients, sharing)
    (_v1_optimizer if is_v1 else _keras_optimizer).distribute(optimizer, passes)
    return optimizer


class DistributedGradientTape:
    """A tape whose `gradient` gives the average over the ranks. All else is the plain tape's."""

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = Compression.none,
        sparse_as_dense: bool = False,
        op: str = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        name: str | None = None,
        merge_rows: bool = True,
    ) -> None:
        _async.refuse("DistributedGradientTape")
        if not isinstance(gradtape, tf.GradientTape):
            raise UsageError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}.")
        call = gradient_call(op, gradient_predivide_factor, process_set)
        self._plain = gradtape
        self._average = Averager(
            call, compression, sparse_as_dense, name, merge_rows, differentiable=True
        )

    def __enter__(self) -> DistributedGradientTape:
        self._plain.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._plain.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    @unconverted
    def gradient(self, target: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
        own = self._plain.gradient(target, sources, *arguments, **options)
        averages = self._average(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, averages)
