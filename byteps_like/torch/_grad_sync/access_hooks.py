"""Access hooks, which run an action just before the script uses a tensor or reads its `grad`.

PyTorch has no such hooks. So while one is set, the tensor's class is a subclass of its plain class,
which fires the hook. Autograd does not notice that. A tensor has at most one access hook: either a
*gradient hook* or a *value hook*.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._internals import current_trace, tree_leaves, without_subclass_dispatch

_GRAD: Any = torch.Tensor.grad
# The operations that fire no value hook.
_LEAVES_VALUES_ALONE = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("grad", "shape", "ndim", "dtype", "device", "layout", "requires_grad")
    ),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, _GRAD.__set__),
}

# By the tensor's id. Whoever sets a hook must keep the tensor alive, clear the hook or `forget` it.
_actions: dict[int, Callable[..., None]] = {}
_thread = threading.local()

# `parameter.grad`, without firing a hook.
plain_grad: Callable[[torch.Tensor], torch.Tensor | None] = _GRAD.__get__
# In this context, using a tensor's values fires no hook.
suspended: Any = without_subclass_dispatch


@contextmanager
def dropping() -> Iterator[None]:
    """In this block, the thread reads gradients only to drop them."""
    before, _thread.is_dropping = is_dropping(), True
    try:
        yield
    finally:
        _thread.is_dropping = before


def is_dropping() -> bool:
    """Whether this thread is inside `dropping()`."""
    return getattr(_thread, "is_dropping", False)


def _fire(parameter: torch.Tensor, *arguments: Any) -> None:
    action = _actions.get(id(parameter))
    if action is None:
        clear(parameter)
    else:
        action(*arguments)


def _subclass(plain: type, members: dict[str, Any]) -> type:
    """A subclass with the same name and layout. A deep copy of its tensors has no hook."""

    def copy_as_plain(self: torch.Tensor, memo: dict[int, Any]) -> Any:
        copied = plain.__deepcopy__(self, memo)  # type: ignore[attr-defined]
        clear(copied)
        return copied

    members |= {"__slots__": (), "_plain_class": plain, "__deepcopy__": copy_as_plain}
    return type(plain)(plain.__name__, (plain,), members)


@functools.cache
def _with_gradient_hook(plain: type) -> type:
    def read(self: torch.Tensor) -> torch.Tensor | None:
        if current_trace() is None:  # The compiler only looks at the gradient's shape.
            _fire(self, self)
        return plain_grad(self)

    members = {"grad": property(read, _GRAD.__set__, _GRAD.__delete__)}
    if plain is torch.Tensor:  # Or the results of its operations would be of the subclass too.
        members["__torch_function__"] = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    return _subclass(plain, members)


@functools.cache
def _with_value_hook(plain: type) -> type:
    def use(_: type, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function not in _LEAVES_VALUES_ALONE:
            for value in tree_leaves((arguments, options)):
                if hasattr(type(value), "_plain_class"):
                    fire_value_hook(value)
        with suspended():
            return function(*arguments, **options or {})

    return _subclass(
        plain,
        {"__torch_function__": classmethod(torch.compiler.disable(use)), "_has_value_hook": True},
    )


def fire_value_hook(parameter: torch.Tensor) -> None:
    """Run the tensor's value hook, if it has one."""
    if hasattr(type(parameter), "_has_value_hook"):
        _fire(parameter)


def _set(
    parameter: torch.Tensor, subclass_of: Callable[[type], type], action: Callable[..., None]
) -> None:
    _actions[id(parameter)] = action
    parameter.__class__ = subclass_of(getattr(type(parameter), "_plain_class", type(parameter)))


def on_reading_gradient(parameter: torch.Tensor, action: Callable[[torch.Tensor], None]) -> None:
    """Call `action(parameter)` before each read of `parameter.grad`, until the hook is cleared."""
    fire_value_hook(parameter)
    _set(parameter, _with_gradient_hook, action)


def on_using_values(parameter: torch.Tensor, action: Callable[[], None]) -> None:
    """Call `action()` before each use of the tensor's values, until the hook is cleared."""
    _set(parameter, _with_value_hook, action)


def clear_gradient_hook(parameter: torch.Tensor) -> None:
    """Remove a gradient hook, but leave a value hook in place."""
    if not hasattr(type(parameter), "_has_value_hook"):
        clear(parameter)


def clear(parameter: torch.Tensor) -> None:
    """Remove the tensor's hook of either kind, without firing it."""
    if (plain := getattr(type(parameter), "_plain_class", None)) is not None:
        _actions.pop(id(parameter), None)
        parameter.__class__ = plain


def forget(parameter_id: int) -> None:
    """Drop the action of a parameter that has been freed."""
    _actions.pop(parameter_id, None)
