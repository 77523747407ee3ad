"""Adds up the gradients of several backward passes, and averages them over the ranks once.

The running totals belong to no optimizer and no collection, so checkpoints stay the plain ones.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .. import _resizing
from .._calls import check_passes
from .._errors import UsageError
from ._async import Sharing
from ._averager import Averager
from ._variables import path_of


def _variable(make: Callable[[], tf.Tensor], shape: Sequence[int | None]) -> tf.Variable:
    with tf.init_scope():
        return tf.compat.v1.Variable(
            make, trainable=False, collections=[], use_resource=True, shape=tf.TensorShape(shape)
        )


class _DenseTotal:
    def __init__(self, shape: list[int], dtype: tf.DType) -> None:
        self._empty = functools.partial(tf.zeros, shape, dtype)
        self._sum = _variable(self._empty, shape)

    def add(self, gradient: tf.Tensor) -> None:
        self._sum.assign_add(gradient)

    def read(self, factor: float) -> tf.Tensor:
        return self._sum.read_value() if factor == 1 else self._sum * factor

    def clear(self) -> None:
        self._sum.assign(self._empty())


class _RowsTotal:
    def __init__(self, shape: list[int], dtype: tf.DType) -> None:
        self._shape = shape
        self._no_values = functools.partial(tf.zeros, [0, *shape[1:]], dtype)
        self._no_indices = functools.partial(tf.zeros, [0], tf.int64)
        self._values = _variable(self._no_values, [None, *shape[1:]])
        self._indices = _variable(self._no_indices, [None])

    def add(self, gradient: tf.IndexedSlices) -> None:
        self._values.assign(tf.concat([self._values, gradient.values], 0))
        self._indices.assign(tf.concat([self._indices, tf.cast(gradient.indices, tf.int64)], 0))

    def read(self, factor: float) -> tf.IndexedSlices:
        shape = tf.constant(self._shape, tf.int64)
        return tf.IndexedSlices(self._values * factor, self._indices.read_value(), shape)

    def clear(self) -> None:
        self._values.assign(self._no_values())
        self._indices.assign(self._no_indices())


class _Cycle:
    """The passes over one list of variables."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self.variables = variables
        self.count = _variable(lambda: tf.zeros([], tf.int64), [])
        self._totals: dict[tuple[int, type], _DenseTotal | _RowsTotal] = {}
        self._used: set[tuple[int, type]] = set()  # In this cycle. In a graph, that means ever.
        self._is_traced = False
        _cycles.add(self)

    def find_totals(self, gradients: Sequence[Any]) -> list[tuple[Any, Any]]:
        found = []
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            form = _RowsTotal if isinstance(gradient, tf.IndexedSlices) else _DenseTotal
            variable = self.variables[index]
            if (index, form) not in self._used and self._is_traced:
                raise UsageError(
                    f'The gradient of "{path_of(variable)}" was None or of another form in an '
                    "earlier graph, which backward_passes_per_step cannot add to this one. Use "
                    "unconnected_gradients=tf.UnconnectedGradients.ZERO."
                )
            if (index, form) not in self._totals:
                self._totals[index, form] = form(list(map(int, variable.shape)), gradient.dtype)
            self._used.add((index, form))
            found.append((self._totals[index, form], gradient))
        self._is_traced |= not tf.executing_eagerly()
        return found

    def read(self, factor: float) -> list[Any]:
        sums: list[Any] = [None] * len(self.variables)
        for (index, form), total in self._totals.items():
            if (index, form) in self._used:
                part = total.read(factor)
                sums[index] = part if sums[index] is None else tf.add_n([sums[index], part])
        return sums

    def clear(self) -> None:
        self.count.assign(0)
        for total in self._totals.values():
            total.clear()
        if not self._is_traced:
            self._used.clear()


_cycles: weakref.WeakSet[_Cycle] = weakref.WeakSet()


def _clear_all() -> None:
    """A newcomer has counted no passes."""
    if tf.executing_eagerly():
        for cycle in _cycles:
            cycle.clear()


_resizing.after_resizing.append(_clear_all)


class Passes:
    def __init__(
        self, averager: Averager, passes: int, takes_mean: bool, sharing: Sharing | None
    ) -> None:
        check_passes(passes)
        self._average, self._passes, self._sharing = averager, passes, sharing
        self._factor = 1 / passes if takes_mean else 1
        self._cycles: dict[tuple[int, ...], _Cycle] = {}

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Whether a step is due, which may be a tensor, and if so the whole batch's gradients."""
        if self._passes == 1:
            return True, self._average(gradients, variables)
        is_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
        key = tuple(map(id, variables))
        if key not in self._cycles or is_v1_graph:  # There, two calls' ops could run at once.
            self._cycles[key] = _Cycle(variables)
        cycle = self._cycles[key]
        totals = cycle.find_totals(gradients)

        def send(sums: list[Any]) -> list[Any]:
            averages = self._average(sums, variables)
            cycle.clear()
            return averages

        def count_pass() -> tuple[Any, list[Any]]:
            if is_v1_graph:  # No initializer knows of the totals.
                tf.cond(cycle.count.is_initialized(), lambda: None, cycle.clear)
            for total, gradient in totals:
                total.add(gradient)
            is_due = cycle.count.assign_add(1) >= self._passes
            sums = cycle.read(self._factor)
            return is_due, tf.cond(is_due, lambda: send(sums), lambda: sums)

        # A function keeps its reads and writes in order, in a v1 graph too.
        run = count_pass if tf.executing_eagerly() else tf.function(count_pass, autograph=False)
        return run()

    def step(self, is_due: Any, variables: Sequence[Any], plain: Callable[[], Any]) -> Any:
        if self._sharing is not None:
            plain = functools.partial(self._sharing.around, variables, plain)
        return _when(is_due, plain)


def _when(is_due: Any, step: Callable[[], Any]) -> Any:
    """What `step` returns, if it is always due. Otherwise an op, in a graph."""
    if is_due is True:
        return step()
    if tf.executing_eagerly():
        return step() if is_due else None

    def stepped() -> tf.Tensor:
        outcome = step()
        with tf.control_dependencies([outcome] if isinstance(outcome, tf.Operation) else []):
            return tf.constant(True)

    # A v1 optimizer lists its op there. One inside a branch would spoil the exported graph.
    train_ops = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)
    before = len(train_ops)
    op = tf.group(tf.cond(is_due, stepped, lambda: tf.constant(False)))
    train_ops[before:] = [op] * (len(train_ops) > before)
    return op
