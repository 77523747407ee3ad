"""Makes a v1 optimizer compute, and step on, the whole batch's gradients."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ._exchange import unconverted
from ._passes import Passes, when


class _Methods:
    def __init__(self, optimizer: Any, passes: Passes) -> None:
        self._optimizer, self._passes = optimizer, passes
        self._computed: dict[Any, Any] = {}  # By variable, whether its step is due.

    def _averaged(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        variables = [variable for _, variable in pairs]
        is_due, gradients = self._passes.add([gradient for gradient, _ in pairs], variables)
        self._computed.update((variable.ref(), is_due) for variable in variables)
        return list(zip(gradients, variables, strict=True))

    @unconverted
    def compute_gradients(self, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
        plain = type(self._optimizer).compute_gradients
        return self._averaged(plain(self._optimizer, *arguments, **options))

    @unconverted
    def apply_gradients(self, grads_and_vars: Any, *arguments: Any, **options: Any) -> Any:
        """Gradients that come from elsewhere, such as tf.gradients, are averaged here."""
        pairs = list(grads_and_vars)
        if own := [i for i, (_, one) in enumerate(pairs) if one.ref() not in self._computed]:
            for index, pair in zip(own, self._averaged([pairs[i] for i in own]), strict=True):
                pairs[index] = pair
        is_due = self._computed[pairs[0][1].ref()] if pairs else True
        # A v1 graph may apply the same gradients in several ops. Other code computes them anew.
        is_v1_graph = not (tf.executing_eagerly() or tf.inside_function())
        for index in own if is_v1_graph else range(len(pairs)):
            self._computed.pop(pairs[index][1].ref(), None)
        plain = type(self._optimizer).apply_gradients
        return when(is_due, lambda: plain(self._optimizer, pairs, *arguments, **options))


def distribute(optimizer: Any, passes: Passes) -> None:
    if "apply_gradients" in vars(optimizer):
        raise UsageError("This optimizer is a DistributedOptimizer already.")
    methods = _Methods(optimizer, passes)
    optimizer.compute_gradients = methods.compute_gradients
    optimizer.apply_gradients = methods.apply_gradients
