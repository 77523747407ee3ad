"""Makes a v1 optimizer compute, and step on, the gradients of all ranks' batches."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from ._exchange import unconverted
from ._gradients.averager import Averager
from ._step import DistributedStep


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _unzipped(pairs: list[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


class _Methods:
    """The methods that replace those of one optimizer."""

    def __init__(self, optimizer: Any, step: DistributedStep, for_the_script: Averager) -> None:
        self._optimizer, self._step, self._for_the_script = optimizer, step, for_the_script
        self._is_minimizing = False  # Then the script never sees the gradients.
        # For each gradient that compute_gradients() has averaged, whether an update is due with it.
        # Eagerly the key is the variable. In a graph it is the op that yields the gradient.
        self._averaged: dict[Any, Any] = {}

    def _average(
        self, pairs: list[tuple[Any, Any]], averager: Averager | None = None
    ) -> tuple[Any, list[tuple[Any, Any]]]:
        gradients, variables = _unzipped(pairs)
        is_due, averages = self._step.add_gradients(gradients, variables, averager)
        return is_due, list(zip(averages, variables, strict=True))

    @unconverted
    def minimize(self, *arguments: Any, **options: Any) -> Any:
        self._is_minimizing = True
        try:
            return type(self._optimizer).minimize(self._optimizer, *arguments, **options)
        finally:
            self._is_minimizing = False

    @unconverted
    def compute_gradients(self, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
        plain = type(self._optimizer).compute_gradients
        averager = None if self._is_minimizing else self._for_the_script
        is_due, pairs = self._average(plain(self._optimizer, *arguments, **options), averager)
        for gradient, variable in pairs:
            if gradient is not None:
                key = variable.ref() if tf.executing_eagerly() else _values_of(gradient).op
                self._averaged[key] = is_due
        return pairs

    def _find_is_due(self, gradient: Any, variable: Any, unrelated: set[tf.Operation]) -> Any:
        """Whether an update is due with this gradient, or None if it has not been averaged.

        The script may have clipped it since compute_gradients(), so this searches the graph
        backwards. `unrelated` collects the ops that earlier searches have ruled out.
        """
        if tf.executing_eagerly():
            return self._averaged.pop(variable.ref(), None)
        seen, waiting = set(), [getattr(_values_of(gradient), "op", None)]
        while waiting:
            if (op := waiting.pop()) in self._averaged:
                return self._averaged[op]
            if op is not None and op not in seen and op not in unrelated:
                seen.add(op)
                waiting += [tensor.op for tensor in op.inputs]
        unrelated |= seen
        return None

    @unconverted
    def apply_gradients(self, grads_and_vars: Any, *arguments: Any, **options: Any) -> Any:
        """Gradients that come from elsewhere, such as tf.gradients, are averaged here."""
        pairs, unrelated = list(grads_and_vars), set[tf.Operation]()
        found = [self._find_is_due(gradient, variable, unrelated) for gradient, variable in pairs]
        own = [index for index, is_due in enumerate(found) if is_due is None]
        is_due = next((one for one in found if one is not None), None)
        if is_due is None or any(pairs[index][0] is not None for index in own):
            is_due, averaged = self._average([pairs[index] for index in own])
            for index, pair in zip(own, averaged, strict=True):
                pairs[index] = pair
        plain = type(self._optimizer).apply_gradients
        update = functools.partial(plain, self._optimizer, pairs, *arguments, **options)
        return self._step.update(is_due, *_unzipped(pairs), update)


def distribute(optimizer: Any, step: DistributedStep, for_the_script: Averager) -> None:
    """`for_the_script` averages the gradients that compute_gradients() hands to the script."""
    methods = _Methods(optimizer, step, for_the_script)
    optimizer.minimize = methods.minimize
    optimizer.compute_gradients = methods.compute_gradients
    optimizer.apply_gradients = methods.apply_gradients
