"""A module wrapper that averages gradients, for use with a plain optimizer."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .._errors import UsageError
from .._job.basics import size
from .._job.process_sets import global_process_set
from .._job.state import job
from .._ops.buckets import SMALL_BYTES
from .._ops.calls import check_compressor
from .._ops.operations import Call, Kind, start
from .._training import asynchronous
from . import _pickles
from ._broadcast import broadcast_parameters
from ._grad_sync import patches
from ._grad_sync.averager import Averager
from ._grad_sync.gradient import Policy
from ._grad_sync.sync_state import SyncPoint
from ._internals import tree_map_only
from ._transfer import dense, flattening
from .compression import Compression, Compressor

__all__ = ["DistributedDataParallel"]


def _divide(
    buffers: dict[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], dict[str, list[torch.Tensor]]]:
    """The buffers that travel alone, and the lists of those that travel together, by name."""
    names = {
        id(buffer): name
        for name, buffer in sorted(buffers.items())
        if type(buffer) is torch.Tensor
        and not (buffer.is_quantized or buffer.is_nested)
        and 0 < buffer.nbytes <= SMALL_BYTES
    }
    batches = flattening.batches([buffers[name] for name in names.values()])
    # Ranks whose buffers differ should still agree on the name, so that they get an error.
    together = {f"{names[id(batch[0])]} and others of its type": batch for batch in batches}
    return {name: one for name, one in buffers.items() if id(one) not in names}, together


def _layout_of(buffers: dict[str, torch.Tensor]) -> torch.Tensor:
    """An empty tensor whose shape is a digest of the buffers' names and shapes.

    The core compares only the lengths of flattened buffers. With this, it compares the rest too.
    """
    described = sorted((name, tuple(buffer.shape)) for name, buffer in buffers.items())
    return torch.empty(0, zlib.crc32(ascii(described).encode()))


class DistributedDataParallel(torch.nn.Module):
    """Wraps a module, so that its gradients are averaged when `backward()` returns.

    Use it with a plain optimizer. It starts from rank 0's parameters and buffers. Every rank must
    run the same backward passes, but parameters may go unused, and one rank may evaluate alone.
    This is BytePS's class of that name. PyTorch's own needs only the backend "byteps".

    ```python
    model = bps.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ```

    Args:
        module: The model. It becomes the attribute `module`.
        device_ids: A list of one GPU, to which the tensors among the arguments are moved.
        broadcast_buffers: Whether each forward pass outside `no_sync()` starts from rank 0's
            buffers, such as the running statistics of a batch normalisation.
        compression: What the gradients become on the wire. See `Compression`.
        ranks_may_differ: Turns off the check by which `backward()` raises MismatchError on every
            rank if their weights have come to differ.

    Raises:
        UsageError: `init()` has not been called, an argument is wrong, or the job trains
            asynchronously.
    """

    _ranks_may_differ = False  # For the models that version 0.1.0 has saved without it.

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        broadcast_buffers: bool = True,
        compression: Compressor = Compression.none,
        ranks_may_differ: bool = False,
    ) -> None:
        super().__init__()
        asynchronous.refuse("DistributedDataParallel")
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"module must be a PyTorch module, not {type(module).__name__}.")
        if device_ids is not None and len(device_ids) > 1:
            raise UsageError("device_ids can hold only one device. Start a rank for each.")
        self.module, self.device_ids = module, device_ids
        self.broadcast_buffers = broadcast_buffers
        self._compression, self._ranks_may_differ = compression, ranks_may_differ
        self._evaluating_alone = False  # The other ranks did not run the last forward pass.
        if not job.lacks_elastic_state:  # Otherwise elastic.run is about to bring the state.
            broadcast_parameters(state := module.state_dict(), 0)
            broadcast_parameters({n: b for n, b in module.named_buffers() if n not in state}, 0)
        self._averager: Averager | None = None
        check_compressor(compression)
        self._ensure_averager()

    def _ensure_averager(self) -> Averager:
        """The averager, which a copy or a loaded model gets only when it is first trained."""
        if self._averager is None:
            self._compression = _pickles.rebuild(self._compression)
            names: dict[torch.Tensor, str] = {p: n for n, p in self.module.named_parameters()}
            policy = Policy(global_process_set, self._compression)
            patches.install_for_training()
            self._averager = Averager(
                names, policy, has_steps=False, ranks_may_differ=self._ranks_may_differ
            )
            self._averager.watch(names)
        return self._averager

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Call the wrapped module with these arguments, and return its result."""
        if torch.is_grad_enabled() and self.training:
            self._evaluating_alone = False
            self._ensure_averager()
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
        """Copy rank 0's buffers. Returns False if the other ranks do not run this forward pass."""
        buffers = {
            f"Buffer.{name}": buffer
            for name, buffer in self.module.named_buffers()
            if buffer.layout == torch.strided  # A sparse one has been copied at the start.
        }
        if not buffers or size() == 1:
            return True
        alone, together = _divide(buffers)
        flats = {name: flattening.flatten(tensors) for name, tensors in together.items()}
        alone["the names and shapes of the buffers"] = _layout_of(buffers)
        exchanges = {name: dense.in_place(tensor, name) for name, tensor in (alone | flats).items()}
        operation = start(Call(Kind.BROADCAST), exchanges)
        matched = all(pending.wait_unless_deadlocked() for pending in operation.pendings)
        failed = [pending for pending in operation.pendings if pending.has_failed]
        if not matched and operation.withdraw():
            for pending in failed:
                pending.wait()  # Raises its error.
            return False
        operation.wait()
        for name, tensors in together.items():
            flattening.unflatten(flats[name], tensors)
        return True

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a context in which backward passes only add to this rank's own gradients.

        The first pass after it averages them all, and so does `synchronize()`. One of the two must
        come before the optimizer's step.
        """
        averager = self._ensure_averager()
        before, averager.paused = averager.paused, True
        try:
            yield
        finally:
            averager.paused = before

    def synchronize(self) -> None:
        """Average the gradients that are still this rank's own. Every rank must call it.

        Raises:
            MismatchError: The ranks differ in their parameters or their weights.
        """
        self._ensure_averager().settle(SyncPoint.SYNCHRONIZE, is_asked_for=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes part in the job only once it is trained."""
        return {
            **vars(self),
            "_averager": None,
            "_compression": _pickles.describe(self._compression),
        }
