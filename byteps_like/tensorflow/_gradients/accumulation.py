"""Adds up the gradients of several backward passes, for `backward_passes_per_step`.

The running totals belong to no optimizer and no collection, so checkpoints do not contain them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..._errors import UsageError
from ..._job.components import Component
from ..._job.state import job
from ..._keras.variables import path_of


def _variable(make: Callable[[], tf.Tensor], shape: Sequence[int | None]) -> tf.Variable:
    with tf.init_scope():
        return tf.compat.v1.Variable(
            make, trainable=False, collections=[], use_resource=True, shape=tf.TensorShape(shape)
        )


class _DenseTotal:
    """The running sum of one variable's dense gradients."""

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
    """The rows of one variable's IndexedSlices, appended to each other."""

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


class Accumulator:
    """The totals for one list of variables, and the `count` of passes since the last step."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self.variables = variables
        self.count = _variable(lambda: tf.zeros([], tf.int64), [])
        self._totals: dict[tuple[int, type], _DenseTotal | _RowsTotal] = {}
        # The totals that a pass has added to since the last step. Once traced, they stay in here.
        self._used: set[tuple[int, type]] = set()
        self._is_traced = False
        job.component(_Accumulators).alive.add(self)

    def find_totals(self, gradients: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Pair each gradient that is not None with its total, which is made at its first use."""
        found = []
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            kind = _RowsTotal if isinstance(gradient, tf.IndexedSlices) else _DenseTotal
            variable = self.variables[index]
            if (index, kind) not in self._used and self._is_traced:
                raise UsageError(
                    f'The gradient of "{path_of(variable)}" was None or of another format in an '
                    "earlier graph, which backward_passes_per_step cannot add to this one. Use "
                    "unconnected_gradients=tf.UnconnectedGradients.ZERO."
                )
            if (index, kind) not in self._totals:
                self._totals[index, kind] = kind(list(map(int, variable.shape)), gradient.dtype)
            self._used.add((index, kind))
            found.append((self._totals[index, kind], gradient))
        self._is_traced |= not tf.executing_eagerly()
        return found

    def read(self, factor: float) -> list[Any]:
        """Return each variable's total times `factor`, or None if it has had no gradient."""
        sums: list[Any] = [None] * len(self.variables)
        for (index, kind), total in self._totals.items():
            if (index, kind) in self._used:
                part = total.read(factor)
                sums[index] = part if sums[index] is None else tf.add_n([sums[index], part])
        return sums

    def clear(self) -> None:
        self.count.assign(0)
        for total in self._totals.values():
            total.clear()
        if not self._is_traced:
            self._used.clear()


class _Accumulators(Component):
    """This rank's accumulators. Clearing one involves no other rank, so they are held weakly."""

    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Accumulator] = weakref.WeakSet()

    def resume(self) -> None:
        """Drop the passes since the last step, since a newcomer has counted none."""
        if tf.executing_eagerly():
            for accumulator in self.alive:
                accumulator.clear()
