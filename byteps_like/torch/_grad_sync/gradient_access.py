"""The access hooks that tell an averager when the script reads a gradient before its average."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch

from .._internals import base_of
from . import access_hooks
from .gradient import Gradient


class GradientAccessHooks:
    """The access hooks of one averager.

    Args:
        on_reading: A method, whose object this does not keep alive. It gets the parameter whose
            `grad` is read, or None if the script uses a tensor that it has kept.
    """

    def __init__(self, on_reading: Callable[[torch.Tensor | None], None]) -> None:
        self._on_reading = weakref.WeakMethod(on_reading)
        self._hooked: list[torch.Tensor] = []
        self._kept: list[torch.Tensor] = []

    @property
    def are_set(self) -> bool:
        return bool(self._hooked)

    def set(self, gradients: Iterable[Gradient], also_on_tensors: bool) -> None:
        """Set a hook on each parameter's `grad`.

        `also_on_tensors` sets one on the gradient's tensor too, and on the buffer that the tensor
        lies in, since the script may have kept either from an earlier step.
        """
        method = self._on_reading

        def fire(parameter: torch.Tensor | None = None) -> None:
            if (on_reading := method()) is not None:
                on_reading(parameter)

        for gradient in gradients:
            parameter = gradient.parameter
            if not parameter.requires_grad or torch.nn.parameter.is_lazy(parameter):
                continue
            access_hooks.on_reading_gradient(parameter, fire)
            self._hooked.append(parameter)
            if also_on_tensors and not gradient.fresh and (tensor := gradient.tensor) is not None:
                with access_hooks.suspended():
                    buffer = base_of(tensor)
                for kept in (tensor,) if buffer is None else (tensor, buffer):
                    access_hooks.on_using_values(kept, fire)
                    self._kept.append(kept)

    def clear(self) -> None:
        while self._hooked:
            access_hooks.clear_gradient_hook(self._hooked.pop())
        while self._kept:
            access_hooks.clear(self._kept.pop())
