"""Makes a v1 optimizer compute, and step on, the whole batch's gradients."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ._exchange import unconverted
from ._passes import Passes


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


class _Methods:
    """It remembers what is averaged, and whether a step is due with that: eagerly by the variable,
    and in a graph by the op that yields the gradient."""

    def __init__(self, optimizer: Any, passes: Passes) -> None:
        self._optimizer, self._passes = optimizer, passes
        self._averaged: dict[Any, Any] = {}

    def _average(self, pairs: list[tuple[Any, Any]]) -> tuple[Any, list[tuple[Any, Any]]]:
        variables = [variable for _, variable in pairs]
        is_due, gradients = self._passes.add([gradient for gradient, _ in pairs], variables)
        return is_due, list(zip(gradients, variables, strict=True))

    @unconverted
    def compute_gradients(self, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
        plain = type(self._optimizer).compute_gradients
        is_due, pairs = self._average(plain(self._optimizer, *arguments, **options))
        for gradient, variable in pairs:
            if gradient is not None:
                key = variable.ref() if tf.executing_eagerly() else _values_of(gradient).op
                self._averaged[key] = is_due
        return pairs

    def _when_due(self, gradient: Any, variable: Any, unrelated: set[tf.Operation]) -> Any:
        """None unless it comes from compute_gradients(), by way of clipping or the like."""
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
        found = [self._when_due(gradient, variable, unrelated) for gradient, variable in pairs]
        own = [index for index, is_due in enumerate(found) if is_due is None]
        is_due = next((one for one in found if one is not None), None)
        if is_due is None or any(pairs[index][0] is not None for index in own):
            is_due, averaged = self._average([pairs[index] for index in own])
            for index, pair in zip(own, averaged, strict=True):
                pairs[index] = pair
        plain = type(self._optimizer).apply_gradients
        step = functools.partial(plain, self._optimizer, pairs, *arguments, **options)
        return self._passes.step(is_due, [variable for _, variable in pairs], step)


def distribute(optimizer: Any, passes: Passes) -> None:
    if "apply_gradients" in vars(optimizer):
        raise UsageError("This optimizer is a DistributedOptimizer already.")
    methods = _Methods(optimizer, passes)
    optimizer.compute_gradients = methods.compute_gradients
    optimizer.apply_gradients = methods.apply_gradients
