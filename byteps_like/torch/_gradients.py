"""Averages each gradient as soon as the backward pass has produced it."""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._basics import rank, size
from .._errors import Error, MismatchError, UsageAssertionError, UsageError
from .._operations import synchronize, synchronize_all
from .compression import Compressor
from .ops import push_pull, push_pull_async_inplace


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


class _Gradient:
    """One parameter's gradient. Optimizers that share the parameter share this too."""

    name: str
    priority: int
    passes_per_step: int
    compression: Compressor

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        self.handle: int | None = None
        self._context: Any = None
        self._sent: torch.Tensor | None = None
        self.reset(averaged=False)
        method = weakref.WeakMethod(self._on_backward)

        def hook(_: torch.Tensor) -> None:
            if (on_backward := method()) is not None:
                on_backward()

        weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def reset(self, averaged: bool) -> None:
        self._passes, self._averaged = 0, averaged

    @property
    def is_local(self) -> bool:
        """Whether it holds anything that the other ranks have not seen."""
        return self.parameter.grad is not None and not self._averaged

    def _on_backward(self) -> None:
        if self.handle is not None:
            raise UsageAssertionError(
                f'"{self.name}" got a gradient from more than {self.passes_per_step} backward '
                "passes before the step() or zero_grad() of an optimizer that has it. To add up "
                "gradients, raise backward_passes_per_step. To drop them, call the optimizer's "
                "zero_grad(), not the model's."
            )
        self._averaged = False
        self._passes += 1
        if self._passes >= self.passes_per_step:
            self.send()

    def send(self) -> None:
        if self.handle is not None:
            return
        gradient = self.parameter.grad
        # `data` has a count of changes of its own, from 0, even if the gradient is a view.
        self._sent = (torch.zeros_like(self.parameter) if gradient is None else gradient).data
        self.parameter.grad = self._sent
        sent, self._context = self.compression.compress(self._sent)
        self.handle = push_pull_async_inplace(sent, True, self.name, priority=self.priority)

    def check_untouched(self, touched: bool = False) -> None:
        gradient = self.parameter.grad
        if self.handle is None or gradient is None:
            return
        if touched or gradient is not self._sent or gradient._version != 0:
            raise UsageError(
                f'"{self.name}" is still being averaged, so it must not be changed. Call '
                "optimizer.synchronize() after backward(), before you clip, unscale or replace "
                "gradients, or call GradScaler.step()."
            )

    def receive(self) -> None:
        if self.handle is None:
            return
        result = self.compression.decompress(synchronize(self.handle), self._context)
        self.handle = self._sent = None
        self.reset(averaged=True)
        if self.parameter.grad is not None and result is not self.parameter.grad:
            with torch.no_grad():
                self.parameter.grad.copy_(result)


_by_parameter_id: weakref.WeakValueDictionary[int, _Gradient] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count(1)


class GradientExchange:
    """The gradients of one optimizer."""

    def __init__(self, names: dict[torch.Tensor, str], compression: Compressor) -> None:
        self._names = names
        self._compression = compression
        self._passes_per_step = 1
        self._gradients: dict[torch.Tensor, _Gradient] = {}
        self._fingerprint = 0  # Of their names and shapes.
        serial = next(_serial_numbers)  # Two models may use the same names.
        self._prefix = "Gradient." if serial == 1 else f"Gradient{serial}."

    def set_passes_per_step(self, passes: int) -> None:
        if not isinstance(passes, int) or passes < 1:
            raise UsageError(f"backward_passes_per_step must be 1 or more, not {passes!r}.")
        self._passes_per_step = passes
        for gradient in self._gradients.values():
            gradient.passes_per_step = passes

    def watch(self, groups: list[dict[str, Any]]) -> None:
        """Take on the parameters that are new, or newly unfrozen."""
        if size() == 1:
            return
        parameters = (parameter for group in groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            if not parameter.requires_grad or parameter in self._gradients or is_lazy(parameter):
                continue
            gradient = _by_parameter_id.get(id(parameter)) or _Gradient(parameter)
            self._gradients[parameter] = _by_parameter_id[id(parameter)] = gradient
            gradient.name = self._prefix + self._names.get(parameter, f"parameter#{index}")
            gradient.priority = -index  # The next forward pass needs the first ones first.
            gradient.passes_per_step = self._passes_per_step
            gradient.compression = self._compression
            description = f"{gradient.name} {tuple(parameter.shape)}".encode(errors="replace")
            self._fingerprint = zlib.crc32(description, self._fingerprint)

    def check_settled(self) -> None:
        for gradient in self._gradients.values():
            gradient.check_untouched(touched=True)

    def finish(self) -> None:
        """Send what is still unsent, and wait until every gradient is the average."""
        gradients = self._gradients.values()
        for gradient in gradients:
            gradient.check_untouched()
        self._exchange([g.handle is not None or g.is_local for g in gradients], "step")

    def discard(self) -> None:
        """The gradients are about to be cleared, so none may be in flight."""
        in_flight = [gradient.handle is not None for gradient in self._gradients.values()]
        if any(in_flight):
            self._exchange(in_flight, "zero_grad")
        self.begin_step()

    def begin_step(self) -> None:
        """Whatever the gradients hold from now on is this rank's own."""
        for gradient in self._gradients.values():
            gradient.reset(averaged=False)

    def _exchange(self, wanted: list[bool], occasion: str) -> None:
        # A parameter that only some ranks used counts as zero on the others. One that no rank
        # used keeps no gradient, so that the optimizer leaves it alone.
        gradients = list(self._gradients.values())
        if not gradients:
            return
        users = torch.tensor([*wanted, self._fingerprint], dtype=torch.int64, device="cpu")
        census = push_pull_async_inplace(users, False, f"{self._prefix}#{occasion}", priority=1)
        for gradient in itertools.compress(gradients, wanted):
            gradient.send()
        counts = self._checked_census(census)
        try:
            for gradient in itertools.compress(gradients, counts):
                gradient.send()
            for gradient in gradients:
                gradient.receive()
        except Error:
            handles = [gradient.handle for gradient in gradients if gradient.handle is not None]
            for gradient in gradients:
                gradient.handle = None
            with suppress(Error):
                synchronize_all(handles)
            raise

    def _checked_census(self, handle: int) -> list[int]:
        """If this fails, some gradients in flight have no counterpart and must not be awaited."""
        with suppress(MismatchError):
            *counts, fingerprints = synchronize(handle).tolist()
            if fingerprints == size() * self._fingerprint:
                return list(counts)
        names = [gradient.name for gradient in self._gradients.values()]
        raise MismatchError(
            f"The ranks' optimizers differ in the number, names or shapes of their trainable "
            f'parameters. That of rank {rank()} has {len(names)}, from "{names[0]}" to '
            f'"{names[-1]}". Every rank must wrap the same optimizers, in the same order.'
        )

    def average_loss(self, loss: Any) -> Any:
        name = f"{self._prefix}#loss"
        if isinstance(loss, torch.Tensor):
            return push_pull(loss.detach(), name=name)
        if isinstance(loss, float):
            return push_pull(torch.tensor(loss, dtype=torch.float64), name=name).item()
        return loss
