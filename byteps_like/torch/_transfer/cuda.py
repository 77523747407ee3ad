"""Copies between a GPU and pinned memory, on a side stream for each direction."""

from __future__ import annotations

import functools
from typing import Any

import torch


class CudaCopier:
    """The `staging.Copier` of one GPU. Its events are CUDA's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._down = torch.cuda.Stream(device, priority=-1)
        self._up = torch.cuda.Stream(device, priority=-1)

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        """PyTorch keeps pinned memory for reuse, once the copies from and to it have ended."""
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def download(self, host: torch.Tensor, device: torch.Tensor, after: Any) -> Any:
        device.record_stream(self._down)
        return self._copy(self._down, host, device, after)

    def upload(self, device: torch.Tensor, host: torch.Tensor, after: Any) -> Any:
        device.record_stream(self._up)
        return self._copy(self._up, device, host, after)

    def wait(self, event: Any) -> None:
        with torch.cuda.device(self._device):  # Or a new thread would open a context on GPU 0.
            event.synchronize()

    def order_after(self, event: Any, used: torch.Tensor | None = None) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        if used is not None:
            used.record_stream(stream)

    def _copy(self, stream: Any, target: torch.Tensor, source: torch.Tensor, after: Any) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            stream.wait_event(after)
            target.copy_(source, non_blocking=True)
            # Blocking, so that a thread which waits for it sleeps rather than spins.
            return stream.record_event(torch.cuda.Event(blocking=True))


# One for each GPU, which lasts as long as the process, since streams are costly to make.
copier_for = functools.cache(CudaCopier)
