"""Wraps the few functions of PyTorch that we must hear of, and for which it offers no hook.

Patching another library is a hack, so all of it for training stands here. Each wrapper takes a
note, and calls PyTorch's own function with the same arguments. Importing `torch` alone installs
none of them.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.algorithms.join import Join

from ..._job.components import Component
from ..._job.state import job
from .. import _internals
from . import access_hooks, backward_hooks

# By the id of each living state dict: its module, and the ids of its entries. This belongs to no
# job, since a script may call state_dict() before init().
_origins: dict[int, tuple[weakref.ref[torch.nn.Module], dict[Any, int]]] = {}


class _StockDdp(Component):
    """What we know of the script's modules in PyTorch's own DistributedDataParallel."""

    def __init__(self) -> None:
        self.parameters_by_reducer: weakref.WeakKeyDictionary[Any, list[torch.Tensor]]
        self.parameters_by_reducer = weakref.WeakKeyDictionary()
        self.joins: set[Join] = set()  # The blocks of DDP's join() that the script is in.


class _Scalers(Component):
    """The script's GradScalers, each with the optimizers that it has served."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]]
        self._optimizers = weakref.WeakKeyDictionary()

    def note(self, scaler: Any, optimizer: Any) -> None:
        self._optimizers.setdefault(scaler, weakref.WeakSet()).add(optimizer)

    def resume(self) -> None:
        """After a lost rank, a scaler would take the redone step's gradients as unscaled."""
        for scaler, optimizers in self._optimizers.items():
            _internals.forget_unscaling(scaler, optimizers)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function. `wrapper` gets PyTorch's function, and then the arguments."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(plain, *arguments, **options)

    setattr(owner, name, wrapped)


def _state_dict(plain: Any, module: torch.nn.Module, /, *arguments: Any, **options: Any) -> Any:
    """Some entries of a state dict are copies, which only the module itself can take back."""
    state = plain(module, *arguments, **options)
    prefix = arguments[1] if len(arguments) > 1 else options.get("prefix")
    if not prefix and not torch.compiler.is_compiling() and isinstance(state, OrderedDict):
        _origins[id(state)] = weakref.ref(module), _identities(state)
        weakref.finalize(state, _origins.pop, id(state), None)
    return state


def _identities(state: Mapping[Any, Any]) -> dict[Any, int]:
    return {key: id(value) for key, value in state.items()}


def module_of(state: Mapping[Any, Any]) -> torch.nn.Module | None:
    """The module whose `state_dict()` has returned this very dict, with these very entries."""
    if id(state) not in _origins:
        return None
    module, identities = _origins[id(state)]
    return module() if identities == _identities(state) else None


def _zero_grad(plain: Any, /, *arguments: Any, **options: Any) -> Any:
    """zero_grad() reads each gradient only to drop it, so none needs an average first."""
    with access_hooks.dropping():
        return plain(*arguments, **options)


def _before_ddp_forward(plain: Any, ddp: Any, /, *arguments: Any, **options: Any) -> Any:
    """Stock DDP will take care of the gradients of the next backward pass, so we must not."""
    if torch.is_grad_enabled():
        _note_ddp_forward(ddp)
    return plain(ddp, *arguments, **options)


@_internals.not_compiled_lazily
def _note_ddp_forward(ddp: Any) -> None:
    known, parameters = job.component(_StockDdp), _internals.parameters_of_ddp(ddp)
    if (reducer := getattr(ddp, "reducer", None)) is not None:
        known.parameters_by_reducer[reducer] = parameters
    backward_hooks.leave_to_ddp(parameters, ddp.require_backward_grad_sync, bool(known.joins))


@_internals.not_compiled_lazily
def _prepare_for_backward(plain: Any, reducer: Any, /, *arguments: Any) -> None:
    """Lightning calls this itself, for each further backward pass that DDP is to average."""
    known = job.component(_StockDdp)
    parameters = known.parameters_by_reducer.get(reducer, ())
    backward_hooks.leave_to_ddp(parameters, averages=True, is_under_join=bool(known.joins))
    plain(reducer, *arguments)


def _enter_join(plain: Any, join: Any, /) -> Any:
    if _internals.is_join_enabled(join):
        job.component(_StockDdp).joins.add(join)
    return plain(join)


def _exit_join(plain: Any, join: Any, /, *arguments: Any) -> Any:
    job.component(_StockDdp).joins.discard(join)
    return plain(join, *arguments)


def _swap_tensors(plain: Any, t1: torch.Tensor, t2: torch.Tensor) -> None:
    """swap_tensors() refuses a tensor that has weak references, and loses a tensor's hooks."""
    with backward_hooks.detached(t1), backward_hooks.detached(t2):
        plain(t1, t2)


def _unscale(plain: Any, scaler: Any, optimizer: Any) -> Any:
    job.component(_Scalers).note(scaler, optimizer)
    return plain(scaler, optimizer)


def _scaled_step(plain: Any, scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    """A scaler may skip the optimizer's step, which all ranks must decide on the same gradients."""
    job.component(_Scalers).note(scaler, optimizer)
    if scaler.is_enabled() and hasattr(optimizer, "_before_scaled_step"):
        optimizer._before_scaled_step(scaler)
    return plain(scaler, optimizer, *arguments, **options)


def _create_script_module(plain: Any, module: Any, /, *arguments: Any, **options: Any) -> Any:
    """The scripted module shares the parameters for good, and reads them past any access hook."""
    for parameter in module.parameters():
        access_hooks.fire_value_hook(parameter)
        if (hooks := backward_hooks.hooks_by_parameter_id.get(id(parameter))) is not None:
            hooks.is_scripted = True
    return plain(module, *arguments, **options)


def _with_updates_applied(plain: Any, /, *arguments: Any) -> Any:
    if not torch.compiler.is_compiling():
        for value in _internals.tree_leaves(arguments):
            access_hooks.fire_value_hook(value)
    return plain(*arguments)


@functools.cache
def install_for_training() -> None:
    """Called when the script first wraps an optimizer or a module, or makes an elastic state."""
    _wrap(torch.nn.Module, "zero_grad", _zero_grad)
    _wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)
    _wrap(*_internals.DDP_BEFORE_FORWARD, _before_ddp_forward)
    _wrap(*_internals.REDUCER_BEFORE_BACKWARD, _prepare_for_backward)
    _wrap(Join, "__enter__", _enter_join)
    _wrap(Join, "__exit__", _exit_join)
    _wrap(torch.utils, "swap_tensors", _swap_tensors)
    _wrap(torch.amp.GradScaler, "unscale_", _unscale)
    _wrap(torch.amp.GradScaler, "step", _scaled_step)


@functools.cache
def install_for_deferred_updates() -> None:
    """Called by CrossBarrier. TorchScript and torch.func read parameters past access hooks."""
    _wrap(*_internals.script_module_factory(), _create_script_module)
    for owner, name in _internals.func_input_wrappers():
        _wrap(owner, name, _with_updates_applied)


# This one cannot wait, since the script calls state_dict() before it calls us with the result.
_wrap(torch.nn.Module, "state_dict", _state_dict)
