"""DistributedTrainer: Gluon's Trainer, stepping as one process would on all ranks' batches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import mxnet as mx
import numpy as np

from .. import _async
from .._arrays import arrays
from .._basics import rank
from .._calls import (
    AnyCompressor,
    Average,
    Sum,
    check_compressor,
    gradient_call,
    is_lossy,
    trains_alone,
)
from .._codecs import Codec
from .._compression import Compression
from .._errors import UsageError
from .._operations import Call, Kind, Op
from .._process_sets import ProcessSet, global_process_set
from ._async import Sharing
from ._broadcast import BeforeFirstPass, broadcast_parameter, broadcast_states, stable
from ._compression_params import from_optimizer
from ._ndarrays import clear, overwrite
from ._optimizer import Distributed, make_plain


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
        compression: AnyCompressor = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._call = gradient_call(Average, gradient_predivide_factor, process_set)
        self._broadcast = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        check_compressor(compression)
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
        self.compression, self._decay = compression, None
        if compression_params:
            self.compression, self._decay = from_optimizer(compression_params, self._optimizer)
            if compression_params.get("momentum") and self._contains_sparse_grad:
                raise UsageError(
                    "Sparse gradients pass by the compressor, and would get no momentum."
                )
        if isinstance(self.compression, Codec):
            self._prefix += self.compression._prefix_for(frozenset(map(id, self._params)))
        is_async = _async.applies(process_set, self.compression)
        self._sharing = Sharing(process_set) if is_async else None
        self._averages = not (is_async or trains_alone(process_set, self.compression))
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
        if self._averages:
            super().update(self._average_gradients(batch_size), ignore_stale_grad)
        else:
            super().step(batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Average the gradients, so that they can be clipped before `update()`."""
        if not self._averages:
            super().allreduce_grads()
        elif self._decay is not None:
            raise UsageError(
                "With onebit, momentum and wd, only step() knows the gradients' scale."
            )
        else:
            self._average_gradients(0)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        if self._averages:
            total = float(self._totals("the batch size", [batch_size])[0])
            batch_size = total / self._call.process_set.size()
        super().update(batch_size, ignore_stale_grad)

    def _trained(self) -> list[tuple[str, int, Any]]:
        pairs = enumerate(zip(self._names, self._params, strict=True))
        trained = sorted((name, i, one) for i, (name, one) in pairs if one.grad_req != "null")
        if unused := [name for name, _, one in trained if one._deferred_init]:
            raise UsageError(
                f'"{unused[0]}" has no shape, since rank {rank()} has not used it yet. Give its '
                "layer the size of its input."
            )
        return trained

    def _update(self, ignore_stale_grad: bool = False) -> None:
        with ExitStack() as stack:
            if self._sharing is not None:
                weights = {name: one.list_data() for name, _, one in self._trained()}
                stack.enter_context(self._sharing.step(weights, are_all=True))
            super()._update(ignore_stale_grad)

    def _average_gradients(self, batch_size: float) -> float:
        """Returns what to divide them by. It waits for the ranks' calls, but for no engine."""
        if not self._has_stepped:
            self._has_stepped = True
            self._broadcast_parameters()
            broadcast_states(self._updaters, f"{self._prefix}optimizer", self._broadcast)
        trained = self._trained()
        fresh = [any(data._fresh_grad for data in one.list_data()) for _, _, one in trained]
        samples, *users = self._totals("the gradients of step()", [batch_size, *fresh])
        call = self._call._replace(factors=(self.learning_rate, 1 / (self._scale or 1)))
        divisor = float(samples) / call.process_set.size()
        if samples and is_lossy(self.compression):  # As in BytePS: unscaled onebit has no scale.
            call, divisor = call._replace(op=Op.SUM, prescale=1 / samples, postscale=1.0), 1.0
        for (name, index, parameter), is_used in zip(trained, users, strict=True):
            if is_used:
                self._average(call._replace(priority=-index), name, parameter)
        return divisor

    def _average(self, call: Call, name: str, parameter: Any) -> None:
        """A parameter that only other ranks have used counts as zero here."""
        first, *others = gradients = parameter.list_grad()
        with mx.autograd.pause():
            for data, gradient in zip(parameter.list_data(), gradients, strict=True):
                if not data._fresh_grad and parameter.grad_req == "write":
                    clear(gradient)
                data._fresh_grad = True
            for other in others:
                (first + other.copyto(first.ctx)).copyto(first)
            overwrite(call, f"{self._prefix}Gradient.{name}", first, self.compression)
            if self._decay is not None:
                self._decay.add(name, first, parameter.list_data()[0], parameter.wd_mult)
            for other in others:
                first.copyto(other)
