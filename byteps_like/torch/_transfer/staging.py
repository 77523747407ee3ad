"""Moves a device's tensor through host memory in pieces, so that copies overlap the network.

The caller only enqueues the copies to the host. A thread waits for each, and tells the core that so
much more can be sent. Each piece of the result starts back as soon as the core has completed it.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..._job.components import Component
from ..._job.generation import abandon
from ..._job.state import job
from ..._native import core
from ..._ops import completions
from ..._ops.operations import DeviceLayout

PIECE_BYTES = 4 << 20


Event = Any  # A point in the work of one stream.


class Copier(Protocol):
    """Copies between one device and the host. Only `wait` blocks the calling thread."""

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        """A new tensor of that shape and type, in host memory that the device can copy to."""

    def mark(self) -> Event:
        """The end of the work that the calling thread has enqueued so far."""

    def download(self, host: torch.Tensor, device: torch.Tensor, after: Event) -> Event:
        """Enqueue a copy to the host that follows `after`, and return the event of its end."""

    def upload(self, device: torch.Tensor, host: torch.Tensor, after: Event) -> Event:
        """The same for a copy to the device. Uploads end in their order."""

    def wait(self, event: Event) -> None:
        """Block the calling thread until the device has reached the event."""

    def order_after(self, event: Event, used: torch.Tensor | None = None) -> None:
        """Work that the calling thread enqueues from now on, on that tensor, follows the event."""


class _Supplier(Component):
    """The thread that waits for each download, and then tells the core that the piece is there."""

    def __init__(self) -> None:
        # Unlike Queue, this may be used by a signal handler that has interrupted its use.
        self.tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._start_once = threading.Lock()

    def start(self) -> None:
        """Start the thread, unless it runs."""
        if self._start_once.acquire(blocking=False):
            threading.Thread(target=self._run, name="bps-staging", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.tasks.get()()

    def flush(self) -> None:
        if self._start_once.locked():
            reached = threading.Event()
            self.tasks.put(reached.set)
            reached.wait(job.generation.settings.stall_timeout or None)

    def finish(self) -> None:
        self.flush()


def _supply(copier: Copier, event: Event, node: core.Node, pending: core.Pending, end: int) -> None:
    """Wait for a download, and let the core send the first `end` bytes."""
    try:
        copier.wait(event)
        pending.supply(end)
    except Exception as error:  # The device has failed, and every rank would wait for it.
        abandon(node, error)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES))


class Staged:
    """One tensor's way through host memory, for one operation.

    `source` and `target` are contiguous tensors on the device, and may be the same. With no target,
    nothing comes back. The core reads `input` and writes `output`, which are on the host.
    """

    def __init__(self, copier: Copier, source: torch.Tensor, target: torch.Tensor | None) -> None:
        self.layout = DeviceLayout(
            piece_bytes=PIECE_BYTES,
            input_address=source.data_ptr(),
            output_address=0 if target is None else target.data_ptr(),
        )
        self._copier, self._source, self._target = copier, source, target
        self.input = copier.host_tensor(source)
        self.output: torch.Tensor | None = None
        self._unsent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Pieces of the result.
        if target is not None:
            self.output = self.input if target is source else copier.host_tensor(target)
            if target.numel():
                self._unsent.update(
                    enumerate(zip(_pieces(target), _pieces(self.output), strict=True))
                )
        self._ready = self._last = copier.mark()
        self._lock = threading.Lock()

    def begin(self, pending: core.Pending, is_root: bool | None) -> None:
        """Enqueue the downloads. `is_root` is None unless the operation is a broadcast."""
        if is_root is False:  # This rank's values are about to be overwritten by the root's.
            pending.supply(self.input.nbytes)
            return
        if is_root and self.output is self.input:
            self._unsent.clear()
        supplier = job.component(_Supplier)
        supplier.start()
        node, end = job.node, 0
        for host, device in zip(_pieces(self.input), _pieces(self._source), strict=True):
            end += len(host)
            event = self._copier.download(host, device, self._ready)
            supplier.tasks.put(functools.partial(_supply, self._copier, event, node, pending, end))

    def on_progress(self, pending: core.Pending, piece: int) -> None:
        if piece == completions.ENDED:
            self._upload_the_rest(pending)
        else:
            self._upload([piece])

    def finish(self, pending: core.Pending) -> None:
        """Upload what is left, and make the calling thread's stream wait for the result."""
        self._upload_the_rest(pending)
        self._copier.order_after(self._last, self._target)

    def _upload_the_rest(self, pending: core.Pending) -> None:
        if pending.has_failed:
            with self._lock:
                self._unsent.clear()  # Completions of earlier pieces may be still to come.
        elif self.output is not None and pending.result_bytes == self.output.nbytes:
            self._upload(None)

    def _upload(self, pieces: list[int] | None) -> None:
        """Enqueue the uploads of these pieces, or for None of all that are left."""
        with self._lock, torch.inference_mode():
            for piece in list(self._unsent) if pieces is None else pieces:
                if (pair := self._unsent.pop(piece, None)) is not None:
                    self._last = self._copier.upload(*pair, self._ready)
