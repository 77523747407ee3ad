"""A module wrapper that averages gradients, for use with a plain optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import _async
from .._basics import lacks_state, size
from .._errors import UsageError
from .._operations import Call, Kind, start
from .._process_sets import global_process_set
from . import _tensors
from ._averager import Averager
from ._broadcast import broadcast_parameters
from ._census import Stage
from ._gradient import Policy
from .compression import Compression, Compressor

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(torch.nn.Module):
    """Starts from rank 0's state. Gradients are averaged when backward() returns.

    With `broadcast_buffers`, each forward pass starts from rank 0's buffers. With `device_ids`,
    tensors among the arguments are moved to that one device.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        broadcast_buffers: bool = True,
        compression: Compressor = Compression.none,
    ) -> None:
        super().__init__()
        _async.refuse("DistributedDataParallel")
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"module must be a PyTorch module, not {type(module).__name__}.")
        if device_ids is not None and len(device_ids) > 1:
            raise UsageError("device_ids can hold only one device. Start a rank for each.")
        self.module, self.device_ids = module, device_ids
        self.broadcast_buffers = broadcast_buffers
        self._compression = compression
        self._evaluating_alone = False
        if not lacks_state():  # Else elastic.run is about to bring it.
            broadcast_parameters([*module.named_parameters(), *module.named_buffers()], 0)
        self._averager: Averager | None = None
        self._following()

    def _following(self) -> Averager:
        if self._averager is None:
            names: dict[torch.Tensor, str] = {p: n for n, p in self.module.named_parameters()}
            policy = Policy(global_process_set, self._compression)
            self._averager = Averager(names, policy, has_steps=False)
            self._averager.watch(names)
        return self._averager

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if torch.is_grad_enabled() and self.training:
            self._evaluating_alone = False
            self._following()
        shares = self.broadcast_buffers and self._averager is not None and not self._averager.paused
        if shares and not self._evaluating_alone:
            self._evaluating_alone = not self._share_buffers()
        if self.device_ids and next(self.module.parameters(), torch.empty(0)).is_cuda:
            device = self.device_ids[0]
            arguments, options = tree_map_only(
                torch.Tensor, lambda t: t.to(device), (arguments, options)
            )
        return self.module(*arguments, **options)

    def _share_buffers(self) -> bool:
        """False if the other ranks are not running this forward pass."""
        buffers = {f"Buffer.{name}": buffer for name, buffer in self.module.named_buffers()}
        if not buffers or size() == 1:
            return True
        exchanges = {name: _tensors.in_place(buffer, name) for name, buffer in buffers.items()}
        operation = start(Call(Kind.BROADCAST), exchanges)
        matched = all(pending.wait_unless_crossed() for pending in operation.pendings)
        if not matched and operation.withdraw():
            return False
        operation.wait()
        return True

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add to this rank's gradients. The next one sends them."""
        averager = self._following()
        before, averager.paused = averager.paused, True
        try:
            yield
        finally:
            averager.paused = before

    def synchronize(self) -> None:
        """Average the gradients that are still this rank's own. Every rank must call it."""
        self._following().settle(Stage.SYNCHRONIZE)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes part in the job only once it is trained."""
        return {**vars(self), "_averager": None}
