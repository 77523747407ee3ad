"""DistributedOptimizer and DistributedGradientTape."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._keras import optimizers
from .._keras.variables import notes_of
from .._ops.calls import Average, gradient_call
from .._training import asynchronous
from . import _internals, _v1_optimizer
from ._async import AsyncUpdates
from ._drift_check import DriftCheck
from ._exchange import unconverted
from ._gradients.averager import Averager
from ._step import DistributedStep
from ._tables import StepWithTables
from .compression import Compression, Compressor


def learning_rate(optimizer: Any) -> Any:
    """The optimizer's current learning rate as a tensor, or 0 if it has none."""
    rate = getattr(optimizer, "learning_rate", None)
    if rate is None and (rate := _internals.learning_rate_of_v1(optimizer)) is None:
        return 0.0
    if isinstance(rate, tf.keras.optimizers.schedules.LearningRateSchedule):
        rate = rate(optimizer.iterations)
    return tf.convert_to_tensor(rate() if callable(rate) else rate)


def _rate_and_loss_scale(optimizer: Any) -> tf.Tensor:
    both = learning_rate(optimizer), optimizers.loss_scale()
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
    *,
    scale_local_gradients: bool = True,
    ranks_may_differ: bool = False,
) -> Any:
    """Make an optimizer train as one process would on all ranks' batches.

    Gradients are averaged over the ranks before the optimizer clips, scales or accumulates them. A
    v1 optimizer averages in `compute_gradients`, or in `apply_gradients` if they come from
    elsewhere.

        optimizer = bps.DistributedOptimizer(tf.keras.optimizers.Adam())
        optimizer.build(model.trainable_variables)
        bps.broadcast_variables(model.weights + optimizer.variables, root_rank=0)

    From time to time a step compares the ranks' weights and learning rates. If they differ, it
    raises `MismatchError` on every rank, or from a graph TensorFlow's `InvalidArgumentError`.

    The optimizer gains the method `register_local_var(variable)`. Such a local variable has its own
    values on each rank, and its gradient is not sent.

    Args:
        optimizer: A Keras optimizer or a `tf.compat.v1.train.Optimizer`.
        name: A prefix for the gradients' names. Optimizers that step in different threads need
            different names.
        use_locking: Has no effect.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How gradients are encoded for sending, such as `Compression.fp16`.
        sparse_as_dense: Whether to send an `IndexedSlices` as a whole tensor.
        backward_passes_per_step: With n, only every n-th call sends gradients and updates the
            weights, with the sum of the n calls' gradients.
        op: `Average`, or `Sum` for the gradient of the sum of the ranks' losses.
        gradient_predivide_factor: Gradients are divided by it before the sum, and multiplied after.
        average_aggregated_gradients: Whether to update with the mean of the n calls' gradients.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that train together. Any other rank trains alone.
        merge_rows: Whether rows of an `IndexedSlices` that have the same id are added up on the
            way, which sends less. By default they are, where that changes no result.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        ranks_may_differ: Turns the comparison of the ranks off.

    Returns:
        The same object. It keeps its class, so it is saved as the plain optimizer.

    Raises:
        UsageError: An argument is invalid, or the optimizer is wrapped already with other ones.
    """
    call = gradient_call(op, gradient_predivide_factor, process_set)
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not hasattr(optimizer, "apply_gradients") or isinstance(optimizer, type):
        raise UsageError(f"optimizer must be a Keras or v1 optimizer, not {optimizer!r}.")
    options = {
        "name": name,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "backward_passes_per_step": backward_passes_per_step,
        "op": op,
        "gradient_predivide_factor": gradient_predivide_factor,
        "average_aggregated_gradients": average_aggregated_gradients,
        "process_set": repr(process_set),
        "merge_rows": merge_rows,
        "scale_local_gradients": scale_local_gradients,
        "ranks_may_differ": ranks_may_differ,
    }
    if optimizers.is_wrapped_with(optimizer, options):
        return optimizer
    async_updates, check = None, None
    if asynchronous.applies(process_set, compression):
        # A rank outside the set keeps its own gradients, and no rank is ever in the empty set.
        async_updates, call = AsyncUpdates(process_set), call._replace(process_set=ProcessSet([]))
    elif not ranks_may_differ:
        check = DriftCheck(process_set, name, functools.partial(learning_rate, optimizer))
    merges = (is_v1 or optimizers.is_linear(optimizer)) if merge_rows is None else merge_rows
    factors = functools.partial(_rate_and_loss_scale, optimizer)
    averager = Averager(
        call=call,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        name=name,
        merges_rows=merges,
        scales_local=scale_local_gradients,
        factors=factors,
    )
    step = DistributedStep(
        averager,
        passes_per_step=backward_passes_per_step,
        averages_passes=average_aggregated_gradients,
        async_updates=async_updates,
        drift_check=check,
    )
    if is_v1:
        # The script may clip what compute_gradients() gives it, and merged rows have another norm.
        for_the_script = dataclasses.replace(averager, merges_rows=bool(merge_rows))
        _v1_optimizer.distribute(optimizer, step, for_the_script)
    else:
        optimizers.distribute(optimizer, StepWithTables(step, optimizer), unconverted)
    optimizers.mark_as_wrapped(optimizer, options, unconverted(averager.local.add))
    return optimizer


class DistributedGradientTape:
    """A gradient tape whose `gradient` returns the average over the ranks.

    Every other attribute is that of the wrapped tape. Like `DistributedOptimizer`, it compares the
    ranks' variables from time to time.

        with tf.GradientTape() as tape:
            loss = compute_loss(model, batch)
        gradients = bps.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)

    Args:
        gradtape: The `tf.GradientTape` to wrap.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How gradients are encoded for sending, such as `Compression.fp16`.
        sparse_as_dense: Whether to send an `IndexedSlices` as a whole tensor.
        op: `Average`, or `Sum` for the gradient of the sum of the ranks' losses.
        gradient_predivide_factor: Gradients are divided by it before the sum, and multiplied after.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that train together. Any other rank trains alone.
        name: A prefix for the gradients' names. Tapes in different threads need different names.
        merge_rows: Whether rows of an `IndexedSlices` that have the same id are added up on the
            way. That sends less, but changes the result if the script squares or clips rows.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        ranks_may_differ: Turns the comparison of the ranks off.

    Raises:
        UsageError: An argument is invalid, or `BYTEPS_ENABLE_ASYNC` is set.
    """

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
        merge_rows: bool = False,
        *,
        scale_local_gradients: bool = True,
        ranks_may_differ: bool = False,
    ) -> None:
        asynchronous.refuse("DistributedGradientTape")
        if not isinstance(gradtape, tf.GradientTape):
            raise UsageError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}.")
        call = gradient_call(op, gradient_predivide_factor, process_set)
        self._plain = gradtape
        self._check = None if ranks_may_differ else DriftCheck(process_set, name)
        self._average = Averager(
            call=call,
            compression=compression,
            sparse_as_dense=sparse_as_dense,
            name=name,
            merges_rows=merge_rows,
            scales_local=scale_local_gradients,
            differentiable=True,
        )

    def __enter__(self) -> DistributedGradientTape:
        self._plain.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._plain.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    @unconverted
    def register_local_source(self, source: Any) -> None:
        """Keep a source's gradient on this rank, and let its values differ between the ranks.

        Args:
            source: A variable or a tensor.

        Raises:
            UsageError: It is neither, or a graph that sends its gradient has been traced.
        """
        self._average.local.add(source)

    @unconverted
    def gradient(self, target: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
        """Compute this rank's gradients, and combine them with those of the other ranks.

        Args:
            target: What to differentiate, as for `tf.GradientTape.gradient`.
            sources: The variables or tensors, in any nested structure.
            *arguments: Passed on to the wrapped tape.
            **options: Passed on to the wrapped tape.

        Returns:
            The combined gradients, in the structure of `sources`.

        Raises:
            MismatchError: The ranks' variables differ in their values, shapes or types.
        """
        own = self._plain.gradient(target, sources, *arguments, **options)
        gradients, variables = tf.nest.flatten(own), tf.nest.flatten(sources)
        averages, ranks = self._average(gradients, variables), self._average.call.process_set
        for notes in map(notes_of, variables):
            notes.combined_by_tape, notes.may_differ = group_state(ranks), self._check is None
        if self._check is not None and (checked := self._check.count_step(gradients, variables)):
            with tf.control_dependencies(checked):
                averages = [one if one is None else tf.identity(one) for one in averages]
        return tf.nest.pack_sequence_as(own, averages)


@unconverted
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape, *arguments: Any, local_layers: Any = None, **options: Any
) -> DistributedGradientTape:
    """Return a `DistributedGradientTape` that keeps some layers' gradients on this rank.

    Args:
        gradtape: The `tf.GradientTape` to wrap.
        *arguments: As for `DistributedGradientTape`.
        local_layers: A Keras layer or a list of them. Their weights become local sources.
        **options: As for `DistributedGradientTape`.

    Raises:
        UsageError: An item of `local_layers` is no layer, or another argument is invalid.
    """
    tape = DistributedGradientTape(gradtape, *arguments, **options)
    tape._average.local.add_layers(local_layers)
    return tape
