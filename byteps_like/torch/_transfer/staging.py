"""Moves a device's tensor through host memory in pieces, so that copies overlap the network.

The core sends each piece as soon as it is on the host. Each piece of the result starts back as soon
as the core has completed it.
"""

from __future__ import annotations

import threading

import torch

from ..._job.state import job
from ..._native import core
from ..._ops import completions
from ..._ops.operations import DeviceLayout
from .copier import Copier
from .downloads import Downloads, Input
from .pinned import PinnedPool

PIECE_BYTES = 4 << 20


def flat_view(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor in one dimension. `view(-1)` would keep any stride of a lone element."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(flat_view(tensor).view(torch.uint8).split(PIECE_BYTES))


class Staged:
    """One tensor's way through host memory, for one operation.

    `source` and `target` are contiguous tensors on the device, and may be the same. With no target,
    nothing comes back. The core reads `input` and writes `output`, which are on the host. Once the
    operation has ended, their memory may be another's.
    """

    def __init__(self, copier: Copier, source: torch.Tensor, target: torch.Tensor | None) -> None:
        self.layout = DeviceLayout(
            piece_bytes=PIECE_BYTES,
            input_address=source.data_ptr(),
            output_address=0 if target is None else target.data_ptr(),
        )
        self._copier, self._source, self._target = copier, source, target
        self._ready = self._last = copier.mark()
        pool = job.component(PinnedPool)
        self._blocks = [pool.lend(copier, source)]  # The input's is first, and the output's last.
        if target is not None and target is not source:
            self._blocks.append(pool.lend(copier, target))
        pool.show_to(job.node)
        self.input = self._blocks[0].tensor
        self.output = None if target is None else self._blocks[-1].tensor
        self._unsent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Pieces of the result.
        if target is not None and target.numel():
            pairs = zip(_pieces(target), _pieces(self._blocks[-1].tensor), strict=True)
            self._unsent.update(enumerate(pairs))
        self._lock = threading.RLock()

    def begin(self, pending: core.Pending, is_root: bool | None, priority: int) -> None:
        """Ask for the downloads. `is_root` is None unless the operation is a broadcast."""
        if is_root is False:  # This rank's values are about to be overwritten by the root's.
            pending.supply(self.input.nbytes)
            return
        with self._lock:
            if not self._blocks:  # The job has failed since the submission.
                return
            if is_root and self.output is self.input:
                self._unsent.clear()
            pieces = zip(_pieces(self.input), _pieces(self._source), strict=True)
            tensor = Input(self._copier, self._ready, self._blocks[0], pieces, pending)
        job.component(Downloads).add(tensor, priority)

    def on_progress(self, pending: core.Pending, piece: int) -> None:
        if piece == completions.ENDED:
            self._end(pending)
        else:
            self._upload(piece)

    def has_arrived(self, pending: core.Pending) -> bool:
        self._end(pending)
        return self._copier.has_reached(self._last)

    def finish(self, pending: core.Pending) -> None:
        """Upload what is left, and make the calling thread's stream wait for the result."""
        self._end(pending)
        self._copier.order_after(self._last, self._target)

    def _end(self, pending: core.Pending) -> None:
        """Enqueue the uploads that are left, and return the host's memory to the pool."""
        with self._lock:
            is_whole = self.output is not None and pending.result_bytes == self.output.nbytes
            if is_whole and not pending.has_failed:
                for piece in list(self._unsent):
                    self._upload(piece)
            self._unsent.clear()  # Completions of earlier pieces may be still to come.
            self._blocks.clear()

    def _upload(self, piece: int) -> None:
        with self._lock, torch.inference_mode():
            if (pair := self._unsent.pop(piece, None)) is not None:
                self._last = self._copier.upload(*pair, self._ready)
                self._blocks[-1].last_copies["upload"] = self._last
