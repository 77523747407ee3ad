"""Keras 3 on PyTorch. The exchange follows the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import torch

from ... import torch as torch_plugin
from ..._job.process_sets import ProcessSet
from ..._keras import _internals as keras_internals
from ..._keras.models import wrapped_optimizers_of
from ..._training import drift
from ..._training.blocking_step import BlockingStep, Exceptions
from ..._training.step_counts import NOT_DUE
from ...torch import _internals
from ...torch._grad_sync.snapshot import sample_of
from ...torch._transfer.collectives import collectives
from .blocking import HOW_TO_BROADCAST, BlockingBackend


class _Torch(BlockingBackend):
    plugin, collectives = torch_plugin, collectives

    @staticmethod
    def hide_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
        return _internals.not_compiled_lazily(function)

    def is_tracing(self) -> bool:
        return False

    def compare_if_due(self, step: BlockingStep, weights: dict[str, Any], optimizer: Any) -> None:
        if (number := step.count()) == NOT_DUE:
            return
        fingerprints = {
            name: drift.fingerprint(sample_of(weight.value, number), drift.EPSILONS[weight.dtype])
            for name, weight in sorted(weights.items())
            if weight.dtype in drift.EPSILONS
        }
        step.compare(fingerprints, [self.learning_rate(optimizer)], HOW_TO_BROADCAST)

    def combine(
        self,
        step: BlockingStep,
        gradients: dict[str, Any],
        variables: dict[str, Any],
        exceptions: Exceptions,
        lr_and_loss_scale: tuple[Any, Any],
    ) -> tuple[Any, dict[str, Any]]:
        def dense(name: str, gradient: Any) -> Any:
            if gradient is None:  # Another rank's batch may have used the variable.
                return torch.zeros_like(variables[name].value)
            return self.to_tensor(gradient).detach().to_dense()

        rate, scale = map(float, lr_and_loss_scale)
        own = {name: dense(name, gradient) for name, gradient in gradients.items()}
        combined = step.combine(own, exceptions, (rate, scale))
        return combined is not None, combined or {}

    def trace_again(self, model: Any) -> None:
        """torch.compile notices a change by itself."""

    def before_fit(self, model: Any) -> None:
        sends_twice = torch.distributed.is_initialized() and wrapped_optimizers_of(model)
        keras_internals.allow_ddp(model, not sends_twice)

    def broadcast_buffers(self, model: Any, root_rank: int, ranks: ProcessSet) -> None:
        buffers = [
            buffer
            for layer in keras_internals.all_layers(model)
            if isinstance(layer, keras.layers.TorchModuleWrapper)
            for buffer in layer.module.buffers()
        ]
        collectives.broadcast_parameters(buffers, root_rank, "Buffer.", ranks)

    def has_own_metrics(self) -> bool:
        return not torch.distributed.is_initialized()  # If it is, Keras adds the ranks' metrics up.


BACKEND = _Torch()
