"""CrossBarrier: the next forward pass starts while gradients are still being exchanged.

step() only sets an access hook on each parameter. Whatever first uses a parameter's values waits
for its gradient, and applies the optimizer's own step to that parameter and to the others of its
bucket. So no reader can see a stale weight, and no thread competes with the model.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .._errors import UsageError
from .._job.components import Component
from .._job.process_sets import global_process_set
from .._job.state import job
from .._training import asynchronous
from . import _internals
from ._grad_sync import access_hooks, patches
from ._grad_sync.averager import Averager, has_view_for_gradient, name_parameters
from ._grad_sync.backward_hooks import hooks_by_parameter_id
from ._grad_sync.gradient import PendingAverage, Policy
from ._grad_sync.sync_state import SyncPoint
from ._optimizer import Distributed, LrAndLossScale, check_plain, convert, parameters_of
from .compression import Compression, Compressor


class _Update(NamedTuple):
    """What step() has left to do for one parameter. `options` are those of its group."""

    parameter: torch.Tensor
    wait_for_gradient: Callable[[], torch.Tensor | None]
    options: dict[str, Any]


class _DeferredUpdates(Component):
    """The updates that step() has left for later, of all optimizers."""

    def __init__(self) -> None:
        # By id, in the order in which the next forward pass is likely to need them.
        self._waiting: dict[int, torch.Tensor] = {}

    def add(self, updates: list[_Update], stepper: torch.optim.Optimizer) -> None:
        """At the next use of one of these parameters, have `stepper` update them all."""
        parameters = [update.parameter for update in updates]

        def apply() -> None:
            # It runs in the middle of the script's code, whatever modes that has switched on.
            with (
                torch.inference_mode(False),
                _internals.without_autocast(),
                _internals.without_func_transforms(),
            ):
                gradients = [update.wait_for_gradient() for update in updates]
                groups: dict[int, dict[str, Any]] = {}
                for parameter, _, options in updates:
                    access_hooks.clear(parameter)
                    del self._waiting[id(parameter)]
                    if id(options) not in groups:
                        groups[id(options)] = {**options, "params": []}
                    groups[id(options)]["params"].append(parameter)
                stepper.param_groups = list(groups.values())
                newer = _swap_gradients(parameters, gradients)
                try:
                    stepper.step()
                finally:
                    _swap_gradients(parameters, newer)

        for parameter in parameters:
            self._waiting[id(parameter)] = parameter
            access_hooks.on_using_values(parameter, apply)

    def settle(self) -> None:
        """A commit reads the compressors' state, so no gradient may be on its way."""
        self.finish()

    def finish(self) -> None:
        """Apply all of them now."""
        for parameter in list(self._waiting.values()):
            access_hooks.fire_value_hook(parameter)

    def close(self) -> None:
        """Drop those that are left, whose gradients a lost rank has kept from arriving."""
        while self._waiting:
            access_hooks.clear(self._waiting.popitem()[1])


def _swap_gradients(
    parameters: list[torch.Tensor], gradients: list[torch.Tensor | None]
) -> list[torch.Tensor | None]:
    """Give each parameter its gradient, and return those that they had."""
    before = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return before


class _UpdateBeforeForward:
    """A forward pre-hook for layers whose code may not be Python's, and so fire no access hook."""

    def __call__(self, module: torch.nn.Module, _inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for parameter in module.parameters(recurse=False):
            access_hooks.fire_value_hook(parameter)

    def __deepcopy__(self, _memo: Any) -> _UpdateBeforeForward:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model must not name this class, so it gets a hook that changes nothing.

        That hook is `{}.get`, which returns its second argument: the layer's own inputs.
        """
        return getattr, ({}, "get")


_before_forward = _UpdateBeforeForward()  # The models that version 0.1.0 has saved name this.


def _is_read_past_access_hooks(parameter: torch.Tensor) -> bool:
    """Whether TorchScript, a state dict that the script has kept, or an old `data` can read it."""
    is_scripted = hooks_by_parameter_id[id(parameter)].is_scripted
    return is_scripted or _internals.shares_memory(parameter)


class _Deferring(Distributed):
    """The methods that `CrossBarrier` adds to an optimizer."""

    _updates: _DeferredUpdates
    _steps_left: int  # Until step() waits for its updates.

    @_internals.mark_step_as_wrapped
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Arrange each parameter's update for its next use, and clear the gradients.

        It takes, returns and raises what the step of a `DistributedOptimizer` does.
        """
        vars(self)[_internals.STEP_WAS_CALLED] = True
        with torch.enable_grad():
            loss = None if closure is None else self._evaluate(closure)
        self._updates.finish()
        # A hook that runs before the step may want to see or change the gradients.
        has_hooks = _internals.has_step_pre_hooks(self)
        has_views = has_view_for_gradient(parameters_of(self))
        defers = not (has_hooks or has_views)
        if closure is None and not self._skipping:
            self._settle(SyncPoint.STEP, leave_in_flight=defers)
        if defers and self._averager.consensus is not None:
            self._defer_updates()
        super(Distributed, self).step()  # If the updates are deferred, this only runs the hooks.
        self._averager.count_step()
        self.zero_grad(set_to_none=not has_views)
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._updates.finish()
        return loss

    def _defer_updates(self) -> None:
        self._averager.clear_access_hooks()
        gradients = [g for g in self._averager.gradients if g.sent or g.tensor is not None]
        waits = {id(g.parameter): (g.pending, g.hand_over()) for g in gradients}
        # The gradients that have arrived already are under None.
        by_exchange: dict[PendingAverage | None, list[_Update]] = {}
        urgent = []
        for group in self.param_groups:
            # The update needs the options of this moment, and a scheduler may change them first.
            options = {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items()}
            for parameter in group["params"]:
                if id(parameter) in waits:
                    pending, wait = waits.pop(id(parameter))
                    by_exchange.setdefault(pending, []).append(_Update(parameter, wait, options))
                    if _is_read_past_access_hooks(parameter):
                        urgent.append(parameter)
        stepper = _internals.twin_without_hooks(self, plain_class=type(self).__bases__[1])
        for updates in by_exchange.values():
            self._updates.add(updates, stepper)
        for parameter in urgent:
            access_hooks.fire_value_hook(parameter)

    def _settle(self, *arguments: Any, **options: Any) -> None:
        """Apply every update first, so that synchronize() waits for those too."""
        self._updates.finish()
        super()._settle(*arguments, **options)

    @property
    def state(self) -> Any:
        self._updates.finish()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self._updates.finish()
        vars(self)["state"] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Apply every update that is still to come, and then load as the plain optimizer does."""
        self._updates.finish()
        super().load_state_dict(state_dict)


def CrossBarrier(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
    ranks_may_differ: bool = False,
) -> Any:
    """As `DistributedOptimizer`, but the next forward pass overlaps the exchange of gradients.

    It gives the same weights, but neither `backward()` nor `step()` waits for the gradients. Each
    parameter is updated when something first uses it, so a checkpoint never holds a stale weight.
    `step()` also clears the gradients. Reading a gradient, as clipping and `GradScaler` do, waits
    for all of them, which ends the gain.

    ```python
    optimizer = bps.CrossBarrier(model, torch.optim.SGD(model.parameters(), lr=0.1))
    ```

    Args:
        model: The module that uses the optimizer's parameters. It must hold no TorchScript module.
        optimizer: An optimizer of `torch.optim`, other than `LBFGS`, that has not been wrapped.
        named_parameters: Gives the names that messages show. By default, those of `model`.
        compression: What the gradients become on the wire. See `Compression`.
        backward_passes_per_step: With N, only every Nth pass sends the gradients.
        num_steps: From this step on, `step()` waits for its updates.
        ranks_may_differ: Turns off the check, in each step, that all ranks have the same weights
            and learning rates.

    Returns:
        The same optimizer, with the methods of a `DistributedOptimizer`. Its `synchronize()` also
        applies every update that is still to come.

    Raises:
        UsageError: `init()` has not been called, an argument is wrong or not supported, or the job
            trains asynchronously.
    """
    check_plain(optimizer)
    asynchronous.refuse("CrossBarrier")
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a PyTorch module, not {type(model).__name__}.")
    own_step = type(optimizer).step.__module__.startswith("torch.optim.")
    if not own_step or isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            f"CrossBarrier updates a few parameters at a time, which may not suit "
            f"{type(optimizer).__name__}. It takes those of torch.optim, except LBFGS."
        )
    if not isinstance(num_steps, int) or num_steps < 1:
        raise UsageError(f"num_steps must be 1 or more, not {num_steps!r}.")
    names = name_parameters(named_parameters or model.named_parameters())
    factors = LrAndLossScale(optimizer)
    policy = Policy(global_process_set, compression, lr_and_loss_scale=factors, outlasts_pass=True)
    averager = Averager(
        names, policy, has_steps=True, waits=False, ranks_may_differ=ranks_may_differ
    )
    averager.set_passes_per_step(backward_passes_per_step)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UsageError("CrossBarrier cannot see when a TorchScript module uses its weights.")
    for module in model.modules():
        is_pytorchs = type(module).__module__.startswith("torch.")
        if not is_pytorchs and next(module.parameters(recurse=False), None) is not None:
            weakref.finalize(
                averager, module.register_forward_pre_hook(_before_forward, prepend=True).remove
            )
    patches.install_for_deferred_updates()
    vars(optimizer).update(_updates=job.component(_DeferredUpdates), _steps_left=num_steps)
    return convert(optimizer, _Deferring, averager)
