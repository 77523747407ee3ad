"""One step of a wrapped optimizer: accumulate, average, compare the ranks, and update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._job.process_sets import ProcessSet
from .._keras.local_variables import LocalVariables, without_local
from .._ops.calls import check_passes
from .._ops.operations import Op
from ._async import AsyncUpdates
from ._drift_check import DriftCheck
from ._gradients.accumulation import Accumulator
from ._gradients.averager import Averager


class DistributedStep:
    """What Keras's and v1's wrapped optimizers share. They call `add_gradients`, then `update`.

    Attributes:
        averager: Combines the gradients over the ranks.
        drift_check: Compares the ranks. It is None if they may differ.
        is_used: Whether gradients have come. Until then, any graph of the step is the plain one.
    """

    def __init__(
        self,
        averager: Averager,
        *,
        passes_per_step: int,
        averages_passes: bool,
        async_updates: AsyncUpdates | None,
        drift_check: DriftCheck | None,
    ) -> None:
        check_passes(passes_per_step)
        self.averager, self.drift_check = averager, drift_check
        self.is_used = False
        self._passes_per_step, self._async_updates = passes_per_step, async_updates
        self._factor = 1 / passes_per_step if averages_passes else 1
        self._accumulators: dict[tuple[int, ...], Accumulator] = {}  # By their variables' ids.

    @property
    def ranks(self) -> ProcessSet:
        return self.averager.call.process_set

    @property
    def local(self) -> LocalVariables:
        return self.averager.local

    @property
    def compares_ranks(self) -> bool:
        return self.drift_check is not None

    def factor(self, ranks: int) -> float:
        """The update's gradient, as a multiple of the ranks' average of their passes' sums."""
        return self._factor * (ranks if self.averager.call.op == Op.SUM else 1)

    def add_gradients(
        self, gradients: Sequence[Any], variables: Sequence[Any], averager: Averager | None = None
    ) -> tuple[Any, list[Any]]:
        """Take this rank's gradients of one backward pass. `averager` replaces the usual one.

        Returns:
            Whether an update is due, which may be a tensor, and if so the whole batch's gradients.
        """
        average, self.is_used = averager or self.averager, True
        accumulates = self._passes_per_step > 1
        gradients = average.densify_if_asked(gradients, variables)
        average.refuse_to_combine_twice(gradients, variables, are_accumulated=accumulates)
        if not accumulates:
            return True, average(gradients, variables)
        is_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
        key = tuple(map(id, variables))
        # In a v1 graph the ops of two calls could run at once, so each call has its own totals.
        if key not in self._accumulators or is_v1_graph:
            self._accumulators[key] = Accumulator(variables)
        accumulator = self._accumulators[key]
        totals = accumulator.find_totals(gradients)

        # The totals are read inside the branches. If a read were passed into the branch that clears
        # them, TensorFlow would drop the order between the two, and the read could come second.
        def read() -> list[Any]:
            return accumulator.read(self._factor)

        def send() -> list[Any]:
            averages = average(read(), variables)
            accumulator.clear()
            return averages

        def count_pass() -> tuple[Any, list[Any]]:
            if is_v1_graph:  # No initializer knows of the totals.
                tf.cond(accumulator.count.is_initialized(), lambda: None, accumulator.clear)
            for total, gradient in totals:
                total.add(gradient)
            is_due = accumulator.count.assign_add(1) >= self._passes_per_step
            return is_due, tf.cond(is_due, send, read)

        # A tf.function keeps its reads and writes in order, in a v1 graph too.
        run = count_pass if tf.executing_eagerly() else tf.function(count_pass, autograph=False)
        return run()

    def update(
        self,
        is_due: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        plain_update: Callable[[], Any],
    ) -> Any:
        """Make sure that the ranks train one model, and call `plain_update` if it is due."""
        if self._async_updates is not None and (shared := without_local(variables, [])):
            plain_update = functools.partial(self._async_updates.share, shared, plain_update)
        check = self.drift_check
        with tf.control_dependencies(check.count_step(gradients, variables) if check else []):
            return _run_if(is_due, plain_update)


def _run_if(is_due: Any, update: Callable[[], Any]) -> Any:
    """Return what `update` does. But if `is_due` is a graph's tensor, return a conditional op."""
    if is_due is True:
        return update()
    if tf.executing_eagerly():
        return update() if is_due else None

    def branch() -> tf.Tensor:
        outcome = update()
        with tf.control_dependencies([outcome] if isinstance(outcome, tf.Operation) else []):
            return tf.constant(True)

    # A v1 optimizer adds its op to this collection. An op from inside a branch would break the
    # exported graph, so the conditional op replaces it.
    train_ops = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)
    before = len(train_ops)
    op = tf.group(tf.cond(is_due, branch, lambda: tf.constant(False)))
    train_ops[before:] = [op] * (len(train_ops) > before)
    return op
