"""DistributedTrainer: Gluon's Trainer, stepping as one process would on all ranks' batches."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import mxnet as mx
import numpy as np

from .._compression.compressors import Compression
from .._errors import UsageError
from .._job.basics import rank
from .._job.components import Component
from .._job.process_sets import ProcessSet, global_process_set
from .._job.state import job
from .._ops.arrays import arrays
from .._ops.calls import (
    AnyCompressor,
    Average,
    Sum,
    check_compressor,
    gradient_call,
    is_lossy,
    trains_alone,
)
from .._ops.codecs import Codec
from .._ops.operations import Call, Kind, Op
from .._training import asynchronous
from . import _internals
from ._async import AsyncUpdates
from ._broadcast import broadcast_parameter, broadcast_states, stable_names
from ._buckets import Buckets, Gradient
from ._compression_params import from_optimizer
from ._drift import DriftCheck, rates_of
from ._ndarrays import clear
from ._optimizer import DistributedMixin, make_plain
from ._replica import Replica

_ROUNDING = 1e-14  # The relative error of a sum of squares in float64.


class _ParameterSerials(Component):
    """Numbers parameters. An id() would not do, since it is reused once a parameter is freed."""

    def __init__(self) -> None:
        self._serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._next = itertools.count()

    def of(self, parameters: list[Any]) -> frozenset[int]:
        return frozenset(self._serials.setdefault(one, next(self._next)) for one in parameters)


class DistributedTrainer(_internals.Trainer):
    """A Gluon trainer that steps as one process would on all ranks' batches together.

        trainer = bps.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
        with autograd.record():
            loss = loss_function(net(data), labels)
        loss.backward()
        trainer.step(len(data))

    Every rank gets the root's parameters in the first recorded pass, and its optimizer's state in
    the first step. So the root alone may read a checkpoint. From time to time a step compares the
    ranks' weights and rates. `save_states` writes the plain trainer's file.

    Args:
        params: The parameters to train, as for `gluon.Trainer`.
        optimizer: An optimizer or its name.
        optimizer_params: The optimizer's arguments, if it is given by name.
        root_rank: The rank whose values count, by its number in the whole job.
        compression_params: BytePS's dict of compression options. It replaces `compression`.
        compression: How gradients are encoded for sending, such as `Compression.fp16`.
        gradient_predivide_factor: Gradients are divided by it before the sum, and multiplied after.
        prefix: A prefix for the exchanges' names.
        num_groups: Has no effect.
        process_set: The ranks that train together. Any other rank trains alone.
        ranks_may_differ: If true, the trainer neither broadcasts nor compares.

    Attributes:
        compression: The compressor in use. A lossy one has a `state_dict()` for checkpoints.

    Raises:
        UsageError: An argument is invalid, or a parameter is stored as `row_sparse`.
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
        ranks_may_differ: bool = False,
    ) -> None:
        self._call = gradient_call(Average, gradient_predivide_factor, process_set)
        self._broadcast = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        check_compressor(compression)
        if not trains_alone(process_set) and root_rank not in process_set.ranks:
            raise UsageError(f"root_rank is {root_rank!r}, but the ranks are {process_set.ranks}.")
        self._prefix = prefix or ""
        if isinstance(optimizer, DistributedMixin):
            ranks_may_differ |= optimizer._drift is None
            self._unwrap(optimizer)
        super().__init__(params, optimizer, optimizer_params, update_on_kvstore=False)
        parameters = _internals.parameters_of(self)
        if _internals.has_sparse_weights(self):
            raise UsageError(
                "A parameter is stored as row_sparse, which needs one of MXNet's own stores. Use a "
                "dense one with sparse_grad=True."
            )
        self.compression, self._decay = compression, None
        if compression_params:
            self.compression, self._decay = from_optimizer(compression_params, self.optimizer)
            if compression_params.get("momentum") and _internals.has_sparse_gradients(self):
                raise UsageError(
                    "Sparse gradients pass by the compressor, and would get no momentum."
                )
        if isinstance(self.compression, Codec):
            owner = job.component(_ParameterSerials).of(parameters)
            self._prefix += self.compression._prefix_for(owner)
        asynchronous.applies(process_set, self.compression)  # Refuses what cannot be asynchronous.
        self._async_updates = AsyncUpdates(process_set) if asynchronous.is_enabled() else None
        self._names = stable_names([parameter.name for parameter in parameters])
        self._steps = 0
        self._averaged: list[Any] = []  # The parameters whose gradients await the update.
        self._buckets = Buckets()
        self._drift = DriftCheck(process_set)
        by_name = dict(zip(self._names, parameters, strict=True))
        self._replica = (
            None if ranks_may_differ else Replica(by_name, self._broadcast, self._prefix)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Supply what a pickle of version 0.1.0 lacks. Each pickled parameter holds its trainer."""
        added_since: dict[str, Any] = {
            "_async_updates": None,
            "_steps": 0,
            "_averaged": [],
            "_buckets": Buckets(),
            "_drift": DriftCheck(state["_call"].process_set),
            "_replica": None,
        }
        self.__dict__.update(added_since | state)

    @property
    def _averages(self) -> bool:
        """Whether steps average gradients. It is asked each time, since a job may grow."""
        return self._async_updates is None and not trains_alone(
            self._call.process_set, self.compression
        )

    def _unwrap(self, optimizer: Any) -> None:
        """Make a DistributedOptimizer plain, so that each gradient is sent only once."""
        if not isinstance(optimizer, DistributedMixin):
            return
        own, other = self._call.process_set, optimizer._call.process_set
        if other is not global_process_set and other.ranks != own.ranks:
            raise UsageError(
                f"The optimizer averages over {other}, but the trainer over {own}. Give the "
                "trainer a plain optimizer, and the process set that is meant."
            )
        make_plain(optimizer)

    def _catch_up(self, broadcast: Call) -> None:
        for name, parameter in zip(self._names, _internals.parameters_of(self), strict=True):
            if _internals.has_values(parameter):
                broadcast_parameter(broadcast, f"{self._prefix}Parameter.{name}", parameter)
        broadcast_states(_internals.updaters_of(self), f"{self._prefix}optimizer", broadcast)

    def _totals(self, what: str, numbers: list[float]) -> list[float]:
        """Sum each of the numbers over the ranks."""
        name, ranks = f"{self._prefix}{what}", self._call.process_set
        own = np.array(numbers, np.float64)
        return list(arrays.allreduce(own, name=name, op=Sum, process_set=ranks))

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Average the gradients, and update the parameters.

        It waits until all ranks have called it, but not for the exchange or the update.

        Args:
            batch_size: This rank's batch size, which may differ from the others'.
            ignore_stale_grad: Whether to skip parameters that no rank's backward pass has reached.

        Raises:
            MismatchError: The ranks differ in their weights or rates.
            UsageError: A parameter has no shape yet on this rank.
        """
        if self._averages:
            super().update(self._average_gradients(batch_size), ignore_stale_grad)
        else:
            super().step(batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Average the gradients, so that the script can clip them before `update()`.

        Raises:
            MismatchError: The ranks differ in their weights or rates.
            UsageError: `compression_params` has onebit with momentum, and there is weight decay.
        """
        if not self._averages:
            super().allreduce_grads()
        elif self._decay is not None:
            raise UsageError(
                "With onebit, momentum and wd, only step() knows the gradients' scale."
            )
        else:
            self._average_gradients(0)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update the parameters, after `allreduce_grads()`. Every rank must call it.

        Args:
            batch_size: This rank's batch size, which may differ from the others'.
            ignore_stale_grad: Whether to skip parameters that no rank's backward pass has reached.
        """
        if self._averages:
            total = float(self._totals("the batch size", [batch_size])[0])
            batch_size = total / self._call.process_set.size()
        super().update(batch_size, ignore_stale_grad)

    def _trained(self) -> list[tuple[str, int, Any]]:
        """The name, the index and the parameter of each that has a gradient, sorted by name."""
        pairs = enumerate(zip(self._names, _internals.parameters_of(self), strict=True))
        trained = sorted((name, i, one) for i, (name, one) in pairs if one.grad_req != "null")
        if unused := [name for name, _, one in trained if _internals.is_deferred(one)]:
            raise UsageError(
                f'"{unused[0]}" has no shape, since rank {rank()} has not used it yet. Give its '
                "layer the size of its input."
            )
        return trained

    @contextmanager
    def _around_update(self) -> Iterator[None]:
        self._unwrap(self.optimizer)  # The script may have loaded or wrapped it since.
        if self._replica is not None:
            self._replica.drop_copies()
        while self._averaged:
            for data in self._averaged.pop().list_data():
                _internals.set_fresh_gradient(data, True)
        self._steps += 1
        with ExitStack() as stack:
            if self._async_updates is not None and not trains_alone(self._call.process_set):
                weights = {name: one.list_data() for name, _, one in self._trained()}
                stack.enter_context(self._async_updates.step(weights, are_all=True))
            yield

    def _average_gradients(self, batch_size: float) -> float:
        """Start averaging, and return what to divide the results by.

        This waits for all ranks, but for the engine only when it compares weights.
        """
        if self._replica is not None and not self._replica.is_confirmed():
            self._unwrap(self.optimizer)
            self._steps = self._replica.confirm(self._steps)
            broadcast_states(
                _internals.updaters_of(self), f"{self._prefix}optimizer", self._broadcast
            )
        trained = self._trained()
        fresh = [any(map(_internals.has_fresh_gradient, one.list_data())) for _, _, one in trained]
        rate = float(self.learning_rate)
        accesses = (0, 0) if self._replica is None else self._replica.take_accesses()
        gradients = [
            Gradient(f"{self._prefix}Gradient.{name}", -index, parameter.list_grad()[0])
            for name, index, parameter in trained
        ]
        self._buckets.prepare(gradients, self.compression)
        own = [batch_size, 1, rate, rate**2, *accesses, self._buckets.checksum, *fresh]
        samples, present, rates, squares, reads, writes, checksums, *use_counts = self._totals(
            "the gradients of step()", own
        )
        if self._replica is not None:
            # n x sum(r²) = sum(r)² holds only if all n rates are equal.
            rates_vary = present * squares > rates**2 * (1 + _ROUNDING)
            self._check_drift(trained, rates_vary, (reads, writes))
        call = self._call._replace(
            lr_and_loss_scale=(rate, 1 / (_internals.gradient_scale_of(self) or 1))
        )
        divisor = float(samples) / call.process_set.size()
        # As in BytePS, divide by the samples before compressing, since unscaled onebit would lose
        # that factor. After allreduce_grads() it is too late for that.
        if samples and is_lossy(self.compression) and not self._averaged:
            call, divisor = call._replace(op=Op.SUM, prescale=1 / samples, postscale=1.0), 1.0
        used = {name: one for name, _, one in itertools.compress(trained, use_counts)}
        self._averaged += used.values()
        with mx.autograd.pause():
            for parameter in used.values():
                _gather_on_first_device(parameter)
            self._buckets.exchange(call, use_counts, checksums == present * self._buckets.checksum)
            for name, parameter in used.items():
                self._complete_average(name, parameter)
        return divisor

    def _check_drift(
        self, trained: list[tuple[str, int, Any]], rates_vary: bool, accesses: tuple[float, ...]
    ) -> None:
        rates = rates_of(self.optimizer) | {"rescale_grad": _internals.gradient_scale_of(self)}
        is_due = self._drift.begin_step(self, rates, accesses)
        if is_due or rates_vary:
            weights = {name: one.list_data()[0] for name, _, one in trained if is_due}
            self._drift.compare(weights, rates)

    def _complete_average(self, name: str, parameter: Any) -> None:
        """Add any weight decay to the average, and give it to the parameter's other devices."""
        first, *others = parameter.list_grad()
        if self._decay is not None:
            self._decay.add(name, first, parameter.list_data()[0], parameter.wd_mult)
        for other in others:
            first.copyto(other)


def _gather_on_first_device(parameter: Any) -> None:
    """Add up this rank's gradients. If only other ranks have used the parameter, they are zero."""
    first, *others = gradients = parameter.list_grad()
    for data, gradient in zip(parameter.list_data(), gradients, strict=True):
        if not _internals.has_fresh_gradient(data) and parameter.grad_req == "write":
            clear(gradient)
        # So a step() after allreduce_grads() sends nothing.
        _internals.set_fresh_gradient(data, False)
    for other in others:
        (first + other.copyto(first.ctx)).copyto(first)
