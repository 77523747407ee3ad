"""Tells whether a tensor has changed, or differs from another rank's, without copying it."""

from __future__ import annotations

import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from ..._training.drift import sample_positions
from .._internals import version_of

# A checksum that may still be on its device, where reading it would wait for all queued work.
UnreadChecksum = float | torch.Tensor
_WORD_TYPES = {1: torch.int8, 2: torch.int16}  # By the bytes of a value.


def _flat_values(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach()
    if values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    return (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bits of the tensor's values, as a flat tensor of integers with at most 32 bits."""
    values = _flat_values(tensor).contiguous()
    return values.view(_WORD_TYPES.get(values.element_size(), torch.int32))


def unread_checksum(tensor: torch.Tensor | None) -> UnreadChecksum:
    """The tensor's `checksum`, left on its device, so that the host does not wait for it."""
    return 0 if tensor is None else words_of(tensor).sum(dtype=torch.int64)


def read_checksum(unread: UnreadChecksum) -> float:
    """The number itself, which a float holds exactly."""
    return int(unread) % 2**53 if isinstance(unread, torch.Tensor) else unread


def checksum(tensor: torch.Tensor | None) -> int:
    """A checksum of all bits, which is the same on every processor. It is 0 for None and zeros."""
    return 0 if tensor is None else int(read_checksum(unread_checksum(tensor)))


def sampled_part(tensor: torch.Tensor, sweep: int) -> torch.Tensor | None:
    """Some of the tensor's values, and others in each sweep. None if it has no plain memory."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return None
    values = _flat_values(tensor)
    return values[sample_positions(len(values), sweep)]


def sample_of(tensor: torch.Tensor, sweep: int = 0) -> NDArray[np.float64]:
    """Its `sampled_part` on the host, or NaN."""
    part = sampled_part(tensor, sweep)
    return np.full(1, np.nan) if part is None else part.to("cpu", torch.float64).numpy()


class Snapshot:
    """A tensor as it was, as far as autograd's count of changes shows.

    That count misses a change through `data`. A snapshot `by_value` sees such a change, but must
    read the whole tensor.

    Attributes:
        mark: The count of changes, or the checksum if the snapshot `has_values`.
    """

    __slots__ = "_tensor", "has_values", "mark"

    def __init__(self, tensor: torch.Tensor | None, by_value: bool = False) -> None:
        self.has_values = by_value
        self._tensor = None if tensor is None else weakref.ref(tensor)
        self.mark = 0 if tensor is None else checksum(tensor) if by_value else version_of(tensor)

    @classmethod
    def taken_earlier(cls, tensor: weakref.ref[torch.Tensor], version: int) -> Snapshot:
        """The snapshot of a tensor at the time when it had this count of changes."""
        snapshot = cls(None)
        snapshot._tensor, snapshot.mark = tensor, version
        return snapshot

    def is_of(self, tensor: torch.Tensor | None) -> bool:
        """Whether this is a snapshot of that very object."""
        return tensor is (self._tensor and self._tensor())

    def describes(self, tensor: torch.Tensor | None) -> bool:
        """Whether it is that object, and the object has not changed since."""
        if tensor is None:
            return self._tensor is None
        if self._tensor is None or tensor is not self._tensor():
            return False
        return self.mark == (checksum(tensor) if self.has_values else version_of(tensor))

    def changes_to(self, tensor: torch.Tensor) -> int:
        """How many edits have led to `tensor`. Replacing the snapshot's tensor counts as one."""
        return version_of(tensor) - self.mark if self.is_of(tensor) else version_of(tensor) + 1
