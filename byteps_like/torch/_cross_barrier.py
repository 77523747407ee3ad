"""CrossBarrier: the next forward pass starts while gradients are still being exchanged.

step() only sets a trap on each parameter. Whatever first uses its values waits for that one
gradient, and applies the optimizer's own step to that parameter alone. So no reader can see a stale
weight, and no thread competes with the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

from .. import _async, _basics
from .._errors import UsageError
from .._process_sets import global_process_set
from . import _traps
from ._averager import Averager, has_view_for_gradient, name_parameters
from ._census import Stage
from ._gradient import Policy
from ._optimizer import Distributed, check_plain, convert, factors_of, parameters_of, quiet
from .compression import Compression, Compressor

# The parameters whose updates are still to come, in the order in which they are likely to.
_waiting: dict[int, torch.Tensor] = {}


def _finish_updates() -> None:
    for parameter in list(_waiting.values()):
        _traps.spring_values(parameter)


def _drop_updates() -> None:
    """Those that a lost rank has spoilt."""
    while _waiting:
        _traps.clear(_waiting.popitem()[1])


_basics.before_leaving.append(_finish_updates)
_basics.after_leaving.append(_drop_updates)


def _update(
    stepper: torch.optim.Optimizer,
    options: dict[str, Any],
    parameter: torch.Tensor,
    wait: Callable[[], torch.Tensor | None],
) -> None:
    # It runs in the middle of the user's code, whatever modes that has switched on.
    with torch.inference_mode(False), torch.autocast(parameter.device.type, enabled=False):
        gradient = wait()
        _traps.clear(parameter)
        del _waiting[id(parameter)]
        newer, parameter.grad = parameter.grad, gradient
        stepper.param_groups = [{**options, "params": [parameter]}]
        try:
            stepper.step()
        finally:
            parameter.grad = newer


def _before_forward(module: torch.nn.Module, _inputs: Any) -> None:
    """For layers whose code is not Python's, and so would not spring the traps."""
    if torch.compiler.is_compiling():
        return
    for parameter in module.parameters(recurse=False):
        _traps.spring_values(parameter)


class _Crossing(Distributed):
    _steps_left: int

    @quiet
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True
        with torch.enable_grad():
            loss = None if closure is None else self._evaluate(closure)
        _finish_updates()
        # A hook that runs before the step may want to see or change the gradients.
        has_hooks = self._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
        has_views = any(map(has_view_for_gradient, parameters_of(self)))
        defers = not (has_hooks or has_views)
        if closure is None and not self._skipping:
            self._settle(Stage.STEP, leave_in_flight=defers)
        if defers and self._averager.rounds is not None:
            self._defer_updates()
        super(Distributed, self).step()  # If they are deferred, this only runs the hooks.
        self._averager.count_step()
        self.zero_grad(set_to_none=not has_views)
        self._steps_left -= 1
        if self._steps_left <= 0:
            _finish_updates()
        return loss

    def _defer_updates(self) -> None:
        self._averager.clear_traps()
        gradients = [g for g in self._averager.gradients if g.sent or g.tensor is not None]
        waits = {id(gradient.parameter): gradient.hand_over() for gradient in gradients}
        # It shares the state, but has the options of this moment and none of the hooks.
        stepper: Any = object.__new__(type(self).__bases__[1])
        vars(stepper).update(
            vars(self), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={}
        )
        vars(stepper).pop("step", None)
        for group in self.param_groups:
            options = {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items()}
            for parameter in group["params"]:
                if (wait := waits.get(id(parameter))) is not None:
                    _waiting[id(parameter)] = parameter
                    update = functools.partial(_update, stepper, options, parameter, wait)
                    _traps.on_using_values(parameter, update)

    def synchronize(self) -> None:
        """Wait until the gradients are averaged, and every update has been applied."""
        _finish_updates()
        super().synchronize()

    @property
    def state(self) -> Any:
        _finish_updates()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        _finish_updates()
        vars(self)["state"] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _finish_updates()
        super().load_state_dict(state_dict)


def CrossBarrier(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> Any:
    """As DistributedOptimizer, but backward() and step() do not wait for the gradients.

    Each parameter is updated when it is next used. step() also clears the gradients. From step
    `num_steps` on, it waits.
    """
    check_plain(optimizer)
    _async.refuse("CrossBarrier")
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a PyTorch module, not {type(model).__name__}.")
    own_step = type(optimizer).step.__module__.startswith("torch.optim.")
    if not own_step or isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            f"CrossBarrier updates each parameter by itself, which may not suit "
            f"{type(optimizer).__name__}. It takes those of torch.optim, except LBFGS."
        )
    if not isinstance(num_steps, int) or num_steps < 1:
        raise UsageError(f"num_steps must be 1 or more, not {num_steps!r}.")
    names = name_parameters(named_parameters or model.named_parameters())
    policy = Policy(global_process_set, compression, factors=factors_of(optimizer))
    averager = Averager(names, policy, has_steps=True, waits=False)
    averager.set_passes_per_step(backward_passes_per_step)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UsageError("CrossBarrier cannot see when a TorchScript module uses its weights.")
    for module in model.modules():
        is_pytorchs = type(module).__module__.startswith("torch.")
        if not is_pytorchs and next(module.parameters(recurse=False), None) is not None:
            weakref.finalize(
                averager, module.register_forward_pre_hook(_before_forward, prepend=True).remove
            )
    vars(optimizer)["_steps_left"] = num_steps
    return convert(optimizer, _Crossing, averager)
