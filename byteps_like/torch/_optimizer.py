"""DistributedOptimizer: any optimizer, stepping on gradients averaged over all ranks."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from .._errors import UsageError
from .._job.basics import is_initialized, rank
from .._job.process_sets import ProcessSet, global_process_set
from .._ops.calls import Average, gradient_call
from .._ops.operations import Call, Kind, Op
from .._training import asynchronous
from ._async import AsynchronousSteps
from ._grad_sync import patches
from ._grad_sync.averager import Averager, name_parameters
from ._grad_sync.drift import Rate
from ._grad_sync.gradient import Policy
from ._grad_sync.sync_state import SyncPoint
from ._internals import NO_PASS, STEP_WAS_CALLED, current_pass, mark_step_as_wrapped
from ._transfer.collectives import collectives
from .compression import Compression, Compressor


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """The parameters of all of the optimizer's groups, in their order."""
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _rate_of(group: dict[str, Any]) -> Rate:
    """The group's learning rate, or 0. A tensor stays unread, since it may be on a GPU."""
    rate: Rate | None = group.get("lr")
    return 0.0 if rate is None else rate


class Distributed(torch.optim.Optimizer):
    """The methods that `DistributedOptimizer` adds to an optimizer.

    The optimizer gets a new class, whose bases are this class and then its plain class.
    """

    _averager: Averager
    _skipping = False  # Whether the script is inside skip_synchronize().
    _scaler: Any = None  # A compressor's state follows its scale.

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UsageError(f"Make a plain {type(self).__name__}, and wrap that.")

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change how many backward passes add to the gradients before those are sent.

        Args:
            passes: The new value of `backward_passes_per_step`.

        Raises:
            UsageError: `passes` is not a whole number of 1 or more.
        """
        self._averager.set_passes_per_step(passes)

    def synchronize(self) -> None:
        """Wait until every rank has ended its backward passes, and average what is left.

        `step()` does this too, and no gradient is sent twice. Call it on every rank before you
        change gradients, as by clipping, if the ranks may run different numbers of passes.

        Raises:
            MismatchError: The ranks differ in their parameters, steps, weights or learning rates.
            UsageError: The script has changed a gradient before that could be averaged.
        """
        self._settle(SyncPoint.SYNCHRONIZE, is_asked_for=True)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Return a context in which `step()` does not wait for the other ranks.

        Scripts for Horovod and BytePS use it after `synchronize()`. It is never needed here, since
        no gradient is sent twice in any case.
        """
        before, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = before

    def _watch(self) -> None:
        self._averager.watch(parameters_of(self))

    def _settle(
        self, point: SyncPoint, leave_in_flight: bool = False, is_asked_for: bool = False
    ) -> None:
        self._watch()
        rates = list(map(_rate_of, self.param_groups))
        self._averager.settle(point, leave_in_flight, rates, is_asked_for)

    @mark_step_as_wrapped
    def step(self, closure: Callable[[], Any] | None = None, *more: Any, **options: Any) -> Any:
        """Do what `synchronize()` does, and then take the plain optimizer's step.

        Args:
            closure: Computes the loss and its gradients, as for the plain optimizer. A scalar loss
                is averaged over the ranks too, or summed under `op=Sum`.
            *more: Passed on to the plain optimizer.
            **options: Passed on to the plain optimizer.

        Returns:
            What the plain optimizer's step returns.

        Raises:
            MismatchError: The ranks differ in their parameters, steps, weights or learning rates.
                Every rank raises it before it changes a weight.
            UsageError: The script has changed a gradient before that could be averaged.
        """
        vars(self)[STEP_WAS_CALLED] = True
        result: Any
        if closure is not None:
            result = super().step(functools.partial(self._evaluate, closure), *more, **options)
        else:
            if not self._skipping:
                self._settle(SyncPoint.STEP)
            result = super().step(*((None, *more) if more else ()), **options)
        self._averager.count_step()
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Call the closure, and average both its gradients and its loss.

        An optimizer may steer by the loss, as L-BFGS does, and all ranks must steer alike.
        """
        loss = closure()
        if not self._skipping:
            self._settle(SyncPoint.STEP)
        if self._averager.consensus is None or self._averager.is_under_ddp_join:
            return loss
        policy = self._averager.policy
        # A closure may have nothing to say on some ranks, or a loss for each sample.
        is_scalar = isinstance(loss, float) or (torch.is_tensor(loss) and loss.numel() == 1)
        value = loss.item() if is_scalar and torch.is_tensor(loss) else loss
        own = torch.tensor(value if is_scalar else 0, dtype=torch.float64, device="cpu")
        call = Call(Kind.ALLREDUCE, policy.process_set, Op.SUM if policy.sums else Op.AVERAGE)
        shared = collectives.run(call, "the loss of step()", [own])[0][0].item()
        if not is_scalar:
            return loss
        return torch.full_like(loss, shared) if isinstance(loss, torch.Tensor) else shared

    def _before_scaled_step(self, scaler: Any) -> None:
        """GradScaler.step() is about to look at the gradients, and may skip step()."""
        self._scaler = scaler
        if not self._skipping:
            self._settle(SyncPoint.SYNCHRONIZE)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        """Clear the gradients as the plain optimizer does, also those that are being exchanged."""
        if is_initialized():
            self._watch()
        self._averager.discard()
        super().zero_grad(*arguments, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as the plain optimizer does, and average its gradients too.

        Every rank must add the same groups, in the same order.
        """
        super().add_param_group(param_group)
        self._watch()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is the plain optimizer, which opens without this package."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


class _Asynchronous(Distributed):
    """An optimizer that steps on this rank's own gradients. Its averager has no other rank."""

    _steps: AsynchronousSteps

    @mark_step_as_wrapped
    def step(self, *arguments: Any, **options: Any) -> Any:
        with self._steps.step(parameters_of(self)):
            return super().step(*arguments, **options)


class LrAndLossScale:
    """A function for `Policy.lr_and_loss_scale`, which does not keep the optimizer alive.

    Reading either number may wait for the GPU, so a backward pass reads them only once.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer: weakref.ref[Any] = weakref.ref(optimizer)
        self._read_in_pass, self._factors = NO_PASS, (0.0, 0.0)

    def __call__(self) -> tuple[float, float]:
        if (optimizer := self._optimizer()) is None:
            return 0.0, 0.0
        if (number := current_pass()) == NO_PASS or number != self._read_in_pass:
            scale = optimizer._scaler.get_scale() if optimizer._scaler else 0.0
            # One group's rate will do: only changes count, and schedulers change all groups alike.
            rate = float(_rate_of(optimizer.param_groups[0]))
            self._read_in_pass, self._factors = number, (rate, scale)
        return self._factors


def check_plain(optimizer: torch.optim.Optimizer) -> None:
    """Raise UsageError unless this is an optimizer that has not been wrapped."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a PyTorch optimizer, not {type(optimizer).__name__}.")
    if isinstance(optimizer, Distributed):
        raise UsageError("This optimizer is a DistributedOptimizer already.")


def convert(optimizer: torch.optim.Optimizer, first_base: type, averager: Averager) -> Any:
    """Put `first_base` before the optimizer's class, and return the optimizer.

    It stays the same object, so that a scheduler or a scaler that holds it goes on working.
    """
    patches.install_for_training()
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
    ranks_may_differ: bool = False,
) -> Any:
    """Make an optimizer train as one process would on the batches of all ranks.

    The gradients are sent while the rest of the backward pass still runs, and all are averaged when
    `backward()` returns. So clipping, `GradScaler` and logging see the whole batch's gradients.
    Where stock DDP averages a gradient, this does not send it again. Every rank must wrap the same
    optimizers in the same order, and take the same steps.

    ```python
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    ```

    Args:
        optimizer: Any PyTorch optimizer that has not been wrapped.
        named_parameters: Gives the names that messages show. Parameters in it that the optimizer
            lacks are averaged too, if the script reads their `grad`.
        compression: What the gradients become on the wire. See `Compression`.
        backward_passes_per_step: With N, only every Nth pass sends the gradients. That saves
            traffic and, without compression, changes no result.
        op: `Average`, or `Sum` to train on the sum of the ranks' losses.
        gradient_predivide_factor: Gradients are divided by it before they are added up, and
            multiplied by it afterwards.
        num_groups: Accepted for Horovod's scripts. Small gradients are sent together anyway.
        groups: Accepted for the same reason.
        sparse_as_dense: Whether sparse gradients become dense. Those of `SparseAdam` never do.
        process_set: The ranks that train together. Any other rank trains alone.
        ranks_may_differ: Turns off the check, in each step, that all ranks have the same weights
            and learning rates.

    Returns:
        The same object, which has become an instance of a subclass. Its `step()` waits for every
        rank, and it also has `synchronize()`, `skip_synchronize()` and
        `set_backward_passes_per_step()`. A copy or a pickle of it is the plain optimizer.

    Raises:
        UsageError: `init()` has not been called, an argument is wrong, the optimizer is wrapped
            already, or the model is sharded.
    """
    check_plain(optimizer)
    call = gradient_call(op, gradient_predivide_factor, process_set)
    names = name_parameters(named_parameters or ())
    if isinstance(optimizer, torch.optim.SparseAdam):  # It takes no dense gradient.
        sparse_as_dense = False
    policy = Policy(
        process_set,
        compression,
        sums=call.op == Op.SUM,
        predivide=call.postscale,
        sparse_as_dense=sparse_as_dense,
        lr_and_loss_scale=LrAndLossScale(optimizer),
    )
    is_async = asynchronous.applies(process_set, compression)
    if is_async:
        policy = replace(policy, process_set=ProcessSet([rank()]))
    averager = Averager(dict(names), policy, has_steps=True, ranks_may_differ=ranks_may_differ)
    averager.set_passes_per_step(backward_passes_per_step)
    if not is_async:
        return convert(optimizer, Distributed, averager)
    vars(optimizer)["_steps"] = AsynchronousSteps(names, process_set)
    return convert(optimizer, _Asynchronous, averager)
