"""Codecs: compressors that run in the core, as opposed to those with `compress` in Python.

This module has what a call needs of a codec. `byteps_like._compression` has what users see.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

from .._errors import UsageError
from .._job.process_sets import ProcessSet
from .._native import core

FLOAT16, BFLOAT16 = 2, 4  # DLPack's type codes for floats and for bfloat16.

# A codec belongs to no job: a script may make it before init(), and use it after resume().
_serials = itertools.count(1)


class Options(NamedTuple):
    """A lossy codec's settings. Checkpoints store them under these names.

    Each is also a field of `core.Coding`, and `ps_core/coding/chunk_spec.h` explains it.
    """

    method: str = "none"
    k: float = 0
    scaling: bool = False
    natural: bool = False
    l2: bool = False
    seed: int = 0
    ef: bool = False
    momentum: float = 0
    threshold: float = 0
    partition_bytes: int = 0
    least_bytes: int = 0


class CodecArguments(NamedTuple):
    """What the core needs to compress one call.

    Attributes:
        coding: The lossy settings, if there are any.
        wire_type_code: FLOAT16 or BFLOAT16 to round floats to that type on the wire, or else 0.
        learning_rate: The optimizer's, by which error feedback is rescaled. 0 means unknown.
        loss_scale: The factor in the gradients, which the state must follow. 0 means unknown.
    """

    coding: core.Coding | None
    wire_type_code: int
    learning_rate: float
    loss_scale: float


class StateFormat(NamedTuple):
    """How a codec's state for one tensor is laid out. Checkpoints store these fields by name.

    Attributes:
        elements: The tensor's number of elements.
        partition: The number of elements in each partition but the last.
        is_averaged: Whether the tensor is averaged, and not summed.
    """

    elements: int
    partition: int
    is_averaged: bool


class Attachment(Protocol):
    """State that a plugin saves and loads along with a codec's. It is the same on every rank."""

    def save(self) -> dict[str, bytes]: ...
    def load(self, saved: Mapping[str, bytes]) -> None: ...


class Codec:
    """A compressor that runs in the core. Pass it as `compression` to a call or an optimizer."""

    # Users hold these objects, so even members that other modules use start with an underscore.

    def __init__(self, options: Options | None = None, wire: int = 0) -> None:
        self._options = options
        self._wire = wire  # As `CodecArguments.wire_type_code`.
        self._serial = 0  # Identifies its state on hosts and servers. 0 if it keeps none.
        # The tensors that have state, by their process set's ranks and their name.
        self._tensors: dict[tuple[tuple[int, ...], str], StateFormat] = {}
        self._owners: dict[Hashable, int] = {}
        self._attachment: Attachment | None = None
        if options is not None:
            if problem := _coding(options, 0).problem:
                raise UsageError(problem)
            if options.ef or options.momentum or options.seed:
                self._serial = next(_serials)

    def _core_arguments(self, learning_rate: float, loss_scale: float) -> CodecArguments:
        coding = self._options and _coding(self._options, self._serial)
        return CodecArguments(coding, self._wire, learning_rate, loss_scale)

    def _remember_tensors(
        self, ranks: ProcessSet, averages: bool, names: Iterable[str], pendings: list[core.Pending]
    ) -> None:
        """Note which tensors of a submitted call have state, so that `state_dict` finds it."""
        for name, pending in zip(names, pendings, strict=True):
            if elements := pending.compressed_elements:
                state_format = StateFormat(elements, pending.partition_elements, averages)
                self._tensors[tuple(ranks.ranks), name] = state_format

    def _prefix_for(self, owner: Hashable) -> str:
        """Return a prefix for the names of a model's gradients, which is "" for the first model.

        State goes by name. So two models that share this codec must not use the same names.
        """
        number = self._owners.setdefault(owner, len(self._owners) + 1) if self._serial else 1
        return f"{number}." if number > 1 else ""


@functools.lru_cache(maxsize=256)
def _coding(options: Options, serial: int) -> core.Coding:
    coding = core.Coding()
    values = options._asdict() | {"method": getattr(core.Method, options.method), "serial": serial}
    for name, value in values.items():
        setattr(coding, name, value)
    return coding
