"""Keras 3 on JAX. The exchange is a call of the host from inside the compiled step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ... import jax as jax_plugin
from ..._training.blocking_step import BlockingStep, Exceptions
from ...jax import _host, _step
from .blocking import HOW_TO_BROADCAST, BlockingBackend


class _Jax(BlockingBackend):
    plugin, collectives = jax_plugin, _host.arrays

    @staticmethod
    def hide_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
        return function  # JAX traces a function by running it, and never reads its source.

    def is_tracing(self) -> bool:
        return _host.is_tracing()

    def compare_if_due(self, step: BlockingStep, weights: dict[str, Any], optimizer: Any) -> None:
        values = {name: weight.value for name, weight in weights.items()}
        _step.compare_if_due(step, values, [self.learning_rate(optimizer)], HOW_TO_BROADCAST)

    def combine(
        self,
        step: BlockingStep,
        gradients: dict[str, Any],
        variables: dict[str, Any],
        exceptions: Exceptions,
        lr_and_loss_scale: tuple[Any, Any],
    ) -> tuple[Any, dict[str, Any]]:
        # A trace fixes which gradients exist, so the ranks must agree on that.
        present = {name: self.to_tensor(one) for name, one in gradients.items() if one is not None}
        return _step.combine(step, present, exceptions, lr_and_loss_scale)

    def fetch_state(self, model: Any) -> None:
        # Keras has renamed the method.
        (getattr(model, "state_sync", None) or model.jax_state_sync)()

    def trace_again(self, model: Any) -> None:
        # JAX would find the former trace by its function, which is still the same.
        if model.train_function is not None and int(self.to_numpy(model.optimizer.iterations)):
            jax.clear_caches()


BACKEND = _Jax()
