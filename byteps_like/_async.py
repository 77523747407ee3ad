"""Asynchronous training: servers hold the weights, and ranks add their changes without waiting."""

from __future__ import annotations

import itertools
import math
import time
import warnings
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _barriers, _basics
from ._calls import UNCHANGED, AnyCompressor, trains_alone
from ._codecs import Codec
from ._errors import MismatchError, StallError, UsageError
from ._objects import allgather_object
from ._process_sets import ProcessSet, circle_of, global_process_set
from ._settings import setting
from ._slots import Access, Field, Place

Arrays = Mapping[str, NDArray[Any]]

_PARTITION_BYTES = 128 << 10
_STEPS, _NAMES = "the ranks' steps", "the weights' names"
_DONE = 1 << 40  # Added to a rank's steps, so that nobody waits for it any more.
_serials = itertools.count(1 << 31)  # Apart from those of compressors.
_made: weakref.WeakSet[SharedWeights] = weakref.WeakSet()
_active: dict[int, SharedWeights] = {}  # Those that the servers hold weights for.


def is_enabled() -> bool:
    return bool(setting("is_async"))


def refuse(what: str) -> None:
    if is_enabled():
        raise UsageError(
            f"{what} does not work with BYTEPS_ENABLE_ASYNC=1, which needs a DistributedOptimizer "
            "or DistributedTrainer with no compression."
        )


def applies(ranks: ProcessSet, compression: AnyCompressor) -> bool:
    """Whether an optimizer with these settings trains asynchronously."""
    does_nothing = isinstance(compression, Codec) and not (
        compression._options or compression._wire
    )
    if compression is not UNCHANGED and not does_nothing:
        refuse("Compression")
    return is_enabled() and not trains_alone(ranks)


def _digest(value: object) -> NDArray[Any]:
    return np.array([zlib.crc32(repr(value).encode(errors="replace"))], np.int64)


class SharedWeights:
    """Every rank must make these in the same order. `assign` takes a name and its final values."""

    def __init__(self, ranks: ProcessSet, assign: Callable[[str, NDArray[Any]], None]) -> None:
        circle_of(ranks)
        self._place = Place(ranks, next(_serials), _PARTITION_BYTES, Field.WEIGHTS)
        self._notes = self._place._replace(field=Field.PROGRESS)
        self._assign = assign
        self._staleness: int | None = setting("staleness")
        self._forms: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._steps = np.zeros(ranks.size(), np.int64)  # As this rank last saw them.
        self._held: dict[int, object] = {}
        _made.add(self)

    def hold(self, parameters: Mapping[str, object]) -> None:
        """With two copies on the servers, each would overwrite what was added to the other."""
        others = [one for one in _active.values() if one is not self]
        for name, parameter in parameters.items():
            if any(id(parameter) in other._held for other in others):
                raise UsageError(
                    f'Two optimizers train "{name}" asynchronously. Call finish_async() between '
                    "them, or give it to only one."
                )
            self._held[id(parameter)] = parameter

    def seed(self, weights: Arrays, are_all: bool = True) -> None:
        """The servers start from the values of whichever rank comes first."""
        new = {name: array for name, array in weights.items() if name not in self._forms}
        if not new:
            return
        forms = {name: (array.shape, array.dtype) for name, array in new.items()}
        own = {name: _digest(form) for name, form in forms.items()}
        own |= {_NAMES: _digest(sorted(new))} if are_all and not self._forms else {}
        first = {name: digest.copy() for name, digest in own.items()}
        self._notes.access(Access.SEED, first)
        if differing := [name for name in own if own[name] != first[name]]:
            what = _NAMES if _NAMES in differing else f'the shape or type of "{differing[0]}"'
            raise MismatchError(f"Rank {_basics.rank()} disagrees with another on {what}.")
        self._place.access(Access.SEED, {name: array.copy() for name, array in new.items()})
        self._forms |= forms
        _active[self._place.serial] = self

    def add(self, changes: Arrays, is_step: bool = True) -> None:
        """Afterwards each of the arrays holds the servers' weights."""
        for name, change in changes.items():
            if (change.shape, change.dtype) != self._forms.get(name):
                raise UsageError(
                    f'"{name}" is not among the weights, or has another shape or type.'
                )
        if is_step:
            self._wait_for_slowest()
        self._place.access(Access.ADD, changes)
        if is_step:
            self._count(1)

    def exchange(self, before: Arrays, after: Arrays, are_all: bool = True) -> Arrays:
        """Takes the weights around a local step, and returns the servers'."""
        self.seed(before, are_all)
        changes = {
            name: np.subtract(after[name], old, out=np.zeros_like(old), where=after[name] != old)
            for name, old in before.items()
        }
        self.add(
            changes, are_all or next(iter(self._forms)) in changes
        )  # A step may come in parts.
        return changes

    def _count(self, steps: int) -> None:
        if self._staleness is not None:
            self._steps[:] = 0
            self._steps[self._place.process_set.rank()] = steps
            self._notes.access(Access.ADD, {_STEPS: self._steps})

    def _wait_for_slowest(self) -> None:
        ranks, began = self._place.process_set, time.monotonic()
        lead = math.inf if self._staleness is None else self._staleness
        next_warning = setting("stall_warning") or math.inf
        while self._steps[ranks.rank()] - self._steps.min() > lead:
            waited = time.monotonic() - began
            text = (
                f"Rank {ranks.ranks[self._steps.argmin()]} has taken no step for {waited:.0f} s, "
                f"and BYTEPS_ASYNC_STALENESS={lead} keeps rank {_basics.rank()} waiting for it. "
                "A rank that has no more steps must call finish_async()."
            )
            if 0 < setting("stall_timeout") < waited:
                raise StallError(text)
            if waited > next_warning:
                next_warning *= 2
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            time.sleep(min(waited / 8, 0.02))
            self._count(0)

    def _conclude(self) -> None:
        """Afterwards the servers hold nothing, so the next step starts from the ranks' weights."""
        weights = {name: np.empty(*form) for name, form in self._forms.items()}
        self._place.access(Access.READ, weights)
        ranks = self._place.process_set
        _barriers.barrier(ranks)
        # On every rank, so that each host knows that it can do without any server again.
        self._place.access(Access.DROP, weights)
        notes = {name: _digest(None) for name in (*weights, _NAMES)}
        self._notes.access(Access.DROP, notes | {_STEPS: self._steps})
        _barriers.barrier(ranks)
        self._forget()
        for name, values in weights.items():
            self._assign(name, values)

    def _forget(self) -> None:
        _active.pop(self._place.serial, None)
        self._forms, self._held, self._steps[:] = {}, {}, 0


def _release_the_others() -> None:
    for shared in list(_made):
        shared._count(_DONE)


def finish_async() -> None:
    """Wait until every rank has ended its asynchronous steps, and give all the same weights.

    Training may go on afterwards. After synchronous training this does only what `join()` does.
    """
    _release_the_others()
    _barriers.join()
    held = {serial: (s._place.process_set.ranks, sorted(s._forms)) for serial, s in _active.items()}
    everybody = allgather_object(held, "finish_async()")
    for one in everybody:
        for serial, (ranks, names) in one.items():
            if others := [rank for rank in ranks if everybody[rank].get(serial) != (ranks, names)]:
                raise MismatchError(
                    f"Rank {others[0]} has not trained the same weights as the others. Every rank "
                    "must wrap the same optimizers in the same order, and take at least one step."
                )
    for serial in sorted(_active):
        _active[serial]._conclude()


def _forget_all() -> None:
    for shared in list(_made):
        shared._forget()


_basics.before_leaving.append(_release_the_others)
_basics.after_leaving.append(_forget_all)


class AsyncWeights:
    """Arrays that the ranks train together without waiting for each other."""

    def __init__(self, weights: Arrays, process_set: ProcessSet = global_process_set) -> None:
        is_dict = isinstance(weights, Mapping)
        if not is_dict or not all(isinstance(one, np.ndarray) for one in weights.values()):
            raise UsageError("weights must be a dict of arrays.")
        self._weights = dict(weights)
        self._shared = SharedWeights(process_set, self._assign)
        self._shared.seed(self._weights)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        self._weights[name][...] = values

    def add(self, changes: Mapping[str, Any]) -> None:
        """Add these to the servers' weights, and overwrite this rank's arrays with the result."""
        self._shared.seed(self._weights)
        copies = {
            name: np.array(change, getattr(self._weights.get(name), "dtype", None))
            for name, change in changes.items()
        }
        self._shared.add(copies)
        for name, values in copies.items():
            self._assign(name, values)
