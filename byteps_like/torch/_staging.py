"""Moves a device's tensor through host memory in pieces, so that copies overlap the network.

The caller only enqueues the copies to the host. A thread waits for each, and tells the core that so
much more can be sent. Each piece of the result starts back as soon as the core gives notice of it.
"""

from __future__ import annotations

import functools
import queue
import threading
from typing import Any, Protocol

import torch

from .. import _barriers, _basics, _membership, _notices
from .._errors import Error
from .._roles import core

PIECE_BYTES = 4 << 20


Event = Any  # A point in the work of one stream.


class Copier(Protocol):
    """One device. Only `wait` waits for it."""

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor: ...
    def mark(self) -> Event:
        """The end of the work that the calling thread has enqueued so far."""

    def download(self, host: torch.Tensor, device: torch.Tensor, after: Event) -> Event: ...
    def upload(self, device: torch.Tensor, host: torch.Tensor, after: Event) -> Event:
        """Uploads end in their order."""

    def wait(self, event: Event) -> None: ...
    def order_after(self, event: Event, used: torch.Tensor | None = None) -> None:
        """Work that the calling thread enqueues from now on, on that tensor, follows the event."""


_downloads: queue.Queue[tuple[Copier, Event, core.Node, core.Pending, int]] = queue.Queue()


def _supply_for_ever() -> None:
    while True:
        copier, event, node, pending, end = _downloads.get()
        try:
            copier.wait(event)
            pending.supply(end)
        except Exception as error:  # The device has failed, and every rank would wait for it.
            _membership.abandon(node, error)
        finally:
            del event, node, pending
            _downloads.task_done()


@functools.cache
def _start_supplier() -> None:
    threading.Thread(target=_supply_for_ever, name="bps-staging", daemon=True).start()
    _barriers.before_join.append(_downloads.join)
    _basics.before_leaving.append(_downloads.join)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES))


class Staged:
    """Both tensors are contiguous, and may be the same. With no target, nothing comes back."""

    def __init__(self, copier: Copier, source: torch.Tensor, target: torch.Tensor | None) -> None:
        self.piece_bytes = PIECE_BYTES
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
        if is_root is False:  # Its values are of no use.
            pending.supply(self.input.nbytes)
            return
        if is_root and self.output is self.input:
            self._unsent.clear()
        _start_supplier()
        node, end = _basics.node(), 0
        for host, device in zip(_pieces(self.input), _pieces(self._source), strict=True):
            end += len(host)
            event = self._copier.download(host, device, self._ready)
            _downloads.put((self._copier, event, node, pending, end))

    def on_notice(self, pending: core.Pending, piece: int) -> None:
        if piece != _notices.ENDED:
            return self._upload([piece])
        try:
            pending.wait()
        except Error:
            return None  # The tensor stays as it was.
        return self._upload_the_rest(pending)

    def finish(self, pending: core.Pending) -> None:
        self._upload_the_rest(pending)
        self._copier.order_after(self._last, self._target)

    def _upload_the_rest(self, pending: core.Pending) -> None:
        if self.output is not None and pending.result_bytes == self.output.nbytes:
            self._upload(None)

    def _upload(self, pieces: list[int] | None) -> None:
        with self._lock, torch.inference_mode():
            for piece in list(self._unsent) if pieces is None else pieces:
                if (pair := self._unsent.pop(piece, None)) is not None:
                    self._last = self._copier.upload(*pair, self._ready)
