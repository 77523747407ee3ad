"""What a call tells the core about a compressor that runs there."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

from ._errors import UsageError
from ._process_sets import ProcessSet
from ._roles import core

FLOAT16, BFLOAT16 = 2, 4  # DLPack's codes.
_serials = itertools.count(1)


class Options(NamedTuple):
    """In the order that the core takes them."""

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


class Form(NamedTuple):
    """Of a tensor that has state."""

    elements: int
    partition: int  # In elements.
    is_averaged: bool


class Attachment(Protocol):
    """State that a plugin keeps along with a compressor's. It is the same on every rank."""

    def save(self) -> dict[str, bytes]: ...
    def load(self, saved: Mapping[str, bytes]) -> None: ...


class Codec:
    """Users hold these, so the members that the whole package shares have an underscore too."""

    def __init__(self, options: Options | None = None, wire: int = 0) -> None:
        self._options, self._wire, self._serial = options, wire, 0
        self._tensors: dict[tuple[tuple[int, ...], str], Form] = {}
        self._owners: dict[Hashable, int] = {}
        self._attachment: Attachment | None = None
        if options is not None:
            if problem := _coding(options, 0).problem:
                raise UsageError(problem)
            if options.ef or options.momentum or options.seed:
                self._serial = next(_serials)

    def _losses(self, rate: float, scale: float) -> tuple[core.Coding | None, int, float, float]:
        return self._options and _coding(self._options, self._serial), self._wire, rate, scale

    def _note(
        self, ranks: ProcessSet, averages: bool, names: Iterable[str], pendings: list[core.Pending]
    ) -> None:
        """Which tensors have state, for `state_dict`."""
        for name, pending in zip(names, pendings, strict=True):
            if elements := pending.elements:
                self._tensors[tuple(ranks.ranks), name] = Form(*elements, averages)

    def _prefix_for(self, owner: Hashable) -> str:
        """Keeps apart the state of models that share this and name their parameters alike."""
        number = self._owners.setdefault(owner, len(self._owners) + 1) if self._serial else 1
        return f"{number}." if number > 1 else ""


@functools.lru_cache(maxsize=256)
def _coding(options: Options, serial: int) -> core.Coding:
    return core.Coding(getattr(core.Method, options.method.upper()), *options[1:], serial)
