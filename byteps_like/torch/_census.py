"""The small exchange by which ranks learn where the others are, and which gradients are due."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from .._names import CENSUS
from .._operations import Call, Exchange, Kind, Op, start
from .._process_sets import ProcessSet

_SAMPLES = 64


class Stage(enum.IntEnum):
    """Why a rank wants the averages, in the order in which a step comes to them."""

    READING = 0
    END_OF_BACKWARD = 1
    SYNCHRONIZE = 2
    STEP = 3


class Census(NamedTuple):
    stage: int
    steps: int
    wrapped: int  # A digest of the parameters' names and shapes.
    serials: int  # How many those are.
    optimizer: int  # The one that is stepping.
    due: int  # A digest of the gradients that it brings.
    again: int  # Some of them have grown since they were sent.
    attempt: int  # How often it has dropped gradients that it had sent.
    spoilt: int  # Some of those had been averaged.
    edit: int
    suspects: int  # A digest of the values that may be its own.
    late: int
    rank_unless_late: int
    weights: int  # These two are magnitudes, by their bits.
    learning_rates: int


def take(own: Census, ranks: ProcessSet, would_yield: bool) -> tuple[Census, Census] | None:
    """The least and the greatest of each field. None if the others cannot come."""
    values = np.array([*own, *(-value for value in own)], np.int64)
    operation = start(Call(Kind.ALLREDUCE, ranks, Op.MAX), {CENSUS: Exchange(values)})
    (pending,) = operation.pendings
    try:
        if would_yield and not pending.wait_unless_crossed() and pending.withdraw():
            return None
        operation.wait()
    except KeyboardInterrupt:
        pending.withdraw()
        raise
    greatest, least = values.reshape(2, -1).tolist()
    return Census(*(-value for value in least)), Census(*greatest)


def unite(forms: dict[int, int], serials: int, ranks: ProcessSet) -> dict[int, int]:
    """The gradients that any rank brings, by serial number."""
    table = np.zeros(serials, np.int8)
    table[list(forms)] = list(forms.values())
    start(Call(Kind.ALLREDUCE, ranks, Op.MAX), {f"the list of {CENSUS}": Exchange(table)}).wait()
    return {int(serial): int(table[serial]) for serial in table.nonzero()[0]}


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def digest_of_values(tensors: Iterable[torch.Tensor | None]) -> int:
    """Of each tensor's sum, and of a sample that tells apart those whose sums cancel out."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor is None:
            continue
        values = tensor.detach()
        if values.is_sparse:
            values = values.coalesce()
            values = torch.cat([values.indices().reshape(-1).double(), values.values().reshape(-1)])
        values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
        exact = torch.promote_types(values.dtype, torch.float32)
        sample = values[:: len(values) // _SAMPLES | 1]
        by_device.setdefault(values.device, []).extend([values.sum(dtype=exact)[None], sample])
    parts = (torch.cat(each).cpu().numpy().tobytes() for each in by_device.values())
    return digest(b"".join(parts))


def magnitude(tensor: torch.Tensor) -> int:
    """Of a sample. Numbers of one sign are ordered as their bits are."""
    values = tensor.detach().reshape(-1)
    sample = values[:: len(values) // _SAMPLES**2 | 1]
    return int(np.float64(sample.abs().double().sum().item()).view(np.int64)) & (2**63 - 1)


def far_apart(least: int, most: int) -> bool:
    """By more than different processors' rounding would make two magnitudes."""
    low, high = np.array([least, most], np.int64).view(np.float64).tolist()
    return bool(low < high * 0.999)
