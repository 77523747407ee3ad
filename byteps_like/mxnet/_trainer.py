"""DistributedTrainer: Gluon's Trainer, stepping as one process would on all ranks' batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._arrays import Compression, arrays
from .._basics import rank
from .._calls import Average, Compressor, Sum, check_compressor, gradient_call, trains_alone
from .._errors import UsageError
from .._operations import Call, Kind
from .._process_sets import ProcessSet, global_process_set
from ._broadcast import BeforeFirstPass, broadcast_parameter, broadcast_states, stable
from ._ndarrays import clear, overwrite
from ._optimizer import Distributed, make_plain


def _compressor(settings: Mapping[str, Any] | None, given: Compressor[Any]) -> Compressor[Any]:
    if not isinstance(settings, Mapping | None):
        raise UsageError(f"compression_params must be a dict, not {settings!r}.")
    if settings and settings.get("compressor"):
        raise UsageError(f"This version has no compressor {settings['compressor']!r}, only fp16.")
    check_compressor(given)
    return Compression.fp16 if settings and settings.get("fp16") else given


class DistributedTrainer(mx.gluon.Trainer):
    """Also gives every rank the root's parameters and optimizer state.

    `step(batch_size)` takes this rank's batch size, which may differ from the others'.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        root_rank: int = 0,
        compression_params: Mapping[str, Any] | None = None,
        *,
        compression: Compressor[Any] = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._call = gradient_call(Average, gradient_predivide_factor, process_set)
        self._broadcast = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        self._compression = _compressor(compression_params, compression)
        if not trains_alone(process_set) and root_rank not in process_set.ranks:
            raise UsageError(f"root_rank is {root_rank!r}, but the ranks are {process_set.ranks}.")
        self._prefix = prefix or ""
        if isinstance(optimizer, Distributed):
            make_plain(optimizer)
        super().__init__(params, optimizer, optimizer_params, update_on_kvstore=False)
        if self._contains_sparse_weight:
            raise UsageError(
                "A parameter is stored as row_sparse, which needs one of MXNet's own stores. Use a "
                "dense one with sparse_grad=True."
            )
        self._names = stable([parameter.name for parameter in self._params])
        self._has_stepped = self._has_broadcast = False
        if not trains_alone(process_set):
            for parameter in self._params:
                BeforeFirstPass(parameter, self._broadcast_parameters)

    def _broadcast_parameters(self) -> None:
        """Late enough for a checkpoint that the root reads, and before the first gradients."""
        if not self._has_broadcast:
            self._has_broadcast = True
            for name, parameter in zip(self._names, self._params, strict=True):
                broadcast_parameter(self._broadcast, f"{self._prefix}Parameter.{name}", parameter)

    def _totals(self, what: str, numbers: list[float]) -> list[float]:
        name, ranks = f"{self._prefix}{what}", self._call.process_set
        own = np.array(numbers, np.float64)
        return list(arrays.allreduce(own, name=name, op=Sum, process_set=ranks))

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        if trains_alone(self._call.process_set):
            super().step(batch_size, ignore_stale_grad)
        else:
            super().update(self._average_gradients(batch_size), ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Average the gradients, so that they can be clipped before `update()`."""
        if trains_alone(self._call.process_set):
            super().allreduce_grads()
        else:
            self._average_gradients(0)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        ranks = self._call.process_set
        if not trains_alone(ranks):
            batch_size = float(self._totals("the batch size", [batch_size])[0]) / ranks.size()
        super().update(batch_size, ignore_stale_grad)

    def _average_gradients(self, batch_size: float) -> float:
        """Returns the ranks' mean batch size. It waits for their calls, but not for any engine."""
        if not self._has_stepped:
            self._has_stepped = True
            self._broadcast_parameters()
            broadcast_states(self._updaters, f"{self._prefix}optimizer", self._broadcast)
        pairs = enumerate(zip(self._names, self._params, strict=True))
        trained = sorted((name, i, one) for i, (name, one) in pairs if one.grad_req != "null")
        if unused := [name for name, _, one in trained if one._deferred_init]:
            raise UsageError(
                f'"{unused[0]}" has no shape, since rank {rank()} has not used it yet. Give its '
                "layer the size of its input."
            )
        fresh = [any(data._fresh_grad for data in one.list_data()) for _, _, one in trained]
        samples, *users = self._totals("the gradients of step()", [batch_size, *fresh])
        for (name, index, parameter), is_used in zip(trained, users, strict=True):
            if is_used:
                self._average(f"{self._prefix}Gradient.{name}", -index, parameter)
        return float(samples) / self._call.process_set.size()

    def _average(self, name: str, priority: int, parameter: Any) -> None:
        """A parameter that only other ranks have used counts as zero here."""
        first, *others = gradients = parameter.list_grad()
        with mx.autograd.pause():
            for data, gradient in zip(parameter.list_data(), gradients, strict=True):
                if not data._fresh_grad and parameter.grad_req == "write":
                    clear(gradient)
                data._fresh_grad = True
            for other in others:
                (first + other.copyto(first.ctx)).copyto(first)
            overwrite(self._call._replace(priority=priority), name, first, self._compression)
            for other in others:
                first.copyto(other)
