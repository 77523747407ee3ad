"""Averages each gradient as soon as the backward pass has produced it."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._basics import size
from .._errors import Error, UsageAssertionError, UsageError
from .._operations import synchronize, synchronize_all
from .compression import Compressor
from .ops import push_pull, push_pull_async_inplace

_serial_numbers = itertools.count(1)
# A parameter sends its gradient for the newest optimizer that has it.
_hooks: dict[int, RemovableHandle] = {}


def name_parameters(named_parameters: Iterable[Any]) -> dict[torch.Tensor, str]:
    named = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise UsageError(
            "named_parameters must hold (name, parameter) pairs, as model.named_parameters() does."
        )
    repeated = [name for name, count in Counter(name for name, _ in named).items() if count > 1]
    if repeated:
        raise UsageError(f"named_parameters has these names more than once: {repeated}.")
    return {parameter: name for name, parameter in named}


@dataclass(eq=False)
class _Slot:
    parameter: torch.Tensor
    name: str
    priority: int
    passes: int = 0  # Since the last exchange.
    handle: int | None = None
    sent: torch.Tensor | None = None
    context: Any = None


class GradientExchange:
    def __init__(self, names: dict[torch.Tensor, str], compression: Compressor) -> None:
        self.passes_per_step = 1
        self._names = names
        self._compression = compression
        self._slots: dict[torch.Tensor, _Slot] = {}
        serial = next(_serial_numbers)  # Two models may use the same names.
        self._prefix = "Gradient." if serial == 1 else f"Gradient{serial}."
        self._averaged = False  # And no backward pass has added to the gradients since.

    def watch(self, groups: list[dict[str, Any]]) -> None:
        """Take on the parameters that are new, or newly unfrozen."""
        parameters = (parameter for group in groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            if parameter in self._slots or not parameter.requires_grad or size() == 1:
                continue
            name = self._prefix + self._names.get(parameter, f"parameter#{index}")
            # The next forward pass needs the first parameters first.
            self._slots[parameter] = _Slot(parameter, name, priority=-index)
            self._hook(parameter)

    def _hook(self, parameter: torch.Tensor) -> None:
        method = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if (on_gradient := method()) is not None:
                on_gradient(parameter)

        if id(parameter) in _hooks:
            _hooks[id(parameter)].remove()
        else:
            weakref.finalize(parameter, _hooks.pop, id(parameter))
        _hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        slot = self._slots[parameter]
        if slot.handle is not None:
            raise UsageAssertionError(
                f'"{slot.name}" got a gradient from more than {self.passes_per_step} backward '
                "passes before step(). Raise backward_passes_per_step."
            )
        self._averaged = False
        slot.passes += 1
        if slot.passes >= self.passes_per_step:
            self._send(slot)

    def _send(self, slot: _Slot) -> None:
        assert slot.parameter.grad is not None
        slot.sent, slot.context = self._compression.compress(slot.parameter.grad)
        slot.handle = push_pull_async_inplace(slot.sent, True, slot.name, priority=slot.priority)

    def finish(self) -> None:
        """Send what is still unsent, and wait until every gradient is the average."""
        if self._averaged or not self._slots:
            return
        slots = list(self._slots.values())
        try:
            self._exchange(slots)
        except Error:
            synchronize_all(slot.handle for slot in slots if slot.handle is not None)
            raise
        finally:
            for slot in slots:
                slot.passes, slot.handle, slot.sent = 0, None, None
        self._averaged = True

    def _exchange(self, slots: list[_Slot]) -> None:
        # A parameter that only some ranks used counts as zero on the others. One that no rank
        # used keeps no gradient, so that the optimizer leaves it alone.
        users = torch.tensor(
            [slot.parameter.grad is not None for slot in slots], dtype=torch.int32, device="cpu"
        )
        census = push_pull_async_inplace(users, False, f"{self._prefix}#users", priority=1)
        for slot in slots:
            if slot.handle is None and slot.parameter.grad is not None:
                self._send(slot)
        synchronize(census)
        for slot, count in zip(slots, users.tolist(), strict=True):
            if slot.handle is None and count:
                slot.parameter.grad = torch.zeros_like(slot.parameter)
                self._send(slot)
        for slot in slots:
            if slot.handle is not None:
                self._receive(slot, synchronize(slot.handle))

    def _receive(self, slot: _Slot, result: torch.Tensor) -> None:
        gradient = slot.parameter.grad
        result = self._compression.decompress(result, slot.context)
        if gradient is not None and result is not gradient:
            with torch.no_grad():
                gradient.copy_(result)

    def average_loss(self, loss: Any) -> Any:
        name = f"{self._prefix}#loss"
        if isinstance(loss, torch.Tensor):
            return push_pull(loss.detach(), name=name)
        if isinstance(loss, float):
            return push_pull(torch.tensor(loss, dtype=torch.float64), name=name).item()
        return loss

    def begin_step(self) -> None:
        """The gradients are used up: the next step needs a new exchange."""
        self._averaged = False

    def discard(self) -> None:
        """The gradients are about to be cleared, so none may be in flight."""
        if any(slot.handle is not None for slot in self._slots.values()):
            self.finish()
        for slot in self._slots.values():
            slot.passes = 0
        self._averaged = False
