"""Copies small dense tensors into one flat tensor and back, with no Python call for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

import torch

from ..._ops.buckets import BUCKET_BYTES
from .. import _internals
from . import dense


def split_by_size(tensors: list[torch.Tensor], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Cut the list into runs of at most `most_bytes`. A larger tensor is a run by itself."""
    start = size = 0
    for index, tensor in enumerate(tensors):
        size += tensor.nbytes
        if size > most_bytes and index > start:
            yield tensors[start:index]
            start, size = index, tensor.nbytes
    yield tensors[start:]


def batches(
    tensors: Iterable[torch.Tensor], most_bytes: int = BUCKET_BYTES
) -> Iterator[list[torch.Tensor]]:
    """Divide tensors of up to `most_bytes` into lists that `flatten` takes, each no larger."""
    by_kind: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in by_kind.values():
        yield from split_by_size(alike, most_bytes)


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A new flat tensor with the values of these. They share a type and a device."""
    with _internals.without_autograd(), _internals.without_autocast():
        if len(tensors) == 1:
            return tensors[0].clone(memory_format=torch.contiguous_format).reshape(-1)
        return _internals.flatten(tensors)


def unflatten(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """Overwrite the tensors with their parts of `flat`, without autograd counting a change."""
    with _internals.without_autograd():
        parts = _internals.unflatten(flat, tensors)
        try:
            # On a GPU the copy counts its changes itself. `data` has a count of its own.
            _internals.copy_each(list(map(attrgetter("data"), tensors)), parts)
        except RuntimeError:  # It refuses tensors that are expanded, or lazily conjugated.
            for tensor, part in zip(tensors, parts, strict=True):
                dense.overwrite(tensor, part)
