"""Lets a parameter wait for something only when it is needed, by lending it another class.

While a trap is set, the parameter is of a subclass. Autograd does not notice.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

_GRAD: Any = torch.Tensor.grad
_LEAVES_VALUES_ALONE = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("grad", "shape", "ndim", "dtype", "device", "layout", "requires_grad")
    ),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, _GRAD.__set__),
}

# By the parameter's id. Whoever sets a trap keeps the parameter alive, or clears it.
_actions: dict[int, Callable[..., None]] = {}


def own_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """`parameter.grad`, past any trap."""
    gradient: torch.Tensor | None = _GRAD.__get__(parameter)
    return gradient


def _spring(parameter: torch.Tensor, *arguments: Any) -> None:
    action = _actions.get(id(parameter))
    if action is None:
        clear(parameter)
    else:
        action(*arguments)


def _subclass(plain: type, members: dict[str, Any]) -> type:
    def copy_as_plain(self: torch.Tensor, memo: dict[int, Any]) -> Any:
        copied = plain.__deepcopy__(self, memo)  # type: ignore[attr-defined]
        clear(copied)
        return copied

    members |= {"__slots__": (), "_plain_class": plain, "__deepcopy__": copy_as_plain}
    return type(plain)(plain.__name__, (plain,), members)


@functools.cache
def _with_trapped_gradient(plain: type) -> type:
    def read(self: torch.Tensor) -> torch.Tensor | None:
        if torch._guards.TracingContext.try_get() is None:  # The compiler only looks at its shape.
            _spring(self, self, sys._getframe(1).f_code.co_name == "zero_grad")
        return own_gradient(self)

    members = {"grad": property(read, _GRAD.__set__, _GRAD.__delete__)}
    if plain is torch.Tensor:  # Or the results of its operations would be of the subclass too.
        members["__torch_function__"] = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    return _subclass(plain, members)


@functools.cache
def _with_trapped_values(plain: type) -> type:
    def use(_: type, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function not in _LEAVES_VALUES_ALONE:
            for value in tree_flatten((arguments, options))[0]:
                if hasattr(type(value), "_plain_class"):
                    spring_values(value)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options or {})

    return _subclass(
        plain,
        {"__torch_function__": classmethod(torch.compiler.disable(use)), "_traps_values": True},
    )


def spring_values(parameter: torch.Tensor) -> None:
    if hasattr(type(parameter), "_traps_values"):
        _spring(parameter)


def _set(
    parameter: torch.Tensor, lend: Callable[[type], type], action: Callable[..., None]
) -> None:
    _actions[id(parameter)] = action
    parameter.__class__ = lend(getattr(type(parameter), "_plain_class", type(parameter)))


def on_reading_gradient(
    parameter: torch.Tensor, action: Callable[[torch.Tensor, bool], None]
) -> None:
    """The action gets the parameter, and whether the gradient is read only to be dropped."""
    spring_values(parameter)
    _set(parameter, _with_trapped_gradient, action)


def on_using_values(parameter: torch.Tensor, action: Callable[[], None]) -> None:
    """The action must clear the trap."""
    _set(parameter, _with_trapped_values, action)


def clear_gradient(parameter: torch.Tensor) -> None:
    if not hasattr(type(parameter), "_traps_values"):
        clear(parameter)


def clear(parameter: torch.Tensor) -> None:
    if (plain := getattr(type(parameter), "_plain_class", None)) is not None:
        _actions.pop(id(parameter), None)
        parameter.__class__ = plain


def forget(parameter_id: int) -> None:
    """For a parameter that has died."""
    _actions.pop(parameter_id, None)
