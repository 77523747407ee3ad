"""DistributedOptimizer: any optimizer, stepping on gradients averaged over all ranks."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from .. import _async
from .._basics import is_initialized, rank
from .._calls import Average, gradient_call
from .._errors import UsageError
from .._operations import Call, Kind, Op
from .._process_sets import ProcessSet, global_process_set
from ._async import Sharing
from ._autograd import tensors
from ._averager import Averager, name_parameters
from ._census import Stage
from ._gradient import Policy
from .compression import Compression, Compressor

F = TypeVar("F")


def quiet(step: F) -> F:
    """Without these marks PyTorch would run the step hooks twice, and a learning-rate scheduler
    that was made before the wrapping would warn that step() has been replaced."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    return step


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Distributed(torch.optim.Optimizer):
    """Goes before the user's optimizer class in the bases of a new class."""

    _averager: Averager
    _skipping = False
    _scaler: Any = None  # A compressor's state follows its scale.

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UsageError(f"Make a plain {type(self).__name__}, and wrap that.")

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Send the gradients after this many backward passes have added to them."""
        self._averager.set_passes_per_step(passes)

    def synchronize(self) -> None:
        """Wait until every rank has ended its backward passes, and average what is left."""
        self._settle(Stage.SYNCHRONIZE)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` does not synchronize. Without it, no gradient is sent twice either."""
        before, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = before

    def _watch(self) -> None:
        self._averager.watch(parameters_of(self))

    def _settle(self, stage: Stage, leave_in_flight: bool = False) -> None:
        self._watch()
        rates = [group.get("lr") or 0 for group in self.param_groups]
        self._averager.settle(stage, leave_in_flight, rates)

    @quiet
    def step(self, closure: Callable[[], Any] | None = None, *more: Any, **options: Any) -> Any:
        self._opt_called = True
        result: Any
        if closure is not None:
            result = super().step(functools.partial(self._evaluate, closure), *more, **options)
        else:
            if not self._skipping:
                self._settle(Stage.STEP)
            result = super().step(*((None, *more) if more else ()), **options)
        self._averager.count_step()
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """An optimizer may steer by the loss, as L-BFGS does, and all ranks must steer alike."""
        loss = closure()
        if not self._skipping:
            self._settle(Stage.STEP)
        if self._averager.rounds is None:
            return loss
        policy = self._averager.policy
        # A closure may have nothing to say on some ranks, or a loss for each sample.
        is_scalar = isinstance(loss, float) or (torch.is_tensor(loss) and loss.numel() == 1)
        value = loss.item() if is_scalar and torch.is_tensor(loss) else loss
        own = torch.tensor(value if is_scalar else 0, dtype=torch.float64, device="cpu")
        call = Call(Kind.ALLREDUCE, policy.process_set, Op.SUM if policy.sums else Op.AVERAGE)
        shared = tensors.run(call, "the loss of step()", [own])[0][0].item()
        if not is_scalar:
            return loss
        return torch.full_like(loss, shared) if isinstance(loss, torch.Tensor) else shared

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step() asks this before it looks at the gradients, and may skip step()."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "step":
            if hasattr(scaler := caller.f_locals.get("self"), "get_scale"):
                self._scaler = scaler
            if not self._skipping:
                self.synchronize()
        name = "_step_supports_amp_scaling"
        return bool(vars(self).get(name, getattr(super(), name, False)))

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if is_initialized():
            self._watch()
        self._averager.discard()
        super().zero_grad(*arguments, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._watch()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is the plain optimizer, which opens without this package."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


class _Asynchronous(Distributed):
    """It steps on this rank's own gradients: its averager has no other rank."""

    _sharing: Sharing

    @quiet
    def step(self, *arguments: Any, **options: Any) -> Any:
        with self._sharing.step(parameters_of(self)):
            return super().step(*arguments, **options)


def factors_of(optimizer: torch.optim.Optimizer) -> Callable[[], tuple[float, float]]:
    return functools.partial(_factors, weakref.ref(optimizer))


def _factors(held: weakref.ref[Any]) -> tuple[float, float]:
    """Only their changes count, and a scheduler changes the rates of all groups alike."""
    if (optimizer := held()) is None:
        return 0.0, 0.0
    scale = optimizer._scaler.get_scale() if optimizer._scaler else 0.0
    return float(optimizer.param_groups[0].get("lr") or 0), scale


def check_plain(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a PyTorch optimizer, not {type(optimizer).__name__}.")
    if isinstance(optimizer, Distributed):
        raise UsageError("This optimizer is a DistributedOptimizer already.")


def convert(optimizer: torch.optim.Optimizer, first_base: type, averager: Averager) -> Any:
    """It stays the same object, so that a scheduler or a scaler that holds it stays right."""
    averager.watch(parameters_of(optimizer))
    optimizer.__class__ = type(type(optimizer).__name__, (first_base, type(optimizer)), {})
    vars(optimizer).pop("step", None)  # A scheduler's wrapper around the plain step().
    vars(optimizer)["_averager"] = averager
    return optimizer


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Make `optimizer` train as one process would on all ranks' batches, and return it.

    Each gradient leaves while the rest of the backward pass still runs, and all are averaged when
    backward() returns. `backward_passes_per_step` saves traffic, and changes no result.
    `named_parameters` gives the names that errors show. `num_groups` and `groups` have no effect,
    since whatever is ready leaves together.
    """
    check_plain(optimizer)
    call = gradient_call(op, gradient_predivide_factor, process_set)
    names, sums = name_parameters(named_parameters or ()), call.op == Op.SUM
    factors = factors_of(optimizer)
    policy = Policy(process_set, compression, sums, call.postscale, sparse_as_dense, factors)
    is_async = _async.applies(process_set, compression)
    if is_async:
        policy = replace(policy, process_set=ProcessSet([rank()]))
    averager = Averager(dict(names), policy, has_steps=True)
    averager.set_passes_per_step(backward_passes_per_step)
    if not is_async:
        return convert(optimizer, Distributed, averager)
    vars(optimizer)["_sharing"] = Sharing(names, process_set)
    return convert(optimizer, _Asynchronous, averager)
